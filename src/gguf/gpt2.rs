//! The layout of a GPT-2.

use super::layout::{Change, Layout, sensitivity_in_block};
use super::types::Sensitivity::{Exact, High, Usual};
use candle_core::{Context, Result};
use serde_json::Value;

pub fn layout(config: &Value) -> Result<Layout> {
    let size = |key: &str| -> Result<u32> {
        let size = config[key]
            .as_f64()
            .with_context(|| format!("config.json has no {key}"))?;
        Ok(size as u32)
    };
    let blocks = size("n_layer")?;
    let norm_eps = config["layer_norm_epsilon"].as_f64().unwrap_or(1e-5);
    let mut layout = Layout::new("gpt2", size("vocab_size")? as usize);
    layout.set("block_count", blocks);
    layout.set("context_length", size("n_positions")?);
    layout.set("embedding_length", size("n_embd")?);
    layout.set("feed_forward_length", 4 * size("n_embd")?);
    layout.set("attention.head_count", size("n_head")?);
    layout.set("attention.layer_norm_epsilon", norm_eps as f32);

    layout.add_layer("token_embd", "wte", false, Change::NONE, High);
    layout.add_layer("position_embd", "wpe", false, Change::NONE, Exact);
    layout.add_layer("output_norm", "ln_f", true, Change::NONE, Exact);
    for block in 0..blocks as usize {
        for (theirs, ours, sensitivity) in [
            ("attn_norm", "ln_1", Exact),
            ("attn_qkv", "attn.c_attn", High),
            ("attn_output", "attn.c_proj", Usual),
            ("ffn_norm", "ln_2", Exact),
            ("ffn_up", "mlp.c_fc", Usual),
            (
                "ffn_down",
                "mlp.c_proj",
                sensitivity_in_block(block, blocks as usize),
            ),
        ] {
            let theirs = format!("blk.{block}.{theirs}");
            layout.add_layer(
                &theirs,
                &format!("h.{block}.{ours}"),
                true,
                Change::NONE,
                sensitivity,
            );
        }
    }
    Ok(layout)
}
