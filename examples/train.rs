//! Trains a byte-level GPT on a text, then prints its validation loss and a sample.

mod common;

use anyhow::Result;
use candle_apex::device;
use clap::Parser;
use common::byte_job::{ByteArgs, conclude};
use common::gpt2::Gpt2;
use common::trainer::plain_pass;
use std::ops::ControlFlow;
use std::process::ExitCode;

/// Trains a byte-level GPT on a text, then prints its validation loss and a sample.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    job: ByteArgs,
    /// cpu, cuda or cuda:N [default: cuda in a build with that feature, else cpu]
    #[arg(long)]
    device: Option<String>,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let device = args.device.as_deref().map_or_else(device::open_default, device::open)?;
    let (config, run) = args.job.plan(&device)?;
    let model = Gpt2::new(config, run.vars.var_builder(&device))?;
    if let ControlFlow::Break(status) = run.train(plain_pass(&model))? {
        return Ok(status);
    }
    conclude(&run, &model)?;
    Ok(ExitCode::SUCCESS)
}
