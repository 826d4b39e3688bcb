//! How a model's images are resized and normalised, as timm and transformers describe it. A setting
//! that would change the pixels is either followed or refused.

use super::normalizer::Normalizer;
use super::resize::Filter;
use crate::error::flatten;
use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];
const IMAGENET_SIZE: usize = 224;
const IMAGENET_CROP_PCT: f64 = 0.875;

/// From this size on, transformers' processor squashes the whole image and ignores `crop_pct`.
const TRANSFORMERS_SQUASHES_FROM: usize = 384;

/// Pillow's numbers for its filters, which transformers stores as `resample`.
const PILLOW_BILINEAR: u8 = 2;
const PILLOW_BICUBIC: u8 = 3;

/// How a model's images are resized, cropped and normalised.
#[derive(Clone, Copy, Debug)]
pub struct Preprocessing {
    /// The side of the square that the model takes, in pixels.
    pub(super) size: usize,
    /// The share of the resized image's side that the centre crop keeps.
    pub(super) crop_pct: f64,
    /// Whether an image is resized to a square, instead of keeping its proportions.
    pub(super) squashes: bool,
    pub(super) filter: Filter,
    /// The mean of red, green and blue, on a scale from 0 to 1.
    pub(super) mean: [f64; 3],
    /// Their standard deviation, on the same scale.
    pub(super) std: [f64; 3],
}

/// A mean or a standard deviation, which a file may give once for all channels.
#[derive(Deserialize)]
#[serde(untagged)]
enum Channels {
    Number(f64),
    One([f64; 1]),
    Each([f64; 3]),
}

impl Preprocessing {
    /// The largest side of a model's input.
    pub const MAX_SIZE: usize = 2048;

    /// An image with a side of up to this many pixels is shifted and not cropped, since a crop
    /// would lose too much.
    pub const SMALL_SIZE: usize = 64;

    /// For a model that is trained from scratch on squares of `size`, with ImageNet's statistics.
    pub fn new(size: usize) -> candle_core::Result<Self> {
        let preprocessing = Self {
            size,
            crop_pct: if size <= Self::SMALL_SIZE {
                1.0
            } else {
                IMAGENET_CROP_PCT
            },
            squashes: false,
            filter: Filter::Bilinear,
            mean: IMAGENET_MEAN,
            std: IMAGENET_STD,
        };
        preprocessing.check().map_err(flatten)?;
        Ok(preprocessing)
    }

    /// Follows timm's config.json, with timm's defaults. An `image_size` replaces the model's own.
    pub fn from_timm(config: &Value, image_size: Option<usize>) -> candle_core::Result<Self> {
        Self::read_timm(config, image_size).map_err(flatten)
    }

    /// Follows transformers' preprocessor_config.json, with the defaults of its ResNets' processor.
    /// An `image_size` replaces the model's own.
    pub fn from_transformers(
        processor: &Value,
        image_size: Option<usize>,
    ) -> candle_core::Result<Self> {
        Self::read_transformers(processor, image_size).map_err(flatten)
    }

    /// Follows the preprocessor_config.json of a ViT that takes squares of `image_size`. Its
    /// processor squashes the whole image to that square.
    pub fn from_vit(processor: &Value, image_size: usize) -> candle_core::Result<Self> {
        Self::read_vit(processor, image_size).map_err(flatten)
    }

    /// The side of the square that the model takes, in pixels.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Turns a batch's bytes into inputs of this dtype, on this device.
    pub fn normalizer(&self, dtype: DType, device: &Device) -> candle_core::Result<Normalizer> {
        Normalizer::new(self.mean, self.std, dtype, device)
    }

    fn read_timm(config: &Value, given_size: Option<usize>) -> Result<Self> {
        // Older files of timm have these settings at their top level.
        let settings = config.get("pretrained_cfg").unwrap_or(config);

        let default_shape = [3, IMAGENET_SIZE, IMAGENET_SIZE];
        let shape = setting(settings, "input_size", default_shape)?;
        let [channels, height, width] = shape;
        ensure!(
            channels == 3,
            "the input_size is {shape:?}; use a model with 3 channels"
        );
        ensure!(
            height == width || given_size.is_some(),
            "the input_size is {shape:?}, which is no square; give an `image_size`"
        );
        let squashes = match setting(settings, "crop_mode", "center".to_owned())?.as_str() {
            "center" => false,
            "squash" => true,
            other => bail!("the crop_mode is {other:?}; use \"center\" or \"squash\""),
        };
        let filter = match setting(settings, "interpolation", "bicubic".to_owned())?.as_str() {
            "bilinear" => Filter::Bilinear,
            "bicubic" => Filter::Bicubic,
            other => bail!("the interpolation is {other:?}; use \"bilinear\" or \"bicubic\""),
        };
        // Only a preset has the small stem, and it was trained on whole images.
        let has_small_stem = setting(config, "small_stem", false)?;
        let default_crop_pct = if has_small_stem {
            1.0
        } else {
            IMAGENET_CROP_PCT
        };

        let preprocessing = Self {
            size: given_size.unwrap_or(height),
            crop_pct: setting(settings, "crop_pct", default_crop_pct)?,
            squashes,
            filter,
            mean: by_channel(settings, "mean", IMAGENET_MEAN)?,
            std: by_channel(settings, "std", IMAGENET_STD)?,
        };
        preprocessing.check()?;
        Ok(preprocessing)
    }

    fn read_transformers(processor: &Value, given_size: Option<usize>) -> Result<Self> {
        check_processor(processor, "ConvNext")?;
        let size = match given_size {
            Some(size) => size,
            None => shortest_edge(processor)?,
        };
        let squashes = size >= TRANSFORMERS_SQUASHES_FROM;
        let mut crop_pct = 1.0;
        if !squashes {
            crop_pct = setting(processor, "crop_pct", IMAGENET_CROP_PCT)?;
        }
        let preprocessing = Self {
            crop_pct,
            squashes,
            ..Self::read_squashing(processor, size, PILLOW_BICUBIC)?
        };
        preprocessing.check()?;
        Ok(preprocessing)
    }

    fn read_vit(processor: &Value, size: usize) -> Result<Self> {
        check_processor(processor, "ViT")?;
        let given = &processor["size"];
        ensure!(
            given.is_null()
                || *given == json!(size)
                || *given == json!({"height": size, "width": size}),
            "the size is {given}; the model takes squares of {size}"
        );
        let preprocessing = Self::read_squashing(processor, size, PILLOW_BILINEAR)?;
        preprocessing.check()?;
        Ok(preprocessing)
    }

    /// The settings that transformers' processors share, for one that squashes the whole image.
    fn read_squashing(processor: &Value, size: usize, default_resample: u8) -> Result<Self> {
        let filter = match setting(processor, "resample", default_resample)? {
            PILLOW_BILINEAR => Filter::Bilinear,
            PILLOW_BICUBIC => Filter::Bicubic,
            other => bail!("resample is {other}; use 2 for bilinear, or 3 for bicubic"),
        };

        let mut mean = [0.0; 3];
        let mut std = [1.0; 3];
        if setting(processor, "do_normalize", true)? {
            mean = by_channel(processor, "image_mean", [0.5; 3])?;
            std = by_channel(processor, "image_std", [0.5; 3])?;
        }
        let mut rescale_factor = 1.0;
        if setting(processor, "do_rescale", true)? {
            rescale_factor = setting(processor, "rescale_factor", 1.0 / 255.0)?;
        }
        ensure!(
            rescale_factor > 0.0,
            "the rescale_factor is {rescale_factor}; it must be above 0"
        );
        // The file's mean and deviation are on a scale from 0 to this value.
        let white = 255.0 * rescale_factor;

        Ok(Self {
            size,
            crop_pct: 1.0,
            squashes: true,
            filter,
            mean: mean.map(|mean| mean / white),
            std: std.map(|std| std / white),
        })
    }

    fn check(&self) -> Result<()> {
        ensure!(
            (1..=Self::MAX_SIZE).contains(&self.size),
            "the image size is {}; give an `image_size` from 1 to {}",
            self.size,
            Self::MAX_SIZE
        );
        ensure!(
            (0.25..=1.0).contains(&self.crop_pct),
            "the crop_pct is {}; it must be from 0.25 to 1",
            self.crop_pct
        );
        ensure!(
            self.std.iter().all(|&std| std > 0.0),
            "the standard deviations are {:?}; each must be above 0",
            self.std
        );
        Ok(())
    }

    /// The settings under their names in timm's `pretrained_cfg`.
    pub fn timm_settings(&self) -> [(&'static str, Value); 6] {
        let crop_mode = if self.squashes { "squash" } else { "center" };
        let interpolation = match self.filter {
            Filter::Bilinear => "bilinear",
            Filter::Bicubic => "bicubic",
        };
        [
            ("input_size", json!([3, self.size, self.size])),
            ("crop_pct", json!(self.crop_pct)),
            ("crop_mode", json!(crop_mode)),
            ("interpolation", json!(interpolation)),
            ("mean", json!(self.mean)),
            ("std", json!(self.std)),
        ]
    }
}

/// Refuses a processor whose steps differ from ours. Its class must begin with `family`.
fn check_processor(processor: &Value, family: &str) -> Result<()> {
    ensure!(processor.is_object(), "it must be a JSON object");
    for key in ["image_processor_type", "feature_extractor_type"] {
        let class = setting(processor, key, family.to_owned())?;
        ensure!(
            class.starts_with(family),
            "the {key} is {class:?}; use \"{family}ImageProcessor\", as such models of transformers do"
        );
    }
    for (key, supported) in [
        ("do_resize", true),
        ("do_center_crop", false),
        ("do_pad", false),
    ] {
        let given = setting(processor, key, supported)?;
        ensure!(
            given == supported,
            "{key} is {given}; set it to {supported}"
        );
    }
    Ok(())
}

fn shortest_edge(processor: &Value) -> Result<usize> {
    let size = &processor["size"];
    if size.is_null() {
        return Ok(TRANSFORMERS_SQUASHES_FROM);
    }
    let Some(side) = size.as_u64().or(size["shortest_edge"].as_u64()) else {
        bail!("the size is {size}, with no shortest_edge; give an `image_size`");
    };
    Ok(side.try_into()?)
}

fn by_channel(settings: &Value, key: &str, default: [f64; 3]) -> Result<[f64; 3]> {
    Ok(match setting(settings, key, Channels::Each(default))? {
        Channels::Number(value) | Channels::One([value]) => [value; 3],
        Channels::Each(values) => values,
    })
}

/// The value of `key`, or `default` if the config has none.
fn setting<T: DeserializeOwned>(config: &Value, key: &str, default: T) -> Result<T> {
    if config[key].is_null() {
        return Ok(default);
    }
    let unsupported = || {
        format!(
            "the model's {key} is {}, which is not supported",
            config[key]
        )
    };
    T::deserialize(&config[key]).with_context(unsupported)
}
