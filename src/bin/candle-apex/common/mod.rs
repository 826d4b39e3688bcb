//! The flags, data and exports that the subcommands share.

pub mod answers;
pub mod args;
pub mod corpus;
pub mod data;
pub mod experts;
pub mod export;
pub mod launch;
pub mod optimizers;
pub mod outputs;
pub mod own_exports;
pub mod peak;
pub mod preset;
pub mod pretraining;
pub mod sample;
pub mod source;
pub mod text;
pub mod trainer;
