//! The `candle-apex` command as users run it.

use crate::jobs::free_port;
use crate::support::*;
use anyhow::{Context, Result, bail, ensure};
use candle_apex::checkpoint::Manager;
use std::path::Path;
use std::process::{Command, Stdio};

pub const COMMAND: &str = env!("CARGO_BIN_EXE_candle-apex");

/// Runs `ranks` processes in `folder`, and returns what they printed. RANK in a flag stands for the
/// rank.
pub fn run(folder: &Path, ranks: usize, line: &str) -> Result<String> {
    run_with(folder, ranks, line, |_, _| {})
}

/// Like [`run`], but `prepare` may change each rank's command first.
pub fn run_with(
    folder: &Path,
    ranks: usize,
    line: &str,
    prepare: impl Fn(usize, &mut Command),
) -> Result<String> {
    let port = free_port()?;
    let spawn = |rank: usize| {
        let mut command = Command::new(COMMAND);
        command
            .args(line.replace("RANK", &rank.to_string()).split_whitespace())
            .current_dir(folder)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        if ranks > 1 {
            command
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", ranks.to_string())
                .env("LOCAL_WORLD_SIZE", ranks.to_string())
                .env("MASTER_PORT", port.to_string());
        }
        prepare(rank, &mut command);
        Ok(command.spawn()?)
    };
    let mut text = String::new();
    let mut passed = true;
    for child in (0..ranks).map(spawn).collect::<Result<Vec<_>>>()? {
        let output = child.wait_with_output()?;
        text += &String::from_utf8_lossy(&[output.stdout, output.stderr].concat());
        passed &= output.status.success();
    }
    ensure!(passed, "{text}");
    Ok(text)
}

/// Runs one process that has to fail, and returns what it printed.
pub fn failure(folder: &Path, line: &str) -> Result<String> {
    match run(folder, 1, line) {
        Ok(_) => bail!("{line} exited with 0"),
        Err(error) => Ok(error.to_string()),
    }
}

pub fn column(metrics: &Path, key: &str) -> Result<Vec<f64>> {
    let number = |line: &str| {
        serde_json::from_str::<serde_json::Value>(line)?[key]
            .as_f64()
            .context("no number")
    };
    std::fs::read_to_string(metrics)?
        .lines()
        .map(number)
        .collect()
}

pub fn losses(metrics: &Path) -> Result<Vec<f64>> {
    column(metrics, "loss")
}

#[test]
fn a_run_is_the_same_however_it_is_spread_and_resumed() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let flags = "--precision f32 --steps 9 --batch-size 8 --context 8";
    let whole = run(folder.path(), 1, &format!("train {flags} --metrics whole"))?;
    let flags = format!("{flags} --metrics parts --plot curve.svg --checkpoint saved");
    run(
        folder.path(),
        2,
        &format!("train {flags} --shard-optimizer --stop-after 3"),
    )?;
    run(
        folder.path(),
        1,
        &format!("pipeline {flags} --stop-after 6"),
    )?;
    let last = run(
        folder.path(),
        4,
        &format!("pipeline {flags} --schedule interleaved --shard-optimizer"),
    )?;
    assert_within(
        &losses(&folder.path().join("parts"))?,
        &losses(&folder.path().join("whole"))?,
        (1e-5, 0.0),
        "losses",
    );
    let validation = |text: &str| {
        Vec::from_iter(
            text.lines()
                .filter_map(|line| line.strip_prefix("validation loss ")?.parse().ok()),
        )
    };
    assert_within(
        &validation(&last),
        &validation(&whole),
        (1e-4, 0.0),
        "the validation loss, printed once",
    );

    let curve = std::fs::read_to_string(folder.path().join("curve.svg"))?;
    let points = curve
        .split("points=\"")
        .nth(1)
        .and_then(|rest| rest.split('"').next())
        .context("no curve")?;
    assert_eq!(points.split(' ').count(), 9);
    Ok(())
}

#[test]
fn a_run_is_the_same_however_its_weights_are_split() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let flags = "--precision f32 --steps 10 --batch-size 4 --context 8";
    run(folder.path(), 1, &format!("train {flags} --metrics whole"))?;
    let flags = format!("{flags} --metrics parts --checkpoint saved");
    run(
        folder.path(),
        2,
        &format!("train {flags} --shard-weights --save-every 1 --stop-after 3"),
    )?;
    run(
        folder.path(),
        3,
        &format!("train {flags} --tensor-parallel 3 --recompute --stop-after 5"),
    )?;
    run(
        folder.path(),
        4,
        &format!("pipeline {flags} --shard-weights --micro-batches 2 --stop-after 7"),
    )?;
    run(folder.path(), 1, &format!("train {flags} --stop-after 8"))?;
    assert!(
        run(
            folder.path(),
            6,
            &format!("pipeline {flags} --tensor-parallel 3")
        )?
        .contains("sample:")
    );
    let parts = losses(&folder.path().join("parts"))?;
    let whole = losses(&folder.path().join("whole"))?;
    assert_within(&parts, &whole, (1e-5, 0.0), "losses");
    for (ranks, words) in [(1, "--tensor-parallel does not fit"), (2, "3 heads")] {
        assert!(
            run(folder.path(), ranks, "train --tensor-parallel 2")
                .is_err_and(|error| error.to_string().contains(words))
        );
    }
    Ok(())
}

#[test]
fn a_resumed_run_keeps_its_rate_unless_a_flag_changes_it() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let flags = "--batch-size 2 --context 4 --checkpoint saved --metrics log";
    for more in [
        "--steps 100 --lr 0.5 --stop-after 1",
        "--lr 0.05 --stop-after 2",
        "--stop-after 3",
    ] {
        run(folder.path(), 1, &format!("train {flags} {more}"))?;
    }
    // The warm-up has five steps.
    assert_exact(
        &column(&folder.path().join("log"), "lr")?,
        &[0.1, 0.02, 0.03],
    );
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_signal_that_comes_twice_saves_and_nohup_holds() -> Result<()> {
    use std::io::BufRead;
    let folder = tempfile::tempdir()?;
    let mut train = Command::new("sh")
        .args([
            "-c",
            "trap '' HUP; exec \"$0\" train --steps 20000 --batch-size 2 --context 4 --checkpoint . --metrics log",
        ])
        .arg(COMMAND)
        .current_dir(&folder)
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = std::io::BufReader::new(train.stdout.take().context("a pipe")?)
        .lines()
        .map_while(Result::ok);
    while !folder.path().join("log").exists() {
        ensure!(train.try_wait()?.is_none(), "it ended early");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let signal = |names: &str| {
        let script = format!("for name in {names}; do kill -$name {}; done", train.id());
        Command::new("sh").args(["-c", &script]).status()
    };
    signal("HUP")?;
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert!(Manager::open(&folder, 1)?.steps()?.is_empty());
    signal("TERM TERM TERM")?;
    assert!(lines.any(|line| line.starts_with("saved and stopped")));
    assert_eq!(train.wait()?.code(), Some(130));
    assert_eq!(Manager::open(&folder, 1)?.steps()?.len(), 1);
    Ok(())
}

#[test]
fn every_optimizer_learns() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for choice in [
        "lamb",
        "sgd",
        "adagrad",
        "novograd",
        "muon",
        "adam --adam-state stochastic",
    ] {
        run(
            folder.path(),
            1,
            &format!(
                "train --steps 40 --batch-size 8 --context 8 --metrics log --optimizer {choice}"
            ),
        )?;
        let losses = losses(&folder.path().join("log"))?;
        assert!(losses[39] < losses[0] - 0.3, "{choice}: {losses:?}");
    }
    Ok(())
}

#[test]
fn bad_flags_are_named_and_the_doctor_finds_nothing() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("text"), "some words ".repeat(100))?;
    for (ranks, line, words) in [
        (
            3,
            "train --batch-size 8",
            "8 rows cannot be shared out to 3 replicas",
        ),
        (
            3,
            "pipeline --devices cpu,cpu",
            "3 ranks cannot form pipelines of 2 workers",
        ),
        (
            2,
            "train --seed RANK",
            "the ranks differ in their settings or data",
        ),
        #[cfg(target_os = "linux")]
        (
            1,
            "train --checkpoint /proc",
            "cannot write to --checkpoint",
        ),
        (2, "train --metrics no/such/file", "cannot write --metrics"),
        (
            1,
            "train --text text --plot text",
            "--plot would overwrite the --text file",
        ),
        (1, "train --plot log --metrics ./log", "the same file"),
        (
            1,
            "train --optimizer sgd --adam-state remainder",
            "--adam-state needs",
        ),
    ] {
        let error = run(folder.path(), ranks, line)
            .err()
            .context("it ran")?
            .to_string();
        assert!(error.contains(words), "{line}: {error}");
    }
    assert!(run(folder.path(), 1, "doctor")?.contains("no problem found"));
    Ok(())
}

#[cfg(unix)]
#[test]
fn the_doctor_says_how_to_get_nvcc() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    let bin = folder.path().join("bin");
    let report = |path: &Path| -> Result<String> {
        let mut doctor = Command::new(COMMAND);
        doctor.arg("doctor");
        Ok(String::from_utf8(
            doctor
                .env("PATH", path)
                .env("CUDA_HOME", root)
                .output()?
                .stdout,
        )?)
    };
    let without = report(root)?;
    assert!(
        without.contains("nvcc: not on PATH, so `--features cuda` cannot be built here; "),
        "{without}"
    );

    // Written by another process: a file that this one has open while another test forks cannot be
    // run.
    let install = "mkdir bin && printf '#!/bin/sh\\necho release 12.4, V12.4.131' > bin/nvcc && chmod +x bin/nvcc";
    ensure!(
        Command::new("sh")
            .args(["-c", install])
            .current_dir(root)
            .status()?
            .success()
    );
    assert!(report(root)?.contains(&format!("add {} to PATH", bin.display())));
    assert!(report(&bin)?.contains("nvcc: CUDA 12.4, on PATH"));
    Ok(())
}
