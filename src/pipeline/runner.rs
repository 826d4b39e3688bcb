//! Splits a batch, starts the workers and gathers what they made.

use super::post::Post;
use super::worker::{MicroBatch, Step, Yield};
use super::{Action, Route, Schedule, Span, Stage, Timeline};
use crate::amp::LossScaler;
use crate::autograd::Sums;
use crate::kernels::clock::Mark;
use crate::kernels::transfer::join_threads;
use crate::{check, kernels};
use candle_core::backprop::GradStore;
use candle_core::{DType, Error, Result, Tensor, bail};
use std::collections::BTreeMap;

type Loss<'a> = Box<dyn Fn(&[Tensor], &[Tensor]) -> Result<Tensor> + Send + Sync + 'a>;
type Weigh<'a> = Box<dyn Fn(&[Tensor]) -> Result<f64> + Send + Sync + 'a>;

/// Runs a model's stages at once on micro-batches, a thread for each worker of the schedule.
///
/// It keeps no training state: give its gradients to one optimizer over all stages, which takes one
/// norm and one decision on overflow. Stages that use dropout need a [`Generator`](crate::Generator)
/// each, or their threads would draw in a different order from run to run.
pub struct Pipeline<'a> {
    stages: Vec<Stage<'a>>,
    pub(super) schedule: Schedule,
    pub(super) loss: Loss<'a>,
    weigh: Option<Weigh<'a>>,
    pub(super) recompute: bool,
    pub(super) route: Route,
}

impl<'a> Pipeline<'a> {
    /// `loss` takes the last stage's outputs and the targets of one micro-batch, and gives their mean loss.
    pub fn new(
        stages: Vec<Stage<'a>>,
        schedule: Schedule,
        loss: impl Fn(&[Tensor], &[Tensor]) -> Result<Tensor> + Send + Sync + 'a,
    ) -> Result<Self> {
        if stages.len() != schedule.stages() {
            bail!(
                "the pipeline has {} stages and its schedule {}; make them equal",
                stages.len(),
                schedule.stages()
            );
        }
        stages.iter().try_for_each(|stage| kernels::check_device(&stage.device))?;
        Ok(Self { stages, schedule, loss: Box::new(loss), weigh: None, recompute: false, route: Route::Auto })
    }

    setters! {
        /// Keeps only each stage's inputs, and runs the stage again for its backward pass. A stage must
        /// then come out the same twice, as for [`recompute`](crate::autograd::recompute).
        recompute: bool,
        /// The route of all transfers between GPUs.
        route: Route,
    }

    /// Gives each micro-batch's loss a weight from its targets, in place of its number of rows. For a
    /// loss that ignores some targets, return how many count.
    #[must_use]
    pub fn weigh_by(self, weigh: impl Fn(&[Tensor]) -> Result<f64> + Send + Sync + 'a) -> Self {
        Self { weigh: Some(Box::new(weigh)), ..self }
    }

    /// The batch's loss, on the last stage's device, and the f32 gradients of that loss as `scaler` scales it.
    ///
    /// Inputs and targets may be on any device, and are cut along their first dimension, as evenly as can be.
    ///
    /// # Errors
    /// A fault in a stage is a [`StageFailed`](super::StageFailed).
    pub fn forward_backward(
        &self,
        inputs: &[Tensor],
        targets: &[Tensor],
        scaler: &LossScaler,
    ) -> Result<(Tensor, GradStore)> {
        self.train(inputs, targets, scaler, false).map(|(loss, grads, _)| (loss, grads))
    }

    /// [`forward_backward`](Self::forward_backward) that also measures when each device ran each
    /// action. It waits for the devices before and after.
    pub fn trace(
        &self,
        inputs: &[Tensor],
        targets: &[Tensor],
        scaler: &LossScaler,
    ) -> Result<(Tensor, GradStore, Timeline)> {
        self.train(inputs, targets, scaler, true)
    }

    /// The last stage's outputs for the whole batch, with no gradients. The batch may have fewer rows
    /// than the schedule has micro-batches.
    pub fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let micro_batches = self.split(inputs, &[], false)?;
        let results = results_of(&mut self.run(&micro_batches, false, None, false)?);
        let width = results.first().map_or(0, Vec::len);
        if results
            .iter()
            .any(|outputs| outputs.len() != width || outputs.iter().any(|output| output.rank() == 0))
        {
            bail!(
                "the last stage's outputs cannot be joined; it must give as many each time, each with a first dimension"
            );
        }
        (0..width)
            .map(|index| Tensor::cat(&Vec::from_iter(results.iter().map(|outputs| &outputs[index])), 0))
            .collect()
    }

    pub(super) fn stage(&self, action: Action) -> &Stage<'a> {
        &self.stages[action.stage]
    }

    fn train(
        &self,
        inputs: &[Tensor],
        targets: &[Tensor],
        scaler: &LossScaler,
        timed: bool,
    ) -> Result<(Tensor, GradStore, Timeline)> {
        let micro_batches = self.split(inputs, targets, true)?;
        let last = self.stages.last().ok_or_else(|| Error::msg("the pipeline has no stage"))?;
        // Fetched now, while the scaler's device has none of this step's work queued before it.
        let scale = scaler.scale(&Tensor::ones((), DType::F32, &last.device)?)?;
        let mut origins = Vec::new();
        if timed {
            self.stages.iter().try_for_each(|stage| stage.device.synchronize())?;
            origins = self.stages.iter().map(|stage| Mark::now(&stage.device)).collect::<Result<_>>()?;
        }
        let mut yields = self.run(&micro_batches, true, Some(&scale), timed)?;

        let loss = Tensor::stack(&results_of(&mut yields).concat(), 0)?.sum_all()?;
        let (mut sums, mut spans) = (Sums::default(), Vec::new());
        for Yield { sums: mut own, replicas, marks, .. } in yields {
            replicas.map_or(Ok(()), |replicas| replicas.send_home(&mut own))?;
            sums.merge(own)?;
            for (action, start, end) in marks {
                let (origin, worker) =
                    (&origins[action.stage], self.schedule.worker_of(action.stage).unwrap_or(0));
                spans.push(Span {
                    worker,
                    action,
                    start: start.seconds_since(origin)?,
                    end: end.seconds_since(origin)?,
                });
            }
        }
        Ok((loss, sums.into_store(), Timeline::new(spans)))
    }

    fn split(&self, inputs: &[Tensor], targets: &[Tensor], training: bool) -> Result<Vec<MicroBatch>> {
        let shapes = || Vec::from_iter(inputs.iter().chain(targets).map(Tensor::dims));
        let rows = inputs.first().and_then(|input| input.dims().first().copied()).unwrap_or(0);
        if rows == 0 || shapes().iter().any(|shape| shape.first() != Some(&rows)) {
            bail!(
                "a pipeline's inputs and targets have shapes {:?}; they need one first dimension, above 0",
                shapes()
            );
        }
        if inputs.iter().chain(targets).any(|tensor| tensor.track_op() && tensor.dtype().is_float()) {
            bail!(
                "a pipeline's input or target wants a gradient; detach it, or move what makes it into a stage"
            );
        }
        let count = self.schedule.micro_batches();
        if training && rows < count {
            bail!("a batch of {rows} rows cannot make {count} micro-batches; use fewer, or a larger batch");
        }
        let (count, mut micro_batches) = (count.min(rows), Vec::new());
        for index in 0..count {
            let (start, end) = ((index * rows).div_ceil(count), ((index + 1) * rows).div_ceil(count));
            let cut = |tensors: &[Tensor]| {
                tensors.iter().map(|t| t.detach().narrow(0, start, end - start)).collect::<Result<Vec<_>>>()
            };
            let (inputs, targets) = (cut(inputs)?, cut(targets)?);
            let weight = self
                .weigh
                .as_ref()
                .filter(|_| training)
                .map_or(Ok((end - start) as f64), |weigh| weigh(&targets))?;
            check::non_negative("a micro-batch's weight", weight)?;
            micro_batches.push(MicroBatch { inputs, targets, weight });
        }
        let total: f64 = micro_batches.iter().map(|batch| batch.weight).sum();
        micro_batches.iter_mut().for_each(|batch| batch.weight /= total.max(f64::MIN_POSITIVE));
        Ok(micro_batches)
    }

    fn run(
        &self,
        micro_batches: &[MicroBatch],
        training: bool,
        scale: Option<&Tensor>,
        timed: bool,
    ) -> Result<Vec<Yield>> {
        // As a main thread's, since candle's backward recurses through the graph.
        const STACK_BYTES: usize = 8 << 20;
        let post = Post::new(self.stages.iter().map(|stage| stage.device.clone()).collect(), self.route);
        self.stages.iter().try_for_each(|stage| join_threads(&stage.device))?;
        let step = Step { pipeline: self, micro_batches, post: &post, training, scale, timed };
        let yields = std::thread::scope(|scope| {
            let start = |(worker, actions): (usize, &Vec<Action>)| {
                let actions: Vec<_> = actions
                    .iter()
                    .copied()
                    .filter(|action| action.micro_batch < micro_batches.len())
                    .collect();
                let thread = std::thread::Builder::new()
                    .name(format!("pipeline worker {worker}"))
                    .stack_size(STACK_BYTES);
                thread
                    .spawn_scoped(scope, move || step.work(&actions))
                    .map_err(|error| post.fail(error.into()))
                    .ok()
            };
            let threads: Vec<_> = self.schedule.workers().iter().enumerate().filter_map(start).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        post.take_failure().map_or(Ok(yields), Err)
    }
}

/// In the order of the micro-batches.
fn results_of(yields: &mut [Yield]) -> Vec<Vec<Tensor>> {
    BTreeMap::from_iter(yields.iter_mut().flat_map(|done| done.results.drain(..))).into_values().collect()
}

impl std::fmt::Debug for Pipeline<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pipeline")
            .field("stages", &self.stages)
            .field("recompute", &self.recompute)
            .finish_non_exhaustive()
    }
}
