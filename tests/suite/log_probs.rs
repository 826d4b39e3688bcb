//! The log-probabilities of given tokens, without whole logits.

use crate::decoders::{assert_near, pretrained};
use crate::oracle::{compare_chain, inputs};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::models::{LanguageModel, LogProbConfig, OutputLayer, Packed};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::ops::log_softmax;

on_each_device!(
    log_probs_match_whole_logits,
    log_probs_of_a_large_vocabulary_come_in_parts,
    an_ignored_target_passes_on_no_gradient,
    an_output_layer_may_be_quantized,
);

fn log_probs_match_whole_logits(device: &Device) -> Result<()> {
    let targets = [[3, Packed::IGNORED, 10], [0, 7, 7]];
    let mut one_hot = vec![0f64; 6 * 11];
    for (row, &target) in one_hot.chunks_mut(11).zip(targets.as_flattened()) {
        if target != Packed::IGNORED {
            row[target as usize] = 1.0;
        }
    }
    let one_hot = Tensor::from_vec(one_hot, (2, 3, 11), &Device::Cpu)?;
    let targets = Tensor::new(&targets, device)?;

    for (temperature, cap, entropy) in [
        (1.0, None, false),
        (0.7, None, true),
        (2.0, Some(1.5), true),
    ] {
        let config = LogProbConfig::default()
            .temperature(temperature)
            .entropy(entropy);
        let ours = |tensors: &[Tensor]| {
            let mut layer = OutputLayer::new(tensors[1].clone());
            if let Some(cap) = cap {
                layer = layer.soft_cap(cap)?;
            }
            let results = layer.log_probs(&tensors[0], &targets, config)?;
            let mut both = vec![results.of_targets];
            both.extend(results.entropy);
            Tensor::stack(&both, 0)
        };
        let reference = |tensors: &[Tensor]| {
            let mut logits = tensors[0].broadcast_matmul(&tensors[1].t()?)?;
            if let Some(cap) = cap {
                logits = ((logits / cap)?.tanh()? * cap)?;
            }
            let log_probs = log_softmax(&(logits / temperature)?, 2)?;
            let mut both = vec![(&log_probs * &one_hot)?.sum(2)?];
            if entropy {
                both.push((log_probs.exp()? * &log_probs)?.sum(2)?.neg()?);
            }
            Tensor::stack(&both, 0)
        };
        for dtype in DTYPES {
            let tensors = inputs(&[&[2, 3, 8], &[11, 8]], 1.0, dtype, device)?;
            compare_chain(&format!("{config:?}"), 2, &tensors, ours, reference)?;
        }
    }
    Ok(())
}

/// The logarithm of `1 - p` has no finite slope at an ignored target, whose log-probability is 0.
fn an_ignored_target_passes_on_no_gradient(device: &Device) -> Result<()> {
    let weight = Var::from_tensor(&random(&[11, 8], 0, DType::F32, device)?)?;
    let hidden = random(&[1, 2, 8], 1, DType::F32, device)?;
    let gradient_for = |targets: &[i64]| -> Result<Tensor> {
        let hidden = hidden.narrow(1, 0, targets.len())?;
        let targets = Tensor::new(targets, device)?.unsqueeze(0)?;
        let layer = OutputLayer::new(weight.as_tensor().clone());
        let log_probs = layer.log_probs(&hidden, &targets, LogProbConfig::default())?;
        let unlikelihoods = (1.0 - log_probs.of_targets.exp()?)?.log()?;
        let loss = unlikelihoods.narrow(1, 0, 1)?.sum_all()?;
        Ok(grad(&loss.backward()?, &weight).clone())
    };
    let with_ignored = gradient_for(&[7, Packed::IGNORED])?;
    assert_near(&with_ignored, &gradient_for(&[7])?, 1e-6, "the gradient");
    Ok(())
}

fn an_output_layer_may_be_quantized(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32).quantize_nf4(|name| name == "lm_head.weight");
    let model = pretrained("mistral", &vars, device)?;
    let tokens = Tensor::new(&[[4u32, 9, 1]], device)?;
    let targets = Tensor::new(&[[9u32, 1, 5]], device)?;
    let all = log_softmax(&model.logits(&tokens)?, 2)?;
    let expected = all.gather(&targets.unsqueeze(2)?, 2)?.squeeze(2)?;
    let hidden = model.forward(&tokens)?.hidden()?;
    let layer = model.output_layer();
    let actual = layer.log_probs(&hidden, &targets, LogProbConfig::default())?;
    assert_near(&actual.of_targets, &expected, 1e-5, "the log-probabilities");
    Ok(())
}

/// The classes make more parts than backward keeps. The rows repeat, so that a few give the reference.
fn log_probs_of_a_large_vocabulary_come_in_parts(device: &Device) -> Result<()> {
    const CLASSES: usize = 70_001;
    let repeats = if device.is_cpu() { 400 } else { 1600 };
    let classes = [5u32, 30_000, CLASSES as u32 - 1];
    let results = |device: &Device, repeats: usize, is_reference: bool| -> Result<Vec<Tensor>> {
        let dtype = if is_reference { DType::F64 } else { DType::F32 };
        let variable = |shape: &[usize], seed| -> Result<Var> {
            Ok(Var::from_tensor(
                &(random(shape, seed, DType::F32, device)? * 2.0)?.to_dtype(dtype)?,
            )?)
        };
        let weight = variable(&[CLASSES, 4], 0)?;
        let rows = variable(&[1, 3, 4], 1)?;
        let hidden = rows.broadcast_as((repeats, 3, 4))?.contiguous()?;
        let targets = Tensor::new(&classes, device)?
            .broadcast_as((repeats, 3))?
            .contiguous()?;
        let both = if is_reference {
            let all = log_softmax(&hidden.broadcast_matmul(&weight.t()?)?, 2)?;
            let entropy = (all.exp()? * &all)?.sum(2)?.neg()?;
            [all.gather(&targets.unsqueeze(2)?, 2)?.squeeze(2)?, entropy]
        } else {
            let layer = OutputLayer::new(weight.as_tensor().clone());
            let found =
                layer.log_probs(&hidden, &targets, LogProbConfig::default().entropy(true))?;
            [found.of_targets, found.entropy.expect("an entropy")]
        };
        let grads = (&both[0] + (&both[1] * 3.0)?)?.mean_all()?.backward()?;
        let mut results = vec![both[0].get(repeats - 1)?, both[1].get(repeats - 1)?];
        results.extend([grad(&grads, &weight).clone(), grad(&grads, &rows).clone()]);
        Ok(results)
    };
    let expected = results(&Device::Cpu, 1, true)?;
    for (index, actual) in results(device, repeats, false)?.iter().enumerate() {
        assert_near(actual, &expected[index], 1e-4, &format!("result {index}"));
    }
    Ok(())
}
