//! The subcommands `dpo`, `kto`, `reward`, `grpo` and `generate`, on a tiny random model.

use crate::command::{column, failure, losses, run};
use crate::command_finetune::model_folder;
use crate::support::*;
use anyhow::Result;
use candle_apex::checkpoint::Manager;
use serde_json::{Value, json};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const FLAGS: &str = "--model . --batch-size 4 --steps 4 --lr 0.01 --metrics log";
const GRPO: &str = "grpo --data prompts.jsonl --max-new-tokens 5 --group-size 3";

/// It keeps what it reads, and rewards the length of each line.
const LENGTHS: &str =
    r#"while read -r line; do printf '%s\n' "$line" >> seen; echo "${#line}"; done"#;

fn write_program(path: &Path, script: &str) -> Result<()> {
    std::fs::write(path, format!("#!/bin/sh\n{script}\n"))?;
    Ok(std::fs::set_permissions(
        path,
        PermissionsExt::from_mode(0o755),
    )?)
}

/// The tiny model's folder, with data in each form and a reward program.
fn folder() -> Result<tempfile::TempDir> {
    let (folder, _) = model_folder()?;
    let mut pairs = String::new();
    let mut prompts = String::new();
    for words in 1..10 {
        let prompt = json!([{"role": "user", "content": "a ".repeat(words)}]);
        pairs += &format!(
            "{}\n",
            json!({"prompt": prompt, "chosen": "the", "rejected": "b c"})
        );
        prompts += &format!(
            "{}\n",
            json!({"prompt": prompt, "words": words, "note": "$(x)\n\"'"})
        );
    }
    std::fs::write(folder.path().join("pairs.jsonl"), pairs)?;
    std::fs::write(folder.path().join("prompts.jsonl"), prompts)?;
    write_program(&folder.path().join("lengths"), LENGTHS)?;
    Ok(folder)
}

fn json_lines(text: &str) -> Result<Vec<Value>> {
    text.lines()
        .map(|line| Ok(serde_json::from_str(line)?))
        .collect()
}

#[test]
fn each_is_the_same_however_it_is_spread_and_resumed() -> Result<()> {
    let grpo = format!("{GRPO} --reward lengths --beta 0.1");
    for subcommand in [
        "dpo --data pairs.jsonl",
        "kto --data pairs.jsonl",
        "reward --data pairs.jsonl",
        &grpo,
    ] {
        for adapters in ["", "--lora 2"] {
            let folder = folder()?;
            let go = |ranks, flags: &str| {
                run(
                    folder.path(),
                    ranks,
                    &format!("{subcommand} {FLAGS} {adapters} {flags}"),
                )?;
                losses(&folder.path().join("log"))
            };
            let expected = go(1, "--out tuned")?;
            assert_ne!(expected[0], expected[3]);
            for flags in [
                "--micro-batches 2 --recompute",
                "--shard-weights",
                "--tensor-parallel 2",
            ] {
                let what = format!("{subcommand} {adapters} {flags}");
                assert_within(&go(2, flags)?, &expected, (2e-3, 1e-4), &what);
            }
            go(1, "--checkpoint saved --stop-after 2")?;
            assert_eq!(go(1, "--checkpoint saved")?, expected);
        }
    }
    Ok(())
}

#[test]
fn both_ratings_of_a_pair_are_held_out_together() -> Result<()> {
    let said = run(
        folder()?.path(),
        1,
        &format!("kto --data pairs.jsonl {FLAGS}"),
    )?;
    assert!(said.contains("16 examples, and 2 held out"), "{said}");
    Ok(())
}

#[test]
fn dpo_keeps_to_the_adapter_that_it_starts_from() -> Result<()> {
    let folder = folder()?;
    let root = folder.path();
    run(
        root,
        1,
        &format!("finetune --chat chats.jsonl --context 64 {FLAGS} --lora 2 --out first"),
    )?;
    for model in ["--adapter first", "--lora 2 --quantize nf4", ""] {
        let said = run(root, 1, &format!("dpo --data pairs.jsonl {FLAGS} {model}"))?;
        assert!(said.contains("of the pretrained model 0.6931"), "{said}");
        let losses = losses(&root.join("log"))?;
        assert_within(&losses[..1], &[2f64.ln()], (1e-5, 0.0), "the first loss");
        assert!(losses[3] < losses[0], "{losses:?}");
    }
    Ok(())
}

#[test]
fn a_reward_model_is_exported_as_a_classifier_and_can_be_trained_on() -> Result<()> {
    let folder = folder()?;
    let root = folder.path();
    let flags = "--data pairs.jsonl --steps 3 --lr 0.01 --out-dtype f32";
    let said = run(
        root,
        1,
        &format!("reward --model . {flags} --lora 2 --merge --out scorer"),
    )?;
    let config: Value = serde_json::from_slice(&std::fs::read(root.join("scorer/config.json"))?)?;
    assert_eq!(
        config["architectures"],
        json!(["Gemma3TextForSequenceClassification"])
    );
    assert_eq!(config["id2label"], json!({"0": "LABEL_0"}));

    let trained = said
        .lines()
        .find_map(|line| line.strip_prefix("validation loss 0."));
    let expected = format!("pretrained model 0.{}", trained.expect("a validation loss"));
    for model in ["scorer", "scorer/adapter"] {
        let said = run(
            root,
            1,
            &format!("reward --model {model} --data pairs.jsonl --steps 1"),
        )?;
        assert!(said.contains(&expected[..22]), "{expected}\n{said}");
        let said = failure(root, &format!("generate --model {model} --prompt a"))?;
        assert!(said.contains("as a reward model does"), "{said}");
    }
    Ok(())
}

#[test]
fn the_reward_program_gets_each_sample_once_and_its_mean_is_logged() -> Result<()> {
    let folder = folder()?;
    let root = folder.path();
    write_program(
        &root.join("a;b"),
        &format!("echo start >> starts; {LENGTHS}"),
    )?;
    run(
        root,
        1,
        &format!("{GRPO} {FLAGS} --reward a;b --eval-fraction 0 --checkpoint saved --save-every 1"),
    )?;
    assert_eq!(std::fs::read_to_string(root.join("starts"))?, "start\n");

    let seen = std::fs::read_to_string(root.join("seen"))?;
    for row in json_lines(&seen)? {
        let words = row["words"].as_u64().expect("a count") as usize;
        assert_eq!(row["prompt"][0]["content"], "a ".repeat(words));
        assert_eq!(row["note"], "$(x)\n\"'");
        assert!(row["completion"].is_string());
    }
    assert_eq!(seen.lines().count(), 4 * 4 * 3);

    write_program(
        &root.join("counts"),
        "n=0; while read -r line; do n=$((n + 1)); echo $n; done",
    )?;
    run(
        root,
        1,
        &format!("{GRPO} {FLAGS} --reward counts --eval-fraction 0 --micro-batches 3"),
    )?;
    assert_exact(
        &column(&root.join("log"), "reward")?,
        &[6.5, 18.5, 30.5, 42.5],
    );
    Ok(())
}

#[test]
fn a_reward_program_that_fails_ends_the_run_after_a_save() -> Result<()> {
    for (fault, words) in [
        ("exit 3", "exit status: 3"),
        ("sleep 600", "no number within 1 s"),
        ("echo nan", "\"nan\", which is not a finite number"),
        ("echo", "\"\", which is not a finite number"),
        ("echo 1e300", "a reward is 1e300"),
        ("yes | tr -d '\\n'", "not a finite number"),
    ] {
        let folder = folder()?;
        let root = folder.path();
        let script = format!(
            "n=0; while read -r line; do n=$((n + 1)); if [ $n = 30 ]; then {fault}; else echo $n; fi; done"
        );
        write_program(&root.join("faulty"), &script)?;
        let flags = "--reward faulty --reward-timeout 1 --eval-fraction 0 --checkpoint saved";
        let said = failure(root, &format!("{GRPO} {FLAGS} {flags}"))?;
        assert!(
            said.contains(words) && said.contains("step 2 was saved"),
            "{said}"
        );
        assert_eq!(Manager::open(root.join("saved"), 1)?.steps()?, [2]);
    }
    Ok(())
}

#[test]
fn bad_flags_are_refused_by_name() -> Result<()> {
    let folder = folder()?;
    let root = folder.path();
    write_program(
        &root.join("twice"),
        "while read -r line; do echo 1; echo 2; done",
    )?;
    write_program(
        &root.join("banner"),
        "echo 0; while read -r line; do sleep 0.05; echo 1; done",
    )?;
    std::fs::write(root.join("trl.yaml"), "per_device_train_batch_size: 8\n")?;
    for (line, words) in [
        (
            format!("{GRPO} --reward banner --eval-fraction 0"),
            "answers no sample",
        ),
        (format!("{GRPO} --reward twice"), "answers no sample"),
        (format!("{GRPO} --reward pairs.jsonl"), "chmod +x"),
        (
            format!("{GRPO} --reward lengths --temperature 0"),
            "--temperature is 0",
        ),
        (
            format!("{GRPO} --reward lengths --config trl.yaml"),
            "counts prompts",
        ),
        ("dpo".into(), "--data"),
        (
            "dpo --data chats.jsonl".into(),
            "needs `chosen` and `rejected`",
        ),
        ("dpo --data pairs.jsonl --beta nan".into(), "--beta is NaN"),
        ("dpo --data pairs.jsonl --dropout".into(), "--dropout"),
        (
            "kto --data pairs.jsonl --balance-loss 0.1".into(),
            "has none",
        ),
        (
            "reward --data pairs.jsonl --out out --gguf f16".into(),
            "--gguf",
        ),
    ] {
        let said = failure(root, &format!("{line} {FLAGS}"))?;
        assert!(said.contains(words), "{said}");
    }
    Ok(())
}

#[test]
fn generate_answers_as_the_trained_model_does() -> Result<()> {
    let folder = folder()?;
    let root = folder.path();
    let training = "--chat chats.jsonl --context 64 --lora 2 --steps 6 --lr 0.01 --out-dtype f32";
    run(
        root,
        1,
        &format!("finetune --model . {training} --merge --out tuned"),
    )?;
    let answers = |flags: &str| {
        json_lines(&run(
            root,
            1,
            &format!("generate --json --max-new-tokens 6 {flags}"),
        )?)
    };

    let sampling = "--data prompts.jsonl --samples 2 --temperature 0.5";
    let expected = answers(&format!("--model tuned {sampling}"))?;
    assert_eq!(expected.len(), 18);
    assert_eq!(expected[3]["words"], 2);
    assert_eq!(
        answers(&format!(
            "--adapter tuned/adapter {sampling} --batch-size 1"
        ))?,
        expected
    );
    assert_ne!(answers(&format!("--model . {sampling}"))?, expected);
    assert_ne!(
        answers(&format!("--model tuned {sampling} --seed 1"))?,
        expected
    );

    let greedy = answers("--model tuned --prompt a --prompt -b --prompt a --quantize nf4")?;
    assert_eq!(greedy[0], greedy[2]);
    assert_eq!(greedy[1]["prompt"], "-b");
    assert!(failure(root, "generate --model . --prompt a --top-p 7")?.contains("top_p is 7"));
    Ok(())
}
