//! Normalises the bytes of images on the device.

use candle_core::{DType, Device, Result, Tensor};

/// Turns the bytes in a batch of images into a model's input.
#[derive(Clone, Debug)]
pub struct Normalizer {
    /// A channel's byte is normalised as `byte * scale + offset`.
    scale: Tensor,
    offset: Tensor,
    dtype: DType,
}

impl Normalizer {
    pub(super) fn new(
        mean: [f64; 3],
        std: [f64; 3],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let mean = mean.map(|mean| mean as f32);
        let std = std.map(|std| std as f32);
        let scale = std.map(|std| 1.0 / (255.0 * std));
        let offset = [0, 1, 2].map(|channel| -mean[channel] / std[channel]);
        Ok(Self {
            scale: Tensor::new(&scale, device)?,
            offset: Tensor::new(&offset, device)?,
            dtype,
        })
    }

    /// Takes bytes `[rows, size, size, 3]`, and gives `[rows, 3, size, size]`. The channels stay
    /// last in memory, which is the layout that the convolutions take.
    pub fn forward(&self, bytes: &Tensor) -> Result<Tensor> {
        bytes
            .to_dtype(DType::F32)?
            .broadcast_mul(&self.scale)?
            .broadcast_add(&self.offset)?
            .to_dtype(self.dtype)?
            .permute((0, 3, 1, 2))
    }
}
