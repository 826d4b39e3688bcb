//! Makes batches of images, and normalises them on the device.

use super::crop::Crop;
use super::dataset::{Dataset, Picture, Sample};
use crate::common::data::{Data, EpochOrder, seeded, to_candle};
use anyhow::{Error, Result};
use candle_apex::data::{self, Batch, Request};
use candle_core::{DType, Device, Tensor};
use image::RgbImage;
use rayon::prelude::*;
use std::sync::{Mutex, PoisonError};

/// A part of each seed, which keeps the draws for an epoch's order apart from those for a crop.
enum Draw {
    Order,
    Crop,
}

/// Images that have been decoded and cropped.
#[derive(Default)]
struct Decoded {
    /// The bytes of each image in turn, with the channels last.
    pixels: Vec<u8>,
    classes: Vec<u32>,
    /// An error for each image that is left out.
    failures: Vec<Error>,
}

pub struct Loader {
    dataset: Dataset,
    crop: Crop,
    batch_size: usize,
    /// Decoding has its own pool, so that a step on the CPU never waits behind a batch.
    pool: rayon::ThreadPool,
    order: Mutex<EpochOrder>,
    /// A channel's byte is normalised as `byte * scale + offset`.
    scale: Tensor,
    offset: Tensor,
    dtype: DType,
}

impl Loader {
    pub fn new(
        dataset: Dataset,
        crop: Crop,
        batch_size: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let mean = crop.preprocessing.mean.map(|mean| mean as f32);
        let std = crop.preprocessing.std.map(|std| std as f32);
        let scale = std.map(|std| 1.0 / (255.0 * std));
        let offset = [0, 1, 2].map(|channel| -mean[channel] / std[channel]);
        Ok(Self {
            order: Mutex::new(EpochOrder::new(dataset.train.len())),
            dataset,
            crop,
            batch_size,
            pool: rayon::ThreadPoolBuilder::new().build()?,
            scale: Tensor::new(&scale, device)?,
            offset: Tensor::new(&offset, device)?,
            dtype,
        })
    }

    pub fn dataset(&self) -> &Dataset {
        &self.dataset
    }

    /// A model's input from a batch's bytes, which are a quarter as much to move to the device. The
    /// channels stay last in memory, which is the layout that the convolutions take.
    pub fn normalized(&self, bytes: &Tensor) -> candle_core::Result<Tensor> {
        bytes
            .to_dtype(DType::F32)?
            .broadcast_mul(&self.scale)?
            .broadcast_add(&self.offset)?
            .to_dtype(self.dtype)?
            .permute((0, 3, 1, 2))
    }

    /// One replica's share of the validation set, in batches no larger than its own in training.
    /// An image that cannot be read is left out, and `on_damage` gets its error.
    pub fn validation_batches(
        &self,
        replica: usize,
        replicas: usize,
        on_damage: impl Fn(Error),
    ) -> impl Iterator<Item = candle_core::Result<Batch>> {
        let all = self
            .dataset
            .validation
            .chunks(self.batch_size.div_ceil(replicas));
        // The replicas take the batches in turn.
        all.skip(replica)
            .step_by(replicas)
            .filter_map(move |samples| {
                let samples: Vec<&Sample> = samples.iter().collect();
                let mut decoded = self.decode(&samples, |_, picture| {
                    Ok(self.crop.centre(picture.decode()?))
                });
                decoded.failures.drain(..).for_each(&on_damage);
                if decoded.classes.is_empty() {
                    return None;
                }
                Some(self.to_batch(decoded))
            })
    }

    /// Decodes and crops the samples in parallel. `crop` takes a sample's row and its picture.
    fn decode(
        &self,
        samples: &[&Sample],
        crop: impl Fn(usize, &Picture) -> Result<RgbImage> + Sync,
    ) -> Decoded {
        let decode_row = |row: usize| crop(row, &samples[row].picture);
        let rows = (0..samples.len()).into_par_iter();
        let images: Vec<_> = self.pool.install(|| rows.map(decode_row).collect());

        let mut batch = Decoded::default();
        for (image, sample) in images.into_iter().zip(samples) {
            match image {
                Ok(image) => {
                    batch.pixels.extend_from_slice(&image);
                    batch.classes.push(sample.class);
                }
                Err(error) => batch.failures.push(error),
            }
        }
        batch
    }

    fn to_batch(&self, decoded: Decoded) -> candle_core::Result<Batch> {
        let size = self.crop.preprocessing.size;
        let shape = (decoded.classes.len(), size, size, 3);
        let bytes = Tensor::from_vec(decoded.pixels, shape, &Device::Cpu)?;
        let classes = Tensor::new(decoded.classes, &Device::Cpu)?;
        Batch::new([bytes, classes])
    }

    fn training_samples(&self, request: &Request) -> Vec<&Sample> {
        let rng_of_epoch = |epoch| seeded(&[request.seed, Draw::Order as u64, epoch]);
        let mut order = self.order.lock().unwrap_or_else(PoisonError::into_inner);
        let mut samples = Vec::new();
        for position in request.positions() {
            samples.push(
                self.dataset
                    .training_sample(order.index_at(position, rng_of_epoch)),
            );
        }
        samples
    }
}

impl Data for Loader {
    const UNIT: &str = "images";

    fn batch_size(&self) -> usize {
        self.batch_size
    }

    fn units_in_a_row(&self) -> usize {
        1
    }
}

impl data::Dataset for Loader {
    fn len(&self) -> usize {
        self.dataset.train.len()
    }

    fn describe(&self) -> String {
        let size = self.crop.preprocessing.size;
        let flag = if self.crop.flips { "" } else { " --no-flip" };
        format!(
            "--batch-size {} --image-size {size}{flag} and {} images (CRC {:08x})",
            self.batch_size,
            self.len(),
            self.dataset.checksum()
        )
    }

    fn batch(&self, request: &Request) -> candle_core::Result<Batch> {
        let first_position = request.positions().start;
        let mut decoded = self.decode(&self.training_samples(request), |row, picture| {
            let image = self.dataset.decode_for_training(picture)?;
            let position = (first_position + row) as u64;
            let mut rng = seeded(&[request.seed, Draw::Crop as u64, position]);
            Ok(self.crop.random(image, &mut rng))
        });
        match decoded.failures.pop() {
            Some(error) => Err(to_candle(error)),
            None => self.to_batch(decoded),
        }
    }
}
