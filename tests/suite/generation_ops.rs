//! The ops that a step of generation has for its queries, keys and values.

use crate::oracle::{compare_chain, inputs, wide};
use crate::support::*;
use anyhow::Result;
use candle_apex::ops::{Norm, TokenWriter};
use candle_apex::rotary_emb::Rope;
use candle_core::{D, DType, Device, Tensor};

on_each_device!(
    heads_are_normalized_and_then_rotated,
    each_row_gets_its_token_at_its_position,
    bad_writes_are_refused,
);

const EPS: f64 = 0.1;

/// An RMSNorm and rope in candle's ops. `angles` is `[batch, time, half]`.
fn plainly(xs: &Tensor, weight: &Tensor, angles: &Tensor) -> candle_core::Result<Tensor> {
    let (batch, time, half) = angles.dims3()?;
    let size = weight.dim(0)?;
    let heads = xs.reshape((batch, time, (), size))?;
    let roots = (heads.sqr()?.mean_keepdim(D::Minus1)? + EPS)?.sqrt()?;
    let heads = heads.broadcast_div(&roots)?.broadcast_mul(weight)?;
    let cos = angles.cos()?.unsqueeze(2)?;
    let sin = angles.sin()?.unsqueeze(2)?;
    let first = heads.narrow(3, 0, half)?;
    let second = heads.narrow(3, half, half)?;
    let mut parts = vec![
        (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
        (first.broadcast_mul(&sin)? + second.broadcast_mul(&cos)?)?,
    ];
    if size > 2 * half {
        parts.push(heads.narrow(3, 2 * half, size - 2 * half)?);
    }
    Tensor::cat(&parts, 3)?.flatten_from(2)
}

fn heads_are_normalized_and_then_rotated(device: &Device) -> Result<()> {
    for (size, half) in [(8, 4), (6, 3), (128, 64), (136, 68), (256, 32), (512, 256)] {
        let angles = (random(&[2, 3, half], 9, DType::F32, device)? * 3.0)?;
        let rope = Rope::new(&angles.cos()?, &angles.sin()?).partial(true);
        let angles = wide(&angles)?;
        let ours = |tensors: &[Tensor]| {
            let q_norm = Norm::rms(EPS).affine(&tensors[2], None);
            let k_norm = Norm::rms(EPS).affine(&tensors[3], None);
            let qk = rope.forward_normed([&tensors[0], &tensors[1]], [&q_norm, &k_norm], size)?;
            Tensor::cat(&qk, 2)
        };
        let reference = |tensors: &[Tensor]| {
            let q = plainly(&tensors[0], &tensors[2], &angles)?;
            let k = plainly(&tensors[1], &tensors[3], &angles)?;
            Tensor::cat(&[q, k], 2)
        };
        for dtype in DTYPES {
            let what = format!("heads of {size} in {dtype:?}");
            let shapes: [&[usize]; 4] = [&[2, 3, 5 * size], &[2, 3, size], &[size], &[size]];
            let tensors = inputs(&shapes, 1.0, dtype, device)?;
            compare_chain(&what, 3, &tensors, ours, reference)?;

            // Without gradients a GPU has a kernel of its own, which also rounds twice.
            let constants = Vec::from_iter(tensors.iter().map(Tensor::detach));
            let exact = reference(&constants.iter().map(wide).collect::<Result<Vec<_>, _>>()?)?;
            let share = match dtype {
                DType::BF16 => 8e-3,
                DType::F16 => 1e-3,
                _ => 1e-5,
            };
            crate::decoders::assert_near(&ours(&constants)?, &exact, share, &what);
        }
    }
    Ok(())
}

fn each_row_gets_its_token_at_its_position(device: &Device) -> Result<()> {
    let positions = [4, 0, 2];
    let writer = TokenWriter::new(&Tensor::new(&positions.map(|at| at as i64), device)?, 5)?;
    for dtype in DTYPES {
        for widths in [[3, 8], [1032, 131]] {
            let keys = random(&[3, 5, widths[0]], 0, dtype, device)?;
            let values_cache = random(&[3, 7, widths[1]], 1, dtype, device)?;
            let new_keys = random(&[3, 1, widths[0]], 2, dtype, device)?;
            let new_values = random(&[3, 1, widths[1]], 3, dtype, device)?;
            let expected_of = |cache: &Tensor, tokens: &Tensor| -> Result<Vec<f64>> {
                let (_, capacity, width) = cache.dims3()?;
                let mut expected = values(cache);
                for (row, token) in values(tokens).chunks(width).enumerate() {
                    let start = (row * capacity + positions[row]) * width;
                    expected[start..][..width].copy_from_slice(token);
                }
                Ok(expected)
            };
            let expected_keys = expected_of(&keys, &new_keys)?;
            let expected_values = expected_of(&values_cache, &new_values)?;
            writer.write([&keys, &values_cache], [&new_keys, &new_values])?;
            assert_eq!(values(&keys), expected_keys);
            assert_eq!(values(&values_cache), expected_values);
        }
    }
    Ok(())
}

fn bad_writes_are_refused(device: &Device) -> Result<()> {
    let positions = Tensor::new(&[1u32, 5], device)?;
    assert_error(TokenWriter::new(&positions, 5), &["is 5", "below 5"]);

    let writer = TokenWriter::new(&positions, 6)?;
    let ones = Tensor::ones((2, 1, 4), DType::F32, device)?;
    let cache = Tensor::zeros((2, 6, 4), DType::F32, device)?;
    let short = Tensor::zeros((2, 5, 4), DType::F32, device)?;
    let result = writer.write([&cache, &short], [&ones, &ones]);
    assert_error(result, &["[2, 5, 4]", "6 or more"]);
    assert_eq!(values(&cache), [0.0; 48]);
    Ok(())
}
