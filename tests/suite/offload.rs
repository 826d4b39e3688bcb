//! Recomputation with the saved inputs on the host, against plain recomputation.

use crate::decoders::{pretrained, results_of};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::{Offload, recompute};
use candle_apex::models::LanguageModel;
use candle_apex::{Generator, linear, ops};
use candle_core::{DType, Device, Module, Tensor};

on_each_device!(
    offloading_changes_no_bit,
    a_decoder_has_the_gradients_of_plain_recomputation,
);

/// The inputs take several pinned buffers, and the last of those is not full.
fn offloading_changes_no_bit(device: &Device) -> Result<()> {
    let rows = if device.is_cpu() { 50 } else { 150_001 };
    let vars = MixedVarMap::new(Precision::F32);
    let layer = linear(64, 64, vars.var_builder(device))?;
    let input = random_var(&[rows, 64], 1, DType::F32, device)?;
    let mask = input.gt(0.0)?.detach();
    let gradients = |offloads: bool| {
        let generator = Generator::new(1);
        let mut offload = Offload::default();
        let mut xs = input.as_tensor().clone();
        for _ in 0..4 {
            let layer = layer.clone();
            let generator = generator.clone();
            let block = move |inputs: &[Tensor]| {
                let ys = ops::dropout(&layer.forward(&inputs[0])?, 0.1, &generator)?;
                Ok(vec![inputs[1].where_cond(&ys, &inputs[0])?])
            };
            // The first input is a result of one of candle's ops.
            let inputs = [xs.tanh()?, mask.clone()];
            let mut outputs = if offloads {
                offload.recompute(&inputs, block)?
            } else {
                recompute(&inputs, block)?
            };
            xs = outputs.remove(0);
        }
        let loss = xs.sqr()?.mean_all()?;
        let first = loss.backward()?;
        // The graph is retained, so a second pass fetches the inputs again.
        let second = unscaled(device)
            .map_err(candle_core::Error::msg)?
            .backward(&loss)?;
        let of = |grads| {
            [
                values(grad(grads, &input)),
                values(grad(grads, layer.weight())),
            ]
        };
        candle_core::Result::Ok([of(&first), of(&second)])
    };
    assert!(gradients(true)? == gradients(false)?);
    Ok(())
}

fn a_decoder_has_the_gradients_of_plain_recomputation(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::Bf16);
    let model = pretrained("gemma3", &vars, device)?;
    let batch = results_of("gemma3", device)?;
    let mut all = Vec::new();
    for model in [model.with_recomputation(), model.with_offloading()] {
        let grads = model
            .loss(&batch["inputs"], &batch["targets"])?
            .backward()?;
        all.push(Vec::from_iter(
            vars.all_vars().iter().map(|var| values(grad(&grads, var))),
        ));
    }
    assert_eq!(all[0], all[1]);
    Ok(())
}

/// It also covers the MLP's parts, which only a row of this length has.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "it measures the whole GPU's memory"]
fn alone_a_long_row_leaves_no_input_on_the_gpu() -> Result<()> {
    use candle_apex::device;
    use candle_apex::models::{Decoder, LlamaConfig};

    const TIME: usize = 40_001;
    let device = device::open("cuda")?;
    let sizes = LlamaConfig::SMOLLM2_135M
        .context(TIME)
        .mlp_width(8192)
        .layers(8);
    let vars = MixedVarMap::new(Precision::Bf16);
    let model = Decoder::new(&sizes.into(), vars.var_builder(&device))?;
    let tokens = Tensor::arange(0, TIME as u32, &device)?.unsqueeze(0)?;
    let in_use = || anyhow::Ok(device::memory(&device)?.map_or(0, |memory| memory.in_use));
    let mut held = Vec::new();
    let mut all_grads = Vec::new();
    for model in [model.with_recomputation(), model.with_offloading()] {
        let before = in_use()?;
        let loss = model.loss(&tokens, &tokens)?;
        held.push(in_use()? - before);
        all_grads.push(unscaled(&device)?.backward(&loss)?);
    }
    let input_bytes = (TIME * sizes.width * 2) as u64;
    assert!(held[0] - held[1] >= 7 * input_bytes, "{held:?}");
    for (name, var) in vars.names().iter().zip(vars.all_vars()) {
        crate::decoders::assert_near(
            grad(&all_grads[1], &var),
            grad(&all_grads[0], &var),
            0.03,
            name,
        );
    }
    Ok(())
}
