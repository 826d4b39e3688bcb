//! The projections, rope and attention as one op, against their definitions in f64.

use crate::attention::{by_time, constant, reference};
use crate::oracle::*;
use crate::rope::{angles, turned};
use crate::support::*;
use anyhow::Result;
use candle_apex::Linear;
use candle_apex::ops::Attention;
use candle_apex::rotary_emb::Rope;
use candle_core::{DType, Device, Tensor};

on_each_device!(
    every_kind_of_rope,
    a_learned_mask_gets_its_gradient,
    shapes_that_do_not_fit_are_refused
);

const WIDTH: usize = 40;

#[derive(Clone, Copy, Debug)]
struct Case {
    time: usize,
    heads: [usize; 2],
    size: usize,
    half: usize,
    interleaved: bool,
    /// Whether each token has a position of its own.
    is_placed: bool,
    has_mask: bool,
}

impl Case {
    fn new(time: usize, heads: [usize; 2], size: usize) -> Self {
        Self {
            time,
            heads,
            size,
            half: size / 2,
            interleaved: false,
            is_placed: false,
            has_mask: false,
        }
    }

    /// The inputs are the tokens, three weights, q's bias and any mask.
    fn check(self, dtype: DType, device: &Device) -> Result<()> {
        let Self {
            time,
            heads: [heads, kv_heads],
            size,
            half,
            interleaved,
            is_placed,
            has_mask,
        } = self;
        let position = |token: usize| {
            if is_placed {
                token * 7 % (time + 3)
            } else {
                token % time
            }
        };
        let positions = Vec::from_iter((0..2 * time).map(|token| position(token) as u32));
        let table = angles(&Vec::from_iter(0..time as u32 + 3), half)?;
        let [cos, sin] =
            [table.cos()?, table.sin()?].map(|wave| wave.to_dtype(DType::F32)?.to_device(device));
        let mut rope = Rope::new(&cos?, &sin?)
            .interleaved(interleaved)
            .partial(size > 2 * half);
        if is_placed {
            rope = rope.at(&Tensor::from_slice(&positions, (2, time), device)?)?;
        }
        let ours = |x: &[Tensor]| {
            let layers = [1, 2, 3]
                .map(|index| Linear::new(x[index].clone(), (index == 1).then(|| x[4].clone())));
            let attention = x[5..]
                .iter()
                .fold(Attention::new(heads).kv_heads(kv_heads), Attention::mask);
            Linear::forward_attention(layers.each_ref(), &x[0], &rope, &attention.causal(true))
        };

        let angles = angles(&positions, half)?.reshape((2, 1, time, half))?;
        let expected = |x: &[Tensor]| {
            let project = |index: usize| x[0].broadcast_matmul(&x[index].t()?);
            let by_head = |ys: Tensor| ys.reshape((2, time, (), size))?.transpose(1, 2);
            let q = turned(
                &by_head(project(1)?.broadcast_add(&x[4])?)?,
                &angles,
                interleaved,
            )?;
            let k = turned(&by_head(project(2)?)?, &angles, interleaved)?;
            let mask = x.get(5).cloned().unwrap_or(constant(0.0));
            by_time(&reference(
                &[q, k, by_head(project(3)?)?],
                true,
                &constant(1.0),
                &mask,
            )?)
        };
        let queries = [heads * size, WIDTH];
        let keys = [kv_heads * size, WIDTH];
        let shapes: [&[usize]; 6] = [
            &[2, time, WIDTH],
            &queries,
            &keys,
            &keys,
            &queries[..1],
            &[time, time],
        ];
        let given = inputs(&shapes[..5 + usize::from(has_mask)], 0.6, dtype, device)?;
        compare_chain(&format!("{self:?}"), 3, &given, ours, expected)
    }
}

/// The first cases are those that a GPU does within its tiles, with heads on both sides of a square's edge.
fn every_kind_of_rope(device: &Device) -> Result<()> {
    let whole = [
        Case::new(1, [1, 1], 64),
        Case::new(131, [6, 2], 64),
        Case::new(65, [3, 1], 128),
        Case::new(70, [2, 1], 256),
        Case::new(200, [8, 1], 64),
    ];
    let others = [
        Case::new(9, [4, 2], 24),
        Case {
            half: 16,
            ..Case::new(9, [2, 2], 64)
        },
        Case {
            interleaved: true,
            ..Case::new(9, [2, 1], 64)
        },
    ];
    for case in whole.into_iter().chain(others) {
        for (dtype, is_placed) in DTYPES
            .into_iter()
            .flat_map(|dtype| [(dtype, false), (dtype, true)])
        {
            Case { is_placed, ..case }.check(dtype, device)?;
        }
    }
    Ok(())
}

fn a_learned_mask_gets_its_gradient(device: &Device) -> Result<()> {
    Case {
        has_mask: true,
        ..Case::new(9, [2, 1], 64)
    }
    .check(DType::BF16, device)
}

fn shapes_that_do_not_fit_are_refused(device: &Device) -> Result<()> {
    let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::BF16, device);
    let table = Tensor::zeros((5, 32), DType::F32, device)?;
    let run = |outs: [usize; 3], input: &[usize]| {
        let layers = outs
            .iter()
            .map(|&outs| Ok(Linear::new(zeros(&[outs, 8])?, None)));
        let layers = layers.collect::<candle_core::Result<Vec<_>>>()?;
        let rope = Rope::new(&table, &table);
        let attention = Attention::new(2).kv_heads(1);
        Linear::forward_attention(
            [&layers[0], &layers[1], &layers[2]],
            &zeros(input)?,
            &rope,
            &attention,
        )
    };
    assert_eq!(run([128, 64, 64], &[3, 5, 8])?.dims(), [3, 5, 128]);
    assert_eq!(run([128, 64, 64], &[3, 0, 8])?.dims(), [3, 0, 128]);
    assert_error(
        run([128, 64, 64], &[5, 8]),
        &["[5, 8]", "[batch, time, width]"],
    );
    assert_error(run([128, 64, 64], &[1, 6, 8]), &["[5, 32]", "6 times"]);
    assert_error(
        run([128, 128, 128], &[1, 5, 8]),
        &["[5, 32]", "size of 128"],
    );
    assert_error(run([128, 64, 32], &[1, 5, 8]), &["[1, 5, 32]"]);
    Ok(())
}
