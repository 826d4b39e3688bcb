//! What the examples that were read say about the run.

use candle_apex::hub::{Examples, ModelFiles};

/// A line for each way in which rows have lost something.
pub fn losses(examples: &Examples) -> Vec<String> {
    let mut lines = Vec::new();
    for (rows, what) in [(&examples.too_long, "left out"), (&examples.cut, "cut")] {
        if !rows.is_empty() {
            lines.push(format!(
                "{} {what} as too long for the --context: {rows:.10}",
                rows.len()
            ));
        }
    }
    for (omission, rows) in &examples.omissions {
        lines.push(format!(
            "the chat template leaves out {omission} in {} of the chats, so that is not learned: \
             {rows:.10}",
            rows.len()
        ));
    }
    if !examples.bad.is_empty() {
        lines.push(format!(
            "{} skipped as bad:{}",
            examples.bad.len(),
            examples.bad
        ));
    }
    lines
}

/// The tokens at which the tuned model must stop, with the template's own first.
pub fn end_tokens(examples: &Examples, files: &ModelFiles) -> Vec<u32> {
    let mut tokens = Vec::new();
    if examples.chats > 0 {
        if let Some(template) = files.chat_template() {
            tokens.extend(template.turn_ends());
        }
        tokens.extend(&examples.turn_ends);
    }
    if examples.chats < examples.examples.len() {
        tokens.extend(files.tokenizer().end_token());
    }
    tokens
}
