//! What transformers' code fixes for each `model_type`, and so `config.json` does not say. Each
//! family is a file, and has a line in [`FAMILIES`].

mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod llama;
mod ministral3;
mod mistral;
mod mixtral;
mod olmo2;
mod olmo3;
mod olmoe;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod smollm3;

use super::config::DecoderConfig;
use super::json::common;
use super::json::rope::{self, RopeForm};
use super::json::settings::{Settings, overlay};
use candle_core::{Error, Result};
use serde_json::{Value, json};

/// Each supported `model_type` of a text model, with its family.
const FAMILIES: &[(&str, &Family)] = &[
    ("llama", &Family::LLAMA),
    ("mistral", &mistral::FAMILY),
    ("ministral", &mistral::FAMILY),
    ("ministral3", &ministral3::FAMILY),
    ("mixtral", &mixtral::FAMILY),
    ("qwen2", &qwen2::FAMILY),
    ("qwen3", &qwen3::FAMILY),
    ("qwen3_moe", &qwen3_moe::FAMILY),
    ("qwen3_5_text", &qwen3_5::FAMILY),
    ("qwen3_5_moe_text", &qwen3_5_moe::FAMILY),
    ("gemma2", &gemma2::FAMILY),
    ("gemma3_text", &gemma3::FAMILY),
    ("gemma4_text", &gemma4::FAMILY),
    ("gemma4_unified_text", &gemma4::UNIFIED),
    ("glm4_moe", &glm4_moe::FAMILY),
    ("gpt_oss", &gpt_oss::FAMILY),
    ("granite", &granite::FAMILY),
    ("olmo2", &olmo2::FAMILY),
    ("olmo3", &olmo3::FAMILY),
    ("olmoe", &olmoe::FAMILY),
    ("phi3", &phi3::FAMILY),
    ("smollm3", &smollm3::FAMILY),
];

/// Each supported `model_type` of a model with other towers, with the type of its text model if its
/// `text_config` names none.
const MULTIMODAL: &[(&str, &str)] = &[
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("gemma4_unified", "gemma4_unified_text"),
    ("mistral3", "mistral"),
];

/// The longest context that a config starts with. Some configs name a million positions, whose
/// rotary tables would take a gigabyte.
const MAX_INITIAL_CONTEXT: usize = 1 << 17;

const BYTE_ORDER_MARK: char = '\u{feff}';

struct Family {
    /// transformers' values for the keys that a config leaves out, where they are not a Llama's.
    defaults: fn() -> Value,
    /// Changes a Llama of the config's sizes into a model of the family.
    read: fn(Settings, &mut DecoderConfig) -> Result<()>,
    /// The key that names the MLP's activation.
    activation_key: &'static str,
    rope: RopeForm,
    /// Whether `read` applies `per_layer_config`, which is otherwise refused.
    reads_per_layer_config: bool,
}

impl Family {
    const LLAMA: Self = Self {
        defaults: common::llama_defaults,
        read: llama::read,
        activation_key: "hidden_act",
        rope: RopeForm::WholeHeads,
        reads_per_layer_config: false,
    };

    /// The `stored` settings, with the family's defaults for those that they leave out.
    fn with_defaults(&self, stored: &Value) -> Value {
        let defaults = overlay(common::llama_defaults(), &(self.defaults)());
        let default_rope = defaults[rope::PARAMETERS].clone();
        let mut json = overlay(defaults, stored);
        if json[rope::PARAMETERS].is_null() {
            json[rope::PARAMETERS] = default_rope;
        }
        json
    }
}

impl DecoderConfig {
    /// Reads the text of a `config.json` of one of the families that the manual lists. Of a
    /// multimodal model, it reads the text model.
    ///
    /// A value that changes the model's results is either applied or an error that names it. A
    /// missing value has transformers' default. The [`context`](Self::context) starts at no more
    /// than 131,072 tokens.
    pub fn from_json(text: &str) -> Result<Self> {
        let whole: Value = serde_json::from_str(text.trim_start_matches(BYTE_ORDER_MARK))
            .map_err(|cause| Error::Msg(format!("config.json is not valid JSON: {cause}")))?;
        let text_model = text_model_of(Settings::new(&whole))?;
        let stored = text_model.as_ref().unwrap_or(&whole);
        let family = family_of(Settings::new(stored))?;
        let json = family.with_defaults(stored);
        let settings = Settings::new(&json);
        refuse_unsupported(settings, family)?;

        let mut config = common::read(settings)?;
        config.files.is_multimodal = text_model.is_some();
        config.activation = common::activation(settings, family.activation_key)?;
        rope::set(settings, family.rope, &mut config)?;
        (family.read)(settings, &mut config)?;
        // Scaled frequencies depend on the config's own context, so that is shortened only now.
        config.sizes.context = config.sizes.context.min(MAX_INITIAL_CONTEXT);
        config
            .validate()
            .map_err(|error| Error::Msg(format!("config.json describes no model: {error}")))?;
        Ok(config)
    }
}

fn family_of(settings: Settings) -> Result<&'static Family> {
    let model_type = settings.value("model_type");
    if let Some((_, family)) = FAMILIES.iter().find(|(name, _)| model_type == name) {
        return Ok(family);
    }
    let mut names = Vec::from_iter(FAMILIES.iter().map(|(name, _)| name));
    names.extend(MULTIMODAL.iter().map(|(name, _)| name));
    Err(settings.error("model_type", format!("it must be one of {names:?}")))
}

/// The settings of a multimodal model's text model, or `None` for a model that is only that.
fn text_model_of(whole: Settings) -> Result<Option<Value>> {
    let model_type = whole.value("model_type");
    let Some((_, text_type)) = MULTIMODAL.iter().find(|(name, _)| model_type == name) else {
        return Ok(None);
    };
    let text_config = whole.value("text_config");
    if !text_config.is_object() {
        let fix = format!("a model_type {model_type} needs its text model's settings there");
        return Err(whole.error("text_config", fix));
    }
    let mut json = overlay(json!({"model_type": text_type}), text_config);
    // The output layer belongs to the whole model, and so does any quantization.
    for key in ["tie_word_embeddings", "quantization_config"] {
        if !whole.value(key).is_null() {
            json[key] = whole.value(key).clone();
        }
    }
    Ok(Some(json))
}

fn refuse_unsupported(settings: Settings, family: &Family) -> Result<()> {
    const CAUSAL: &str = "only causal attention is supported";
    // An import expands experts in MXFP4.
    if settings.value("quantization_config")["quant_method"] != "mxfp4" {
        let fix = "use the model's unquantized weights, and quantize them here";
        settings.refuse_unless("quantization_config", Value::Null, fix)?;
    }
    // With "vision", only the tokens of an image see one another.
    if settings.value("use_bidirectional_attention") != "vision" {
        settings.refuse_unless("use_bidirectional_attention", false, CAUSAL)?;
    }
    settings.refuse_unless("is_causal", true, CAUSAL)?;
    if !family.reads_per_layer_config {
        let fix = "this family's layers cannot differ in their sizes";
        settings.refuse_unless("per_layer_config", json!({}), fix)?;
    }
    Ok(())
}
