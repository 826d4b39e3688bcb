//! The pretrained model's files that a resumed run must share with the saved one.

use anyhow::Result;
use candle_apex::data::Fingerprint;
use candle_apex::hub::ModelFiles;
use serde_json::Value;

/// The keys of config.json that change nothing in training.
const IDLE_KEYS: [&str; 6] = [
    "_name_or_path",
    "architectures",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// Data is known by its rows, so a run also depends on the tokenizer and the template.
pub fn of_model(files: &ModelFiles) -> Result<Fingerprint> {
    let mut fingerprint = Fingerprint::default();
    for (key, value) in files.config()?.as_object().into_iter().flatten() {
        if !value.is_null() && !IDLE_KEYS.contains(&key.as_str()) {
            fingerprint.add_setting(format!("{key} in config.json"), value);
        }
    }
    for (name, bytes) in files.companions()? {
        if name == "tokenizer_config.json" {
            // Its settings count one by one, so that an error can name the chat_template among them.
            let settings: Value = serde_json::from_slice(&bytes)?;
            for (key, value) in settings.as_object().into_iter().flatten() {
                fingerprint.add_checksum(&format!("{key} in {name}"), value.to_string().as_bytes());
            }
        } else if name != "generation_config.json" {
            fingerprint.add_checksum(name, &bytes);
        }
    }
    Ok(fingerprint)
}
