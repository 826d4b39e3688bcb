//! Lookups by index, and the checks that keep them in bounds.

pub mod embedding;
pub mod gather;
pub mod indices;
pub mod scatter;
pub mod write_tokens;
