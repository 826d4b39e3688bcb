//! `train` on files of tokens.

use crate::command::{losses, run};
use crate::support::*;
use anyhow::{Context, Result};
use std::path::Path;

/// Little-endian integers of this many `bytes`.
fn flat(tokens: &[u32], bytes: usize) -> Vec<u8> {
    tokens
        .iter()
        .flat_map(|&token| u64::from(token).to_le_bytes().into_iter().take(bytes))
        .collect()
}

fn llmc(tokens: &[u32], bytes: usize) -> Vec<u8> {
    let mut header = [0; 256];
    let [magic, version] = if bytes == 2 {
        [20_240_520, 1]
    } else {
        [20_240_801, 7]
    };
    header[..3].copy_from_slice(&[magic, version, tokens.len() as u32]);
    [flat(&header, 4), flat(tokens, bytes)].concat()
}

fn tokens(count: usize) -> Vec<u32> {
    noise(count, 1)
        .iter()
        .map(|x| (250.0 * (x + 1.0)) as u32)
        .collect()
}

const SMALL: &str = "--vocabulary 500 --precision f32 --context 8";

fn train(folder: &Path, flags: &str) -> Result<Vec<f64>> {
    run(folder, 1, &format!("train {SMALL} --metrics log {flags}"))?;
    losses(&folder.join("log"))
}

#[test]
fn a_run_is_the_same_in_any_format_and_however_it_is_spread_and_resumed() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let all = tokens(241);
    let folder = scratch.path();
    // The two parts overlap by one token, as windows do, so they have the whole file's windows.
    for (name, bytes) in [
        ("whole", llmc(&all, 2)),
        ("wide", llmc(&all, 4)),
        ("flat", flat(&all, 2)),
        ("first", flat(&all[..81], 4)),
        ("empty", Vec::new()),
        ("second", flat(&all[80..], 4)),
    ] {
        std::fs::write(folder.join(name), bytes)?;
    }
    let flags = "--steps 9 --batch-size 4";
    let whole = train(folder, &format!("{flags} --tokens whole"))?;
    for files in [
        "wide",
        "flat --token-type u16",
        "first empty second --token-type u32",
    ] {
        assert_eq!(
            train(folder, &format!("{flags} --tokens {files}"))?,
            whole,
            "{files}"
        );
    }
    train(
        folder,
        &format!("{flags} --tokens whole --checkpoint exact --stop-after 4"),
    )?;
    assert_eq!(
        train(folder, &format!("{flags} --tokens wide --checkpoint exact"))?,
        whole
    );

    let flags = format!("{SMALL} {flags} --tokens whole --metrics parts --checkpoint saved");
    run(folder, 2, &format!("train {flags} --stop-after 3"))?;
    run(folder, 1, &format!("pipeline {flags} --stop-after 6"))?;
    let last = run(
        folder,
        1,
        &format!("train {flags} --recompute --micro-batches 2 --peak-tflops 0.001"),
    )?;
    assert_within(
        &losses(&folder.join("parts"))?,
        &whole,
        (1e-5, 0.0),
        "losses",
    );

    // Two blocks with 12·96² weights and attention over 8 tokens, and the output layer.
    let flops = 6.0 * f64::from(2 * (12 * 96 * 96 + 96 * 8) + 96 * 500);
    let line = last
        .lines()
        .find(|line| line.starts_with("step 9/9"))
        .context("no progress")?;
    let numbers = Vec::from_iter(
        line.split([' ', '%'])
            .filter_map(|word| word.parse::<f64>().ok()),
    );
    assert_within(
        &numbers[2..],
        &[100.0 * numbers[1] * flops / 1e9],
        (0.0, 0.2),
        line,
    );

    std::fs::write(folder.join("whole"), llmc(&[&all[1..], &[7]].concat(), 2))?;
    let error = run(folder, 1, &format!("train {flags}"))
        .err()
        .context("it resumed on other tokens")?;
    assert!(
        error.to_string().contains("241 tokens in 1 files"),
        "{error}"
    );
    Ok(())
}

#[test]
fn an_epoch_has_each_window_once() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("tokens"), llmc(&tokens(8 * 21 + 5), 2))?;
    // The weights stay as they are, so a window is known by its loss. Two of the 21 are held out.
    let seen = train(
        folder.path(),
        "--tokens tokens --steps 38 --batch-size 1 --lr 0",
    )?;
    let mut first = seen[..19].to_vec();
    let mut second = seen[19..].to_vec();
    assert_ne!(first, second);
    first.sort_by(f64::total_cmp);
    second.sort_by(f64::total_cmp);
    assert_eq!(first, second);
    assert!(first.is_sorted_by(|a, b| a < b), "{first:?}");
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_file_may_be_larger_than_memory() -> Result<()> {
    let folder = tempfile::tempdir()?;
    // A sparse file, which takes no room.
    std::fs::File::create(folder.path().join("zeros"))?.set_len(1 << 40)?;
    let losses = train(
        folder.path(),
        "--tokens zeros --token-type u16 --steps 5 --batch-size 2",
    )?;
    assert!(losses[4] < losses[0], "{losses:?}");
    Ok(())
}

#[test]
fn a_file_that_would_be_misread_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let all = tokens(200);
    let mut late = vec![1; 40_000];
    late[20_000] = 500;
    for (bytes, flags, words) in [
        (flat(&all, 2), "", "set --token-type"),
        (flat(&all, 2), "--token-type u32", "check --token-type"),
        (flat(&all, 4), "--token-type u16", "wider than u16"),
        (flat(&all, 8), "--token-type u16", "wider than u16"),
        (flat(&all, 8), "--token-type u32", "wider than u32"),
        (flat(&all, 2)[1..].into(), "--token-type u16", "399 bytes"),
        (llmc(&all, 2), "--token-type u32", "header says u16"),
        (llmc(&all, 2)[..1200].into(), "", "counts 200 tokens"),
        (llmc(&all, 2)[..6].into(), "", "within its header"),
        (llmc(&all[..16], 2), "", "smaller --context"),
        (llmc(&[1, 2, 777], 4), "", "token 2 is 777"),
        (llmc(&late, 2), "--batch-size 4500", "token 20000 is 500"),
        (
            [b"\x93NUMPY", &flat(&all, 2)[..]].concat(),
            "--token-type u16",
            "tofile",
        ),
        (
            "\u{feff}12 “34” 56\n".repeat(100).into(),
            "--token-type u16",
            "it is text",
        ),
        (
            llmc(&all, 2),
            "--plot bad",
            "would overwrite the --tokens file",
        ),
    ] {
        std::fs::write(folder.path().join("bad"), bytes)?;
        let error = train(folder.path(), &format!("--steps 1 --tokens bad {flags}"))
            .err()
            .context(words)?;
        assert!(error.to_string().contains(words), "{words}: {error}");
    }
    Ok(())
}

#[test]
fn a_resume_on_changed_tokens_is_refused_but_a_bad_token_may_be_corrected() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    let flags = "--tokens tokens --steps 4 --batch-size 1 --checkpoint saved";
    let mut all = tokens(200_000);
    all[100_000] = 500;
    std::fs::write(folder.join("tokens"), llmc(&all, 2))?;
    train(folder, &format!("{flags} --stop-after 1"))?;

    all[100_000] = 7;
    std::fs::write(folder.join("tokens"), llmc(&all, 2))?;
    train(folder, &format!("{flags} --stop-after 2"))?;

    all[20_000..180_000].reverse();
    std::fs::write(folder.join("tokens"), llmc(&all, 2))?;
    let error = train(folder, flags)
        .err()
        .context("it resumed on other tokens")?;
    assert!(
        error
            .to_string()
            .contains("token file 1 differs in 206 of 256"),
        "{error}"
    );
    Ok(())
}
