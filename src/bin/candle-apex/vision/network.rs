//! The network to train: a preset, or a model of timm or transformers. It is exported in the format
//! that it came in.

use super::config::{Preset, is_of_transformers, sizes};
use super::head::Head;
use super::model::Sizes;
use crate::common::args::RunArgs;
use crate::common::export::{self, Contents, Target};
use crate::common::outputs::FlagFile;
use crate::common::source::{CONFIG, PREPROCESSOR, Requirements, Source};
use crate::common::text::read_json;
use anyhow::{Context, Result, ensure};
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::checkpoint::{Export, Import};
use candle_apex::data::Preprocessing;
use candle_apex::distributed::World;
use candle_apex::models::ResNetConfig;
use candle_core::{DType, Device, Tensor};
use clap::ValueEnum;
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use std::path::Path;

/// timm's settings for a second size at test time, and those that follow from the size. They would
/// be wrong for the size that was trained with.
const TIMM_SETTINGS_OF_OLD_SIZE: [&str; 3] = ["test_input_size", "test_crop_pct", "pool_size"];

/// timm's descriptions of the pretrained model's classes.
const TIMM_SETTINGS_OF_OLD_CLASSES: [&str; 4] = [
    "labels",
    "label_names",
    "label_descriptions",
    "label_offset",
];

const CLASSIFIER: Requirements = Requirements {
    companions: &[&[PREPROCESSOR]],
    needs_one_of: &["config.json"],
    check_config: |config| {
        sizes(config)?;
        Ok(())
    },
};

pub struct Network {
    /// The number of classes in here is the pretrained model's, and not the data set's.
    pub sizes: Sizes,
    pub preprocessing: Preprocessing,
    /// The flag that chose the network.
    pub flag: String,
    config: Value,
    /// The contents of preprocessor_config.json, for a model of transformers.
    processor: Option<Value>,
    /// The files of a pretrained model. A preset has none.
    source: Option<Source>,
}

impl Network {
    pub fn from_preset(preset: Preset, size: usize, small_stem: bool) -> Result<Self> {
        let value = preset.to_possible_value().unwrap_or_default();
        let name = value.get_name();
        let config = json!({
            "architecture": name,
            "small_stem": small_stem,
        });
        Ok(Self {
            sizes: sizes(&config)?,
            preprocessing: Preprocessing::new(size)?,
            flag: format!("--preset {name}"),
            config,
            processor: None,
            source: None,
        })
    }

    /// `given_size` is the value of `--image-size`.
    pub fn pretrained(model: &str, given_size: Option<usize>, world: &World) -> Result<Self> {
        let source = Source::find(model, &CLASSIFIER, world)?;
        let config = source.config()?;
        let sizes = sizes(&config)?;
        let cannot_follow =
            |path: &Path| format!("cannot follow the preprocessing in {}", path.display());

        // transformers describes the inputs in a file of their own, and timm within the config.
        let mut processor = None;
        let preprocessing;
        if is_of_transformers(&config) {
            let path = source.folder.join(PREPROCESSOR);
            let settings = if path.exists() {
                read_json(&path)?
            } else {
                default_processor(sizes)
            };
            let followed = match sizes {
                Sizes::ResNet(_) => Preprocessing::from_transformers(&settings, given_size),
                Sizes::Vit(vit) => {
                    let size = vit.image_size;
                    ensure!(
                        given_size.is_none_or(|given| given == size),
                        "this ViT has position embeddings for images of {size} pixels only; leave --image-size out"
                    );
                    Preprocessing::from_vit(&settings, size)
                }
            };
            preprocessing = followed.with_context(|| cannot_follow(&path))?;
            processor = Some(settings);
        } else {
            preprocessing = Preprocessing::from_timm(&config, given_size)
                .with_context(|| cannot_follow(&source.folder.join(CONFIG)))?;
        }

        Ok(Self {
            sizes,
            preprocessing,
            flag: format!("--model {model}"),
            config,
            processor,
            source: Some(source),
        })
    }

    /// The name that one of our weights has in the model's files.
    pub fn stored_name(&self, name: &str) -> Option<String> {
        if is_of_transformers(&self.config) && matches!(self.sizes, Sizes::ResNet(_)) {
            ResNetConfig::transformers_name(name)
        } else {
            Some(name.into())
        }
    }

    /// Loads any pretrained weights into a model for `classes`. `note` gets a line on what becomes
    /// of the output layer.
    pub fn load(&self, vars: &MixedVarMap, classes: &[String], note: impl Fn(&str)) -> Result<()> {
        let Some(source) = &self.source else {
            return Ok(());
        };
        let layer = self.sizes.head();
        let is_in_head = |name: &str| name.split('.').next() == Some(layer);
        self.import(source, vars, |name| !is_in_head(name))?;
        let head = Head::choose(&self.config, self.sizes.classes(), classes);
        note(&head.note);
        let Some(rows) = head.rows else {
            return Ok(());
        };

        // The pretrained layer may have more rows than ours, so it is loaded into a map of its own.
        let pretrained = MixedVarMap::new(Precision::F32);
        let builder = pretrained.var_builder(&Device::Cpu).pp(layer);
        let features = vars.var(&format!("{layer}.weight"))?.dim(1)?;
        builder.get((self.sizes.classes(), features), "weight")?;
        builder.get(self.sizes.classes(), "bias")?;
        self.import(source, &pretrained, is_in_head)?;

        let rows = Tensor::new(rows, &Device::Cpu)?;
        for name in pretrained.names() {
            let chosen = pretrained.master(&name)?.index_select(&rows, 0)?;
            vars.set(&name, &chosen)?;
        }
        Ok(())
    }

    /// Loads those of the weights whose names pass `is_loaded`.
    fn import(
        &self,
        source: &Source,
        vars: &MixedVarMap,
        is_loaded: impl Fn(&str) -> bool + Copy,
    ) -> Result<()> {
        let mut our_names = HashMap::new();
        for name in vars.names() {
            if let Some(stored_name) = self.stored_name(&name) {
                // A ViT that was saved without an output layer has no prefix.
                if let Some(bare_name) = stored_name.strip_prefix("vit.") {
                    our_names.insert(bare_name.into(), name.clone());
                }
                our_names.insert(stored_name, name);
            }
        }
        let rename = |stored_name: &str| {
            let name = our_names
                .get(stored_name)
                .map_or(stored_name, String::as_str);
            let is_unused = name.ends_with(".num_batches_tracked") || name.contains("pooler.");
            if is_loaded(name) && !is_unused {
                Some(name.to_owned())
            } else {
                None
            }
        };
        Import::new()
            .rename(rename)
            .load(source.weights(), &vars.subset(is_loaded))?;
        Ok(())
    }

    /// The model's own files, which no output may replace.
    pub fn inputs(&self) -> Result<Vec<FlagFile>> {
        match &self.source {
            Some(source) => source.inputs(),
            None => Ok(Vec::new()),
        }
    }

    /// Checks before training that the export can go to `out`, and returns the files it will write.
    pub fn prepare_export(&self, out: &Path, args: &RunArgs) -> Result<Vec<FlagFile>> {
        let mut companions = Vec::new();
        if self.processor.is_some() {
            companions.push(PREPROCESSOR);
        }
        let target = Target {
            folder: out,
            contents: Contents::Model,
            companions,
            source: self.source.as_ref(),
        };
        target.prepare(args)
    }

    pub fn export(&self, out: &Path, vars: &MixedVarMap, classes: &[String]) -> Result<()> {
        let config = export::config_text(self.trained_config(classes), DType::F32);
        let mut model = Export::new(DType::F32)
            .rename(|name| self.stored_name(name))
            .file(CONFIG, config);
        if let Some(mut processor) = self.processor.clone() {
            // The run has followed all its other settings.
            let size = self.preprocessing.size();
            processor["size"] = match self.sizes {
                Sizes::ResNet(_) => json!({ "shortest_edge": size }),
                Sizes::Vit(_) => json!({ "height": size, "width": size }),
            };
            model = model.file(PREPROCESSOR, format!("{processor:#}\n"));
        }
        model.save_folder(out, vars)?;
        Ok(())
    }

    /// The config with the data set's classes, and for timm the preprocessing.
    fn trained_config(&self, classes: &[String]) -> Value {
        let mut config = self.config.clone();
        if is_of_transformers(&config) {
            let mut id2label = Map::new();
            let mut label2id = Map::new();
            for (id, name) in classes.iter().enumerate() {
                id2label.insert(id.to_string(), json!(name));
                label2id.insert(name.clone(), json!(id));
            }
            config["id2label"] = id2label.into();
            config["label2id"] = label2id.into();
            if matches!(self.sizes, Sizes::Vit(_)) {
                config["architectures"] = json!(["ViTForImageClassification"]);
            }
        } else {
            if let Some(config) = config.as_object_mut() {
                config.retain(|key, _| !TIMM_SETTINGS_OF_OLD_CLASSES.contains(&key.as_str()));
            }
            config["num_classes"] = json!(classes.len());
            config["label_names"] = json!(classes);
            config["pretrained_cfg"] = self.trained_timm_settings(classes).into();
        }
        config
    }

    /// timm's `pretrained_cfg`, with the preprocessing that the run has used.
    fn trained_timm_settings(&self, classes: &[String]) -> Map<String, Value> {
        let old_settings = self.config["pretrained_cfg"].as_object();
        let mut settings = old_settings.cloned().unwrap_or_default();
        for key in TIMM_SETTINGS_OF_OLD_SIZE
            .into_iter()
            .chain(TIMM_SETTINGS_OF_OLD_CLASSES)
        {
            settings.remove(key);
        }
        for (key, value) in self.preprocessing.timm_settings() {
            settings.insert(key.into(), value);
        }
        settings.insert("num_classes".into(), json!(classes.len()));
        settings
    }
}

/// The processor of transformers' own models, for one that comes without.
fn default_processor(sizes: Sizes) -> Value {
    const PILLOW_BICUBIC: u8 = 3;
    if matches!(sizes, Sizes::Vit(_)) {
        return json!({ "image_processor_type": "ViTImageProcessor" });
    }
    json!({
        "image_processor_type": "ConvNextImageProcessor",
        "size": { "shortest_edge": 224 },
        "crop_pct": 0.875,
        "resample": PILLOW_BICUBIC,
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    })
}
