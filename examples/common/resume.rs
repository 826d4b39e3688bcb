//! Saving a run, resuming it, and stopping it early.

use super::args::RunArgs;
use anyhow::{Context, Result, ensure};
use candle_apex::amp::{LossScaler, MixedVarMap};
use candle_apex::checkpoint::{Manager, Stateful};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const KEPT_CHECKPOINTS: usize = 3;

/// What a shell reports for a program that Ctrl-C ended.
pub const INTERRUPTED_STATUS: u8 = 130;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

/// Everything that a step changes. Batches depend only on the seed and the step, so the step is the data position.
pub struct State<O> {
    pub vars: MixedVarMap,
    pub optimizer: O,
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

    /// Returns the number of steps done.
    pub fn resume(&mut self, state: &mut State<impl Stateful>) -> Result<usize> {
        let State { vars, optimizer, scaler, recipe, steps } = state;
        let mut saved = recipe.clone();
        let step = self
            .0
            .load_latest(&mut [
                ("model", vars),
                ("optimizer", optimizer),
                ("scaler", scaler),
                ("recipe", &mut saved),
                ("steps", steps),
            ])
            .context("cannot resume; give the flags of the saved run, or another --checkpoint")?;
        ensure!(
            saved == *recipe,
            "the checkpoint is of a run with {}, and this one has {recipe}; give the same flags, or another --checkpoint",
            saved.escape_debug()
        );
        Ok(step.unwrap_or(0).try_into()?)
    }

    /// The last save of a run is waited for.
    pub fn save(&mut self, step: usize, state: &State<impl Stateful>, last: bool) -> Result<()> {
        let State { vars, optimizer, scaler, recipe, steps } = state;
        let save = if last { Manager::save } else { Manager::save_in_background };
        Ok(save(
            &mut self.0,
            step as u64,
            &[
                ("model", vars),
                ("optimizer", optimizer),
                ("scaler", scaler),
                ("recipe", recipe),
                ("steps", steps),
            ],
        )?)
    }
}
