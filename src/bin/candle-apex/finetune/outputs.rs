//! Checks and writes what a fine-tuning run leaves behind.

use super::args::Args;
use super::pretrained::{Head, Pretrained};
use crate::common::export::{self, Contents};
use crate::common::outputs::{self, FlagFile};
use crate::common::trainer::{Run, status_if_stopped};
use anyhow::Result;
use candle_apex::checkpoint::stored_dtype;
use candle_apex::distributed::World;
use candle_apex::gguf::Gguf;
use candle_apex::train::Outcome;
use serde_json::{Value, json};
use std::path::PathBuf;
use std::process::ExitCode;

/// The subfolder for a merged model's adapters. If they lay beside the model, transformers would
/// apply them a second time.
const ADAPTER_FOLDER: &str = "adapter";
const GGUF_FILE: &str = "model.gguf";

pub struct Outputs<'a> {
    args: &'a Args,
    pretrained: &'a Pretrained,
    /// Each folder with what it gets, in the order that they are written. `--out` itself is last.
    folders: Vec<(PathBuf, Contents)>,
    gguf: Option<Gguf>,
}

impl<'a> Outputs<'a> {
    /// Checks before training that every output can be written, and would destroy nothing.
    pub fn prepare(args: &'a Args, pretrained: &'a Pretrained, world: &World) -> Result<Self> {
        let has_adapters = pretrained.lora_rank(args).is_some();
        let folders = match args.out.clone() {
            None => Vec::new(),
            Some(out) if !has_adapters => vec![(out, Contents::Model)],
            Some(out) if !args.merge => vec![(out, Contents::Adapters)],
            Some(out) => vec![
                (out.join(ADAPTER_FOLDER), Contents::Adapters),
                (out, Contents::Model),
            ],
        };
        let gguf = args.gguf.map(|kind| Gguf::new(&pretrained.files, kind));
        let outputs = Self {
            args,
            pretrained,
            folders,
            gguf: gguf.transpose()?,
        };

        let mut read = pretrained.inputs()?;
        read.extend(args.inputs()?);
        let mut written = Vec::new();
        let probe = args.probe.as_ref().filter(|_| world.rank() == 0);
        written.extend(probe.map(|path| FlagFile::new("--probe", path)));
        if world.rank() == 0 {
            written.extend(outputs.prepare_folders()?);
        }
        outputs::check(&args.run, written, read)?;
        if let Some(path) = probe {
            outputs::check_writable(path, "--probe")?;
        }
        Ok(outputs)
    }

    /// Returns the files that will be written.
    fn prepare_folders(&self) -> Result<Vec<FlagFile>> {
        let companions = self.pretrained.files.companions()?;
        let mut written = Vec::new();
        // The outer folder comes first, so that nothing is made within it if it is refused.
        for (folder, contents) in self.folders.iter().rev() {
            let mut names = Vec::from_iter(companions.iter().map(|&(name, _)| name));
            if self.gguf.is_some() && Some(folder) == self.args.out.as_ref() {
                names.push(GGUF_FILE);
            }
            let target = export::Target {
                folder,
                contents: *contents,
                companions: names,
                source: Some(&self.pretrained.source),
            };
            written.extend(target.prepare(&self.args.run)?);
        }
        Ok(written)
    }

    /// Writes the outputs of a finished run. For one that has stopped early, it says how to go on, and
    /// returns the status to exit with.
    pub fn conclude<D>(&self, run: &Run<D>, outcome: Outcome) -> Result<Option<ExitCode>> {
        let world = &run.world;
        if let Some(status) = status_if_stopped(outcome) {
            if world.rank() == 0
                && let Some(out) = &self.args.out
            {
                crate::say!(world, "{}", export::advice_after_stop(out, run.args)?);
            }
            return Ok(Some(status));
        }
        // Rank 0 writes the exports. It needs the other ranks only if they have parts of the weights.
        if world.rank() == 0 || self.args.text.splits_weights() {
            self.write(run)?;
        }
        Ok(None)
    }

    fn exported_config(&self) -> Result<Value> {
        let mut config = self.pretrained.files.config()?;
        if self.pretrained.head == Head::Tokens {
            return Ok(config);
        }
        if let Some(class) = classifier_class(&config) {
            config["architectures"] = json!([class]);
        }
        config["id2label"] = json!({"0": "LABEL_0"});
        config["label2id"] = json!({"LABEL_0": 0});
        let pad_token = json!(self.pretrained.pad_token());
        if let Some(nested) = config
            .get_mut("text_config")
            .filter(|nested| nested.is_object())
        {
            nested["pad_token_id"] = pad_token.clone();
        }
        config["pad_token_id"] = pad_token;
        Ok(config)
    }

    fn write<D>(&self, run: &Run<D>) -> Result<()> {
        let Pretrained {
            files,
            family,
            source,
            ..
        } = self.pretrained;
        let companions = files.companions()?;
        for (folder, contents) in &self.folders {
            if let Contents::Adapters = contents
                && let Some(lora) = &run.lora
            {
                lora.save_peft_with_files(folder, &companions)?;
            } else {
                let dtype = match self.args.out_dtype {
                    Some(precision) => precision.dtype(),
                    None => stored_dtype(source.weights())?,
                };
                let config = export::config_text(self.exported_config()?, dtype);
                let mut model = family
                    .export(dtype, &source.weights())
                    .file("config.json", config);
                for (name, contents) in &companions {
                    model = model.file(name, contents.as_slice());
                }
                model.save_folder(folder, &run.vars)?;
            }
            export::announce(folder, run.args, &run.world);
        }
        if let Some((gguf, out)) = self.gguf.as_ref().zip(self.args.out.as_ref()) {
            let path = out.join(GGUF_FILE);
            gguf.save(&path, &run.vars)?;
            crate::say!(run.world, "wrote {}", path.display());
            export::record(out, run.args, &run.world);
        }
        Ok(())
    }
}

/// The name of transformers' class for a reward model of the family that `config` names.
fn classifier_class(config: &Value) -> Option<String> {
    let class = config["architectures"][0].as_str()?;
    let family = class.split("For").next()?.trim_end_matches("LMHeadModel");
    let is_text_only =
        config["model_type"].as_str()?.ends_with("_text") && !family.ends_with("Text");
    let tower = if is_text_only { "Text" } else { "" };
    Some(format!("{family}{tower}ForSequenceClassification"))
}
