use super::error::{Fault, LoadReport};
use super::export::{Rename, Test};
use super::file::TensorFile;
use super::{format, index};
use crate::check;
use crate::kernels::device::copy_to;
use crate::param::MixedVarMap;
use crate::state::Shard;
use candle_core::{DType, Device, Result, Tensor, bail};
use safetensors::Dtype;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Loads pretrained weights into a built model, from a safetensors file or a Hugging Face folder.
///
/// The file may be f64, f32, f16, bf16 or an 8-bit float. Masters get its values in f32, and weights
/// those rounded. Everything is checked before anything changes.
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
    transpose: Option<Test<'a>>,
    ties: Vec<[String; 2]>,
    partial: bool,
}

impl<'a> Import<'a> {
    /// For a file whose names and shapes are the model's.
    pub fn new() -> Self {
        Self::default()
    }

    /// Maps each name in the file to the model's, or to `None` for a tensor to pass over.
    #[must_use]
    pub fn rename(self, rename: impl Fn(&str) -> Option<String> + 'a) -> Self {
        Self { rename: Some(Box::new(rename)), ..self }
    }

    /// Transposes the matrices whose names, after renaming, pass `test`.
    #[must_use]
    pub fn transpose(self, test: impl Fn(&str) -> bool + 'a) -> Self {
        Self { transpose: Some(Box::new(test)), ..self }
    }

    /// Makes `alias` another name for `name`, after renaming. The file and the model may each have
    /// either or both. If the file has both, they must be equal.
    #[must_use]
    pub fn tie(mut self, alias: &str, name: &str) -> Self {
        self.ties.push([alias.into(), name.into()]);
        self
    }

    setters! {
        /// Passes over names that only one side has, and reports them, instead of refusing the file.
        partial: bool,
    }

    /// Loads from a file, a `*.index.json` with its shards, or a folder with one of these.
    pub fn load(&self, path: impl AsRef<Path>, vars: &MixedVarMap) -> Result<LoadReport> {
        let (path, names) = (path.as_ref(), vars.names());
        if names.is_empty() {
            bail!("Import::load: the MixedVarMap is empty; build the model first");
        }
        let files = index::open(path)?;
        let sources = self.sources(&files)?;
        let (mut report, mut conflicts) = (LoadReport::default(), Vec::new());
        let (mut plan, mut used) = (Vec::new(), BTreeSet::new());
        for name in &names {
            let Some((root, [source, twins @ ..])) =
                sources.get_key_value(self.root(name)).map(|(k, v)| (k, &v[..]))
            else {
                report.missing.push(name.clone());
                continue;
            };
            used.insert(root);
            conflicts.extend(source.conflict(twins, vars.var(name)?.as_tensor())?);
            plan.push((name, source));
        }
        let unused = sources.iter().filter(|(root, _)| !used.contains(root)).flat_map(|(_, sources)| sources);
        report.unexpected = unused.map(|source| source.name.into()).collect();
        let report = report.check(path, &conflicts, self.partial, "`rename` or `partial`")?;
        let _claim = vars.storages().write();
        for (name, source) in plan {
            let parameter = vars.parameter(name)?;
            let dtype = parameter.var.dtype();
            let values = if dtype.is_int() { source.read_as(dtype) } else { source.read() }?;
            let values = if values.dtype() == DType::F64 { values.to_dtype(DType::F32)? } else { values };
            parameter.set(&copy_to(&values, parameter.var.device())?)?;
        }
        Ok(report)
    }

    /// The name that stands for all that are tied with `name`.
    fn root<'n>(&'n self, name: &'n str) -> &'n str {
        let follow =
            |name: &'n str| self.ties.iter().find(|[alias, _]| alias == name).map(|[_, to]| to.as_str());
        // Bounded, since ties may form a ring.
        std::iter::successors(Some(name), |name| follow(name))
            .take(self.ties.len() + 1)
            .last()
            .unwrap_or(name)
    }

    /// The files' tensors, by the root of their name in the model.
    fn sources<'f>(&self, files: &'f [TensorFile]) -> Result<BTreeMap<String, Vec<Source<'f>>>> {
        let mut sources = BTreeMap::<_, Vec<_>>::new();
        for file in files {
            if format::is_checkpoint(file) {
                let detail =
                    "it is a training checkpoint; use `checkpoint::load`, or `load_partial` for its weights";
                return Err(Fault::Mismatch.in_file(&file.path, detail));
            }
            for name in file.tensors.keys() {
                let Some(renamed) = self.rename.as_ref().map_or(Some(name.clone()), |rename| rename(name))
                else {
                    continue;
                };
                let transposed = self.transpose.as_ref().is_some_and(|test| test(&renamed));
                sources.entry(self.root(&renamed).into()).or_default().push(Source {
                    file,
                    name,
                    transposed,
                });
            }
        }
        Ok(sources)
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

struct Source<'a> {
    file: &'a TensorFile,
    name: &'a str,
    transposed: bool,
}

impl Source<'_> {
    /// The dtype in which its bytes are read, and its shape for the model; or why it has none.
    fn layout(&self) -> std::result::Result<(DType, Vec<usize>), String> {
        let (name, info) = (self.name, &self.file.tensors[self.name]);
        let dtype = match info.dtype {
            Dtype::F64 => DType::F64,
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F8_E4M3 => DType::F8E4M3,
            Dtype::F8_E5M2 => DType::U8,
            other => {
                return Err(format!("{name:?} is {other} there, which is not a float of 8 bits or more"));
            }
        };
        match (self.transposed, &info.shape[..]) {
            (false, shape) => Ok((dtype, shape.into())),
            (true, &[rows, columns]) => Ok((dtype, vec![columns, rows])),
            (true, shape) => Err(format!("{name:?} has shape {shape:?}, so it cannot be transposed")),
        }
    }

    /// Why it cannot be loaded into `weight`, if it cannot. `twins` map to the same weight.
    fn conflict(&self, twins: &[Self], weight: &Tensor) -> Result<Option<String>> {
        let wanted = weight.dims();
        if weight.dtype().is_int() {
            let info = &self.file.tensors[self.name];
            let fits = info.dtype == weight.dtype().into() && info.shape == wanted && !self.transposed;
            let (name, dtype) = (self.name, weight.dtype().as_str());
            let there = format!("{} {:?}", info.dtype, info.shape);
            return Ok((!fits).then(|| format!("{name:?} is {there} there but {dtype} {wanted:?} here")));
        }
        for source in std::iter::once(self).chain(twins) {
            match source.layout() {
                Err(conflict) => return Ok(Some(conflict)),
                Ok((_, shape)) if shape != wanted => {
                    return Ok(Some(format!(
                        "{:?} has shape {shape:?} there but {wanted:?} here",
                        source.name
                    )));
                }
                Ok(_) => {}
            }
        }
        let (name, saved) = (self.name, self.file.tensors[self.name].dtype);
        let bits = |source: &Self| -> Result<Vec<u64>> {
            let values = source.read()?.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?;
            Ok(values.into_iter().map(f64::to_bits).collect())
        };
        for twin in twins {
            if bits(self)? != bits(twin)? {
                return Ok(Some(format!(
                    "{name:?} and {:?} differ there but are one weight here",
                    twin.name
                )));
            }
        }
        let may_overflow = saved == Dtype::F64 || (weight.dtype() == DType::F16 && saved != Dtype::F16);
        let overflows = may_overflow && check::too_large(&self.read()?, weight.dtype())?.is_some();
        Ok(overflows.then(|| format!("{name:?} has values too large for {}", weight.dtype().as_str())))
    }

    /// Its bytes as they are, on the host.
    fn read_as(&self, dtype: DType) -> Result<Tensor> {
        let shape = &self.file.tensors[self.name].shape[..];
        let raw = Tensor::zeros(shape, dtype, &Device::Cpu)?;
        self.file.read_into(self.name, &Shard::whole(shape), &raw).map(|_| raw)
    }

    /// On the host, in f64, f32, f16 or bf16.
    fn read(&self) -> Result<Tensor> {
        let (dtype, _) = self.layout().map_err(candle_core::Error::msg)?;
        let raw = self.read_as(dtype)?;
        let values = match dtype {
            DType::F8E4M3 => raw.to_dtype(DType::F32)?,
            // E5M2 is the upper byte of an f16.
            DType::U8 => {
                let bytes = raw.flatten_all()?.to_vec1::<u8>()?.into_iter();
                let halves = bytes.map(|byte| half::f16::from_bits(u16::from(byte) << 8));
                Tensor::from_vec(halves.collect(), raw.shape(), &Device::Cpu)?
            }
            _ => raw,
        };
        if self.transposed { values.t()?.contiguous() } else { Ok(values) }
    }
}
