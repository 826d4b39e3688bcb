//! The flags of `finetune` for data, adapters, new tokens and exports, on a tiny random model.

use crate::command::{failure, losses, run};
use crate::command_finetune::{FLAGS, model_folder};
use crate::decoders::assert_near;
use anyhow::Result;
use candle_apex::checkpoint;
use candle_apex::hub::{ModelFiles, Tokenizer};
use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::path::Path;

const TEMPLATE: &str = "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}<|close|>{% endfor %}\
                        {% if add_generation_prompt %}<|open|>assistant:{% endif %}";

fn tensors(path: impl AsRef<Path>) -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(path, &Device::Cpu)?)
}

fn json_in(path: impl AsRef<Path>) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(path)?)?)
}

fn assert_says(said: &str, words: &[&str]) {
    for word in words {
        assert!(said.contains(word), "{word:?} is not in: {said}");
    }
}

/// The number that follows `words` in a run's output.
fn number_after(said: &str, words: &str) -> Result<f64> {
    let (_, rest) = said.rsplit_once(words).expect(words);
    Ok(rest.lines().next().unwrap_or_default().trim().parse()?)
}

#[test]
fn a_preview_marks_what_is_learned_and_writes_nothing() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    std::fs::write(
        root.join("a.csv"),
        "instruction,output\nwhy,the \u{1b}end\nbad\nq,A\n",
    )?;
    let line = "finetune --model . --data a.csv --preview 1 --out out --checkpoint saved";
    assert_says(
        &failure(root, line)?,
        &["row 3 of a.csv", "--skip-bad-rows"],
    );
    let said = run(root, 1, &format!("{line} --skip-bad-rows"))?;
    assert_says(
        &said,
        &["1 skipped as bad", "[ask] why [/ask]⟦ the \u{fffd}end</s>⟧"],
    );
    assert!(
        !said.contains("example 2") && !root.join("out").exists() && !root.join("saved").exists()
    );
    Ok(())
}

#[test]
fn whole_epochs_are_trained_and_all_that_is_held_out_is_evaluated() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    let row = |words: usize| {
        format!(
            "{}\n",
            json!({"instruction": "a", "output": "the ".repeat(words)})
        )
    };
    std::fs::write(root.join("a.jsonl"), row(12).repeat(100))?;
    let go = |flags: &str| {
        run(
            root,
            1,
            &format!("finetune --model . --data a.jsonl --context 32 --lora 2 {flags}"),
        )
    };
    assert_says(
        &go("--batch-size 7 --checkpoint saved --stop-after 1")?,
        &[
            "98 examples in 98 rows of 32 tokens, and 2 held out",
            "3 epochs in 42 steps of 7 rows",
        ],
    );
    assert_says(
        &go("--steps 1 --eval-fraction 0.07")?,
        &["93 examples", "7 held out"],
    );
    let said = go("--steps 1 --eval-fraction 0")?;
    assert!(
        said.contains("100 examples") && !said.contains("validation loss"),
        "{said}"
    );

    // The mean over all targets of two files lies between the files' own, by their numbers of targets.
    std::fs::write(root.join("short.jsonl"), row(1).repeat(45))?;
    std::fs::write(root.join("long.jsonl"), row(9).repeat(27))?;
    let loss_on = |files: &str| {
        number_after(
            &go(&format!("--steps 1 --eval-data {files}"))?,
            "of the pretrained model",
        )
    };
    let expected = (90.0 * loss_on("short.jsonl")? + 270.0 * loss_on("long.jsonl")?) / 360.0;
    assert!((loss_on("short.jsonl long.jsonl")? - expected).abs() < 2e-4);
    Ok(())
}

#[test]
fn new_tokens_are_learned_by_adapters_and_handed_on() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    std::fs::write(root.join("new.jinja"), TEMPLATE)?;
    std::fs::write(
        root.join("a.csv"),
        "instruction,output\n".to_owned() + &"a,the\n".repeat(9),
    )?;
    let data = "--data a.csv --context 32 --prompt a --lr 0.03";
    let new = "--chat-template new.jinja --special-tokens <|open|> <|close|>";
    let first = run(
        root,
        1,
        &format!(
            "finetune --model . {data} {new} --lora 2 --steps 25 --merge --out out --out-dtype f32"
        ),
    )?;
    assert_says(
        &first,
        &[
            "embeddings of <|open|> <|close|>",
            "sample:\n<|open|>user:a<|close|><|open|>assistant:",
        ],
    );
    assert!(!first.contains("has not stopped"), "{first}");

    let out = root.join("out");
    assert_eq!(json_in(out.join("config.json"))?["vocab_size"], 402);
    assert_eq!(ModelFiles::from_folder(&out)?.stop_tokens()?, [401, 2]);
    assert_eq!(Tokenizer::from_folder(&out)?.encode("<|close|>")?, [401]);
    let config = json_in(out.join("adapter/adapter_config.json"))?;
    assert_eq!(
        config["trainable_token_indices"],
        json!({"model.embed_tokens": [400, 401]})
    );
    let table = &tensors(out.join("model.safetensors"))?["model.embed_tokens.weight"];
    let rows = &tensors(out.join("adapter/adapter_model.safetensors"))?["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"];
    assert_near(rows, &table.narrow(0, 400, 2)?, 1e-6, "the new rows");
    let source = tensors(root.join("model.safetensors"))?["model.embed_tokens.weight"]
        .to_dtype(DType::F32)?;
    assert_near(&table.narrow(0, 0, 400)?, &source, 0.0, "the other rows");

    // Each way to go on starts from the loss at which the first run has ended.
    let last = number_after(&first, "validation loss")?;
    for model in [
        "--model out",
        "--model out/adapter",
        "--adapter out/adapter",
        "--model . --adapter out/adapter",
    ] {
        let said = run(root, 1, &format!("finetune {model} {data} --steps 1"))?;
        assert!(
            (number_after(&said, "of the pretrained model")? - last).abs() < 2e-4,
            "{model}: {said}"
        );
    }
    assert_says(
        &failure(
            root,
            &format!("finetune --model out/adapter {data} --lora 4"),
        )?,
        &["has the rank 2"],
    );
    Ok(())
}

#[test]
fn a_base_model_gets_its_templates_rows_and_resumes_with_them() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    std::fs::write(
        root.join("generation_config.json"),
        r#"{"eos_token_id": 1}"#,
    )?;
    let line = format!("finetune --model . {FLAGS} --lora 2 --metrics log");
    assert_says(&run(root, 1, &line)?, &["embeddings of </s>"]);
    let expected = losses(&root.join("log"))?;
    run(
        root,
        1,
        &format!("{line} --checkpoint saved --stop-after 3"),
    )?;
    run(root, 1, &format!("{line} --checkpoint saved --out out"))?;
    assert_eq!(losses(&root.join("log"))?, expected);
    assert_eq!(
        json_in(root.join("out/generation_config.json"))?["eos_token_id"],
        json!([2, 1])
    );
    run(root, 2, &format!("{line} --shard-weights --recompute"))?;
    crate::support::assert_within(
        &losses(&root.join("log"))?,
        &expected,
        (1e-4, 0.0),
        "the losses",
    );
    assert!(!run(root, 1, &format!("{line} --token-rows never"))?.contains("embeddings of"));
    Ok(())
}

#[test]
fn adapters_on_nf4_merge_into_the_sources_weights_and_get_no_weight_decay() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    let line = format!(
        "finetune --model . {FLAGS} --lora 2 --lora-targets q_proj --quantize nf4 --merge --out-dtype f32"
    );
    run(root, 1, &format!("{line} --out out"))?;
    let adapter = tensors(root.join("out/adapter/adapter_model.safetensors"))?;
    let merged = tensors(root.join("out/model.safetensors"))?;
    for (name, source) in tensors(root.join("model.safetensors"))? {
        let factor = |part: &str| {
            adapter.get(&format!(
                "base_model.model.{}",
                name.replace("weight", part)
            ))
        };
        let mut expected = source.to_dtype(DType::F32)?;
        if let Some((a, b)) = factor("lora_A.weight").zip(factor("lora_B.weight")) {
            expected = (expected + (b.matmul(a)? * 2.0)?)?;
        }
        assert_near(&merged[&name], &expected, 1e-6, &name);
    }
    run(root, 1, &format!("{line} --out undecayed --weight-decay 0"))?;
    let bytes = |out: &str| std::fs::read(root.join(out).join("model.safetensors"));
    assert!(bytes("out")? == bytes("undecayed")?);
    Ok(())
}

/// `tests/against_llama_cpp.py` runs such files.
#[test]
fn a_gguf_file_has_the_merged_weights_and_the_stop_token() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    let line = format!("finetune --model . {FLAGS} --lora 2 --merge --out-dtype f32");
    for (kind, tolerance) in [
        ("bf16", 4e-3),
        ("f16", 5e-4),
        ("q8_0", 1e-2),
        ("Q4_K_M", 0.1),
    ] {
        run(root, 1, &format!("{line} --gguf {kind} --out {kind}"))?;
        let mut file = std::fs::File::open(root.join(kind).join("model.gguf"))?;
        let content = Content::read(&mut file)?;
        assert_eq!(
            content.metadata["general.architecture"].to_string()?,
            "gemma3"
        );
        assert_eq!(content.metadata["tokenizer.ggml.eos_token_id"].to_u32()?, 2);
        assert_eq!(
            content.metadata["tokenizer.ggml.tokens"].to_vec()?.len(),
            400
        );
        assert!(
            content.metadata["tokenizer.chat_template"]
                .to_string()?
                .contains("[ask]")
        );
        let merged = tensors(root.join(kind).join("model.safetensors"))?;
        assert_eq!(content.tensor_infos.len(), merged.len());
        let mut read = |name: &str| {
            content
                .tensor(&mut file, name, &Device::Cpu)?
                .dequantize(&Device::Cpu)
        };
        assert_near(
            &read("blk.1.ffn_up.weight")?,
            &merged["model.layers.1.mlp.up_proj.weight"],
            tolerance,
            kind,
        );
        assert_near(
            &read("output_norm.weight")?,
            &(&merged["model.norm.weight"] + 1.0)?,
            1e-6,
            kind,
        );
    }

    let mut config = json_in(root.join("config.json"))?;
    config["hidden_activation"] = "relu".into();
    std::fs::write(root.join("config.json"), config.to_string())?;
    let error = failure(root, &format!("{line} --gguf q8_0 --out refused"))?;
    assert!(
        error.contains("cannot be written as GGUF") && !error.contains("step 1/6"),
        "{error}"
    );
    Ok(())
}

/// The release a832357 wrote the fixture, with these flags and `--stop-after 3`.
#[test]
fn a_run_of_an_earlier_release_resumes_and_says_that_its_batches_differ() -> Result<()> {
    let (folder, _) = model_folder()?;
    let root = folder.path();
    // That release trained no token rows, so the run must go on without them.
    std::fs::write(
        root.join("generation_config.json"),
        r#"{"eos_token_id": 1}"#,
    )?;
    let saved = Path::new("tests/fixtures/finetune-v2.safetensors");
    let manager = checkpoint::Manager::open(root.join("saved"), 1)?;
    std::fs::create_dir_all(root.join("saved"))?;
    std::fs::copy(saved, manager.path(3))?;

    let line = format!("finetune --model . {FLAGS} --lora 2 --checkpoint saved");
    std::fs::write(
        root.join("other.jsonl"),
        r#"{"instruction": "a", "output": "b"}"#,
    )?;
    assert_says(
        &failure(root, &line.replace("chats.jsonl", "other.jsonl"))?,
        &["of a run with"],
    );
    assert_says(
        &run(root, 1, &format!("{line} --stop-after 4"))?,
        &[
            "earlier release, whose batches differ",
            "resuming after step 3",
        ],
    );
    let said = run(root, 1, &line)?;
    assert!(
        said.contains("resuming after step 4") && !said.contains("earlier release"),
        "{said}"
    );
    Ok(())
}
