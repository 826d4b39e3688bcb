//! Trains a byte-level GPT on a text, then prints its validation loss and a sample.

mod common;

use anyhow::{Context, Result, ensure};
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::device;
use candle_apex::optim::{AdamConfig, FusedAdam, FusedLamb, LambConfig, ParamGroup};
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use common::data::Corpus;
use common::gpt2::{Config, Gpt2};
use common::sample;
use common::trainer::Run;
use std::path::PathBuf;

const TEXT: &str = include_str!("common/text.txt");

/// Trains a byte-level GPT on a text, then prints its validation loss and a sample.
#[derive(Parser)]
struct Args {
    /// A file to learn from, read as bytes [default: a built-in essay]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// The model's size
    #[arg(long, value_enum, default_value_t = Preset::Tiny)]
    preset: Preset,
    /// Optimizer steps
    #[arg(long, value_name = "N", default_value_t = 800, value_parser = count(1 << 40))]
    steps: usize,
    /// Fixes the initial weights, the batches and the sample
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// f32, bf16 or f16
    #[arg(long, default_value_t = Precision::Bf16)]
    precision: Precision,
    #[arg(long, value_enum, default_value_t = Algorithm::Adam)]
    optimizer: Algorithm,
    /// The peak learning rate [default: suits the preset and the optimizer]
    #[arg(long)]
    lr: Option<f64>,
    /// Sequences in a batch [default: the preset's]
    #[arg(long, value_name = "N", value_parser = count(1 << 16))]
    batch_size: Option<usize>,
    /// Bytes in a sequence [default: the preset's]
    #[arg(long, value_name = "N", value_parser = count(1 << 14))]
    context: Option<usize>,
    /// cpu, cuda or cuda:N [default: cuda in a build with that feature, else cpu]
    #[arg(long)]
    device: Option<String>,
    /// Write a JSON line for each step to this file
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
}

fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

#[derive(Clone, Copy, ValueEnum)]
enum Preset {
    /// 0.25M parameters, batches of 16×32
    Tiny,
    /// GPT-2 124M, batches of 8×1024
    #[value(name = "gpt2-124m", alias = "gpt2")]
    Gpt2,
}

#[derive(Clone, Copy, ValueEnum)]
enum Algorithm {
    Adam,
    Lamb,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.device.as_deref().map_or_else(device::open_default, device::open)?;
    let (config, batch_size, lr) = match args.preset {
        Preset::Tiny => (Config::TINY, 16, 2e-3),
        Preset::Gpt2 => (Config::GPT2_124M, 8, 6e-4),
    };
    let config = Config { context: args.context.unwrap_or(config.context), ..config };
    let text = match &args.text {
        Some(path) => {
            std::fs::read(path).with_context(|| format!("cannot read --text {}", path.display()))?
        }
        None => TEXT.into(),
    };
    if let (Some(text), Some(Ok(metrics))) =
        (&args.text, args.metrics.as_ref().map(|path| path.canonicalize()))
    {
        ensure!(
            text.canonicalize().ok() != Some(metrics),
            "--metrics would overwrite the --text file; name another"
        );
    }
    let tokens: Vec<u32> = text.into_iter().map(u32::from).collect();
    let prompt = tokens[..tokens.len().min(8)].to_vec();
    let corpus = Corpus::new(tokens, args.batch_size.unwrap_or(batch_size), config.context, &device)?;

    let vars = MixedVarMap::new(args.precision).seed(args.seed);
    let model = Gpt2::new(config, vars.var_builder(&device))?;
    let parameters: usize = vars.all_vars().iter().map(|var| var.elem_count()).sum();
    println!("training {parameters} parameters in {} on {}", args.precision, device::name(&device));

    let run = Run {
        model: &model,
        vars: &vars,
        corpus: &corpus,
        steps: args.steps,
        seed: args.seed,
        metrics: args.metrics.as_deref(),
    };
    let no_decay = ParamGroup::norms_and_biases().weight_decay(0.0);
    match args.optimizer {
        Algorithm::Adam => {
            let config =
                AdamConfig::new(args.lr.unwrap_or(lr)).weight_decay(0.1).clip_norm(1.0).group(no_decay);
            run.train(FusedAdam::for_vars(&vars, config)?)?;
        }
        Algorithm::Lamb => {
            // LAMB's rate is relative to each tensor's norm, so it needs a larger one.
            let config = LambConfig::new(args.lr.unwrap_or(5.0 * lr)).weight_decay(0.1).group(no_decay);
            run.train(FusedLamb::for_vars(&vars, config)?)?;
        }
    }

    println!("validation loss {:.4}", run.validation_loss()?);
    let sample = sample::generate(&model, &prompt, 300, 256, args.seed, &device)?;
    let bytes: Vec<u8> = sample.into_iter().map(|token| token as u8).collect();
    println!("sample:\n{}", sample::printable(&String::from_utf8_lossy(&bytes)));
    Ok(())
}
