//! Times whole training steps in three ways: through `loss.backward()`, through
//! `scaler.backward`, and captured.

use super::{Bench, cell, gib_in_use, peak_gib};
use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap};
use candle_apex::autograd::no_retain_graph;
use candle_apex::graph::CapturedStep;
use candle_apex::models::{DecoderConfig, LlamaConfig};
use candle_apex::optim::{AdamConfig, AdamState, FusedAdam};
use candle_apex::{Generator, device};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

/// The number of batches that the timed steps rotate through.
pub const BATCHES: usize = 4;

/// A model's forward pass, from a batch to its loss.
pub type Loss = Box<dyn Fn(&[Tensor]) -> candle_core::Result<Tensor>>;

/// A model and the data to time it on.
pub struct Workload {
    pub loss: Loss,
    /// There are [`BATCHES`] of these. A batch is a list of tensors, as `CapturedStep` takes it.
    pub batches: Vec<Vec<Tensor>>,
}

/// The shape of Llama 3.2 1B.
pub fn llama_1b() -> LlamaConfig {
    LlamaConfig::SMOLLM2_135M
        .vocabulary(128_256)
        .context(16384)
        .width(2048)
        .mlp_width(8192)
        .heads(32)
        .kv_heads(8)
        .head_size(64)
        .layers(16)
}

/// The shape of Llama 3.1 8B.
pub fn llama_8b() -> LlamaConfig {
    llama_1b()
        .width(4096)
        .mlp_width(14336)
        .head_size(128)
        .layers(32)
        .tied(false)
}

/// Creates weights in a map, and draws the normally distributed ones on the device.
struct DrawnOnDevice {
    vars: MixedVarMap,
}

impl SimpleBackend for DrawnOnDevice {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let vb = self.vars.var_builder(device).to_dtype(dtype);
        let Init::Randn { mean, stdev } = init else {
            return vb.get_with_hints(shape, name, init);
        };
        let weight = vb.get(&shape, name)?;
        let values = Tensor::randn(mean as f32, stdev as f32, shape, device)?;
        self.vars.set(name, &values)?;
        Ok(weight)
    }

    fn get_unchecked(&self, name: &str, _: DType, device: &Device) -> candle_core::Result<Tensor> {
        self.vars.var_builder(device).get_unchecked(name)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.vars.var(name).is_ok()
    }
}

/// Like `vars.var_builder`, but a GPU draws the weights. The map itself takes half a minute to draw
/// billions of them.
pub fn quick_builder(vars: &MixedVarMap, device: &Device) -> VarBuilder<'static> {
    if device.is_cpu() {
        return vars.var_builder(device);
    }
    let backend = DrawnOnDevice { vars: vars.clone() };
    VarBuilder::from_backend(Box::new(backend), vars.precision().dtype(), device.clone())
}

/// Random token ids below `vocabulary`.
pub fn tokens(
    shape: (usize, usize),
    vocabulary: u32,
    generator: &Generator,
    device: &Device,
) -> Result<Tensor> {
    let (rows, time) = shape;
    let tokens = (0..rows * time).map(|_| generator.next_u64() as u32 % vocabulary);
    Ok(Tensor::from_iter(tokens, device)?.reshape(shape)?)
}

/// A language model's batches, each of random inputs and then random targets.
pub fn token_batches(
    shape: (usize, usize),
    vocabulary: u32,
    generator: &Generator,
    device: &Device,
) -> Result<Vec<Vec<Tensor>>> {
    let mut batches = Vec::new();
    for _ in 0..BATCHES {
        let inputs = tokens(shape, vocabulary, generator, device)?;
        let targets = tokens(shape, vocabulary, generator, device)?;
        batches.push(vec![inputs, targets]);
    }
    Ok(batches)
}

/// Fixed token ids that are spread over GPT-2's vocabulary.
pub fn gpt2_tokens(rows: usize, time: usize, device: &Device) -> Result<Tensor> {
    let count = (rows * time) as u32;
    let tokens = (0..count).map(|index| index * 7919 % 50257);
    Ok(Tensor::from_iter(tokens, device)?.reshape((rows, time))?)
}

/// Prints the head of the table whose rows [`time_steps`] prints.
pub fn start_table() {
    println!(
        "{:<44} {:>16} {:>16} {:>9} {:>9} {:>16}",
        "step", "loss.backward()", "scaler.backward", "captured", "peak GiB", "activations GiB"
    );
}

/// Times AdamW steps of the model that `build` creates in `vars`, and prints their row.
pub fn time_steps(
    bench: &Bench,
    name: &str,
    vars: &MixedVarMap,
    build: impl FnOnce(VarBuilder) -> Result<Workload>,
) -> Result<()> {
    time_steps_with(bench, name, vars, AdamState::F32, build)
}

/// Like [`time_steps`], with a choice of AdamW's state.
///
/// `AdamState::Stochastic` is for a model that fills the GPU. Such a model is timed only through
/// `scaler.backward`, since the other ways need more memory.
pub fn time_steps_with(
    bench: &Bench,
    name: &str,
    vars: &MixedVarMap,
    state: AdamState,
    build: impl FnOnce(VarBuilder) -> Result<Workload>,
) -> Result<()> {
    if !bench.wants(name) {
        return Ok(());
    }
    let device = &bench.device;
    let baseline_gib = gib_in_use(device)?;
    // The peak includes building the model.
    device::reset_peak_memory(device)?;
    let Workload { loss, batches } = build(quick_builder(vars, device))?;
    let loss = move |batch: &[Tensor]| no_retain_graph(|| loss(batch));
    let config = AdamConfig::new(1e-4).clip_norm(1.0).state(state);
    let mut optimizer = FusedAdam::for_vars(vars, config)?;
    let mut scaler = LossScaler::for_vars(vars)?;

    // A loss keeps its activations alive, so the memory that it adds is their size.
    let at_rest_gib = gib_in_use(device)?;
    let held_loss = loss(&batches[0])?;
    let activations = gib_in_use(device)? - at_rest_gib;
    drop(held_loss);

    // The losses below have no names, so that each is freed before the optimizer's step.
    let direct_ms = bench.wall(|run| {
        let batch = &batches[run % BATCHES];
        let grads = scaler.backward(&loss(batch)?)?;
        scaler.step(&mut optimizer, &grads)
    })?;
    let peak = peak_gib(device)? - baseline_gib;

    let mut plain_ms = None;
    let mut captured_ms = None;
    if state != AdamState::Stochastic && !bench.is_brief {
        let ms = bench.wall(|run| {
            let batch = &batches[run % BATCHES];
            let grads = scaler.scale(&loss(batch)?)?.backward()?;
            scaler.step(&mut optimizer, &grads)
        })?;
        plain_ms = Some(ms);

        let mut step = CapturedStep::new(&mut optimizer, &mut scaler, loss)?;
        step.run(&batches[0])?;
        let ms = bench.wall(|run| {
            step.run(&batches[run % BATCHES])?;
            Ok(())
        })?;
        captured_ms = Some(ms);
    }

    // A skipped step does less work. Only f16 may skip some, while its loss scale settles.
    let skipped = scaler.status()?.skipped_steps;
    anyhow::ensure!(
        skipped == 0 || vars.precision().dtype() == DType::F16,
        "{name}: {skipped} steps were skipped"
    );
    let plain = cell(plain_ms);
    let captured = cell(captured_ms);
    println!(
        "{name:<44} {plain:>16} {direct_ms:>16.3} {captured:>9} {peak:>9.2} {activations:>16.3}"
    );
    Ok(())
}

/// The shape of Qwen3 0.6B.
pub fn qwen3_small() -> Result<DecoderConfig> {
    let config = r#"{
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072,
        "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": true
    }"#;
    Ok(DecoderConfig::from_json(config)?.context(2048))
}
