//! Tokenizes the rows that take no template. Each begins and ends as a text does in use.

use crate::hub::document::{Document, Encoded, Limit};
use crate::hub::tokenizer::Tokenizer;
use candle_core::{Result, bail};
use std::slice;

/// Only the completion and the end token are learned.
pub fn encode_completion(
    tokenizer: &Tokenizer,
    prompt: &str,
    completion: &str,
    limit: Limit,
) -> Result<Encoded> {
    // The two are tokenized as one text, since a token may reach across the seam.
    let text = format!("{prompt}{completion}");
    let spanned = tokenizer.encode_start(&text, limit.max_tokens)?;
    let body = Document::from_spans(&spanned, slice::from_ref(&(prompt.len()..text.len())));
    let mut tokens = begin_tokens_for(tokenizer, &body.tokens).to_vec();
    let mut learned = vec![false; tokens.len()];
    tokens.extend(body.tokens);
    learned.extend(body.learned);
    end(tokenizer, &mut tokens);
    learned.resize(tokens.len(), true);

    let mut encoded = Encoded::default();
    encoded.push(Document { tokens, learned }, limit);
    Ok(encoded)
}

/// The tokens of a text that is to be continued.
pub fn encode_prompt(tokenizer: &Tokenizer, prompt: &str, max_tokens: usize) -> Result<Vec<u32>> {
    let spanned = tokenizer.encode_start(prompt, max_tokens)?;
    let body = Vec::from_iter(spanned.iter().map(|token| token.id));
    Ok([begin_tokens_for(tokenizer, &body), &body].concat())
}

/// A long text becomes several documents, so that every token is learned once.
pub fn encode_document(tokenizer: &Tokenizer, text: &str, max_tokens: usize) -> Result<Encoded> {
    let mut tokens = tokenizer.encode(text)?;
    if tokens.is_empty() {
        return Ok(Encoded::default());
    }
    let begin = tokenizer.begin_tokens();
    let room = max_tokens.saturating_sub(begin.len());
    if room < 2 {
        bail!("{max_tokens} tokens leave no room for a text; raise `context`");
    }
    end(tokenizer, &mut tokens);
    let body = tokens.strip_prefix(begin).unwrap_or(&tokens);

    // A later piece repeats the last token of the one before, from which its first is predicted.
    let mut encoded = Encoded::default();
    for start in (0..body.len().saturating_sub(1).max(1)).step_by(room - 1) {
        let piece = &body[start..body.len().min(start + room)];
        let unlearned = begin.len() + usize::from(start > 0);
        let tokens = [begin, piece].concat();
        let learned = (0..tokens.len()).map(|at| at >= unlearned).collect();
        encoded.push(Document { tokens, learned }, Limit::NONE);
    }
    Ok(encoded)
}

/// A text that was saved with its BOS token gets no second one.
fn begin_tokens_for<'a>(tokenizer: &'a Tokenizer, tokens: &[u32]) -> &'a [u32] {
    let begin = tokenizer.begin_tokens();
    if tokens.starts_with(begin) {
        &[]
    } else {
        begin
    }
}

fn end(tokenizer: &Tokenizer, tokens: &mut Vec<u32>) {
    if tokens.last().copied() != tokenizer.end_token() {
        tokens.extend(tokenizer.end_token());
    }
}
