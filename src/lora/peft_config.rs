//! The layout of PEFT's folders, and their `adapter_config.json`.

use super::config::enclosing_modules;
use super::{LoraConfig, is_adapter_matrix, peft_experts};
use crate::checkpoint::{read_json, tensor_names};
use candle_core::{Error, Result, bail};
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// PEFT puts this before the name that transformers has for a tensor.
pub const TENSOR_PREFIX: &str = "base_model.model.";
/// PEFT's name for the trained rows of a table, after the name of its layer.
pub const TOKEN_ROWS_TENSOR: &str = ".token_adapter.trainable_tokens_delta";
const TARGET_PARAMETERS_KEY: &str = "target_parameters";
const TOKEN_ROWS_KEY: &str = "trainable_token_indices";

/// The settings that are read, that the tensors' names make needless, or that mean nothing without
/// another. Any other setting that is on may change the result.
const UNDERSTOOD: &[&str] = &[
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "r",
    "revision",
    "target_modules",
    TARGET_PARAMETERS_KEY,
    "task_type",
    TOKEN_ROWS_KEY,
    "use_rslora",
];

/// The folder's file of weights. Older releases of PEFT wrote a pickle.
pub fn weights_in(folder: &Path) -> PathBuf {
    let safetensors = folder.join(WEIGHTS_FILE);
    let pickle = folder.join("adapter_model.bin");
    if !safetensors.exists() && pickle.exists() {
        pickle
    } else {
        safetensors
    }
}

/// For each tensor of the adapter in `folder`, its name within transformers' model. The adapter of a
/// stack of experts is named after that stack.
pub fn full_names_in(folder: &Path) -> Result<BTreeMap<String, String>> {
    let target_parameters = Settings::read(folder)?.names(TARGET_PARAMETERS_KEY)?;
    let stored_names = tensor_names(&weights_in(folder))?;
    let within_model = stored_names
        .iter()
        .filter_map(|name| name.strip_prefix(TENSOR_PREFIX));
    let all_names = BTreeSet::from_iter(within_model);
    let mut full_names = BTreeMap::new();
    for name in &all_names {
        let full_name = peft_experts::from_peft(name, &all_names, &target_parameters);
        full_names.insert(format!("{TENSOR_PREFIX}{name}"), full_name);
    }
    Ok(full_names)
}

impl LoraConfig {
    /// The config of the adapter in one of PEFT's folders. Each layer that it adapts is a target,
    /// and each module that it holds in full is a module to save. A setting that this crate lacks,
    /// such as DoRA, is an error.
    pub fn from_peft(folder: impl AsRef<Path>) -> Result<Self> {
        let settings = Settings::read(folder.as_ref())?;
        let rank = settings.number("r", 8.0)?;
        if rank.fract() != 0.0 {
            return Err(settings.refusal("r", "it must be a whole number"));
        }
        let full_names = full_names_in(folder.as_ref())?;
        let names = Vec::from_iter(full_names.values().map(String::as_str));
        let layers = names
            .iter()
            .filter_map(|name| name.strip_suffix(".lora_A.weight"));

        let config = Self {
            modules_to_save: settings.saved_modules(&names)?,
            token_rows: settings.token_rows(&names)?,
            alpha: settings.number("lora_alpha", 8.0)?,
            rank_stabilized: settings.flag("use_rslora")?,
            dropout: settings.number("lora_dropout", 0.0)? as f32,
            base_model: settings.text("base_model_name_or_path"),
            task_type: settings.text("task_type"),
            ..Self::new(rank as usize, layers)
        };
        config
            .check()
            .map_err(|error| error.with_path(&settings.path))?;
        Ok(config)
    }

    /// The text of `adapter_config.json`, for a folder that holds `saved_modules` in full.
    pub(super) fn to_peft_json(&self, saved_modules: &BTreeSet<String>) -> Result<String> {
        let alpha = if self.alpha.fract() == 0.0 {
            json!(self.alpha as u64)
        } else {
            json!(self.alpha)
        };
        // The f32 is widened by way of its digits, or 0.1 would be written as 0.10000000149.
        let dropout: f64 = self.dropout.to_string().parse().map_err(Error::wrap)?;
        let targets = BTreeSet::from_iter(&self.targets);
        let (stacks, targets): (Vec<_>, Vec<_>) = targets
            .into_iter()
            .partition(|target| peft_experts::is_stack(target));
        let mut json = json!({
            "peft_type": "LORA",
            "task_type": self.task_type,
            "base_model_name_or_path": self.base_model,
            "r": self.rank,
            "lora_alpha": alpha,
            "use_rslora": self.rank_stabilized,
            "lora_dropout": dropout,
            "target_modules": targets,
            "bias": "none",
            "inference_mode": true,
        });
        if !stacks.is_empty() {
            json[TARGET_PARAMETERS_KEY] = json!(stacks);
        }
        if !saved_modules.is_empty() {
            json["modules_to_save"] = json!(saved_modules);
        }
        if !self.token_rows.is_empty() {
            json[TOKEN_ROWS_KEY] = json!(self.token_rows);
        }
        Ok(format!("{json:#}\n"))
    }
}

/// The contents of an `adapter_config.json` that asks for nothing but plain LoRA.
struct Settings {
    path: PathBuf,
    values: Map<String, Value>,
}

impl Settings {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let Value::Object(values) = read_json(&path)? else {
            bail!("{} is not a JSON object", path.display())
        };
        let settings = Self { path, values };
        for (key, value) in &settings.values {
            if !is_plain_lora(key, value) {
                let fix = "that is not supported, so merge the adapter with PEFT instead";
                return Err(settings.refusal(key, fix));
            }
        }
        Ok(settings)
    }

    fn refusal(&self, key: &str, fix: &str) -> Error {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        Error::Msg(format!("{} has {key} {value}; {fix}", self.path.display()))
    }

    fn number(&self, key: &str, default: f64) -> Result<f64> {
        let Some(value) = self.values.get(key) else {
            return Ok(default);
        };
        let number = value.as_f64();
        number.ok_or_else(|| self.refusal(key, "it must be a number"))
    }

    fn flag(&self, key: &str) -> Result<bool> {
        let Some(value) = self.values.get(key) else {
            return Ok(false);
        };
        let flag = value.as_bool();
        flag.ok_or_else(|| self.refusal(key, "it must be true or false"))
    }

    fn text(&self, key: &str) -> Option<String> {
        Some(self.values.get(key)?.as_str()?.into())
    }

    fn names(&self, key: &str) -> Result<Vec<String>> {
        let listed = self.values.get(key).cloned().unwrap_or_default();
        let listed: Option<Vec<String>> = serde_json::from_value(listed)
            .map_err(|_| self.refusal(key, "it must be a list of names"))?;
        Ok(listed.unwrap_or_default())
    }

    /// The tokens of each table that has trained rows among the tensors `names`. The setting is one
    /// list for the embeddings, or a list for each layer.
    fn token_rows(&self, names: &[&str]) -> Result<BTreeMap<String, Vec<u32>>> {
        let setting = self.values.get(TOKEN_ROWS_KEY).unwrap_or(&Value::Null);
        let mut rows = BTreeMap::new();
        for layer in names
            .iter()
            .filter_map(|name| name.strip_suffix(TOKEN_ROWS_TENSOR))
        {
            let mut by_layer = setting.as_object().into_iter().flatten();
            let own = by_layer.find(|(ending, _)| layer.ends_with(*ending));
            let tokens = own.map_or(setting, |(_, tokens)| tokens);
            let fix = format!("it must list the tokens whose rows of {layer} the adapter has");
            let tokens = serde_json::from_value(tokens.clone());
            rows.insert(
                layer.into(),
                tokens.map_err(|_| self.refusal(TOKEN_ROWS_KEY, &fix))?,
            );
        }
        if rows.is_empty() && !is_off(setting) {
            let fix = "the adapter's weights include no such rows, so save it again with PEFT";
            return Err(self.refusal(TOKEN_ROWS_KEY, fix));
        }
        Ok(rows)
    }

    /// The full names of the modules to save that have tensors among `names`. PEFT also lists
    /// modules that the model lacks, such as `score` beside `classifier`.
    fn saved_modules(&self, names: &[&str]) -> Result<Vec<String>> {
        const KEY: &str = "modules_to_save";
        let listed = self.names(KEY)?;

        let mut modules = BTreeSet::new();
        for name in names {
            if !is_adapter_matrix(name) {
                modules.extend(matching_module(name, &listed));
            }
        }
        if modules.is_empty() && !listed.is_empty() {
            let fix = "the adapter's weights include no such module, so save it again with PEFT";
            return Err(self.refusal(KEY, fix));
        }
        Ok(modules.into_iter().map(Into::into).collect())
    }
}

/// The outermost module around the parameter `name` that PEFT takes for one of `modules_to_save`.
/// PEFT compares plain endings, so `classifier` also matches `pre_classifier`.
pub fn matching_module<'a>(name: &'a str, modules_to_save: &[String]) -> Option<&'a str> {
    enclosing_modules(name).find(|module| {
        let mut endings = modules_to_save.iter();
        endings.any(|ending| module.ends_with(ending))
    })
}

fn is_plain_lora(key: &str, value: &Value) -> bool {
    match key {
        "peft_type" => value == "LORA",
        "bias" => value == "none",
        // The other initializations, such as PiSSA, change the base model's weights.
        "init_lora_weights" => {
            value.is_boolean() || matches!(value.as_str(), Some("gaussian" | "eva" | "orthogonal"))
        }
        _ => UNDERSTOOD.contains(&key) || is_off(value),
    }
}

fn is_off(value: &Value) -> bool {
    [json!(null), json!(false), json!([]), json!({})].contains(value)
}
