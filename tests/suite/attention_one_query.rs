//! Attention for one query in each row, for which a GPU has a kernel of its own.

use crate::oracle::{inputs, wide};
use crate::support::*;
use anyhow::Result;
use candle_apex::ops::Attention;
use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

on_each_device!(each_size_and_option_gives_the_softmax);

#[derive(Debug)]
struct Case {
    rows: usize,
    kv_heads: usize,
    group: usize,
    keys: usize,
    size: usize,
    window: Option<usize>,
    cap: Option<f64>,
    has_sinks: bool,
    /// The share of the keys that a mask lets through, if there is one.
    shown: Option<f64>,
}

impl Case {
    fn draw(rng: &mut StdRng) -> Self {
        let mut pick = |choices: &[usize]| *choices.choose(rng).expect("a choice");
        Self {
            rows: pick(&[1, 3]),
            kv_heads: pick(&[1, 2]),
            group: pick(&[1, 2, 7, 8, 9]),
            keys: pick(&[1, 15, 16, 17, 65, 256, 257, 2100]),
            size: pick(&[8, 64, 72, 128, 136, 256, 264]),
            window: Some(pick(&[0, 0, 1, 40])).filter(|&keys| keys > 0),
            cap: rng.random::<bool>().then_some(2.0),
            has_sinks: rng.random(),
            shown: *[None, Some(0.0), Some(0.02), Some(0.7)]
                .choose(rng)
                .expect("a choice"),
        }
    }

    fn check(&self, rng: &mut StdRng, dtype: DType, device: &Device) -> Result<()> {
        let &Self {
            rows,
            kv_heads,
            group,
            keys,
            size,
            ..
        } = self;
        let heads = kv_heads * group;
        // The keys and values are the start of a longer cache.
        let cache: &[usize] = &[rows, keys + 3, kv_heads * size];
        let given = inputs(
            &[&[rows, 1, heads * size], cache, cache, &[heads]],
            1.5,
            dtype,
            device,
        )?;
        let k = given[1].narrow(1, 0, keys)?;
        let v = given[2].narrow(1, 0, keys)?;
        let mask = (0..rows * keys).map(|_| u8::from(rng.random_bool(self.shown.unwrap_or(1.0))));
        let mask = Tensor::from_iter(mask, device)?.reshape((rows, keys))?;

        let mut attention = Attention::new(heads).kv_heads(kv_heads).causal(true);
        let by_head = |tensor: &Tensor| {
            wide(tensor)?
                .reshape((rows, keys, kv_heads, size))?
                .transpose(1, 2)?
                .contiguous()
        };
        let q = wide(&given[0])?.reshape((rows, kv_heads, group, size))?;
        let mut scores = (q.matmul(&by_head(&k)?.t()?)? / (size as f64).sqrt())?;
        if let Some(cap) = self.cap {
            attention = attention.soft_cap(cap);
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let mut weights = scores.exp()?;
        if self.shown.is_some() {
            attention = attention.key_mask(&mask);
            weights = weights.broadcast_mul(&wide(&mask)?.reshape((rows, 1, 1, keys))?)?;
        }
        if let Some(window) = self.window {
            attention = attention.window(window);
            let is_near = (0..keys).map(|key| f64::from(key + window >= keys));
            weights = weights.broadcast_mul(&Tensor::from_iter(is_near, &Device::Cpu)?)?;
        }
        let mut totals = (weights.sum_keepdim(3)? + 1e-100)?;
        if self.has_sinks {
            attention = attention.sinks(&given[3]);
            totals =
                totals.broadcast_add(&wide(&given[3])?.exp()?.reshape((kv_heads, group, 1))?)?;
        }
        let expected = weights.broadcast_div(&totals)?.matmul(&by_head(&v)?)?;

        let (relative, absolute) = tolerance(dtype);
        let actual = values(&attention.forward(&given[0], &k, &v)?);
        let bounds = (relative, absolute + relative / 2.0);
        assert_within(
            &actual,
            &values(&expected),
            bounds,
            &format!("{self:?} in {dtype:?}"),
        );
        Ok(())
    }
}

fn each_size_and_option_gives_the_softmax(device: &Device) -> Result<()> {
    for seed in seeds(90) {
        let rng = &mut StdRng::seed_from_u64(seed);
        Case::draw(rng).check(rng, DTYPES[seed as usize % 3], device)?;
    }
    Ok(())
}
