//! The `finetune` subcommand, on a tiny random model.

use crate::command::{failure, losses, run, run_with};
use crate::decoders::{assert_near, fixture};
use crate::hub_mock::{Reply, isolate, serve};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::checkpoint::{Export, stored_dtype};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, DecoderConfig, LanguageModel};
use candle_core::{DType, Device};
use serde_json::{Value, json};
use std::path::Path;
use std::time::Duration;

pub const FLAGS: &str = "--chat chats.jsonl --batch-size 4 --context 64 --steps 6 --lr 0.01";

/// A folder with a tiny model, its SentencePiece tokenizer, and a file of chats.
pub fn model_folder() -> Result<(tempfile::TempDir, DecoderConfig)> {
    let folder = crate::tokenizers::recorded()?["brackets"].folder()?;
    let mut json: Value = serde_json::from_slice(&std::fs::read(fixture("gemma3/config.json"))?)?;
    json["vocab_size"] = 400.into();
    json["eos_token_id"] = 2.into();
    // Two tensor-parallel ranks need a key head each.
    json["num_key_value_heads"] = 2.into();
    std::fs::write(folder.path().join("config.json"), json.to_string())?;
    let config = DecoderConfig::from_json(&json.to_string())?;
    let vars = MixedVarMap::new(Precision::F32);
    Decoder::new(&config, vars.var_builder(&Device::Cpu))?;
    Export::new(DType::BF16).save(folder.path().join("model.safetensors"), &vars)?;
    let chat = |words: usize| {
        let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "the ".repeat(words)}]);
        format!("{}\n", json!({"messages": messages}))
    };
    std::fs::write(
        folder.path().join("chats.jsonl"),
        String::from_iter(
            [1, 30, 99, 2, 9, 17, 3, 40, 5, 1, 22]
                .into_iter()
                .chain(1..10)
                .map(chat),
        ),
    )?;
    Ok((folder, config))
}

#[test]
fn a_run_on_chats_is_the_same_however_it_is_spread_and_resumed() -> Result<()> {
    let (folder, _) = model_folder()?;
    let go = |ranks, flags: &str| {
        let said = run(
            folder.path(),
            ranks,
            &format!(
                "finetune --model . {FLAGS} --lora 2 --quantize nf4 --metrics run.jsonl {flags}"
            ),
        )?;
        anyhow::Ok((losses(&folder.path().join("run.jsonl"))?, said))
    };
    let (expected, said) = go(1, "")?;
    for words in [
        "1 left out as too long",
        "row 3 of chats.jsonl",
        "loss of the pretrained model",
        "sample:\n<s>",
    ] {
        assert!(said.contains(words), "{said}");
    }
    assert!(
        expected.len() == 6 && expected[5] < expected[0],
        "{expected:?}"
    );
    assert_within(
        &go(2, "--micro-batches 2 --recompute")?.0,
        &expected,
        (1e-4, 0.0),
        "the losses",
    );
    go(1, "--checkpoint saved --stop-after 3")?;
    assert_eq!(go(1, "--checkpoint saved")?.0, expected);
    Ok(())
}

#[test]
fn a_file_of_trl_sets_the_adapters_up_and_their_dropout_resumes() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    let file = "model_name_or_path: .\nlora_r: 2\nlora_alpha: 5\nlora_dropout: 0.25\n\
                lora_target_modules: [q_proj, v_proj]\ngradient_checkpointing: true\nload_in_4bit: true\n";
    std::fs::write(root.join("trl.yaml"), file)?;
    let go = |flags: &str| {
        run(
            root,
            1,
            &format!("finetune --config trl.yaml {FLAGS} --metrics log {flags}"),
        )?;
        losses(&root.join("log"))
    };
    let expected = go("--out adapter")?;
    let saved: Value =
        serde_json::from_slice(&std::fs::read(root.join("adapter/adapter_config.json"))?)?;
    assert_eq!(saved["lora_alpha"].as_f64(), Some(5.0));
    assert_eq!(saved["lora_dropout"].as_f64(), Some(0.25));
    assert_eq!(saved["target_modules"], json!(["q_proj", "v_proj"]));
    assert_ne!(go("--lora-dropout 0")?, expected);

    go("--checkpoint saved --stop-after 3")?;
    run(
        root,
        1,
        "finetune --config adapter/settings.yaml --checkpoint saved --out again",
    )?;
    assert_eq!(losses(&root.join("log"))?, expected);
    Ok(())
}

#[test]
fn a_split_run_exports_what_one_process_does() -> Result<()> {
    let (folder, _) = model_folder()?;
    let go = |ranks, out: &str, flags: &str| {
        run(
            folder.path(),
            ranks,
            &format!(
                "finetune --model . {FLAGS} --lora 2 --merge --out {out} --out-dtype f32 {flags}"
            ),
        )?;
        let load = |file: &str| {
            candle_core::safetensors::load(folder.path().join(out).join(file), &Device::Cpu)
        };
        anyhow::Ok([
            load("model.safetensors")?,
            load("adapter/adapter_model.safetensors")?,
        ])
    };
    let whole = go(1, "whole", "")?;
    let split = go(4, "split", "--shard-weights --tensor-parallel 2")?;
    for (whole, split) in whole.iter().zip(&split) {
        assert_eq!(whole.len(), split.len());
        for (name, expected) in whole {
            assert_near(&split[name], expected, 5e-3, name);
        }
    }
    Ok(())
}

#[test]
fn exports_hold_the_tuned_model_and_its_tokenizer() -> Result<()> {
    let (folder, config) = model_folder()?;
    let device = &Device::Cpu;
    let go = |flags: &str| {
        run(
            folder.path(),
            1,
            &format!("finetune --model . {FLAGS} {flags}"),
        )
    };
    let path = |name: &str| folder.path().join(name);
    go("--lora 2 --merge --out merged --out-dtype f32 --probe probe")?;
    let probe = candle_core::safetensors::load(path("probe"), device)?;
    let load = |folder: &Path, vars: &MixedVarMap| {
        let build = || Decoder::new(&config, vars.var_builder(device));
        let (model, _report) = config.import().build(folder, vars, build)?;
        Ok(model)
    };
    let vars = MixedVarMap::new(Precision::F32);
    let adapter = path("merged/adapter");
    let (adapted, lora) = Lora::build(LoraConfig::from_peft(&adapter)?, &vars, || {
        load(folder.path(), &vars)
    })?;
    lora.load_peft(&adapter)?;
    for model in [
        adapted,
        load(&path("merged"), &MixedVarMap::new(Precision::F32))?,
    ] {
        assert_near(
            &model.logits(&probe["inputs"])?,
            &probe["logits"],
            1e-5,
            "the logits",
        );
    }

    go("--out whole")?;
    for (out, dtype, name) in [
        ("whole", DType::BF16, "\"bfloat16\""),
        ("merged", DType::F32, "\"float32\""),
    ] {
        assert_eq!(stored_dtype(path(out))?, dtype);
        assert!(std::fs::read_to_string(path(out).join("config.json"))?.contains(name));
        assert_eq!(
            std::fs::read(path(out).join("tokenizer.model"))?,
            std::fs::read(path("tokenizer.model"))?
        );
    }
    for (flags, words) in [
        ("--lora 2 --out whole", "of another model"),
        ("--out merged/adapter", "of another model"),
        ("--metrics chats.jsonl", "would overwrite the --chat"),
        ("--quantize nf4", "--lora"),
        ("--micro-batches 5", "--micro-batches is 5"),
    ] {
        let message = go(flags).expect_err(flags).to_string();
        assert!(message.contains(words), "{message}");
    }
    Ok(())
}

#[test]
fn ranks_outwait_slow_downloads_and_a_cached_model_needs_no_hub() -> Result<()> {
    let (folder, _) = model_folder()?;
    let files = folder.path().to_owned();
    let slow_hub = serve(move |request| {
        let Ok(bytes) = std::fs::read(files.join(&request.file)) else {
            return Reply::absent();
        };
        if request.file == "model.safetensors" {
            return Reply::file(bytes).slowly(8, Duration::from_secs(1));
        }
        Reply::file(bytes)
    })?;
    let finetune = |endpoint: &str| {
        let line = "finetune --model some/model --chat chats.jsonl --context 64 --steps 1 \
                    --timeout 5";
        // Each rank has its own cache, as on two machines, so each waits for the other's download.
        run_with(folder.path(), 2, line, |rank, command| {
            let home = folder.path().join(format!("home-{rank}"));
            isolate(command, endpoint, &home);
        })
    };
    finetune(&slow_hub)?;

    let busy_hub = serve(|_| Reply::new(429, "").with("retry-after", 200))?;
    let said = finetune(&busy_hub)?;
    assert!(said.contains("its cached files are used"), "{said}");
    assert!(!said.contains("waiting"), "{said}");

    // Python's tools leave no record of the absent files that they never asked for.
    for rank in 0..2 {
        let model = format!("home-{rank}/huggingface/hub/models--some--model");
        std::fs::remove_dir_all(folder.path().join(model).join(".no_exist"))?;
    }
    let said = finetune(&busy_hub)?;
    assert!(!said.contains("waiting"), "{said}");
    Ok(())
}

#[test]
fn a_file_that_the_export_could_not_copy_is_refused_before_training() -> Result<()> {
    let (folder, _) = model_folder()?;
    std::fs::write(folder.path().join("generation_config.json"), b"{\xff}")?;
    let error = failure(
        folder.path(),
        &format!("finetune --model . {FLAGS} --out out"),
    )?;
    assert!(
        error.contains("generation_config.json") && !error.contains("step 1/6"),
        "{error}"
    );
    Ok(())
}

#[test]
fn a_run_replaces_its_own_export_and_no_other() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    let line = "finetune --model . --chat chats.jsonl --context 64 --lora 2 --merge --out out";
    run(root, 1, &format!("{line} --steps 1 --checkpoint first"))?;
    run(root, 1, &format!("{line} --steps 2 --checkpoint first"))?;
    let before = std::fs::read(root.join("out/model.safetensors"))?;
    for more in ["", "--checkpoint second"] {
        let error = failure(root, &format!("{line} --steps 1 {more}"))?;
        assert!(error.contains("of another model or run"), "{error}");
    }
    assert!(std::fs::read(root.join("out/model.safetensors"))? == before);
    Ok(())
}

#[test]
fn a_resume_with_another_config_or_template_is_refused() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    let line = format!("finetune --model . {FLAGS} --lora 2 --checkpoint saved");
    run(root, 1, &format!("{line} --stop-after 1"))?;

    let path = root.join("config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path)?)?;
    config["transformers_version"] = "9.0".into();
    let harmless = config.to_string();
    config["rope_parameters"]["full_attention"]["rope_theta"] = 12345.into();
    std::fs::write(&path, config.to_string())?;
    let error = failure(root, &line)?;
    assert!(
        error.contains("rope_parameters in config.json") && error.contains("12345"),
        "{error}"
    );
    std::fs::write(&path, harmless)?;
    run(root, 1, &format!("{line} --stop-after 2"))?;

    let template = "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>\
                    {% endfor %}{% if add_generation_prompt %}assistant: {% endif %}";
    std::fs::write(root.join("chat_template.jinja"), template)?;
    let error = failure(root, &line)?;
    assert!(error.contains("chat_template.jinja was"), "{error}");
    Ok(())
}

#[test]
fn a_stopped_run_says_how_to_get_its_export() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    let line = "finetune --model . --chat chats.jsonl --context 64 --checkpoint saved --out out";
    let said = run(root, 1, &format!("{line} --stop-after 1"))?;
    assert!(
        said.contains("nothing was exported to out") && said.contains("--steps 1"),
        "{said}"
    );
    run(root, 1, &format!("{line} --steps 1"))?;
    assert!(root.join("out/model.safetensors").exists());
    Ok(())
}
