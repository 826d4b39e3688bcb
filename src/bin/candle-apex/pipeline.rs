//! Trains the model of `train`, split into stages over several devices.

use crate::common::args::count;
use crate::common::launch::as_rank;
use crate::common::outputs::{self, FlagFile, check_writable};
use crate::common::preset::{Config, Sizes};
use crate::common::pretraining::{PretrainingArgs, print_results};
use crate::common::trainer::{Run, status_if_stopped};
use crate::say;
use anyhow::{Context, Result, ensure};
use candle_apex::distributed::{DataParallel, DataParallelConfig, World};
use candle_apex::models::{LanguageModel, Split};
use candle_apex::pipeline::{Pipeline, Route, Schedule};
use candle_apex::{Linear, device};
use candle_core::{DType, Tensor};
use clap::ValueEnum;
use std::path::PathBuf;
use std::process::ExitCode;

const MAX_DEVICES: usize = 64;
const DEFAULT_DEVICES: &str = if cfg!(feature = "cuda") {
    "cuda:0,cuda:0"
} else {
    "cpu,cpu"
};

/// Trains the model of `train`, split into stages over several devices. Under torchrun, srun or
/// mpirun, each process is one worker on its own GPU, and further processes form replicas.
#[derive(clap::Args)]
pub struct Args {
    /// Devices with commas between, such as cuda:0,cuda:1. A GPU that is repeated gets another
    /// stream. Under a launcher only their number and kind count
    #[arg(long, value_delimiter = ',', default_value = DEFAULT_DEVICES)]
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
    /// Write the last step's timeline to this file, for ui.perfetto.dev. Under a launcher it is
    /// rank 0's
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    job: PretrainingArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Gpipe,
    #[value(name = "1f1b")]
    OneFOneB,
    /// 1F1B with two stages on each device
    Interleaved,
}

/// `settings` is the YAML that the run writes beside its outputs.
pub fn main(mut args: Args, settings: String) -> Result<ExitCode> {
    args.job.run.settings = settings;
    let workers = args.devices.len();
    ensure!(
        (1..=MAX_DEVICES).contains(&workers),
        "--devices lists {workers}; give from 1 to {MAX_DEVICES}"
    );
    if !World::is_launched()? {
        ensure!(
            !args.job.text.splits_weights(),
            "--shard-weights and --tensor-parallel need a process for each device; start this \
             with torchrun"
        );
        let device = args.devices[0].clone();
        return as_rank(args.job.run.timeout, Some(&device), |world| {
            args.job.run.resolve_batch_size(args.micro_batches, world)?;
            train(&args, world)
        });
    }
    let kind = device_kind(&args.devices[0]);
    ensure!(
        args.devices.iter().all(|name| device_kind(name) == kind),
        "under a launcher, --devices must be all cpu or all cuda"
    );
    as_rank(args.job.run.timeout, Some(&kind), |world| {
        let world = world.with_workers(workers)?;
        let world = args.job.text.arrange(&world)?;
        args.job
            .run
            .resolve_batch_size(args.micro_batches, &world)?;
        train(&args, &world)
    })
}

/// A device's name without its number, as "cuda" for "cuda:1".
fn device_kind(name: &str) -> String {
    let kind = name.split(':').next().unwrap_or_default();
    kind.trim().to_ascii_lowercase()
}

fn train(args: &Args, world: &World) -> Result<ExitCode> {
    let workers = args.devices.len();
    let micro_batches = args.micro_batches;
    let schedule = match args.schedule {
        Order::Gpipe => Schedule::gpipe(workers, micro_batches),
        Order::OneFOneB => Schedule::one_f_one_b(workers, micro_batches),
        Order::Interleaved => Schedule::interleaved(workers, 2, micro_batches),
    }?;
    let mut written = Vec::new();
    if let Some(path) = &args.trace {
        written.push(FlagFile::new("--trace", path));
    }
    outputs::check(&args.job.run, written, args.job.inputs())?;

    let (config, run) = args.job.plan(world)?;
    let rows = run.data.batch_size / world.replicas();
    ensure!(
        micro_batches <= rows,
        "--micro-batches is {micro_batches}, but a replica's batch has {rows} rows; lower it, \
         or raise --batch-size"
    );
    let sizes = config.sizes();
    // The embedding and the output layer are parts too.
    let parts = sizes.layers + 2;
    ensure!(
        world.workers() <= parts,
        "this model has {parts} parts, too few for {workers} processes; list fewer --devices"
    );
    if world.rank() == 0
        && let Some(path) = &args.trace
    {
        check_writable(path, "--trace")?;
    }

    let model = build_stages(args, &config, &run, schedule.stages())?;
    let parallel = if world.size() > 1 || args.job.text.splits_weights() {
        let tied_config = model.tie(DataParallelConfig::default());
        Some(DataParallel::new(world, &run.vars, tied_config)?)
    } else {
        None
    };
    let pipeline = match &parallel {
        Some(parallel) => Pipeline::across(parallel, model.stages(), schedule, Split::stage_loss),
        None => Pipeline::new(model.stages(), schedule, Split::stage_loss),
    }?;
    let route = if args.staged {
        Route::Staged
    } else {
        Route::Auto
    };
    let pipeline = pipeline.recompute(args.recompute).route(route);

    let distributed = DistributedModel {
        run: &run,
        sizes,
        model: &model,
        pipeline: &pipeline,
    };
    let whole_model: &dyn LanguageModel = if world.size() == 1 {
        &model
    } else {
        &distributed
    };

    let mut timeline = None;
    let trainer = run.text_trainer(1, || run.validation_loss(whole_model, 1))?;
    let outcome = trainer.fit_with(&run.data, |batch, scaler| {
        let inputs = [batch[0].clone()];
        let targets = [batch[1].clone()];
        if args.trace.is_none() {
            return pipeline.forward_backward(&inputs, &targets, scaler);
        }
        let (loss, grads, measured) = pipeline.trace(&inputs, &targets, scaler)?;
        if world.rank() == 0 {
            timeline = Some(measured);
        }
        Ok((loss, grads))
    })?;
    if let Some(path) = &args.trace
        && let Some(timeline) = timeline
    {
        std::fs::write(path, timeline.to_trace_json())
            .with_context(|| format!("cannot write --trace {}", path.display()))?;
        say!(
            world,
            "the devices were idle for {:.0}% of the last step",
            100.0 * timeline.bubble_fraction()
        );
    }
    if let Some(status) = status_if_stopped(outcome) {
        return Ok(status);
    }
    print_results(&run, whole_model, 1)?;
    Ok(ExitCode::SUCCESS)
}

/// Builds the stages that this process runs. They are dealt out to the devices in turn.
fn build_stages(args: &Args, config: &Config, run: &Run, stages: usize) -> Result<Split> {
    let world = &run.world;
    let mut worker_builders = Vec::new();
    for (worker, name) in args.devices.iter().enumerate() {
        let builder = if worker == world.worker() {
            Some(run.vars.var_builder(world.device()))
        } else if world.size() == 1 {
            Some(run.vars.var_builder(&device::open(name)?))
        } else {
            // Another process is that worker.
            None
        };
        worker_builders.push(builder);
    }
    let stage_builders: Vec<_> = worker_builders.into_iter().cycle().take(stages).collect();
    Ok(config.split(&stage_builders)?)
}

/// The model whose stages lie on several ranks. A rank without the output layer takes part in each
/// call, and gets zeros as the result.
struct DistributedModel<'a> {
    run: &'a Run<'a>,
    sizes: Sizes,
    model: &'a Split,
    pipeline: &'a Pipeline<'a>,
}

impl DistributedModel<'_> {
    /// The last hidden states, on every rank.
    fn hidden_states(&self, tokens: &Tensor) -> candle_core::Result<Tensor> {
        let world = &self.run.world;
        let (rows, time) = tokens.dims2()?;
        let outputs = self.pipeline.forward(std::slice::from_ref(tokens))?;
        let local = match outputs.into_iter().next() {
            Some(hidden) => hidden,
            None => Tensor::zeros((rows, time, self.sizes.width), DType::F32, world.device())?,
        };
        // The last worker of every replica has the same values, and the other workers have zeros.
        // So the mean over all ranks is those values divided by the number of workers.
        let hidden = (world.mean(&local)? * world.workers() as f64)?;
        hidden.to_dtype(self.run.vars.precision().dtype())
    }
}

impl LanguageModel for DistributedModel<'_> {
    fn logits(&self, tokens: &Tensor) -> candle_core::Result<Tensor> {
        let hidden = self.hidden_states(tokens)?;
        let Some(head) = self.model.head() else {
            let (rows, time) = tokens.dims2()?;
            let zero = Tensor::new(0f32, tokens.device())?;
            return zero.broadcast_as((rows, time, self.sizes.vocabulary));
        };
        let logits = hidden.apply(&Linear::new(head.clone(), None))?;
        logits.to_dtype(DType::F32)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> candle_core::Result<Tensor> {
        let hidden = self.hidden_states(tokens)?;
        let Some(head) = self.model.head() else {
            return Tensor::new(0f32, tokens.device());
        };
        Split::stage_loss(&[hidden], &[targets.clone(), head.clone()])
    }
}
