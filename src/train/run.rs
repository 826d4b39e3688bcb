//! The training loop. Whatever ends it, a healthy state is saved and a diverged one is not.
//!
//! On a GPU a step is reported once the next one has been queued, so the GPU never runs dry.

use super::checkpoints::{Checkpoints, State, with_averages};
use super::config::TrainConfig;
use super::health::Health;
use super::loss::Metrics;
use super::pass::{ForwardBackward, WeightedBatch, as_trial};
use super::replay::Replayer;
use super::report::{Evaluation, Event, Reporter, Step};
use super::update::{QueuedReadings, Readings, update_weights};
use crate::amp::{Precision, Stalled};
use crate::data::Batch;
use crate::data::loader::Loader;
use crate::distributed::World;
use crate::error;
use crate::kernels::runtime::capture::rehearse;
use candle_core::{Error, Result, bail};
use std::ops::ControlFlow;
use std::time::Instant;

/// Gives the loss and the metrics of the model as it is.
pub type Evaluate<'a> = Box<dyn FnMut(&TrainConfig) -> Result<(f64, Metrics)> + 'a>;

pub type Callback<'a> = Box<dyn FnMut(Event) -> Result<ControlFlow<()>> + 'a>;

/// Turns a loaded batch into the one that a step takes. If it fails, it does so on all ranks.
pub type Prepare<'a> = &'a dyn Fn(&Batch) -> Result<Batch>;

/// Why a run that has not failed has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    ReachedLastStep,
    /// A callback has ended it for good.
    EndedByCallback,
    /// Some rank was asked to stop, or has a deferred failure.
    Interrupted,
}

pub struct Run<'a, 'p> {
    pub config: &'a TrainConfig,
    pub world: &'a World,
    pub state: State<'p>,
    pub checkpoints: Option<Checkpoints<'a>>,
    /// Only rank 0 has a reporter.
    pub reporter: Option<Reporter<'a>>,
    pub evaluate: Option<Evaluate<'p>>,
    pub callbacks: Vec<Callback<'p>>,
    pub prepare: Option<Prepare<'a>>,
    pub replayer: Replayer<'a>,
    /// The number of items in an epoch.
    pub items: usize,
    /// The number of steps that were done before this process started.
    pub resumed_steps: usize,
    pub progress: Progress,
}

/// What changes as a run goes on.
pub struct Progress {
    /// The number of steps that are done.
    pub done: usize,
    pub started: Instant,
    /// The number and the readings of a step that is done and has not been reported.
    unreported: Option<(usize, QueuedReadings)>,
    health: Health,
    /// The last step's loss, which stands in for that of the current weights if a pass fails.
    last_loss: f64,
    /// Whether an optimizer step has failed midway, and may have updated only some weights.
    is_half_updated: bool,
    /// A failure to write a report or to prepare a batch. It ends the run once all ranks have saved.
    deferred_failure: Option<Error>,
    /// The latest batch, in a run that prepares its batches.
    last_prepared: Option<WeightedBatch>,
    is_ended_by_callback: bool,
    /// Whether the user has been told that saves are being left out.
    has_warned: bool,
}

impl Progress {
    pub fn new(done: usize, config: &TrainConfig) -> Self {
        Self {
            done,
            started: Instant::now(),
            unreported: None,
            health: Health::new(config.max_loss),
            last_loss: 0.0,
            is_half_updated: false,
            deferred_failure: None,
            last_prepared: None,
            is_ended_by_callback: false,
            has_warned: false,
        }
    }
}

impl Run<'_, '_> {
    /// Trains up to `last_step`, and saves. The `loader` has the batches up to the step after that.
    pub fn train(
        &mut self,
        last_step: usize,
        loader: &mut Loader,
        pass: ForwardBackward,
    ) -> Result<Ending> {
        let outcome = self.make_steps(last_step, loader, pass).and_then(|ending| {
            self.catch_up()?;
            Ok((ending, self.final_loss(loader, pass)?))
        });
        match outcome {
            Ok((ending, loss)) => self.finish(Ok(ending), loss),
            Err(error) => {
                // The first error is the one to return. In a job, the other ranks may be gone.
                if self.world.size() == 1 {
                    self.catch_up().ok();
                }
                self.finish(Err(error), self.progress.last_loss)
            }
        }
    }

    fn make_steps(
        &mut self,
        last_step: usize,
        loader: &mut Loader,
        pass: ForwardBackward,
    ) -> Result<Ending> {
        // A callback sees the weights of its step, and may end the run there.
        let reports_at_once = self.world.device().is_cpu() || !self.callbacks.is_empty();
        while self.progress.done < last_step {
            let Some(batch) = self.next_batch(loader)? else {
                return Ok(Ending::Interrupted);
            };
            self.save_if_due(&batch, pass)?;
            let readings = self.queue_step(&batch, pass, loader)?.send_to_host()?;
            let latest = (self.progress.done, readings);
            if let Some((step, readings)) = self.progress.unreported.replace(latest) {
                self.report_step(step, readings)?;
            }
            if reports_at_once {
                self.catch_up()?;
            }
            self.evaluate_if_due()?;

            // With nowhere to save, stopping would only lose the run.
            let is_asked_to_stop =
                self.checkpoints.is_some() && self.config.stop_request.is_requested();
            let must_stop = is_asked_to_stop || self.progress.deferred_failure.is_some();
            if self.world.any(must_stop)? {
                return Ok(Ending::Interrupted);
            }
            if !self.callbacks.is_empty() && self.world.any(self.progress.is_ended_by_callback)? {
                return Ok(Ending::EndedByCallback);
            }
        }
        Ok(Ending::ReachedLastStep)
    }

    /// Returns `None` if the batch could not be prepared.
    fn next_batch(&mut self, loader: &mut Loader) -> Result<Option<WeightedBatch>> {
        let loaded = loader.next_batch()?;
        let Some(prepare) = self.prepare else {
            return self.place(loaded).map(Some);
        };
        self.progress.last_prepared = match prepare(&loaded) {
            Ok(prepared) => Some(self.place(prepared)?),
            Err(error) => {
                self.progress.deferred_failure = Some(error);
                return Ok(None);
            }
        };
        Ok(self.progress.last_prepared.clone())
    }

    fn place(&self, batch: Batch) -> Result<WeightedBatch> {
        let world = self.world;
        let step = self.progress.done + 1;
        let batch = batch.place(world.device(), self.config.seed, step, world.replica())?;
        WeightedBatch::new(world, batch, self.config.micro_batches)
    }

    /// One more pass shows whether the last step has ruined the weights. Preparing a batch for it
    /// could take as long as a step, so a prepared batch is used again.
    fn final_loss(&self, loader: &mut Loader, pass: ForwardBackward) -> Result<f64> {
        match (self.prepare, &self.progress.last_prepared) {
            (None, _) => self.trial_loss(&self.place(loader.next_batch()?)?, pass),
            (Some(_), Some(batch)) => self.trial_loss(batch, pass),
            (Some(_), None) => Ok(self.progress.last_loss),
        }
    }

    /// A batch's loss, from a pass that changes nothing.
    fn trial_loss(&self, batch: &WeightedBatch, pass: ForwardBackward) -> Result<f64> {
        let (numbers, _) = as_trial(&self.state.vars, || pass(batch, &self.state.scaler))?;
        let (loss, _) = numbers.read()?;
        Ok(loss)
    }

    /// The next batch's loss shows whether the weights are worth saving.
    fn save_if_due(&mut self, batch: &WeightedBatch, pass: ForwardBackward) -> Result<()> {
        let done = self.progress.done;
        let Some(checkpoints) = self
            .checkpoints
            .as_ref()
            .filter(|_| done > self.resumed_steps)
        else {
            return Ok(());
        };
        // Ranks may disagree about the time, so they save if any of them finds it due.
        if !self.world.any(checkpoints.is_due(done))? {
            return Ok(());
        }
        self.catch_up()?;
        let loss = self.trial_loss(batch, pass)?;
        if let Some(divergence) = self.progress.health.divergence(loss) {
            // The run goes on, since it may recover. One warning stands for the saves that follow.
            if self.world.rank() == 0 && !std::mem::replace(&mut self.progress.has_warned, true) {
                error::report(
                    "warning",
                    format_args!(
                        "step {done} is not saved, since the run seems to have diverged: {divergence}"
                    ),
                );
            }
        } else if let Some(checkpoints) = &mut self.checkpoints {
            self.progress.has_warned = false;
            checkpoints.save_in_background(done, &self.state)?;
        }
        Ok(())
    }

    fn queue_step(
        &mut self,
        batch: &WeightedBatch,
        pass: ForwardBackward,
        loader: &Loader,
    ) -> Result<Readings> {
        let readings = match self.replayer.replay(&mut self.state, batch, pass, loader)? {
            Some(readings) => readings,
            None if self.replayer.wants_rehearsal() => {
                rehearse(self.world.device(), || self.plain_step(batch, pass))?
            }
            None => self.plain_step(batch, pass)?,
        };
        self.progress.done += 1;
        Ok(readings)
    }

    fn plain_step(&mut self, batch: &WeightedBatch, pass: ForwardBackward) -> Result<Readings> {
        let (numbers, grads) = pass(batch, &self.state.scaler)?;
        self.progress.is_half_updated = true;
        let readings = update_weights(&mut self.state, numbers, &grads)?;
        self.progress.is_half_updated = false;
        self.replayer.note_plain_step(batch, &readings);
        Ok(readings)
    }

    /// Waits for the latest step and reports it, unless that has been done.
    fn catch_up(&mut self) -> Result<()> {
        match self.progress.unreported.take() {
            Some((step, readings)) => self.report_step(step, readings),
            None => Ok(()),
        }
    }

    /// Waits for a step, notes its effect on the run's health, and announces it.
    fn report_step(&mut self, step: usize, readings: QueuedReadings) -> Result<()> {
        let numbers = readings.wait(&self.state)?;
        // This barrier fails if a rank was lost, so a step that it spoiled is never reported.
        self.world.any(false)?;
        let scaler = numbers.scaler;
        let health = &mut self.progress.health;
        health.note_step(scaler.last_step_skipped, scaler.scale);
        let fault = self.replayer.take_fault();
        if !self.replayer.has_met_a_bad_batch() {
            self.progress.last_loss = numbers.loss;
        }

        let (_, units_per_row) = self.config.unit;
        let rows = (step - self.resumed_steps) * self.config.batch_size;
        let seconds = self.progress.started.elapsed().as_secs_f64();
        self.announce(Event::Step(&Step {
            step,
            loss: numbers.loss,
            metrics: numbers.metrics,
            lr: numbers.lr,
            grad_norm: numbers.grad_norm,
            loss_scale: scaler.scale,
            skipped: scaler.last_step_skipped,
            units_per_second: rows as f64 * units_per_row as f64 / seconds,
        }))?;
        fault
    }

    /// Tells the reporter and the callbacks. A failure to report is kept for later, since the ranks
    /// must stop together.
    fn announce(&mut self, event: Event) -> Result<()> {
        if self.progress.deferred_failure.is_none()
            && let Some(reporter) = &mut self.reporter
        {
            self.progress.deferred_failure = reporter.report(event).err();
        }
        for callback in &mut self.callbacks {
            self.progress.is_ended_by_callback |= callback(event)?.is_break();
        }
        Ok(())
    }

    fn evaluate_if_due(&mut self) -> Result<()> {
        let step = self.progress.done;
        let rows = step * self.config.batch_size;
        let is_due = match self.config.eval_every {
            Some(steps) => step.is_multiple_of(steps),
            None => rows / self.items > (rows - self.config.batch_size) / self.items,
        };
        if self.evaluate.is_some() && (is_due || step == self.state.plan.steps) {
            self.catch_up()?;
            self.run_evaluation()?;
        }
        Ok(())
    }

    fn run_evaluation(&mut self) -> Result<()> {
        let Some(evaluate) = &mut self.evaluate else {
            return Ok(());
        };
        let step = self.progress.done;
        let rows = step * self.config.batch_size;
        let (loss, metrics) = with_averages(&self.state.averages, || {
            let (loss, metrics) = evaluate(self.config)?;
            if let Some(checkpoints) = &mut self.checkpoints {
                checkpoints.save_if_best(step, loss, &self.state)?;
            }
            Ok((loss, metrics))
        })?;
        self.replayer.check_next_step();
        let epoch = rows as f64 / self.items as f64;
        self.announce(Event::Evaluation(&Evaluation {
            step,
            epoch,
            loss,
            metrics,
        }))
    }

    /// Saves the state if it is healthy, and passes on the `outcome`. `loss` is that of the current weights.
    fn finish(&mut self, mut outcome: Result<Ending>, loss: f64) -> Result<Ending> {
        let mut divergence = self.progress.health.divergence(loss);
        if let Err(error) = &outcome {
            if let Some(stall) = Stalled::find(error) {
                divergence = Some(stall.to_string());
            } else if self.progress.is_half_updated || self.world.size() > 1 {
                // A failed pass, as for lack of memory, changes no weight and so can be saved. A
                // failed update cannot, nor can a job whose other ranks may be gone.
                return outcome;
            }
        }
        if let Some(divergence) = divergence {
            let mut advice = match &mut self.checkpoints {
                Some(checkpoints) => checkpoints.advice()?,
                None => format!("Lower {}", self.config.name("lr")),
            };
            if self.state.vars.precision() == Precision::F16 {
                advice += ". Many models' activations overflow f16; if this one's do, train in bf16 or f32";
            }
            // The curve shows where the run went wrong. A failure to draw it matters less.
            self.finish_report().ok();
            bail!(
                "the run has diverged by step {}: {divergence}. {advice}",
                self.progress.done
            );
        }

        let saved = self.save_progress();
        // This is only a warning, since the model may still have to be exported.
        if let Err(error) = self.finish_report() {
            error::report("warning", error);
        }
        if let Some(error) = self.progress.deferred_failure.take() {
            outcome = Err(error);
        }
        let done = self.progress.done;
        match (outcome, saved) {
            (Ok(ending), Ok(_)) => Ok(ending),
            (Ok(_), Err(error)) | (Err(error), Ok(false)) => Err(error),
            (Err(error), Ok(true)) => {
                Err(error.context(format!("step {done} was saved, and then the run stopped:")))
            }
            (Err(error), Err(cause)) => Err(error.context(format!(
                "the run could not be saved ({cause}), after this error:"
            ))),
        }
    }

    /// Returns whether a checkpoint was written.
    fn save_progress(&mut self) -> Result<bool> {
        if let Some(checkpoints) = &mut self.checkpoints
            && self.progress.done > self.resumed_steps
        {
            checkpoints.save(self.progress.done, &self.state)?;
            return Ok(true);
        }
        Ok(false)
    }

    fn finish_report(&mut self) -> Result<()> {
        match self.reporter.take() {
            Some(reporter) => reporter.finish(),
            None => Ok(()),
        }
    }
}
