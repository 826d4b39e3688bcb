//! Draws classes from logits, on their device.

use crate::device::check::{self, Pair};
use crate::kernels::reduce::sample::Draws;
use crate::kernels::{check_supported, dense};
use crate::state::random::Generator;
use candle_core::{DType, Result, Tensor, bail};

/// Draws a class from each row of `logits`, `[rows, classes]`, with one draw of that row's
/// generator. It returns the classes as u32 `[rows]`, and their log-probabilities under the logits at
/// the `temperature`. A temperature of 0 takes the likeliest class, and its log-probability at 1.
/// A row whose logits are not finite gets a log-probability that is not.
///
/// With `scores`, which are f32 in the logits' shape, the classes are drawn from their softmax
/// instead. That is the place for penalties, and for minus infinity where a class is ruled out.
///
/// A draw adds Gumbel noise and takes the largest sum. Unlike a search in the running sums of the
/// probabilities, that picks the same class when rounding moves the logits a little.
///
/// ```
/// # use candle_apex::{Generator, ops::sample};
/// # use candle_core::{Device, Tensor};
/// let logits = Tensor::new(&[[0f32, 50.0, 1.0]], &Device::Cpu)?;
/// let (classes, _log_probs) = sample(&logits, 0.7, None, &[&Generator::new(0)])?;
/// assert_eq!(classes.to_vec1::<u32>()?, [1]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn sample(
    logits: &Tensor,
    temperature: f64,
    scores: Option<&Tensor>,
    generators: &[&Generator],
) -> Result<(Tensor, Tensor)> {
    let is_greedy = temperature == 0.0;
    let is_usable = is_greedy || (1e-6..=1e6).contains(&temperature);
    check::number(
        "sample: the temperature",
        temperature,
        "0, or from 1e-6 to 1e6",
        is_usable,
    )?;
    check_supported(logits, "sample: the tensor of logits")?;
    let has_rows =
        matches!(*logits.dims(), [rows, classes] if rows == generators.len() && classes > 0);
    if !has_rows {
        bail!(
            "sample: the logits have shape {:?}; they must have a row for each of the {} \
             generators, and at least one class",
            logits.dims(),
            generators.len()
        );
    }
    if let Some(scores) = scores {
        let pair = Pair {
            op: "sample",
            given: ("the tensor of scores", scores),
            like: ("the tensor of logits", logits),
        };
        pair.same_shape()?.same_device()?;
        if scores.dtype() != DType::F32 {
            let dtype = scores.dtype().as_str();
            bail!("sample: the scores are {dtype}; convert them to f32");
        }
    }
    if generators.is_empty() {
        let nothing = |dtype| Tensor::zeros(0, dtype, logits.device());
        return Ok((nothing(DType::U32)?, nothing(DType::F32)?));
    }

    let streams = generators.iter().map(|generator| generator.next_stream());
    let scores = scores.map(dense).transpose()?;
    let draws = Draws {
        logits: &dense(logits)?,
        factor: if is_greedy {
            1.0
        } else {
            temperature.recip() as f32
        },
        scores: scores.as_ref(),
        noise: (!is_greedy).then(|| streams.collect()),
    };
    draws.run()
}
