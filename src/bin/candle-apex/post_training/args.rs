//! The flags of `dpo`, `kto`, `reward` and `grpo`, beside those of `finetune`.

use crate::common::args::count;
use crate::finetune;
use std::path::PathBuf;

/// Aligns a language model with pairs of a chosen and a rejected answer.
#[derive(clap::Args)]
pub struct DpoArgs {
    /// The higher it is, the nearer the model stays to what it was
    #[arg(long, default_value_t = 0.1)]
    pub beta: f64,
    #[command(flatten)]
    pub shared: finetune::Args,
}

/// Aligns a language model with answers that are each labelled good or bad.
#[derive(clap::Args)]
pub struct KtoArgs {
    /// The higher it is, the nearer the model stays to what it was
    #[arg(long, default_value_t = 0.1)]
    pub beta: f64,
    /// The factor of a good answer's loss
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    pub good_weight: f64,
    /// The factor of a bad answer's loss
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    pub bad_weight: f64,
    #[command(flatten)]
    pub shared: finetune::Args,
}

/// Trains a model that scores answers, from pairs of a chosen and a rejected one.
#[derive(clap::Args)]
pub struct RewardArgs {
    #[command(flatten)]
    pub shared: finetune::Args,
}

/// Trains a language model on its own answers to prompts, which a program of yours rewards. A batch
/// counts prompts.
#[derive(clap::Args)]
pub struct GrpoArgs {
    #[command(flatten)]
    pub own: GrpoFlags,
    #[command(flatten)]
    pub shared: finetune::Args,
}

#[derive(clap::Args)]
pub struct GrpoFlags {
    /// A program, started once and with no shell, that reads a JSON line for each answer and prints a
    /// number for it
    #[arg(long, value_name = "PROGRAM")]
    pub reward: PathBuf,
    /// The longest wait for each of that program's numbers
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = count(7 * 24 * 3600))]
    pub reward_timeout: usize,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count(1 << 20))]
    pub max_new_tokens: usize,
    /// The answers to each prompt, whose rewards are compared
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count(1 << 12))]
    pub group_size: usize,
    /// The temperature at which answers are sampled
    #[arg(long, default_value_t = 1.0)]
    pub temperature: f64,
    /// The factor of a penalty for moving away from the model as it was
    #[arg(long, default_value_t = 0.0)]
    pub beta: f64,
}
