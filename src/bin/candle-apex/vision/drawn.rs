//! A small set of shapes on noisy backgrounds, for a run without data.

use crate::common::data::seeded;
use anyhow::Result;
use candle_apex::data::ImageFolder;
use image::{Rgb, RgbImage};
use rand::Rng;
use rand::rngs::StdRng;
use std::ops::Range;

const SIDE: u32 = 24;

/// Whether a shape covers a point, which is given in radii from its centre.
type Covers = fn(f32, f32) -> bool;

const SHAPES: [(&str, Covers); 4] = [
    ("cross", |x, y| {
        x.abs().max(y.abs()) < 1.0 && x.abs().min(y.abs()) < 0.3
    }),
    ("disc", |x, y| x.hypot(y) < 1.0),
    ("ring", |x, y| (0.6..1.0).contains(&x.hypot(y))),
    ("triangle", |x, y| y < 1.0 && 2.0 * x.abs() < y + 1.0),
];

pub fn shapes() -> Result<ImageFolder> {
    let classes = SHAPES.map(|(name, _)| name.into()).into();
    let training = (0..1024).map(draw).collect();
    let validation = (1024..1280).map(draw).collect();
    Ok(ImageFolder::from_images(classes, training, validation)?)
}

/// An image and its class.
fn draw(index: usize) -> (RgbImage, u32) {
    let mut rng = seeded(&[index as u64]);
    let class = index % SHAPES.len();
    let radius = rng.random_range(5.0..9.0f32);
    let centre_x = rng.random_range(radius..SIDE as f32 - radius);
    let centre_y = rng.random_range(radius..SIDE as f32 - radius);
    let background = random_colour(&mut rng, 0..100);
    let ink = random_colour(&mut rng, 110..210);

    let (_, covers) = SHAPES[class];
    let image = RgbImage::from_fn(SIDE, SIDE, |column, row| {
        let x = (column as f32 + 0.5 - centre_x) / radius;
        let y = (row as f32 + 0.5 - centre_y) / radius;
        let colour = if covers(x, y) { ink } else { background };
        Rgb(colour.map(|level| level + rng.random_range(0..40)))
    });
    (image, class as u32)
}

fn random_colour(rng: &mut StdRng, levels: Range<u8>) -> [u8; 3] {
    std::array::from_fn(|_| rng.random_range(levels.clone()))
}
