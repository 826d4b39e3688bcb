//! Cuts a language model into a pipeline's stages.

use super::chain::{self, Chain};
use super::{Architecture, LanguageModel, OutputLayer, Stream};
use crate::distributed::DataParallelConfig;
use crate::ops::Fused;
use crate::pipeline::{self, Stage, transfer};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

/// The names of a pipeline's inputs, in their order.
const INPUT_NAMES: [&str; 3] = [Stream::TOKENS, Stream::POSITIONS, Stream::DOCUMENTS];
/// The rank of the u8 tensor that stands for an absent one. No model sends such a tensor.
const GAP_RANK: usize = 7;

/// A model in stages of about equal cost. Its weights have the names of the whole model's.
///
/// A pipeline of its stages takes tokens `[batch, time]`, or the [`inputs`](super::Packed::inputs) of
/// packed rows.
///
/// ```
/// use candle_apex::models::{Gpt2Config, Split};
/// use candle_apex::pipeline::{Pipeline, Schedule};
/// # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::F32);
/// # let devices = [candle_core::Device::Cpu, candle_core::Device::Cpu];
///
/// let builders = devices.each_ref().map(|device| Some(vars.var_builder(device)));
/// let model = Split::new(&Gpt2Config::TINY, &builders)?;
/// let pipeline = Pipeline::new(model.stages(), Schedule::one_f_one_b(2, 4)?, Split::stage_loss)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Split {
    local_stages: Vec<LocalStage>,
    /// The number of stages in all processes together.
    stage_count: usize,
    /// The output layer, if this process has it.
    output_layer: Option<OutputLayer>,
    /// The name of that layer's weight, if it is also the embeddings.
    tied_weight: Option<String>,
}

/// A stage that this process runs.
struct LocalStage {
    index: usize,
    chain: Chain,
    device: Device,
}

impl Split {
    /// Makes one stage for each entry of `builders`. `None` stands for another process's stage.
    ///
    /// If there are more stages than the model has parts, the last stages pass their inputs on.
    pub fn new(config: &impl Architecture, builders: &[Option<VarBuilder>]) -> Result<Self> {
        config.check()?;
        let stage_count = builders.len();
        if stage_count == 0 {
            bail!("Split::new: the list of builders is empty; give one for each stage");
        }

        // A lookup costs next to nothing, and the last part's cost is that of the output layer.
        let mut costs = vec![0.0];
        costs.extend((0..config.block_count()).map(|index| config.block_cost(index)));
        costs.push(config.output_cost());
        let part_count = chain::part_count(config);
        let mut ranges = pipeline::balance(&costs, stage_count.min(part_count))?;
        ranges.resize(stage_count, part_count..part_count);

        let mut local_stages = Vec::new();
        for (index, parts) in ranges.into_iter().enumerate() {
            if let Some(vb) = &builders[index] {
                local_stages.push(LocalStage {
                    index,
                    chain: Chain::new(config, parts, vb)?,
                    device: vb.device().clone(),
                });
            }
        }

        // A process that has both ends of the model keeps a tied weight once, in the first stage.
        let tied_weight = config.tied_weight();
        let head_builder = if tied_weight.is_some() && builders[0].is_some() {
            &builders[0]
        } else {
            &builders[stage_count - 1]
        };
        let mut output_layer = None;
        if let Some(vb) = head_builder {
            let layer = output_layer.insert(config.output_layer(vb)?.checked()?);
            // A copy for each micro-batch would make the last stage wait for the first.
            if let Some(cap) = &mut layer.cap
                && let Some(last) = &builders[stage_count - 1]
            {
                *cap = transfer(cap, last.device())?;
            }
        }
        Ok(Self {
            local_stages,
            stage_count,
            output_layer,
            tied_weight,
        })
    }

    /// This process's stages. The model's last stage has the output layer's weight
    /// [tied](Stage::tie) to it. Its first output is the hidden states, and any others are for
    /// [`stage_loss`](Self::stage_loss).
    pub fn stages(&self) -> Vec<Stage<'_>> {
        let mut stages = Vec::new();
        for local in &self.local_stages {
            let is_last = local.index + 1 == self.stage_count;
            if is_last && let Some(output_layer) = &self.output_layer {
                // The pipeline appends the tied weight to the inputs, and only the loss uses it.
                let stage = Stage::new(&local.device, |inputs| {
                    let stream = local.forward(&inputs[..inputs.len() - 1])?;
                    last_outputs(stream, output_layer)
                });
                stages.push(stage.tie(output_layer.weight()));
            } else {
                stages.push(Stage::new(&local.device, |inputs| local.outputs(inputs)));
            }
        }
        stages
    }

    /// The loss for a pipeline of these [`stages`](Self::stages). A batch must have one tensor of
    /// targets.
    pub fn stage_loss(outputs: &[Tensor], targets: &[Tensor]) -> Result<Tensor> {
        const MISUSE: &str =
            "Split::stage_loss is for the stages of a Split, and one tensor of targets";
        let [hidden, others @ ..] = outputs else {
            bail!("{MISUSE}");
        };
        // The pipeline appends the last stage's tied weight to the targets.
        let [targets, weight] = targets else {
            bail!("{MISUSE}");
        };
        let other = |index: usize| others.get(index).filter(|tensor| !is_gap(tensor));
        let mut output_layer = OutputLayer::new(weight.clone());
        if let Some(cap) = other(1) {
            // `Pipeline::forward` has joined one copy for each micro-batch.
            output_layer.cap = Some(cap.detach().narrow(0, 0, 1)?);
        }
        let loss = output_layer.loss(hidden, targets)?;
        match other(0) {
            Some(side_losses) => loss.fused_add(&side_losses.fused_mean_all()?),
            None => Ok(loss),
        }
    }

    /// Tells `config` of the weight that the first and the last stage share, if there is one. A
    /// pipeline across ranks needs that to sum the weight's two gradients.
    #[must_use]
    pub fn tie(&self, config: DataParallelConfig) -> DataParallelConfig {
        match &self.tied_weight {
            Some(name) => config.tie(name),
            None => config,
        }
    }

    /// The output layer's weight, of shape `[vocabulary, width]`, if this process has it.
    pub fn head(&self) -> Option<&Tensor> {
        self.output_layer.as_ref().map(OutputLayer::weight)
    }

    /// Runs the stages one after another. Returns the final stream, and the output layer on its
    /// device.
    fn run_all_stages(&self, tokens: &Tensor) -> Result<(Stream, OutputLayer)> {
        let (Some(output_layer), Some((last, earlier))) =
            (&self.output_layer, self.local_stages.split_last())
        else {
            return Err(self.missing_stages());
        };
        if self.local_stages.len() != self.stage_count {
            return Err(self.missing_stages());
        }
        let mut xs = vec![tokens.clone()];
        for stage in earlier {
            xs = stage.outputs(&stage.fetch(&xs)?)?;
        }
        let stream = last.forward(&last.fetch(&xs)?)?;
        let mut moved = OutputLayer::new(transfer(output_layer.weight(), &last.device)?);
        moved.cap = output_layer.cap.clone();
        moved.scale = output_layer.scale;
        Ok((stream, moved))
    }

    fn missing_stages(&self) -> candle_core::Error {
        candle_core::Error::msg(format!(
            "this process has {} of the model's {} stages; run it with a Pipeline",
            self.local_stages.len(),
            self.stage_count
        ))
    }
}

impl LocalStage {
    fn fetch(&self, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        let on_own_device = |tensor| transfer(tensor, &self.device);
        tensors.iter().map(on_own_device).collect()
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<Stream> {
        let mut names = self.chain.stream_names();
        if self.index == 0 {
            if inputs.len() != 1 && inputs.len() != INPUT_NAMES.len() {
                bail!(
                    "a Split's first stage was given {} tensors; it takes the tokens, or \
                     `Packed::inputs`",
                    inputs.len()
                );
            }
            names = &INPUT_NAMES;
        }
        let mut stream = Stream::default();
        for (name, tensor) in names.iter().zip(inputs) {
            if !is_gap(tensor) {
                stream.set(name, tensor.clone());
            }
        }
        self.chain.forward(&mut stream)?;
        Ok(stream)
    }

    /// The stream after this stage, with each tensor in the place of its name.
    fn outputs(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let stream = self.forward(inputs)?;
        let names = self.chain.stream_names().iter();
        with_gaps(names.map(|name| stream.find(name).cloned()), &self.device)
    }
}

/// The last stage's outputs: the hidden states, the side loss and the soft cap.
fn last_outputs(mut stream: Stream, output_layer: &OutputLayer) -> Result<Vec<Tensor>> {
    let hidden = output_layer.scaled(&stream.hidden()?)?;
    let device = hidden.device().clone();
    let side_loss = stream.find(Stream::SIDE_LOSS).map(|loss| loss.reshape(1));
    let outputs = [
        Some(hidden),
        side_loss.transpose()?,
        output_layer.cap.clone(),
    ];
    with_gaps(outputs, &device)
}

/// A pipeline passes plain lists, so a tensor that is absent before the last present one leaves a
/// gap.
fn with_gaps(
    tensors: impl IntoIterator<Item = Option<Tensor>>,
    device: &Device,
) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::from_iter(tensors);
    while let Some(None) = tensors.last() {
        tensors.pop();
    }
    let mut filled = Vec::new();
    for tensor in tensors {
        filled.push(match tensor {
            Some(tensor) => tensor,
            None => Tensor::zeros(&[1; GAP_RANK], DType::U8, device)?,
        });
    }
    Ok(filled)
}

fn is_gap(tensor: &Tensor) -> bool {
    tensor.dtype() == DType::U8 && tensor.rank() == GAP_RANK
}

/// These methods need a process that has all stages.
impl LanguageModel for Split {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let (mut stream, output_layer) = self.run_all_stages(tokens)?;
        output_layer.logits(&stream.hidden()?)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let (mut stream, output_layer) = self.run_all_stages(tokens)?;
        let hidden = stream.hidden()?;
        let targets = transfer(targets, hidden.device())?;
        stream.with_side_loss(output_layer.loss(&hidden, &targets)?)
    }
}

impl std::fmt::Debug for Split {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let local = self.local_stages.len();
        write!(f, "Split({local} of {} stages)", self.stage_count)
    }
}
