//! Reads an image as a viewer shows it.

use super::jpeg;
use anyhow::{Result, ensure};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};
use std::io::Cursor;
use std::path::Path;

/// Each worker may hold several copies of an image, at up to 8 bytes a pixel.
const MAX_MEGAPIXELS: u64 = 64;

/// The image is turned upright, and anything transparent gets a white background.
pub fn open(path: &Path) -> Result<RgbImage> {
    decode(&std::fs::read(path)?)
}

fn decode(bytes: &[u8]) -> Result<RgbImage> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let is_jpeg = reader.format() == Some(ImageFormat::Jpeg);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    if is_jpeg {
        jpeg::check(bytes)?;
    }
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    if !image.color().has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colour @ .., alpha] = image[(x, y)].0.map(u32::from);
        Rgb(colour.map(|level| (255 - (255 - level) * alpha / 255) as u8))
    }))
}

/// Refuses an image by the size in its header, before any time or memory goes into its pixels.
pub fn check_size(width: u32, height: u32) -> Result<()> {
    ensure!(
        u64::from(width) * u64::from(height) <= MAX_MEGAPIXELS * 1_000_000,
        "it has {width}×{height} pixels, and the limit is {MAX_MEGAPIXELS} million; scale it down"
    );
    Ok(())
}
