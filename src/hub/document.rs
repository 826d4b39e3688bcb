//! The tokens that one row of data gives, and the limit on their number.

use super::tokenizer::SpannedToken;
use std::collections::BTreeSet;
use std::ops::Range;

/// What a template leaves out of an answer that is learned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Omission {
    /// The reasoning before the answer.
    Reasoning,
    /// The text of a message that also calls tools.
    TextBesideCalls,
    /// Some other part of the answer's text.
    Text,
}

impl std::fmt::Display for Omission {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Reasoning => "the reasoning",
            Self::TextBesideCalls => "the text beside a tool call",
            Self::Text => "a part of an answer",
        })
    }
}

/// Tokens that attend to each other.
pub struct Document {
    pub tokens: Vec<u32>,
    /// For each token, whether the loss covers it.
    pub learned: Vec<bool>,
}

impl Document {
    /// The tokens that overlap one of the rising byte ranges `spans` are learned.
    pub fn from_spans(tokens: &[SpannedToken], spans: &[Range<usize>]) -> Self {
        let mut learned = Vec::with_capacity(tokens.len());
        for token in tokens {
            let next = spans.partition_point(|span| span.end <= token.span.start);
            learned.push(
                spans
                    .get(next)
                    .is_some_and(|span| span.start < token.span.end),
            );
        }
        Self {
            tokens: tokens.iter().map(|token| token.id).collect(),
            learned,
        }
    }

    /// The last token of each run of learned tokens.
    pub fn ends_of_answers(&self) -> impl Iterator<Item = u32> {
        let is_end = |&at: &usize| self.learned[at] && self.learned.get(at + 1) != Some(&true);
        (0..self.tokens.len())
            .filter(is_end)
            .map(|at| self.tokens[at])
    }

    /// The first token is never a target, since no token comes before it.
    pub fn has_targets(&self) -> bool {
        self.learned.iter().skip(1).any(|&is_learned| is_learned)
    }
}

#[derive(Clone, Copy)]
pub struct Limit {
    pub max_tokens: usize,
    /// Whether a longer document is cut. Otherwise its whole row is left out.
    pub cuts: bool,
}

impl Limit {
    pub const NONE: Self = Self {
        max_tokens: usize::MAX,
        cuts: false,
    };
}

/// What one row of data gives.
#[derive(Default)]
pub struct Encoded {
    pub documents: Vec<Document>,
    /// Whether the row passed the limit. It has then been cut, or has no documents.
    pub is_too_long: bool,
    pub omissions: BTreeSet<Omission>,
}

impl Encoded {
    pub fn too_long() -> Self {
        Self {
            is_too_long: true,
            ..Self::default()
        }
    }

    /// Adds as much of a document as the limit allows. Returns whether a later one could still fit.
    pub fn push(&mut self, mut document: Document, limit: Limit) -> bool {
        if document.tokens.len() > limit.max_tokens {
            if !limit.cuts {
                *self = Self::too_long();
                return false;
            }
            self.is_too_long = true;
            document.tokens.truncate(limit.max_tokens);
            document.learned.truncate(limit.max_tokens);
        }
        let has_targets = document.has_targets();
        if has_targets {
            self.documents.push(document);
        }
        has_targets
    }
}
