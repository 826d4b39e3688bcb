//! Decides when a run's steps are replayed from a CUDA graph, and when they run plainly.
//!
//! A step is captured once a few batches in a row have had one shape. A replay does not call the
//! loss, so it is valid only while the loss takes nothing from the host that changes. Unless the
//! program vouches for that, a replay of the pass is compared with the pass itself: before the first
//! step is replayed, after each evaluation, and at growing intervals.

mod graphs;

use super::checkpoints::State;
use super::config::TrainConfig;
use super::pass::{ForwardBackward, WeightedBatch};
use super::update::Readings;
use crate::capture::WeightSetup;
use crate::data::loader::Loader;
use crate::error::{self, panic_message};
use crate::kernels::runtime::device::{idle_bytes, spare_bytes};
use crate::state::Layout;
use candle_core::{Device, Result, Tensor, bail};
use graphs::{ProbeGraph, StepGraph, expected_summary};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The first plain step makes the optimizers' state and the libraries' plans. The second rehearses.
const FIRST_WAIT_STEPS: usize = 2;

/// After each graph that is lost, the wait for the next grows by this factor. So batches whose
/// shapes keep changing cost only a few captures.
const WAIT_GROWTH: usize = 4;

/// A capture is tried several times, since another thread spoils it by waiting for the whole GPU.
const MAX_FAILURES: usize = 3;

/// The steps between two checks double from the first number to the second.
const FIRST_CHECK_INTERVAL: usize = 32;
const MAX_CHECK_INTERVAL: usize = 1024;

pub struct Replayer<'a> {
    config: &'a TrainConfig,
    is_on: bool,
    /// The shapes and dtypes of the latest batch.
    layouts: Vec<Layout>,
    /// The plain steps that are still to run on batches of this shape, before one is captured.
    steps_to_wait: usize,
    /// The length of the next such wait.
    wait_steps: usize,
    /// The readings of the previous step, if that was a rehearsal for a capture.
    rehearsal: Option<Readings>,
    failures: usize,
    has_met_a_bad_batch: bool,
    captured: Option<Captured>,
}

struct Captured {
    step: StepGraph,
    /// It is absent if the program vouches for its loss.
    probe: Option<ProbeGraph>,
    weights: Vec<WeightSetup>,
    check_interval: usize,
    steps_to_check: usize,
}

impl<'a> Replayer<'a> {
    pub fn new(config: &'a TrainConfig, is_on: bool) -> Self {
        Self {
            config,
            is_on,
            layouts: Vec::new(),
            steps_to_wait: FIRST_WAIT_STEPS,
            wait_steps: FIRST_WAIT_STEPS,
            rehearsal: None,
            failures: 0,
            has_met_a_bad_batch: false,
            captured: None,
        }
    }

    /// Replays a step on `input`, or returns `None` if the step has to run plainly.
    pub fn replay(
        &mut self,
        state: &mut State,
        input: &WeightedBatch,
        pass: ForwardBackward,
        loader: &Loader,
    ) -> Result<Option<Readings>> {
        if !self.is_on {
            return Ok(None);
        }
        let mut weights = Vec::new();
        for optimizer in &mut state.optimizers {
            weights.push(WeightSetup::prepare(optimizer.as_mut())?);
        }
        let layouts: Vec<_> = input.tensors().iter().map(Layout::of).collect();
        if layouts != self.layouts || self.is_outdated(&weights)? {
            self.layouts = layouts;
            self.start_over(state)?;
        }
        let rehearsal = self.rehearsal.take();
        // A replay keeps no gradients, and the error for a stall needs them to name the weights.
        if input.has_empty_micro_batch() || state.scaler.has_stalled() {
            return Ok(None);
        }
        if let Some(example) = rehearsal {
            loader.paused(|| self.capture(state, input, pass, &example, weights))?;
        }
        self.check_if_due(state, input, pass)?;
        match &self.captured {
            Some(captured) => captured.step.replay(state, input).map(Some),
            None => Ok(None),
        }
    }

    /// Whether the next plain step is the last before a capture, and so has to be rehearsed.
    pub fn wants_rehearsal(&self) -> bool {
        self.is_on && self.captured.is_none() && self.steps_to_wait <= 1
    }

    pub fn note_plain_step(&mut self, input: &WeightedBatch, readings: &Readings) {
        if !self.is_on || input.has_empty_micro_batch() {
            return;
        }
        if self.wants_rehearsal() {
            self.rehearsal = Some(readings.clone());
        }
        self.steps_to_wait = self.steps_to_wait.saturating_sub(1);
        if let Some(method) = input.batch.uses().changing_number {
            self.turn_off(&format!("the loss calls `batch.{method}()`"));
        }
    }

    /// The program's own code has run, and may have changed something that the loss reads.
    pub fn check_next_step(&mut self) {
        if let Some(captured) = &mut self.captured {
            captured.steps_to_check = 0;
        }
    }

    /// Reports an index that was out of range in a replay that has ended.
    pub fn take_fault(&mut self) -> Result<()> {
        let Some(captured) = &mut self.captured else {
            return Ok(());
        };
        let fault = captured.step.graph.recorded.take_fault();
        self.has_met_a_bad_batch |= fault.is_err();
        fault.map_err(|error| error.context("one of the last two steps had a bad batch:"))
    }

    /// A replay gives such a batch the loss NaN, which says nothing about the weights.
    pub fn has_met_a_bad_batch(&self) -> bool {
        self.has_met_a_bad_batch
    }

    /// Whether the graphs no longer do what a plain step would.
    fn is_outdated(&self, weights: &[WeightSetup]) -> Result<bool> {
        let Some(captured) = &self.captured else {
            return Ok(false);
        };
        if captured.steps_to_check == 0
            && let Some(probe) = &captured.probe
            && probe.graph.recorded.is_stale()?
        {
            return Ok(true);
        }
        Ok(captured.weights != weights || captured.step.graph.recorded.is_stale()?)
    }

    /// Drops any graphs, which frees their memory, and waits for a row of like batches again.
    fn start_over(&mut self, state: &State) -> Result<()> {
        if self.captured.is_some() {
            state.scaler.device().synchronize()?;
            self.take_fault()?;
            self.captured = None;
            self.wait_steps = self.wait_steps.saturating_mul(WAIT_GROWTH);
        }
        self.rehearsal = None;
        self.steps_to_wait = self.wait_steps;
        Ok(())
    }

    fn turn_off(&mut self, reason: &str) {
        self.is_on = false;
        error::report("note", format_args!("steps are not captured: {reason}"));
    }

    /// Tries to capture the step. Only a failure of the plain pass is an error.
    fn capture(
        &mut self,
        state: &mut State,
        input: &WeightedBatch,
        pass: ForwardBackward,
        example: &Readings,
        weights: Vec<WeightSetup>,
    ) -> Result<()> {
        // A step that fills the GPU's memory is long, so its launches cost next to nothing.
        if !has_room_for_a_graph(state.scaler.device())? {
            self.is_on = false;
            return Ok(());
        }
        let mut expected = None;
        if self.config.capture != Some(true) {
            expected = Some(expected_summary(state, input, pass)?);
        }
        // A loss may unwrap a call that fails only within a capture, such as reading a tensor.
        let record = || record(state, input, pass, example, expected.as_ref(), weights);
        let failure = match catch_unwind(AssertUnwindSafe(record)) {
            Ok(Ok(Some(captured))) => {
                self.captured = Some(captured);
                return Ok(());
            }
            Ok(Ok(None)) => {
                self.turn_off("the loss gives other results for the same batch and weights");
                return Ok(());
            }
            Ok(Err(error)) => error.to_string(),
            Err(panic) => {
                self.failures = MAX_FAILURES;
                format!("the loss panicked in a capture: {}", panic_message(&*panic))
            }
        };
        self.failures += 1;
        if self.failures >= MAX_FAILURES {
            self.turn_off(failure.lines().next().unwrap_or_default());
        }
        Ok(())
    }

    /// Fails if the loss no longer gives what the graph does.
    fn check_if_due(
        &mut self,
        state: &State,
        input: &WeightedBatch,
        pass: ForwardBackward,
    ) -> Result<()> {
        let Some(captured) = &mut self.captured else {
            return Ok(());
        };
        let Some(probe) = &captured.probe else {
            return Ok(());
        };
        if captured.steps_to_check > 0 {
            captured.steps_to_check -= 1;
            return Ok(());
        }
        let expected = expected_summary(state, input, pass)?;
        // The pass itself may have dropped a tensor that the graphs use.
        if probe.graph.recorded.is_stale()? || captured.step.graph.recorded.is_stale()? {
            return self.start_over(state);
        }
        if !probe.gives(&expected, state, input)? {
            bail!(
                "the loss reads something outside its batch that has changed since the step was \
                 captured, and up to {} steps have used the old value; set {} to false",
                captured.check_interval,
                self.config.name("capture")
            );
        }
        captured.check_interval = MAX_CHECK_INTERVAL.min(2 * captured.check_interval);
        captured.steps_to_check = captured.check_interval;
        Ok(())
    }
}

/// Records the graphs. Returns `None` if the probe does not give what is `expected`.
fn record(
    state: &mut State,
    input: &WeightedBatch,
    pass: ForwardBackward,
    example: &Readings,
    expected: Option<&Tensor>,
    weights: Vec<WeightSetup>,
) -> Result<Option<Captured>> {
    let mut probe = None;
    if let Some(expected) = expected {
        probe = ProbeGraph::record(state, input, pass, expected)?;
        if probe.is_none() {
            return Ok(None);
        }
    }
    Ok(Some(Captured {
        step: StepGraph::record(state, input, pass, example)?,
        probe,
        weights,
        check_interval: FIRST_CHECK_INTERVAL,
        steps_to_check: FIRST_CHECK_INTERVAL,
    }))
}

/// Whether the GPU can hold the working memory of the latest steps twice, with a margin. A graph has
/// memory of its own, and a plain pass may have to run beside it.
fn has_room_for_a_graph(device: &Device) -> Result<bool> {
    let working_bytes = idle_bytes(device)?;
    Ok(spare_bytes(device)? >= working_bytes + working_bytes / 2)
}
