//! Each family gives the same results from a CUDA graph, in training and in generation.

use crate::families::{FAMILIES, config_of, load, packed_rows};
use crate::small_run::undisturbed;
use crate::support::*;
use anyhow::{Context, Result};
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::graph::{CapturedPass, CapturedStep};
use candle_apex::models::{Gpt2, LanguageModel, Packed, Prompt, SamplingConfig};
use candle_apex::ops::Fused;
use candle_apex::optim::{AdamConfig, FusedAdam};
use candle_core::{DType, Device, Tensor};
use candle_nn::ops::log_softmax;
use std::cell::Cell;

on_each_device!(
    each_family_trains_with_the_same_bits,
    each_family_generates_the_same_tokens,
    a_long_answer_outgrows_its_cache,
    a_pass_is_replayed_until_its_shapes_or_tensors_change,
    a_pass_is_captured_though_its_tensors_grew_after_the_first_call,
    a_pass_that_reads_on_the_host_runs_plainly,
);

fn each_family_trains_with_the_same_bits(device: &Device) -> Result<()> {
    undisturbed(device, || {
        let packed = packed_rows(device)?;
        for family in FAMILIES {
            let config = config_of(family)?;
            if !config.is_capturable() {
                continue;
            }
            for precision in [Precision::F32, Precision::Bf16] {
                let losses = |is_captured: bool| -> Result<Vec<f64>> {
                    let vars = MixedVarMap::new(precision);
                    let model = load(family, &config, &vars, device)?;
                    let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(1e-2))?;
                    let mut scaler = LossScaler::for_vars(&vars)?;
                    let loss = |batch: &[Tensor]| {
                        model.packed_loss(&Packed {
                            tokens: batch[0].clone(),
                            ..packed.clone()
                        })
                    };
                    let batch = [packed.tokens.clone()];
                    let mut losses = Vec::new();
                    if is_captured {
                        let mut step = CapturedStep::new(&mut optimizer, &mut scaler, loss)?;
                        for _ in 0..6 {
                            losses.extend(values(&step.run(&batch)?));
                        }
                        assert_eq!(step.graphs(), usize::from(device.is_cuda()), "{family}");
                    } else {
                        for _ in 0..6 {
                            let loss = loss(&batch)?;
                            losses.extend(values(&loss));
                            let grads = scaler.backward(&loss)?;
                            scaler.step(&mut optimizer, &grads)?;
                        }
                    }
                    Ok(losses)
                };
                let what = format!("{family} in {precision:?}");
                assert_eq!(
                    losses(true).context(what.clone())?,
                    losses(false)?,
                    "{what}"
                );
            }
        }
        Ok(())
    })
}

/// Rows end at different times, so slots are filled again and later dropped.
fn each_family_generates_the_same_tokens(device: &Device) -> Result<()> {
    let mut prompts = Vec::new();
    for (length, seed) in [3, 3, 5, 1, 4, 2, 6].into_iter().zip(0..) {
        prompts.push(Prompt::new(
            Vec::from_iter((0..length).map(|at| at * 7 % 20)),
            seed,
        ));
    }
    let config = SamplingConfig::new(14).stop_tokens(vec![4]).max_rows(4);
    undisturbed(device, || {
        for family in FAMILIES {
            for precision in [Precision::F32, Precision::Bf16] {
                let model = load(
                    family,
                    &config_of(family)?,
                    &MixedVarMap::new(precision),
                    device,
                )?;
                let plain = model.generate(&prompts, &config)?;
                let captured = model.generate(&prompts, &config.clone().capture(true))?;
                for (captured, plain) in captured.iter().zip(&plain) {
                    assert_eq!(captured.tokens, plain.tokens, "{family} in {precision:?}");
                }
            }
        }
        Ok(())
    })
}

fn a_long_answer_outgrows_its_cache(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let gpt2 = Gpt2::new(tiny_gpt(16, 1).context(900), vars.var_builder(device))?;
    let model = gpt2.decoder();
    let config = SamplingConfig::new(890).capture(true);
    undisturbed(device, || {
        let completion = model.generate(&[Prompt::new([3], 0)], &config)?.remove(0);
        let tokens = Tensor::new([&[3], &completion.tokens[..889]].concat(), device)?;
        let all = log_softmax(&model.logits(&tokens.unsqueeze(0)?)?.get(0)?, 1)?;
        let drawn = Tensor::new(completion.tokens, device)?.unsqueeze(1)?;
        let actual = values(&Tensor::new(completion.log_probs, device)?);
        let expected = values(&all.gather(&drawn, 1)?);
        assert_within(&actual, &expected, (0.0, 1e-4), "the log-probabilities");
        Ok(())
    })
}

fn a_pass_is_replayed_until_its_shapes_or_tensors_change(device: &Device) -> Result<()> {
    undisturbed(device, || {
        let mut pass = CapturedPass::default();
        let calls = Cell::new(0);
        for (len, factor) in [(3, 2.0), (3, 5.0), (4, 5.0)] {
            let factors = Tensor::full(factor as f32, 1, device)?;
            for step in 0..5 {
                let xs = tensor(&vec![f64::from(step); len], DType::F32, device)?;
                let ys = pass.run(&[xs], |inputs| {
                    calls.set(calls.get() + 1);
                    inputs[0].fused_mul(&factors)
                })?;
                assert_eq!(values(&ys), vec![factor * f64::from(step); len]);
            }
            assert_eq!(pass.is_captured(), device.is_cuda());
        }
        assert_eq!(calls.get(), if device.is_cuda() { 6 } else { 15 });
        Ok(())
    })
}

fn a_pass_is_captured_though_its_tensors_grew_after_the_first_call(device: &Device) -> Result<()> {
    undisturbed(device, || {
        let mut pass = CapturedPass::default();
        let short = Tensor::ones(3, DType::F32, device)?;
        let long = Tensor::ones(7, DType::F32, device)?;
        for ones in [&short, &long, &long, &long] {
            let xs = Tensor::new(&[2f32], device)?;
            // candle uploads a broadcast's strides, which a capture takes from the rehearsal.
            let ys = pass.run(&[xs], |inputs| ones.broadcast_mul(&inputs[0]))?;
            assert_eq!(values(&ys), vec![2.0; ones.elem_count()]);
        }
        assert_eq!(pass.is_captured(), device.is_cuda());
        Ok(())
    })
}

fn a_pass_that_reads_on_the_host_runs_plainly(device: &Device) -> Result<()> {
    undisturbed(device, || {
        let mut pass = CapturedPass::default();
        for step in 0..4 {
            let xs = tensor(&[f64::from(step)], DType::F32, device)?;
            let ys = pass.run(&[xs], |inputs| {
                let value = inputs[0].to_vec1::<f32>()?[0];
                inputs[0].fused_affine(value.into(), 0.0)
            })?;
            assert_eq!(values(&ys), [f64::from(step * step)]);
        }
        assert!(!pass.is_captured());
        Ok(())
    })
}
