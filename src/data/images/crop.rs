//! Cuts an image to the square that the model takes.

use super::preprocessing::Preprocessing;
use super::resize::{Region, resize};
use anyhow::Result;
use image::{RgbImage, imageops};
use rand::Rng;
use rand::rngs::StdRng;

/// An image whose sides differ by this factor counts as a strip.
const MAX_ASPECT_RATIO: u32 = 8;

#[derive(Clone, Copy)]
pub struct Crop {
    pub preprocessing: Preprocessing,
    /// Whether half of the training images are mirrored.
    pub flips: bool,
}

/// Where a crop lies along each axis, from 0 to 1.
#[derive(Clone, Copy)]
struct Position {
    x: f64,
    y: f64,
}

impl Crop {
    /// The centre crop, for validation. It resizes first and then crops, as timm and transformers
    /// do, so that an export scores the same there.
    pub fn centre(&self, image: RgbImage) -> Result<RgbImage> {
        let Preprocessing {
            size,
            crop_pct,
            squashes,
            filter,
            ..
        } = self.preprocessing;
        let size = size as u32;
        let resized_side = (f64::from(size) / crop_pct) as u32;
        let (width, height) = image.dimensions();
        if width == size && height == size && resized_side == size {
            return Ok(image);
        }

        let mut resized_width = resized_side;
        let mut resized_height = resized_side;
        if !squashes {
            let shorter = width.min(height);
            // A long strip would be huge once resized, so it is cropped first.
            if width.max(height) / shorter >= MAX_ASPECT_RATIO {
                return self.square(image, crop_pct, Position { x: 0.5, y: 0.5 });
            }
            let scale =
                |side| (u64::from(side) * u64::from(resized_side) / u64::from(shorter)) as u32;
            resized_width = scale(width);
            resized_height = scale(height);
        }
        let resized = resize(
            &image,
            Region::all_of(&image),
            [resized_width, resized_height],
            filter,
        )?;
        let left = (resized_width - size) / 2;
        let top = (resized_height - size) / 2;
        Ok(imageops::crop_imm(&resized, left, top, size, size).to_image())
    }

    /// A random crop, for training.
    pub fn random(&self, image: RgbImage, rng: &mut StdRng) -> Result<RgbImage> {
        let position = Position {
            x: rng.random(),
            y: rng.random(),
        };
        let mut crop = if self.preprocessing.size <= Preprocessing::SMALL_SIZE {
            let square = self.square(image, self.preprocessing.crop_pct, position)?;
            self.shift(&square, rng)
        } else {
            let share_of_area: f64 = rng.random_range(0.35..1.0);
            self.square(image, share_of_area.sqrt(), position)?
        };
        if rng.random() && self.flips {
            imageops::flip_horizontal_in_place(&mut crop);
        }
        Ok(crop)
    }

    /// Shifts the image by up to a twelfth of its side along each axis, and pads it with black.
    fn shift(&self, image: &RgbImage, rng: &mut StdRng) -> RgbImage {
        let reach = self.preprocessing.size as i64 / 12;
        let right = rng.random_range(-reach..=reach);
        let down = rng.random_range(-reach..=reach);
        let mut shifted = RgbImage::new(image.width(), image.height());
        imageops::replace(&mut shifted, image, right, down);
        shifted
    }

    /// Cuts out a square whose side is this `share` of the image's shorter side, and resizes it. A
    /// model that squashes its images gets that share of each side instead.
    fn square(&self, image: RgbImage, share: f64, position: Position) -> Result<RgbImage> {
        let (width, height) = image.dimensions();
        let size = self.preprocessing.size as u32;
        let mut cut_width = (f64::from(width) * share).ceil() as u32;
        let mut cut_height = (f64::from(height) * share).ceil() as u32;
        if !self.preprocessing.squashes {
            cut_width = cut_width.min(cut_height);
            cut_height = cut_width;
        }
        if width == size && height == size && cut_width == size {
            return Ok(image);
        }
        let region = Region {
            left: (f64::from(width - cut_width) * position.x).round() as u32,
            top: (f64::from(height - cut_height) * position.y).round() as u32,
            width: cut_width,
            height: cut_height,
        };
        resize(&image, region, [size, size], self.preprocessing.filter)
    }
}
