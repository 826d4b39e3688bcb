//! Labelled images for a classifier. It needs the feature `images`.

mod crop;
mod damage;
mod datasets;
mod decode;
mod folder;
mod folders;
mod idx;
mod jpeg;
mod jpeg_scan;
mod normalizer;
mod preprocessing;
mod resize;
mod samples;

pub use datasets::{TrainingImages, ValidationImages};
pub use folder::ImageFolder;
pub use normalizer::Normalizer;
pub use preprocessing::Preprocessing;
