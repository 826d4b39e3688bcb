//! The norms of the heads of q and k, and their rotation.

use crate::oracle::{compare_chain, inputs, wide};
use crate::rope::turned;
use crate::support::*;
use anyhow::Result;
use candle_apex::ops::Norm;
use candle_apex::rotary_emb::Rope;
use candle_core::{D, DType, Device, Tensor};

on_each_device!(
    heads_are_normalized_and_then_rotated,
    many_heads_add_to_the_weights_gradients,
    only_what_the_loss_depends_on_gets_a_gradient,
);

const EPS: f64 = 0.1;

/// An RMSNorm and rope in candle's ops. `angles` is `[batch, time, half]`.
fn plainly(xs: &Tensor, weight: &Tensor, angles: &Tensor) -> candle_core::Result<Tensor> {
    let (batch, time, _) = angles.dims3()?;
    let size = weight.dim(0)?;
    let heads = xs.reshape((batch, time, (), size))?;
    let roots = (heads.sqr()?.mean_keepdim(D::Minus1)? + EPS)?.sqrt()?;
    let heads = heads.broadcast_div(&roots)?.broadcast_mul(weight)?;
    let rotated = turned(&heads.transpose(1, 2)?, &angles.unsqueeze(1)?, false)?;
    rotated.transpose(1, 2)?.flatten_from(2)
}

/// Takes q, k and their weights, and gives the two results.
fn ours(tensors: &[Tensor], angles: &Tensor) -> candle_core::Result<[Tensor; 2]> {
    let rope = Rope::new(&angles.cos()?, &angles.sin()?).partial(true);
    let q_norm = Norm::rms(EPS).affine(&tensors[2], None);
    let k_norm = Norm::rms(EPS).affine(&tensors[3], None);
    let size = tensors[2].dim(0)?;
    rope.forward_normed([&tensors[0], &tensors[1]], [&q_norm, &k_norm], size)
}

/// Two rows of `time` tokens, with five heads of q and one of k.
fn case(size: usize, time: usize, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let shapes: [&[usize]; 4] = [&[2, time, 5 * size], &[2, time, size], &[size], &[size]];
    inputs(&shapes, 1.0, dtype, device)
}

fn check(tensors: &[Tensor], half: usize) -> Result<()> {
    let q = &tensors[0];
    let angles = (random(&[2, q.dim(1)?, half], 9, DType::F32, q.device())? * 3.0)?;
    let exact_angles = wide(&angles)?;
    let joined = |tensors: &[Tensor]| Tensor::cat(&ours(tensors, &angles)?, 2);
    let reference = |tensors: &[Tensor]| {
        let q = plainly(&tensors[0], &tensors[2], &exact_angles)?;
        let k = plainly(&tensors[1], &tensors[3], &exact_angles)?;
        Tensor::cat(&[q, k], 2)
    };
    let what = format!("heads of {} with {half} pairs", tensors[2].dim(0)?);
    compare_chain(&what, 3, tensors, joined, reference)?;

    // The result alone has a closer bound, for its two roundings.
    let exact = reference(&tensors.iter().map(wide).collect::<Result<Vec<_>, _>>()?)?;
    let share = match q.dtype() {
        DType::BF16 => 8e-3,
        DType::F16 => 1e-3,
        _ => 1e-5,
    };
    crate::decoders::assert_near(&joined(tensors)?, &exact, share, &what);
    Ok(())
}

fn heads_are_normalized_and_then_rotated(device: &Device) -> Result<()> {
    let in_one_kernel = [(16, 8), (48, 8), (96, 48), (128, 64), (256, 32), (512, 256)];
    let step_by_step = [(8, 4), (6, 3), (136, 68), (528, 264)];
    for (size, half) in in_one_kernel.into_iter().chain(step_by_step) {
        for dtype in DTYPES {
            let mut tensors = case(size, 3, dtype, device)?;
            check(&tensors, half)?;
            // One weight in f32, and then both.
            for index in [2, 3] {
                tensors[index] = tensors[index].to_dtype(DType::F32)?;
                check(&tensors, half)?;
            }
        }
    }
    Ok(())
}

/// Each block of a GPU's backward takes several turns here.
fn many_heads_add_to_the_weights_gradients(device: &Device) -> Result<()> {
    check(&case(272, 501, DType::F32, device)?, 128)
}

fn only_what_the_loss_depends_on_gets_a_gradient(device: &Device) -> Result<()> {
    let angles = random(&[2, 3, 16], 9, DType::F32, device)?;
    let constants = case(32, 3, DType::F32, device)?;
    for tracked in [[0, 1], [2, 3]] {
        let mut tensors = constants.clone();
        for index in tracked {
            tensors[index] = candle_core::Var::from_tensor(&tensors[index])?.into_inner();
        }
        let [of_q, of_k] = tracked.map(|index| &tensors[index]);
        let [_, k] = ours(&tensors, &angles)?;
        let grads = k.backward()?;
        assert!(grads.get(of_q).is_none());

        let expected = plainly(&tensors[1], &tensors[3], &angles)?.backward()?;
        let (actual, expected) = (grad(&grads, of_k), grad(&expected, of_k));
        crate::decoders::assert_near(actual, expected, 1e-5, "the gradient");
    }
    Ok(())
}
