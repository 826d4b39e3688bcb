//! `loss.backward()` on the weights of one map, which share their place in candle's graph.

use crate::support::*;
use anyhow::Result;
use candle_apex::Linear;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::autograd::no_retain_graph;
use candle_apex::models::{Gpt2, Gpt2Config, LanguageModel};
use candle_core::DType::F32;
use candle_core::{Device, Module, Tensor};
use candle_nn::Init;

on_each_device!(
    a_weight_that_the_loss_does_not_use_gets_no_gradient,
    a_weight_that_is_made_between_ops_gets_its_gradient,
    the_weights_that_outlive_their_map_still_learn,
    the_first_pass_and_the_later_ones_give_the_same_bits,
    threads_get_the_gradients_of_their_own_losses,
);

fn scalar_layer(vars: &MixedVarMap, name: &str, value: f64, device: &Device) -> Result<Linear> {
    let vb = vars.var_builder(device);
    let weight = vb.get_with_hints((1, 1), name, Init::Const(value))?;
    Ok(Linear::new(weight, None))
}

fn a_weight_that_the_loss_does_not_use_gets_no_gradient(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let first = scalar_layer(&vars, "first", 2.0, device)?;
    let second = scalar_layer(&vars, "second", 3.0, device)?;
    let x = one(5.0, F32, device)?;
    for (used, unused) in [(&first, &second), (&second, &first)] {
        let grads = used.forward(&x)?.backward()?;
        assert_eq!(values(grad(&grads, used.weight())), [5.0]);
        assert!(grads.get(unused.weight()).is_none());
    }
    Ok(())
}

/// There are enough layers for the chain of tokens to be rebuilt several times.
fn a_weight_that_is_made_between_ops_gets_its_gradient(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let mut layers = Vec::new();
    let mut first_result = one(5.0, F32, device)?;
    for index in 0..400 {
        let layer = scalar_layer(&vars, &index.to_string(), 1.0, device)?;
        first_result = layer.forward(&first_result)?;
        layers.push(layer);
    }
    let first_grads = first_result.backward()?;
    drop(first_result);

    let mut second_result = one(7.0, F32, device)?;
    for layer in &layers {
        second_result = layer.forward(&second_result)?;
    }
    let second_grads = second_result.backward()?;
    for layer in &layers {
        assert_eq!(values(grad(&first_grads, layer.weight())), [5.0]);
        assert_eq!(values(grad(&second_grads, layer.weight())), [7.0]);
    }
    Ok(())
}

fn the_weights_that_outlive_their_map_still_learn(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let kept = scalar_layer(&vars, "kept", 2.0, device)?;
    let other = scalar_layer(&vars, "other", 3.0, device)?;
    let x = one(5.0, F32, device)?;
    let before = no_retain_graph(|| other.forward(&x))?;
    let _subset = vars.subset(|name| name == "kept");
    drop(vars);

    // The two results now lead to the kept weight by different tokens.
    let after = no_retain_graph(|| kept.forward(&before))?;
    let grads = (before + after)?.backward()?;
    assert_eq!(values(grad(&grads, kept.weight())), [15.0]);
    assert_eq!(values(grad(&grads, other.weight())), [15.0]);
    Ok(())
}

/// A resumed run depends on that, since its first pass was a later one of the run that saved.
fn the_first_pass_and_the_later_ones_give_the_same_bits(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::Bf16);
    let model = Gpt2::new(Gpt2Config::TINY, vars.var_builder(device))?;
    let scaler = LossScaler::for_vars(&vars)?;
    let tokens = Tensor::arange(0u32, 64, device)?.reshape((2, 32))?;
    let pass = || {
        let grads = scaler.scale(&model.loss(&tokens, &tokens)?)?.backward()?;
        let all = vars.all_vars();
        anyhow::Ok(Vec::from_iter(
            all.iter().map(|var| values(grad(&grads, var))),
        ))
    };
    assert_eq!(pass()?, pass()?);
    Ok(())
}

fn threads_get_the_gradients_of_their_own_losses(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let first = scalar_layer(&vars, "first", 2.0, device)?;
    let second = scalar_layer(&vars, "second", 3.0, device)?;
    let train = |input: f64| -> Result<()> {
        let x = one(input, F32, device)?;
        for _ in 0..200 {
            let grads = (first.forward(&x)? * second.forward(&x)?)?.backward()?;
            assert_eq!(values(grad(&grads, first.weight())), [3.0 * input * input]);
            assert_eq!(values(grad(&grads, second.weight())), [2.0 * input * input]);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1.0, 2.0, 3.0].map(|input| scope.spawn(move || train(input)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("no panic"))
    })
}
