//! All that optimizers, scalers and checkpoints need from the other processes of a job.

use crate::error::panic_message;
use crate::param::Parameter;
use crate::state::Saver;
use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

/// The default methods are right for a job of one process. A method that takes a `Result` shares an
/// error with all processes, so that none is left waiting.
pub trait Coordinator: Any + Send + Sync {
    /// Waits for the device. Fails if the job has failed, since the steps that were queued have
    /// then left garbage in the weights.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Ends the job, because work that others wait for has failed here.
    fn abort(&self, _call: &str, _cause: &str) {}

    /// Which copy of the model this process works on, under data parallelism.
    fn replica(&self) -> usize {
        0
    }

    /// Whether one copy of the model is split over several processes.
    fn splits_model(&self) -> bool {
        false
    }

    /// Whether the parameter's master is shared out among processes.
    fn shards_master(&self) -> bool {
        false
    }

    /// Divides the optimizer state of `parameters` among the processes that have them. Unless the
    /// update is `elementwise`, no tensor is cut.
    fn partition(
        &self,
        parameters: &[Arc<Parameter>],
        _elementwise: bool,
    ) -> Result<Vec<Partition>> {
        Ok(parameters
            .iter()
            .map(|parameter| Partition::whole(parameter))
            .collect())
    }

    /// Checks that all processes are about to make the same step. Returns whether any process's
    /// scaler has stalled, or `None` if there are no other processes.
    fn begin_step(&self, plan: Result<&StepPlan>) -> Result<Option<bool>> {
        plan?;
        Ok(None)
    }

    /// Whether this process adds the parameter's gradient to the sums that `total_squares` gets.
    fn counts_in_norm(&self, _: &Parameter) -> bool {
        true
    }

    /// Turns each optimizer's sum of squared gradients into that of the whole model.
    fn total_squares(&self, squares: Vec<Tensor>) -> Result<Vec<Tensor>> {
        Ok(squares)
    }

    /// Gives every process the weights that others have updated.
    fn end_step(&self, _: &StepPlan) -> Result<()> {
        Ok(())
    }

    /// Gives every process the elements of these weights that others own.
    fn share_weights(&self, _: &[(&Parameter, &Partition)]) -> Result<()> {
        Ok(())
    }

    /// Whether a BatchNorm with this parameter takes its statistics over all replicas' batches.
    fn syncs_batch_norm(&self) -> bool {
        false
    }

    /// Adds up f64 `sums` and their `count` over the replicas. `what` names the call, and must be
    /// the same on all of them.
    fn sum_over_replicas(
        &self,
        _what: &str,
        sums: &Tensor,
        count: usize,
    ) -> Result<(Tensor, usize)> {
        Ok((sums.clone(), count))
    }

    /// Combines what all processes have found out about a checkpoint.
    fn agree(&self, _call: &str, own: Result<Findings>) -> Result<Findings> {
        own
    }

    /// Runs `write` once in the job, on the state of all processes, and gives each the result.
    ///
    /// If weights are split, every process runs `write` instead. It then gets the tensors that this
    /// process is to write, and a way to reach the other writers.
    fn gather(&self, own: Result<Saver>, write: &mut Write) -> Result<()> {
        write(own?, None)
    }
}

/// Writes a checkpoint, or this process's part of one.
pub type Write<'a> = dyn FnMut(Saver, Option<Arc<dyn Writers>>) -> Result<()> + 'a;

/// The processes that write one checkpoint together. They may talk from any thread, while training
/// goes on.
pub trait Writers: Send + Sync {
    fn rank(&self) -> usize;

    /// Gives every writer the text of each, by rank. One writer's error is an error for all.
    fn exchange(&self, own: Result<String>) -> Result<Vec<String>>;
}

/// The coordinator of a job that has no other process.
pub struct OneProcess;

impl Coordinator for OneProcess {}

/// Runs work that other processes may be waiting for. If it fails or panics, that ends the job.
pub fn or_abort<R>(
    coordinator: &dyn Coordinator,
    call: &str,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(result)) => Ok(result),
        Ok(Err(error)) => {
            coordinator.abort(call, &error.to_string());
            Err(error)
        }
        Err(panic) => {
            coordinator.abort(call, panic_message(&*panic));
            resume_unwind(panic)
        }
    }
}

/// Who keeps the optimizer state of one parameter, and so updates it.
#[derive(Clone, Hash)]
pub struct Partition {
    /// The elements that this process updates.
    pub own: Range<usize>,
    /// Empty if every process updates the whole parameter.
    pub owners: Vec<Owner>,
}

/// A process that updates a part of a parameter.
#[derive(Clone, Hash)]
pub struct Owner {
    /// The process's index among the processes that have the parameter.
    pub index: usize,
    pub elements: Range<usize>,
}

impl Partition {
    pub fn whole(parameter: &Parameter) -> Self {
        Self {
            own: 0..parameter.var.elem_count(),
            owners: Vec::new(),
        }
    }
}

/// The step that one or several optimizers are about to make.
pub struct StepPlan<'a> {
    /// Empty if this is the job's only process.
    pub optimizers: Vec<OptimizerPlan<'a>>,
    /// A description of the scaler, which is equal on all processes if their scales are.
    pub scaler: Option<String>,
    /// Whether this process's scaler has signalled a stall.
    pub stalled: bool,
}

pub struct OptimizerPlan<'a> {
    /// A description of the optimizer's algorithm, settings and history, for ranks to compare.
    pub settings: String,
    /// Whether its parameters came from a `MixedVarMap`, and so have the same keys everywhere.
    pub from_map: bool,
    /// Whether the bits of its update depend on the kind of GPU.
    pub multiplies_matrices: bool,
    /// For each parameter group, whether it matches no name here.
    pub unmatched_groups: Vec<bool>,
    pub parameters: Vec<ParameterPlan<'a>>,
}

pub struct ParameterPlan<'a> {
    pub parameter: Arc<Parameter>,
    /// The parameter's name in the optimizer's part of a checkpoint.
    pub key: Arc<str>,
    pub partition: Arc<Partition>,
    /// The scale of the learning rate, the two betas, eps and the weight decay.
    pub settings: [f64; 5],
    /// The gradient as the caller gave it. `None` if the parameter sits this step out.
    pub grad: Option<&'a Tensor>,
}

/// What a process has found out about a checkpoint that all are to load.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    /// A description of the checkpoint, which must be the same on all processes.
    pub subject: String,
    /// What the file has and no part wants.
    pub unexpected: BTreeSet<String>,
    /// What a part wants and the file lacks.
    pub missing: BTreeSet<String>,
    /// What the file has in a form that does not fit.
    pub conflicts: BTreeSet<String>,
}
