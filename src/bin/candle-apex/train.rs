//! Trains a language model from scratch, on the bytes of a text or on files of tokens.

use crate::common::args::count;
use crate::common::experts::LoadMetrics;
use crate::common::launch::as_rank;
use crate::common::pretraining::{PretrainingArgs, print_results};
use crate::common::trainer::status_if_stopped;
use anyhow::{Result, ensure};
use candle_apex::distributed::World;
use std::process::ExitCode;

/// Trains a language model from scratch, on the bytes of a text or on files of tokens. Under
/// torchrun, srun or mpirun, each process takes a part of every batch.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: PretrainingArgs,
    /// Save memory by running each block again in backward
    #[arg(long)]
    recompute: bool,
    /// Save memory by taking a batch in this many parts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1 << 16))]
    micro_batches: usize,
    /// cpu, cuda:N, or cuda for the GPU of this rank [default: cuda in a build with that feature,
    /// else cpu]
    #[arg(long)]
    device: Option<String>,
    /// One device's peak arithmetic, of which the run shows its share [default: known for the A100,
    /// H100, H200 and L40S]
    #[arg(long, value_name = "TFLOPS")]
    peak_tflops: Option<f64>,
}

/// `settings` is the YAML that the run writes beside its outputs.
pub fn main(mut args: Args, settings: String) -> Result<ExitCode> {
    args.job.run.settings = settings;
    if let Some(peak) = args.peak_tflops {
        ensure!(
            peak.is_finite() && peak > 0.0,
            "--peak-tflops is {peak}; it must be finite and above 0"
        );
    }
    let device = args.device.clone();
    as_rank(args.job.run.timeout, device.as_deref(), |world| {
        let world = args.job.text.arrange(world)?;
        args.job
            .run
            .resolve_batch_size(args.micro_batches, &world)?;
        train(&args, &world)
    })
}

fn train(args: &Args, world: &World) -> Result<ExitCode> {
    crate::common::outputs::check(&args.job.run, Vec::new(), args.job.inputs())?;
    let (config, mut run) = args.job.plan(world)?;
    let known_tflops = crate::common::peak::tflops(world.device(), run.vars.precision());
    if let Some(tflops) = args.peak_tflops.or(known_tflops) {
        let job_flops = world.size() as f64 * tflops * 1e12;
        run.peak_speed = Some(job_flops / config.flops_per_token());
    }

    let mut model = config.build(run.vars.var_builder(world.device()))?;
    if args.recompute {
        model = model.with_recomputation();
    }
    let metrics = LoadMetrics::new(config.experts());
    let validation_loss = || run.validation_loss(&model, args.micro_batches);
    let trainer = run.text_trainer(args.micro_batches, validation_loss)?;
    let outcome = trainer.fit_mut(&run.data, |batch| {
        metrics.loss(&model, model.forward(&batch[0])?, &batch[1])
    })?;
    if let Some(status) = status_if_stopped(outcome) {
        return Ok(status);
    }
    print_results(&run, &model, args.micro_batches)?;
    Ok(ExitCode::SUCCESS)
}
