//! Finds the pretrained model and any adapter on it, and builds the model that is trained.

use super::args::{Args, Quantization};
use super::family::{Family, Model};
use crate::common::export::Contents;
use crate::common::outputs::FlagFile;
use crate::common::source::{CONFIG, Requirements, Source};
use crate::common::text::read_text;
use anyhow::{Context, Result, ensure};
use candle_apex::amp::MixedVarMap;
use candle_apex::distributed::World;
use candle_apex::hub::{ModelFiles, Tokenizer};
use candle_apex::lora::{Lora, LoraConfig};
use candle_core::Device;
use std::path::{Path, PathBuf};

const DEFAULT_MODEL: &str = "distilbert/distilgpt2";

const LANGUAGE_MODEL: Requirements = Requirements {
    companions: &[
        Tokenizer::FILES,
        ModelFiles::OTHER_FILES,
        &Contents::Adapters.files(),
    ],
    needs_one_of: &["tokenizer.json", "merges.txt", "tokenizer.model"],
    check_config: |config| {
        Family::from_config(config, None)?;
        Ok(())
    },
};

/// An adapter to go on from.
struct Adapter {
    folder: PathBuf,
    config: LoraConfig,
}

pub struct Pretrained {
    /// The base model's name or folder.
    name: String,
    pub source: Source,
    /// The model's files, with the changes that the flags ask for.
    pub files: ModelFiles,
    pub family: Family,
    adapter: Option<Adapter>,
    /// The tokens of `--special-tokens`.
    pub new_tokens: Vec<u32>,
}

impl Adapter {
    fn read(folder: &Path) -> Result<Self> {
        Ok(Self {
            folder: folder.into(),
            config: LoraConfig::from_peft(folder)?,
        })
    }

    /// The adapter that a model's folder holds, if it holds one.
    fn within(folder: &Path) -> Result<Option<Self>> {
        let [config_file, _] = Contents::Adapters.files();
        folder
            .join(config_file)
            .exists()
            .then(|| Self::read(folder))
            .transpose()
    }

    fn base_model(&self) -> Result<String> {
        self.config.base_model.clone().with_context(|| {
            format!(
                "the adapter in {} names no base model; give that as --model, and the adapter as --adapter",
                self.folder.display()
            )
        })
    }

    /// Refuses flags that ask for another adapter.
    fn check(&self, args: &Args) -> Result<()> {
        let config = &self.config;
        let is_same = args.lora.is_none_or(|rank| rank == config.rank)
            && args.lora_alpha.is_none_or(|alpha| alpha == config.alpha)
            && args.lora_targets.is_empty();
        ensure!(
            is_same,
            "the adapter in {} has the rank {}, the alpha {} and its own layers; leave out --lora, \
             --lora-alpha and --lora-targets to go on from it",
            self.folder.display(),
            config.rank,
            config.alpha
        );
        Ok(())
    }
}

impl Pretrained {
    pub fn find(args: &Args, world: &World) -> Result<Self> {
        let (name, source, adapter) = find_base_and_adapter(args, world)?;
        let mut files = ModelFiles::from_folder(&source.folder)?;
        if let Some(adapter) = &adapter {
            adapter.check(args)?;
            files.use_files_of_adapter(&adapter.folder)?;
            for tokens in adapter.config.token_rows.values() {
                files.grow_vocabulary(tokens)?;
            }
        }
        let mut new_tokens = Vec::new();
        if !args.special_tokens.is_empty() {
            new_tokens = files.add_special_tokens(&args.special_tokens)?;
        }
        if let Some(path) = &args.chat_template {
            files
                .set_chat_template(&read_text(path)?)
                .context("--chat-template is not usable")?;
        }
        let pretrained = Self {
            family: Family::from_config(&files.config()?, args.text.context)?,
            name,
            source,
            files,
            adapter,
            new_tokens,
        };
        args.check_adapters(pretrained.lora_rank(args).is_some())?;
        Ok(pretrained)
    }

    /// The rank of the adapters, if only adapters are trained.
    pub fn lora_rank(&self, args: &Args) -> Option<usize> {
        self.adapter
            .as_ref()
            .map(|adapter| adapter.config.rank)
            .or(args.lora)
    }

    /// The folder of the adapter that the run goes on from.
    pub fn adapter_folder(&self) -> Option<&Path> {
        self.adapter
            .as_ref()
            .map(|adapter| adapter.folder.as_path())
    }

    /// The model's and the adapter's files, which no output may replace.
    pub fn inputs(&self) -> Result<Vec<FlagFile>> {
        let mut inputs = self.source.inputs()?;
        if let Some(folder) = self.adapter_folder() {
            let files = Contents::Adapters.files();
            inputs.extend(files.map(|file| FlagFile::new("--adapter", folder.join(file))));
        }
        Ok(inputs)
    }

    /// The flags of the model that a resumed run must share.
    pub fn flags(&self, args: &Args) -> Vec<String> {
        let rank = self.lora_rank(args);
        let flags = [
            // Adapters know their base model by its checksum, so its path may change.
            rank.is_none().then(|| format!("--model {}", self.name)),
            args.dropout.then(|| "--dropout".into()),
            rank.map(|rank| format!("--lora {rank}")),
            args.lora_alpha.map(|alpha| format!("--lora-alpha {alpha}")),
            args.lora_dropout
                .map(|dropout| format!("--lora-dropout {dropout}")),
            args.quantize
                .map(|Quantization::Nf4| "--quantize nf4".into()),
        ];
        flags.into_iter().flatten().collect()
    }

    /// Builds the model, with any adapters. These also train the embeddings of `token_rows`.
    pub fn build(
        &self,
        args: &Args,
        token_rows: &[u32],
        vars: &MixedVarMap,
        device: &Device,
    ) -> Result<(Model, Option<Lora>)> {
        let family = &self.family;
        let mut vars = vars.clone();
        if let Some(Quantization::Nf4) = args.quantize {
            let layers = family.linear_layers();
            vars = vars.quantize_nf4(|name: &str| {
                layers
                    .iter()
                    .any(|layer| name.ends_with(&format!(".{layer}.weight")))
            });
        }
        let mut import = family.import();
        if self.files.config()?["vocab_size"] != self.source.config()?["vocab_size"] {
            for table in family.token_tables() {
                import = import.grow_rows(&format!("{table}.weight"), family.vocabulary());
            }
        }
        let build_pretrained = || {
            let build = || family.build(vars.var_builder(device));
            let (model, _report) = import.build(self.source.weights(), &vars, build)?;
            Ok(model)
        };
        let Some(rank) = self.lora_rank(args) else {
            return Ok((build_pretrained()?, None));
        };

        let config = self.lora_config(args, rank, token_rows);
        let (model, lora) = Lora::build(config, &vars, build_pretrained)?;
        if let Some(folder) = self.adapter_folder() {
            lora.load_peft(folder)?;
        }
        Ok((model, Some(lora)))
    }

    fn lora_config(&self, args: &Args, rank: usize, token_rows: &[u32]) -> LoraConfig {
        let family = &self.family;
        let mut config = match &self.adapter {
            Some(adapter) => adapter.config.clone(),
            None if args.lora_targets.is_empty() => {
                LoraConfig::new(rank, family.linear_layers().to_vec())
            }
            None => LoraConfig::new(rank, &args.lora_targets),
        };
        if self.adapter.is_none() {
            config = config.alpha(args.lora_alpha.unwrap_or(2.0 * rank as f64));
        }
        if let Some(dropout) = args.lora_dropout {
            config = config.dropout(dropout);
        }
        for table in family.token_tables() {
            config = config.token_rows(&format!("{}{table}", family.prefix()), token_rows);
        }
        // A folder is recorded by its absolute path, since PEFT may be run from elsewhere.
        let base_model = match Path::new(&self.name).canonicalize() {
            Ok(folder) => folder.display().to_string(),
            Err(_) => self.name.clone(),
        };
        config
            .prefix(family.prefix())
            .base_model(&base_model)
            .task_type("CAUSAL_LM")
    }
}

/// Returns the base model's name and its files, and the adapter of `--adapter` or of `--model`.
fn find_base_and_adapter(args: &Args, world: &World) -> Result<(String, Source, Option<Adapter>)> {
    let mut adapters = Vec::from_iter(args.adapter.as_deref().map(Adapter::read).transpose()?);
    let mut name = match (&args.model, adapters.first()) {
        (Some(name), _) => name.clone(),
        (None, Some(adapter)) => adapter.base_model()?,
        (None, None) => DEFAULT_MODEL.into(),
    };
    // A folder that has only an adapter stands for that adapter on its base model.
    if !Path::new(&name).join(CONFIG).exists()
        && let Some(adapter) = Adapter::within(Path::new(&name))?
    {
        name = adapter.base_model()?;
        adapters.push(adapter);
    }
    let source = Source::find(&name, &LANGUAGE_MODEL, world)?;
    adapters.extend(Adapter::within(&source.folder)?);
    adapters.dedup_by(|a, b| same_file::is_same_file(&a.folder, &b.folder).unwrap_or(false));
    if let [first, second, ..] = &adapters[..] {
        anyhow::bail!(
            "both {} and {} hold an adapter; give a --model that has none",
            first.folder.display(),
            second.folder.display()
        );
    }
    Ok((name, source, adapters.pop()))
}
