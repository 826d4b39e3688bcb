//! The graphs of a captured training step, and the check that they do what the loss does.

use crate::Generator;
use crate::capture::Recorded;
use crate::kernels::runtime::capture::{make_room, rehearse};
use crate::kernels::runtime::device::copy_of;
use crate::multi_tensor::l2norm;
use crate::state::access::Storages;
use crate::train::checkpoints::State;
use crate::train::loss::MetricName;
use crate::train::pass::{ForwardBackward, WeightedBatch, as_trial};
use crate::train::update::{Readings, update_weights};
use candle_core::{Result, Tensor, bail};

/// Recorded work on a batch.
pub struct BatchGraph {
    pub recorded: Recorded,
    /// The generators that the loss took from its batch, each with the index of its micro-batch.
    generators: Vec<(usize, Generator)>,
}

impl BatchGraph {
    /// Records `work` on a copy of `input`. Its result has the shape and the dtype of `example`.
    fn record(
        state: &mut State,
        input: &WeightedBatch,
        example: &Tensor,
        work: impl FnOnce(&mut State, &WeightedBatch) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut unwatched = Vec::new();
        for optimizer in &state.optimizers {
            unwatched.extend(optimizer.core().tensors().cloned());
            // Otherwise the graph might keep using something that was derived from today's weights.
            optimizer.core().mark_written();
        }
        let mut buffers = Vec::new();
        for tensor in input.tensors() {
            buffers.push(copy_of(&tensor, tensor.device())?);
        }
        let own_input = input.with_tensors(&buffers);
        let output = copy_of(example, example.device())?;
        make_room(example.device())?;
        let recorded = Recorded::new(buffers, output, &unwatched, |_| work(state, &own_input))?;
        let generators = own_input.batch.uses().generators.clone();
        Ok(Self {
            recorded,
            generators,
        })
    }

    fn replay(&self, input: &WeightedBatch) -> Result<&Tensor> {
        for (micro_batch, generator) in &self.generators {
            generator.seek(input.batch.generator_seed(*micro_batch), 0);
        }
        self.recorded.replay(&input.tensors())
    }
}

/// A whole step: the pass and the update.
pub struct StepGraph {
    pub graph: BatchGraph,
    metric_names: Vec<MetricName>,
    /// The storages of the weights, which a step claims so that no save reads them meanwhile.
    storages: Storages,
}

impl StepGraph {
    /// `example` is the readings of a plain step that was rehearsed on a batch of this shape.
    pub fn record(
        state: &mut State,
        input: &WeightedBatch,
        pass: ForwardBackward,
        example: &Readings,
    ) -> Result<Self> {
        let graph = BatchGraph::record(state, input, &example.values, |state, input| {
            let (numbers, grads) = pass(input, &state.scaler)?;
            if numbers.names != example.names {
                bail!("the names of its metrics change from step to step");
            }
            Ok(update_weights(state, numbers, &grads)?.values)
        })?;
        let cores = state.optimizers.iter().map(|optimizer| optimizer.core());
        Ok(Self {
            graph,
            metric_names: example.names.clone(),
            storages: Storages::union(cores.map(|core| &core.storages)),
        })
    }

    pub fn replay(&self, state: &mut State, input: &WeightedBatch) -> Result<Readings> {
        let _claim = self.storages.write();
        let values = self.graph.replay(input)?.clone();
        for optimizer in &state.optimizers {
            optimizer.core().mark_written();
        }
        state.scaler.note_replay();
        Ok(Readings {
            names: self.metric_names.clone(),
            values,
        })
    }
}

/// The pass without the update. It is recorded together with the [`StepGraph`], so both hold the
/// same values from the host. If it gives what the loss itself gives, those values still hold.
pub struct ProbeGraph {
    pub graph: BatchGraph,
}

impl ProbeGraph {
    /// Returns `None` if a replay differs from the pass at once, as with a counter in the loss.
    pub fn record(
        state: &mut State,
        input: &WeightedBatch,
        pass: ForwardBackward,
        expected: &Tensor,
    ) -> Result<Option<Self>> {
        let work = |state: &mut State, input: &WeightedBatch| summary(state, input, pass);
        let probe = Self {
            graph: BatchGraph::record(state, input, expected, work)?,
        };
        Ok(probe.gives(expected, state, input)?.then_some(probe))
    }

    /// Whether a replay gives the bits of `expected`. It changes nothing in the model.
    pub fn gives(&self, expected: &Tensor, state: &State, input: &WeightedBatch) -> Result<bool> {
        let found = as_trial(&state.vars, || self.graph.replay(input)?.to_vec1::<f32>())?;
        let expected = expected.to_vec1::<f32>()?;
        let is_same = |(found, expected): (&f32, &f32)| {
            found == expected || (found.is_nan() && expected.is_nan())
        };
        Ok(found.iter().zip(&expected).all(is_same))
    }
}

/// What a [`ProbeGraph`] must give for this batch. It changes nothing in the model.
pub fn expected_summary(
    state: &State,
    input: &WeightedBatch,
    pass: ForwardBackward,
) -> Result<Tensor> {
    let plain_pass = || rehearse(state.scaler.device(), || summary(state, input, pass));
    as_trial(&state.vars, plain_pass)
}

/// A pass's loss, its metrics and the norm of each gradient, as one f32 vector.
fn summary(state: &State, input: &WeightedBatch, pass: ForwardBackward) -> Result<Tensor> {
    let (numbers, grads) = pass(input, &state.scaler)?;
    let vars = state.vars.all_vars();
    let norms = l2norm(vars.iter().filter_map(|var| grads.get(var)))?;
    Tensor::cat(&[numbers.values, norms.per_tensor()?], 0)
}
