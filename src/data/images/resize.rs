//! Resizes a part of an image, with Pillow's filters.

use anyhow::{Context, Result};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Bilinear,
    Bicubic,
}

/// A rectangle of an image, in pixels.
pub struct Region {
    pub left: u32,
    pub top: u32,
    pub width: u32,
    pub height: u32,
}

impl Region {
    pub fn all_of(image: &RgbImage) -> Self {
        Self {
            left: 0,
            top: 0,
            width: image.width(),
            height: image.height(),
        }
    }
}

pub fn resize(
    image: &RgbImage,
    region: Region,
    [width, height]: [u32; 2],
    filter: Filter,
) -> Result<RgbImage> {
    let filter = match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
    };
    let options = ResizeOptions::new()
        .resize_alg(ResizeAlg::Convolution(filter))
        .crop(
            region.left.into(),
            region.top.into(),
            region.width.into(),
            region.height.into(),
        );
    let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image)?;
    let mut pixels = vec![0; width as usize * height as usize * 3];
    let mut target = TypedImage::<U8x3>::from_buffer(width, height, &mut pixels)?;
    Resizer::new().resize_typed(&source, &mut target, &options)?;
    RgbImage::from_raw(width, height, pixels).context("a resized image is too short")
}
