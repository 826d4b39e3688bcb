//! Trains the GPT of `train`, split into stages over several devices.

mod common;

use anyhow::{Context, Result, ensure};
use candle_apex::amp::LossScaler;
use candle_apex::device;
use candle_apex::pipeline::{Pipeline, Route, Schedule};
use clap::{Parser, ValueEnum};
use common::args::count;
use common::byte_job::{ByteArgs, conclude};
use common::data::Batch;
use common::gpt2::Gpt2;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;

const MAX_DEVICES: usize = 64;

/// Trains the GPT of `train`, split into stages over several devices.
#[derive(Parser)]
struct Args {
    /// Devices with commas between, such as cuda:0,cuda:1. A GPU that is repeated gets another stream
    #[arg(long, value_delimiter = ',', default_value = if cfg!(feature = "cuda") { "cuda:0,cuda:0" } else { "cpu,cpu" })]
    devices: Vec<String>,
    /// The order of the work
    #[arg(long, value_enum, default_value_t = Order::OneFOneB)]
    schedule: Order,
    /// The parts that a batch is cut into
    #[arg(long, value_name = "M", default_value_t = 4, value_parser = count(1 << 12))]
    micro_batches: usize,
    /// Keep only each stage's inputs, and run it again for the backward pass
    #[arg(long)]
    recompute: bool,
    /// Move activations between GPUs through host memory
    #[arg(long)]
    staged: bool,
    /// Write the last step's timeline to this file, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    job: ByteArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Gpipe,
    #[value(name = "1f1b")]
    OneFOneB,
    /// 1F1B with two stages on each device
    Interleaved,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let (workers, micro_batches) = (args.devices.len(), args.micro_batches);
    ensure!((1..=MAX_DEVICES).contains(&workers), "--devices lists {workers}; give from 1 to {MAX_DEVICES}");
    let devices = args.devices.iter().map(|name| device::open(name)).collect::<Result<Vec<_>, _>>()?;
    let schedule = match args.schedule {
        Order::Gpipe => Schedule::gpipe(workers, micro_batches),
        Order::OneFOneB => Schedule::one_f_one_b(workers, micro_batches),
        Order::Interleaved => Schedule::interleaved(workers, 2, micro_batches),
    }?;
    let (config, run) = args.job.plan(&devices[0])?;
    let rows = run.corpus.batch_size;
    ensure!(
        micro_batches <= rows,
        "--micro-batches is {micro_batches}, but a batch has {rows} rows; lower it, or raise --batch-size"
    );
    let cannot_write =
        || format!("cannot write --trace {}", args.trace.clone().unwrap_or_default().display());
    if let Some(path) = &args.trace {
        args.job.run.check_not_the_text(path, "--trace")?;
        // Finds out before training, and leaves what is there.
        std::fs::File::options().append(true).create(true).open(path).with_context(cannot_write)?;
    }

    let builders: Vec<_> =
        devices.iter().cycle().take(schedule.stages()).map(|device| run.vars.var_builder(device)).collect();
    let model = Gpt2::split(config, &builders)?;
    let pipeline = Pipeline::new(model.stages(), schedule, |outputs, targets| {
        model.head_loss(&outputs[0], &targets[0])
    })?
    .recompute(args.recompute)
    .route(if args.staged { Route::Staged } else { Route::Auto });

    let mut timeline = None;
    let flow = run.train(|batch: &Batch, scaler: &LossScaler| {
        let (inputs, targets) = ([batch.inputs.clone()], [batch.targets.clone()]);
        if args.trace.is_none() {
            return pipeline.forward_backward(&inputs, &targets, scaler);
        }
        let (loss, grads, measured) = pipeline.trace(&inputs, &targets, scaler)?;
        timeline = Some(measured);
        Ok((loss, grads))
    })?;
    if let (Some(path), Some(timeline)) = (&args.trace, timeline) {
        std::fs::write(path, timeline.to_trace_json()).with_context(cannot_write)?;
        println!("the devices were idle for {:.0}% of the last step", 100.0 * timeline.idle_share());
    }
    if let ControlFlow::Break(status) = flow {
        return Ok(status);
    }
    conclude(&run, &model)?;
    Ok(ExitCode::SUCCESS)
}
