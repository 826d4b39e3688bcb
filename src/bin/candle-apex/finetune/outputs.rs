//! Checks and writes what a fine-tuning run leaves behind.

use super::args::Args;
use super::dataset::Dataset;
use super::pretrained::Pretrained;
use crate::common::export::{self, Contents};
use crate::common::outputs::{self, FlagFile};
use crate::common::trainer::Run;
use anyhow::Result;
use candle_apex::checkpoint::stored_dtype;
use candle_apex::distributed::World;
use candle_apex::gguf::Gguf;
use std::path::PathBuf;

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

    pub fn write(&self, run: &Run<Dataset>) -> Result<()> {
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
                let config = export::config_text(files.config()?, dtype);
                let mut model = family.export(dtype).file("config.json", config);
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
