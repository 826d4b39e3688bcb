//! The examples that post-training learns from.

use candle_core::{Result, bail};

/// A prompt and an answer to it, as tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sequence {
    tokens: Vec<u32>,
    learned: Vec<bool>,
}

/// Two answers to one prompt, of which the first is the better.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pair {
    /// The prompt with the better answer.
    pub chosen: Sequence,
    /// The prompt with the worse answer.
    pub rejected: Sequence,
}

/// An answer that is good or bad by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rating {
    /// The prompt with the answer.
    pub sequence: Sequence,
    /// Whether the answer is a good one.
    pub is_good: bool,
}

/// A prompt whose answers are sampled and then rewarded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task<T> {
    /// The prompt's tokens.
    pub prompt: Vec<u32>,
    /// What the reward needs to know, such as the right answer.
    pub data: T,
}

impl Sequence {
    /// The `answer` after the `prompt`. Each needs at least one token.
    pub fn new(prompt: &[u32], answer: &[u32]) -> Result<Self> {
        if prompt.is_empty() {
            bail!("Sequence::new: the prompt is empty; give it a token, such as the model's BOS");
        }
        let mut learned = vec![false; prompt.len()];
        learned.resize(prompt.len() + answer.len(), true);
        Self::with_learned([prompt, answer].concat(), learned)
    }

    /// A sequence in which `learned` marks the answer's tokens, as a chat with several turns needs.
    /// The first token never counts, since nothing predicts it.
    pub fn with_learned(tokens: Vec<u32>, mut learned: Vec<bool>) -> Result<Self> {
        if tokens.len() != learned.len() {
            bail!(
                "Sequence: there are {} tokens and {} flags; give one for each",
                tokens.len(),
                learned.len()
            );
        }
        if !learned.iter().skip(1).any(|&is_learned| is_learned) {
            bail!("Sequence: the answer is empty; give it a token, such as the model's EOS");
        }
        learned[0] = false;
        Ok(Self { tokens, learned })
    }

    /// All tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// For each token, whether it is of the answer.
    pub fn learned(&self) -> &[bool] {
        &self.learned
    }

    /// The tokens before the answer's first.
    pub fn prompt(&self) -> &[u32] {
        let prompt = self.learned.iter().take_while(|&&is_learned| !is_learned);
        &self.tokens[..prompt.count()]
    }

    /// The number of the answer's tokens.
    pub fn answer_len(&self) -> usize {
        self.learned
            .iter()
            .filter(|&&is_learned| is_learned)
            .count()
    }
}
