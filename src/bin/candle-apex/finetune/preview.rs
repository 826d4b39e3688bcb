//! Shows examples as the model will see them.

use crate::common::sample::printable;
use anyhow::Result;
use candle_apex::hub::{Examples, Tokenizer};

/// These enclose each run of learned tokens.
const OPEN: char = '⟦';
const CLOSE: char = '⟧';

/// The text of each document of the first `count` examples, under a heading.
pub fn of(examples: &Examples, count: usize, tokenizer: &Tokenizer) -> Result<String> {
    let mut text = format!("the learned tokens are between {OPEN} and {CLOSE}");
    for (number, documents) in (1..).zip(examples.examples.iter().take(count)) {
        for (part, index) in (1..).zip(documents.clone()) {
            let (tokens, mut learned) = examples.documents.get(index)?;
            // No token comes before the first, so nothing predicts it.
            learned[0] = false;
            text += &format!("\n\nexample {number}");
            if documents.len() > 1 {
                text += &format!(", document {part} of {}", documents.len());
            }
            let targets = learned.iter().filter(|&&is_learned| is_learned).count();
            text += &format!(
                ": {} tokens, of which {targets} are learned\n",
                tokens.len()
            );
            text += &printable(&marked(&tokens, &learned, tokenizer)?);
        }
    }
    Ok(text)
}

fn marked(tokens: &[u32], learned: &[bool], tokenizer: &Tokenizer) -> Result<String> {
    let mut text = String::new();
    let mut start = 0usize;
    for run in learned.chunk_by(|a, b| a == b) {
        let end = start + run.len();
        // A run is decoded behind the token before it, or it could lose a space at its start.
        let before = tokenizer.decode(&tokens[start.saturating_sub(1)..start])?;
        let both = tokenizer.decode(&tokens[start.saturating_sub(1)..end])?;
        let piece = both.strip_prefix(&before).unwrap_or(&both);
        if run[0] {
            text += &format!("{OPEN}{piece}{CLOSE}");
        } else {
            text += piece;
        }
        start = end;
    }
    Ok(text)
}
