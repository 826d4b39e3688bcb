//! Checks the folder of an export, and prepares the files that go beside its weights.

use super::args::RunArgs;
use super::launch::warn;
use super::outputs::FlagFile;
use super::own_exports;
use super::source::{CONFIG, PREPROCESSOR, SAFETENSORS, Source};
use crate::say;
use anyhow::{Context, Result, ensure};
use candle_apex::checkpoint::Manager;
use candle_apex::distributed::World;
use candle_core::DType;
use serde_json::Value;
use std::fs;
use std::path::Path;

/// What an export holds beside the source's companion files.
#[derive(Clone, Copy)]
pub enum Contents {
    Model,
    Adapters,
}

impl Contents {
    pub const fn files(self) -> [&'static str; 2] {
        match self {
            Self::Model => [CONFIG, SAFETENSORS.single_file],
            Self::Adapters => ["adapter_config.json", "adapter_model.safetensors"],
        }
    }
}

/// An export that a run is going to write.
pub struct Target<'a> {
    pub folder: &'a Path,
    pub contents: Contents,
    /// The files that it writes beside those of its `contents`.
    pub companions: Vec<&'static str>,
    /// The pretrained model, unless the run starts from scratch.
    pub source: Option<&'a Source>,
}

impl Target<'_> {
    /// Checks before training that the export can be written and would destroy nothing, and returns
    /// the files that it will write.
    pub fn prepare(&self, args: &RunArgs) -> Result<Vec<FlagFile>> {
        let out = self.folder;
        fs::create_dir_all(out)
            .with_context(|| format!("cannot make the --out folder {}", out.display()))?;
        if let Some(source) = self.source {
            ensure!(
                out.canonicalize()? != source.folder.canonicalize()?,
                "--out would overwrite the --model; name another folder"
            );
        }

        let mut written = self.companions.clone();
        written.extend(self.contents.files());
        let is_own = match &args.checkpoint {
            Some(checkpoint) => own_exports::contains(checkpoint, out)?,
            None => false,
        };
        for name in self.files_of_models()? {
            let path = out.join(&name);
            // The export would refuse a link, except one that a killed export has left.
            let is_link = fs::read_link(&path)
                .is_ok_and(|target| !target.to_string_lossy().contains(".candle-apex-"));
            ensure!(
                !is_link,
                "{} is a link, as in the hub's cache; name an empty --out folder",
                path.display()
            );
            let is_replaced = written.contains(&name.as_str()) || self.replaces_shard(&name);
            ensure!(
                !path.exists() || (is_own && is_replaced),
                "{} is of another model or run; name an empty --out folder, or move it away",
                path.display()
            );
        }

        tempfile::tempfile_in(out)
            .with_context(|| format!("cannot write to --out {}", out.display()))?;
        let in_out = |file: &&str| FlagFile::new("--out", out.join(file));
        Ok(written.iter().map(in_out).collect())
    }

    /// The names that the export would replace, or that Python would load together with it.
    fn files_of_models(&self) -> Result<Vec<String>> {
        let mut known = vec![SAFETENSORS.index, PREPROCESSOR];
        known.extend(Contents::Model.files());
        known.extend(Contents::Adapters.files());
        if let Some(source) = self.source {
            known.extend(&source.companions);
        }
        let mut names: Vec<String> = known.into_iter().map(String::from).collect();
        for entry in fs::read_dir(self.folder)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if own_exports::is_weights(&name) {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// A model's export replaces all shards of an earlier one, and their index.
    fn replaces_shard(&self, name: &str) -> bool {
        let is_shard = (name.starts_with("model-") && name.ends_with(".safetensors"))
            || name == SAFETENSORS.index;
        is_shard && matches!(self.contents, Contents::Model)
    }
}

/// Tells the user of a finished export, and records it.
pub fn announce(out: &Path, args: &RunArgs, world: &World) {
    say!(world, "exported to {}", out.display());
    if world.rank() == 0 {
        args.write_settings(out);
    }
    record(out, args, world);
}

/// Notes the weights in `out`, so that the run may replace them later.
pub fn record(out: &Path, args: &RunArgs, world: &World) {
    if world.rank() == 0
        && let Some(checkpoint) = &args.checkpoint
        && let Err(error) = own_exports::record(checkpoint, out)
    {
        warn(&format!("warning: {error:#}"));
    }
}

/// The line for a run that has stopped early, and so has written nothing to `out`.
pub fn advice_after_stop(out: &Path, args: &RunArgs) -> Result<String> {
    let mut advice = format!(
        "nothing was exported to {}, since the run has not finished. To finish and export it, run \
         the same command without any --stop-after",
        out.display()
    );
    if let Some(checkpoint) = &args.checkpoint
        && let Some(step) = Manager::open(checkpoint, 1)?.steps()?.pop()
    {
        advice += &format!(". To export it as it is, run it with --steps {step} as its length");
    }
    Ok(advice)
}

/// The text of config.json with the `dtype` of the exported weights. transformers would otherwise
/// round them to the dtype of the source.
pub fn config_text(mut config: Value, dtype: DType) -> String {
    // This turns "bf16" into "bfloat16", and "f32" into "float32".
    let torch_name = dtype.as_str().replace('f', "float");
    for key in ["dtype", "torch_dtype"] {
        for pointer in [format!("/{key}"), format!("/text_config/{key}")] {
            if let Some(value) = config.pointer_mut(&pointer) {
                *value = torch_name.as_str().into();
            }
        }
    }
    // Experts that were read from MXFP4 are exported in that dtype too.
    if let Some(entries) = config.as_object_mut() {
        entries.remove("quantization_config");
    }
    format!("{config:#}\n")
}
