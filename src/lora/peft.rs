//! Saves and loads adapters in PEFT's folders.

use super::peft_config::{
    CONFIG_FILE, TENSOR_PREFIX, TOKEN_ROWS_TENSOR, WEIGHTS_FILE, full_names_in, weights_in,
};
use super::saved_modules::{can_be_replaced, modules_holding};
use super::{Lora, LoraConfig, is_adapter_matrix, peft_experts};
use crate::checkpoint::{AdapterExtras, Export, Import};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::collections::BTreeSet;
use std::path::Path;

/// PyTorch's BatchNorm has this counter beside its statistics, and this crate's does not.
const BATCH_COUNTER: &str = "num_batches_tracked";

impl Lora {
    /// Writes the adapters in f32, with their config, to a folder that PEFT loads. It makes the
    /// folder if need be. A kill at any moment leaves the whole old adapter or the whole new one.
    ///
    /// A module that the base model's file lacks, or that has changed since the import, is written
    /// in full as one of PEFT's `modules_to_save`. It is an error if such a module contains an
    /// adapter, or a weight that was imported tied or transposed.
    pub fn save_peft(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_peft_with_files(folder, &[])
    }

    /// [`save_peft`](Self::save_peft) with more files, such as a tokenizer's, which are replaced in
    /// the same step. Each has a name and its contents, as for [`Export::file`].
    pub fn save_peft_with_files(
        &self,
        folder: impl AsRef<Path>,
        files: &[(&str, Vec<u8>)],
    ) -> Result<()> {
        self.check_unmerged("Lora::save_peft")?;
        let in_full = self.names_to_save_in_full()?;
        let is_saved = |name: &str| is_adapter_matrix(name) || in_full.contains(name);
        let saved = self.vars.subset(is_saved);
        let mut export = Export::new(DType::F32).rename(|name| Some(self.name_in_peft(name)));
        for (name, contents) in files {
            export = export.file(name, contents.as_slice());
        }
        let extras = |names: &[&str]| self.extras_for(names);
        export.save_adapter(folder.as_ref(), WEIGHTS_FILE, CONFIG_FILE, &saved, extras)
    }

    /// Loads the adapters in one of PEFT's folders, and the modules that it holds in full. The
    /// adapters must have this config's layers, rank and scale, which [`LoraConfig::from_peft`]
    /// ensures.
    pub fn load_peft(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.check_unmerged("Lora::load_peft")?;
        let folder = folder.as_ref();
        let saved = LoraConfig::from_peft(folder)?;
        if saved.rank != self.config.rank || saved.scale() != self.config.scale() {
            bail!(
                "the adapter in {} has rank {} and a scale of {}, and this one rank {} and {}; \
                 build it with `LoraConfig::from_peft`",
                folder.display(),
                saved.rank,
                saved.scale(),
                self.config.rank,
                self.config.scale()
            );
        }

        let mut in_full = BTreeSet::new();
        for parameter in self.parameters_in(&saved.modules_to_save) {
            if !can_be_replaced(&parameter) {
                bail!(
                    "the adapter in {} replaces {:?}, which here has an adapter or is tied or \
                     transposed; merge the adapter with PEFT instead",
                    folder.display(),
                    parameter.name
                );
            }
            in_full.insert(parameter.name.clone());
        }
        let is_loaded = |name: &str| is_adapter_matrix(name) || in_full.contains(name);
        let full_names = full_names_in(folder)?;
        let rename = |stored_name: &str| {
            let full_name = full_names.get(stored_name).map(String::as_str);
            let name = full_name.and_then(|name| name.strip_prefix(&self.config.prefix));
            let name = name.unwrap_or(stored_name);
            let is_counter = name.ends_with(BATCH_COUNTER) && !in_full.contains(name);
            if is_counter || name.ends_with(TOKEN_ROWS_TENSOR) {
                return None;
            }
            Some(name.into())
        };
        let token_rows = self.read_token_rows(folder, &saved)?;
        let import = Import::new().rename(rename);
        import.load(weights_in(folder), &self.vars.subset(is_loaded))?;
        for (changes, value) in token_rows {
            changes.set_value(&value)?;
        }
        Ok(())
    }

    pub(super) fn name_in_peft(&self, name: &str) -> String {
        let name = peft_experts::to_peft(name, |layer| self.config.is_target(layer));
        format!("{TENSOR_PREFIX}{}", self.config.full_name(&name))
    }

    /// What PEFT needs beside the parameters `names`.
    fn extras_for(&self, names: &[&str]) -> Result<AdapterExtras> {
        let mut in_full = names.to_vec();
        in_full.retain(|name| !is_adapter_matrix(name));
        let modules = modules_holding(&in_full, &self.config);

        // PEFT refuses a saved module that lacks any tensor of its `state_dict`.
        let mut constants = self.token_rows_for_peft()?;
        for name in &in_full {
            if let Some(module) = name.strip_suffix(".running_mean") {
                let counter = format!("{module}.{BATCH_COUNTER}");
                if !in_full.contains(&counter.as_str()) {
                    let zero = Tensor::new(0i64, &Device::Cpu)?;
                    constants.push((self.name_in_peft(&counter), zero));
                }
            }
        }
        // PEFT's `AutoPeftModel` classes refuse an adapter without a task.
        let mut config = self.config.clone();
        if config.task_type.is_none() && self.is_on_a_language_model() {
            config.task_type = Some("CAUSAL_LM".into());
        }
        // A short target would also name layers of other towers, and PEFT takes one such as
        // `down_proj` for the experts alone.
        let layers = names
            .iter()
            .filter_map(|name| name.strip_suffix(".lora_A.weight"));
        let is_ambiguous =
            |layer: &str| layer.contains("language_model.") || peft_experts::is_stack(layer);
        if layers.clone().any(is_ambiguous) {
            config.targets = layers.map(|layer| self.config.full_name(layer)).collect();
        }
        Ok(AdapterExtras {
            config: config.to_peft_json(&modules)?,
            constants,
        })
    }

    /// Whether the map has the embeddings of a decoder or a GPT-2, and no head of another task.
    fn is_on_a_language_model(&self) -> bool {
        let names = self.vars.names();
        let has = |start: &str| names.iter().any(|name| name.starts_with(start));
        let has_other_head = ["score.", "classifier.", "qa_outputs."]
            .into_iter()
            .any(has);
        let embeddings = [
            "model.embed_tokens.",
            "model.language_model.embed_tokens.",
            "wte.",
        ];
        embeddings.into_iter().any(has) && !has_other_head
    }
}
