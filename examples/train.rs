//! Trains a byte-level GPT on a text, then prints its validation loss and a sample.

mod common;

use anyhow::Result;
use candle_apex::distributed::World;
use candle_apex::models::Gpt2;
use clap::Parser;
use common::byte_job::{ByteArgs, conclude};
use common::launch::as_rank;
use std::ops::ControlFlow;
use std::process::ExitCode;

/// Trains a byte-level GPT on a text, then prints its validation loss and a sample. Under torchrun, srun or
/// mpirun, each process takes a part of every batch.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    job: ByteArgs,
    /// cpu, cuda:N, or cuda for the GPU of this rank [default: cuda in a build with that feature, else cpu]
    #[arg(long)]
    device: Option<String>,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    as_rank(&args.job.run, args.device.as_deref(), |world| train(&args.job, world))
}

fn train(job: &ByteArgs, world: &World) -> Result<ExitCode> {
    common::outputs::check(&job.run, Vec::new(), job.text.inputs())?;
    let (config, run) = job.plan(world)?;
    let model = Gpt2::new(config, run.vars.var_builder(world.device()))?;
    if let ControlFlow::Break(status) = run.train(run.plain_pass(&model)?)? {
        return Ok(status);
    }
    conclude(&run, &model)?;
    Ok(ExitCode::SUCCESS)
}
