//! Lists the damaged training images beside a run's checkpoints, so that the user may remove them.
//!
//! A run's batches follow from its list of images. So a removed image has to keep its place in that
//! list, and a resumed run learns of that place here.

use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

const FILE_NAME: &str = "damaged-images.jsonl";

#[derive(Default)]
pub struct DamageLog {
    /// A run without checkpoints has no file.
    file: Option<PathBuf>,
    /// The folder that holds the classes. The file's paths start there, so that the data may move.
    train_folder: PathBuf,
    /// The images that earlier processes have listed.
    pub images: BTreeSet<PathBuf>,
}

impl DamageLog {
    pub fn read(checkpoint: Option<&Path>, train_folder: &Path) -> Result<Self> {
        let file = checkpoint.map(|folder| folder.join(FILE_NAME));
        let mut images = BTreeSet::new();
        if let Some(file) = &file
            && file.is_file()
        {
            let text = fs::read_to_string(file)
                .with_context(|| format!("cannot read {}", file.display()))?;
            // A kill may have left an incomplete line.
            for relative in text.lines().flat_map(serde_json::from_str::<PathBuf>) {
                images.insert(train_folder.join(relative));
            }
        }
        Ok(Self {
            file,
            train_folder: train_folder.into(),
            images,
        })
    }

    pub fn add(&self, image: &Path) -> Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let line = serde_json::to_string(image.strip_prefix(&self.train_folder)?)?;
        match File::options().append(true).create(true).open(file) {
            Ok(mut file) => Ok(file.write_all(format!("{line}\n").as_bytes())?),
            // Without its folder there is no run to resume yet.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
