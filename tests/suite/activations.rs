//! Activations and softmax, alone and after a linear layer, against their definitions.

use crate::oracle::*;
use crate::support::*;
use anyhow::Result;
use candle_apex::Linear;
use candle_apex::ops::{self, Gelu};
use candle_core::{DType, Device, Module, Tensor};

on_each_device!(activations_and_softmax, linear_with_gelu);

/// Written out, since the backward of candle's own uses constants of six digits.
fn gelu(x: &Tensor, kind: Gelu) -> candle_core::Result<Tensor> {
    let gate = match kind {
        Gelu::Tanh => {
            ((x + (x.sqr()?.mul(x)? * 0.044715)?)? * (2.0 / std::f64::consts::PI).sqrt())?.tanh()?
        }
        _ => (x / 2f64.sqrt())?.erf()?,
    };
    (x * (gate + 1.0)?)? * 0.5
}

fn activations_and_softmax(device: &Device) -> Result<()> {
    let swiglu = |gate: &Tensor, up: &Tensor| (gate * up)? / (gate.neg()?.exp()? + 1.0)?;
    for (dtype, shape) in DTYPES
        .into_iter()
        .flat_map(|dtype| [[1, 2], [7, 30], [37, 1026], [2, 20_002]].map(|shape| (dtype, shape)))
    {
        let xs = inputs(&[&shape, &shape], 8.0, dtype, device)?;
        for kind in [Gelu::Tanh, Gelu::Erf] {
            compare(
                "gelu",
                &xs[..1],
                |x: &[Tensor]| ops::gelu(&x[0].t()?, kind),
                |x: &[Tensor]| gelu(&x[0].t()?, kind),
            )?;
        }
        compare(
            "add",
            &xs,
            |x: &[Tensor]| ops::add(&x[0], &x[1]),
            |x: &[Tensor]| &x[0] + &x[1],
        )?;
        compare(
            "silu_mul",
            &xs,
            |x: &[Tensor]| ops::silu_mul(&x[0], &x[1]),
            |x: &[Tensor]| swiglu(&x[0], &x[1]),
        )?;
        compare(
            "swiglu",
            &xs[..1],
            |x: &[Tensor]| ops::swiglu(&x[0]),
            |x: &[Tensor]| x[0].chunk(2, 1).and_then(|x| swiglu(&x[0], &x[1])),
        )?;
        compare(
            "softmax",
            &xs[..1],
            |x: &[Tensor]| ops::softmax_last_dim(&x[0]),
            |x: &[Tensor]| masked_softmax(&x[0], &x[0].ones_like()?),
        )?;
    }
    let far = var(&[-1e30, 1e30], DType::F32, device)?;
    for kind in [Gelu::Tanh, Gelu::Erf] {
        assert_close(
            grad(&ops::gelu(&far, kind)?.backward()?, &far),
            &[0.0, 1.0],
            "GELU's slope far out",
        );
    }
    assert_eq!(
        values(&ops::softmax_last_dim(&tensor(
            &[f64::NEG_INFINITY; 3],
            DType::F16,
            device
        )?)?),
        [0.0; 3]
    );
    assert_error(ops::add(&far, &far.narrow(0, 0, 1)?), &["[1]", "[2]"]);
    Ok(())
}

fn linear_with_gelu(device: &Device) -> Result<()> {
    for (dtype, (rows, width, out)) in DTYPES
        .into_iter()
        .flat_map(|dtype| [(1, 1, 1), (67, 5, 35), (300, 16, 264)].map(|sizes| (dtype, sizes)))
    {
        let xs = inputs(
            &[&[2, rows, width], &[out, width], &[out]],
            1.0,
            dtype,
            device,
        )?;
        let affine = |x: &[Tensor]| x[0].broadcast_matmul(&x[1].t()?)?.broadcast_add(&x[2]);
        let layer = |x: &[Tensor]| Linear::new(x[1].clone(), Some(x[2].clone()));
        compare(
            "linear",
            &xs,
            |x: &[Tensor]| layer(x).forward(&x[0]),
            affine,
        )?;
        for kind in [Gelu::Tanh, Gelu::Erf] {
            compare(
                "linear and gelu",
                &xs,
                |x: &[Tensor]| layer(x).forward_gelu(&x[0], kind),
                |x: &[Tensor]| gelu(&affine(x)?, kind),
            )?;
        }
    }
    Ok(())
}
