//! A tokenizer's settings beside its vocabulary: its class, and the tokens that are never split.

use crate::hub::files::{CONFIG, Files, TOKENIZER, TOKENIZER_CONFIG, text_settings};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{AddedToken, Result, Tokenizer};

/// A tokenizer class of transformers. The first four can be built without a `tokenizer.json`.
#[derive(Debug, PartialEq)]
pub enum Class {
    Gpt2,
    Qwen2,
    Llama,
    Gemma,
    Other(String),
}

impl Class {
    /// Takes the name of a class, or a config's `model_type`.
    fn from_name(name: &str) -> Self {
        match name.trim_end_matches("Fast") {
            "GPT2Tokenizer" | "gpt2" => Self::Gpt2,
            "Qwen2Tokenizer" | "qwen2" | "qwen3" => Self::Qwen2,
            "LlamaTokenizer" | "llama" | "mistral" | "ministral" => Self::Llama,
            "GemmaTokenizer" | "gemma" | "gemma2" | "gemma3" | "gemma3_text" => Self::Gemma,
            _ => Self::Other(name.into()),
        }
    }

    /// Guesses the class of a folder whose configs name none.
    fn from_files(files: &Files) -> Self {
        if files.has(TOKENIZER) {
            return Self::Other(String::new());
        }
        if files.has("vocab.json") {
            Self::Gpt2
        } else {
            Self::Llama
        }
    }

    /// The special tokens that the class has where its config gives none.
    fn default_tokens(&self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Llama => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
            ],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
            ],
            Self::Other(_) => &[],
        }
    }
}

pub struct Settings {
    /// `tokenizer_config.json`, merged with `special_tokens_map.json` and the class's defaults.
    pub config: Value,
    pub class: Class,
    /// The model's number of tokens, if the folder has its config.
    pub vocabulary: Option<u64>,
    /// The tokens that the files add to the vocabulary, by their ids.
    added_tokens: BTreeMap<u32, AddedToken>,
}

impl Settings {
    pub fn read(files: &Files) -> Result<Self> {
        let mut config = files.object(TOKENIZER_CONFIG)?;
        let model_config = files.object(CONFIG)?;

        let model_type = model_config["model_type"].as_str();
        let class_name = config["tokenizer_class"]
            .as_str()
            .or(model_config["tokenizer_class"].as_str());
        let class = match class_name.or(model_type) {
            Some(name) => Class::from_name(name),
            None => Class::from_files(files),
        };

        // transformers reads `special_tokens_map.json` and `added_tokens.json` only if the config
        // does not list the added tokens itself.
        let listed_tokens = config["added_tokens_decoder"].as_object().cloned();
        if listed_tokens.is_none() {
            let special_tokens = files.object("special_tokens_map.json")?;
            for (key, token) in entries(&special_tokens) {
                config[key] = token.clone();
            }
        }
        for &(key, token) in class.default_tokens() {
            if config.get(key).is_none() {
                config[key] = token.into();
            }
        }

        let mut settings = Self {
            config,
            class,
            vocabulary: text_settings(&model_config)["vocab_size"].as_u64(),
            added_tokens: BTreeMap::new(),
        };
        settings.added_tokens = match listed_tokens {
            Some(listed_tokens) => parse_added_tokens(&listed_tokens)?,
            None => read_added_tokens(files, &settings.special_tokens())?,
        };
        Ok(settings)
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.config[key].as_bool()
    }

    pub fn byte_level(&self) -> ByteLevel {
        let add_prefix_space = self.flag("add_prefix_space").unwrap_or(false);
        ByteLevel::default().add_prefix_space(add_prefix_space)
    }

    /// When Llama's tokenizer puts a space before a text.
    pub fn prepend_scheme(&self) -> PrependScheme {
        if self.flag("add_prefix_space") == Some(false) {
            PrependScheme::Never
        } else if self.flag("legacy") == Some(true) {
            PrependScheme::Always
        } else {
            PrependScheme::First
        }
    }

    /// The tokens that have a key such as `eos_token`, in the order that transformers adds them.
    pub fn named_tokens(&self) -> Vec<(&str, AddedToken)> {
        const ORDER: [&str; 7] = [
            "bos_token",
            "eos_token",
            "unk_token",
            "sep_token",
            "pad_token",
            "cls_token",
            "mask_token",
        ];
        let extra_entries = entries(&self.config["extra_special_tokens"]);
        let mut tokens = Vec::new();
        for (key, value) in entries(&self.config).chain(extra_entries) {
            if key.ends_with("_token")
                && let Some(token) = parse_token(value, true)
            {
                tokens.push((key.as_str(), token));
            }
        }
        tokens.sort_by_key(|(key, _)| {
            let position = ORDER.iter().position(|known| known == key);
            position.unwrap_or(ORDER.len())
        });
        tokens
    }

    /// The text of the token that has a `key` such as `eos_token`.
    pub fn named_token(&self, key: &str) -> Option<String> {
        Some(parse_token(&self.config[key], true)?.content)
    }

    /// The named tokens, followed by the special tokens that have no key.
    fn special_tokens(&self) -> Vec<AddedToken> {
        let mut tokens = Vec::new();
        for (_, token) in self.named_tokens() {
            tokens.push(token);
        }
        for key in ["additional_special_tokens", "extra_special_tokens"] {
            if let Some(list) = self.config[key].as_array() {
                tokens.extend(list.iter().filter_map(|value| parse_token(value, true)));
            }
        }
        tokens
    }

    /// Gives `tokenizer` the added and the special tokens, and checks their ids.
    pub fn add_tokens(&self, tokenizer: &mut Tokenizer) -> Result<()> {
        tokenizer.add_tokens(self.added_tokens.values().cloned())?;
        for (&id, AddedToken { content, .. }) in &self.added_tokens {
            if tokenizer.token_to_id(content) != Some(id) {
                return Err(format!(
                    "its files disagree on whether {content:?} is token {id}; take them all from \
                     one model"
                )
                .into());
            }
        }

        // A token that the tokenizer has already keeps its options, and only becomes special.
        let present = tokenizer.get_added_tokens_decoder();
        let mut special_tokens = self.special_tokens();
        for token in &mut special_tokens {
            if let Some(known) = present
                .values()
                .find(|known| known.content == token.content)
            {
                *token = known.clone().special(true);
            }
        }
        tokenizer.add_tokens(special_tokens)?;
        tokenizer.set_encode_special_tokens(self.flag("split_special_tokens").unwrap_or(false));
        Ok(())
    }

    /// The error for a class that cannot be built from `file`.
    pub fn needs_tokenizer_json(&self, file: &str) -> tokenizers::Error {
        let name = match &self.class {
            Class::Other(name) => format!("{name:?}"),
            class => format!("{class:?}"),
        };
        format!(
            "{file} is not enough for the class {name}; save a tokenizer.json with transformers"
        )
        .into()
    }
}

/// The entries of a JSON object. Any other value has none.
fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Parses the config's `added_tokens_decoder`, which maps ids to tokens.
fn parse_added_tokens(listed: &Map<String, Value>) -> Result<BTreeMap<u32, AddedToken>> {
    let mut tokens = BTreeMap::new();
    for (key, value) in listed {
        let invalid = || {
            format!("entry {key:?} of added_tokens_decoder in tokenizer_config.json is no token")
        };
        let id = key.parse().map_err(|_| invalid())?;
        let token = parse_token(value, false).ok_or_else(invalid)?;
        tokens.insert(id, token);
    }
    Ok(tokens)
}

/// Reads the older `added_tokens.json`, which maps texts to ids.
fn read_added_tokens(
    files: &Files,
    special_tokens: &[AddedToken],
) -> Result<BTreeMap<u32, AddedToken>> {
    let object = files.object("added_tokens.json")?;
    let ids: BTreeMap<String, u32> =
        serde_json::from_value(object).map_err(|cause| format!("added_tokens.json: {cause}"))?;
    let mut tokens = BTreeMap::new();
    for (content, id) in ids {
        let is_special = special_tokens.iter().any(|token| token.content == content);
        tokens.insert(id, AddedToken::from(content, is_special));
    }
    Ok(tokens)
}

/// A token is written as a string, or as an object with its `content` and its options.
fn parse_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let content = token.as_str().or(token["content"].as_str())?;
    let flag = |key: &str| token[key].as_bool();
    let special = is_special || flag("special") == Some(true);
    Some(AddedToken {
        content: content.into(),
        single_word: flag("single_word").unwrap_or(false),
        lstrip: flag("lstrip").unwrap_or(false),
        rstrip: flag("rstrip").unwrap_or(false),
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}
