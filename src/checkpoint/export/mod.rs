//! Writes a model's weights for other programs: as one file, or as a Hugging Face folder.

mod like;
mod weights;

use super::disk::{self, AtomicFile, AtomicFolder};
use super::import::stored::FileTensor;
use super::tensor_file::{Infos, Metadata};
use super::writer::{Writer, arrange, size_in_bytes};
use super::{Import, NameTest, Rename, Tie};
use crate::param::MixedVarMap;
use crate::state::Layout;
use candle_core::{DType, Result, Tensor, bail};
use like::Original;
use serde_json::json;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
pub(crate) use weights::Weights;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Writes a model's weights as plain safetensors, which `candle_nn::VarBuilder`, Python's
/// safetensors and transformers load.
///
/// Values come from the f32 masters, and are rounded once. An adapter is merged into its weight.
/// A quantized weight gets the values of the file that it was imported from, or else is expanded.
///
/// In a job, all ranks call it, and rank 0 fetches one weight at a time. If every rank has the
/// whole model and its masters, one rank may call it alone.
///
/// # Errors
/// An earlier export stays as it was after any error. These are refused: a NaN, an infinity in a
/// trained weight, a value that is too large for the dtype, and a symbolic link in the place of a
/// file.
///
/// ```no_run
/// # use candle_apex::checkpoint::Export;
/// # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::Bf16);
/// Export::new(candle_core::DType::BF16)
///     .rename(|name| Some(format!("transformer.{name}")))
///     .file("config.json", std::fs::read("distilgpt2/config.json")?)
///     .save_folder("tuned", &vars)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Export<'a> {
    dtype: DType,
    rename: Option<Rename<'a>>,
    transpose: Option<NameTest<'a>>,
    ties: Vec<Tie>,
    original: Option<Original<'a>>,
    max_shard_bytes: usize,
    /// The contents of the files that go beside the weights, by name.
    files: BTreeMap<String, Vec<u8>>,
}

/// A tensor that is to be written.
struct Entry {
    name_in_file: String,
    source: Source,
    /// The dtype and shape in the file.
    layout: Layout,
}

enum Source {
    /// The model's weight of this name.
    Weight { name: String, transposed: bool },
    /// One of the equal matrices that the model's stack of this name is cut into.
    Piece { name: String, index: usize },
    /// A tensor of another file.
    Copy(FileTensor),
    /// A value on the host that the model does not have.
    Constant(Tensor),
}

/// What goes beside the weights of an adapter, in [`Export::save_adapter`].
pub(crate) struct AdapterExtras {
    pub config: String,
    /// More tensors for the file of weights, by their names there.
    pub constants: Vec<(String, Tensor)>,
}

impl<'a> Export<'a> {
    /// An export in f64, f32, f16, bf16 or f8e4m3, under the model's own names.
    pub fn new(dtype: DType) -> Self {
        Self {
            dtype,
            rename: None,
            transpose: None,
            ties: Vec::new(),
            original: None,
            max_shard_bytes: 5_000_000_000,
            files: BTreeMap::new(),
        }
    }

    /// Maps each name in the model to its name in the file, or to `None` to leave the weight out.
    #[must_use]
    pub fn rename(mut self, rename: impl Fn(&str) -> Option<String> + 'a) -> Self {
        self.rename = Some(Box::new(rename));
        self
    }

    /// Transposes the matrices whose names in the model pass `test`.
    #[must_use]
    pub fn transpose(mut self, test: impl Fn(&str) -> bool + 'a) -> Self {
        self.transpose = Some(Box::new(test));
        self
    }

    /// Also writes the model's weight `name` under `alias`, for readers that do not tie the two.
    /// [`rename`](Self::rename) does not apply to `alias`.
    #[must_use]
    pub fn tie(mut self, alias: &str, name: &str) -> Self {
        self.ties.push(Tie {
            alias: alias.into(),
            name: name.into(),
        });
        self
    }

    /// Writes the weights as the pretrained model at `path` has them, which `import` reads: under its
    /// names, transposed as there, and with its experts in as many tensors. What the import leaves
    /// out, such as a vision tower, is copied bit for bit. It takes the place of
    /// [`rename`](Self::rename) and [`transpose`](Self::transpose).
    ///
    /// A weight that a model in half precision stores in f32 stays so. Experts in MXFP4 are written
    /// expanded, so take `quantization_config` out of the config.
    #[must_use]
    pub fn like(mut self, path: impl AsRef<Path>, import: Import<'a>) -> Self {
        let path = path.as_ref().into();
        self.original = Some(Original { path, import });
        self
    }

    /// Has [`save_folder`](Self::save_folder) also write the file `name`, such as `config.json` or
    /// a tokenizer's file. It is replaced in the same step as the weights, so that a kill never
    /// leaves new weights under an old config. The name may include subfolders, with `/`.
    #[must_use]
    pub fn file(mut self, name: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), contents.into());
        self
    }

    setters! {
        /// The most bytes that [`save_folder`](Self::save_folder) puts in one file, unless a single
        /// tensor is larger. The default is 5 GB.
        max_shard_bytes: usize,
    }

    /// Writes the weights to one file. A kill at any moment leaves the old file or the new one.
    pub fn save(&self, path: impl AsRef<Path>, vars: &MixedVarMap) -> Result<()> {
        if let Some(name) = self.files.keys().next() {
            bail!("Export::save writes one file, so {name:?} has no place; use `save_folder`");
        }
        let path = path.as_ref();
        Weights::gather(vars, |weights| {
            let entries = self.entries(weights)?;
            disk::refuse_link(path)?;
            let target = AtomicFile::create(path)?;
            self.write_tensors(target.file(), path, &entries, weights)?;
            target.commit()
        })
    }

    /// Writes `model.safetensors` in a folder, or for a large model Hugging Face's numbered shards
    /// and their index. It makes the folder if need be.
    ///
    /// The new files replace the weights of any earlier export, and the folder's other files stay.
    /// A kill at any moment leaves the whole old export or the whole new one.
    pub fn save_folder(&self, folder: impl AsRef<Path>, vars: &MixedVarMap) -> Result<()> {
        self.check_file_names(is_file_of_weights)?;
        Weights::gather(vars, |weights| self.write_folder(folder.as_ref(), weights))
    }

    /// Replaces an adapter's weights, its config and the other files of a folder in one step.
    /// `extras` gets the model's names of all ranks' weights, which only the writing rank knows.
    pub(crate) fn save_adapter(
        &self,
        folder: &Path,
        weights_name: &str,
        config_name: &str,
        vars: &MixedVarMap,
        extras: impl Fn(&[&str]) -> Result<AdapterExtras>,
    ) -> Result<()> {
        self.check_file_names(|name| name == weights_name || name == config_name)?;
        Weights::gather(vars, |weights| {
            let names: Vec<_> = weights.names().map(String::as_str).collect();
            let extras = extras(&names)?;
            let mut entries = self.entries(weights)?;
            for (name_in_file, tensor) in extras.constants {
                entries.push(Entry {
                    name_in_file,
                    layout: Layout::of(&tensor),
                    source: Source::Constant(tensor),
                });
            }
            let mut target = self.begin_folder(folder, |_| false)?;
            target.add_bytes(config_name, extras.config.as_bytes())?;
            target.add(weights_name, |file| {
                self.write_tensors(file, &folder.join(weights_name), &entries, weights)
            })?;
            target.commit()
        })
    }

    fn check_file_names(&self, is_taken: impl Fn(&str) -> bool) -> Result<()> {
        for name in self.files.keys() {
            disk::check_file_name(name)?;
            if is_taken(name) {
                bail!("the export writes a file {name:?} itself; give yours another name");
            }
        }
        Ok(())
    }

    /// Starts to replace a folder's files, with those that go beside the weights.
    fn begin_folder(&self, folder: &Path, is_obsolete: fn(&str) -> bool) -> Result<AtomicFolder> {
        let mut target = AtomicFolder::create(folder, is_obsolete)?;
        for (name, contents) in &self.files {
            target.add_bytes(name, contents)?;
        }
        Ok(target)
    }

    fn write_folder(&self, folder: &Path, weights: &Weights) -> Result<()> {
        let entries = self.entries(weights)?;
        // This refuses a name that two entries have, even if they go to different shards.
        infos_of(&entries)?;
        let shards = self.split_into_shards(&entries);

        let mut target = self.begin_folder(folder, is_file_of_weights)?;
        let mut weight_map = BTreeMap::new();
        for (index, shard) in shards.iter().enumerate() {
            let name = shard_name(index, shards.len());
            target.add(&name, |file| {
                self.write_tensors(file, &folder.join(&name), shard, weights)
            })?;
            for entry in *shard {
                weight_map.insert(&entry.name_in_file, name.clone());
            }
        }
        if shards.len() > 1 {
            let sizes = entries.iter().map(|entry| size_in_bytes(&entry.layout));
            let total_size: usize = sizes.sum();
            let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
            target.add_bytes(INDEX, format!("{index:#}\n").as_bytes())?;
        }
        target.commit()
    }

    fn split_into_shards<'e>(&self, entries: &'e [Entry]) -> Vec<&'e [Entry]> {
        let mut shards = Vec::new();
        let mut shard_start = 0;
        let mut shard_bytes = 0;
        for (index, entry) in entries.iter().enumerate() {
            let entry_bytes = size_in_bytes(&entry.layout);
            if index > shard_start && shard_bytes + entry_bytes > self.max_shard_bytes {
                shards.push(&entries[shard_start..index]);
                shard_start = index;
                shard_bytes = 0;
            }
            shard_bytes += entry_bytes;
        }
        shards.push(&entries[shard_start..]);
        shards
    }

    fn is_transposed(&self, name: &str) -> bool {
        self.transpose.as_ref().is_some_and(|test| test(name))
    }

    /// The weights that `rename` keeps, and then the aliases of the ties.
    fn entries(&self, weights: &Weights) -> Result<Vec<Entry>> {
        use DType::{BF16, F8E4M3, F16, F32, F64};
        if !matches!(self.dtype, F64 | F32 | F16 | BF16 | F8E4M3) {
            bail!(
                "Export: the dtype is {}; use f64, f32, f16, bf16 or f8e4m3",
                self.dtype.as_str()
            );
        }
        let mut entries = match &self.original {
            Some(original) => self.entries_like(original, weights)?,
            None => self.renamed_entries(weights)?,
        };
        for tie in &self.ties {
            let transposed = self.is_transposed(&tie.name);
            entries.push(self.entry(tie.alias.clone(), &tie.name, transposed, weights)?);
        }
        if entries.is_empty() {
            bail!(
                "Export: there is no weight to write; build the model first, and see that `rename` \
                 keeps some"
            );
        }
        Ok(entries)
    }

    fn renamed_entries(&self, weights: &Weights) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for name in weights.names() {
            let name_in_file = match &self.rename {
                Some(rename) => rename(name),
                None => Some(name.clone()),
            };
            if let Some(name_in_file) = name_in_file {
                entries.push(self.entry(name_in_file, name, self.is_transposed(name), weights)?);
            }
        }
        Ok(entries)
    }

    fn entry(
        &self,
        name_in_file: String,
        name: &str,
        transposed: bool,
        weights: &Weights,
    ) -> Result<Entry> {
        let mut layout = weights.layout(name)?;
        if transposed {
            let ([rows, columns] | [_, rows, columns]) = &mut layout.shape[..] else {
                bail!(
                    "Export: {name:?} has shape {:?}; only matrices and stacks of them can be \
                     transposed",
                    layout.shape
                );
            };
            std::mem::swap(rows, columns);
        }
        if !layout.dtype.is_int() {
            layout.dtype = self.dtype;
        }
        Ok(Entry {
            name_in_file,
            source: Source::Weight {
                name: name.into(),
                transposed,
            },
            layout,
        })
    }

    /// Writes a safetensors file into the empty `file`, which will later be at `path`.
    fn write_tensors(
        &self,
        file: &File,
        path: &Path,
        entries: &[Entry],
        weights: &Weights,
    ) -> Result<()> {
        // transformers needs this entry to know how the tensors are laid out.
        let metadata = Metadata::from([("format".into(), "pt".into())]);
        let infos = infos_of(entries)?;
        let writer = Writer::new(file, path, &infos, &metadata)?;
        // The pieces of a stack follow one another, so each stack is fetched once.
        let mut stack: Option<(&str, Tensor)> = None;
        for entry in entries {
            let layout = &entry.layout;
            let tensor = match &entry.source {
                Source::Weight { name, transposed } => {
                    let value = converted(name, layout.dtype, weights)?;
                    if *transposed {
                        value.t()?.contiguous()?
                    } else {
                        value
                    }
                }
                Source::Piece { name, index } => {
                    let whole = match stack.take() {
                        Some((fetched, whole)) if fetched == name => whole,
                        _ => converted(name, layout.dtype, weights)?,
                    };
                    let pieces = whole.reshape(((), layout.shape[0], layout.shape[1]))?;
                    stack = Some((name, whole));
                    pieces.get(*index)?.force_contiguous()?
                }
                Source::Copy(tensor) => tensor.read_exactly()?,
                Source::Constant(tensor) => tensor.clone(),
            };
            writer.put(&entry.name_in_file, &tensor)?;
        }
        writer.finish(&metadata)
    }
}

/// The model's weight `name` in `dtype`, unless it has integers.
fn converted(name: &str, dtype: DType, weights: &Weights) -> Result<Tensor> {
    let tensor = weights.value_for(name, dtype)?;
    if tensor.dtype().is_int() {
        return Ok(tensor);
    }
    tensor.to_dtype(dtype)
}

fn infos_of(entries: &[Entry]) -> Result<Infos> {
    let mut layouts = Vec::new();
    for entry in entries {
        layouts.push((entry.name_in_file.clone(), entry.layout.clone()));
    }
    arrange(layouts)
}

fn shard_name(index: usize, shard_count: usize) -> String {
    if shard_count == 1 {
        return SINGLE_FILE.into();
    }
    format!("model-{:05}-of-{shard_count:05}.safetensors", index + 1)
}

/// Whether `name` is one that [`Export::save_folder`] gives to weights or to their index.
fn is_file_of_weights(name: &str) -> bool {
    if let Some(rest) = name.strip_prefix("model-")
        && let Some(numbers) = rest.strip_suffix(".safetensors")
        && let Some((number, count)) = numbers.split_once("-of-")
    {
        return number.parse::<u32>().is_ok() && count.parse::<u32>().is_ok();
    }
    name == SINGLE_FILE || name == INDEX
}

impl std::fmt::Debug for Export<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Export")
            .field("dtype", &self.dtype)
            .field("ties", &self.ties)
            .field("files", &self.files.keys())
            .finish_non_exhaustive()
    }
}
