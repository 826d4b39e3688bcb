use crate::oracle;
use crate::support::*;
use anyhow::Result;
use candle_apex::{Embedding, Linear, autograd, ops};
use candle_core::DType::{BF16, F16, F32};
use candle_core::{Device, Module, Tensor, Var};
use candle_nn::{LayerNormConfig, VarBuilder, VarMap};

on_each_device!(
    a_layer_takes_any_number_of_tokens,
    modules_share_names_and_results_with_candles,
    linear_and_matmul_match_f64,
    sums_of_many_half_gradients_do_not_stall,
    empty_batches,
    bad_input_is_refused,
);

fn modules_share_names_and_results_with_candles(device: &Device) -> Result<()> {
    let map = VarMap::new();
    let vb = VarBuilder::from_varmap(&map, F32, device);
    let no_mean = LayerNormConfig {
        remove_mean: false,
        ..Default::default()
    };
    macro_rules! stack {
        ($from:ident) => {
            candle_nn::seq()
                .add($from::embedding(5, 8, vb.pp("a"))?)
                .add($from::layer_norm(8, 1e-5, vb.pp("b"))?)
                .add($from::linear(8, 6, vb.pp("c"))?)
                .add($from::rms_norm(6, 1e-5, vb.pp("d"))?)
                .add($from::linear_no_bias(6, 4, vb.pp("e"))?)
                .add($from::layer_norm_no_bias(4, 1e-1, vb.pp("f"))?)
                .add($from::layer_norm(4, no_mean, vb.pp("g"))?)
        };
    }
    let ours = stack!(candle_apex);
    let count = map.all_vars().len();
    let stock = stack!(candle_nn);
    assert_eq!((count, map.all_vars().len()), (10, 10));
    for (name, var) in map.data().lock().expect("a lock").iter() {
        var.set(&random(
            var.dims(),
            name.bytes().map(u64::from).sum(),
            F32,
            device,
        )?)?;
    }

    let ids = Tensor::new(&[[0u32, 4, 2], [1, 1, 3]], device)?;
    let y = ours.forward(&ids)?;
    assert_close(&y, &values(&stock.forward(&ids)?), "output");
    let grads = y.sqr()?.sum_all()?.backward()?;
    assert!(map.all_vars().iter().all(|var| grads.get(var).is_some()));
    Ok(())
}

/// Compares an op and its gradients with `stock` in f64 on the CPU.
fn compare(
    shapes: &[&[usize]],
    device: &Device,
    ours: impl Fn(&[Tensor]) -> candle_core::Result<Tensor>,
    stock: impl Fn(&[Tensor]) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let widen = |tensor: &Tensor| {
        Var::from_vec(values(tensor), tensor.shape(), &Device::Cpu).map(Var::into_inner)
    };
    for dtype in DTYPES {
        let inputs = (shapes.iter().zip(0..))
            .map(|(shape, seed)| Ok(random_var(shape, seed, dtype, device)?.into_inner()));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let exact = inputs.iter().map(widen).collect::<Result<Vec<_>, _>>()?;
        let y = ours(&inputs)?;
        let expected = stock(&exact)?;
        assert_eq!((y.dims(), y.dtype()), (expected.dims(), dtype));
        // A GPU rounds the product before it adds the bias, so the error is relative to the terms.
        let (relative, absolute) = tolerance(dtype);
        let allowed = (relative, absolute + relative);
        assert_within(&values(&y), &values(&expected), allowed, "output");
        let dy = random(y.dims(), 9, dtype, device)?;
        let grads = autograd::backward(&y, &dy)?;
        let expected = (expected * widen(&dy)?)?.sum_all()?.backward()?;
        for (input, exact) in inputs.iter().zip(&exact) {
            assert_close(
                grad(&grads, input),
                &values(grad(&expected, exact)),
                "gradient",
            );
        }
    }
    Ok(())
}

fn linear_and_matmul_match_f64(device: &Device) -> Result<()> {
    compare(
        &[&[3, 2, 40], &[5, 40], &[5]],
        device,
        |t| Linear::new(t[1].clone(), Some(t[2].clone())).forward(&t[0].transpose(0, 1)?),
        |t| {
            candle_nn::Linear::new(t[1].clone(), Some(t[2].clone()))
                .forward(&t[0].transpose(0, 1)?.contiguous()?)
        },
    )?;
    compare(
        &[&[2, 3, 40], &[2, 5, 40]],
        device,
        |t| ops::matmul(&t[0], &t[1].t()?),
        |t| t[0].matmul(&t[1].t()?),
    )
}

fn sums_of_many_half_gradients_do_not_stall(device: &Device) -> Result<()> {
    for dtype in [BF16, F16] {
        let table = random_var(&[2, 1], 1, dtype, device)?;
        let bias = var(&[0.0], dtype, device)?;
        let rows = Embedding::new(table.as_tensor().clone(), 1).forward(&Tensor::ones(
            4096,
            candle_core::DType::U32,
            device,
        )?)?;
        let y = Linear::new(
            Tensor::ones((1, 1), dtype, device)?,
            Some(bias.as_tensor().clone()),
        )
        .forward(&rows)?;
        let grads = autograd::backward(&y, &y.ones_like()?)?;
        assert_eq!(
            (values(grad(&grads, &table)), values(grad(&grads, &bias))),
            (vec![0.0, 4096.0], vec![4096.0])
        );
    }
    Ok(())
}

fn empty_batches(device: &Device) -> Result<()> {
    let table = random_var(&[4, 4], 1, BF16, device)?;
    let bias = random_var(&[4], 2, BF16, device)?;
    let rows = Embedding::new(table.as_tensor().clone(), 4).forward(&Tensor::zeros(
        (2, 0),
        candle_core::DType::U32,
        device,
    )?)?;
    let y =
        Linear::new(table.as_tensor().clone(), Some(bias.as_tensor().clone())).forward(&rows)?;
    assert_eq!(y.dims(), [2, 0, 4]);
    let grads = autograd::backward(&y, &y)?;
    assert_eq!(
        (values(grad(&grads, &table)), values(grad(&grads, &bias))),
        (vec![0.0; 16], vec![0.0; 4])
    );
    Ok(())
}

fn bad_input_is_refused(device: &Device) -> Result<()> {
    let x = random(&[2, 4], 1, BF16, device)?;
    let weight = random(&[3, 4], 2, BF16, device)?;
    assert_error(
        Linear::new(weight.t()?, None).forward(&x),
        &["linear", "[4, 3]", "[2, 4]"],
    );
    assert_error(
        Linear::new(weight.clone(), Some(x.get(0)?)).forward(&x),
        &["bias", "[4]", "[3]"],
    );
    assert_error(
        Linear::new(weight.to_dtype(F32)?, None).forward(&x),
        &["weight is f32", "bf16"],
    );
    assert_error(
        Embedding::new(weight.clone(), 4).forward(&x),
        &["indices are bf16"],
    );
    assert_error(
        Embedding::new(weight, 5).forward(&x),
        &["[3, 4]", "hidden size of 5"],
    );
    Ok(())
}

/// The CPU takes another path for 2 to 32 tokens.
fn a_layer_takes_any_number_of_tokens(device: &Device) -> Result<()> {
    let ours = |xs: &[Tensor]| Linear::new(xs[1].clone(), Some(xs[2].clone())).forward(&xs[0]);
    let reference = |xs: &[Tensor]| xs[0].matmul(&xs[1].t()?)?.broadcast_add(&xs[2]);
    for tokens in [1, 2, 17, 32, 33] {
        for dtype in DTYPES {
            let tensors =
                oracle::inputs(&[&[tokens, 150], &[257, 150], &[257]], 1.0, dtype, device)?;
            oracle::compare(&format!("{tokens} tokens"), &tensors, ours, reference)?;
        }
    }
    Ok(())
}
