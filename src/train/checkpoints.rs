//! Saves a run, and resumes it.

use super::config::TrainConfig;
use super::plan::SavedPlan;
use crate::amp::{LossScaler, MixedVarMap};
use crate::checkpoint::{self, Manager, Stateful};
use crate::data::Fingerprint;
use crate::distributed::World;
use crate::lora::Lora;
use crate::optim::{Ema, FusedOptimizer};
use candle_core::{Error, Result, bail};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const KEPT_CHECKPOINTS: usize = 3;
const SAVE_INTERVAL: Duration = Duration::from_secs(600);

/// Everything that a checkpoint holds. Batches depend only on the seed and the step, so it needs no
/// position in the data.
pub struct State<'a> {
    pub vars: MixedVarMap,
    /// If there are adapters, they are saved in the place of `vars`.
    pub lora: Option<Lora>,
    pub optimizers: Vec<Box<dyn FusedOptimizer>>,
    /// The moving average of each optimizer's weights, or none at all.
    pub averages: Vec<Ema>,
    pub scaler: LossScaler,
    /// The program's own parts, with their names.
    pub own_parts: Vec<(String, &'a mut dyn Stateful)>,
    /// A description of the model, the seed and the data, which a resumed run must share.
    pub recipe: String,
    pub fingerprint: Fingerprint,
    pub plan: SavedPlan,
}

/// The name of each optimizer in a checkpoint.
fn optimizer_names(count: usize) -> Vec<String> {
    let name = |index| match index {
        0 => "optimizer".into(),
        1 => "second optimizer".into(),
        _ => format!("optimizer {}", index + 1),
    };
    (0..count).map(name).collect()
}

/// The name in a checkpoint of each optimizer's moving average.
fn average_names(optimizer_names: &[String]) -> Vec<String> {
    optimizer_names
        .iter()
        .map(|name| format!("ema of {name}"))
        .collect()
}

/// Runs `work` while the model has the weights of all these averages.
pub fn with_averages<R>(averages: &[Ema], work: impl FnOnce() -> Result<R>) -> Result<R> {
    match averages {
        [] => work(),
        [first, rest @ ..] => first.with_weights(|| with_averages(rest, work)),
    }
}

impl State<'_> {
    fn model(&self) -> &dyn Stateful {
        match &self.lora {
            Some(lora) => lora,
            None => &self.vars,
        }
    }

    /// Gives `save` all parts with their names.
    fn with_parts(&self, save: impl FnOnce(&[(&str, &dyn Stateful)]) -> Result<()>) -> Result<()> {
        let fingerprint = self.fingerprint.to_json()?;
        let names = optimizer_names(self.optimizers.len());
        let mut parts: Vec<(&str, &dyn Stateful)> = vec![
            ("model", self.model()),
            ("scaler", &self.scaler),
            ("recipe", &self.recipe),
            ("fingerprint", &fingerprint),
            ("steps", &self.plan.steps),
            ("lr", &self.plan.lr),
        ];
        for (name, optimizer) in names.iter().zip(&self.optimizers) {
            parts.push((name, &**optimizer));
        }
        let average_names = average_names(&names);
        for (name, average) in average_names.iter().zip(&self.averages) {
            parts.push((name, average));
        }
        for (name, part) in &self.own_parts {
            parts.push((name, &**part));
        }
        save(&parts)
    }
}

/// What the latest checkpoint says of its run. It is read first, since the optimizers are built from it.
pub struct SavedRun {
    pub plan: SavedPlan,
    recipe: String,
    /// The fingerprint as JSON. Checkpoints of earlier releases have none.
    fingerprint: Option<String>,
}

pub struct Checkpoints<'a> {
    config: &'a TrainConfig,
    manager: Manager,
    last_saved: Instant,
    best_path: PathBuf,
    /// The evaluation loss of the weights at `best_path`.
    best_loss: f64,
}

impl<'a> Checkpoints<'a> {
    pub fn open(config: &'a TrainConfig, folder: &Path, world: &World) -> Result<Self> {
        let setting = config.name("checkpoint");
        let opened = Manager::open(folder, KEPT_CHECKPOINTS);
        let mut manager =
            opened.map_err(|error| error.context(format!("{setting} is not usable:")))?;
        if world.rank() == 0 {
            // A folder that cannot be written is refused now, before there is progress to lose.
            manager.lock()?;
            if let Err(cause) = tempfile::tempfile_in(folder) {
                bail!("cannot write to {setting} {}: {cause}", folder.display());
            }
        }
        let best_path = std::path::absolute(folder)?.join("best.safetensors");
        Ok(Self {
            config,
            manager,
            last_saved: Instant::now(),
            best_path,
            best_loss: f64::INFINITY,
        })
    }

    fn cannot_resume(&self, error: Error) -> Error {
        let setting = self.config.name("checkpoint");
        error.context(format!(
            "cannot resume; give the settings of the saved run, or another {setting}:"
        ))
    }

    pub fn saved_run(&self) -> Result<Option<SavedRun>> {
        let Some(latest) = self.manager.steps()?.pop() else {
            return Ok(None);
        };
        let mut plan = SavedPlan::default();
        let mut recipe = String::new();
        let mut fingerprint = String::new();
        let mut parts: [(&str, &mut dyn Stateful); 4] = [
            ("steps", &mut plan.steps),
            ("lr", &mut plan.lr),
            ("recipe", &mut recipe),
            ("fingerprint", &mut fingerprint),
        ];
        let path = self.manager.path(latest);
        checkpoint::load_partial(&path, &mut parts).map_err(|error| self.cannot_resume(error))?;
        if plan.steps == 0 {
            return Err(self.cannot_resume(Error::msg(format!(
                "{} was not saved by a trainer",
                path.display()
            ))));
        }
        let fingerprint = (!fingerprint.is_empty()).then_some(fingerprint);
        Ok(Some(SavedRun {
            plan,
            recipe,
            fingerprint,
        }))
    }

    /// Refuses to resume a run that had another model, other data or other settings.
    fn check_same_run(&self, saved: &SavedRun, state: &State) -> Result<()> {
        let fix = format!(
            "give the same, or another {}",
            self.config.name("checkpoint")
        );
        if saved.recipe != state.recipe {
            bail!(
                "the checkpoint is of a run with {}, and this one has {}; {fix}",
                saved.recipe.escape_debug(),
                state.recipe
            );
        }
        match &saved.fingerprint {
            Some(json) => state
                .fingerprint
                .check_against(json, &self.config.name("checkpoint")),
            None => Ok(()),
        }
    }

    /// Loads the latest checkpoint, if there is one, and returns the number of steps done.
    pub fn resume(&mut self, saved: Option<&SavedRun>, state: &mut State) -> Result<usize> {
        if let Some(saved) = saved {
            self.check_same_run(saved, state)?;
        }
        // A load must be given every part in the file, so these take the ones that are checked already.
        let mut recipe = String::new();
        let mut fingerprint = String::new();
        let mut plan = SavedPlan::default();
        let names = optimizer_names(state.optimizers.len());
        let model: &mut dyn Stateful = match &mut state.lora {
            Some(lora) => lora,
            None => &mut state.vars,
        };
        let mut parts: Vec<(&str, &mut dyn Stateful)> = vec![
            ("model", model),
            ("scaler", &mut state.scaler),
            ("recipe", &mut recipe),
            ("steps", &mut plan.steps),
            ("lr", &mut plan.lr),
        ];
        if saved.is_some_and(|saved| saved.fingerprint.is_some()) {
            parts.push(("fingerprint", &mut fingerprint));
        }
        for (name, optimizer) in names.iter().zip(&mut state.optimizers) {
            parts.push((name, &mut **optimizer));
        }
        let average_names = average_names(&names);
        for (name, average) in average_names.iter().zip(&mut state.averages) {
            parts.push((name, average));
        }
        for (name, part) in &mut state.own_parts {
            parts.push((name, &mut **part));
        }
        let loaded = self.manager.load_latest(&mut parts);
        let Some(step) = loaded.map_err(|error| self.cannot_resume(error))? else {
            return Ok(0);
        };
        if self.best_path.exists() {
            checkpoint::load_partial(&self.best_path, &mut [("loss", &mut self.best_loss)])?;
        }
        Ok(step as usize)
    }

    /// Whether the state after `step` should be saved. Ranks may disagree if the clock decides.
    pub fn is_due(&self, step: usize) -> bool {
        match self.config.save_every {
            Some(steps) => step.is_multiple_of(steps),
            None => self.last_saved.elapsed() >= SAVE_INTERVAL,
        }
    }

    /// Tells the user how to go on after a run has diverged.
    pub fn advice(&mut self) -> Result<String> {
        self.manager.wait()?;
        let lr = self.config.name("lr");
        let Some(step) = self.manager.last_healthy()? else {
            return Ok(format!(
                "It left no healthy checkpoint; start again with a lower {lr}"
            ));
        };
        let has_later = self.manager.steps()?.last() != Some(&step);
        let first_task = if has_later {
            "move the later files out of its folder, and "
        } else {
            ""
        };
        Ok(format!(
            "The last healthy checkpoint is {}; to go on from it, {first_task}run again with the same {} and a lower {lr}",
            self.manager.path(step).display(),
            self.config.name("checkpoint")
        ))
    }

    pub fn save(&mut self, step: usize, state: &State) -> Result<()> {
        self.last_saved = Instant::now();
        state.with_parts(|parts| self.manager.save(step as u64, parts))
    }

    pub fn save_in_background(&mut self, step: usize, state: &State) -> Result<()> {
        self.last_saved = Instant::now();
        state.with_parts(|parts| self.manager.save_in_background(step as u64, parts))
    }

    /// Saves the model if its evaluation loss is the lowest so far.
    pub fn save_if_best(&mut self, step: usize, loss: f64, state: &State) -> Result<()> {
        if self.config.keep_best && loss < self.best_loss {
            checkpoint::save(
                &self.best_path,
                &[("model", state.model()), ("loss", &loss), ("step", &step)],
            )?;
            self.best_loss = loss;
        }
        Ok(())
    }
}
