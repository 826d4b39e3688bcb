//! Sets the library's `Trainer` up from the flags.

use super::args::{RunArgs, Schedule};
use super::corpus::Corpus;
use super::data::{Data, to_candle};
use super::launch::{STOP_REQUEST, flag_of};
use super::optimizers;
use crate::say;
use anyhow::{Result, ensure};
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::no_grad;
use candle_apex::data::Fingerprint;
use candle_apex::device;
use candle_apex::distributed::World;
use candle_apex::lora::Lora;
use candle_apex::models::LanguageModel;
use candle_apex::train::{Decay, Metrics, Outcome, StopRequest, TrainConfig, Trainer};
use clap::ValueEnum;
use std::collections::BTreeSet;
use std::process::ExitCode;

/// The validation loss covers at most this many batches' worth of held-out rows.
const MAX_VALIDATION_BATCHES: usize = 8;

/// A run counts as diverged once its loss is this many times that of a uniform guess.
const MAX_LOSS_FACTOR: f64 = 10.0;

pub struct Run<'a, D = Corpus> {
    pub args: &'a RunArgs,
    pub world: World,
    pub vars: MixedVarMap,
    pub data: D,
    pub fingerprint: Fingerprint,
    /// The flags that chose the model, as in `--preset tiny`.
    pub model_flag: String,
    /// The number of tokens or classes that the model chooses from.
    pub classes: usize,
    pub default_steps: usize,
    /// The default learning rate for Adam. Other optimizers take a multiple of it.
    pub default_lr: f64,
    pub shard_optimizer: bool,
    /// If there are adapters, only they are trained and saved.
    pub lora: Option<Lora>,
    /// The speed, in units a second, that would use all the devices' arithmetic.
    pub peak_speed: Option<f64>,
    /// Whether the model's steps can be replayed from a CUDA graph.
    pub is_capturable: bool,
}

impl<D: Data> Run<'_, D> {
    /// The settings that the flags give.
    pub fn config(&self) -> TrainConfig {
        let args = self.args;
        let decay = match args.lr_schedule {
            Schedule::Cosine => Decay::Cosine,
            Schedule::CosineToZero => Decay::CosineToZero,
            Schedule::Linear => Decay::Linear,
            Schedule::Constant => Decay::Constant,
        };
        let mut config = TrainConfig::new(self.data.batch_size())
            .seed(args.seed)
            .steps(args.steps)
            .epochs(args.epochs)
            .default_steps(self.default_steps)
            .lr(args.lr)
            .default_lr(args.optimizer.lr_factor() * self.default_lr)
            .decay(decay)
            .warm_up(args.warm_up)
            .ema(args.ema)
            .eval_every(args.eval_every)
            .save_every(args.save_every)
            .stop_after(args.stop_after)
            .keep_best(false)
            .max_loss(MAX_LOSS_FACTOR * (self.classes.max(2) as f64).ln())
            .model_name(&self.model_flag)
            .unit(D::UNIT, self.data.units_in_a_row())
            .peak_speed(self.peak_speed)
            .capture(self.is_capturable && !args.no_capture)
            .stop_request(STOP_REQUEST.clone())
            .spell_setting(flag_of);
        if let Some(folder) = &args.checkpoint {
            config = config.checkpoint(folder);
        }
        if let Some(path) = &args.metrics {
            config = config.metrics(path);
        }
        if let Some(path) = &args.plot {
            config = config.plot(path);
        }
        if let Some(folder) = &args.tensorboard {
            config = config.tensorboard(folder);
        }
        config
    }

    /// A trainer for the model that was built in `vars`. With `--checkpoint`, signals from now on
    /// only ask the run to stop.
    pub fn trainer(&self, config: TrainConfig) -> Result<Trainer<'_>> {
        self.announce();
        if self.args.checkpoint.is_some() {
            STOP_REQUEST.listen_for_signals()?;
        }
        let shard_state = self.shard_optimizer && self.world.size() > 1;
        let mut trainer = Trainer::new(&self.world, &self.vars, config)
            .fingerprint(self.whole_fingerprint())
            .optimizers(move |plan| {
                optimizers::build(
                    self.args,
                    plan,
                    &self.vars,
                    shard_state,
                    self.lora.is_some(),
                )
            });
        if let Some(lora) = &self.lora {
            trainer = trainer.lora(lora);
        }
        Ok(trainer.on_start(move |plan, _| {
            self.args.plan.get_or_init(|| plan.clone());
            if let Some(folder) = &self.args.checkpoint
                && self.world.rank() == 0
            {
                self.args.write_settings(folder);
            }
            Ok(())
        }))
    }

    /// Adds the optimizer's flags, which a resume that left them out would change without a word.
    fn whole_fingerprint(&self) -> Fingerprint {
        let args = self.args;
        let or_default = |value: Option<String>| value.unwrap_or("the default".into());
        let schedule = args.lr_schedule.to_possible_value().unwrap_or_default();
        let mut fingerprint = self.fingerprint.clone();
        fingerprint.add_setting("--lr-schedule", schedule.get_name());
        fingerprint.add_setting(
            "--warm-up",
            or_default(args.warm_up.map(|steps| steps.to_string())),
        );
        fingerprint.add_setting(
            "--weight-decay",
            or_default(args.weight_decay.map(|decay| decay.to_string())),
        );
        fingerprint.add_setting("--clip-norm", args.clip_norm);
        fingerprint
    }

    /// The weights that training changes.
    pub fn trained_vars(&self) -> MixedVarMap {
        self.lora
            .as_ref()
            .map_or_else(|| self.vars.clone(), Lora::trained)
    }

    /// Prints what is trained, and where.
    fn announce(&self) {
        let world = &self.world;
        let mut parameters = 0;
        let mut devices = BTreeSet::new();
        for var in self.trained_vars().all_vars() {
            parameters += var.elem_count();
            devices.insert(device::name(var.device()));
        }
        let devices = Vec::from_iter(devices).join(", ");
        let precision = self.vars.precision();
        let mut line = format!("training {parameters} parameters in {precision} on {devices}");
        if world.size() > 1 {
            line += &format!(", as rank 0 of {}", describe_ranks(world));
        }
        say!(world, "{line}");

        let unsuited = self.vars.unsuited_to_fp8();
        if let Some(first) = unsuited.first() {
            say!(
                world,
                "{} matrices stay out of FP8, since a side is no multiple of 16; the first is \
                 {first}",
                unsuited.len()
            );
        }
    }
}

impl Run<'_> {
    /// A trainer for a language model, which calls `validation_loss` as `--eval-every` asks.
    pub fn text_trainer<'a>(
        &'a self,
        micro_batches: usize,
        validation_loss: impl Fn() -> Result<f64> + 'a,
    ) -> Result<Trainer<'a>> {
        let trainer = self.trainer(self.config().micro_batches(micro_batches))?;
        if self.args.eval_every.is_none() {
            return Ok(trainer);
        }
        let evaluate = move || Ok((validation_loss().map_err(to_candle)?, Metrics::new()));
        Ok(trainer.evaluate_with(evaluate))
    }

    /// The mean loss over the first of the held-out windows.
    pub fn validation_loss(&self, model: &dyn LanguageModel, micro_batches: usize) -> Result<f64> {
        // Validation takes no more rows at a time than training, so it needs no more memory.
        let pieces = self.world.replicas() * micro_batches;
        let rows = self.data.batch_size().div_ceil(pieces);
        let mut total = 0.0;
        let mut targets = 0;
        for batch in self.data.validation_batches(MAX_VALIDATION_BATCHES, rows)? {
            let batch = batch.to_device(self.world.device())?;
            let loss: f32 = no_grad(|| model.loss(&batch[0], &batch[1]))?.to_scalar()?;
            total += batch.targets() as f64 * f64::from(loss);
            targets += batch.targets();
        }
        ensure!(targets > 0, "no text is held out");
        Ok(total / targets as f64)
    }
}

/// Refuses a pretrained model whose `loss` shows that it does not fit f16.
pub fn check_overflow(loss: f64, precision: Precision) -> Result<()> {
    ensure!(
        loss.is_finite() || precision != Precision::F16,
        "the pretrained model's loss is {loss}, since its activations overflow f16; pass \
         --precision bf16 or f32"
    );
    Ok(())
}

/// The status to exit with if the run has stopped before its end.
pub fn status_if_stopped(outcome: Outcome) -> Option<ExitCode> {
    match outcome {
        Outcome::Finished => None,
        Outcome::Interrupted => Some(StopRequest::EXIT_STATUS.into()),
        _ => Some(ExitCode::SUCCESS),
    }
}

/// How the ranks are arranged, as in "2 workers × 4 replicas".
fn describe_ranks(world: &World) -> String {
    let mut axes = Vec::new();
    if world.workers() > 1 {
        axes.push(format!("{} workers", world.workers()));
    }
    axes.push(format!("{} replicas", world.replicas()));
    let tensor_ranks = world.size() / world.workers() / world.replicas();
    if tensor_ranks > 1 {
        axes.push(format!("{tensor_ranks} tensor-parallel ranks"));
    }
    axes.join(" × ")
}
