//! Reads from a checkpoint what must be known before the model is built.

use super::args::Args;
use super::dataset::Dataset;
use crate::common::data::Data;
use anyhow::Result;
use candle_apex::checkpoint::{self, Manager, Stateful};
use std::path::Path;

/// A run's flags have this if its adapters train token rows.
pub const TOKEN_ROWS_FLAG: &str = "--token-rows always";

pub struct SavedRun {
    /// The saved run's flags and data, as the trainer describes them.
    recipe: String,
    /// Whether the latest checkpoint is of a release that saved no fingerprint.
    pub is_of_earlier_release: bool,
}

impl SavedRun {
    /// Returns `None` if there is no run to resume. The trainer has the errors for a bad folder.
    pub fn find(args: &Args) -> Option<Self> {
        let folder = args
            .run
            .checkpoint
            .as_ref()
            .filter(|folder| folder.is_dir())?;
        let manager = Manager::open(folder, 1).ok()?;
        let latest = manager.steps().ok()?.pop()?;
        let mut recipe = String::new();
        let mut fingerprint = String::new();
        let mut parts: [(&str, &mut dyn Stateful); 2] =
            [("recipe", &mut recipe), ("fingerprint", &mut fingerprint)];
        checkpoint::load_partial(manager.path(latest), &mut parts).ok()?;
        Some(Self {
            recipe,
            is_of_earlier_release: fingerprint.is_empty(),
        })
    }

    pub fn has_token_rows(&self) -> bool {
        self.recipe.contains(TOKEN_ROWS_FLAG)
    }

    /// An earlier release described its data by rows that are now made differently. Returns that
    /// description, if it is of the same batch size and file.
    pub fn earlier_description(&self, args: &Args, data: &Dataset) -> Result<Option<String>> {
        let mut start = format!("--batch-size {} --context ", data.batch_size());
        if let Some(context) = args.text.context {
            start += &format!("{context} ");
        }
        let Some(description) = self.recipe.rfind(&start).map(|at| &self.recipe[at..]) else {
            return Ok(None);
        };
        let is_same = match args.data.chat.as_ref().or(args.data.data.first()) {
            Some(path) if path.is_file() => {
                description.ends_with(&format!("chats (CRC {:08x})", checksum(path)?))
            }
            Some(_) => description.contains(" chats (CRC "),
            // A text was known by its tokens, which may now differ.
            None => description.contains(" and a text of "),
        };
        Ok(is_same.then(|| description.into()))
    }
}

fn checksum(path: &Path) -> Result<u32> {
    let mut writer = flate2::CrcWriter::new(std::io::sink());
    std::io::copy(&mut std::fs::File::open(path)?, &mut writer)?;
    Ok(writer.crc().sum())
}
