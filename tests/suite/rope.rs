//! Rope in each layout, with a position for each token, and over part of a head, against f64.

use crate::oracle::*;
use crate::support::*;
use anyhow::Result;
use candle_apex::rotary_emb::{self, Rope};
use candle_core::{D, DType, Device, Tensor};

on_each_device!(
    positions_and_parts_of_heads,
    bad_positions_are_named,
    rotary_embeddings,
);

pub fn angles(positions: &[u32], half: usize) -> candle_core::Result<Tensor> {
    let of =
        |&position: &u32| (0..half).map(move |pair| f64::from(position) * 0.7f64.powi(pair as i32));
    Tensor::from_iter(positions.iter().flat_map(of), &Device::Cpu)?.reshape((positions.len(), half))
}

/// For nine positions.
fn tables(half: usize, device: &Device) -> Result<Rope> {
    let angles = angles(&Vec::from_iter(0..9), half)?;
    let [cos, sin] =
        [angles.cos()?, angles.sin()?].map(|table| table.to_dtype(DType::F32)?.to_device(device));
    Ok(Rope::new(&cos?, &sin?))
}

/// Of `[batch, heads, time, size]` by angles `[batch, 1, time, half]`.
pub fn turned(xs: &Tensor, angles: &Tensor, interleaved: bool) -> candle_core::Result<Tensor> {
    let half = angles.dim(3)?;
    let (batches, heads, time, size) = xs.dims4()?;
    let (axis, pairs) = if interleaved {
        (4, [half, 2])
    } else {
        (3, [2, half])
    };
    let paired = xs
        .narrow(3, 0, 2 * half)?
        .reshape((batches, heads, time, pairs[0], pairs[1]))?;
    let a = paired.narrow(axis, 0, 1)?.squeeze(axis)?;
    let b = paired.narrow(axis, 1, 1)?.squeeze(axis)?;
    let cos = angles.cos()?;
    let sin = angles.sin()?;
    let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
    let second = (a.broadcast_mul(&sin)? + b.broadcast_mul(&cos)?)?;
    let start = Tensor::stack(&[first, second], axis)?.flatten_from(3)?;
    if size == 2 * half {
        Ok(start)
    } else {
        Tensor::cat(
            &[start, xs.narrow(3, 2 * half, size - 2 * half)?],
            D::Minus1,
        )
    }
}

fn positions_and_parts_of_heads(device: &Device) -> Result<()> {
    let positions = [0, 1, 2, 0, 1, 8, 3, 3, 0, 5];
    let ids = Tensor::new(&positions, device)?.reshape((2, 5))?;
    for (size, half) in [(16, 8), (64, 8), (24, 8), (80, 16), (7, 2), (6, 3)] {
        let angles = angles(&positions, half)?.reshape((2, 1, 5, half))?;
        for (dtype, interleaved) in DTYPES
            .into_iter()
            .flat_map(|dtype| [(dtype, false), (dtype, true)])
        {
            let rope = tables(half, device)?
                .interleaved(interleaved)
                .partial(size > 2 * half);
            let what = format!("{half} pairs of {size}");
            let given = inputs(&[&[2, 3, 5, size]], 1.0, dtype, device)?;
            let flat = |xs: &Tensor| xs.transpose(1, 2)?.flatten_from(2);
            let by_row = rope.at(&ids)?;
            let shared = rope.at(&ids.get(1)?)?;
            compare(
                &what,
                &given,
                |x: &[Tensor]| by_row.forward_flat(&flat(&x[0])?, 3),
                |x: &[Tensor]| flat(&turned(&x[0], &angles, interleaved)?),
            )?;
            compare(
                &what,
                &given,
                |x: &[Tensor]| shared.forward(&x[0]),
                |x: &[Tensor]| turned(&x[0], &angles.narrow(0, 1, 1)?, interleaved),
            )?;
            // Here the gradient arrives as a transposed view, as attention's does.
            compare(
                &what,
                &given,
                |x: &[Tensor]| flat(&by_row.forward(&x[0])?),
                |x: &[Tensor]| flat(&turned(&x[0], &angles, interleaved)?),
            )?;
        }
    }
    Ok(())
}

fn bad_positions_are_named(device: &Device) -> Result<()> {
    let rope = tables(2, device)?;
    let xs = random(&[1, 1, 2, 4], 0, DType::F32, device)?;
    assert_error(
        rope.at(&Tensor::new(&[0u32, 9], device)?),
        &["position", "is 9", "below 9"],
    );
    assert_error(rope.at(&Tensor::new(&[0f32], device)?), &["f32", "u32"]);
    assert_error(
        rope.at(&Tensor::new(0u32, device)?),
        &["positions []", "[batch, time]"],
    );
    assert_error(
        rope.at(&Tensor::new(&[0u32, 1, 2], device)?)?.forward(&xs),
        &["shape [3]", "[1, 2]"],
    );
    assert_error(tables(1, device)?.forward(&xs), &["[9, 1]", "partial"]);
    assert_error(
        tables(3, device)?.partial(true).forward(&xs),
        &["[9, 3]", "size of 4"],
    );
    Ok(())
}

fn rotary_embeddings(device: &Device) -> Result<()> {
    use candle_nn::rotary_emb::{rope_i_slow, rope_slow};
    for (dtype, size) in DTYPES
        .into_iter()
        .flat_map(|dtype| [(dtype, 6), (dtype, 32)])
    {
        let xs = inputs(&[&[2, 3, 5, size]], 1.0, dtype, device)?;
        let angles = inputs(
            &[&[2, 7, size / 2][..]; 2],
            1.0,
            if size == 6 { dtype } else { DType::F32 },
            device,
        )?;
        let cos = angles[0].get(1)?;
        let sin = angles[1].get(1)?;
        let slow = |x: &Tensor, batch| {
            rope_slow(
                x,
                &wide(&angles[0].get(batch)?)?,
                &wide(&angles[1].get(batch)?)?,
            )
        };
        compare(
            "rope",
            &xs,
            |x: &[Tensor]| rotary_emb::rope(&x[0], &cos, &sin),
            |x: &[Tensor]| slow(&x[0], 1),
        )?;
        compare(
            "rope_i",
            &xs,
            |x: &[Tensor]| rotary_emb::rope_i(&x[0], &cos, &sin),
            |x: &[Tensor]| rope_i_slow(&x[0], &wide(&cos)?, &wide(&sin)?),
        )?;
        let flat = |x: &Tensor| x.transpose(1, 2)?.flatten_from(2);
        let each = |x: &[Tensor]| {
            flat(&Tensor::cat(
                &[
                    slow(&x[0].narrow(0, 0, 1)?, 0)?,
                    slow(&x[0].narrow(0, 1, 1)?, 1)?,
                ],
                0,
            )?)
        };
        compare(
            "rope_thd",
            &xs,
            |x: &[Tensor]| {
                rotary_emb::rope_thd(&x[0].transpose(1, 2)?, &angles[0], &angles[1])?
                    .flatten_from(2)
            },
            each,
        )?;
        let heads = xs[0].dim(1)?;
        let ours =
            |x: &[Tensor]| rotary_emb::rope_flat(&flat(&x[0])?, &angles[0], &angles[1], heads);
        compare("rope_flat", &xs, ours, each)?;
        // As transformers keeps it.
        let doubled = Tensor::cat(&[&cos, &cos], 1)?;
        assert_error(
            rotary_emb::rope_flat(&flat(&xs[0])?, &doubled, &doubled, heads),
            &["size/2"],
        );
        assert_error(
            rotary_emb::rope(&xs[0], &cos.narrow(0, 0, 4)?, &sin.narrow(0, 0, 4)?),
            &["5 times"],
        );
    }
    Ok(())
}
