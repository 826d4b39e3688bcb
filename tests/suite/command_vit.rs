//! The `vision` subcommand on a ViT of transformers.

use crate::command::run;
use crate::command_vision::refusal;
use crate::command_vision_tuning::{read_json, write_colours};
use crate::support::*;
use anyhow::Result;
use candle_core::{Device, Tensor, safetensors};
use serde_json::json;
use std::collections::HashMap;
use std::fs;

#[test]
fn a_vit_is_tuned_and_exported_with_or_without_its_output_layer() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path();
    write_colours(root, 4)?;
    let source = std::path::absolute(crate::vit::fixture().join("model"))?;
    let weights = safetensors::load(source.join("model.safetensors"), &Device::Cpu)?;

    // This is how transformers saves a `ViTModel`: with a pooler, and with no prefix.
    let mut bare = HashMap::from([("pooler.dense.bias", Tensor::new(&[0f32], &Device::Cpu)?)]);
    for (name, weight) in &weights {
        bare.extend(name.strip_prefix("vit.").map(|name| (name, weight.clone())));
    }
    let mut config = read_json(&source.join("config.json"))?;
    config["architectures"] = json!(["ViTModel"]);
    fs::create_dir(root.join("bare"))?;
    fs::write(root.join("bare/config.json"), config.to_string())?;
    safetensors::save(&bare, root.join("bare/model.safetensors"))?;

    for (index, model) in [source.to_string_lossy().as_ref(), "bare"]
        .into_iter()
        .enumerate()
    {
        let tune =
            format!("vision --data . --model {model} --steps 2 --ema 0.5 --lr 1e-3 --out {index}");
        run(root, 1, &tune)?;
        let out = root.join(index.to_string());
        let tuned = safetensors::load(out.join("model.safetensors"), &Device::Cpu)?;
        assert_eq!(tuned.len(), weights.len());
        let name = "vit.encoder.layer.1.output.dense.weight";
        assert_ne!(values(&tuned[name]), values(&weights[name]));
        assert_within(
            &values(&tuned[name]),
            &values(&weights[name]),
            (0.0, 3e-3),
            name,
        );
        let config = read_json(&out.join("config.json"))?;
        assert_eq!(
            config["architectures"],
            json!(["ViTForImageClassification"])
        );
        assert_eq!(config["id2label"]["2"], "red");
        let processor = read_json(&out.join("preprocessor_config.json"))?;
        assert_eq!(processor["size"], json!({"height": 12, "width": 12}));
    }
    let message = refusal(root, "--data . --model bare --image-size 16")?;
    assert!(message.contains("images of 12 pixels only"), "{message}");
    fs::write(
        root.join("bare/preprocessor_config.json"),
        r#"{"size": 24}"#,
    )?;
    let message = refusal(root, "--data . --model bare")?;
    assert!(
        message.contains("the size is 24; the model takes squares of 12"),
        "{message}"
    );
    Ok(())
}
