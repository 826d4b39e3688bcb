//! The forward and backward pass of a step, summed over micro-batches and replicas.

use super::loss::{Loss, Numbers};
use crate::amp::{LossScaler, MixedVarMap};
use crate::autograd::{no_retain_graph, scalar_loss};
use crate::data::Batch;
use crate::distributed::{DataParallel, World};
use crate::kernels::layout::copies::copy_to;
use crate::kernels::runtime::transfer::upload;
use crate::multi_tensor::GradAccumulator;
use crate::param::{Role, Snapshot};
use crate::state::random::Tape;
use candle_core::backprop::GradStore;
use candle_core::{Context, Device, Result, Tensor};

/// Takes a replica's rows, and gives the whole batch's loss and the gradients of the scaled loss.
pub type ForwardBackward<'a> =
    &'a mut dyn FnMut(&WeightedBatch, &LossScaler) -> Result<(Numbers, GradStore)>;

/// A replica's rows of a step, with the factor on each micro-batch's loss by which every target
/// counts alike, whichever micro-batch and replica has it.
#[derive(Clone)]
pub struct WeightedBatch {
    pub batch: Batch,
    weights: Vec<f64>,
    /// Several weights are on the device too, in f32, where a captured step can read new ones.
    device_weights: Option<Tensor>,
}

impl WeightedBatch {
    /// All ranks call it.
    pub fn new(world: &World, batch: Batch, micro_batches: usize) -> Result<Self> {
        let targets = batch.count_targets();
        let replica_weight = world.weight_of(targets)?;
        let mut weights = Vec::new();
        for index in 0..micro_batches {
            let own_targets = batch.micro_batch(index, micro_batches)?.count_targets();
            weights.push(replica_weight * own_targets as f64 / targets.max(1) as f64);
        }
        let mut device_weights = None;
        if micro_batches > 1 {
            let narrowed = weights.iter().map(|&weight| weight as f32);
            let on_host = Tensor::from_iter(narrowed, &Device::Cpu)?;
            device_weights = Some(upload(&on_host, world.device())?);
        }
        Ok(Self {
            batch,
            weights,
            device_weights,
        })
    }

    /// A micro-batch without a target is left out of the backward pass, so such a step differs
    /// from all others.
    pub fn has_empty_micro_batch(&self) -> bool {
        self.weights.contains(&0.0)
    }

    /// All tensors that a pass reads.
    pub fn tensors(&self) -> Vec<Tensor> {
        let tensors = self.batch.tensors().iter().chain(&self.device_weights);
        tensors.cloned().collect()
    }

    /// The same batch in other [`tensors`](Self::tensors).
    pub fn with_tensors(&self, tensors: &[Tensor]) -> Self {
        let (own, rest) = tensors.split_at(self.batch.tensors().len());
        Self {
            batch: self.batch.with_tensors(own.to_vec()),
            weights: self.weights.clone(),
            device_weights: rest.first().cloned(),
        }
    }

    /// The loss of a micro-batch and its numbers, both times its weight.
    fn weigh(&self, world: &World, index: usize, loss: &Loss) -> Result<(Tensor, Numbers)> {
        let weight = self.weights[index];
        let mut numbers = loss.numbers()?;
        let Some(device_weights) = self.device_weights.as_ref().filter(|_| weight != 0.0) else {
            return Ok((world.weighted(&loss.value, weight)?, numbers.times(weight)?));
        };
        let weight = copy_to(&device_weights.get(index)?, loss.value.device())?;
        numbers.values = numbers.values.broadcast_mul(&weight)?;
        let weighted = scalar_loss(&loss.value)?.broadcast_mul(&weight)?;
        Ok((weighted, numbers))
    }
}

/// Runs a program's loss on each micro-batch, and sums the gradients.
pub struct LossPass<'a> {
    pub world: &'a World,
    pub vars: MixedVarMap,
    /// It is absent for whole weights in one process, whose gradients need no averaging.
    pub parallel: Option<DataParallel>,
    pub loss_of: &'a mut dyn FnMut(&Batch) -> Result<Loss>,
}

impl LossPass<'_> {
    /// Returns the whole batch's loss and metrics, and the gradients of the scaled loss.
    pub fn run(
        &mut self,
        input: &WeightedBatch,
        scaler: &LossScaler,
    ) -> Result<(Numbers, GradStore)> {
        let count = input.weights.len();
        let mut total = None;
        let mut weighted_loss = |index: usize| -> Result<Tensor> {
            let micro_batch = input.batch.micro_batch(index, count)?;
            let loss = no_retain_graph(|| (self.loss_of)(&micro_batch))?;
            let (weighted, numbers) = input.weigh(self.world, index, &loss)?;
            total = Some(numbers.add_to(total.take())?);
            Ok(weighted)
        };

        let grads = if let Some(parallel) = &mut self.parallel {
            // A pass that failed midway may have left some of its gradients behind.
            parallel.discard();
            for index in 0..count - 1 {
                parallel.accumulate(&weighted_loss(index)?, scaler)?;
            }
            parallel.backward(&weighted_loss(count - 1)?, scaler)?
        } else if count == 1 {
            scaler.backward(&weighted_loss(0)?)?
        } else {
            let mut sums = GradAccumulator::new(self.vars.all_vars());
            for index in 0..count {
                sums.backward(&scaler.scale(&weighted_loss(index)?)?, 1.0)?;
            }
            sums.take()
        };
        let total = total.context("a batch had no micro-batch")?;
        Ok((total.mean(self.world)?, grads))
    }
}

/// Runs a pass that no step follows, and puts the model's buffers and generators back afterwards.
pub fn as_trial<R>(vars: &MixedVarMap, pass: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut buffers = Vec::new();
    for parameter in vars.parameters() {
        if parameter.role == Role::Buffer {
            buffers.push(parameter.var.detach());
        }
    }
    let snapshot = Snapshot::of(&buffers)?;
    let (outcome, tape) = Tape::record(pass);
    tape.rewind();
    snapshot.restore()?;
    outcome
}
