//! The flags that every training subcommand takes.

use super::launch::warn;
use super::outputs::FlagFile;
use anyhow::{Context, Result, ensure};
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::data::Fingerprint;
use candle_apex::distributed::{ShardConfig, TensorParallel, World};
use candle_apex::train::Plan;
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// The name under which a run writes its flags into a folder of its outputs.
pub const SETTINGS_FILE: &str = "settings.yaml";

/// The flags of the subcommands that learn from a text.
#[derive(Args)]
pub struct TextArgs {
    /// A file to learn from [default: a built-in essay]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Tokens in a sequence [default: suits the model]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub context: Option<usize>,
    /// Multiply in FP8 in the blocks' linear layers, which pays from a width of about 1,024
    #[arg(long)]
    pub fp8: bool,
    /// The factor of the loss that keeps experts evenly used [default: the preset's, or as
    /// transformers takes it from config.json]
    #[arg(long, value_name = "FACTOR")]
    pub balance_loss: Option<f64>,
    /// Under a launcher, keep only a shard of the blocks' weights, and of all optimizer state, on
    /// each replica
    #[arg(long)]
    pub shard_weights: bool,
    /// Under a launcher, split each layer over N neighbouring ranks, which together are one replica
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1 << 12))]
    pub tensor_parallel: usize,
}

#[derive(Args, Clone)]
pub struct RunArgs {
    /// Optimizer steps [default: the checkpoint's plan, or a number that suits the model]
    #[arg(long, value_name = "N", value_parser = count(1 << 40))]
    pub steps: Option<usize>,
    /// Passes over the training data, in place of --steps
    #[arg(long, value_name = "N", conflicts_with = "steps", value_parser = count(1 << 20))]
    pub epochs: Option<usize>,
    /// Validate every N steps [default: at the end, and images after each epoch too]
    #[arg(long, value_name = "N", value_parser = count(1 << 40))]
    pub eval_every: Option<usize>,
    /// Fixes the initial weights, the batches and the sample
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// f32, bf16 or f16 [default: bf16; f32 to fine-tune on a CPU]
    #[arg(long)]
    pub precision: Option<Precision>,
    /// The optimizer
    #[arg(long, value_enum, default_value_t = Algorithm::Adam)]
    pub optimizer: Algorithm,
    /// What Adam keeps for a bf16 weight
    #[arg(long, value_enum, default_value_t = KeptState::F32)]
    pub adam_state: KeptState,
    /// The peak learning rate [default: the checkpoint's, or one that suits the model and the
    /// optimizer]
    #[arg(long)]
    pub lr: Option<f64>,
    /// How the rate falls after its warm-up
    #[arg(long, value_enum, default_value_t = Schedule::Cosine)]
    pub lr_schedule: Schedule,
    /// The steps over which the rate rises to its peak [default: a twentieth of the run]
    #[arg(long, value_name = "N")]
    pub warm_up: Option<usize>,
    /// The weight decay, which spares norms and biases [default: suits the optimizer, and none for
    /// adapters]
    #[arg(long)]
    pub weight_decay: Option<f64>,
    /// The norm to which gradients are clipped, or 0 not to clip them
    #[arg(long, value_name = "NORM", default_value_t = 1.0)]
    pub clip_norm: f64,
    /// Keep a moving average of the weights with this decay, such as 0.999, and evaluate and export that
    #[arg(long, value_name = "DECAY")]
    pub ema: Option<f64>,
    /// Sequences or images in a batch, of all replicas together [default: suits the model]
    #[arg(long, value_name = "N", value_parser = count(1 << 16))]
    pub batch_size: Option<usize>,
    /// Rows in one micro-batch of one replica, in place of --batch-size
    #[arg(long, value_name = "N", conflicts_with = "batch_size", value_parser = count(1 << 16))]
    device_batch_size: Option<usize>,
    /// On a GPU, launch every step's kernels, instead of replaying a CUDA graph
    #[arg(long)]
    pub no_capture: bool,
    /// Read flags from this YAML file. Those on the command line win
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Write a JSON line for each step to this file
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,
    /// Draw the loss curve in this SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    /// Write TensorBoard's event files to this folder
    #[arg(long, value_name = "DIR")]
    pub tensorboard: Option<PathBuf>,
    /// Save to this folder every ten minutes and whenever the run ends, and resume from it if it
    /// holds a checkpoint
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,
    /// Save every K steps instead of every ten minutes, in the background
    #[arg(long, value_name = "K", requires = "checkpoint", value_parser = count(1 << 40))]
    pub save_every: Option<usize>,
    /// Save and stop at step N of the planned --steps
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = count(1 << 40))]
    pub stop_after: Option<usize>,
    /// Under a launcher, the longest that a rank waits for another
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = count(7 * 24 * 3600))]
    pub timeout: usize,
    /// All of the run's flags, as the text of a `--config` file.
    #[arg(skip)]
    pub settings: String,
    /// The run's length and rate, which may come from a checkpoint and not from the flags.
    #[arg(skip)]
    pub plan: OnceLock<Plan>,
}

impl RunArgs {
    /// Turns `--device-batch-size` into `--batch-size`, now that the replicas are known.
    pub fn resolve_batch_size(&mut self, micro_batches: usize, world: &World) -> Result<()> {
        if let Some(rows) = self.device_batch_size {
            let batch_size = rows * micro_batches * world.replicas();
            ensure!(
                batch_size <= 1 << 16,
                "--device-batch-size {rows} makes a batch of {batch_size} rows, and the most is \
                 65536; lower it, or --micro-batches"
            );
            self.batch_size = Some(batch_size);
        }
        Ok(())
    }

    /// Writes the run's flags into a folder of its outputs. A failure is no reason to lose a run.
    pub fn write_settings(&self, folder: &Path) {
        let path = folder.join(SETTINGS_FILE);
        // The file that the flags came from may be the user's own, with comments.
        if self
            .config
            .as_ref()
            .is_some_and(|config| same_file::is_same_file(config, &path).unwrap_or(false))
        {
            return;
        }
        let mut settings = self.settings.clone();
        if let Some(plan) = self.plan.get() {
            if self.steps.is_none() && self.epochs.is_none() {
                settings += &format!("steps: {}\n", plan.steps);
            }
            if self.lr.is_none() {
                settings += &format!("lr: {}\n", plan.lr);
            }
        }
        if let Err(error) = std::fs::write(&path, settings) {
            warn(&format!(
                "warning: cannot write {}: {error}",
                path.display()
            ));
        }
    }

    /// Only a run with checkpoints needs a fingerprint, so no other run spends the time on it.
    pub fn fingerprint(&self, take: impl FnOnce() -> Result<Fingerprint>) -> Result<Fingerprint> {
        match self.checkpoint {
            Some(_) => take(),
            None => Ok(Fingerprint::default()),
        }
    }
}

/// Parses a whole number from 1 to `max`.
pub fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Algorithm {
    Adam,
    Lamb,
    /// With Nesterov momentum
    Sgd,
    Adagrad,
    Novograd,
    /// For the blocks' matrices, with Adam for the rest
    Muon,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Schedule {
    /// Down to a tenth of the peak
    Cosine,
    /// The same curve, down to zero
    CosineToZero,
    /// Down to zero
    Linear,
    Constant,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum KeptState {
    /// f32 masters and moments: 16 bytes a parameter
    F32,
    /// The same numbers, with masters as 16-bit remainders: 14 bytes
    Remainder,
    /// bf16 only, rounded at random: 8 bytes
    Stochastic,
}

impl TextArgs {
    /// Arranges the world's ranks in groups for --tensor-parallel.
    pub fn arrange(&self, world: &World) -> Result<World> {
        world
            .with_tensor_parallel(self.tensor_parallel)
            .context("--tensor-parallel does not fit the job")
    }

    /// An empty map with the FP8, sharding and tensor parallelism that the flags ask for. `world`
    /// must come from `arrange`.
    pub fn var_map(
        &self,
        precision: Precision,
        seed: u64,
        world: &World,
        plan: TensorParallel,
    ) -> Result<MixedVarMap> {
        let is_fp8 = self.fp8;
        let vars = MixedVarMap::new(precision)
            .seed(seed)
            .fp8(move |name| is_fp8 && is_in_a_block(name));
        if self.shard_weights {
            vars.shard_weights(world, ShardConfig::default())?;
        }
        if self.tensor_parallel > 1 {
            vars.split_layers(world, plan)?;
        }
        Ok(vars)
    }

    pub fn check_balance_loss(&self, has_experts: bool) -> Result<()> {
        if let Some(factor) = self.balance_loss {
            ensure!(
                has_experts,
                "--balance-loss is for a model with experts, and this one has none; leave it out"
            );
            ensure!(
                factor.is_finite() && factor >= 0.0,
                "--balance-loss is {factor}; it must be finite, and 0 or more"
            );
        }
        Ok(())
    }

    pub fn splits_weights(&self) -> bool {
        self.shard_weights || self.tensor_parallel > 1
    }

    /// The files that no output may replace.
    pub fn inputs(&self) -> Vec<FlagFile> {
        match &self.text {
            Some(path) => vec![FlagFile::new("--text", path)],
            None => Vec::new(),
        }
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let Some(path) = &self.text else {
            return Ok(include_bytes!("text.txt").into());
        };
        std::fs::read(path).with_context(|| format!("cannot read --text {}", path.display()))
    }
}

/// A weight lies in a transformer block if its name has the block's number, as in `h.3.mlp.weight`.
pub fn is_in_a_block(name: &str) -> bool {
    name.split('.').any(|part| part.parse::<usize>().is_ok())
}
