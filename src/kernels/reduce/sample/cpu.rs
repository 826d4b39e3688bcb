//! The draws on the CPU, which takes the noise's logarithms only for the classes that could win.

use super::Draws;
use crate::kernels::elementwise::axpby::cast;
use crate::kernels::elementwise::random::Stream;
use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::math::exponentiate;
use crate::kernels::runtime::cpu::rows::reading_f32;
use candle_core::{DType, Device, Result, Tensor};

pub fn sample(call: &Draws) -> Result<(Tensor, Tensor)> {
    let (rows, classes) = call.logits.dims2()?;
    let logits = cast(call.logits, DType::F32)?;
    reading_f32([Some(&logits), call.scores], |[logits, scores]| {
        let bands = for_each_band(
            (rows, classes),
            [],
            #[inline(always)]
            |band, []| {
                let mut draws = Vec::new();
                for row in band {
                    let elements = row * classes..(row + 1) * classes;
                    let scaled = logits[elements.clone()]
                        .iter()
                        .map(|logit| logit * call.factor);
                    let mut logits = Vec::from_iter(scaled);
                    let scores = scores.get(elements).unwrap_or(&logits);
                    let noise = call.noise.as_ref().map(|noise| noise[row]);
                    let best_class = best_of(scores, noise);
                    let logit_of_best = logits[best_class];
                    let (largest_logit, exponentials) = exponentiate(&mut logits);
                    draws.push((
                        best_class as u32,
                        (logit_of_best - largest_logit) - exponentials.ln(),
                    ));
                }
                draws
            },
        );
        let (drawn, log_probs): (Vec<u32>, Vec<f32>) = bands.into_iter().flatten().unzip();
        Ok((
            Tensor::new(drawn, &Device::Cpu)?,
            Tensor::new(log_probs, &Device::Cpu)?,
        ))
    })
}

/// The class with the largest sum of its score and its noise.
fn best_of(scores: &[f32], noise: Option<Stream>) -> usize {
    let mut best_class = 0;
    let mut best_score = f32::NEG_INFINITY;
    for (class, &plain_score) in scores.iter().enumerate() {
        let mut score = plain_score;
        if let Some(noise) = noise {
            let word = noise.word(class as u64);
            // The noise is at most ln 2 for each of the word's leading ones, and once more.
            if score + (word.leading_ones() + 1) as f32 * 0.7 < best_score {
                continue;
            }
            score += gumbel(word);
        }
        if score > best_score {
            best_class = class;
            best_score = score;
        }
    }
    best_class
}

/// `cuda/reduce/sample.cu` computes the same function, and explains it.
fn gumbel(word: u64) -> f32 {
    let complement = ((!word | 1) as f32 / 2f32.powi(64)).min(1f32.next_down());
    -(-(-complement).ln_1p()).ln()
}
