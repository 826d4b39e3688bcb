//! Recomputation, also of a closure that does not do the same twice, or that holds activations.

use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::{is_recomputing, recompute};
use candle_apex::nn::batch_norm;
use candle_apex::{Generator, Linear, ops};
use candle_core::DType::{BF16, F32, F64};
use candle_core::{Device, Module, Tensor, Var};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

on_each_device!(
    a_closure_that_changes_is_refused,
    a_closure_may_make_its_own_generator_and_count_once,
    held_activations_are_not_recomputed_again,
    recomputation_changes_no_bit,
);

fn a_closure_that_changes_is_refused(device: &Device) -> Result<()> {
    for (case, dtype) in (0..5).map(|case| (case, F32)).chain([(0, F64)]) {
        let w = var(&[1.0], dtype, device)?;
        let other = var(&[1.0], dtype, device)?;
        let generator = Generator::new(0);
        let x = tensor(&[1.0], dtype, device)?;
        let block = move |xs: &[Tensor]| {
            let is_second = is_recomputing();
            if (case == 1 && is_second) || (case == 2 && !is_second) {
                generator.next_u64();
            }
            let factor = if case == 0 && is_second { 9.0 } else { 2.0 };
            let y = (xs[0].mul(if case == 3 && is_second { &other } else { &w })? * factor)?;
            Ok(vec![if case == 4 {
                candle_nn::ops::dropout(&y.broadcast_as(64)?, 0.5)?
            } else {
                y
            }])
        };
        let words = [
            "other outputs",
            "Generator",
            "Generator",
            "other weights",
            "other outputs",
        ][case];
        assert_error(recompute(&[x], block)?[0].sum_all()?.backward(), &[words]);
    }
    Ok(())
}

fn a_closure_may_make_its_own_generator_and_count_once(device: &Device) -> Result<()> {
    let x = Var::ones((2, 32), F32, device)?;
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let lazy = std::sync::LazyLock::new(|| Generator::new(4));
    let y = recompute(&[x.t()?], move |xs| {
        counter.fetch_add(usize::from(!is_recomputing()), Relaxed);
        Ok(vec![ops::dropout(
            &ops::dropout(&xs[0], 0.5, &lazy)?,
            0.5,
            &Generator::new(3),
        )?])
    })?;
    assert_eq!(
        values(grad(&y[0].sum_all()?.backward()?, &x)),
        values(&y[0].t()?)
    );
    assert_eq!(count.load(Relaxed), 1);
    Ok(())
}

fn held_activations_are_not_recomputed_again(device: &Device) -> Result<()> {
    const BLOCKS: usize = 24;
    let weights = (0..BLOCKS as u64)
        .map(|seed| random_var(&[3, 3], seed, F32, device))
        .collect::<Result<Vec<_>>>()?;
    let x = random_var(&[2, 3], 99, F32, device)?;
    for through_a_stock_op in [false, true] {
        let calls = Arc::new(AtomicUsize::new(0));
        let run = |recomputed: bool| -> Result<Vec<f64>> {
            let mut before = x.as_tensor().clone();
            let mut input = x.as_tensor().clone();
            for weight in &weights {
                let held = if through_a_stock_op {
                    before.sin()?
                } else {
                    before
                };
                let layer = Linear::new(weight.as_tensor().clone(), None);
                let calls = calls.clone();
                let block = move |xs: &[Tensor]| {
                    calls.fetch_add(usize::from(recomputed), Relaxed);
                    Ok(vec![ops::add(&layer.forward(&xs[0])?, &held)?.tanh()?])
                };
                let inputs = [input.clone()];
                let output = if recomputed {
                    recompute(&inputs, block)
                } else {
                    block(&inputs)
                }?
                .remove(0);
                (before, input) = (input, output);
            }
            let grads = input.sum_all()?.backward()?;
            Ok(weights
                .iter()
                .chain([&x])
                .flat_map(|var| values(grad(&grads, var)))
                .collect())
        };
        assert_within(&run(true)?, &run(false)?, (1e-4, 1e-6), "gradients");
        assert_eq!(calls.load(Relaxed), 2 * BLOCKS);
    }
    Ok(())
}

#[test]
fn thousands_of_recomputed_batch_norms_are_each_updated_once() -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let mut xs = Tensor::new(&[[0f32], [2.0]], &Device::Cpu)?;
    for index in 0..4000 {
        let norm = batch_norm(1, 1e-5, vars.var_builder(&Device::Cpu).pp(index))?;
        xs = recompute(&[xs], move |xs| {
            Ok(vec![(norm.forward_train(&xs[0])? + 1.0)?])
        })?
        .remove(0);
    }
    xs.sum_all()?.backward()?;
    for index in [0, 2000, 3999] {
        assert_close(
            &vars.master(&format!("{index}.running_mean"))?,
            &[0.1],
            "the running mean",
        );
    }
    Ok(())
}

fn recomputation_changes_no_bit(device: &Device) -> Result<()> {
    let x = random_var(&[2, 9, 16], 1, BF16, device)?;
    let w = random_var(&[16, 16], 2, BF16, device)?;
    let run = |depth: usize| -> Result<_> {
        let layer = Linear::new(w.as_tensor().clone(), None);
        let generator = Generator::new(3);
        let own = generator.clone();
        let block = move |xs: &[Tensor]| {
            Ok(vec![
                ops::dropout(&layer.forward(&xs[0])?.tanh()?, 0.5, &own)?,
                xs[1].clone(),
            ])
        };
        let xs = [x.sqr()?, Tensor::new(&[7u32], device)?];
        let ys = match depth {
            0 => block(&xs),
            1 => recompute(&xs, block),
            _ => recompute(&xs, move |xs| recompute(xs, block.clone())),
        }?;
        let grads = ops::dropout(&ys[0], 0.5, &generator)?.backward()?;
        Ok((
            [&ys[0], &ys[1], grad(&grads, &x), grad(&grads, &w)].map(values),
            generator.next_u64(),
        ))
    };
    assert!(run(1)? == run(0)? && run(2)? == run(0)?);
    Ok(())
}
