//! Which layers get an adapter, and of what size.

use crate::device::check;
use candle_core::{Result, bail};
use std::collections::{BTreeMap, BTreeSet};

const MAX_RANK: usize = 1 << 12;

/// The settings of a [`Lora`](super::Lora).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The inner width of an adapter.
    pub rank: usize,
    /// The layers that get an adapter. Each is a full name or its last components, as `q_proj` is
    /// of `model.layers.0.self_attn.q_proj`. A stack of [experts](crate::moe::Experts), such as
    /// `experts.down_proj`, is a layer too.
    pub targets: Vec<String>,
    /// The modules that are trained in full beside the adapters, named as the targets are.
    pub modules_to_save: Vec<String>,
    /// The tables of which a few rows are trained, named as the targets are, each with its tokens.
    pub token_rows: BTreeMap<String, Vec<u32>>,
    /// An adapter's product is multiplied by `alpha / rank`.
    pub alpha: f64,
    /// Divides `alpha` by the square root of the rank instead, as rsLoRA does.
    pub rank_stabilized: bool,
    /// The probability of dropping an element of an adapter's input.
    pub dropout: f32,
    /// The prefix that transformers puts before the map's names, such as `transformer.` for GPT-2.
    pub prefix: String,
    /// The base model's name or folder, from which PEFT loads it.
    pub base_model: Option<String>,
    /// PEFT's name for the model's task, such as `CAUSAL_LM`. Without it, that one is written for a
    /// model that has the weights of one of this crate's language models.
    pub task_type: Option<String>,
}

impl LoraConfig {
    /// A config with `alpha` equal to the rank, and no dropout.
    pub fn new(rank: usize, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            rank,
            targets: targets.into_iter().map(Into::into).collect(),
            modules_to_save: Vec::new(),
            token_rows: BTreeMap::new(),
            alpha: rank as f64,
            rank_stabilized: false,
            dropout: 0.0,
            prefix: String::new(),
            base_model: None,
            task_type: None,
        }
    }

    setters! {
        /// An adapter's product is multiplied by `alpha / rank`.
        alpha: f64,
        /// Divides `alpha` by the square root of the rank instead, as rsLoRA does.
        rank_stabilized: bool,
        /// The probability of dropping an element of an adapter's input.
        dropout: f32,
    }

    /// Trains these modules in full beside the adapters, as a new classifier head needs. They are
    /// named as the targets are.
    #[must_use]
    pub fn modules_to_save(mut self, modules: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.modules_to_save = modules.into_iter().map(Into::into).collect();
        self
    }

    /// Also trains the rows of these tokens in the table of `layer`: the embeddings, or an output
    /// layer that is not tied to them. A model needs that for tokens that are new to it. PEFT calls
    /// them `trainable_token_indices`.
    #[must_use]
    pub fn token_rows(mut self, layer: &str, tokens: &[u32]) -> Self {
        let rows = self.token_rows.entry(layer.into()).or_default();
        let known = BTreeSet::from_iter(rows.iter().copied());
        rows.extend(&BTreeSet::from_iter(tokens.iter().copied()) - &known);
        self.token_rows.retain(|_, rows| !rows.is_empty());
        self
    }

    /// The prefix that transformers puts before the map's names, such as `transformer.` for GPT-2.
    #[must_use]
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// The base model's name or folder, from which PEFT loads it.
    #[must_use]
    pub fn base_model(mut self, name: &str) -> Self {
        self.base_model = Some(name.into());
        self
    }

    /// PEFT's name for the model's task, such as `CAUSAL_LM`.
    #[must_use]
    pub fn task_type(mut self, task: &str) -> Self {
        self.task_type = Some(task.into());
        self
    }

    /// The factor of an adapter's product.
    pub(super) fn scale(&self) -> f64 {
        let rank = self.rank as f64;
        if self.rank_stabilized {
            self.alpha / rank.sqrt()
        } else {
            self.alpha / rank
        }
    }

    /// The name that transformers has for one of the map's.
    pub(super) fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Whether `target` is the full name of `layer`, or the last components of it.
    pub(super) fn names_layer(&self, target: &str, layer: &str) -> bool {
        match self.full_name(layer).strip_suffix(target) {
            Some(start) => start.is_empty() || start.ends_with('.'),
            None => false,
        }
    }

    /// Whether `layer` gets an adapter.
    pub(super) fn is_target(&self, layer: &str) -> bool {
        let mut targets = self.targets.iter();
        targets.any(|target| self.names_layer(target, layer))
    }

    /// The tokens whose rows are trained in the table of `layer`, if any are.
    pub(super) fn tokens_of(&self, layer: &str) -> Option<Vec<u32>> {
        let mut tables = self.token_rows.iter();
        let (_, tokens) = tables.find(|(name, _)| self.names_layer(name, layer))?;
        Some(tokens.clone())
    }

    /// Whether `module` names a module that contains the parameter `name`.
    pub(super) fn names_module_of(&self, module: &str, name: &str) -> bool {
        enclosing_modules(name).any(|enclosing| self.names_layer(module, enclosing))
    }

    pub(super) fn check(&self) -> Result<()> {
        let rank = self.rank;
        if !(1..=MAX_RANK).contains(&rank) {
            bail!("LoraConfig: rank is {rank}; it must be from 1 to {MAX_RANK}");
        }
        if self.targets.is_empty() {
            bail!("LoraConfig: there are no targets; name some layers, such as \"q_proj\"");
        }
        check::number(
            "LoraConfig: alpha",
            self.alpha,
            "above 0 and at most 1e6",
            self.alpha > 0.0 && self.alpha <= 1e6,
        )?;
        check::number(
            "LoraConfig: dropout",
            self.dropout.into(),
            "at least 0 and below 1",
            (0.0..1.0).contains(&self.dropout),
        )
    }
}

/// The modules that contain the parameter `name`, outermost first: `a` and `a.b` for `a.b.weight`.
pub(super) fn enclosing_modules(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[..dot])
}
