//! The layout of a [`Decoder`](crate::models::Decoder).
//!
//! llama.cpp's code fixes much that transformers reads from the config. A setting that it would pass
//! over is folded into the weights where that is exact, and is otherwise refused.

use super::layout::{Change, Entry, Layout, Source, sensitivity_in_block};
use super::types::Sensitivity::{Exact, High, Usual};
use crate::models::DecoderConfig;
use crate::models::decoder::config::{NormWeight, QkNorms};
use crate::models::decoder::frequencies::{Frequencies, Scaling};
use crate::ops::{GatedActivation, Gelu};
use candle_core::{Result, bail};

/// The architectures of llama.cpp's that a decoder can be.
#[derive(Clone, Copy, PartialEq)]
enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    Gemma2,
    Gemma3,
}

use Architecture::{Gemma2, Gemma3, Llama, Qwen2, Qwen3};

pub fn layout(model_type: &str, config: &DecoderConfig) -> Result<Layout> {
    let (architecture, name) = match model_type {
        "llama" | "mistral" | "ministral" => (Llama, "llama"),
        "qwen2" => (Qwen2, "qwen2"),
        "qwen3" => (Qwen3, "qwen3"),
        "gemma2" => (Gemma2, "gemma2"),
        "gemma3_text" => (Gemma3, "gemma3"),
        _ => bail!("its model_type is {model_type:?}, which cannot be written"),
    };
    check(architecture, config)?;
    let sizes = config.sizes;
    let mut layout = Layout::new(name, sizes.vocabulary);
    let context = describe_windows(architecture, config, &mut layout)?;
    for (key, size) in [
        ("block_count", sizes.layers),
        ("context_length", context),
        ("embedding_length", sizes.width),
        ("feed_forward_length", sizes.mlp_width),
        ("attention.head_count", sizes.heads),
        ("attention.head_count_kv", sizes.kv_heads),
        ("attention.key_length", sizes.head_size),
        ("attention.value_length", sizes.head_size),
        ("rope.dimension_count", sizes.head_size),
    ] {
        layout.set(key, size as u32);
    }
    layout.set("attention.layer_norm_rms_epsilon", sizes.norm_eps as f32);
    if let Some(cap) = config.attention.cap {
        layout.set("attn_logit_softcapping", cap as f32);
    }
    if let Some(cap) = config.logit_cap {
        layout.set("final_logit_softcapping", cap as f32);
    }
    describe_rope(architecture, config, &mut layout)?;

    let embeddings = if sizes.tied { High } else { Usual };
    layout.add_layer(
        "token_embd",
        "model.embed_tokens",
        false,
        Change::NONE,
        embeddings,
    );
    layout.add_layer(
        "output_norm",
        "model.norm",
        false,
        norm_change(config),
        Exact,
    );
    if !sizes.tied {
        layout.add_layer("output", "lm_head", false, Change::NONE, High);
    }
    for block in 0..sizes.layers {
        add_block(architecture, config, block, &mut layout);
    }
    Ok(layout)
}

fn is_gemma(architecture: Architecture) -> bool {
    matches!(architecture, Gemma2 | Gemma3)
}

fn check(architecture: Architecture, config: &DecoderConfig) -> Result<()> {
    let sizes = config.sizes;
    let activation = if is_gemma(architecture) {
        GatedActivation::Gelu(Gelu::Tanh)
    } else {
        GatedActivation::Silu
    };
    if config.activation != activation {
        bail!(
            "its activation is {:?}, and llama.cpp applies {activation:?}",
            config.activation
        );
    }
    if config.biases.attention_output && architecture != Llama {
        bail!("it has attention_bias, which llama.cpp applies only to a Llama");
    }
    if architecture == Qwen2 && sizes.heads * sizes.head_size != sizes.width {
        bail!(
            "its head_dim is {}, and llama.cpp takes a Qwen2's from its width",
            sizes.head_size
        );
    }
    if architecture == Gemma2
        && (!sizes.tied || config.attention.cap.and(config.logit_cap).is_none())
    {
        bail!("llama.cpp takes a Gemma 2 only with tied embeddings and both of its soft caps");
    }
    Ok(())
}

/// Returns the longest sequence for which llama.cpp gives the model's results.
fn describe_windows(
    architecture: Architecture,
    config: &DecoderConfig,
    layout: &mut Layout,
) -> Result<usize> {
    let sizes = config.sizes;
    let windows = Vec::from_iter((0..sizes.layers).map(|layer| config.layer(layer).window));
    let window = windows.iter().flatten().next().copied();
    // For the other families llama.cpp has no window, which is the same up to the window's length.
    if !is_gemma(architecture) {
        return Ok(sizes.context.min(window.unwrap_or(usize::MAX)));
    }
    let first_full = windows.iter().position(Option::is_none);
    let period = first_full.unwrap_or(sizes.layers) + 1;
    let slides = |layer: usize| !(layer + 1).is_multiple_of(period);
    if (0..sizes.layers).any(|layer| windows[layer].is_some() != slides(layer)) {
        bail!("its layer_types do not repeat in a pattern that ends with a full layer");
    }
    layout.set(
        "attention.sliding_window",
        window.unwrap_or(sizes.context) as u32,
    );
    layout.set("attention.sliding_window_pattern", period as u32);
    Ok(sizes.context)
}

fn describe_rope(
    architecture: Architecture,
    config: &DecoderConfig,
    layout: &mut Layout,
) -> Result<()> {
    let rope = config.frequencies.full;
    let plain = Frequencies::plain(rope.theta);
    layout.set("rope.freq_base", rope.theta as f32);
    if architecture == Gemma3 {
        let sliding = config.frequencies.sliding;
        if sliding != Frequencies::plain(sliding.theta) {
            bail!("it scales the rope of its sliding layers, which llama.cpp does not");
        }
        layout.set("rope.freq_base_swa", sliding.theta as f32);
    }
    if rope == plain {
        return Ok(());
    }

    let usual_gain = 1.0 + 0.1 * rope.factor.max(1.0).ln();
    match rope.scaling {
        Scaling::Linear => layout.set("rope.scaling.type", "linear"),
        Scaling::Yarn {
            ramp,
            truncate: true,
        } if [ramp.slow_turns, ramp.fast_turns] == [1.0, 32.0]
            && rope.attention_factor == usual_gain
            && !is_gemma(architecture) =>
        {
            layout.set("rope.scaling.type", "yarn");
            layout.set(
                "rope.scaling.original_context_length",
                ramp.original_context as u32,
            );
        }
        // A Llama takes any frequencies, as a tensor by which the plain ones are divided.
        _ if architecture == Llama && rope.attention_factor == 1.0 => {
            let pairs = config.sizes.head_size / 2;
            let frequency = |rope: Frequencies, index| rope.frequency(index as f64, pairs as f64);
            let divisors =
                (0..pairs).map(|index| (frequency(plain, index) / frequency(rope, index)) as f32);
            layout.tensors.push(Entry {
                name: "rope_freqs.weight".into(),
                source: Source::Constant(divisors.collect()),
                sensitivity: Exact,
            });
            return Ok(());
        }
        _ => bail!("llama.cpp does not scale this family's rope as its config does"),
    }
    layout.set("rope.scaling.factor", rope.factor as f32);
    Ok(())
}

fn norm_change(config: &DecoderConfig) -> Change {
    match config.norm_weight {
        NormWeight::Plain => Change::NONE,
        NormWeight::OnePlus => Change {
            offset: 1.0,
            ..Change::NONE
        },
    }
}

/// The factor of the queries that turns llama.cpp's scale of the scores into the config's.
fn query_factor(architecture: Architecture, config: &DecoderConfig) -> f64 {
    let sizes = config.sizes;
    // llama.cpp knows the 27B models, whose scale differs, by their number of blocks.
    let divisor = match (architecture, sizes.layers) {
        (Gemma2, 46) | (Gemma3, 62) => sizes.width / sizes.heads,
        _ => sizes.head_size,
    };
    config
        .attention
        .scale
        .map_or(1.0, |scale| scale * (divisor as f64).sqrt())
}

fn add_block(
    architecture: Architecture,
    config: &DecoderConfig,
    block: usize,
    layout: &mut Layout,
) {
    let sizes = config.sizes;
    let biases = config.biases;
    let norm = norm_change(config);
    let mut query = Change::NONE;
    let mut key = Change::NONE;
    let mut query_norm = norm;
    // llama.cpp turns a Llama's neighbouring dimensions together, and transformers a head's halves.
    if architecture == Llama {
        query.interleaved_heads = Some(sizes.heads);
        key.interleaved_heads = Some(sizes.kv_heads);
    }
    if config.attention.qk_norms == QkNorms::EachHead {
        query_norm.factor = query_factor(architecture, config);
    } else {
        query.factor = query_factor(architecture, config);
    }

    let by_depth = sensitivity_in_block(block, sizes.layers);
    let mut layers = vec![
        ("attn_norm", "input_layernorm", false, norm, Exact),
        ("attn_q", "self_attn.q_proj", biases.qkv, query, Usual),
        ("attn_k", "self_attn.k_proj", biases.qkv, key, Usual),
        (
            "attn_v",
            "self_attn.v_proj",
            biases.qkv,
            Change::NONE,
            by_depth,
        ),
        (
            "attn_output",
            "self_attn.o_proj",
            biases.attention_output,
            Change::NONE,
            Usual,
        ),
        ("ffn_gate", "mlp.gate_proj", biases.mlp, Change::NONE, Usual),
        ("ffn_up", "mlp.up_proj", biases.mlp, Change::NONE, Usual),
        (
            "ffn_down",
            "mlp.down_proj",
            biases.mlp,
            Change::NONE,
            by_depth,
        ),
    ];
    if config.attention.qk_norms == QkNorms::EachHead {
        layers.push(("attn_q_norm", "self_attn.q_norm", false, query_norm, Exact));
        layers.push(("attn_k_norm", "self_attn.k_norm", false, norm, Exact));
    }
    if is_gemma(architecture) {
        layers.push((
            "post_attention_norm",
            "post_attention_layernorm",
            false,
            norm,
            Exact,
        ));
        layers.push(("ffn_norm", "pre_feedforward_layernorm", false, norm, Exact));
        layers.push((
            "post_ffw_norm",
            "post_feedforward_layernorm",
            false,
            norm,
            Exact,
        ));
    } else {
        layers.push(("ffn_norm", "post_attention_layernorm", false, norm, Exact));
    }
    for (theirs, ours, has_bias, change, sensitivity) in layers {
        let theirs = format!("blk.{block}.{theirs}");
        layout.add_layer(
            &theirs,
            &format!("model.layers.{block}.{ours}"),
            has_bias,
            change,
            sensitivity,
        );
    }
}
