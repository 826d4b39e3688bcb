//! Norms with a scale and a shift for each sample, and with a gated residual, against candle in f64.

use crate::oracle::*;
use crate::support::*;
use anyhow::Result;
use candle_apex::ops::{Fused, Norm};
use candle_core::DType::{BF16, F32};
use candle_core::{Device, Module, Tensor};

on_each_device!(
    each_sample_has_its_own_scale_shift_and_gate,
    a_row_of_any_width_keeps_to_itself,
    a_small_scale_is_not_lost,
    a_modulation_of_the_wrong_shape_is_refused,
);

const EPS: f64 = 1e-3;

fn normalized(xs: &Tensor, is_centred: bool) -> candle_core::Result<Tensor> {
    let xs = if is_centred {
        xs.broadcast_sub(&xs.mean_keepdim(2)?)?
    } else {
        xs.clone()
    };
    xs.broadcast_div(&(xs.sqr()?.mean_keepdim(2)? + EPS)?.sqrt()?)
}

fn each_sample_has_its_own_scale_shift_and_gate(device: &Device) -> Result<()> {
    let shapes = [
        [3, 37, 64],
        [2, 150, 45],
        [140, 3, 8],
        [1, 9, 24],
        [2, 5, 1001],
        [2, 3, 16_400],
    ];
    for (case, (shape, form)) in shapes
        .into_iter()
        .flat_map(|shape| [(shape, 0), (shape, 1)])
        .enumerate()
    {
        let [batch, _, width] = shape;
        let is_centred = case % 4 != 3;
        let norm = || {
            if is_centred {
                Norm::layer(EPS)
            } else {
                Norm::rms(EPS)
            }
        };
        let dtype = DTYPES[case % 3];
        let what = format!("{shape:?}, form {form}");
        // The scale, the shift and the gate are views of one tensor, as a layer's result gives them.
        let parts = |t: &[Tensor]| t[1].chunk(3, 2);
        let of_samples = [batch, 1, 3 * width];
        if form == 0 {
            let operands = inputs(
                &[&shape, &of_samples, &[width], &[width]],
                1.0,
                dtype,
                device,
            )?;
            let ours = |t: &[Tensor]| {
                let parts = parts(t)?;
                norm()
                    .affine(&t[2], Some(&t[3]))
                    .modulate(&parts[0], &parts[1])
                    .forward(&t[0])
            };
            let stock = |t: &[Tensor]| {
                let parts = parts(t)?;
                let plain = normalized(&t[0], is_centred)?
                    .broadcast_mul(&t[2])?
                    .broadcast_add(&t[3])?;
                plain
                    .broadcast_mul(&(&parts[0] + 1.0)?)?
                    .broadcast_add(&parts[1])
            };
            compare(&what, &operands, ours, stock)?;
            continue;
        }
        let operands = inputs(&[&shape, &of_samples, &shape], 1.0, dtype, device)?;
        let ours = |t: &[Tensor]| {
            let parts = parts(t)?;
            let norm = norm().modulate(&parts[0], &parts[1]);
            let (y, sum) = norm.forward_gated_residual(&t[0], &parts[2], &t[2])?;
            Tensor::fused_cat(&[y, sum], 0)
        };
        let stock = |t: &[Tensor]| {
            let parts = parts(t)?;
            let sum = (t[0].broadcast_mul(&parts[2])? + &t[2])?;
            let y = normalized(&sum, is_centred)?.broadcast_mul(&(&parts[0] + 1.0)?)?;
            Tensor::cat(&[y.broadcast_add(&parts[1])?, sum], 0)
        };
        compare_chain(&what, 2, &operands, ours, stock)?;
    }
    Ok(())
}

/// A kernel reads a row in aligned packs, which may reach into the rows beside it.
fn a_row_of_any_width_keeps_to_itself(device: &Device) -> Result<()> {
    for (width, dtype) in [(3, BF16), (13, F32), (1001, BF16)] {
        let mut numbers = noise(5 * width, 1);
        numbers[2 * width..3 * width].fill(f64::NAN);
        let xs =
            candle_core::Var::from_tensor(&tensor(&numbers, dtype, device)?.reshape((5, width))?)?;
        let ys = Norm::layer(EPS).forward(&xs)?;
        let grads = candle_apex::autograd::backward(&ys, &xs.detach())?;
        for result in [&ys, grad(&grads, &xs)] {
            for (at, value) in values(result).into_iter().enumerate() {
                assert_eq!(
                    value.is_nan(),
                    at / width == 2,
                    "element {at} of rows of {width}"
                );
            }
        }
    }
    Ok(())
}

fn a_small_scale_is_not_lost(device: &Device) -> Result<()> {
    // In bf16, 1 + 2⁻¹⁰ is 1.
    let small = 2f64.powi(-10);
    let xs = tensor(&[1.0, 1.0], BF16, device)?.unsqueeze(0)?;
    let scale = xs.fused_affine(small, 0.0)?;
    let ys = Norm::rms(0.0).modulate(&scale, &xs.neg()?).forward(&xs)?;
    assert_eq!(values(&ys), [small; 2]);
    Ok(())
}

fn a_modulation_of_the_wrong_shape_is_refused(device: &Device) -> Result<()> {
    let xs = Tensor::zeros((2, 2, 4), F32, device)?;
    let by_token = Tensor::zeros((1, 2, 4), F32, device)?;
    let norm = Norm::layer(EPS).modulate(&by_token, &by_token);
    assert_error(
        norm.forward(&xs),
        &["the scale", "[1, 2, 4]", "[batch, width]"],
    );
    let gated = Norm::layer(EPS).forward_gated_residual(&by_token, &xs, &by_token);
    assert_error(gated, &["the gate", "[2, 2, 4]"]);
    Ok(())
}
