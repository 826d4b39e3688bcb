//! The files that say how a model's text is tokenized, prompted and stopped.

use super::chat::ChatTemplate;
use super::files::{
    CONFIG, Files, GENERATION_CONFIG, PROCESSOR_TEMPLATE, TEMPLATE, TEXT_CONFIG, TOKENIZER,
    TOKENIZER_CONFIG, TOOL_TEMPLATE, text_settings,
};
use super::message_of;
use super::tokenizer::{Settings, Tokenizer};
use crate::models::SamplingConfig;
use candle_core::{Error, Result, bail};
use serde_json::{Value, json};
use std::path::Path;

/// Mistral's own tools read these in the place of the tokenizer and the template.
const MISTRAL_FILES: [&str; 2] = ["tekken.json", "tokenizer.model.v3"];

/// The settings of a multimodal model's processor. They are only handed on.
const PROCESSOR_FILES: [&str; 3] = [
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
];

/// The class under which transformers 4 and 5 both do what `tokenizer.json` says.
const PLAIN_CLASS: &str = "PreTrainedTokenizerFast";

/// A model's config, generation config, tokenizer and chat template, in memory.
///
/// Change them here, train with their [`tokenizer`](Self::tokenizer) and
/// [`chat_template`](Self::chat_template), and export their [`companions`](Self::companions). Other
/// tools then use the model as it was trained.
///
/// ```no_run
/// let mut files = candle_apex::hub::ModelFiles::from_folder("Llama-3.2-1B")?;
/// files.add_special_tokens(&["<|im_start|>", "<|im_end|>"])?;
/// files.set_chat_template(&std::fs::read_to_string("chatml.jinja")?)?;
/// let turn_ends = files.chat_template().expect("it was just set").turn_ends();
/// files.add_stop_tokens(&turn_ends)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct ModelFiles {
    files: Files,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
}

impl ModelFiles {
    /// The files that are read beside `config.json` and [the tokenizer's](Tokenizer::FILES).
    pub const OTHER_FILES: &[&str] = &[
        GENERATION_CONFIG,
        MISTRAL_FILES[0],
        MISTRAL_FILES[1],
        PROCESSOR_FILES[0],
        PROCESSOR_FILES[1],
        PROCESSOR_FILES[2],
    ];

    /// Reads a model's folder.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self> {
        let this = Self::from_files(read(folder.as_ref())?)?;
        // A file that could not be exported is refused before there is a run to lose.
        this.companions()?;
        this.generation_config()?;
        Ok(this)
    }

    fn from_files(files: Files) -> Result<Self> {
        let tokenizer = Tokenizer::from_files(&files)?;
        let template = ChatTemplate::from_files(&files, &tokenizer)?;
        Ok(Self {
            files,
            tokenizer,
            template,
        })
    }

    /// Makes a change whole or not at all, and reads the tokenizer and the template from its result.
    fn change(&mut self, change: impl FnOnce(&mut Files) -> tokenizers::Result<()>) -> Result<()> {
        let mut files = self.files.clone();
        change(&mut files).map_err(|cause| unusable(&files.folder, cause))?;
        *self = Self::from_files(files)?;
        Ok(())
    }

    fn object(&self, name: &str) -> Result<Value> {
        let object = self.files.object(name);
        object.map_err(|cause| unusable(&self.files.folder, cause))
    }

    /// The contents of `config.json`. Its vocabulary has grown to hold any new tokens.
    pub fn config(&self) -> Result<Value> {
        self.object(CONFIG)
    }

    /// The part of that [`config`](Self::config) which describes the text model. It is all of it,
    /// unless the model is multimodal.
    pub fn text_config(&self) -> Result<Value> {
        Ok(text_settings(&self.config()?).clone())
    }

    /// The contents of `generation_config.json`, or the special tokens of a model without one.
    pub fn generation_config(&self) -> Result<Value> {
        if self.files.has(GENERATION_CONFIG) {
            return self.object(GENERATION_CONFIG);
        }
        let config = self.config()?;
        let mut settings = json!({});
        for key in ["bos_token_id", "eos_token_id", "pad_token_id"] {
            let values = [&config[key], &text_settings(&config)[key]];
            if let Some(value) = values.into_iter().find(|value| !value.is_null()) {
                settings[key] = value.clone();
            }
        }
        Ok(settings)
    }

    /// The way in which transformers samples from the model by default.
    pub fn sampling(&self, max_new_tokens: usize) -> Result<SamplingConfig> {
        const DEFAULT_TOP_K: f64 = 50.0;
        let settings = self.generation_config()?;
        let number = |key: &str, default: f64| settings[key].as_f64().unwrap_or(default);
        let samples = settings["do_sample"] == true;
        let top_k = number("top_k", DEFAULT_TOP_K) as usize;
        // In transformers, a `top_p` of 0 keeps the likeliest token.
        let top_p = number("top_p", 1.0).max(1e-6);
        let config = SamplingConfig::new(max_new_tokens)
            .temperature(if samples {
                number("temperature", 1.0)
            } else {
                0.0
            })
            .top_k((top_k > 0).then_some(top_k))
            .top_p(top_p)
            .min_p(number("min_p", 0.0))
            .repetition_penalty(number("repetition_penalty", 1.0))
            .stop_tokens(self.stop_tokens()?);
        config.check().map_err(|cause| {
            let cause = format!("{GENERATION_CONFIG} does not fit: {}", message_of(cause));
            unusable(&self.files.folder, cause.into())
        })?;
        Ok(config)
    }

    /// The tokenizer, with any new tokens.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The chat template, if the model has one.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// The tokens at which transformers stops generating.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        let value = self.generation_config()?["eos_token_id"].take();
        let listed = match value {
            Value::Null => json!([]),
            Value::Number(_) => json!([value]),
            _ => value,
        };
        serde_json::from_value(listed.clone()).map_err(|_| {
            let cause = format!("eos_token_id is {listed}; it must be a token or a list of tokens");
            unusable(&self.files.folder, cause.into())
        })
    }

    /// Takes the tokenizer, the template and the generation config that an adapter's folder has in
    /// the place of the base model's.
    pub fn use_files_of_adapter(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let mut own = read(folder.as_ref())?;
        own.contents.remove(CONFIG);
        let has_tokenizer = [TOKENIZER, "vocab.json", "tokenizer.model"].map(|name| own.has(name));
        self.change(|files| {
            if has_tokenizer.contains(&true) {
                files.contents.retain(|name, _| {
                    [CONFIG, GENERATION_CONFIG].contains(name) || PROCESSOR_FILES.contains(name)
                });
            }
            files.contents.extend(own.contents);
            Ok(())
        })
    }

    /// Replaces the model's templates by one with this Jinja source.
    pub fn set_chat_template(&mut self, source: &str) -> Result<()> {
        self.change(|files| {
            let mut config = files.object(TOKENIZER_CONFIG)?;
            // Some tools read only this key, and others only the file.
            config["chat_template"] = source.into();
            files.set_object(TOKENIZER_CONFIG, &config);
            files.contents.insert(TEMPLATE, source.into());
            files.contents.retain(|name, _| {
                ![TOOL_TEMPLATE, PROCESSOR_TEMPLATE].contains(name) && !MISTRAL_FILES.contains(name)
            });
            Ok(())
        })
    }

    /// Gives each text a token of its own, and returns those tokens. The config's vocabulary grows
    /// if it must, so import the weights with [`grow_rows`](crate::checkpoint::Import::grow_rows).
    pub fn add_special_tokens(&mut self, texts: &[impl AsRef<str>]) -> Result<Vec<u32>> {
        let mut tokenizer = self.tokenizer.clone();
        let mut tokens = Vec::new();
        for text in texts.iter().map(AsRef::as_ref) {
            if text.trim().is_empty() {
                bail!("a special token is {text:?}; give it a text such as \"<|tool|>\"");
            }
            tokens.push(tokenizer.add_special_token(text).map_err(Error::msg)?);
        }
        self.change(|files| {
            files
                .contents
                .insert(TOKENIZER, tokenizer.to_json()?.into_bytes());
            files
                .contents
                .retain(|name, _| !MISTRAL_FILES.contains(name));
            let mut config = files.object(TOKENIZER_CONFIG)?;
            if let Some(listed) = config
                .get_mut("added_tokens_decoder")
                .filter(|list| list.is_object())
            {
                for (token, text) in tokens.iter().zip(texts) {
                    let entry =
                        json!({"content": text.as_ref(), "normalized": false, "special": true});
                    listed[token.to_string()] = entry;
                }
                files.set_object(TOKENIZER_CONFIG, &config);
            }
            Ok(())
        })?;
        self.grow_vocabulary(&tokens)?;
        Ok(tokens)
    }

    /// Raises the config's vocabulary until it holds these tokens.
    pub fn grow_vocabulary(&mut self, tokens: &[u32]) -> Result<()> {
        if self.tokenizer.check_vocabulary(tokens).is_ok() {
            return Ok(());
        }
        if self.text_config()?["hidden_size_per_layer_input"].as_u64() > Some(0) {
            bail!(
                "the model has an embedding of each token for each layer, and cannot get more tokens; \
                 use some that its vocabulary has spare, such as \"<unused0>\""
            );
        }
        self.change(|files| {
            let mut config = files.object(CONFIG)?;
            let size = tokens.iter().max().map(|last| last + 1).into();
            match config
                .get_mut(TEXT_CONFIG)
                .filter(|nested| nested.is_object())
            {
                Some(nested) => nested["vocab_size"] = size,
                None => config["vocab_size"] = size,
            }
            files.set_object(CONFIG, &config);
            Ok(())
        })
    }

    /// Has generation stop at these tokens too, as it must at those that end a template's turns.
    ///
    /// If the first is new, it also becomes the tokenizer's `eos_token`, which is all that some tools
    /// read. That is left out if the template writes `eos_token` itself.
    pub fn add_stop_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        let earlier = self.stop_tokens()?;
        if tokens.iter().all(|token| earlier.contains(token)) {
            return Ok(());
        }
        let mut all = Vec::new();
        for token in tokens.iter().chain(&earlier) {
            if !all.contains(token) {
                all.push(*token);
            }
        }
        let mut settings = self.generation_config()?;
        settings["eos_token_id"] = all.into();
        // With this flag, transformers would make the settings from config.json again.
        if let Some(entries) = settings.as_object_mut() {
            entries.remove("_from_model_config");
        }
        let mut sources = self.template.iter().flat_map(ChatTemplate::sources);
        let keeps_eos =
            earlier.contains(&tokens[0]) || sources.any(|(_, source)| source.contains("eos_token"));
        let new_eos = self.tokenizer.token_text(tokens[0]).filter(|_| !keeps_eos);
        self.change(|files| {
            files.set_object(GENERATION_CONFIG, &settings);
            for name in [TOKENIZER_CONFIG, "special_tokens_map.json"] {
                if let Some(text) = &new_eos
                    && files.has(name)
                {
                    let mut config = files.object(name)?;
                    config["eos_token"] = text.as_str().into();
                    files.set_object(name, &config);
                }
            }
            Ok(())
        })
    }

    /// The name and the contents of each file that goes into an export beside `config.json`.
    pub fn companions(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        self.make_companions()
            .map_err(|cause| unusable(&self.files.folder, cause))
    }

    fn make_companions(&self) -> tokenizers::Result<Vec<(&'static str, Vec<u8>)>> {
        let mut files = self.files.clone();
        if files.has(TOKENIZER) {
            self.name_the_plain_class(&mut files)?;
        }
        files.contents.remove(CONFIG);
        let mut companions = Vec::new();
        for (&name, bytes) in &files.contents {
            // Python reads a text only as UTF-8 without a byte-order mark.
            let is_text = !name.starts_with("tokenizer.model");
            let text = if is_text { files.text(name)? } else { None };
            companions.push((name, text.map_or_else(|| bytes.clone(), String::into_bytes)));
        }
        Ok(companions)
    }

    /// Under most classes, transformers 5 replaces the way in which `tokenizer.json` splits a text.
    /// What the class gave by default is written out.
    fn name_the_plain_class(&self, files: &mut Files) -> tokenizers::Result<()> {
        let settings = Settings::read(files)?;
        let mut config = files.object(TOKENIZER_CONFIG)?;
        config["tokenizer_class"] = PLAIN_CLASS.into();
        config["model_input_names"] = json!(["input_ids", "attention_mask"]);
        for (key, token) in settings.named_tokens() {
            if config.get(key).is_none() && config["extra_special_tokens"].get(key).is_none() {
                config[key] = token.content.into();
            }
        }
        files.set_object(TOKENIZER_CONFIG, &config);
        if self.tokenizer.has_bos_from_config() {
            files
                .contents
                .insert(TOKENIZER, self.tokenizer.to_json()?.into_bytes());
        }
        Ok(())
    }
}

fn read(folder: &Path) -> Result<Files> {
    let names = [Tokenizer::FILES, ModelFiles::OTHER_FILES].concat();
    Files::read(folder, &names).map_err(|cause| unusable(folder, cause))
}

fn unusable(folder: &Path, cause: tokenizers::Error) -> Error {
    Error::Msg(format!(
        "the model in {} is not usable: {cause}",
        folder.display()
    ))
}

impl std::fmt::Debug for ModelFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ModelFiles({:?})", self.files.folder)
    }
}
