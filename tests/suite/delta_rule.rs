//! The gated delta rule against its plain recurrence in f64, and the layer around it.

use crate::decoders::assert_near;
use crate::oracle::{compare_with_floor, inputs, wide};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::ops::{Fused, GatedDeltaRule};
use candle_apex::{GatedDeltaNet, GatedDeltaNetConfig};
use candle_core::{DType, Device, Module, Tensor};

on_each_device!(
    chunks_give_the_recurrence,
    half_precision_gives_the_recurrence,
    gradients_pass_through_a_state,
    a_document_starts_from_an_empty_state,
    a_layer_continues_from_its_state,
    a_packed_row_equals_its_documents_alone,
    bad_shapes_are_refused,
);

const KEY_HEADS: usize = 2;
const HEADS: usize = 4;
const KEY_SIZE: usize = 6;
const VALUE_SIZE: usize = 5;

/// One row's q, k, v, log-decays and betas. The log-decays lie between 0 and `-2 · decay`.
fn row(time: usize, decay: f64, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    row_of([KEY_SIZE, VALUE_SIZE], time, decay, dtype, device)
}

fn row_of(
    [key_size, value_size]: [usize; 2],
    time: usize,
    decay: f64,
    dtype: DType,
    device: &Device,
) -> Result<Vec<Tensor>> {
    let keys: &[usize] = &[1, time, KEY_HEADS, key_size];
    let gates: &[usize] = &[1, time, HEADS];
    let shapes = [keys, keys, &[1, time, HEADS, value_size], gates, gates];
    let mut tensors = inputs(&shapes, 1.0, DType::F32, device)?;
    let lengths = tensors[1].sqr()?.sum_keepdim(3)?.sqrt()?;
    tensors[1] = tensors[1].broadcast_div(&lengths)?;
    tensors[3] = tensors[3].affine(decay, -decay)?;
    tensors[4] = tensors[4].affine(0.5, 0.5)?;
    let rounded = tensors.iter().map(|tensor| Ok(tensor.to_dtype(dtype)?));
    rounded.collect()
}

/// Takes the tokens one by one. The state is erased before each token of `starts`.
fn recurrence(tensors: &[Tensor], starts: &[usize]) -> candle_core::Result<Tensor> {
    let [q, k, v, log_decay, beta] = tensors else {
        unreachable!("there are five tensors")
    };
    let key_heads = Tensor::new(&[0u32, 0, 1, 1], q.device())?;
    let key_size = q.dim(3)?;
    let mut state = Tensor::zeros((HEADS, key_size, v.dim(3)?), DType::F64, q.device())?;
    let mut results = Vec::new();
    for time in 0..q.dim(1)? {
        let now = |tensor: &Tensor| tensor.get(0)?.get(time)?.contiguous();
        let q = now(q)?.index_select(&key_heads, 0)?.unsqueeze(2)?;
        let k = now(k)?.index_select(&key_heads, 0)?.unsqueeze(2)?;
        if starts.contains(&time) {
            state = state.zeros_like()?;
        }
        state = state.broadcast_mul(&now(log_decay)?.exp()?.reshape((HEADS, 1, 1))?)?;
        let error = (now(v)? - state.broadcast_mul(&k)?.sum(1)?)?;
        let written = error.broadcast_mul(&now(beta)?.unsqueeze(1)?)?;
        state = (state + k.broadcast_mul(&written.unsqueeze(1)?)?)?;
        results.push((state.broadcast_mul(&q)?.sum(1)? / (key_size as f64).sqrt())?);
    }
    Tensor::stack(&results, 0)?.unsqueeze(0)
}

fn compare(what: &str, tensors: &[Tensor], rule: &GatedDeltaRule, starts: &[usize]) -> Result<()> {
    let ours = |tensors: &[Tensor]| {
        let [q, k, v, log_decay, beta] = tensors else {
            unreachable!("there are five tensors")
        };
        Ok(rule.forward(q, k, v, log_decay, beta)?.0)
    };
    let reference = |tensors: &[Tensor]| recurrence(tensors, starts);
    compare_with_floor(what, 2, 0.01, tensors, ours, reference)
}

fn chunks_give_the_recurrence(device: &Device) -> Result<()> {
    for time in [1, 2, 5, 63, 64, 65, 129] {
        for decay in [0.0, 1e-4, 0.5, 30.0, 1e4] {
            let what = format!("{time} tokens, decaying by {decay}");
            let tensors = row(time, decay, DType::F32, device)?;
            compare(&what, &tensors, &GatedDeltaRule::new(), &[])?;
        }
    }
    for dtype in [DType::BF16, DType::F16] {
        let tensors = row(65, 0.1, dtype, device)?;
        compare("65 tokens", &tensors, &GatedDeltaRule::new(), &[])?;
    }
    Ok(())
}

/// On a GPU, heads of these sizes run on the tensor cores.
fn half_precision_gives_the_recurrence(device: &Device) -> Result<()> {
    let rule = GatedDeltaRule::new();
    for dtype in [DType::BF16, DType::F16] {
        for time in [1, 63, 64, 65, 129] {
            for decay in [0.0, 1e-4, 0.5, 30.0, 1e4] {
                let what = format!("{time} tokens, decaying by {decay}");
                compare(
                    &what,
                    &row_of([16, 8], time, decay, dtype, device)?,
                    &rule,
                    &[],
                )?;
            }
        }
        for (sizes, time) in [([128, 128], 70), ([72, 56], 130), ([8, 72], 270)] {
            let tensors = row_of(sizes, time, 0.02, dtype, device)?;
            compare(&format!("heads of {sizes:?}"), &tensors, &rule, &[])?;
        }
    }
    Ok(())
}

/// A row goes on from the state of its first part. Both parts also have another row before them.
fn gradients_pass_through_a_state(device: &Device) -> Result<()> {
    let in_two_parts = |tensors: &[Tensor]| {
        let mut rule = GatedDeltaRule::new();
        let mut results = Vec::new();
        for (start, len) in [(0, 70), (70, 30)] {
            let mut parts = Vec::new();
            for tensor in tensors {
                let part = tensor.narrow(1, start, len)?;
                parts.push(Tensor::cat(&[(part.detach() * 0.5)?, part], 0)?);
            }
            let (mixed, state) =
                rule.forward(&parts[0], &parts[1], &parts[2], &parts[3], &parts[4])?;
            results.push(mixed.narrow(0, 1, 1)?);
            rule = rule.state(&state);
        }
        Tensor::cat(&results, 1)
    };
    for dtype in DTYPES {
        let tensors = row_of([24, 72], 100, 0.02, dtype, device)?;
        let reference = |tensors: &[Tensor]| recurrence(tensors, &[]);
        compare_with_floor("two parts", 2, 0.01, &tensors, in_two_parts, reference)?;
    }
    Ok(())
}

fn a_document_starts_from_an_empty_state(device: &Device) -> Result<()> {
    let starts = [3, 4, 63, 64, 70];
    let ids = (0..80).map(|time| starts.partition_point(|&start| start <= time) as u32);
    let ids = Tensor::from_iter(ids, device)?.unsqueeze(0)?;
    let rule = GatedDeltaRule::new().documents(&ids);
    for dtype in DTYPES {
        compare(
            "six documents",
            &row_of([16, 8], 80, 0.01, dtype, device)?,
            &rule,
            &starts,
        )?;
    }
    Ok(())
}

fn a_layer_continues_from_its_state(device: &Device) -> Result<()> {
    let config = GatedDeltaNetConfig::new(12)
        .key_heads(KEY_HEADS)
        .key_size(KEY_SIZE)
        .value_heads(HEADS)
        .value_size(VALUE_SIZE);
    let layer = GatedDeltaNet::new(config, MixedVarMap::new(Precision::F32).var_builder(device))?;
    let xs = (random(&[2, 72, 12], 0, DType::F32, device)? * 10.0)?;
    let whole = layer.forward(&xs)?;

    let mut state = Vec::new();
    for (start, len) in [(0, 2), (2, 1), (3, 66), (69, 1), (70, 2)] {
        let (ys, next_state) = layer.forward_from(&xs.narrow(1, start, len)?, None, &state)?;
        assert_near(&ys, &whole.narrow(1, start, len)?, 1e-4, "a piece");
        state = next_state;
    }
    Ok(())
}

/// The documents run in f32 on the CPU, whose convolution and rule share no code with a GPU's.
fn a_packed_row_equals_its_documents_alone(device: &Device) -> Result<()> {
    let lengths = [1, 2, 31, 3, 40, 68];
    let ids = lengths
        .iter()
        .zip(0u32..)
        .flat_map(|(&len, id)| vec![id; len]);
    let ids = Tensor::from_iter(ids, device)?
        .unsqueeze(0)?
        .repeat((2, 1))?;
    let xs = (random(&[2, ids.dim(1)?, 16], 0, DType::BF16, &Device::Cpu)? * 16.0)?;
    let loss_of = |ys: &Tensor| ys.to_dtype(DType::F32)?.sqr()?.sum_all();

    for (precision, taps, share) in [
        (Precision::F32, 4, 1e-4),
        (Precision::F32, 2, 1e-4),
        (Precision::F32, 6, 1e-4),
        (Precision::Bf16, 4, 5e-2),
    ] {
        let config = GatedDeltaNetConfig::new(16)
            .key_heads(1)
            .key_size(16)
            .value_heads(2)
            .value_size(72)
            .conv_taps(taps);
        let vars = MixedVarMap::new(precision);
        let layer = GatedDeltaNet::new(config, vars.var_builder(device))?;
        // With the first rates, the state would be forgotten within a token.
        vars.set("A_log", &Tensor::new(&[-3f32, -1.0], device)?)?;
        vars.set("conv1d.weight", &(vars.master("conv1d.weight")? * 25.0)?)?;
        let packed_xs = xs.to_dtype(precision.dtype())?.to_device(device)?;
        let (ys, _) = layer.forward_from(&packed_xs, Some(&ids), &[])?;
        let grads = loss_of(&ys)?.backward()?;

        let exact_vars = MixedVarMap::new(Precision::F32);
        let exact_layer = GatedDeltaNet::new(config, exact_vars.var_builder(&Device::Cpu))?;
        for name in vars.names() {
            exact_vars.set(
                &name,
                &wide(vars.var(&name)?.as_tensor())?.to_dtype(DType::F32)?,
            )?;
        }
        let mut alone = Vec::new();
        for document in xs.to_dtype(DType::F32)?.fused_split(&lengths, 1)? {
            alone.push(exact_layer.forward(&document)?);
        }
        let expected = Tensor::cat(&alone, 1)?;
        let expected_grads = loss_of(&expected)?.backward()?;
        assert_near(&ys, &expected, share, "the result");
        for name in vars.names() {
            let expected = grad(&expected_grads, exact_vars.var(&name)?.as_tensor());
            let what = format!("{name} with {taps} taps in {precision:?}");
            assert_near(
                grad(&grads, vars.var(&name)?.as_tensor()),
                expected,
                share,
                &what,
            );
        }
    }
    Ok(())
}

fn bad_shapes_are_refused(device: &Device) -> Result<()> {
    let tensors = row(4, 1.0, DType::F32, device)?;
    for index in 0..tensors.len() {
        let mut given = tensors.clone();
        given[index] = given[index].narrow(1, 0, 3)?;
        let result =
            GatedDeltaRule::new().forward(&given[0], &given[1], &given[2], &given[3], &given[4]);
        assert_error(result, &["gated_delta_rule", "[1, 3, "]);
    }
    Ok(())
}
