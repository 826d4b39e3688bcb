//! Training a GPT on bytes from scratch: what `train` and `pipeline` have in common.

use super::args::{RunArgs, TextArgs};
use super::data::Corpus;
use super::sample;
use super::trainer::Run;
use crate::say;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::distributed::World;
use candle_apex::models::{Gpt2Config, LanguageModel};
use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct ByteArgs {
    /// The model's size
    #[arg(long, value_enum, default_value_t = Preset::Tiny)]
    preset: Preset,
    /// Under a launcher, keep only a shard of the optimizer's state on each rank
    #[arg(long)]
    shard_optimizer: bool,
    #[command(flatten)]
    pub text: TextArgs,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Preset {
    /// 0.25M parameters, batches of 32×32
    Tiny,
    /// GPT-2 124M, batches of 8×1024
    #[value(name = "gpt2-124m", alias = "gpt2")]
    Gpt2,
}

impl ByteArgs {
    /// The model to build, and its run. Batches are made on the world's device.
    pub fn plan(&self, world: &World) -> Result<(Gpt2Config, Run<'_>)> {
        let args = &self.run;
        let (config, batch_size, lr) = match self.preset {
            Preset::Tiny => (Gpt2Config::TINY, 32, 5e-4),
            Preset::Gpt2 => (Gpt2Config::GPT2_124M, 8, 6e-4),
        };
        let config = config.context(self.text.context.unwrap_or(config.context));
        let tokens = self.text.read()?.into_iter().map(u32::from).collect();
        let run = Run {
            args,
            world: world.clone(),
            vars: MixedVarMap::new(args.precision.unwrap_or(Precision::Bf16)).seed(args.seed),
            data: Corpus::new(tokens, args.batch_size.unwrap_or(batch_size), config.context, world.device())?,
            model_flag: format!(
                "--preset {}",
                self.preset.to_possible_value().unwrap_or_default().get_name()
            ),
            classes: config.vocabulary,
            default_steps: 1500,
            default_lr: lr,
            shard_optimizer: self.shard_optimizer,
            lora: None,
        };
        Ok((config, run))
    }
}

/// Prints the validation loss and a sample.
pub fn conclude(run: &Run, model: &dyn LanguageModel) -> Result<()> {
    say!(run.world, "validation loss {:.4}", run.validation_loss(model)?);
    let tokens = sample::generate(model, &run.data, 300, 256, run.args.seed)?;
    let bytes: Vec<u8> = tokens.into_iter().map(|token| token as u8).collect();
    say!(run.world, "sample:\n{}", sample::printable(&String::from_utf8_lossy(&bytes)));
    Ok(())
}
