//! The `vision` subcommand on a pretrained model: what it keeps of that model, and what it exports.

use crate::command::run;
use crate::command_vision::{column, refusal};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::checkpoint::Export;
use candle_apex::models::{ResNet, ResNetConfig};
use candle_core::{DType, Device};
use image::{Rgb, RgbImage};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;

const COLOURS: [(&str, [u8; 3]); 3] = [
    ("red", [255, 0, 0]),
    ("green", [0, 255, 0]),
    ("blue", [0, 0, 255]),
];

/// Writes `count` plain images of each colour for training, and as many for validation.
pub fn write_colours(root: &Path, count: usize) -> Result<()> {
    for part in ["train", "val"] {
        for (class, colour) in COLOURS {
            let folder = root.join(part).join(class);
            fs::create_dir_all(&folder)?;
            for index in 0..count {
                RgbImage::from_pixel(12, 12, Rgb(colour))
                    .save(folder.join(format!("{index}.png")))?;
            }
        }
    }
    Ok(())
}

/// Writes a very small ResNet of transformers. Its output layer's biases are 0, 1, 2 and so on.
fn write_model(folder: &Path, labels: &[&str]) -> Result<()> {
    let sizes = ResNetConfig::RESNET_18
        .depths([1; 4])
        .width(4)
        .classes(labels.len());
    let vars = MixedVarMap::new(Precision::F32);
    ResNet::new(sizes, vars.var_builder(&Device::Cpu))?;
    let biases = candle_core::Tensor::arange(0f32, labels.len() as f32, &Device::Cpu)?;
    vars.set("fc.bias", &biases)?;
    let mut config = json!({
        "model_type": "resnet",
        "layer_type": "basic",
        "embedding_size": 4,
        "depths": [1, 1, 1, 1],
        "hidden_sizes": [4, 8, 16, 32],
    });
    for (id, label) in labels.iter().enumerate() {
        config["id2label"][id.to_string()] = json!(label);
    }
    Export::new(DType::F32)
        .rename(ResNetConfig::transformers_name)
        .file("config.json", config.to_string())
        .save_folder(folder, &vars)?;
    Ok(())
}

pub fn read_json(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

const TUNE: &str = "--data . --model model --image-size 8 --steps 1 --batch-size 3";

#[test]
fn the_preprocessing_of_transformers_is_followed_and_exported_or_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 1)?;
    write_model(&root.join("model"), &["a", "b"])?;
    let processor = root.join("model/preprocessor_config.json");

    // Each case gives the values that the bytes 0 and 255 become.
    let cases = [
        (json!({"size": 224}), [-1.0, 1.0]),
        (
            json!({"do_normalize": false, "image_mean": 0.4}),
            [0.0, 1.0],
        ),
        (
            json!({"do_rescale": false, "image_mean": 55, "image_std": 10}),
            [-5.5, 20.0],
        ),
        (
            json!({"rescale_factor": 0.01, "do_normalize": false}),
            [0.0, 2.55],
        ),
    ];
    for (index, (mut settings, expected)) in cases.into_iter().enumerate() {
        fs::write(&processor, settings.to_string())?;
        run(
            root,
            1,
            &format!("vision {TUNE} --probe probe --out {index}"),
        )?;
        let probe = candle_core::safetensors::load(root.join("probe"), &Device::Cpu)?;
        let least: f32 = probe["inputs"].min_all()?.to_scalar()?;
        let most: f32 = probe["inputs"].max_all()?.to_scalar()?;
        assert_within(
            &[f64::from(least), f64::from(most)],
            &expected,
            (1e-5, 1e-5),
            &settings.to_string(),
        );

        settings["size"] = json!({"shortest_edge": 8});
        assert_eq!(
            read_json(&root.join(format!("{index}/preprocessor_config.json")))?,
            settings
        );
    }

    for (key, value) in [
        ("do_resize", json!(false)),
        ("do_center_crop", json!(true)),
        ("resample", json!(0)),
        ("crop_pct", json!(0)),
        ("image_mean", json!([0.5, 0.5])),
        ("image_processor_type", json!("ViTImageProcessor")),
    ] {
        fs::write(&processor, json!({key: value}).to_string())?;
        let error = refusal(root, TUNE)?;
        assert!(
            error.contains(key) && error.contains("preprocessor_config.json"),
            "{error}"
        );
    }

    fs::remove_file(processor)?;
    run(root, 1, &format!("vision {TUNE} --out bare"))?;
    let written = read_json(&root.join("bare/preprocessor_config.json"))?;
    assert_eq!(written["size"]["shortest_edge"], 8);
    assert_eq!(written["image_mean"], json!([0.485, 0.456, 0.406]));
    Ok(())
}

#[test]
fn an_export_for_timm_states_the_preprocessing_of_its_run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 1)?;
    run(
        root,
        1,
        "vision --data . --image-size 4 --steps 1 --batch-size 3 --out model",
    )?;
    let path = root.join("model/config.json");
    let mut config = read_json(&path)?;
    let settings = &mut config["pretrained_cfg"];
    assert_eq!(settings["crop_pct"], 1.0);
    assert_eq!(settings["interpolation"], "bilinear");

    settings["crop_pct"] = json!(0.8);
    settings["crop_mode"] = json!("squash");
    settings["interpolation"] = json!("bicubic");
    let mut expected = settings.clone();
    expected["input_size"] = json!([3, 8, 8]);
    settings["test_input_size"] = json!([3, 288, 288]);
    fs::write(&path, config.to_string())?;
    run(root, 1, &format!("vision {TUNE} --out tuned"))?;
    assert_eq!(
        read_json(&root.join("tuned/config.json"))?["pretrained_cfg"],
        expected
    );

    config["pretrained_cfg"]["crop_mode"] = json!("border");
    fs::write(&path, config.to_string())?;
    assert!(refusal(root, TUNE)?.contains("crop_mode is \"border\""));
    Ok(())
}

#[test]
fn classes_are_matched_by_name_and_other_classes_get_a_new_head() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 1)?;
    // A bias of the pretrained model is its row's number, and a rate of 0 keeps it so.
    let exported_biases = |labels: &[&str]| -> Result<Vec<f32>> {
        write_model(&root.join("model"), labels)?;
        run(root, 1, &format!("vision {TUNE} --lr 0 --out out"))?;
        let weights =
            candle_core::safetensors::load(root.join("out/model.safetensors"), &Device::Cpu)?;
        fs::remove_dir_all(root.join("out"))?;
        Ok(weights["classifier.1.bias"].to_vec1()?)
    };
    // The folders are sorted as blue, green, red.
    assert_eq!(exported_biases(&["red", "green", "blue"])?, [2.0, 1.0, 0.0]);
    assert_eq!(
        exported_biases(&["grey", "green", "red", "blue"])?,
        [3.0, 1.0, 2.0]
    );
    assert_eq!(
        exported_biases(&["LABEL_0", "LABEL_1", "LABEL_2"])?,
        [0.0, 1.0, 2.0]
    );
    let fresh = exported_biases(&["cat", "dog", "red"])?;
    assert!(fresh.iter().all(|bias| bias.abs() < 0.5), "{fresh:?}");

    for part in ["train", "val"] {
        for (old, new) in [("red", "0"), ("green", "01"), ("blue", "002")] {
            fs::rename(root.join(part).join(old), root.join(part).join(new))?;
        }
    }
    // These are sorted as 0, 002, 01.
    assert_eq!(exported_biases(&["cat", "dog", "red"])?, [0.0, 2.0, 1.0]);
    Ok(())
}

/// Noise above a plain area, as a JPEG.
fn jpeg() -> Result<Vec<u8>> {
    let levels = noise(96 * 96, 1);
    let image = RgbImage::from_fn(96, 96, |x, y| {
        let level = if y < 64 {
            levels[(96 * y + x) as usize]
        } else {
            0.0
        };
        Rgb([(128.0 + 100.0 * level) as u8; 3])
    });
    let mut bytes = std::io::Cursor::new(Vec::new());
    image.write_to(&mut bytes, image::ImageFormat::Jpeg)?;
    Ok(bytes.into_inner())
}

/// A whole grey JPEG of 256×256 pixels. Its tables have only the code 0, so its scan is zeros.
fn plain_jpeg() -> Vec<u8> {
    let mut bytes = vec![0xff, 0xd8, 0xff, 0xdb, 0, 67, 0];
    bytes.extend([1; 64]);
    bytes.extend([0xff, 0xc0, 0, 11, 8, 1, 0, 1, 0, 1, 1, 0x11, 0]);
    for class in [0, 0x10] {
        bytes.extend([0xff, 0xc4, 0, 20, class, 1]);
        bytes.extend([0; 16]);
    }
    bytes.extend([0xff, 0xda, 0, 8, 1, 1, 0, 0, 63, 0]);
    bytes.extend([0; 32 * 32 * 2 / 8]);
    bytes.extend([0xff, 0xd9]);
    bytes
}

#[test]
fn a_jpeg_with_a_hole_is_named_and_a_huge_image_is_refused_by_its_header() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 1)?;
    write_model(&root.join("model"), &["a", "b"])?;
    let path = root.join("train/red/0.png");
    let whole = jpeg()?;
    let end = whole.len() - 2;
    let padded = [&whole[..end], &[0; 100], &whole[end..]].concat();
    for bytes in [plain_jpeg(), padded] {
        fs::write(&path, bytes)?;
        run(root, 1, &format!("vision {TUNE}"))?;
    }

    for hole in [end / 2..end, end / 2..end / 2 + 512] {
        let mut bytes = whole.clone();
        bytes[hole].fill(0);
        fs::write(&path, bytes)?;
        let error = refusal(root, TUNE)?;
        assert!(
            error.contains("0.png") && error.contains("zeros"),
            "{error}"
        );
    }

    // Only the header is changed, so the pixels could not be decoded.
    image::GrayImage::new(1, 1).save(&path)?;
    let mut bytes = fs::read(&path)?;
    bytes[16..20].copy_from_slice(&22_000u32.to_be_bytes());
    bytes[20..24].copy_from_slice(&22_000u32.to_be_bytes());
    let crc = crc32fast::hash(&bytes[12..29]);
    bytes[29..33].copy_from_slice(&crc.to_be_bytes());
    fs::write(&path, bytes)?;
    let error = refusal(root, TUNE)?;
    assert!(
        error.contains("22000×22000 pixels, and the limit is 64 million"),
        "{error}"
    );
    Ok(())
}

#[test]
fn a_run_resumes_once_its_damaged_images_are_removed_or_replaced() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 8)?;
    write_model(&root.join("model"), &["a", "b"])?;
    let flags = "--data . --model model --image-size 8 --steps 9 --batch-size 6 --checkpoint saved";
    run(root, 1, &format!("vision {flags} --stop-after 1"))?;

    // The size is measured on every second image. So the first two of these are found at the start,
    // and the last by a step.
    let empty = ["train/blue/0.png", "train/green/2.png"];
    for name in empty {
        fs::write(root.join(name), "")?;
    }
    fs::write(root.join("train/red/1.png"), "no image")?;
    let error = refusal(root, flags)?;
    assert!(
        error.contains(empty[0]) && error.contains("replace or remove it"),
        "{error}"
    );
    RgbImage::new(12, 12).save(root.join(empty[0]))?;
    fs::remove_file(root.join(empty[1]))?;
    let error = refusal(root, flags)?;
    assert!(error.contains("train/red/1.png"), "{error}");
    fs::remove_file(root.join("train/red/1.png"))?;
    let said = run(root, 1, &format!("vision {flags}"))?;
    assert!(
        said.contains("resuming after") && said.contains("2 damaged images"),
        "{said}"
    );

    fs::remove_file(root.join("train/red/2.png"))?;
    assert!(refusal(root, flags)?.contains("23 images"));
    Ok(())
}

#[test]
fn a_damaged_image_after_the_last_batch_does_not_cost_the_export() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 8)?;
    write_model(&root.join("model"), &["a", "b"])?;
    fs::write(root.join("train/red/1.png"), "no image")?;

    // The one step takes half of the images, and the seed decides which half.
    let flags = "--data . --model model --image-size 8 --steps 1 --batch-size 12";
    let exports = |seed: &u64| {
        let line = format!("vision {flags} --seed {seed} --out out-{seed}");
        run(root, 1, &line).is_ok()
    };
    let seed = (0..8).find(exports).expect("no seed gave an export");
    assert!(root.join(format!("out-{seed}/model.safetensors")).exists());
    Ok(())
}

#[test]
fn a_damaged_validation_image_does_not_cost_the_export() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 1)?;
    write_model(&root.join("model"), &["red", "green", "blue"])?;
    fs::write(root.join("val/green/0.png"), "")?;
    // Of three ranks, the second has only the damaged image.
    for ranks in [1, 3] {
        let line = format!("vision {TUNE} --out damaged-{ranks} --metrics log-{ranks}");
        let error = run(root, ranks, &line)
            .expect_err("it exited with 0")
            .to_string();
        assert!(
            error.contains("left out 1 images") && error.contains("val/green/0.png"),
            "{error}"
        );
        assert!(
            root.join(format!("damaged-{ranks}/model.safetensors"))
                .exists()
        );
    }

    fs::remove_file(root.join("val/green/0.png"))?;
    run(root, 1, &format!("vision {TUNE} --metrics log"))?;
    for key in ["validation_loss", "accuracy"] {
        assert_eq!(
            column(&root.join("log-1"), key)?,
            column(&root.join("log"), key)?
        );
    }
    Ok(())
}

#[test]
fn an_export_replaces_no_other_model_and_no_link() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 1)?;
    write_model(&root.join("model"), &["a", "b"])?;
    write_model(&root.join("other"), &["c", "d"])?;
    fs::create_dir(root.join("pickled"))?;
    fs::write(root.join("pickled/pytorch_model.bin"), "weights")?;
    let weights = root.join("other/model.safetensors");
    let before = fs::read(&weights)?;

    let mut cases = vec![
        ("other", "of another model"),
        ("pickled", "of another model"),
    ];
    #[cfg(unix)]
    {
        fs::create_dir(root.join("snapshot"))?;
        std::os::unix::fs::symlink(&weights, root.join("snapshot/model.safetensors"))?;
        cases.push(("snapshot", "is a link"));
    }
    for flags in [TUNE, "--data . --image-size 4 --steps 1"] {
        for (out, words) in &cases {
            let error = refusal(root, &format!("{flags} --out {out}"))?;
            assert!(error.contains(words), "{error}");
        }
    }
    assert!(fs::read(&weights)? == before);
    Ok(())
}

#[test]
fn a_resume_with_other_preprocessing_or_other_pixels_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 1)?;
    write_model(&root.join("model"), &["a", "b"])?;
    let processor = root.join("model/preprocessor_config.json");
    fs::write(&processor, r#"{"crop_pct": 0.9}"#)?;
    let flags = format!("{TUNE} --checkpoint saved");
    run(root, 1, &format!("vision {flags}"))?;

    fs::write(&processor, r#"{"crop_pct": 0.8}"#)?;
    RgbImage::new(12, 12).save(root.join("train/red/0.png"))?;
    let error = refusal(root, &flags)?;
    assert!(
        error.contains("crop_pct was 0.9, and is now 0.8"),
        "{error}"
    );
    assert!(error.contains("(0.png of red) differs"), "{error}");
    Ok(())
}

#[test]
fn a_stopped_run_says_how_to_get_its_export() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 1)?;
    write_model(&root.join("model"), &["a", "b"])?;
    let line = "vision --data . --model model --image-size 8 --checkpoint saved --out out";
    let said = run(root, 1, &format!("{line} --steps 3 --stop-after 2"))?;
    assert!(
        said.contains("nothing was exported to out") && said.contains("--steps 2"),
        "{said}"
    );
    for steps in [2, 3] {
        let said = run(root, 1, &format!("{line} --steps {steps}"))?;
        assert!(said.contains("\nexported to out"), "{said}");
    }
    Ok(())
}
