//! The flags of `finetune`.

use crate::common::args::{RunArgs, TextArgs, count};
use crate::common::launch::as_rank;
use crate::common::outputs::FlagFile;
use anyhow::{Context, Result, ensure};
use candle_apex::amp::Precision;
use candle_apex::distributed::World;
use candle_apex::gguf::GgufType;
use candle_apex::hub::{ExampleReader, LongRows, ModelFiles};
use candle_apex::models::Decoder;
use candle_core::Device;
use clap::ValueEnum;
use std::path::PathBuf;
use std::process::ExitCode;

/// The most tokens that a row may have, if `--context` is not given.
const DEFAULT_MAX_TOKENS: usize = 2048;

pub const NOTHING_TO_EVALUATE: &str =
    "--eval-every has nothing to evaluate; give --eval-data, or an --eval-fraction above 0";

/// Fine-tunes a pretrained language model on your data, and exports it or its adapters.
#[derive(clap::Args)]
pub struct Args {
    /// A model on the Hugging Face hub, or a folder that holds one [default: the --adapter's base,
    /// or distilbert/distilgpt2]
    #[arg(long, value_name = "NAME_OR_DIR")]
    pub model: Option<String>,
    #[command(flatten)]
    pub data: DataArgs,
    /// Write chats with the Jinja template in this file, in the place of the model's
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// Give each of these texts a new token, such as "<|im_start|>" "<|im_end|>"
    #[arg(long, value_name = "TEXT", num_args = 1..)]
    pub special_tokens: Vec<String>,
    /// Train only adapters of this rank, on all linear layers of the blocks
    #[arg(long, value_name = "RANK", value_parser = count(1 << 12))]
    pub lora: Option<usize>,
    /// The adapters' outputs are scaled by this over their rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", requires = "lora")]
    pub lora_alpha: Option<f64>,
    /// The dropout on the adapters' inputs [default: none, or the --adapter's]
    #[arg(long, value_name = "P")]
    pub lora_dropout: Option<f32>,
    /// Adapt only the layers of these names, such as q_proj,v_proj
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "lora")]
    pub lora_targets: Vec<String>,
    /// Go on training the adapters in this folder of PEFT's
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Whether adapters also train the embeddings of the chat template's special tokens
    #[arg(long, value_enum, value_name = "WHEN", default_value_t = TokenRows::Auto)]
    pub token_rows: TokenRows,
    /// Keep the frozen linear layers in 4 bits
    #[arg(long, value_enum)]
    pub quantize: Option<Quantization>,
    /// Export to this folder: the model for transformers, or with --lora the adapters for PEFT
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Export the model with its adapters merged, and the adapters alone to DIR/adapter
    #[arg(long, requires = "out")]
    pub merge: bool,
    /// f32, bf16 or f16, for an exported model [default: that of the --model's files]
    #[arg(long, value_name = "DTYPE", requires = "out")]
    pub out_dtype: Option<Precision>,
    /// Also write DIR/model.gguf for llama.cpp, in f32, bf16, f16, q8_0 or q4_k_m
    #[arg(long, value_name = "TYPE", requires = "out")]
    pub gguf: Option<GgufType>,
    /// The question, or the start of a text, for the sample at the end [default: a held-out one]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Save memory by running each block again in backward
    #[arg(long)]
    pub recompute: bool,
    /// For very long rows: recompute, and keep each block's input in host memory
    #[arg(long)]
    pub offload: bool,
    /// Save memory by taking a batch in this many parts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1 << 16))]
    pub micro_batches: usize,
    /// Train with the dropout in the model's config
    #[arg(long)]
    pub dropout: bool,
    #[command(flatten)]
    pub text: TextArgs,
    #[command(flatten)]
    pub run: RunArgs,
    /// cpu, cuda:N, or cuda for the GPU of this rank [default: cuda in a build with that feature,
    /// else cpu]
    #[arg(long)]
    pub device: Option<String>,
    /// Write one batch, with its loss and gradients before training and its logits after, as
    /// safetensors
    #[arg(long, value_name = "FILE")]
    pub probe: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct DataArgs {
    /// Learn from these files or folders of JSON lines, JSON arrays, CSV, Parquet or plain text
    #[arg(long, value_name = "PATH", num_args = 1.., conflicts_with_all = ["chat", "text"])]
    pub data: Vec<PathBuf>,
    /// The same as --data, for one file that is no plain text
    #[arg(long, value_name = "FILE", conflicts_with = "text")]
    pub chat: Option<PathBuf>,
    /// Evaluate on these files or folders, and train on all of the data
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub eval_data: Vec<PathBuf>,
    /// The share of the examples that is held out, which may be 0 [default: 0.02, but at most 256
    /// examples]
    #[arg(long, value_name = "SHARE", conflicts_with = "eval_data")]
    pub eval_fraction: Option<f64>,
    /// Print the first N examples with their learned tokens marked, and train nothing
    #[arg(long, value_name = "N", value_parser = count(1 << 32))]
    pub preview: Option<usize>,
    /// Skip and count the rows that cannot be learned from, instead of refusing the data
    #[arg(long)]
    pub skip_bad_rows: bool,
    /// What becomes of rows that are longer than --context [default: up to 5% are skipped]
    #[arg(long, value_enum, value_name = "ACTION")]
    pub long_rows: Option<LongRowAction>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Quantization {
    Nf4,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TokenRows {
    /// If the model does not stop at the template's end of a turn yet, as a base model does not
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LongRowAction {
    /// Learn their start
    Cut,
    /// Leave them out, however many they are
    Skip,
}

impl DataArgs {
    /// A reader of rows of at most `max_tokens`.
    pub fn reader<'a>(&self, files: &'a ModelFiles, max_tokens: usize) -> ExampleReader<'a> {
        let long_rows = match self.long_rows {
            None => LongRows::SkipFew,
            Some(LongRowAction::Cut) => LongRows::Cut,
            Some(LongRowAction::Skip) => LongRows::Skip,
        };
        ExampleReader::new(files.tokenizer(), files.chat_template(), max_tokens)
            .long_rows(long_rows)
            .skip_bad_rows(self.skip_bad_rows)
    }
}

impl Args {
    /// Joins the job, and calls `run` with the completed flags and this rank's world. `settings` is
    /// the YAML that the run writes beside its outputs.
    pub fn launch(
        mut self,
        settings: String,
        run: impl FnOnce(&Self, &World) -> Result<ExitCode>,
    ) -> Result<ExitCode> {
        self.run.settings = settings;
        let device = self.device.clone();
        as_rank(self.run.timeout, device.as_deref(), |world| {
            let world = self.text.arrange(world)?;
            self.run.resolve_batch_size(self.micro_batches, &world)?;
            self.check()?;
            run(&self, &world)
        })
    }

    /// The most tokens that a row may have, for a model that takes `max_context`.
    pub fn max_tokens(&self, max_context: usize) -> Result<usize> {
        let context = self
            .text
            .context
            .unwrap_or(DEFAULT_MAX_TOKENS.min(max_context));
        ensure!(
            context <= max_context,
            "--context is {context}; this model takes at most {max_context}"
        );
        Ok(context)
    }

    pub fn batch_size(&self, device: &Device) -> usize {
        self.run
            .batch_size
            .unwrap_or(if device.is_cpu() { 2 } else { 8 })
    }

    /// The model with the ways to save memory that `--recompute` and `--offload` ask for.
    pub fn saving_memory(&self, model: &Decoder) -> Decoder {
        if self.offload {
            model.with_offloading()
        } else if self.recompute {
            model.with_recomputation()
        } else {
            model.clone()
        }
    }

    /// The checks that need no model.
    fn check(&self) -> Result<()> {
        ensure!(
            self.probe.is_none() || !self.text.splits_weights(),
            "--probe needs whole weights; leave out --shard-weights and --tensor-parallel"
        );
        if let Some(fraction) = self.data.eval_fraction {
            ensure!(
                (0.0..1.0).contains(&fraction),
                "--eval-fraction is {fraction}; it must be at least 0 and below 1"
            );
        }
        // A missing file is reported before the model is downloaded.
        for FlagFile { flag, path } in self.inputs()? {
            path.metadata()
                .with_context(|| format!("cannot read {flag} {}", path.display()))?;
        }
        Ok(())
    }

    /// The checks that depend on whether adapters are trained.
    pub fn check_adapters(&self, has_adapters: bool) -> Result<()> {
        for (flag, is_given) in [
            ("--lora-dropout", self.lora_dropout.is_some()),
            ("--quantize", self.quantize.is_some()),
            ("--merge", self.merge),
        ] {
            ensure!(
                has_adapters || !is_given,
                "{flag} is for adapters; add --lora or --adapter"
            );
        }
        ensure!(
            self.out_dtype.is_none() || !has_adapters || self.merge,
            "--out-dtype is for a whole model, and adapters are exported in f32; add --merge, or \
             leave it out"
        );
        Ok(())
    }

    /// The user's own files, which no output may replace.
    pub fn inputs(&self) -> Result<Vec<FlagFile>> {
        let mut inputs = self.text.inputs();
        for (flag, paths) in [
            ("--data", self.data.data.as_slice()),
            ("--chat", self.data.chat.as_slice()),
            ("--eval-data", self.data.eval_data.as_slice()),
            ("--chat-template", self.chat_template.as_slice()),
        ] {
            for file in ExampleReader::files_of(paths)? {
                inputs.push(FlagFile::new(flag, file));
            }
        }
        Ok(inputs)
    }

    pub fn precision(&self, device: &Device) -> Precision {
        self.run.precision.unwrap_or(default_precision(device))
    }
}

/// The precision of a pretrained model, if `--precision` gives none.
pub fn default_precision(device: &Device) -> Precision {
    if device.is_cpu() {
        Precision::F32
    } else {
        Precision::Bf16
    }
}
