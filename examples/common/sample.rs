//! Generates text from a model.

use super::gpt2::Gpt2;
use anyhow::{Context, Result};
use candle_core::{Device, IndexOp, Tensor};
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::rngs::StdRng;

const TEMPERATURE: f64 = 0.7;

/// Continues `prompt` by `count` tokens, each below `vocabulary`.
pub fn generate(
    model: &Gpt2,
    prompt: &[u32],
    count: usize,
    vocabulary: usize,
    seed: u64,
    device: &Device,
) -> Result<Vec<u32>> {
    let (mut tokens, mut rng) = (prompt.to_vec(), StdRng::seed_from_u64(seed));
    for _ in 0..count {
        let window = &tokens[tokens.len().saturating_sub(model.config.context)..];
        let logits = model.logits(&Tensor::new(window, device)?.unsqueeze(0)?)?.i((
            0,
            window.len() - 1,
            ..vocabulary,
        ))?;
        let weights = candle_nn::ops::softmax(&(logits / TEMPERATURE)?, 0)?.to_vec1::<f32>()?;
        let choices = WeightedIndex::new(weights).context("the model's logits are not finite; lower --lr")?;
        tokens.push(choices.sample(&mut rng) as u32);
    }
    Ok(tokens)
}

/// Replaces control characters, which a model may produce and a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace('\r', "").replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}")
}
