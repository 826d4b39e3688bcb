//! Recognises the exports that a run has written, which are the only ones that it may replace.
//!
//! The run lists the checksums of their weights in a file beside its checkpoints.

use anyhow::{Context, Result};
use candle_apex::checkpoint::Manager;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

const FILE_NAME: &str = "exports.txt";

/// A checksum covers this many blocks of each file, since reading a large model would take minutes.
const SAMPLED_BLOCKS: u64 = 256;
const BLOCK_BYTES: u64 = 4096;

/// Notes that the run in `checkpoint` has written the export in `out`.
pub fn record(checkpoint: &Path, out: &Path) -> Result<()> {
    let path = checkpoint.join(FILE_NAME);
    let append = || -> Result<()> {
        let mut file = File::options().append(true).create(true).open(&path)?;
        for checksum in checksums(out)? {
            writeln!(file, "{checksum}")?;
        }
        Ok(())
    };
    append().with_context(|| {
        format!(
            "the export is written, but cannot be noted in {}",
            path.display()
        )
    })
}

/// Whether the run in `checkpoint` has written all the weights in `out`.
pub fn contains(checkpoint: &Path, out: &Path) -> Result<bool> {
    let Ok(recorded) = fs::read_to_string(checkpoint.join(FILE_NAME)) else {
        return Ok(false);
    };
    // Without its checkpoints, the folder would start another run.
    if Manager::open(checkpoint, 1)?.steps()?.is_empty() {
        return Ok(false);
    }
    let found = checksums(out)?;
    let is_recorded = |checksum: &String| recorded.lines().any(|line| line == checksum);
    Ok(!found.is_empty() && found.iter().all(is_recorded))
}

/// Whether the file holds a model's or an adapter's weights, or a shard of them.
pub fn is_weights(name: &str) -> bool {
    let has_stem = ["model", "adapter_model", "pytorch_model"]
        .iter()
        .any(|stem| name.starts_with(stem));
    has_stem
        && [".safetensors", ".bin", ".gguf"]
            .iter()
            .any(|ending| name.ends_with(ending))
}

/// A line for each file of weights in `folder`, with its name and a checksum.
fn checksums(folder: &Path) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if is_weights(&name) && entry.path().is_file() {
            lines.push(format!("{name} {:08x}", sampled_checksum(&entry.path())?));
        }
    }
    Ok(lines)
}

fn sampled_checksum(path: &Path) -> Result<u32> {
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    let mut sample = len.to_le_bytes().to_vec();
    for block in 0..SAMPLED_BLOCKS {
        file.seek(SeekFrom::Start(len * block / SAMPLED_BLOCKS))?;
        (&file).take(BLOCK_BYTES).read_to_end(&mut sample)?;
    }
    Ok(crc32fast::hash(&sample))
}
