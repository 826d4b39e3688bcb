//! The settings of a run.

use super::stop::StopRequest;
use crate::device::check;
use crate::distributed::DataParallelConfig;
use candle_core::{Result, bail};
use std::path::PathBuf;

/// How the learning rate falls after its warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decay {
    /// It stays at its peak.
    Constant,
    /// It falls in a line, to zero.
    Linear,
    /// It follows a cosine, down to a tenth of its peak.
    Cosine,
    /// It follows a cosine, down to zero.
    CosineToZero,
}

/// The settings of a [`Trainer`](super::Trainer).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainConfig {
    pub(super) batch_size: usize,
    pub(super) micro_batches: usize,
    pub(super) seed: u64,
    pub(super) steps: Option<usize>,
    pub(super) epochs: Option<usize>,
    pub(super) default_steps: Option<usize>,
    pub(super) lr: Option<f64>,
    pub(super) default_lr: f64,
    pub(super) decay: Decay,
    pub(super) warm_up: Option<usize>,
    pub(super) weight_decay: Option<f64>,
    pub(super) clip_norm: Option<f64>,
    pub(super) ema: Option<f64>,
    pub(super) eval_every: Option<usize>,
    pub(super) checkpoint: Option<PathBuf>,
    pub(super) save_every: Option<usize>,
    pub(super) stop_after: Option<usize>,
    pub(super) keep_best: bool,
    pub(super) max_loss: f64,
    pub(super) model_name: String,
    pub(super) metrics: Option<PathBuf>,
    pub(super) plot: Option<PathBuf>,
    pub(super) tensorboard: Option<PathBuf>,
    pub(super) unit: (&'static str, usize),
    pub(super) peak_speed: Option<f64>,
    pub(super) loader_threads: usize,
    pub(super) capture: Option<bool>,
    pub(super) parallel: DataParallelConfig,
    pub(super) stop_request: StopRequest,
    pub(super) spell_setting: fn(&str) -> String,
}

/// Builder methods for the settings that may be absent. Each takes a value or an `Option` of one.
macro_rules! optional_setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty),* $(,)?) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $field(self, $field: impl Into<Option<$type>>) -> Self {
            Self { $field: $field.into(), ..self }
        }
    )*};
}

/// Builder methods for the paths that a run writes to.
macro_rules! path_setters {
    ($($(#[$doc:meta])* $field:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $field(self, path: impl Into<PathBuf>) -> Self {
            Self { $field: Some(path.into()), ..self }
        }
    )*};
}

impl TrainConfig {
    /// One epoch in batches of `batch_size` rows, which counts those of all replicas together.
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            micro_batches: 1,
            seed: 0,
            steps: None,
            epochs: None,
            default_steps: None,
            lr: None,
            default_lr: 1e-3,
            decay: Decay::Cosine,
            warm_up: None,
            weight_decay: None,
            clip_norm: Some(1.0),
            ema: None,
            eval_every: None,
            checkpoint: None,
            save_every: None,
            stop_after: None,
            keep_best: true,
            max_loss: f32::MAX.into(),
            model_name: "the model".into(),
            metrics: None,
            plot: None,
            tensorboard: None,
            unit: ("rows", 1),
            peak_speed: None,
            loader_threads: 2,
            capture: None,
            parallel: DataParallelConfig::default(),
            stop_request: StopRequest::default(),
            spell_setting: |name| format!("`{name}`"),
        }
    }

    setters! {
        /// Saves memory by taking a replica's rows in this many parts, whose gradients are summed.
        micro_batches: usize,
        /// Fixes the order of the data, and the generators of requests and batches.
        seed: u64,
        /// The peak learning rate if neither [`lr`](Self::lr) nor a checkpoint gives one; 1e-3 by default.
        default_lr: f64,
        /// How the learning rate falls; [`Decay::Cosine`] by default.
        decay: Decay,
        /// Whether the weights with the lowest evaluation loss so far are kept, as `best.safetensors`
        /// in the checkpoint's folder; true by default.
        keep_best: bool,
        /// The loss above which a run counts as diverged. By default only one that is not finite does.
        max_loss: f64,
        /// The number of threads that make batches; 2 by default.
        loader_threads: usize,
        /// The settings of data parallelism, such as synchronised BatchNorms.
        parallel: DataParallelConfig,
        /// A request by which a signal or another thread has the run save and stop.
        stop_request: StopRequest,
        /// How a setting's name is written in messages, for a program that has a flag for each.
        spell_setting: fn(&str) -> String,
    }

    optional_setters! {
        /// The length of the run in optimizer steps.
        steps: usize,
        /// The length of the run in passes over the data set.
        epochs: usize,
        /// The length of the run if no other setting and no checkpoint gives one; one epoch by default.
        default_steps: usize,
        /// The peak learning rate. Without it, a resumed run keeps the saved one.
        lr: f64,
        /// The steps over which the rate rises to its peak; a twentieth of the run by default.
        warm_up: usize,
        /// The default optimizer's weight decay, which spares norms and biases; by default 0.01, and
        /// none for [adapters](super::Trainer::lora).
        weight_decay: f64,
        /// The norm to which the default optimizer clips the gradients; 1 by default.
        clip_norm: f64,
        /// Keeps an [average of the weights](crate::optim::Ema) with this decay, such as 0.999.
        /// Evaluations use it, and the model has it once the run has finished.
        ema: f64,
        /// Evaluates every so many steps, and not after each epoch. The last step is always evaluated.
        eval_every: usize,
        /// Saves every so many steps, and not every ten minutes.
        save_every: usize,
        /// Saves and stops at this step of the planned run.
        stop_after: usize,
        /// Whether steps on a GPU are replayed from a CUDA graph. By default the trainer decides,
        /// and checks the graph against the loss. With `true` you vouch that the loss depends only on
        /// its batch and on tensors, so that it is captured with callbacks too, and is not checked.
        capture: bool,
        /// The speed, in [units](Self::unit) a second, that would use all the devices' arithmetic.
        peak_speed: f64,
    }

    path_setters! {
        /// The folder to save to, and to resume from if it holds a checkpoint.
        checkpoint,
        /// A file that gets a line of JSON for each step and each evaluation.
        metrics,
        /// An SVG file that gets the loss curve when the run ends.
        plot,
        /// A folder that gets TensorBoard's event files.
        tensorboard,
    }

    /// Counts the speed in a unit of which each row has `per_row`, such as tokens.
    #[must_use]
    pub fn unit(self, name: &'static str, per_row: usize) -> Self {
        Self {
            unit: (name, per_row),
            ..self
        }
    }

    /// Names the model. A run refuses to resume under another name.
    #[must_use]
    pub fn model_name(self, name: impl Into<String>) -> Self {
        Self {
            model_name: name.into(),
            ..self
        }
    }

    /// A setting's name as messages write it.
    pub(super) fn name(&self, setting: &str) -> String {
        (self.spell_setting)(setting)
    }

    /// The most rows that a micro-batch has.
    pub(super) fn micro_batch_rows(&self, replicas: usize) -> usize {
        self.batch_size.div_ceil(replicas * self.micro_batches)
    }

    /// Refuses settings that cannot work for this many replicas.
    pub(super) fn check(&self, replicas: usize) -> Result<()> {
        for (setting, count) in [
            ("batch_size", Some(self.batch_size)),
            ("micro_batches", Some(self.micro_batches)),
            ("loader_threads", Some(self.loader_threads)),
            ("steps", self.steps),
            ("epochs", self.epochs),
            ("default_steps", self.default_steps),
            ("eval_every", self.eval_every),
            ("save_every", self.save_every),
            ("stop_after", self.stop_after),
        ] {
            if count == Some(0) {
                bail!("{} is 0; it must be at least 1", self.name(setting));
            }
        }
        check::positive(&self.name("max_loss"), self.max_loss)?;
        if let Some(decay) = self.ema {
            let is_valid = (0.0..1.0).contains(&decay);
            check::number(&self.name("ema"), decay, "at least 0 and below 1", is_valid)?;
        }
        if self.steps.is_some() && self.epochs.is_some() {
            bail!(
                "both {} and {} are set; give one",
                self.name("steps"),
                self.name("epochs")
            );
        }
        for (setting, is_set) in [
            ("save_every", self.save_every.is_some()),
            ("stop_after", self.stop_after.is_some()),
        ] {
            if is_set && self.checkpoint.is_none() {
                bail!(
                    "{} needs a folder to save to; set {}",
                    self.name(setting),
                    self.name("checkpoint")
                );
            }
        }
        if !self.batch_size.is_multiple_of(replicas) {
            bail!(
                "a batch of {} rows cannot be shared out to {replicas} replicas; make {} a multiple of that",
                self.batch_size,
                self.name("batch_size")
            );
        }
        let rows = self.batch_size / replicas;
        if self.micro_batches > rows {
            bail!(
                "{} is {}, but a replica has {rows} rows of a batch; raise {}",
                self.name("micro_batches"),
                self.micro_batches,
                self.name("batch_size")
            );
        }
        Ok(())
    }
}
