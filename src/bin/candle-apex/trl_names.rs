//! Translates the names of TRL's settings files into this command's flags, with TRL's meaning.

use anyhow::{Result, bail};
use serde_json::Value;
use std::collections::BTreeMap;

/// Each of TRL's names, with the flag that it sets.
const FLAGS: [(&str, &str); 24] = [
    ("model_name_or_path", "model"),
    ("output_dir", "out"),
    ("learning_rate", "lr"),
    ("num_train_epochs", "epochs"),
    ("max_steps", "steps"),
    ("max_length", "context"),
    ("per_device_train_batch_size", "device-batch-size"),
    ("gradient_accumulation_steps", "micro-batches"),
    ("gradient_checkpointing", "recompute"),
    ("lr_scheduler_type", "lr-schedule"),
    ("warmup_steps", "warm-up"),
    ("weight_decay", "weight-decay"),
    ("max_grad_norm", "clip-norm"),
    ("eval_steps", "eval-every"),
    ("lora_r", "lora"),
    ("lora_alpha", "lora-alpha"),
    ("lora_dropout", "lora-dropout"),
    ("lora_target_modules", "lora-targets"),
    ("load_in_4bit", "quantize"),
    ("router_aux_loss_coef", "balance-loss"),
    ("desirable_weight", "good-weight"),
    ("undesirable_weight", "bad-weight"),
    ("num_generations", "group-size"),
    ("max_completion_length", "max-new-tokens"),
];

/// TRL's default for `per_device_train_batch_size`.
const DEFAULT_DEVICE_BATCH_SIZE: u64 = 8;

/// TRL's names for those of the `flags` that have one.
pub fn names_for<'a>(flags: &[&str]) -> impl Iterator<Item = &'a str> {
    FLAGS
        .into_iter()
        .filter(|(_, flag)| flags.contains(flag))
        .map(|(name, _)| name)
}

/// TRL's name for a flag, if it has one.
pub fn name_of(flag: &str) -> Option<&'static str> {
    names_for(&[flag]).next()
}

/// A file's entries under the names of flags. Those that are not TRL's stay as they are.
pub fn translate(
    mut entries: BTreeMap<String, Value>,
    subcommand: &str,
) -> Result<Vec<(String, Value)>> {
    for name in ["per_device_train_batch_size", "gradient_accumulation_steps"] {
        if subcommand == "grpo" && entries.contains_key(name) {
            bail!(
                "in TRL, {name} counts answers, and `grpo` counts prompts; give batch_size and \
                 micro_batches in its place"
            );
        }
    }
    // In TRL, steps replace epochs, and -1 steps means that none are given.
    match entries.get("max_steps").and_then(Value::as_i64) {
        Some(-1) => entries.remove("max_steps"),
        Some(_) => entries.remove("num_train_epochs"),
        None => None,
    };
    // In TRL, accumulation makes the batch larger, where --micro-batches alone would divide it.
    let has_batch_size = entries
        .keys()
        .any(|key| key.replace('-', "_").ends_with("batch_size"));
    if entries.contains_key("gradient_accumulation_steps") && !has_batch_size {
        entries.insert(
            "per_device_train_batch_size".into(),
            DEFAULT_DEVICE_BATCH_SIZE.into(),
        );
    }
    if entries
        .get("lr_scheduler_type")
        .is_some_and(|name| name == "constant")
    {
        entries.insert("warmup_steps".into(), 0.into());
    }

    let mut translated = Vec::new();
    for (name, value) in entries {
        let value = translate_value(&name, value)?;
        match FLAGS.iter().find(|(known, _)| *known == name) {
            Some((_, flag)) => translated.push((flag.to_string(), value)),
            None => translated.push((name, value)),
        }
    }
    Ok(translated)
}

fn translate_value(name: &str, value: Value) -> Result<Value> {
    Ok(match (name, value.as_str()) {
        ("lr_scheduler_type", Some("linear")) => "linear".into(),
        ("lr_scheduler_type", Some("cosine")) => "cosine-to-zero".into(),
        ("lr_scheduler_type", Some("constant" | "constant_with_warmup")) => "constant".into(),
        ("lr_scheduler_type", _) => {
            bail!(
                "lr_scheduler_type is {value}; give linear, cosine, constant or constant_with_warmup"
            )
        }
        ("lora_target_modules", Some("all-linear")) => Value::Null,
        ("load_in_4bit", _) => match value.as_bool() {
            Some(true) => "nf4".into(),
            Some(false) => Value::Null,
            None => bail!("load_in_4bit is {value}; it must be true or false"),
        },
        _ => value,
    })
}
