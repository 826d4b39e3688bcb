//! Gemma 4. Its full layers have larger heads than those with a window. By size, it takes its values
//! from the keys' projection, reuses earlier layers' keys and values, has an embedding for each
//! layer, or has experts beside its MLPs.

use super::Family;
use crate::models::decoder::config::{
    DecoderConfig, EmbeddingScale, FeedForwardKind, KeySource, NormPlacement, PerLayerInputs,
    QkNorms,
};
use crate::models::decoder::json::{
    common::{self, MAX_COUNT, MAX_VOCABULARY, MAX_WIDTH},
    experts::{self, ExpertKeys},
    layer_types,
    rope::RopeForm,
    settings::Settings,
    settings::overlay,
};
use candle_core::Result;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    defaults,
    read,
    activation_key: "hidden_activation",
    rope: RopeForm::ByLayerType,
    reads_per_layer_config: true,
};

fn defaults() -> Value {
    json!({
        "vocab_size": 262_144,
        "max_position_embeddings": 131_072,
        "num_hidden_layers": 30,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": true,
        "pad_token_id": 0,
        "global_head_dim": 512,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "rope_local_base_freq": 1e4,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })
}

fn read(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    config.embedding_scale = EmbeddingScale::RootOfWidth;
    config.norm_placement = NormPlacement::Sandwich;
    config.has_layer_scalar = true;
    config.attention.qk_norms = QkNorms::EachHead;
    config.attention.normalizes_values = true;
    config.attention.scale = Some(1.0);
    config.logit_cap = settings.optional_positive("final_logit_softcapping", None)?;
    common::set_attention_biases(settings, config)?;

    let window = layer_types::window(settings)?;
    layer_types::set_windows(settings, config, window, layer_types::all_but_every(6))?;
    // transformers makes the last layer a full one, whatever the config says.
    if let Some(last) = config.layers.last_mut() {
        last.window = None;
    }
    set_heads(settings, config)?;
    set_key_sharing(settings, config)?;

    let width = settings.count("hidden_size_per_layer_input", MAX_WIDTH)?;
    if width > 0 {
        let vocabulary = settings.size("vocab_size_per_layer_input", MAX_VOCABULARY)?;
        config.per_layer_inputs = Some(PerLayerInputs { vocabulary, width });
    }
    if settings.flag("enable_moe_block", false)? {
        let keys = ExpertKeys {
            count: "num_experts",
            picks: "top_k_experts",
            width: "moe_intermediate_size",
        };
        let layer = experts::read(settings, config, keys)?;
        experts::set(settings, config, layer, |_| true)?;
        for layer in &mut config.layers {
            layer.feed_forward = FeedForwardKind::DenseAndExperts;
        }
    }
    Ok(())
}

/// The form that reads images and sound without an encoder. Its text model has no inputs by layer.
pub const UNIFIED: Family = Family {
    defaults: unified_defaults,
    ..FAMILY
};

fn unified_defaults() -> Value {
    let own = json!({
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    });
    overlay(defaults(), &own)
}

/// Sets the heads of each layer. Newer files list them in `per_layer_config`, and older ones have
/// keys for all full layers.
fn set_heads(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    const KEY: &str = "per_layer_config";
    let values_from_keys = settings.flag("attention_k_eq_v", false)?;
    for layer in config
        .layers
        .iter_mut()
        .filter(|layer| layer.window.is_none())
    {
        layer.values_from_keys = values_from_keys;
        if settings.get(KEY).is_none() {
            layer.head_size = settings.size("global_head_dim", MAX_COUNT)?;
            let kv_heads = settings.optional_size("num_global_key_value_heads", MAX_COUNT)?;
            layer.kv_heads = kv_heads
                .filter(|_| values_from_keys)
                .unwrap_or(layer.kv_heads);
        }
    }

    for (index, changes) in settings.entries(KEY, settings.value(KEY))? {
        let index = index.parse::<usize>().ok();
        let Some(layer) = index.and_then(|index| config.layers.get_mut(index)) else {
            return Err(settings.error(KEY, "its keys must be the indices of layers"));
        };
        for key in settings.entries(KEY, &changes)?.keys() {
            let size = || Settings::new(&changes).size(key, MAX_COUNT);
            match key.as_str() {
                "head_dim" => layer.head_size = size()?,
                "num_key_value_heads" => layer.kv_heads = size()?,
                _ => return Err(settings.error(KEY, format!("{key} cannot differ by layer"))),
            }
        }
    }

    // All layers of a type share their rope, and may share their keys.
    for layer in &config.layers {
        common::check_kv_heads(settings, config.sizes.heads, layer.kv_heads)?;
        let mut of_its_type = config
            .layers
            .iter()
            .filter(|other| other.window == layer.window);
        let heads = [layer.head_size, layer.kv_heads];
        if !layer.head_size.is_multiple_of(2)
            || of_its_type.any(|other| [other.head_size, other.kv_heads] != heads)
        {
            let key = settings.get(KEY).map_or("global_head_dim", |_| KEY);
            return Err(settings.error(key, "all layers of a type must have the same, even heads"));
        }
    }
    Ok(())
}

/// The last `num_kv_shared_layers` take the keys and values of the last earlier layer of their type.
fn set_key_sharing(settings: Settings, config: &mut DecoderConfig) -> Result<()> {
    const KEY: &str = "num_kv_shared_layers";
    let count = config.layers.len();
    let is_mlp_doubled = settings.flag("use_double_wide_mlp", false)?;
    let (earlier, sharing) = config
        .layers
        .split_at_mut(count - settings.count(KEY, count)?);
    for layer in sharing {
        let Some(source) = earlier
            .iter_mut()
            .rfind(|source| source.window == layer.window)
        else {
            return Err(settings.error(KEY, "a layer of each type must come before those"));
        };
        source.keys = KeySource::OwnAndShared;
        layer.keys = KeySource::Earlier;
        if is_mlp_doubled {
            layer.mlp_width *= 2;
        }
    }
    Ok(())
}
