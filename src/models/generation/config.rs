//! What generation takes and gives.

use candle_core::{Result, bail};

/// The start of one row to generate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// At least one token.
    pub tokens: Vec<u32>,
    /// The seed of this row's draws, which do not depend on the other rows.
    pub seed: u64,
}

impl Prompt {
    /// A prompt whose continuation is drawn with this seed.
    pub fn new(tokens: impl Into<Vec<u32>>, seed: u64) -> Self {
        Self {
            tokens: tokens.into(),
            seed,
        }
    }
}

/// What was generated after one [`Prompt`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The new tokens, with the stop token if one came.
    pub tokens: Vec<u32>,
    /// Each new token's log-probability at the temperature, or at 1 if that is 0. The penalty and
    /// the limits on the choice do not change it.
    pub log_probs: Vec<f32>,
    /// Whether it ends with a stop token, and not at `max_new_tokens` or the model's context.
    pub is_stopped: bool,
}

/// How [`Decoder::generate`](crate::models::Decoder::generate) chooses tokens. The steps are in the
/// order of transformers: the penalty, the temperature, `top_k`, `top_p` and `min_p`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SamplingConfig {
    /// The most tokens that follow a prompt.
    pub max_new_tokens: usize,
    /// The logits are divided by it. At 0 the likeliest token is taken. The default is 1.
    pub temperature: f64,
    /// Only this many of the likeliest tokens can be drawn.
    pub top_k: Option<usize>,
    /// Only the fewest likeliest tokens whose probabilities add up to this can be drawn.
    pub top_p: f64,
    /// Only tokens with at least this share of the likeliest one's probability can be drawn.
    pub min_p: f64,
    /// The logit of a token that the row already has is divided by this, or if it is negative
    /// multiplied.
    pub repetition_penalty: f64,
    /// A row ends with any of these.
    pub stop_tokens: Vec<u32>,
    /// The most rows that are generated at a time, which bounds the cache. The default is 64.
    pub max_rows: usize,
    /// Whether a GPU replays each step from a CUDA graph, which is much faster for a small model. No
    /// other thread may use the model's device meanwhile, so the default is false.
    pub capture: bool,
}

impl SamplingConfig {
    /// Draws from the model's own distribution, and has no stop token.
    pub fn new(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            stop_tokens: Vec::new(),
            max_rows: 64,
            capture: false,
        }
    }

    setters! {
        /// The logits are divided by it. At 0 the likeliest token is taken. The default is 1.
        temperature: f64,
        /// Only this many of the likeliest tokens can be drawn.
        top_k: Option<usize>,
        /// Only the fewest likeliest tokens whose probabilities add up to this can be drawn.
        top_p: f64,
        /// Only tokens with at least this share of the likeliest one's probability can be drawn.
        min_p: f64,
        /// The logit of a token that the row already has is divided by this, or if it is negative
        /// multiplied.
        repetition_penalty: f64,
        /// A row ends with any of these.
        stop_tokens: Vec<u32>,
        /// The most rows that are generated at a time, which bounds the cache. The default is 64.
        max_rows: usize,
        /// Whether a GPU replays each step from a CUDA graph, which is much faster for a small model.
        /// No other thread may use the model's device meanwhile, so the default is false.
        capture: bool,
    }

    /// Refuses settings with which no token can be drawn.
    pub fn check(&self) -> Result<()> {
        let counts = [
            ("max_new_tokens", self.max_new_tokens),
            ("top_k", self.top_k.unwrap_or(1)),
            ("max_rows", self.max_rows),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            bail!("SamplingConfig: {name} is 0; it must be at least 1");
        }
        let temperature = self.temperature;
        if temperature != 0.0 && !(1e-6..=1e6).contains(&temperature) {
            bail!(
                "SamplingConfig: temperature is {temperature}; it must be 0, or from 1e-6 to 1e6"
            );
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            bail!(
                "SamplingConfig: top_p is {}; it must be above 0 and at most 1",
                self.top_p
            );
        }
        if !(0.0..=1.0).contains(&self.min_p) {
            bail!(
                "SamplingConfig: min_p is {}; it must be from 0 to 1",
                self.min_p
            );
        }
        let penalty = self.repetition_penalty;
        if !(1e-6..=1e6).contains(&penalty) {
            bail!("SamplingConfig: repetition_penalty is {penalty}; it must be from 1e-6 to 1e6");
        }
        Ok(())
    }
}

/// It writes the settings that decide which tokens are drawn.
impl std::fmt::Display for SamplingConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} tokens at temperature {}",
            self.max_new_tokens, self.temperature
        )?;
        if let Some(top_k) = self.top_k {
            write!(f, ", top_k {top_k}")?;
        }
        for (name, value, default) in [
            ("top_p", self.top_p, 1.0),
            ("min_p", self.min_p, 0.0),
            ("repetition_penalty", self.repetition_penalty, 1.0),
        ] {
            if value != default {
                write!(f, ", {name} {value}")?;
            }
        }
        write!(f, ", up to one of {:?}", self.stop_tokens)
    }
}
