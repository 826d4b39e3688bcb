//! Makes batches of images, on all cores.
//!
//! A batch has the images as bytes `[rows, size, size, 3]`, which are a quarter as much to move to
//! the device as floats, and their classes as u32.

use super::crop::Crop;
use super::decode;
use super::samples::{Picture, Sample, Samples};
use crate::data::order::seeded;
use crate::data::{Batch, Dataset, Fingerprint, Request};
use crate::error::flatten;
use candle_core::{Device, Error, Result, Tensor, bail};
use image::RgbImage;
use rand::seq::SliceRandom;
use rayon::prelude::*;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

/// Reading all images for a fingerprint would take minutes.
const SAMPLED_IMAGES: usize = 64;

/// A part of each seed, which keeps the draws for an epoch's order apart from those for a crop.
enum Draw {
    Order,
    Crop,
}

/// What the two data sets share.
struct Decoder {
    samples: Arc<Samples>,
    crop: Crop,
    /// Decoding has its own pool, so that a step on the CPU never waits behind a batch.
    pool: rayon::ThreadPool,
}

impl Decoder {
    fn new(samples: Arc<Samples>, crop: Crop) -> Result<Self> {
        Ok(Self {
            samples,
            crop,
            pool: rayon::ThreadPoolBuilder::new()
                .build()
                .map_err(Error::wrap)?,
        })
    }

    /// A batch of the samples that can be read, and an error for each of the others. `crop` takes a
    /// sample's row and its picture.
    fn batch(
        &self,
        samples: &[&Sample],
        crop: impl Fn(usize, &Picture) -> anyhow::Result<RgbImage> + Sync,
    ) -> Result<(Batch, Vec<Error>)> {
        let decode_row = |row: usize| crop(row, &samples[row].picture);
        let rows = (0..samples.len()).into_par_iter().with_max_len(1);
        let images: Vec<_> = self.pool.install(|| rows.map(decode_row).collect());

        let size = self.crop.preprocessing.size;
        let mut pixels = Vec::with_capacity(samples.len() * size * size * 3);
        let mut classes = Vec::new();
        let mut failures = Vec::new();
        for (image, sample) in images.into_iter().zip(samples) {
            match image {
                Ok(image) => {
                    pixels.extend_from_slice(&image);
                    classes.push(sample.class);
                }
                Err(error) => failures.push(flatten(error)),
            }
        }
        let bytes = Tensor::from_vec(pixels, (classes.len(), size, size, 3), &Device::Cpu)?;
        let classes = Tensor::new(classes, &Device::Cpu)?;
        Ok((Batch::new([bytes, classes])?, failures))
    }
}

/// The training images of an [`ImageFolder`](super::ImageFolder).
///
/// A batch has bytes `[rows, size, size, 3]` for a [`Normalizer`](super::Normalizer), and classes.
pub struct TrainingImages {
    decoder: Decoder,
    order: Mutex<EpochOrder>,
    is_centred: bool,
}

/// The shuffled indexes of the latest epoch that a batch has needed.
#[derive(Default)]
struct EpochOrder {
    seed_and_epoch: Option<(u64, usize)>,
    indexes: Vec<usize>,
}

impl TrainingImages {
    pub(super) fn new(samples: Arc<Samples>, crop: Crop) -> Result<Self> {
        Ok(Self {
            decoder: Decoder::new(samples, crop)?,
            order: Mutex::default(),
            is_centred: false,
        })
    }

    /// Whether half of the images are mirrored. Turn it off for digits and letters.
    #[must_use]
    pub fn flips(mut self, flips: bool) -> Self {
        self.decoder.crop.flips = flips;
        self
    }

    /// Gives each image as a validation image is given: cropped at its centre, and never mirrored.
    #[must_use]
    pub fn centred(self) -> Self {
        Self {
            is_centred: true,
            ..self
        }
    }

    fn samples_of(&self, request: &Request) -> Vec<&Sample> {
        let mut order = self.order.lock().unwrap_or_else(PoisonError::into_inner);
        let mut samples = Vec::new();
        for position in request.positions() {
            let epoch = position / self.len();
            if order.seed_and_epoch != Some((request.seed, epoch)) {
                let mut rng = seeded(&[request.seed, Draw::Order as u64, epoch as u64]);
                order.indexes = (0..self.len()).collect();
                order.indexes.shuffle(&mut rng);
                order.seed_and_epoch = Some((request.seed, epoch));
            }
            let index = order.indexes[position % self.len()];
            samples.push(self.decoder.samples.training_sample(index));
        }
        samples
    }

    /// An image that is or was damaged has no checksum, so that the user may replace it.
    fn checksum(&self, path: &Path) -> Option<u32> {
        let was_damaged = self.decoder.samples.damage_log.images.contains(path);
        if was_damaged || decode::open(path).is_err() {
            return None;
        }
        Some(crc32fast::hash(&std::fs::read(path).ok()?))
    }
}

impl Dataset for TrainingImages {
    fn len(&self) -> usize {
        self.decoder.samples.train.len()
    }

    fn batch(&self, request: &Request) -> Result<Batch> {
        let decoder = &self.decoder;
        let first_position = request.positions().start;
        let (batch, mut failures) = decoder.batch(&self.samples_of(request), |row, picture| {
            let image = decoder.samples.decode_for_training(picture)?;
            if self.is_centred {
                return decoder.crop.centre(image);
            }
            let position = (first_position + row) as u64;
            let mut rng = seeded(&[request.seed, Draw::Crop as u64, position]);
            decoder.crop.random(image, &mut rng)
        })?;
        failures.pop().map_or(Ok(batch), Err)
    }

    fn describe(&self) -> String {
        let checksum = self.decoder.samples.checksum();
        format!("{} images (CRC {checksum:08x})", self.len())
    }

    fn fingerprint(&self) -> Result<Fingerprint> {
        let Decoder { samples, crop, .. } = &self.decoder;
        let mut fingerprint = Fingerprint::default();
        fingerprint.add_setting("the mirroring", crop.flips);
        if self.is_centred {
            fingerprint.add_setting("the crop", "centred");
        }
        for (key, value) in crop.preprocessing.timm_settings() {
            fingerprint.add_setting(format!("the preprocessing's {key}"), value);
        }

        // Images in memory are left out, since the description's checksum covers their pixels.
        let stride = self.len().div_ceil(SAMPLED_IMAGES);
        let mut names = Vec::new();
        let mut paths = Vec::new();
        for (index, sample) in samples.train.iter().enumerate().step_by(stride) {
            if let Picture::File(path) = &sample.picture {
                let class = &samples.classes[sample.class as usize];
                let file = path.file_name().unwrap_or_default().display();
                names.push(format!("training image {} ({file} of {class})", index + 1));
                paths.push(path);
            }
        }
        let checksums: Vec<_> = paths.par_iter().map(|path| self.checksum(path)).collect();
        for (name, checksum) in names.into_iter().zip(checksums) {
            fingerprint.add_samples(name, vec![checksum]);
        }
        Ok(fingerprint)
    }
}

/// The validation images of an [`ImageFolder`](super::ImageFolder), in batches of the same form as
/// those of [`TrainingImages`]. As a [`Dataset`], it fails on a damaged image.
pub struct ValidationImages(Decoder);

impl ValidationImages {
    pub(super) fn new(samples: Arc<Samples>, crop: Crop) -> Result<Self> {
        Decoder::new(samples, crop).map(Self)
    }

    /// A batch of those images at `indexes` that can be read, which may be none, and an error for
    /// each of the others.
    pub fn readable(
        &self,
        indexes: impl IntoIterator<Item = usize>,
    ) -> Result<(Batch, Vec<Error>)> {
        let mut samples = Vec::new();
        for index in indexes {
            let Some(sample) = self.0.samples.validation.get(index) else {
                bail!("image {index} was asked for, and there are {}", self.len());
            };
            samples.push(sample);
        }
        let centre = |_, picture: &Picture| self.0.crop.centre(picture.decode()?);
        self.0.batch(&samples, centre)
    }
}

impl Dataset for ValidationImages {
    fn len(&self) -> usize {
        self.0.samples.validation.len()
    }

    fn batch(&self, request: &Request) -> Result<Batch> {
        let (batch, mut failures) = self.readable(request.indexes())?;
        failures.pop().map_or(Ok(batch), Err)
    }
}

impl std::fmt::Debug for TrainingImages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "TrainingImages({})", self.len())
    }
}

impl std::fmt::Debug for ValidationImages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ValidationImages({})", self.len())
    }
}
