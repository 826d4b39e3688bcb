//! Finds the pretrained model and any adapter on it, and builds the model that is trained.

use super::args::{Args, Quantization};
use super::family::Family;
use crate::common::export::Contents;
use crate::common::outputs::FlagFile;
use crate::common::source::{CONFIG, Requirements, Source};
use crate::common::text::read_text;
use anyhow::{Context, Result, ensure};
use candle_apex::amp::MixedVarMap;
use candle_apex::distributed::World;
use candle_apex::hub::{ModelFiles, Tokenizer};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, DecoderClassifier};
use candle_core::Device;
use candle_nn::VarBuilder;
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

/// The name of a reward model's head.
const SCORE: &str = "score";

/// What a model has after its blocks.
#[derive(Clone, Copy, PartialEq)]
pub enum Head {
    /// The output layer of a language model.
    Tokens,
    /// One score for a whole sequence, as a reward model gives.
    Score,
}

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
    pub head: Head,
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
    fn check(&self, args: &Args, head: Head) -> Result<()> {
        let config = &self.config;
        ensure!(
            head == Head::Tokens || has_score(config),
            "the adapter in {} is not a reward model's; export it with --merge, and give that as \
             --model",
            self.folder.display()
        );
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
    /// Finds a language model and any adapter on it, as they are. `context` is that of `--context`.
    pub fn open(
        model: Option<&str>,
        adapter: Option<&Path>,
        context: Option<usize>,
        world: &World,
    ) -> Result<Self> {
        let (name, source, adapter) = find_base_and_adapter(model, adapter, world)?;
        let mut files = ModelFiles::from_folder(&source.folder)?;
        if let Some(adapter) = &adapter {
            files.use_files_of_adapter(&adapter.folder)?;
            for tokens in adapter.config.token_rows.values() {
                files.grow_vocabulary(tokens)?;
            }
        }
        Ok(Self {
            family: Family::from_config(&files.config()?, context)?,
            name,
            source,
            files,
            adapter,
            new_tokens: Vec::new(),
            head: Head::Tokens,
        })
    }

    /// Finds the model to train, and makes the changes that the flags ask for.
    pub fn find(args: &Args, head: Head, world: &World) -> Result<Self> {
        let mut this = Self::open(args.model.as_deref(), args.adapter.as_deref(), None, world)?;
        this.head = head;
        if let Some(adapter) = &this.adapter {
            adapter.check(args, head)?;
        }
        if !args.special_tokens.is_empty() {
            this.new_tokens = this.files.add_special_tokens(&args.special_tokens)?;
        }
        if let Some(path) = &args.chat_template {
            let source = read_text(path)?;
            this.files
                .set_chat_template(&source)
                .context("--chat-template is not usable")?;
        }
        let family = Family::from_config(&this.files.config()?, args.text.context)?;
        args.text.check_balance_loss(family.experts().is_some())?;
        this.family = family.with_balance_loss(args.text.balance_loss);

        let has_adapters = this.lora_rank(args).is_some();
        args.check_adapters(has_adapters)?;
        ensure!(
            !(has_adapters && head == Head::Score && matches!(this.family, Family::Gpt2(_))),
            "a GPT-2 is trained as a reward model only in full; leave out --lora"
        );
        Ok(this)
    }

    /// The rank of the adapters, if only adapters are trained.
    pub fn lora_rank(&self, args: &Args) -> Option<usize> {
        self.adapter
            .as_ref()
            .map(|adapter| adapter.config.rank)
            .or(args.lora)
    }

    /// The token that pads a batch for a reward model, as TRL chooses it. transformers scores a
    /// sequence at its last other token.
    pub fn pad_token(&self) -> Option<u32> {
        let tokenizer = self.files.tokenizer();
        tokenizer.pad_token().or(tokenizer.end_token())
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
            args.text
                .balance_loss
                .map(|factor| format!("--balance-loss {factor}")),
        ];
        flags.into_iter().flatten().collect()
    }

    /// The config of the adapter that the model came with.
    pub fn own_adapters(&self) -> Option<LoraConfig> {
        let adapter = self.adapter.as_ref()?;
        Some(adapter.config.clone().prefix(self.family.prefix()))
    }

    /// The map `vars`, set to keep the blocks' linear layers as `--quantize` says.
    pub fn quantized(&self, vars: MixedVarMap, quantization: Option<Quantization>) -> MixedVarMap {
        match quantization {
            Some(Quantization::Nf4) => vars.quantize_nf4(self.family.linear_weights()),
            None => vars,
        }
    }

    /// An empty map with the settings that the flags ask for.
    pub fn var_map(&self, args: &Args, world: &World) -> Result<MixedVarMap> {
        let precision = args.precision(world.device());
        let plan = self.family.tensor_parallel();
        let vars = args.text.var_map(precision, args.run.seed, world, plan)?;
        Ok(self.quantized(vars, args.quantize))
    }

    /// Builds the language model in `vars`, with any `adapters`.
    pub fn build(
        &self,
        adapters: Option<LoraConfig>,
        vars: &MixedVarMap,
        device: &Device,
    ) -> Result<(Decoder, Option<Lora>)> {
        let class = self.files.config()?["architectures"][0].take();
        let has_score = adapters.as_ref().is_some_and(has_score);
        ensure!(
            !has_score
                && !class
                    .as_str()
                    .is_some_and(|class| class.ends_with("ForSequenceClassification")),
            "the model scores sequences, as a reward model does, and cannot write; give a language model"
        );
        self.build_with(Family::build, adapters, vars, device)
    }

    /// [`build`](Self::build) for a reward model.
    pub fn build_scorer(
        &self,
        adapters: Option<LoraConfig>,
        vars: &MixedVarMap,
        device: &Device,
    ) -> Result<(DecoderClassifier, Option<Lora>)> {
        self.build_with(Family::build_scorer, adapters, vars, device)
    }

    fn build_with<M>(
        &self,
        construct: fn(&Family, VarBuilder) -> candle_core::Result<M>,
        adapters: Option<LoraConfig>,
        vars: &MixedVarMap,
        device: &Device,
    ) -> Result<(M, Option<Lora>)> {
        let family = &self.family;
        // A reward model has a new head, in the place of the output layer.
        let mut import = family.import().partial(self.head == Head::Score);
        if family.vocabulary() != Family::from_config(&self.source.config()?, None)?.vocabulary() {
            for table in self.token_tables() {
                import = import.grow_rows(&format!("{table}.weight"), family.vocabulary());
            }
        }
        let build_pretrained = || {
            let build = || construct(family, vars.var_builder(device));
            let (model, report) = import.build(self.source.weights(), vars, build)?;
            let mut others = report.missing.iter().chain(&report.unexpected);
            if let Some(name) =
                others.find(|name| !name.starts_with(SCORE) && !name.ends_with("lm_head.weight"))
            {
                candle_core::bail!(
                    "config.json and the weights of {} disagree on whether the model has {name:?}; take both from one model",
                    self.name
                );
            }
            Ok(model)
        };
        let Some(config) = adapters else {
            return Ok((build_pretrained()?, None));
        };
        let (model, lora) = Lora::build(config, vars, build_pretrained)?;
        if let Some(folder) = self.adapter_folder() {
            lora.load_peft(folder)?;
        }
        Ok((model, Some(lora)))
    }

    fn token_tables(&self) -> Vec<String> {
        let mut tables = self.family.token_tables();
        if self.head == Head::Score {
            tables.truncate(1);
        }
        tables
    }

    /// The adapters to train, if any. They also train the embeddings of `token_rows`.
    pub fn adapters(&self, args: &Args, token_rows: &[u32]) -> Option<LoraConfig> {
        let family = &self.family;
        let rank = self.lora_rank(args)?;
        let mut config = match &self.adapter {
            Some(adapter) => adapter.config.clone(),
            None if args.lora_targets.is_empty() => LoraConfig::new(rank, family.linear_layers()),
            None => LoraConfig::new(rank, &args.lora_targets),
        };
        if self.adapter.is_none() {
            config = config.alpha(args.lora_alpha.unwrap_or(2.0 * rank as f64));
        }
        if let Some(dropout) = args.lora_dropout {
            config = config.dropout(dropout);
        }
        for table in self.token_tables() {
            config = config.token_rows(&format!("{}{table}", family.prefix()), token_rows);
        }
        // A folder is recorded by its absolute path, since PEFT may be run from elsewhere.
        let base_model = match Path::new(&self.name).canonicalize() {
            Ok(folder) => folder.display().to_string(),
            Err(_) => self.name.clone(),
        };
        config = config.prefix(family.prefix()).base_model(&base_model);
        Some(match self.head {
            Head::Tokens => config.task_type("CAUSAL_LM"),
            Head::Score => config.task_type("SEQ_CLS").modules_to_save([SCORE]),
        })
    }
}

/// Whether the adapters are a reward model's.
fn has_score(config: &LoraConfig) -> bool {
    config.modules_to_save.iter().any(|module| module == SCORE)
}

/// Returns the base model's name and its files, and the adapter of `--adapter` or of `--model`.
fn find_base_and_adapter(
    model: Option<&str>,
    adapter: Option<&Path>,
    world: &World,
) -> Result<(String, Source, Option<Adapter>)> {
    let mut adapters = Vec::from_iter(adapter.map(Adapter::read).transpose()?);
    let mut name = match (model, adapters.first()) {
        (Some(name), _) => name.into(),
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
