//! Training a language model from scratch: what `train` and `pipeline` have in common.

use super::args::{RunArgs, TextArgs, count};
use super::corpus::Corpus;
use super::outputs::FlagFile;
use super::preset::{Config, Preset, Sizes};
use super::sample;
use super::trainer::Run;
use crate::say;
use anyhow::{Result, ensure};
use candle_apex::amp::Precision;
use candle_apex::data::{Fingerprint, TokenConfig, TokenDataset, TokenType};
use candle_apex::distributed::World;
use candle_apex::models::LanguageModel;
use candle_core::Device;
use clap::{Args, ValueEnum};
use std::path::PathBuf;

#[derive(Args)]
pub struct PretrainingArgs {
    /// The model's size
    #[arg(long, value_enum, default_value_t = Preset::Tiny)]
    preset: Preset,
    /// Learn from these files of tokens, of any size, in llm.c's format or flat
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "text")]
    tokens: Vec<PathBuf>,
    /// What a flat file of --tokens holds, little-endian
    #[arg(long, value_enum, requires = "tokens")]
    token_type: Option<FlatType>,
    /// The number of different --tokens [default: the preset's]
    #[arg(long, value_name = "N", requires = "tokens", value_parser = count(1 << 22))]
    vocabulary: Option<usize>,
    /// Under a launcher, keep only a shard of the optimizer's state on each rank
    #[arg(long)]
    shard_optimizer: bool,
    #[command(flatten)]
    pub text: TextArgs,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum FlatType {
    U16,
    U32,
}

impl PretrainingArgs {
    /// The files that no output may replace.
    pub fn inputs(&self) -> Vec<FlagFile> {
        let mut inputs = self.text.inputs();
        for path in &self.tokens {
            inputs.push(FlagFile::new("--tokens", path));
        }
        inputs
    }

    /// The config of the model to build, and its run.
    pub fn plan(&self, world: &World) -> Result<(Config, Run<'_>)> {
        let args = &self.run;
        let config = self
            .preset
            .config(self.vocabulary, self.text.context, self.text.balance_loss);
        self.text.check_balance_loss(config.experts().is_some())?;
        let data = self.corpus(config.sizes(), world.device())?;
        let precision = args.precision.unwrap_or(Precision::Bf16);
        let vars = self
            .text
            .var_map(precision, args.seed, world, config.tensor_parallel())?;
        let run = Run {
            args,
            fingerprint: Fingerprint::default(),
            world: world.clone(),
            vars,
            data,
            model_flag: self.model_flag(),
            classes: config.sizes().vocabulary,
            default_steps: 1500,
            default_lr: self.preset.learning_rate(),
            shard_optimizer: self.shard_optimizer || self.text.shard_weights,
            lora: None,
            peak_speed: None,
            is_capturable: true,
        };
        Ok((config, run))
    }

    fn corpus(&self, sizes: Sizes, device: &Device) -> Result<Corpus> {
        const MAX_CONTEXT: usize = 1 << 14;
        ensure!(
            sizes.context <= MAX_CONTEXT,
            "--context is {}; a preset takes at most {MAX_CONTEXT}",
            sizes.context
        );
        let batch_size = self.run.batch_size.unwrap_or(self.preset.batch_size());
        if self.tokens.is_empty() {
            ensure!(
                self.vocabulary.is_none() && self.token_type.is_none(),
                "--vocabulary and --token-type are for --tokens, and a --text is read as bytes; \
                 leave them out"
            );
            let tokens = self.text.read()?.into_iter().map(u32::from).collect();
            return Corpus::new(tokens, batch_size, sizes.context, device);
        }
        let token_type = self.token_type.map(|given| match given {
            FlatType::U16 => TokenType::U16,
            FlatType::U32 => TokenType::U32,
        });
        let config = TokenConfig::new(sizes.vocabulary, sizes.context).token_type(token_type);
        let files = TokenDataset::open(&self.tokens, config)?;
        Corpus::of_files(&files, batch_size, sizes.context, device)
    }

    fn model_flag(&self) -> String {
        let preset = self.preset.to_possible_value().unwrap_or_default();
        let mut flag = format!("--preset {}", preset.get_name());
        if let Some(vocabulary) = self.vocabulary {
            flag += &format!(" --vocabulary {vocabulary}");
        }
        if let Some(factor) = self.text.balance_loss {
            flag += &format!(" --balance-loss {factor}");
        }
        flag
    }
}

/// Prints the validation loss and a sample. Token files have no tokenizer, so they get no sample.
pub fn print_results(run: &Run, model: &dyn LanguageModel, micro_batches: usize) -> Result<()> {
    const SAMPLE_BYTES: usize = 300;
    const BYTE_VALUES: usize = 256;
    let loss = run.validation_loss(model, micro_batches)?;
    say!(run.world, "validation loss {loss:.4}");
    if run.data.text().is_some() {
        let tokens = sample::generate(model, &run.data, SAMPLE_BYTES, BYTE_VALUES, run.args.seed)?;
        let bytes: Vec<u8> = tokens.into_iter().map(|token| token as u8).collect();
        let text = String::from_utf8_lossy(&bytes);
        say!(run.world, "sample:\n{}", sample::printable(&text));
    }
    Ok(())
}
