//! Writes a language model as one GGUF file, which llama.cpp and the tools built on it run. It needs
//! the feature `hub`.
//!
//! ```no_run
//! use candle_apex::gguf::{Gguf, GgufType};
//! use candle_apex::hub::ModelFiles;
//!
//! // This comes before training, since it refuses a model that llama.cpp would run wrongly.
//! let gguf = Gguf::new(&ModelFiles::from_folder("Qwen3-0.6B")?, GgufType::Q8_0)?;
//! # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::Bf16);
//! gguf.save("tuned.gguf", &vars)?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod decoder;
mod file;
mod gpt2;
mod layout;
mod types;
mod vocabulary;

pub use types::GgufType;

use crate::amp::MixedVarMap;
use crate::checkpoint::{AtomicFile, Weights, refuse_link};
use crate::hub::ModelFiles;
use crate::models::DecoderConfig;
use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use file::TensorInfo;
use layout::{Layout, Source};
use std::collections::BTreeSet;
use std::path::Path;

/// The version of ggml's quantized types that candle writes.
const QUANTIZATION_VERSION: u32 = 2;

/// All of a GGUF file but its weights: the model's sizes, its tokenizer, its chat template and its
/// stop tokens.
pub struct Gguf {
    kind: GgufType,
    layout: Layout,
}

impl Gguf {
    /// Prepares the file of a [`Decoder`](crate::models::Decoder) or a
    /// [`Gpt2`](crate::models::Gpt2). It is an error if llama.cpp would give that model other tokens
    /// or other results.
    pub fn new(files: &ModelFiles, kind: GgufType) -> Result<Self> {
        let describe = || -> Result<Layout> {
            let config = files.config()?;
            let mut layout = match config["model_type"].as_str().unwrap_or_default() {
                "gpt2" => gpt2::layout(&config)?,
                other => decoder::layout(other, &DecoderConfig::from_json(&config.to_string())?)?,
            };
            layout.metadata.add("general.file_type", kind.file_type());
            layout
                .metadata
                .add("general.quantization_version", QUANTIZATION_VERSION);
            vocabulary::describe(files, layout.vocabulary, &mut layout.metadata)?;
            Ok(layout)
        };
        let refused = |cause| {
            Error::Msg(format!(
                "the model cannot be written as GGUF, so export it as safetensors: {cause}"
            ))
        };
        let layout = describe().map_err(refused)?;
        Ok(Self { kind, layout })
    }

    /// Writes the file, with the weights that an [`Export`](crate::checkpoint::Export) would have:
    /// adapters are merged, and all ranks of a job call it. A kill at any moment leaves the old file
    /// or the new one.
    pub fn save(&self, path: impl AsRef<Path>, vars: &MixedVarMap) -> Result<()> {
        let path = path.as_ref();
        Weights::gather(vars, |weights| {
            let infos = self.infos(weights)?;
            refuse_link(path)?;
            let target = AtomicFile::create(path)?;
            let data_of = |index: usize| {
                let dtype = infos[index].dtype;
                let values = match &self.layout.tensors[index].source {
                    Source::Constant(values) => Tensor::new(values.as_slice(), &Device::Cpu)?,
                    Source::Weight(name, change) => {
                        change.apply(weights.value_for(name, range_of(dtype))?)?
                    }
                };
                types::encode(&values, dtype)
            };
            file::write(target.file(), &self.layout.metadata, &infos, data_of)
                .map_err(|error| error.with_path(path))?;
            target.commit()
        })
    }

    fn infos(&self, weights: &Weights) -> Result<Vec<TensorInfo>> {
        let mut unwritten = BTreeSet::from_iter(weights.names());
        let mut infos = Vec::new();
        for entry in &self.layout.tensors {
            let shape = match &entry.source {
                Source::Constant(values) => vec![values.len()],
                Source::Weight(name, _) => {
                    unwritten.remove(name);
                    weights.layout(name)?.shape
                }
            };
            infos.push(TensorInfo {
                name: entry.name.clone(),
                dtype: self.kind.dtype_for(&shape, entry.sensitivity),
                shape,
            });
        }
        if let Some(name) = unwritten.first() {
            bail!(
                "Gguf::save: the config's model has no weight {name:?}; give the map of that model"
            );
        }
        Ok(infos)
    }
}

/// The float whose range the type has. A quantized block's scale is an f16.
fn range_of(dtype: GgmlDType) -> DType {
    match dtype {
        GgmlDType::F32 => DType::F32,
        GgmlDType::BF16 => DType::BF16,
        _ => DType::F16,
    }
}

impl std::fmt::Debug for Gguf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Gguf({:?})", self.kind)
    }
}
