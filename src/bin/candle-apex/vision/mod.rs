//! Trains a ResNet or a ViT to classify images, from scratch or from pretrained weights.

mod config;
mod drawn;
mod head;
mod images;
mod model;
mod network;
mod probe;
mod statistics;
mod validation;

use crate::common::args::{RunArgs, count};
use crate::common::data::to_candle;
use crate::common::export;
use crate::common::launch::as_rank;
use crate::common::outputs::{self, FlagFile};
use crate::common::trainer::{Run, status_if_stopped};
use crate::say;
use anyhow::{Context, Result, ensure};
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::data::{Dataset, Fingerprint, ImageFolder, Preprocessing};
use candle_apex::distributed::{DataParallelConfig, World};
use candle_apex::loss::cross_entropy;
use candle_apex::train::Outcome;
use candle_core::Device;
use config::Preset;
use images::Images;
use model::Model;
use network::Network;
use probe::Probe;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use validation::Validator;

/// A limit is needed because the host holds several batches at once.
const MAX_BATCH_PIXELS: usize = 1 << 28;

/// Trains a ResNet or a ViT to classify images, from scratch or from pretrained weights. Under torchrun,
/// srun or mpirun, each process takes a part of every batch.
#[derive(clap::Args)]
pub struct Args {
    /// A folder with train/CLASS/.. and val/CLASS/.., or with the four IDX files of MNIST's format
    /// [default: drawn shapes]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Start from this ResNet of timm or transformers, or ViT of transformers: a name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "NAME_OR_DIR")]
    model: Option<String>,
    /// The ResNet to train from scratch [default: tiny for images of up to 64 pixels, else
    /// resnet18]
    #[arg(long, value_enum, conflicts_with = "model")]
    preset: Option<Preset>,
    /// The side of the square that images are cut to [default: the model's, or the median image's
    /// up to 224]
    #[arg(long, value_name = "N", value_parser = count(Preprocessing::MAX_SIZE as u64))]
    image_size: Option<usize>,
    /// Do not mirror training images, as for digits and letters
    #[arg(long)]
    no_flip: bool,
    /// Export the result to this folder, in f32
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    run: RunArgs,
    /// cpu, cuda:N, or cuda for the GPU of this rank [default: cuda in a build with that feature,
    /// else cpu]
    #[arg(long)]
    device: Option<String>,
    /// Under a launcher, keep only a shard of the optimizer's state on each rank
    #[arg(long)]
    shard_optimizer: bool,
    /// Write one batch, with its logits, loss and gradients before training and its logits after,
    /// as safetensors
    #[arg(long, value_name = "FILE")]
    probe: Option<PathBuf>,
}

/// `settings` is the YAML that the run writes beside its outputs.
pub fn main(mut args: Args, settings: String) -> Result<ExitCode> {
    args.run.settings = settings;
    let device = args.device.clone();
    as_rank(args.run.timeout, device.as_deref(), |world| {
        args.run.resolve_batch_size(1, world)?;
        train(&args, world)
    })
}

impl Args {
    fn network(&self, folder: &ImageFolder, world: &World) -> Result<Network> {
        if let Some(model) = &self.model {
            return Network::pretrained(model, self.image_size, world);
        }
        let size = self.image_size.unwrap_or(folder.typical_size());
        // The stem of a model for small images does not shrink them.
        let is_small = size <= Preprocessing::SMALL_SIZE;
        let default_preset = if is_small {
            Preset::Tiny
        } else {
            Preset::Resnet18
        };
        Network::from_preset(self.preset.unwrap_or(default_preset), size, is_small)
    }

    /// Checks before training that every output can be written, and would destroy nothing.
    fn check_outputs(&self, network: &Network, folder: &ImageFolder) -> Result<()> {
        let mut written = Vec::new();
        if let Some(out) = &self.out {
            written = network.prepare_export(out, &self.run)?;
        }
        if let Some(path) = &self.probe {
            written.push(FlagFile::new("--probe", path));
        }

        // A data set may have millions of images, so only those named like an output are compared.
        let mut paths: Vec<&Path> = written.iter().map(|file| file.path.as_path()).collect();
        paths.extend(self.run.metrics.as_deref());
        paths.extend(self.run.plot.as_deref());
        let existing: Vec<PathBuf> = paths
            .iter()
            .filter_map(|path| path.canonicalize().ok())
            .collect();
        let mut read = network.inputs()?;
        for file in folder.files() {
            if existing
                .iter()
                .any(|path| path.file_name() == file.file_name())
            {
                read.push(FlagFile::new("--data", file));
            }
        }
        outputs::check(&self.run, written, read)
    }

    fn batch_size(&self, images: usize, size: usize, world: &World) -> Result<usize> {
        let default = if size <= Preprocessing::SMALL_SIZE && images >= 10_000 {
            128
        } else {
            images.next_multiple_of(8).min(32)
        };
        let batch_size = self.run.batch_size.unwrap_or(default);
        ensure!(
            batch_size / world.replicas() * size * size <= MAX_BATCH_PIXELS,
            "a batch of {batch_size} at {size}×{size} is more than 2^28 pixels a rank; lower \
             --batch-size or --image-size"
        );
        Ok(batch_size)
    }

    fn precision(&self, device: &Device) -> Precision {
        match self.run.precision {
            Some(precision) => precision,
            None if self.model.is_some() && device.is_cpu() => Precision::F32,
            None => Precision::Bf16,
        }
    }

    fn default_epochs(&self) -> usize {
        if self.model.is_some() || self.data.is_none() {
            3
        } else {
            20
        }
    }
}

fn train(args: &Args, world: &World) -> Result<ExitCode> {
    let device = world.device();
    let is_writer = world.rank() == 0;
    let checkpoint = args.run.checkpoint.as_deref();
    let folder = match &args.data {
        Some(path) => ImageFolder::open(path, checkpoint).context("--data is not usable")?,
        None => drawn::shapes()?,
    };
    for note in folder.notes() {
        say!(world, "{note}");
    }
    let network = args.network(&folder, world)?;
    let size = network.preprocessing.size();
    if is_writer {
        args.check_outputs(&network, &folder)?;
    }
    let precision = args.precision(device);
    let flips = !args.no_flip;
    let mut data = Images::new(
        &folder,
        network.preprocessing,
        flips,
        precision.dtype(),
        device,
    )?;
    let images = data.len();
    let class_names = folder.classes();
    let classes = class_names.len();
    let is_pretrained = args.model.is_some();
    say!(
        world,
        "{images} images of {classes} classes, and {} to validate on, at {size}×{size}",
        data.validation.len()
    );

    let batch_size = args.batch_size(images, size, world)?;
    data.batch_size = batch_size;
    let run = Run {
        args: &args.run,
        fingerprint: Fingerprint::default(),
        world: world.clone(),
        vars: MixedVarMap::new(precision).seed(args.run.seed),
        data,
        model_flag: network.flag.clone(),
        // This number sets the loss at which a run counts as diverged. With only two classes, one
        // batch of a healthy run could exceed that.
        classes: classes.max(16),
        default_steps: (args.default_epochs() * images).div_ceil(batch_size),
        default_lr: if is_pretrained {
            network.sizes.tuning_lr()
        } else {
            2e-3
        },
        shard_optimizer: args.shard_optimizer,
        lora: None,
        peak_speed: None,
        is_capturable: true,
    };

    let model = network.sizes.build(classes, run.vars.var_builder(device))?;
    network.load(&run.vars, class_names, |note| say!(world, "{note}"))?;

    let probe = match &args.probe {
        Some(path) if is_writer => Some(Probe::start(&run, &network, &model, path)?),
        _ => None,
    };
    let validator = Validator::default();
    if let Some(status) = status_if_stopped(fit(&run, &model, &validator)?) {
        if is_writer && let Some(out) = &args.out {
            say!(world, "{}", export::advice_after_stop(out, &args.run)?);
        }
        return Ok(status);
    }
    if is_writer && let Some(out) = &args.out {
        network.export(out, &run.vars, class_names)?;
        export::announce(out, &args.run, world);
    }
    if let Some(probe) = probe {
        probe.finish(&model)?;
    }
    // A launcher kills all ranks once one fails, so none may fail before the export is written.
    world.any(false)?;
    validator.check_complete()?;
    Ok(ExitCode::SUCCESS)
}

/// Trains the model, and validates it after each epoch and at the end.
fn fit(run: &Run<Images>, model: &Model, validator: &Validator) -> Result<Outcome> {
    // With statistics over the whole batch, the run is the same on any number of ranks.
    let parallel = DataParallelConfig::default().sync_batch_norm(true);
    let trainer = run
        .trainer(run.config().parallel(parallel))?
        .evaluate_with(|| validator.validate(run, model).map_err(to_candle));
    let outcome = trainer.fit(&run.data, |batch| {
        let logits = model.training_logits(&run.data.normalizer.forward(&batch[0])?, batch)?;
        cross_entropy(&logits, &batch[1])
    })?;
    Ok(outcome)
}
