//! The command on models with experts, and on multimodal folders.

use crate::command::{column, failure, losses, run};
use crate::command_finetune::{FLAGS, model_folder};
use crate::families::fixture;
use crate::support::*;
use anyhow::Result;
use candle_core::{Device, Tensor};
use serde_json::Value;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;

const PROCESSOR: &str = "{\n  \"image_seq_length\": 1\n}\n";

fn weights_in(folder: &Path) -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(
        folder.join("model.safetensors"),
        &Device::Cpu,
    )?)
}

fn config_in(folder: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(
        folder.join("config.json"),
    )?)?)
}

/// A family's folder with a tokenizer and chats. Its tables are repeated to hold the tokens.
fn folder_of(family: &str) -> Result<tempfile::TempDir> {
    let (folder, _) = model_folder()?;
    let config = std::fs::read_to_string(fixture(family).join("config.json"))?;
    let mut config = config.replace("\"vocab_size\": 20", "\"vocab_size\": 400");
    config = config.replace("per_layer_input\": 20", "per_layer_input\": 400");
    std::fs::write(folder.path().join("config.json"), config)?;
    let mut weights = weights_in(&fixture(family))?;
    for (name, weight) in &mut weights {
        if name.contains("embed_tokens") || name.contains("lm_head") {
            *weight = weight.repeat((20, 1))?;
        }
    }
    candle_core::safetensors::save(&weights, folder.path().join("model.safetensors"))?;
    Ok(folder)
}

#[test]
fn a_multimodal_export_keeps_all_that_was_not_trained() -> Result<()> {
    for family in ["qwen3_5", "gemma3", "gemma4", "mistral3"] {
        let folder = folder_of(family)?;
        let root = folder.path();
        std::fs::write(root.join("processor_config.json"), PROCESSOR)?;
        run(
            root,
            1,
            &format!("finetune --model . {FLAGS} --lora 2 --token-rows never --merge --out tuned"),
        )?;
        let out = root.join("tuned");
        assert_eq!(
            std::fs::read_to_string(out.join("processor_config.json"))?,
            PROCESSOR
        );
        assert_eq!(config_in(&out)?, config_in(root)?, "{family}");

        let before = weights_in(root)?;
        let after = weights_in(&out)?;
        assert_eq!(
            BTreeSet::from_iter(after.keys()),
            BTreeSet::from_iter(before.keys())
        );
        for (name, weight) in &before {
            let is_in_a_block = name.contains("language_model") && name.contains(".layers.");
            let is_adapted = is_in_a_block && name.contains("_proj") && !name.contains("per_layer");
            assert_eq!(
                values(&after[name]) != values(weight),
                is_adapted,
                "{family}: {name}"
            );
        }
        run(
            root,
            1,
            "generate --model tuned/adapter --prompt a --max-new-tokens 3",
        )?;
    }
    Ok(())
}

#[test]
fn a_multimodal_model_becomes_a_reward_model() -> Result<()> {
    let folder = folder_of("mistral3")?;
    std::fs::write(
        folder.path().join("pair.jsonl"),
        r#"{"prompt": "a", "chosen": " b", "rejected": " c"}"#,
    )?;
    run(
        folder.path(),
        1,
        "reward --model . --data pair.jsonl --steps 2 --out scorer",
    )?;
    let weights = weights_in(&folder.path().join("scorer"))?;
    assert_eq!(weights["score.weight"].dims(), [1, 16]);
    assert!(!weights.keys().any(|name| name.contains("lm_head")));
    Ok(())
}

#[test]
fn embeddings_for_each_layer_get_no_new_token() -> Result<()> {
    let flags = format!("{FLAGS} --special-tokens <x> <y>");
    let said = failure(
        folder_of("gemma4")?.path(),
        &format!("finetune --model . {flags}"),
    )?;
    assert!(said.contains("cannot get more tokens"), "{said}");
    Ok(())
}

#[test]
fn experts_are_tuned_alike_on_any_number_of_ranks() -> Result<()> {
    for (family, flags) in [
        ("qwen3_moe", "--optimizer muon"),
        ("gpt_oss_mxfp4", "--lora 2 --quantize nf4 --merge"),
        ("glm4_moe", "--lora 2"),
    ] {
        let folder = folder_of(family)?;
        let root = folder.path();
        let go = |ranks, more: &str| {
            run(
                root,
                ranks,
                &format!(
                    "finetune --model . {FLAGS} --balance-loss 0 --metrics log {flags} {more}"
                ),
            )?;
            losses(&root.join("log"))
        };
        let expected = go(1, "--out one")?;
        assert!(expected[5] < expected[0], "{family}: {expected:?}");
        // NF4 cannot be sharded.
        let sharding = if flags.contains("nf4") {
            ""
        } else {
            "--shard-weights"
        };
        assert_within(
            &go(2, &format!("{sharding} --recompute --out two"))?,
            &expected,
            (1e-3, 0.0),
            family,
        );
        go(1, "--checkpoint saved --stop-after 3 --out three")?;
        assert_eq!(go(1, "--checkpoint saved --out three")?, expected);
        run(
            root,
            1,
            "generate --model two --prompt a --max-new-tokens 3",
        )?;
    }
    Ok(())
}

#[test]
fn what_experts_cannot_do_is_refused_by_name() -> Result<()> {
    let folder = folder_of("gpt_oss_mxfp4")?;
    for (flags, words) in [
        ("--fp8", "FP8"),
        ("--out tuned --gguf f16", "GGUF"),
        ("--lora 2 --lora-dropout 0.1", "dropout"),
        ("--balance-loss=-1", "--balance-loss is -1"),
    ] {
        let said = failure(
            folder.path(),
            &format!("finetune --model . {FLAGS} {flags}"),
        )?;
        assert!(said.contains(words), "{said}");
    }
    Ok(())
}

#[test]
fn the_preset_with_experts_reports_their_loads() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let log = folder.path().join("log");
    let flags = "--preset tiny-moe --precision f32 --steps 3 --batch-size 4 --metrics log";
    run(folder.path(), 1, &format!("train {flags} --balance-loss 0"))?;
    let plain = losses(&log)?[0];
    let said = run(
        folder.path(),
        1,
        &format!("train {flags} --balance-loss 0.5"),
    )?;
    assert!(
        said.contains("max_load") && !said.contains("load/"),
        "{said}"
    );
    let expected = plain + 0.5 * column(&log, "balance")?[0];
    assert_within(&losses(&log)?[..1], &[expected], (1e-5, 0.0), "the loss");

    let mut total = 0.0;
    for expert in 0..8 {
        total += column(&log, &format!("load/{expert}"))?[2];
    }
    assert_within(&[total], &[1.0], (1e-5, 0.0), "the loads");

    let expected = losses(&log)?;
    run(
        folder.path(),
        2,
        &format!("pipeline {flags} --balance-loss 0.5 --micro-batches 1"),
    )?;
    assert_within(
        &losses(&log)?,
        &expected,
        (1e-4, 0.0),
        "a pipeline's losses",
    );
    Ok(())
}

#[test]
fn a_model_that_overflows_f16_is_told_to_use_another_precision() -> Result<()> {
    let folder = folder_of("gemma3")?;
    let root = folder.path();
    let mut weights = weights_in(root)?;
    for (name, weight) in &mut weights {
        if name.contains("post_feedforward_layernorm") {
            *weight = (weight.ones_like()? * 6e4)?;
        }
    }
    candle_core::safetensors::save(&weights, root.join("model.safetensors"))?;
    for flags in ["", "--eval-fraction 0"] {
        let said = failure(
            root,
            &format!("finetune --model . {FLAGS} --precision f16 {flags}"),
        )?;
        assert!(
            said.contains("overflow f16") && said.contains("bf16 or f32"),
            "{said}"
        );
    }
    run(
        root,
        1,
        &format!("finetune --model . {FLAGS} --precision bf16"),
    )?;
    Ok(())
}
