//! The images of a classifier's training and validation, with their classes.

use super::crop::Crop;
use super::datasets::{TrainingImages, ValidationImages};
use super::preprocessing::Preprocessing;
use super::samples::{Picture, Sample, Samples};
use super::{folders, idx};
use crate::error::flatten;
use candle_core::{Result, bail};
use image::RgbImage;
use std::path::Path;
use std::sync::Arc;

/// Labelled images to train and to validate on. Clones share them.
///
/// ```no_run
/// use candle_apex::data::{ImageFolder, Preprocessing};
///
/// let folder = ImageFolder::open("flowers", None)?;
/// let preprocessing = Preprocessing::new(224)?;
/// let training = folder.training(preprocessing)?;
/// let validation = folder.validation(preprocessing)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct ImageFolder(Arc<Samples>);

impl ImageFolder {
    /// Lists the PNGs and JPEGs in `train/CLASS` and `val/CLASS`, or reads the four IDX files of
    /// MNIST's format.
    ///
    /// Give the folder of the run's checkpoints, if it has one. A damaged training image is noted
    /// there, so that the run still resumes once that image has been removed.
    pub fn open(folder: impl AsRef<Path>, checkpoint: Option<&Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if !folder.is_dir() {
            bail!(
                "{} is not a folder; unpack it, if it is an archive",
                folder.display()
            );
        }
        let samples = match idx::read(folder).map_err(flatten)? {
            Some(samples) => samples,
            None => folders::list(folder, checkpoint).map_err(flatten)?,
        };
        let classes = samples.classes.len();
        if classes < 2 {
            bail!(
                "{} has images of {classes} classes; a classifier needs two",
                folder.display()
            );
        }
        Ok(Self(Arc::new(samples)))
    }

    /// Takes images that are in memory, each with the index of its class.
    pub fn from_images(
        classes: Vec<String>,
        training: Vec<(RgbImage, u32)>,
        validation: Vec<(RgbImage, u32)>,
    ) -> Result<Self> {
        let Some((first, _)) = training.first() else {
            bail!("ImageFolder::from_images: there is no training image; give at least one");
        };
        for (image, class) in training.iter().chain(&validation) {
            if *class as usize >= classes.len() || image.is_empty() {
                bail!(
                    "ImageFolder::from_images: an image of {:?} pixels has the class {class}; it \
                     needs a pixel, and a class below {}",
                    image.dimensions(),
                    classes.len()
                );
            }
        }
        let to_sample = |(image, class)| Sample {
            picture: Picture::Rgb(image),
            class,
        };
        Ok(Self(Arc::new(Samples {
            default_size: first.width().min(first.height()) as usize,
            classes,
            train: training.into_iter().map(to_sample).collect(),
            validation: validation.into_iter().map(to_sample).collect(),
            ..Samples::default()
        })))
    }

    /// The names of the classes, in the order of their indexes.
    pub fn classes(&self) -> &[String] {
        &self.0.classes
    }

    /// A side that suits the images: for files their median shorter side, from 32 to 224 pixels.
    pub fn typical_size(&self) -> usize {
        self.0.default_size
    }

    /// Lines to show the user, on files that were passed over or have been removed.
    pub fn notes(&self) -> &[String] {
        &self.0.notes
    }

    /// The files that the images come from.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let samples = self.0.train.iter().chain(&self.0.validation);
        let images = samples.filter_map(|sample| match &sample.picture {
            Picture::File(path) => Some(path),
            _ => None,
        });
        self.0
            .archives
            .iter()
            .chain(images)
            .map(|path| path.as_path())
    }

    /// The training images, each cropped and mirrored at random.
    pub fn training(&self, preprocessing: Preprocessing) -> Result<TrainingImages> {
        let crop = Crop {
            preprocessing,
            flips: true,
        };
        TrainingImages::new(self.0.clone(), crop)
    }

    /// The validation images, each cropped at its centre.
    pub fn validation(&self, preprocessing: Preprocessing) -> Result<ValidationImages> {
        let crop = Crop {
            preprocessing,
            flips: false,
        };
        ValidationImages::new(self.0.clone(), crop)
    }
}

impl std::fmt::Debug for ImageFolder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ImageFolder({} classes)", self.classes().len())
    }
}
