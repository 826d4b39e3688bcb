//! Seeded initial values.
//!
//! Each value is a function of the seed, the parameter's name and the element's index, computed on
//! the host. So it does not depend on the device, the precision, the thread count or the order in
//! which a model makes its parameters.

use candle_core::{Result, Shape, bail};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use rayon::prelude::*;

/// SplitMix64's output function, which makes a counter into a random word.
fn mix(word: u64) -> u64 {
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

struct Stream(u64);

impl Stream {
    fn new(seed: u64, name: &str) -> Self {
        name.bytes().fold(Self(mix(seed)), |stream, byte| Self(stream.word(byte.into())))
    }

    fn word(&self, index: usize) -> u64 {
        mix(self.0.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
    }

    /// In (0, 1).
    fn uniform(&self, index: usize) -> f64 {
        ((self.word(index) >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }

    /// Two independent standard normal values, by Box and Muller's method.
    fn normals(&self, pair: usize) -> [f64; 2] {
        let radius = (-2.0 * self.uniform(2 * pair).ln()).sqrt();
        let (sin, cos) = (std::f64::consts::TAU * self.uniform(2 * pair + 1)).sin_cos();
        [radius * cos, radius * sin]
    }
}

pub fn values(seed: u64, name: &str, shape: &Shape, init: Init) -> Result<Vec<f32>> {
    use NormalOrUniform::{Normal, Uniform};
    let len = shape.elem_count();
    // Each value is `offset + spread · draw`.
    let (distribution, offset, spread) = match init {
        _ if len == 0 => return Ok(Vec::new()),
        Init::Const(value) => (Uniform, value, 0.0),
        Init::Randn { mean, stdev } => (Normal, mean, stdev),
        Init::Uniform { lo, up } => (Uniform, lo, up - lo),
        Init::Kaiming { dist, fan, non_linearity } => {
            let stdev = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            match dist {
                Normal => (Normal, 0.0, stdev),
                Uniform => (Uniform, -stdev * 3f64.sqrt(), stdev * 12f64.sqrt()),
            }
        }
    };
    if spread == 0.0 && !offset.is_nan() {
        return Ok(vec![offset as f32; len]);
    }
    if !(offset.is_finite() && spread.is_finite() && spread > 0.0) {
        bail!(
            "cannot initialise {name:?} with {init:?}: the numbers must be finite, and the spread not negative"
        );
    }
    let stream = Stream::new(seed, name);
    let mut values = vec![0f32; len];
    values.par_chunks_mut(2).with_min_len(4096).enumerate().for_each(|(pair, values)| {
        let draws = match distribution {
            Normal => stream.normals(pair),
            Uniform => [stream.uniform(2 * pair), stream.uniform(2 * pair + 1)],
        };
        for (value, draw) in values.iter_mut().zip(draws) {
            *value = (offset + spread * draw) as f32;
        }
    });
    Ok(values)
}
