use super::writer::{Writer, arrange};
use crate::amp::MixedVarMap;
use crate::kernels::l2norm::sum_squares;
use crate::kernels::{Workspace, dense};
use crate::state::{Layout, Part};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::collections::BTreeMap;
use std::path::Path;

pub(super) type Rename<'a> = Box<dyn Fn(&str) -> Option<String> + 'a>;
pub(super) type Test<'a> = Box<dyn Fn(&str) -> bool + 'a>;

/// Writes a model's weights as plain safetensors, which `candle_nn::VarBuilder`, Python's
/// safetensors and transformers load. Values come from the f32 masters, rounded once.
///
/// ```no_run
/// # use candle_apex::checkpoint::Export;
/// # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::Bf16);
/// Export::new(candle_core::DType::BF16)
///     .rename(|name| Some(format!("transformer.{name}")))
///     .save("model.safetensors", &vars)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Export<'a> {
    dtype: DType,
    rename: Option<Rename<'a>>,
    transpose: Option<Test<'a>>,
    ties: Vec<[String; 2]>,
}

impl<'a> Export<'a> {
    /// In f64, f32, f16, bf16 or f8e4m3, under the model's own names.
    pub fn new(dtype: DType) -> Self {
        Self { dtype, rename: None, transpose: None, ties: Vec::new() }
    }

    /// Maps each of the model's names to the one in the file, or to `None` for a weight to leave out.
    #[must_use]
    pub fn rename(self, rename: impl Fn(&str) -> Option<String> + 'a) -> Self {
        Self { rename: Some(Box::new(rename)), ..self }
    }

    /// Transposes the matrices whose names in the model pass `test`.
    #[must_use]
    pub fn transpose(self, test: impl Fn(&str) -> bool + 'a) -> Self {
        Self { transpose: Some(Box::new(test)), ..self }
    }

    /// Also writes the model's weight `name` under `alias`, as it stands, for readers that do not tie them.
    #[must_use]
    pub fn tie(mut self, alias: &str, name: &str) -> Self {
        self.ties.push([alias.into(), name.into()]);
        self
    }

    /// Writes one file, as safely as [`save`](super::save) does. A value too large for the dtype is an error.
    pub fn save(&self, path: impl AsRef<Path>, vars: &MixedVarMap) -> Result<()> {
        let dtype = self.dtype;
        if !matches!(dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16 | DType::F8E4M3) {
            bail!("Export: the dtype is {}; use f64, f32, f16, bf16 or f8e4m3", dtype.as_str());
        }
        if let Some(world) = vars.world().filter(|world| world.workers() > 1) {
            bail!(
                "Export: the model is split over {} workers, and this rank has only its part; save a checkpoint, and \
                 load that in one process",
                world.workers()
            );
        }
        let renamed =
            |name: String| Some([self.rename.as_ref().map_or(Some(name.clone()), |f| f(&name))?, name]);
        let entries: Vec<_> = vars.names().into_iter().filter_map(renamed).chain(self.ties.clone()).collect();
        if entries.is_empty() {
            bail!(
                "Export: there is no weight to write; build the model first, and see that `rename` keeps some"
            );
        }
        let oriented =
            |name: &str, tensor: Tensor| match self.transpose.as_ref().is_some_and(|test| test(name)) {
                true if tensor.rank() != 2 => {
                    bail!("Export: {name:?} has shape {:?}; only matrices can be transposed", tensor.dims())
                }
                true => tensor.t(),
                false => Ok(tensor),
            };
        let layouts = entries.iter().map(|[saved, name]| {
            let shape = oriented(name, vars.var(name)?.as_detached_tensor())?.dims().into();
            Ok((saved.clone(), Layout { dtype, shape }))
        });
        let infos = arrange(layouts.collect::<Result<Vec<_>>>()?.into_iter())?;
        // transformers goes by this to know how the tensors are laid out.
        let metadata = BTreeMap::from([("format".into(), "pt".into())]);
        let writer = Writer::create(path.as_ref(), &infos, &metadata)?;
        for [saved, name] in &entries {
            let Some(values) =
                narrowed(&oriented(name, vars.master(name)?.to_device(&Device::Cpu)?)?, dtype)?
            else {
                bail!("Export: {name:?} has values too large for {}; use a wider dtype", dtype.as_str());
            };
            writer.put(saved, &values.contiguous()?)?;
        }
        writer.finish(&metadata)
    }
}

impl std::fmt::Debug for Export<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Export").field("dtype", &self.dtype).field("ties", &self.ties).finish_non_exhaustive()
    }
}

/// A tensor on the host in `dtype`, or `None` if a finite value is too large for that.
pub(super) fn narrowed(values: &Tensor, dtype: DType) -> Result<Option<Tensor>> {
    // The least magnitude that does not round to the largest finite value.
    let limit = match dtype {
        DType::F8E4M3 => 464.0,
        DType::F16 => 65520.0,
        DType::BF16 => f64::from(f32::from_bits(0x7f7f_8000)),
        DType::F32 => f64::from(f32::MAX).next_up(),
        _ => f64::INFINITY,
    };
    // The norm is quick to take, and nearly always settles it.
    let surely_fits = values.dtype() != DType::F64 && {
        let squares =
            sum_squares(&Device::Cpu, &mut Workspace::default(), [Some(&dense(values)?)].into_iter())?;
        squares.to_vec1::<f64>()?[0].sqrt() < limit
    };
    if !surely_fits {
        let wide = values.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?;
        if wide.iter().any(|value| value.is_finite() && value.abs() >= limit) {
            return Ok(None);
        }
    }
    values.to_dtype(dtype).map(Some)
}
