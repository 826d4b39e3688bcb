//! Loads pretrained weights into a model.

mod building;
pub(super) mod catalog;
mod experts;
mod fill;
mod index;
mod json;
mod mxfp4;
mod pickle;
mod quantized;
mod source;
pub(super) mod stored;
mod weight_file;

pub(crate) use json::read_json;

use super::error::LoadReport;
use super::{NameTest, Rename, Tie};
use crate::param::MixedVarMap;
use building::BuildLoader;
use candle_core::{DType, Result, bail};
use catalog::Catalog;
use fill::Filler;
use safetensors::Dtype;
use std::collections::BTreeMap;
use std::path::Path;

/// Loads pretrained weights into a model, from a safetensors file, PyTorch's `.bin`, or a Hugging
/// Face folder.
///
/// The file may be in f64, f32, f16, bf16 or an 8-bit float. Masters get its values in f32, and
/// weights get them rounded. A rank that has only a part of a weight keeps only that part.
///
/// # Errors
/// A file that is damaged or does not fit gives a [`BadFile`](super::BadFile), and the map is then
/// as it was. A quantized checkpoint, whose weights need the scales beside them, does not fit.
///
/// ```no_run
/// # use candle_apex::checkpoint::Import;
/// # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::Bf16);
/// Import::new()
///     .rename(|name| Some(name.strip_prefix("transformer.").unwrap_or(name).into()))
///     .transpose(|name| name.ends_with("c_fc.weight"))
///     .tie("lm_head.weight", "wte.weight")
///     .load("distilgpt2", &vars)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Default)]
pub struct Import<'a> {
    rename: Option<Rename<'a>>,
    transpose: Option<NameTest<'a>>,
    ties: Vec<Tie>,
    /// The tables that may grow, each with the number of rows that it is to have.
    grown: BTreeMap<String, usize>,
    partial: bool,
    stack_experts: bool,
}

impl<'a> Import<'a> {
    /// An import of a file whose names and shapes are the model's.
    pub fn new() -> Self {
        Self::default()
    }

    /// Maps each name in the file to its name in the model, or to `None` to skip the tensor.
    #[must_use]
    pub fn rename(mut self, rename: impl Fn(&str) -> Option<String> + 'a) -> Self {
        self.rename = Some(Box::new(rename));
        self
    }

    /// Transposes the matrices whose names, after renaming, pass `test`. Of a stack of matrices, it
    /// transposes each.
    #[must_use]
    pub fn transpose(mut self, test: impl Fn(&str) -> bool + 'a) -> Self {
        self.transpose = Some(Box::new(test));
        self
    }

    /// Makes `alias` another name for `name`, after renaming. The file and the model may each have
    /// either name or both. If the file has both, the two tensors must be equal.
    #[must_use]
    pub fn tie(mut self, alias: &str, name: &str) -> Self {
        self.ties.push(Tie {
            alias: alias.into(),
            name: name.into(),
        });
        self
    }

    /// Lets the model's table `name` have `rows` where the file's has fewer, as after new tokens
    /// were added. Each new row starts as the mean of the file's, so its token starts out unlikely.
    #[must_use]
    pub fn grow_rows(mut self, name: &str, rows: usize) -> Self {
        self.grown.insert(name.into(), rows);
        self
    }

    setters! {
        /// Skips and reports the names that only one side has, instead of refusing the file.
        partial: bool,
        /// Also takes [a mixture's experts](crate::moe::Experts) in the two other forms that
        /// transformers stores: a `gate_proj`, `up_proj` and `down_proj` for each `experts.INDEX`, or
        /// each stack as `_blocks` and `_scales` in MXFP4.
        stack_experts: bool,
    }

    pub(super) fn is_transposed(&self, name: &str) -> bool {
        self.transpose.as_ref().is_some_and(|test| test(name))
    }

    /// Loads from a file, from a `*.index.json` with its shards, or from a folder with one of
    /// these. Adapters stay as they are.
    pub fn load(&self, path: impl AsRef<Path>, vars: &MixedVarMap) -> Result<LoadReport> {
        if vars.len() == 0 {
            bail!("Import::load: the MixedVarMap is empty; build the model first");
        }
        let catalog = Catalog::open(path.as_ref(), self)?;
        Filler::new()?.check_and_fill(&catalog, vars, |_| false)
    }

    /// Runs `build`, which makes a model from the map's builders, and loads each weight at the
    /// moment when the model asks for it. So what the model computes from a weight is computed from
    /// the file's values, and no weight that the file has is first drawn at random.
    pub fn build<M>(
        &self,
        path: impl AsRef<Path>,
        vars: &MixedVarMap,
        build: impl FnOnce() -> Result<M>,
    ) -> Result<(M, LoadReport)> {
        let catalog = Catalog::open(path.as_ref(), self)?;
        BuildLoader::run(catalog, vars, build)
    }
}

impl std::fmt::Debug for Import<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Import")
            .field("ties", &self.ties)
            .field("partial", &self.partial)
            .finish_non_exhaustive()
    }
}

/// The float dtype that most elements of a pretrained model are stored in. It takes the same paths
/// as [`Import`]. An 8-bit float counts as f16, which holds all its values.
pub fn stored_dtype(path: impl AsRef<Path>) -> Result<DType> {
    let files = index::open(path.as_ref())?;
    let element_count = |dtype: DType| {
        let mut count = 0;
        for info in files.iter().flat_map(|file| file.tensors().values()) {
            let counted_as = match info.dtype {
                Dtype::F8_E4M3 | Dtype::F8_E5M2 => Dtype::F16,
                other => other,
            };
            if counted_as == dtype.into() {
                count += info.shape.iter().product::<usize>();
            }
        }
        count
    };
    // Of equal counts, the last wins.
    let candidates = [DType::F16, DType::BF16, DType::F64, DType::F32].into_iter();
    let commonest = candidates.max_by_key(|&dtype| element_count(dtype));
    Ok(commonest.unwrap_or(DType::F32))
}

/// The names of all tensors of a pretrained model.
pub(crate) fn tensor_names(path: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for file in index::open(path)? {
        names.extend(file.tensors().keys().cloned());
    }
    Ok(names)
}
