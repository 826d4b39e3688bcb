//! Attention's options, alone and in random mixes, against its definition in f64.

use crate::oracle::*;
use crate::small_run::undisturbed;
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::graph::CapturedStep;
use candle_apex::ops::Attention;
use candle_apex::optim::{FusedSgd, SgdConfig};
use candle_apex::{Generator, linear, loss};
use candle_core::DType::{self, BF16, F16, F32, F64, I64, U8, U32};
use candle_core::{Device, Module, Tensor};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use std::ops::RangeInclusive;

on_each_device!(
    each_option_alone,
    random_mixes,
    long_rows,
    many_heads_share_their_keys,
    a_trained_bias_of_any_shape,
    a_row_that_a_mask_lowers_everywhere_is_uniform,
    options_replay_in_a_graph
);

/// On both sides of the edges of a tile, a step and a block.
const LENGTHS: [usize; 16] = [
    1, 2, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 385,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Extra {
    Window,
    Documents,
    Cap,
    Padding,
    Mask,
    LearnedMask,
    Dropout,
}

const EXTRAS: [Extra; 7] = [
    Extra::Window,
    Extra::Documents,
    Extra::Cap,
    Extra::Padding,
    Extra::Mask,
    Extra::LearnedMask,
    Extra::Dropout,
];

/// Its tensors are on the CPU.
#[derive(Debug, Default)]
struct Case {
    /// Of the scores.
    shape: [usize; 4],
    kv_heads: usize,
    size: usize,
    causal: bool,
    window: Option<usize>,
    cap: Option<f64>,
    drop_p: f32,
    documents: Option<Tensor>,
    key_mask: Option<Tensor>,
    mask: Option<Tensor>,
    learns_mask: bool,
}

fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

fn integers(rng: &mut StdRng, values: Vec<u8>, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(pick(rng, &[U8, U32, I64]))?)
}

impl Case {
    fn draw(rng: &mut StdRng, lengths: &[usize], size: usize, extras: &[Extra]) -> Result<Self> {
        Self::draw_with_groups(rng, lengths, size, extras, 1..=3)
    }

    /// `group_sizes` are the numbers of query heads that a head of keys may serve.
    fn draw_with_groups(
        rng: &mut StdRng,
        lengths: &[usize],
        size: usize,
        extras: &[Extra],
        group_sizes: RangeInclusive<usize>,
    ) -> Result<Self> {
        let has = |extra| extras.contains(&extra);
        let kv_heads = rng.random_range(1..=2);
        let keys = pick(rng, lengths);
        let queries = if has(Extra::Documents) || rng.random() {
            keys
        } else {
            pick(rng, lengths)
        };
        let batches = rng.random_range(1..=2);
        let mut case = Self {
            shape: [
                batches,
                kv_heads * rng.random_range(group_sizes),
                queries,
                keys,
            ],
            kv_heads,
            size,
            causal: has(Extra::Window) || rng.random(),
            window: has(Extra::Window).then(|| pick(rng, &[1, 2, 33, 64, 65, 130, 1 << 40])),
            cap: has(Extra::Cap).then(|| pick(rng, &[0.5, 3.0, 50.0])),
            drop_p: if has(Extra::Dropout) {
                pick(rng, &[0.1, 0.5])
            } else {
                0.0
            },
            learns_mask: has(Extra::LearnedMask),
            ..Self::default()
        };
        if has(Extra::Documents) {
            // Ids come again, and still start another document.
            let rate = pick(rng, &[0.004, 0.02, 0.5]);
            let mut id = 0;
            let next = |_| {
                id = (id + u8::from(rng.random_bool(rate))) % 2;
                id
            };
            let ids = Vec::from_iter((0..batches * keys).map(next));
            case.documents = Some(integers(rng, ids, &[batches, keys])?);
        }
        if has(Extra::Padding) {
            let mut usable = Vec::new();
            for _ in 0..batches {
                let ends = [
                    0,
                    rng.random_range(0..keys),
                    rng.random_range(0..=keys),
                    keys,
                ];
                let span = pick(rng, &ends[..2])..pick(rng, &ends[2..]);
                let holes = pick(rng, &[0.0, 0.0, 0.3]);
                usable.extend(
                    (0..keys)
                        .map(|key| 7 * u8::from(span.contains(&key) && !rng.random_bool(holes))),
                );
            }
            case.key_mask = Some(integers(rng, usable, &[batches, keys])?);
        }
        if has(Extra::Mask) || case.learns_mask {
            case.mask = Some(case.draw_mask(rng)?);
        }
        Ok(case)
    }

    fn draw_mask(&self, rng: &mut StdRng) -> Result<Tensor> {
        let sides = self
            .shape
            .map(|side| if rng.random_bool(0.7) { side } else { 1 });
        let shape = &sides[pick(rng, &[0, 0, 1, 2])..];
        let count = shape.iter().product();
        if !self.learns_mask && rng.random_bool(0.35) {
            let usable = Vec::from_iter((0..count).map(|_| 3 * u8::from(rng.random_bool(0.7))));
            return integers(rng, usable, shape);
        }
        let value = |_| {
            if rng.random_bool(0.1) {
                f64::NEG_INFINITY
            } else {
                rng.random_range(-2.0..2.0)
            }
        };
        let values = Vec::from_iter((0..count).map(value));
        let dtype = if self.learns_mask {
            F32
        } else {
            pick(rng, &DTYPES)
        };
        Ok(tensor(&values, dtype, &Device::Cpu)?.reshape(shape)?)
    }

    fn attention(&self, device: &Device) -> candle_core::Result<Attention> {
        let plain = Attention::new(self.shape[1])
            .kv_heads(self.kv_heads)
            .causal(self.causal);
        let mut attention = plain.dropout(self.drop_p, &Generator::new(5));
        attention = self.window.into_iter().fold(attention, Attention::window);
        attention = self.cap.into_iter().fold(attention, Attention::soft_cap);
        let setters = [Attention::documents, Attention::key_mask, Attention::mask];
        for (given, set) in [&self.documents, &self.key_mask, &self.mask]
            .into_iter()
            .zip(setters)
        {
            if let Some(given) = given {
                attention = set(attention, &given.to_device(device)?);
            }
        }
        Ok(attention)
    }

    /// 1 for each score that counts, as `[batch, 1, queries, keys]`.
    fn seen(&self) -> Result<Tensor> {
        let [batches, _, queries, keys] = self.shape;
        let ids = self.documents.as_ref().map(values);
        let usable = self.key_mask.as_ref().map(values);
        let mut seen = Vec::new();
        for batch in 0..batches {
            let row = batch * keys;
            let starts_document = |token: usize| {
                ids.as_ref()
                    .is_some_and(|ids| token > 0 && ids[row + token] != ids[row + token - 1])
            };
            let count = |count: &mut usize, token| {
                *count += usize::from(starts_document(token));
                Some(*count)
            };
            let documents = Vec::from_iter((0..keys.max(queries)).scan(0, count));
            for (query, key) in (0..queries * keys).map(|at| (at / keys, at % keys)) {
                let behind = (query + keys).checked_sub(queries + key);
                let is_near = !self.causal
                    || behind.is_some_and(|behind| behind < self.window.unwrap_or(keys));
                let is_usable = usable
                    .as_ref()
                    .is_none_or(|usable| usable[row + key] != 0.0);
                seen.push(f64::from(
                    is_near && is_usable && documents[query] == documents[key],
                ));
            }
        }
        Ok(Tensor::from_vec(
            seen,
            (batches, 1, queries, keys),
            &Device::Cpu,
        )?)
    }

    fn check(&self, what: &str, dtype: DType, device: &Device) -> Result<()> {
        let [batches, heads, queries, keys] = self.shape;
        let size = self.size;
        let kv = [batches, self.kv_heads, keys, size];
        let mut given = inputs(
            &[&[batches, heads, queries, size], &kv, &kv],
            1.5,
            dtype,
            device,
        )?;
        given.extend(
            self.mask
                .as_ref()
                .filter(|_| self.learns_mask)
                .map(|mask| mask.to_device(device))
                .transpose()?,
        );
        let ours = |x: &[Tensor]| {
            x[3..]
                .iter()
                .fold(self.attention(device)?, Attention::mask)
                .forward(&x[0], &x[1], &x[2])
        };
        let seen = self.seen()?;
        let factors = dropout_factors(self.shape, self.drop_p)?;
        let reference = |x: &[Tensor]| {
            let serving = (0..heads).map(|head| (head / (heads / self.kv_heads)) as u32);
            let serving = Tensor::from_iter(serving, &Device::Cpu)?;
            let [k, v] = [&x[1], &x[2]].map(|x| x.index_select(&serving, 1));
            let mut scores = (x[0].matmul(&k?.t()?)? / (size as f64).sqrt())?;
            if let Some(cap) = self.cap {
                scores = ((scores / cap)?.tanh()? * cap)?;
            }
            if let Some(mask) = x.get(3).or(self.mask.as_ref()) {
                let bias = if mask.dtype().is_int() {
                    mask.ne(0.0)?.to_dtype(F64)?.log()?
                } else {
                    mask.to_dtype(F64)?
                };
                scores = scores.broadcast_add(&bias)?;
            }
            masked_softmax(&scores, &seen)?
                .broadcast_mul(&factors)?
                .matmul(&v?)
        };
        // The result, the weights and the scores' gradient are each rounded on the way to a gradient.
        // Where each query sees one key, the scores' gradient is 0 but for the rounding of the result.
        let most_keys = seen.sum(3)?.max_all()?.to_scalar::<f64>()?;
        let floor = if most_keys > 1.0 { 0.0 } else { 0.25 };
        compare_with_floor(
            &format!("{what}: {self:?}"),
            3,
            floor,
            &given,
            ours,
            reference,
        )
    }
}

/// What the CPU's dropout multiplies each weight by. With equal scores and unit vectors as values, that is the result.
fn dropout_factors([batches, heads, queries, keys]: [usize; 4], drop_p: f32) -> Result<Tensor> {
    if drop_p == 0.0 {
        return Ok(Tensor::new(1f64, &Device::Cpu)?);
    }
    let units = Tensor::eye(keys, F32, &Device::Cpu)?.broadcast_as((batches, heads, keys, keys))?;
    let zeros = Tensor::zeros((batches, heads, queries, keys), F32, &Device::Cpu)?;
    let weights = Attention::new(heads)
        .dropout(drop_p, &Generator::new(5))
        .forward(&zeros, &units, &units)?;
    Ok((weights.ne(0.0)?.to_dtype(F64)? / (1.0 - f64::from(drop_p)))?)
}

fn each_option_alone(device: &Device) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(0);
    for extra in EXTRAS {
        for (size, dtype) in [
            (64, BF16),
            (64, F16),
            (128, BF16),
            (96, F16),
            (256, BF16),
            (136, F16),
            (8, F32),
        ] {
            Case::draw(rng, &[129, 200], size, &[extra])?.check("alone", dtype, device)?;
        }
    }
    Ok(())
}

fn a_trained_bias_of_any_shape(device: &Device) -> Result<()> {
    for seed in seeds(24) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let other = pick(
            rng,
            &[Extra::Dropout, Extra::Padding, Extra::Window, Extra::Mask],
        );
        let size = pick(rng, &[64, 64, 128, 256]);
        let dtype = pick(rng, &[BF16, F16]);
        let mut case = Case::draw(rng, &[17, 64, 129, 193], size, &[Extra::LearnedMask, other])?;
        case.mask = case.mask.map(|mask| mask.to_dtype(dtype)).transpose()?;
        case.check(&format!("case {seed}"), dtype, device)?;
    }
    Ok(())
}

fn random_mixes(device: &Device) -> Result<()> {
    seeds(150).try_for_each(|seed| {
        let rng = &mut StdRng::seed_from_u64(seed);
        let chance = |extra| {
            if extra == Extra::LearnedMask {
                0.1
            } else {
                0.4
            }
        };
        let extras = Vec::from_iter(
            EXTRAS
                .into_iter()
                .filter(|&extra| rng.random_bool(chance(extra))),
        );
        let size = pick(rng, &[8, 40, 64, 64, 72, 128, 128, 192, 256]);
        let dtype = pick(rng, &[BF16, BF16, F16, F16, F32]);
        Case::draw(rng, &LENGTHS, size, &extras)?.check(&format!("case {seed}"), dtype, device)
    })
}

/// The ring of tiles goes round several times, and a thread that looks for documents has more than one token.
fn long_rows(device: &Device) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(1);
    let mixes: [&[Extra]; 3] = [
        &[Extra::Documents, Extra::Padding],
        &[Extra::Window, Extra::Mask],
        &[Extra::LearnedMask],
    ];
    for (size, extras) in [64, 128, 16].into_iter().zip(mixes) {
        Case::draw(rng, &[1100], size, extras)?.check("long", BF16, device)?;
    }
    Ok(())
}

/// A GPU then spreads a head of keys over several blocks, and adds up their gradients.
fn many_heads_share_their_keys(device: &Device) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(2);
    let mixes: [&[Extra]; 4] = [
        &[Extra::Dropout, Extra::Padding],
        &[Extra::Window, Extra::Mask],
        &[Extra::Documents, Extra::Cap],
        &[Extra::LearnedMask],
    ];
    for (size, extras) in [64, 128, 256, 24].into_iter().zip(mixes) {
        let case = Case::draw_with_groups(rng, &[193, 257], size, extras, 8..=9)?;
        case.check("in bf16", BF16, device)?;
        case.check("in f16", F16, device)?;
    }
    // With this many keys, a block takes some of the query heads, and not only one.
    let many_keys = Case {
        shape: [2, 16, 200, 2100],
        kv_heads: 2,
        size: 72,
        causal: true,
        ..Case::default()
    };
    many_keys.check("many keys", BF16, device)
}

/// transformers hides scores with the lowest finite value, and not with minus infinity.
fn a_row_that_a_mask_lowers_everywhere_is_uniform(device: &Device) -> Result<()> {
    let qkv = inputs(&[&[1, 1, 70, 64][..]; 3], 1.0, BF16, device)?;
    let lowered = (0..70 * 70).map(|at| {
        if at < 70 || at % 70 != 3 {
            f32::MIN
        } else {
            0.0
        }
    });
    let mask = Tensor::from_iter(lowered, device)?.reshape((70, 70))?;
    let out = Attention::new(1)
        .mask(&mask)
        .forward(&qkv[0], &qkv[1], &qkv[2])?;
    let v = wide(&qkv[2])?;
    let expected = Tensor::cat(
        &[
            v.mean_keepdim(2)?,
            v.narrow(2, 3, 1)?.repeat((1, 1, 69, 1))?,
        ],
        2,
    )?;
    assert_close(&out, &values(&expected), "the result");
    Ok(())
}

fn options_replay_in_a_graph(device: &Device) -> Result<()> {
    let batch = |step: usize| -> Result<[Tensor; 4]> {
        let by_token = |of: &dyn Fn(usize) -> usize| {
            Tensor::from_iter((0..2 * 70).map(|token| of(token) as u32), device)?.reshape((2, 70))
        };
        Ok([
            random(&[2, 70, 16], step as u64, BF16, device)?,
            by_token(&|token| token / (20 + step))?,
            by_token(&|token| usize::from(token % 70 < 60 - step))?,
            random(&[70, 70], step as u64, F32, device)?,
        ])
    };
    let losses = |captured: bool| -> Result<Vec<_>> {
        let vars = MixedVarMap::new(Precision::Bf16);
        let generator = Generator::new(1);
        let qkv = linear(16, 48, vars.var_builder(device))?;
        let mut optimizer = FusedSgd::for_vars(&vars, SgdConfig::new(0.5))?;
        let mut scaler = unscaled(device)?;
        let loss = |batch: &[Tensor]| {
            let attention = Attention::new(2)
                .documents(&batch[1])
                .key_mask(&batch[2])
                .mask(&batch[3]);
            let mixed = attention
                .dropout(0.3, &generator)
                .forward_packed(&qkv.forward(&batch[0])?)?;
            loss::mse(&mixed, &batch[0])
        };
        if captured {
            let mut step = CapturedStep::new(&mut optimizer, &mut scaler, loss)?;
            let losses = (0..5)
                .map(|index| Ok(values(&step.run(&batch(index)?)?)))
                .collect();
            assert_eq!(step.graphs(), usize::from(device.is_cuda()));
            return losses;
        }
        let plain_step = |index| {
            let loss = loss(&batch(index)?)?;
            let grads = scaler.backward(&loss)?;
            scaler.step(&mut optimizer, &grads)?;
            Ok(values(&loss))
        };
        (0..5).map(plain_step).collect()
    };
    undisturbed(device, || {
        assert_eq!(losses(true)?, losses(false)?);
        Ok(())
    })
}

#[test]
fn dropout_keeps_its_share_and_has_no_pattern() -> Result<()> {
    const SIDE: usize = 512;
    let drop_p = 0.25;
    let dropped = Vec::from_iter(
        values(&dropout_factors([1, 2, SIDE, SIDE], drop_p as f32)?)
            .iter()
            .map(|&x| x == 0.0),
    );
    let share_at = |distance: usize| {
        let both = dropped
            .iter()
            .zip(&dropped[distance..])
            .filter(|(a, b)| **a && **b);
        both.count() as f64 / (dropped.len() - distance) as f64
    };
    assert_within(&[share_at(0)], &[drop_p], (0.0, 0.003), "the share");
    let near = (0..5)
        .flat_map(|down| (0..5).map(move |across| down * SIDE + across))
        .skip(1);
    for distance in near.chain([
        SIDE - 1,
        8,
        16,
        32,
        64,
        32 * SIDE,
        32 * SIDE + 32,
        64 * SIDE,
        SIDE * SIDE,
    ]) {
        assert_within(
            &[share_at(distance)],
            &[drop_p * drop_p],
            (0.0, 0.002),
            &format!("pairs {distance} apart"),
        );
    }
    Ok(())
}
