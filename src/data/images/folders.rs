//! Lists the images in the folders `train/CLASS` and `val/CLASS`.

use super::damage::DamageLog;
use super::samples::{Picture, Sample, Samples};
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use walkdir::{DirEntry, WalkDir};

const EXTENSIONS: [&str; 5] = ["png", "jpg", "jpeg", "jpe", "jfif"];

/// The names that a validation folder may have. The first that exists is used.
const VALIDATION: [&str; 4] = ["val", "valid", "validation", "test"];

/// The image files of each class, by the class's name.
type ImagesByClass = BTreeMap<String, Vec<PathBuf>>;

/// `checkpoint` is the folder of the run's checkpoints.
pub fn list(folder: &Path, checkpoint: Option<&Path>) -> Result<Samples> {
    let mut notes = Vec::new();
    let mut skipped = Vec::new();
    let train_folder = find_split(folder, &["train"])?;
    let mut train = images_by_class(&train_folder, &mut skipped)?;
    let validation = images_by_class(&find_split(folder, &VALIDATION)?, &mut skipped)?;
    if let Some(first) = skipped.first() {
        notes.push(format!(
            "passing over {} files that are no PNG or JPEG of a class, such as {first:?}",
            skipped.len()
        ));
    }
    let damage_log = DamageLog::read(checkpoint, &train_folder)?;
    let removed = restore_removed(&mut train, &train_folder, &damage_log);
    if let Some(first) = removed.first() {
        notes.push(format!(
            "{} damaged images have been removed during this run, such as {first:?}; the next \
             image stands in for each",
            removed.len()
        ));
    }

    let classes: Vec<String> = train.keys().cloned().collect();
    let mut dataset = Samples {
        train: label(train, &classes, &removed)?,
        validation: label(validation, &classes, &removed)?,
        classes,
        default_size: 0,
        archives: Vec::new(),
        damage_log,
        notes,
    };
    dataset.default_size = median_side(&dataset)?.clamp(32, 224);
    Ok(dataset)
}

/// Puts the logged images that are gone back in their places in `train`, and returns them.
fn restore_removed(
    train: &mut ImagesByClass,
    train_folder: &Path,
    log: &DamageLog,
) -> BTreeSet<PathBuf> {
    let mut removed = BTreeSet::new();
    for (class, files) in train {
        let class_folder = train_folder.join(class);
        for image in &log.images {
            if image.starts_with(&class_folder)
                && let Err(place) = files.binary_search(image)
            {
                files.insert(place, image.clone());
                removed.insert(image.clone());
            }
        }
    }
    removed
}

/// Gives each image the index of its class in the sorted list `classes`.
fn label(
    images: ImagesByClass,
    classes: &[String],
    removed: &BTreeSet<PathBuf>,
) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for (name, files) in images {
        let Ok(class) = classes.binary_search(&name) else {
            bail!(
                "val has the class {name:?}, of which train has no image; rename or remove that \
                 folder"
            );
        };
        for file in files {
            let picture = if removed.contains(&file) {
                Picture::Removed(file)
            } else {
                Picture::File(file)
            };
            samples.push(Sample {
                picture,
                class: class as u32,
            });
        }
    }
    Ok(samples)
}

/// The median shorter side of a few images, so that one thumbnail cannot decide the size.
fn median_side(dataset: &Samples) -> Result<usize> {
    const MEASURED_IMAGES: usize = 15;
    let count = dataset.train.len();
    let stride = count.div_ceil(MEASURED_IMAGES);
    let mut sides = Vec::new();
    for index in (0..count).step_by(stride) {
        let image = dataset.decode_for_training(&dataset.training_sample(index).picture)?;
        sides.push(image.width().min(image.height()) as usize);
    }
    sides.sort_unstable();
    Ok(sides[sides.len() / 2])
}

/// The subfolder that has the first of `names`, in upper or lower case.
fn find_split(folder: &Path, names: &[&str]) -> Result<PathBuf> {
    let mut subfolders = Vec::new();
    for entry in folder.read_dir()?.flatten() {
        if entry.path().is_dir() {
            subfolders.push(entry.file_name());
        }
    }
    for name in names {
        let spellings = subfolders
            .iter()
            .filter(|found| found.eq_ignore_ascii_case(name));
        // Lower case sorts last, so it wins over any other spelling.
        if let Some(found) = spellings.max() {
            return Ok(folder.join(found));
        }
    }
    bail!(
        "{} has no folder {}; it needs train/CLASS and val/CLASS, or the four IDX files",
        folder.display(),
        names[0]
    )
}

/// Whether a system or an editor has left this entry behind, such as `._cat.jpg`.
fn is_hidden(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() > 0 && (name.starts_with('.') || name == "__MACOSX" || name == "@eaDir")
}

fn is_image(entry: &DirEntry) -> bool {
    let extension = entry.path().extension().unwrap_or_default();
    let is_known = EXTENSIONS
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known));
    entry.file_type().is_file() && is_known
}

/// The images at any depth under each class's folder, in an order that does not depend on the file
/// system. All other files are added to `skipped`.
fn images_by_class(split: &Path, skipped: &mut Vec<PathBuf>) -> Result<ImagesByClass> {
    let entries = WalkDir::new(split)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(|entry| !is_hidden(entry));
    let mut images = ImagesByClass::new();
    for entry in entries {
        let entry = entry.context("cannot list the images")?;
        if entry.file_type().is_dir() {
            continue;
        }
        let is_in_a_class = entry.depth() > 1;
        if !is_in_a_class || !is_image(&entry) {
            skipped.push(entry.into_path());
            continue;
        }
        let relative = entry.path().strip_prefix(split)?;
        let class = relative.iter().next().unwrap_or_default();
        let Some(name) = class.to_str() else {
            bail!("the class {class:?} is not UTF-8; rename it");
        };
        let files = images.entry(name.to_owned()).or_default();
        files.push(entry.into_path());
    }
    ensure!(
        !images.is_empty(),
        "{} has no PNG or JPEG in a folder of a class; sort the images into such folders, and \
         convert any other format",
        split.display()
    );
    Ok(images)
}
