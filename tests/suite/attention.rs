//! Attention in every layout, against its definition.

use crate::oracle::*;
use crate::support::*;
use anyhow::Result;
use candle_apex::Generator;
use candle_apex::ops::Attention;
use candle_core::{DType, Device, Tensor, Var};

on_each_device!(
    every_size_and_layout,
    padding_and_masks,
    very_large_scores,
    bad_input_is_refused
);

/// `[batch, heads, time, size]` in and out. `keep` and `bias` broadcast to the scores.
pub fn reference(
    qkv: &[Tensor],
    causal: bool,
    keep: &Tensor,
    bias: &Tensor,
) -> candle_core::Result<Tensor> {
    let (_, heads, queries, size) = qkv[0].dims4()?;
    let (_, kv_heads, keys, _) = qkv[1].dims4()?;
    let serving = Tensor::from_iter(
        (0..heads).map(|head| (head / (heads / kv_heads)) as u32),
        &Device::Cpu,
    )?;
    let [k, v] = [&qkv[1], &qkv[2]].map(|x| x.contiguous()?.index_select(&serving, 1));
    let seen =
        (0..queries * keys).map(|i| f64::from(!causal || i % keys + queries <= i / keys + keys));
    let keep = Tensor::from_iter(seen, &Device::Cpu)?
        .reshape((queries, keys))?
        .broadcast_mul(keep)?;
    let scores =
        (qkv[0].contiguous()?.matmul(&k?.t()?)? / (size as f64).sqrt())?.broadcast_add(bias)?;
    masked_softmax(&scores, &keep)?.matmul(&v?)
}

pub fn constant(value: f64) -> Tensor {
    Tensor::new(value, &Device::Cpu).unwrap()
}

pub fn by_time(x: &Tensor) -> candle_core::Result<Tensor> {
    x.transpose(1, 2)?.flatten_from(2)
}

fn every_size_and_layout(device: &Device) -> Result<()> {
    let one = constant(1.0);
    let zero = constant(0.0);
    // Heads, kv_heads, queries, keys and size.
    let cases = [
        (2, 2, 128, 128, 64),
        (4, 2, 131, 131, 32),
        (3, 1, 65, 65, 128),
        (1, 1, 1, 1, 64),
        (2, 1, 5, 150, 72),
        (2, 2, 140, 33, 64),
        (1, 1, 270, 270, 12),
        (4, 2, 200, 200, 256),
        (1, 1, 40, 70, 264),
        (4, 1, 270, 270, 512),
        (2, 1, 2, 17_000, 4),
        (70, 70, 66, 66, 8),
        (33_000, 33_000, 2, 2, 2),
    ];
    for (index, (heads, kv_heads, queries, keys, size)) in cases.into_iter().enumerate() {
        for (dtype, causal) in DTYPES
            .into_iter()
            .flat_map(|dtype| [(dtype, false), (dtype, true)])
        {
            let kv = [2, kv_heads, keys, size];
            let qkv = inputs(&[&[2, heads, queries, size], &kv, &kv], 1.5, dtype, device)?;
            let attention = Attention::new(heads).kv_heads(kv_heads).causal(causal);
            let what = format!("case {index}, causal {causal}");
            let expected = |x: &[Tensor]| reference(x, causal, &one, &zero);
            let ours = |x: &[Tensor]| match (index + usize::from(causal)) % 3 {
                0 => by_time(&attention.forward(&x[0], &x[1], &x[2])?),
                1 if queries == keys => attention.forward_packed(&Tensor::cat(
                    &[by_time(&x[0])?, by_time(&x[1])?, by_time(&x[2])?],
                    2,
                )?),
                _ => attention.forward(&by_time(&x[0])?, &by_time(&x[1])?, &by_time(&x[2])?),
            };
            compare(&what, &qkv, ours, |x: &[Tensor]| by_time(&expected(x)?))?;
        }
    }
    let empty = Tensor::zeros((2, 0, 48), DType::BF16, device)?;
    assert_eq!(Attention::new(2).forward_packed(&empty)?.dims(), [2, 0, 16]);
    Ok(())
}

fn padding_and_masks(device: &Device) -> Result<()> {
    let zero = constant(0.0);
    let len = 100;
    // Padded on the right, on the left past a whole tile, and all over.
    let usable = (0..3 * len).map(|i| i64::from([i % len < 37, i % len >= 70, false][i / len]));
    let usable = Tensor::from_iter(usable, device)?.reshape((3, len))?;
    let keep = wide(&usable)?.reshape((3, 1, 1, len))?;
    let bias = random(&[2, len, len], 7, DType::F32, device)?.t()?;
    for (dtype, causal) in DTYPES
        .into_iter()
        .flat_map(|dtype| [(dtype, false), (dtype, true)])
    {
        let qkv = inputs(&[&[3, 2, len, 32][..]; 3], 1.5, dtype, device)?;
        let plain = Attention::new(2).causal(causal);
        for (what, attention, bias) in [
            ("key mask", plain.clone().key_mask(&usable), &zero),
            (
                "integer mask",
                plain.clone().mask(&usable.reshape((3, 1, 1, len))?),
                &zero,
            ),
            (
                "float mask",
                plain.clone().key_mask(&usable).mask(&bias),
                &wide(&bias)?,
            ),
        ] {
            compare(
                what,
                &qkv,
                |x: &[Tensor]| attention.forward(&x[0], &x[1], &x[2]),
                |x: &[Tensor]| reference(x, causal, &keep, bias),
            )?;
        }
    }
    Ok(())
}

fn bad_input_is_refused(device: &Device) -> Result<()> {
    let x = random(&[2, 5, 48], 0, DType::F16, device)?;
    assert_error(
        Attention::new(5).forward_packed(&x),
        &["[2, 5, 48]", "5 + 2·5"],
    );
    assert_error(Attention::new(0).forward_packed(&x), &["0 heads"]);
    assert_error(
        Attention::new(4).kv_heads(3).forward_packed(&x),
        &["3 kv_heads"],
    );
    assert_error(
        Attention::new(4).kv_heads(2).forward(&x, &x, &x),
        &["[2, 5, 48]"],
    );
    assert_error(
        Attention::new(2).forward(&x, &x.to_dtype(DType::F32)?, &x),
        &["k is f32"],
    );
    assert_error(
        Attention::new(2).key_mask(&x).forward_packed(&x),
        &["key mask", "[2, 5]"],
    );
    assert_error(
        Attention::new(2).mask(&x).forward_packed(&x),
        &["broadcast to [2, 2, 5, 5]"],
    );
    let causal = Attention::new(2).causal(true);
    let ids = Tensor::zeros((2, 5), DType::U32, device)?;
    assert_error(
        causal.clone().window(0).forward_packed(&x),
        &["window is 0"],
    );
    assert_error(
        Attention::new(2).window(3).forward_packed(&x),
        &["window of 3", "causal"],
    );
    for cap in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert_error(
            causal.clone().soft_cap(cap).forward_packed(&x),
            &["soft cap", "positive"],
        );
    }
    assert_error(
        causal.clone().documents(&ids.t()?).forward_packed(&x),
        &["document ids", "[5, 2]", "[2, 5]"],
    );
    assert_error(
        causal
            .clone()
            .documents(&ids.to_dtype(DType::F32)?)
            .forward_packed(&x),
        &["integers"],
    );
    assert_error(
        causal.documents(&ids).forward(&x.narrow(1, 0, 2)?, &x, &x),
        &["2 queries and 5 keys"],
    );
    assert_error(
        Attention::new(2)
            .dropout(1.0, &Generator::new(0))
            .forward_packed(&x),
        &["dropout probability is 1.0"],
    );
    Ok(())
}

/// Whole multiples of a power of two, so that every score is exact in f32, and many are tied.
fn very_large_scores(device: &Device) -> Result<()> {
    for (dtype, size, unit) in [
        (DType::BF16, 64, 128.0),
        (DType::BF16, 128, 4096.0),
        (DType::F16, 72, 64.0),
        (DType::F16, 64, 4096.0),
        (DType::BF16, 256, 128.0),
    ] {
        let shape = [1, 2, 150, size];
        // Every third query is small, so that a tile has rows of both kinds.
        let rows = Tensor::from_iter(
            (0..150).map(|row| if row % 3 == 0 { f64::recip(unit) } else { unit }),
            &Device::Cpu,
        )?;
        let whole =
            |seed| anyhow::Ok((random(&shape, seed, DType::F64, &Device::Cpu)? * 1.4)?.round()?);
        let exact = [
            whole(1)?.broadcast_mul(&rows.unsqueeze(1)?)?,
            (whole(2)? * unit)?,
            whole(3)?,
            whole(4)?,
        ];
        let leaves = |dtype, device| {
            let leaf = |tensor: &Tensor| {
                Ok(Var::from_tensor(&tensor.to_dtype(dtype)?.to_device(device)?)?.into_inner())
            };
            exact.iter().map(leaf).collect::<Result<Vec<_>>>()
        };
        let given = leaves(dtype, device)?;
        let wide = leaves(DType::F64, &Device::Cpu)?;
        let out = Attention::new(2)
            .causal(true)
            .forward(&given[0], &given[1], &given[2])?;
        let later = ((Tensor::tril2(150, DType::F64, &Device::Cpu)? - 1.0)? * 1e30)?;
        let scores =
            (wide[0].matmul(&wide[1].t()?)? / (size as f64).sqrt())?.broadcast_add(&later)?;
        let weights = scores
            .broadcast_sub(&scores.detach().max_keepdim(3)?)?
            .exp()?;
        let expected = weights
            .broadcast_div(&weights.sum_keepdim(3)?)?
            .matmul(&wide[2])?;
        let what = format!("{dtype:?}, head size {size}, unit {unit}");
        assert_within(&values(&out), &values(&expected), (0.0, 1e-2), &what);
        let grads = candle_apex::autograd::backward(&out, &given[3])?;
        let exact_grads = (expected * &wide[3])?.sum_all()?.backward()?;
        for (index, name) in ["q", "k", "v"].into_iter().enumerate() {
            let expected = values(grad(&exact_grads, &wide[index]));
            let largest = expected
                .iter()
                .fold(0.0, |largest, value| value.abs().max(largest));
            assert_within(
                &values(grad(&grads, &given[index])),
                &expected,
                (0.0, 0.02 * largest),
                &format!("{what}: d{name}"),
            );
        }
    }
    Ok(())
}
