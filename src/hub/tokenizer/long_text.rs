//! Tokenizes a long text in pieces, on all cores and in little memory.
//!
//! A text is cut only where a token ends anyway. Each piece is tokenized behind a little of the text
//! before it, since some tokenizers treat the start of a text in a way of its own.

use candle_core::Result;
use rayon::prelude::*;

const PIECE_BYTES: usize = 1 << 16;
/// How much text on each side of a cut decides the tokens there.
const CONTEXT_BYTES: usize = 256;
/// After so many places that lie within a token, the text is not cut in that region.
const MAX_TRIES: usize = 64;

/// The tokens that `encode` would give for the whole `text`.
pub fn encode(text: &str, encode: impl Fn(&str) -> Result<Vec<u32>> + Sync) -> Result<Vec<u32>> {
    if text.len() <= 2 * PIECE_BYTES {
        return encode(text);
    }
    let found: Vec<Option<usize>> = (1..text.len() / PIECE_BYTES)
        .into_par_iter()
        .map(|index| find_cut(text, index * PIECE_BYTES, &encode))
        .collect::<Result<_>>()?;
    let mut cuts = vec![0];
    cuts.extend(found.into_iter().flatten());
    cuts.push(text.len());

    let pieces: Vec<Vec<u32>> = cuts
        .par_windows(2)
        .map(
            |ends| match encode_after_context(text, ends[0], ends[1], &encode)? {
                Some(tokens) => Ok(tokens),
                None => encode(&text[ends[0]..ends[1]]),
            },
        )
        .collect::<Result<_>>()?;
    Ok(pieces.concat())
}

/// A place soon after `offset` where a token ends. The end of a word is tried first.
fn find_cut(
    text: &str,
    offset: usize,
    encode: &impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Option<usize>> {
    let start = boundary_before(text, offset);
    let region = &text[start..boundary_before(text, offset + PIECE_BYTES / 2)];
    let spaces = region.match_indices(char::is_whitespace).map(|(at, _)| at);
    let word_ends = spaces.filter(|&at| region[..at].ends_with(char::is_alphabetic));
    let characters = region.char_indices().map(|(at, _)| at);
    for at in word_ends.chain(characters).take(MAX_TRIES) {
        let cut = start + at;
        let end = boundary_before(text, cut + CONTEXT_BYTES);
        if encode_after_context(text, cut, end, encode)?.is_some() {
            return Ok(Some(cut));
        }
    }
    Ok(None)
}

/// The tokens from `start` to `end`, or `None` if that text changes the tokens before it.
fn encode_after_context(
    text: &str,
    start: usize,
    end: usize,
    encode: &impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Option<Vec<u32>>> {
    let context_start = boundary_before(text, start.saturating_sub(CONTEXT_BYTES));
    let context = encode(&text[context_start..start])?;
    let tokens = encode(&text[context_start..end])?;
    Ok(tokens.strip_prefix(context.as_slice()).map(Vec::from))
}

/// The last offset up to `offset` at which the text can be cut.
pub fn boundary_before(text: &str, offset: usize) -> usize {
    let offsets = (0..=offset.min(text.len())).rev();
    let mut boundaries = offsets.filter(|&offset| text.is_char_boundary(offset));
    boundaries.next().unwrap_or(0)
}
