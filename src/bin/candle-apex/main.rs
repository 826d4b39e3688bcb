//! The `candle-apex` command. It reads flags and settings files, and calls the library's public API.

mod common;
mod finetune;
mod generate;
mod pipeline;
mod post_training;
mod settings;
mod train;
mod trl_names;
mod vision;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use std::process::ExitCode;

/// Trains and fine-tunes models with candle, on the CPU or on CUDA.
#[derive(Parser)]
#[command(name = "candle-apex", version)]
enum Subcommand {
    Train(train::Args),
    Pipeline(pipeline::Args),
    Finetune(Box<finetune::Args>),
    Dpo(Box<post_training::DpoArgs>),
    Kto(Box<post_training::KtoArgs>),
    Reward(Box<post_training::RewardArgs>),
    Grpo(Box<post_training::GrpoArgs>),
    Generate(generate::Args),
    Vision(vision::Args),
    /// Prints what this machine has, runs kernels on each device, and says what to do about any
    /// problem.
    Doctor,
}

fn main() -> Result<ExitCode> {
    let command = Subcommand::command();
    let words = settings::with_config_file(&command, std::env::args_os().collect())?;
    let matches = command.clone().get_matches_from(words);
    let settings = settings::to_yaml(&command, &matches)?;
    match Subcommand::from_arg_matches(&matches)? {
        Subcommand::Train(args) => train::main(args, settings),
        Subcommand::Pipeline(args) => pipeline::main(args, settings),
        Subcommand::Finetune(args) => finetune::main(*args, settings),
        Subcommand::Dpo(args) => post_training::dpo(*args, settings),
        Subcommand::Kto(args) => post_training::kto(*args, settings),
        Subcommand::Reward(args) => post_training::reward(*args, settings),
        Subcommand::Grpo(args) => post_training::grpo(*args, settings),
        Subcommand::Generate(args) => generate::main(&args),
        Subcommand::Vision(args) => vision::main(args, settings),
        Subcommand::Doctor => Ok(doctor()),
    }
}

fn doctor() -> ExitCode {
    let diagnosis = candle_apex::device::diagnose();
    println!("{diagnosis}");
    if diagnosis.problems().is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
