//! Reads the settings of `config.json` that several families have, as transformers 4 and 5 do.

pub mod common;
pub mod experts;
pub mod layer_types;
pub mod rope;
pub mod settings;

/// The longest context or window that a config may name.
const MAX_CONTEXT: usize = 1 << 30;
