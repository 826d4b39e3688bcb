//! The pretrained model's files that a resumed run must share with the saved one.

use crate::common::text::{read_json, read_text};
use anyhow::Result;
use candle_apex::data::Fingerprint;
use candle_apex::hub::Tokenizer;
use serde_json::Value;
use std::path::Path;

/// The keys of config.json that change nothing in training.
const IDLE_KEYS: [&str; 6] = [
    "_name_or_path",
    "architectures",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// A text is known by its tokens. Chats are known by their file, so a run on chats also depends on
/// the template and the tokenizer in `folder`.
pub fn of_model(folder: &Path, config: &Value, has_chats: bool) -> Result<Fingerprint> {
    let mut fingerprint = Fingerprint::default();
    for (key, value) in config.as_object().into_iter().flatten() {
        if !value.is_null() && !IDLE_KEYS.contains(&key.as_str()) {
            fingerprint.add_setting(format!("{key} in config.json"), value);
        }
    }
    if has_chats {
        for file in Tokenizer::FILES {
            if folder.join(file).exists() {
                add_tokenizer_file(&mut fingerprint, folder, file)?;
            }
        }
    }
    Ok(fingerprint)
}

fn add_tokenizer_file(fingerprint: &mut Fingerprint, folder: &Path, file: &str) -> Result<()> {
    let path = folder.join(file);
    if file == "tokenizer_config.json" {
        // Its settings count one by one, so that an error can name the chat_template among them.
        let settings = read_json(&path)?;
        for (key, value) in settings.as_object().into_iter().flatten() {
            fingerprint.add_checksum(&format!("{key} in {file}"), value.to_string().as_bytes());
        }
    } else if file == "tokenizer.model" {
        fingerprint.add_checksum(file, &std::fs::read(path)?);
    } else {
        fingerprint.add_checksum(file, read_text(&path)?.as_bytes());
    }
    Ok(())
}
