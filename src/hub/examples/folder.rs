//! Chooses the data files in a folder.

use super::rows::extension_of;
use candle_core::{Result, bail};
use std::path::{Path, PathBuf};

const EXTENSIONS: [&str; 7] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "txt"];

/// The files that Hugging Face's `datasets` puts beside the data.
const NOT_DATA: [&str; 4] = [
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "state.json",
];

/// The files in the order of their names. Subfolders are not searched.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_data = EXTENSIONS.contains(&extension_of(&entry.path()).as_str());
        if is_data && !name.starts_with('.') && !NOT_DATA.contains(&name.as_str()) {
            files.push(entry.path());
        }
    }
    files.sort();
    // Beside files of rows, a plain text is a note about them.
    let is_prose = |file: &PathBuf| extension_of(file) == "txt";
    if !files.iter().all(is_prose) {
        files.retain(|file| !is_prose(file));
    }
    if files.is_empty() {
        bail!(
            "it has no file that ends in .{}; name the folder that does",
            EXTENSIONS.join(", .")
        );
    }
    let is_of_split = |file: &PathBuf, splits: &[&str]| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        splits.iter().any(|split| name.starts_with(split))
    };
    if files.iter().any(|file| is_of_split(file, &["train"]))
        && let Some(held_out) = files
            .iter()
            .find(|file| is_of_split(file, &["test", "val", "eval", "dev"]))
    {
        bail!(
            "it has both a split to train on and {}; name the files of one",
            held_out.display()
        );
    }
    Ok(files)
}
