//! The images of a run.

use crate::common::data::Data;
use anyhow::Result;
use candle_apex::data::{
    Batch, Dataset, Fingerprint, ImageFolder, Normalizer, Preprocessing, Request, TrainingImages,
    ValidationImages,
};
use candle_core::{DType, Device};

pub struct Images {
    pub training: TrainingImages,
    pub validation: ValidationImages,
    pub normalizer: Normalizer,
    pub batch_size: usize,
    /// The flags that shape an image, which a resumed run must share.
    flags: String,
}

impl Images {
    /// The `batch_size` is still to be set.
    pub fn new(
        folder: &ImageFolder,
        preprocessing: Preprocessing,
        flips: bool,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let flip_flag = if flips { "" } else { " --no-flip" };
        Ok(Self {
            training: folder.training(preprocessing)?.flips(flips),
            validation: folder.validation(preprocessing)?,
            normalizer: preprocessing.normalizer(dtype, device)?,
            batch_size: 0,
            flags: format!("--image-size {}{flip_flag}", preprocessing.size()),
        })
    }
}

impl Data for Images {
    const UNIT: &str = "images";

    fn batch_size(&self) -> usize {
        self.batch_size
    }

    fn units_in_a_row(&self) -> usize {
        1
    }
}

impl Dataset for Images {
    fn len(&self) -> usize {
        self.training.len()
    }

    fn batch(&self, request: &Request) -> candle_core::Result<Batch> {
        self.training.batch(request)
    }

    fn describe(&self) -> String {
        let images = self.training.describe();
        format!(
            "--batch-size {} {} and {images}",
            self.batch_size, self.flags
        )
    }

    fn fingerprint(&self) -> candle_core::Result<Fingerprint> {
        self.training.fingerprint()
    }
}
