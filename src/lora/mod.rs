//! Low-rank adapters (LoRA) on a model's `Linear`s, in PEFT's format.
//!
//! ```
//! use candle_apex::amp::{MixedVarMap, Precision};
//! use candle_apex::lora::{Lora, LoraConfig};
//! use candle_apex::optim::{AdamConfig, FusedAdam};
//!
//! let vars = MixedVarMap::new(Precision::Bf16);
//! let vb = vars.var_builder(&candle_core::Device::Cpu);
//! let config = LoraConfig::new(4, ["q_proj"]).alpha(8.0);
//! let build = || candle_apex::linear(16, 16, vb.pp("block.q_proj"));
//! let (layer, lora) = Lora::build(config, &vars, build)?;
//! // This trains only `block.q_proj.lora_A.weight` and `block.q_proj.lora_B.weight`.
//! let optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(2e-4))?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod config;
mod peft;
mod peft_config;
mod peft_experts;
mod saved;
mod saved_modules;
mod token_rows;

pub use config::LoraConfig;

use crate::device::check;
use crate::error::list;
use crate::param::{self, AdapterRules, MixedVarMap, Mode, Parameter, Role, TOKEN_ROWS_SUFFIX};
use crate::state::random::Generator;
use candle_core::{Result, bail};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The adapters of one model. Clones share them.
///
/// As a part of a checkpoint, a `Lora` takes the map's place. It saves all but the weights that
/// were never trainable. Of those it saves checksums, so that it refuses to load onto another base.
/// [`Export`](crate::checkpoint::Export) writes the model with its adapters merged.
#[derive(Clone)]
pub struct Lora {
    config: LoraConfig,
    vars: MixedVarMap,
    rules: Arc<AdapterRules>,
    checkpoint_state: saved::CheckpointState,
    is_merged: Arc<AtomicBool>,
}

impl Lora {
    /// Runs `build`, which makes a model from the builders of the empty map `vars`. Each `Linear`
    /// that `config` names gets an adapter. All other weights are frozen, except those of the
    /// config's [`modules_to_save`](LoraConfig::modules_to_save).
    ///
    /// It is an error if a target names no layer, or names a weight that is in no `Linear`. The map
    /// is then empty again.
    pub fn build<M>(
        config: LoraConfig,
        vars: &MixedVarMap,
        build: impl FnOnce() -> Result<M>,
    ) -> Result<(M, Self)> {
        config.check()?;
        if vars.len() != 0 {
            bail!(
                "Lora::build: the map has {} parameters already; build the model within the \
                 closure",
                vars.len()
            );
        }
        let lora = Self {
            rules: Arc::new(adapter_rules(&config)),
            config,
            vars: vars.clone(),
            checkpoint_state: saved::CheckpointState::new(vars),
            is_merged: Arc::default(),
        };
        let model = vars.try_build(
            |rules| rules.adapters = Some(lora.rules.clone()),
            || {
                lora.freeze_base();
                let model = build()?;
                lora.check_targets()?;
                lora.check_modules_to_save()?;
                Ok(model)
            },
        )?;
        Ok((model, lora))
    }

    /// The weights that training changes: the adapters, the token rows and the modules to save.
    pub fn trained(&self) -> MixedVarMap {
        self.vars.subset(|name| {
            let parameter = self.vars.parameter(name);
            parameter.is_ok_and(|parameter| !parameter.is_untrained())
        })
    }

    /// A map of the base model, which shares its weights with this one and has no adapters. A model
    /// that is built from it is the reference that DPO and KTO need, with no second copy.
    ///
    /// It is an error if a weight of the base has itself been trained or merged into.
    pub fn base(&self) -> Result<MixedVarMap> {
        self.check_unmerged("Lora::base")?;
        let mut trained = self.vars.model_parameters();
        trained.retain(|parameter| parameter.role == Role::Weight && !parameter.is_untrained());
        if !trained.is_empty() {
            bail!(
                "Lora::base: {} are trained in full, so the base is not kept; load it into a map \
                 of its own",
                list(trained.iter().map(|parameter| &parameter.name))
            );
        }
        Ok(self
            .vars
            .subset(|name| !is_adapter_matrix(name) && !name.contains(".token_rows.")))
    }

    /// Turns the config's dropout on, with draws from `generator`. If the config has a dropout,
    /// call this or [`eval`](Self::eval) before the first forward pass.
    pub fn train(&self, generator: &Generator) {
        self.rules.set_mode(Mode::Training(generator.clone()));
    }

    /// Turns the dropout off.
    pub fn eval(&self) {
        self.rules.set_mode(Mode::Evaluation);
    }

    /// Adds each adapter to its weight, rounds the sum to the weight's dtype, and sets `lora_B` to
    /// zero. Quantized weights are refused.
    ///
    /// This changes the base model, so the adapters can no longer be saved or loaded without it.
    pub fn merge(&self) -> Result<()> {
        // All weights are checked first, so that an error leaves none of them merged.
        let weights = self.adapted_weights();
        if let Some(weight) = weights.iter().find(|weight| weight.quantized().is_some()) {
            bail!(
                "Lora::merge: {:?} is in NF4, which would lose the adapter; `Export` merges it in \
                 full",
                weight.name
            );
        }
        for weight in &weights {
            check::fits(
                format_args!("{:?} with its adapter", weight.name),
                &weight.merged_value()?,
                weight.var.dtype(),
            )?;
        }

        let _claim = self.vars.storages().write();
        self.is_merged.store(true, Relaxed);
        for weight in &weights {
            if let Some(adapter) = weight.adapter() {
                weight.set_value(&weight.merged_value()?)?;
                let is_of_rows = adapter.token_rows.is_some();
                let factor = if is_of_rows { &adapter.a } else { &adapter.b };
                factor.set(&factor.var.zeros_like()?)?;
            }
        }
        Ok(())
    }

    fn check_unmerged(&self, call: &str) -> Result<()> {
        if self.is_merged.load(Relaxed) {
            bail!(
                "{call}: the adapters have been merged into the base; save or export the whole \
                 MixedVarMap instead"
            );
        }
        Ok(())
    }

    /// The weights that have an adapter.
    fn adapted_weights(&self) -> Vec<Arc<Parameter>> {
        let mut parameters = self.vars.parameters();
        parameters.retain(|parameter| parameter.adapter().is_some());
        parameters
    }

    /// Freezes all weights that are yet to be made, except the adapters and the modules to save.
    fn freeze_base(&self) {
        self.vars.freeze(|_| true);
        let config = self.config.clone();
        self.vars.unfreeze(move |name| {
            let mut modules = config.modules_to_save.iter();
            is_adapter_matrix(name)
                || name.ends_with(TOKEN_ROWS_SUFFIX)
                || modules.any(|module| config.names_module_of(module, name))
        });
    }

    /// Refuses a target whose adapter would be missing or unused.
    fn check_targets(&self) -> Result<()> {
        let weights = self.adapted_weights();
        let mut unmatched = Vec::new();
        for target in self
            .config
            .targets
            .iter()
            .chain(self.config.token_rows.keys())
        {
            let mut layers = weights.iter().filter_map(|weight| layer_of(weight));
            if !layers.any(|layer| self.config.names_layer(target, layer)) {
                unmatched.push(target);
            }
        }
        if !unmatched.is_empty() {
            bail!(
                "Lora::build: no layer is called {}; the model has {}",
                list(unmatched),
                list(self.possible_targets())
            );
        }

        let mut outside_a_layer = Vec::new();
        for weight in &weights {
            if let Some(adapted) = &weight.adapted
                && !adapted.is_in_a_layer()
                // A table with trained rows may also go straight to the loss, with no layer.
                && adapted.token_rows().is_none()
            {
                outside_a_layer.push(&weight.name);
            }
        }
        if !outside_a_layer.is_empty() {
            bail!(
                "Lora::build: no Linear of this crate holds {}, so no adapter would apply; name \
                 other layers",
                list(outside_a_layer)
            );
        }
        Ok(())
    }

    /// The last components of the names of the model's layers that have a matrix.
    fn possible_targets(&self) -> BTreeSet<String> {
        let mut targets = BTreeSet::new();
        for parameter in self.vars.model_parameters() {
            if (2..=3).contains(&parameter.like().rank())
                && let Some(layer) = layer_of(&parameter)
                && let Some(last_component) = layer.rsplit('.').next()
            {
                targets.insert(last_component.into());
            }
        }
        targets
    }

    fn check_modules_to_save(&self) -> Result<()> {
        let names = self.vars.names();
        for module in &self.config.modules_to_save {
            let mut names = names.iter();
            if !names.any(|name| self.config.names_module_of(module, name)) {
                bail!(
                    "Lora::build: modules_to_save has {module:?}, and no module is called that; \
                     the model has {}",
                    list(self.possible_targets())
                );
            }
        }
        Ok(())
    }
}

fn adapter_rules(config: &LoraConfig) -> AdapterRules {
    let names = config.clone();
    let is_target = move |layer: &str| names.is_target(layer);
    let mut rules = AdapterRules::new(
        Arc::new(is_target),
        config.rank,
        config.scale(),
        config.dropout,
    );
    let names = config.clone();
    rules.token_rows = Some(Arc::new(move |layer| names.tokens_of(layer)));
    rules
}

/// The name of the layer whose weight the parameter is.
fn layer_of(parameter: &Parameter) -> Option<&str> {
    param::layer_of(&parameter.name, parameter.like().dims())
}

fn is_adapter_matrix(name: &str) -> bool {
    name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight")
}

impl std::fmt::Debug for Lora {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lora")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
