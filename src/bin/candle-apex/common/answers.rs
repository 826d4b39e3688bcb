//! Writes a sampled answer for another program to read.

use anyhow::Result;
use candle_apex::hub::Tokenizer;
use candle_apex::models::Completion;
use serde_json::value::{RawValue, to_raw_value};
use std::collections::BTreeMap;

/// The answer's text, without the token that stopped it.
pub fn text_of(completion: &Completion, tokenizer: &Tokenizer) -> Result<String> {
    let len = completion.tokens.len() - usize::from(completion.is_stopped);
    Ok(tokenizer.decode(&completion.tokens[..len])?)
}

/// The JSON object `row` on one line, with `answer` as its `completion`. If the row has that column
/// itself, it is kept as `reference_completion`.
pub fn json_line(row: &str, answer: &str) -> Result<String> {
    let mut columns: BTreeMap<String, Box<RawValue>> = serde_json::from_str(row)?;
    if let Some(own) = columns.insert("completion".into(), to_raw_value(answer)?) {
        columns.entry("reference_completion".into()).or_insert(own);
    }
    Ok(serde_json::to_string(&columns)?)
}
