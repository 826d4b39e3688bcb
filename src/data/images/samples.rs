//! Labelled images, wherever they come from.

use super::damage::DamageLog;
use super::decode;
use anyhow::{Context, Result};
use image::RgbImage;
use std::path::PathBuf;

pub enum Picture {
    File(PathBuf),
    /// A damaged training image that was removed during the run.
    Removed(PathBuf),
    Gray(image::GrayImage),
    Rgb(RgbImage),
}

pub struct Sample {
    pub picture: Picture,
    pub class: u32,
}

#[derive(Default)]
pub struct Samples {
    pub classes: Vec<String>,
    pub train: Vec<Sample>,
    pub validation: Vec<Sample>,
    /// The side that the images are cut to, unless the program chooses another.
    pub default_size: usize,
    /// The IDX files that the images were read from.
    pub archives: Vec<PathBuf>,
    pub damage_log: DamageLog,
    /// Lines for the user, on files that were passed over or have been removed.
    pub notes: Vec<String>,
}

impl Picture {
    pub fn decode(&self) -> Result<RgbImage> {
        match self {
            Self::File(path) | Self::Removed(path) => decode::open(path)
                .with_context(|| format!("cannot read the image {}", path.display())),
            Self::Gray(gray) => Ok(image::buffer::ConvertBuffer::convert(gray)),
            Self::Rgb(image) => Ok(image.clone()),
        }
    }
}

impl Samples {
    /// The training sample at `index`. For a removed image, the next one stands in.
    pub fn training_sample(&self, index: usize) -> &Sample {
        let (earlier, later) = self.train.split_at(index);
        let mut candidates = later.iter().chain(earlier);
        let present = candidates.find(|sample| !matches!(sample.picture, Picture::Removed(_)));
        present.unwrap_or(&self.train[index])
    }

    /// Decodes a training image. A damaged one is logged, so that the run resumes without it.
    pub fn decode_for_training(&self, picture: &Picture) -> Result<RgbImage> {
        let error = match picture.decode() {
            Ok(image) => return Ok(image),
            Err(error) => error,
        };
        let fix = match self.log_damage(picture) {
            Ok(()) => "replace or remove it".into(),
            Err(cause) => {
                format!(
                    "replace it, since a removal could not be noted in `checkpoint` ({cause:#})"
                )
            }
        };
        Err(error.context(format!("a training image is not usable; {fix}")))
    }

    /// Logs `picture`, and all empty files too, since a user who is told of one removes them all.
    fn log_damage(&self, picture: &Picture) -> Result<()> {
        if let Picture::File(path) = picture {
            self.damage_log.add(path)?;
        }
        for sample in &self.train {
            if let Picture::File(path) = &sample.picture
                && path.metadata().is_ok_and(|metadata| metadata.len() == 0)
            {
                self.damage_log.add(path)?;
            }
        }
        Ok(())
    }

    /// A checksum of the classes and the training images. An image in a file counts by its name,
    /// and one in memory by its pixels.
    pub fn checksum(&self) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        crc.update(self.classes.join("/").as_bytes());
        for Sample { picture, class } in &self.train {
            crc.update(&class.to_le_bytes());
            crc.update(match picture {
                Picture::File(path) | Picture::Removed(path) => {
                    path.file_name().unwrap_or_default().as_encoded_bytes()
                }
                Picture::Gray(image) => image,
                Picture::Rgb(image) => image,
            });
        }
        crc.finalize()
    }
}
