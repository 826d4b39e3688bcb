//! Runs consecutive parts of a language model. It is the one forward path of whole models, of a
//! pipeline's stages, and of generation.
//!
//! Part 0 is the embeddings, each block is a part, and the last part is the final norm.

use super::architecture::Architecture;
use super::cache::{BlockCache, SlotStep};
use super::check;
use super::dropout::DropoutMode;
use super::part::{Part, PartContext};
use super::stream::Stream;
use crate::Generator;
use crate::autograd::{Offload, recompute};
use crate::distributed::Block;
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// The tensors that any architecture may have in its stream.
const STANDARD_NAMES: [&str; 5] = [
    Stream::HIDDEN,
    Stream::BRANCH,
    Stream::POSITIONS,
    Stream::DOCUMENTS,
    Stream::SIDE_LOSS,
];

/// Consecutive parts of a model, on one device.
#[derive(Clone)]
pub struct Chain {
    links: Arc<[Link]>,
    /// The names of all tensors that may pass from one part to the next.
    stream_names: Arc<[&'static str]>,
    max_length: usize,
    dropout: DropoutMode,
    activations: Activations,
}

struct Link {
    /// A `Block` gathers the part's weights while it runs, if they are sharded.
    part: Block<Part>,
    is_block: bool,
}

/// What a forward pass keeps of each block for backward.
#[derive(Clone, Copy, PartialEq)]
pub enum Activations {
    All,
    Input,
    InputOnHost,
}

/// The number of parts of a whole model.
pub fn part_count(config: &impl Architecture) -> usize {
    config.block_count() + 2
}

impl Chain {
    /// Builds the parts that have these `indices`.
    pub fn new(config: &impl Architecture, indices: Range<usize>, vb: &VarBuilder) -> Result<Self> {
        let mut links = Vec::new();
        for index in indices {
            let is_block = (1..=config.block_count()).contains(&index);
            let part = if is_block {
                Block::new(|| config.block(index - 1, vb))?
            } else {
                // These weights are made outside the `Block`, and so are never sharded. The
                // embeddings need that, since they may be the output layer too.
                let part = match index {
                    0 => config.embeddings(vb)?,
                    _ => config.final_norm(vb)?,
                };
                Block::new(|| Ok(part))?
            };
            links.push(Link { part, is_block });
        }
        let mut stream_names = STANDARD_NAMES.to_vec();
        stream_names.extend(config.stream_names());
        Ok(Self {
            links: links.into(),
            stream_names: stream_names.into(),
            max_length: config.max_length(),
            dropout: DropoutMode::Off,
            activations: Activations::All,
        })
    }

    /// Checks the config, and builds all of its parts.
    pub fn whole(config: &impl Architecture, vb: &VarBuilder) -> Result<Self> {
        config.check()?;
        Self::new(config, 0..part_count(config), vb)
    }

    #[must_use]
    pub fn with_dropout(&self, generator: &Generator) -> Self {
        Self {
            dropout: DropoutMode::On(generator.clone()),
            ..self.clone()
        }
    }

    #[must_use]
    pub fn with_activations(&self, activations: Activations) -> Self {
        Self {
            activations,
            ..self.clone()
        }
    }

    pub fn len(&self) -> usize {
        self.links.len()
    }

    pub fn max_length(&self) -> usize {
        self.max_length
    }

    pub fn has_sharded_weights(&self) -> bool {
        self.links.iter().any(|link| link.part.is_sharded())
    }

    pub fn stream_names(&self) -> &[&'static str] {
        &self.stream_names
    }

    pub fn forward(&self, stream: &mut Stream) -> Result<()> {
        self.check_input(stream)?;
        let mut offload = Offload::default();
        for link in self.links.iter() {
            let call = Call::take_from(stream);
            let outputs = link.part.forward(&call.inputs, |part, inputs| {
                let dropout = self.dropout.clone();
                // The embeddings and the final norm save too little to be worth recomputing.
                let activations = if link.is_block {
                    self.activations
                } else {
                    Activations::All
                };
                let part = part.clone();
                let frame = call.frame.clone();
                let run = move |inputs: &[Tensor]| {
                    let context = frame.context(dropout.clone(), activations);
                    frame.run(&part, inputs, context, activations)
                };
                match activations {
                    Activations::All => run(inputs),
                    Activations::Input => recompute(inputs, run),
                    Activations::InputOnHost => offload.recompute(inputs, run),
                }
            })?;
            *stream = self.checked(call.finish(outputs))?;
        }
        Ok(())
    }

    /// Continues the tokens that `caches` hold, which has an entry for each part. Dropout is off.
    pub fn generate(
        &self,
        stream: &mut Stream,
        caches: &mut [BlockCache],
        slot_step: Option<&SlotStep>,
    ) -> Result<()> {
        self.check_input(stream)?;
        let time = stream.get(Stream::TOKENS)?.dim(1)?;
        for (link, cache) in self.links.iter().zip(caches.iter_mut()) {
            // Under sequence parallelism, each rank has only its share of each row.
            if let Some(hidden) = stream.find(Stream::HIDDEN)
                && hidden.dim(1)? != time
            {
                bail!("a model cannot generate under sequence parallelism; turn `sequence` off");
            }
            let call = Call::take_from(stream);
            let context = PartContext {
                cache: Some(cache),
                slot_step,
                ..call.frame.context(DropoutMode::Off, Activations::All)
            };
            let outputs = link.part.forward(&call.inputs, |part, inputs| {
                call.frame.run(part, inputs, context, Activations::All)
            })?;
            *stream = self.checked(call.finish(outputs))?;
        }
        if caches.iter().all(BlockCache::is_empty) {
            bail!(
                "the model cannot generate, since no block keeps anything of the earlier tokens; \
                 have its blocks call `PartContext::keys_and_values` or `keep_state`"
            );
        }
        Ok(())
    }

    fn check_input(&self, stream: &Stream) -> Result<()> {
        let Some(tokens) = stream.find(Stream::TOKENS) else {
            return Ok(());
        };
        // A packed row may be longer than any of its documents. Their positions are checked where
        // they are looked up.
        if stream.find(Stream::DOCUMENTS).is_none() {
            check::tokens(tokens, self.max_length)?;
        }
        for name in [Stream::POSITIONS, Stream::DOCUMENTS] {
            if let Some(tensor) = stream.find(name)
                && (tensor.dims() != tokens.dims() || tokens.rank() != 2)
            {
                bail!(
                    "the model was given tokens of shape {:?} and {name} of shape {:?}; both must \
                     be [batch, time]",
                    tokens.dims(),
                    tensor.dims()
                );
            }
        }
        Ok(())
    }

    /// Refuses a stream with a tensor that a pipeline would not send on.
    fn checked(&self, mut stream: Stream) -> Result<Stream> {
        if !self.stream_names.contains(&Stream::TOKENS) {
            stream.remove(Stream::TOKENS);
        }
        if let Some(name) = stream
            .names()
            .find(|name| !self.stream_names.contains(name))
        {
            bail!(
                "a part has set {name:?} in the stream; add that name to \
                 `Architecture::stream_names`"
            );
        }
        Ok(stream)
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} parts", self.links.len())
    }
}

/// One call of a part, in the form that recomputation and sharding take: from a list of tensors to
/// a list of tensors.
///
/// The inputs are the residual stream, which is what offloading moves to the host. The outputs are
/// only the tensors that the part has set, since both recomputation and sharding copy them.
struct Call {
    inputs: Vec<Tensor>,
    frame: Arc<Frame>,
}

/// What a call needs besides its inputs. Recomputation keeps it for the second run.
struct Frame {
    input_names: Vec<&'static str>,
    /// The stream without the inputs.
    others: Stream,
    /// What the first run has done to the stream.
    changes: OnceLock<Changes>,
}

#[derive(Default)]
struct Changes {
    /// The name of each output.
    set: Vec<&'static str>,
    removed: Vec<&'static str>,
}

impl Call {
    fn take_from(stream: &mut Stream) -> Self {
        let mut others = std::mem::take(stream);
        let mut input_names = Vec::new();
        let mut inputs = Vec::new();
        for name in [Stream::BRANCH, Stream::HIDDEN] {
            if let Some(tensor) = others.remove(name) {
                input_names.push(name);
                inputs.push(tensor);
            }
        }
        let frame = Arc::new(Frame {
            input_names,
            others,
            changes: OnceLock::new(),
        });
        Self { inputs, frame }
    }

    /// The stream after the part, which has given these `outputs`.
    fn finish(self, outputs: Vec<Tensor>) -> Stream {
        let mut stream = self.frame.stream_with(&self.inputs);
        let changes = self.frame.changes.get_or_init(Changes::default);
        for name in &changes.removed {
            stream.remove(name);
        }
        for (name, tensor) in changes.set.iter().zip(outputs) {
            stream.set(name, tensor);
        }
        stream
    }
}

impl Frame {
    fn stream_with(&self, inputs: &[Tensor]) -> Stream {
        let mut stream = self.others.clone();
        for (name, tensor) in self.input_names.iter().zip(inputs) {
            stream.set(name, tensor.clone());
        }
        stream
    }

    fn context(&self, dropout: DropoutMode, activations: Activations) -> PartContext<'static> {
        PartContext {
            dropout,
            documents: self.others.find(Stream::DOCUMENTS).cloned(),
            saves_memory: activations == Activations::InputOnHost,
            cache: None,
            slot_step: None,
        }
    }

    fn run(
        &self,
        part: &Part,
        inputs: &[Tensor],
        mut context: PartContext,
        activations: Activations,
    ) -> Result<Vec<Tensor>> {
        let before = self.stream_with(inputs);
        let mut after = before.clone();
        part.forward(&mut after, &mut context)?;
        if activations != Activations::All {
            // With the branch added now, the next block saves one tensor and not two.
            after.hidden()?;
        }

        let mut changes = Changes::default();
        let mut outputs = Vec::new();
        for name in after.names() {
            let tensor = after.get(name)?;
            if before.find(name).map(Tensor::id) != Some(tensor.id()) {
                changes.set.push(name);
                outputs.push(tensor.clone());
            }
        }
        let is_removed = |name: &&str| after.find(name).is_none();
        changes.removed.extend(before.names().filter(is_removed));
        self.changes.get_or_init(|| changes);
        Ok(outputs)
    }
}
