//! Saving a run, resuming it, and stopping it early.

use super::args::RunArgs;
use anyhow::{Context, Result, ensure};
use candle_apex::amp::{LossScaler, MixedVarMap};
use candle_apex::checkpoint::{self, Manager, Stateful};
use candle_apex::optim::FusedOptimizer;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const KEPT_CHECKPOINTS: usize = 3;
const OPTIMIZERS: [&str; 2] = ["optimizer", "second optimizer"];
const CANNOT_RESUME: &str = "cannot resume; give the flags of the saved run, or another --checkpoint";

/// What a shell reports for a program that Ctrl-C ended.
pub const INTERRUPTED_STATUS: u8 = 130;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

/// Everything that a step changes. Batches depend only on the seed and the step, so the step is the data position.
pub struct State {
    pub vars: MixedVarMap,
    pub optimizers: Vec<Box<dyn FusedOptimizer>>,
    pub scaler: LossScaler,
    /// The choices that a resumed run must share.
    pub recipe: String,
    /// The length of the schedule.
    pub steps: usize,
}

pub struct Checkpoints(Manager);

impl Checkpoints {
    /// From here on, Ctrl-C and SIGTERM only ask the run to stop. A second one ends it at once.
    pub fn open(args: &RunArgs) -> Result<Option<Self>> {
        let Some(folder) = &args.checkpoint else { return Ok(None) };
        let manager = Manager::open(folder, KEPT_CHECKPOINTS).context("--checkpoint is not usable")?;
        ctrlc::set_handler(|| {
            if INTERRUPTED.swap(true, Relaxed) {
                std::process::exit(INTERRUPTED_STATUS.into());
            }
        })?;
        Ok(Some(Self(manager)))
    }

    /// The length of the saved run's schedule, if there is a saved run.
    pub fn planned_steps(&self) -> Result<Option<usize>> {
        let (Some(latest), mut steps) = (self.0.steps()?.pop(), 0) else { return Ok(None) };
        let report = checkpoint::load_partial(self.0.path(latest), &mut [("steps", &mut steps)])
            .context(CANNOT_RESUME)?;
        Ok(report.missing.is_empty().then_some(steps))
    }

    /// Returns the number of steps done.
    pub fn resume(&mut self, state: &mut State) -> Result<usize> {
        let State { vars, optimizers, scaler, recipe, .. } = state;
        let (mut saved, mut planned) = (recipe.clone(), 0usize);
        let mut parts: Vec<(&str, &mut dyn Stateful)> =
            vec![("model", vars), ("scaler", scaler), ("recipe", &mut saved), ("steps", &mut planned)];
        parts
            .extend(OPTIMIZERS.into_iter().zip(optimizers.iter_mut().map(|optimizer| &mut **optimizer as _)));
        let step = self.0.load_latest(&mut parts).context(CANNOT_RESUME)?;
        ensure!(
            saved == *recipe,
            "the checkpoint is of a run with {}, and this one has {recipe}; give the same flags, or another --checkpoint",
            saved.escape_debug()
        );
        Ok(step.unwrap_or(0).try_into()?)
    }

    /// The last save of a run is waited for.
    pub fn save(&mut self, step: usize, state: &State, last: bool) -> Result<()> {
        let State { vars, optimizers, scaler, recipe, steps } = state;
        let mut parts: Vec<(&str, &dyn Stateful)> =
            vec![("model", vars), ("scaler", scaler), ("recipe", recipe), ("steps", steps)];
        parts.extend(OPTIMIZERS.into_iter().zip(optimizers.iter().map(|optimizer| &**optimizer as _)));
        let save = if last { Manager::save } else { Manager::save_in_background };
        Ok(save(&mut self.0, step as u64, &parts)?)
    }
}
