//! Reads the four IDX files of MNIST's format, plain or gzipped.

use super::decode::check_size;
use super::samples::{Picture, Sample, Samples};
use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use image::GrayImage;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const TRAIN_IMAGES: &str = "train-images-idx3-ubyte";
const TRAIN_LABELS: &str = "train-labels-idx1-ubyte";
const TEST_IMAGES: &str = "t10k-images-idx3-ubyte";
const TEST_LABELS: &str = "t10k-labels-idx1-ubyte";
const MAX_BYTES: u64 = 1 << 32;

/// The training set or the test set.
struct Split {
    samples: Vec<Sample>,
    shorter_side: usize,
    largest_label: u8,
}

struct Array<const RANK: usize> {
    sizes: [u32; RANK],
    values: Vec<u8>,
}

/// Returns `None` if the folder has none of the files.
pub fn read(folder: &Path) -> Result<Option<Samples>> {
    let names = [TRAIN_IMAGES, TRAIN_LABELS, TEST_IMAGES, TEST_LABELS];
    if names.iter().all(|name| find(folder, name).is_none()) {
        return Ok(None);
    }
    let train_images = find_required(folder, TRAIN_IMAGES)?;
    let train_labels = find_required(folder, TRAIN_LABELS)?;
    let test_images = find_required(folder, TEST_IMAGES)?;
    let test_labels = find_required(folder, TEST_LABELS)?;

    let train = read_split(&train_images, &train_labels)?;
    let test = read_split(&test_images, &test_labels)?;
    ensure!(
        test.largest_label <= train.largest_label,
        "{} has the label {}, and the training labels end at {}; use the files of one set",
        test_labels.display(),
        test.largest_label,
        train.largest_label
    );
    let labels = 0..=train.largest_label;
    Ok(Some(Samples {
        classes: labels.map(|label| label.to_string()).collect(),
        train: train.samples,
        validation: test.samples,
        default_size: train.shorter_side,
        archives: vec![train_images, train_labels, test_images, test_labels],
        ..Samples::default()
    }))
}

fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    // Some unpackers put a dot before "idx".
    let spellings = [
        name.into(),
        name.replace("-idx", ".idx"),
        format!("{name}.gz"),
    ];
    spellings
        .into_iter()
        .map(|spelling| folder.join(spelling))
        .find(|path| path.is_file())
}

fn find_required(folder: &Path, name: &str) -> Result<PathBuf> {
    find(folder, name).with_context(|| {
        format!(
            "{} has no {name}; it needs all four IDX files",
            folder.display()
        )
    })
}

fn read_split(image_file: &Path, label_file: &Path) -> Result<Split> {
    let cannot_read =
        |path: &Path| format!("cannot read {} as IDX; fetch it again", path.display());
    let images = read_array::<3>(image_file).with_context(|| cannot_read(image_file))?;
    let labels = read_array::<1>(label_file).with_context(|| cannot_read(label_file))?;
    let [image_count, height, width] = images.sizes;
    let [label_count] = labels.sizes;
    ensure!(
        image_count == label_count,
        "{} has {image_count} images, but {} has {label_count} labels; use the files of one set",
        image_file.display(),
        label_file.display()
    );

    check_size(width, height)
        .with_context(|| format!("cannot use an image of {}", image_file.display()))?;
    let image_bytes = height as usize * width as usize;
    let mut samples = Vec::new();
    for (pixels, &label) in images.values.chunks(image_bytes).zip(&labels.values) {
        let image = GrayImage::from_raw(width, height, pixels.into());
        samples.push(Sample {
            picture: Picture::Gray(image.context("an image is cut short")?),
            class: label.into(),
        });
    }
    Ok(Split {
        samples,
        shorter_side: height.min(width) as usize,
        largest_label: labels.values.iter().copied().max().unwrap_or(0),
    })
}

fn read_array<const RANK: usize>(path: &Path) -> Result<Array<RANK>> {
    let file = File::open(path)?;
    let is_gzipped = path.extension().is_some_and(|extension| extension == "gz");
    let mut reader: Box<dyn Read> = if is_gzipped {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };

    // The third byte gives the type, where 8 is unsigned bytes, and the fourth gives the rank.
    let mut magic = [0; 4];
    reader.read_exact(&mut magic)?;
    ensure!(
        magic == [0, 0, 8, RANK as u8],
        "it starts with {magic:02x?}, and IDX bytes with [00, 00, 08, 0{RANK}]"
    );

    let mut sizes = [0; RANK];
    let mut len: u64 = 1;
    for size in &mut sizes {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes)?;
        *size = u32::from_be_bytes(bytes);
        len = len.saturating_mul(u64::from(*size));
    }
    ensure!(
        (1..=MAX_BYTES).contains(&len),
        "its sizes are {sizes:?}; it must hold from 1 byte to 4 GiB"
    );

    // One byte more than expected is enough to show that the file is too long.
    let mut values = Vec::new();
    reader.take(len + 1).read_to_end(&mut values)?;
    ensure!(
        values.len() as u64 == len,
        "its length does not fit its sizes, {sizes:?}"
    );
    Ok(Array { sizes, values })
}
