//! Loading a frozen model from its file.

use crate::support::steps::quick_builder;
use crate::support::{Bench, gib_in_use, peak_gib};
use crate::{qwen3_moe, var_map};
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::checkpoint::Export;
use candle_apex::models::{Decoder, DecoderConfig, LlamaConfig};
use candle_core::DType;
use serde_json::json;
use std::io::{Read, Write};

fn frozen_var_map(config: &DecoderConfig, is_quantized: bool) -> MixedVarMap {
    let vars = var_map(config, Precision::Bf16, is_quantized);
    vars.freeze(|_| true);
    vars
}

/// Times building a frozen model from a file in the page cache, beside a plain read of that file.
pub fn loading(bench: &Bench, name: &str, config: LlamaConfig) -> Result<()> {
    let name = format!("loading {name}");
    let device = &bench.device;
    let config = DecoderConfig::from(config);
    if !bench.wants(&name) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let source = frozen_var_map(&config, false);
    // Building the model fills the map with weights to export.
    Decoder::new(&config, quick_builder(&source, device))?;
    Export::new(DType::BF16).save(&path, &source)?;
    drop(source);

    let mut buffer = vec![0; 8 << 20];
    let read_ms = bench.wall(|_| {
        let mut file = std::fs::File::open(&path)?;
        while file.read(&mut buffer)? != 0 {}
        Ok(())
    })?;
    println!("{name}: a plain read {read_ms:.0}");

    for (kind, is_quantized) in [("bf16", false), ("NF4", true)] {
        candle_apex::device::reset_peak_memory(device)?;
        let baseline_gib = gib_in_use(device)?;
        let build_ms = bench.wall(|_| {
            let vars = frozen_var_map(&config, is_quantized);
            let new_model = || Decoder::new(&config, vars.var_builder(device));
            config.import().build(&path, &vars, new_model)?;
            Ok(())
        })?;
        let peak = peak_gib(device)? - baseline_gib;
        println!("{name}: built in {kind} {build_ms:.0}, with a peak of {peak:.2} GiB");
    }
    Ok(())
}

/// The names and shapes in the hub's files of [`qwen3_moe`].
fn qwen3_moe_tensors(blocks: usize) -> Vec<(String, Vec<usize>)> {
    let mut tensors = vec![
        ("model.embed_tokens".to_string(), vec![151_936, 2048]),
        ("model.norm".to_string(), vec![2048]),
        ("lm_head".to_string(), vec![151_936, 2048]),
    ];
    for block in 0..blocks {
        let mut add = |name: &str, shape: &[usize]| {
            tensors.push((format!("model.layers.{block}.{name}"), shape.to_vec()));
        };
        add("input_layernorm", &[2048]);
        add("self_attn.q_proj", &[4096, 2048]);
        add("self_attn.k_proj", &[512, 2048]);
        add("self_attn.v_proj", &[512, 2048]);
        add("self_attn.o_proj", &[2048, 4096]);
        add("self_attn.q_norm", &[128]);
        add("self_attn.k_norm", &[128]);
        add("post_attention_layernorm", &[2048]);
        add("mlp.gate", &[128, 2048]);
        for expert in 0..128 {
            add(&format!("mlp.experts.{expert}.gate_proj"), &[768, 2048]);
            add(&format!("mlp.experts.{expert}.up_proj"), &[768, 2048]);
            add(&format!("mlp.experts.{expert}.down_proj"), &[2048, 768]);
        }
    }
    tensors
}

/// The peak memory of loading a mixture of experts in NF4. Its weights are zeros, which
/// take no room on a file system that has sparse files.
pub fn loading_experts(bench: &Bench, blocks: usize) -> Result<()> {
    let name = format!("loading {blocks} blocks of experts in NF4");
    if !bench.wants(&name) {
        return Ok(());
    }
    let mut header = serde_json::Map::new();
    let mut end = 0;
    for (layer, shape) in qwen3_moe_tensors(blocks) {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        let entry = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
        header.insert(format!("{layer}.weight"), entry);
    }
    let header = serde_json::to_vec(&header)?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let mut file = std::fs::File::create(&path)?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    file.set_len((8 + header.len() + end) as u64)?;

    let device = &bench.device;
    candle_apex::device::reset_peak_memory(device)?;
    let baseline_gib = gib_in_use(device)?;
    let config = qwen3_moe(blocks)?;
    let vars = frozen_var_map(&config, true);
    let new_model = || Decoder::new(&config, vars.var_builder(device));
    config.import().build(&path, &vars, new_model)?;
    let peak = peak_gib(device)? - baseline_gib;
    println!("{name}: a peak of {peak:.2} GiB");
    Ok(())
}
