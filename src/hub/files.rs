//! The small files of a model's folder, held in memory.

use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tokenizers::Result;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// An older multimodal folder has its chat template in this file of its processor.
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// The key under which a multimodal model's config has the settings of its text model.
pub const TEXT_CONFIG: &str = "text_config";

/// The part of a `config.json` that describes the text model.
pub fn text_settings(config: &Value) -> &Value {
    let nested = config.get(TEXT_CONFIG);
    nested.filter(|nested| nested.is_object()).unwrap_or(config)
}

#[derive(Clone)]
pub struct Files {
    /// The folder that errors name.
    pub folder: PathBuf,
    pub contents: BTreeMap<&'static str, Vec<u8>>,
}

impl Files {
    /// Reads `config.json` and those of the `names` that the folder has.
    pub fn read(folder: &Path, names: &[&'static str]) -> Result<Self> {
        let mut contents = BTreeMap::new();
        for &name in names.iter().chain([&CONFIG]) {
            let path = folder.join(name);
            // A broken link is an error, and does not count as an absent file.
            if path.is_file() || path.is_symlink() {
                let bytes =
                    std::fs::read(path).map_err(|cause| format!("cannot read {name}: {cause}"))?;
                contents.insert(name, bytes);
            }
        }
        Ok(Self {
            folder: folder.into(),
            contents,
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.contents.contains_key(name)
    }

    /// Returns `None` if there is no such file.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(bytes) = self.contents.get(name) else {
            return Ok(None);
        };
        // A byte-order mark switches the decoder to UTF-16.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed {
            return Err(format!("{name} is neither UTF-8 nor UTF-16; save it as UTF-8").into());
        }
        Ok(Some(text.replace("\r\n", "\n")))
    }

    /// Reads a JSON object. An absent file gives an empty object.
    pub fn object(&self, name: &str) -> Result<Value> {
        let Some(text) = self.text(name)? else {
            return Ok(Value::Object(Map::new()));
        };
        match serde_json::from_str(&text) {
            Ok(object) => Ok(Value::Object(object)),
            Err(cause) => Err(format!("{name} is not a JSON object: {cause}").into()),
        }
    }

    pub fn set_object(&mut self, name: &'static str, object: &Value) {
        let text = format!("{object:#}\n");
        self.contents.insert(name, text.into_bytes());
    }
}
