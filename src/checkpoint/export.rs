use super::writer::{Writer, arrange};
use crate::check;
use crate::param::MixedVarMap;
use crate::state::Layout;
use crate::stateful::Part;
use candle_core::{DType, Device, Result, Tensor, bail};
use std::collections::BTreeMap;
use std::path::Path;

pub(super) type Rename<'a> = Box<dyn Fn(&str) -> Option<String> + 'a>;
pub(super) type Test<'a> = Box<dyn Fn(&str) -> bool + 'a>;

/// Writes a model's weights as plain safetensors, which `candle_nn::VarBuilder`, Python's
/// safetensors and transformers load. Values come from the f32 masters, rounded once. A quantized weight is expanded, and
/// an adapter is merged into its weight.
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
        if let Some(parts @ 2..) = vars.coordinator().map(|coordinator| coordinator.model_parts()) {
            bail!(
                "Export: the model is split over {parts} workers, and this rank has only its part; save a \
                 checkpoint, and load that in one process"
            );
        }
        let _claim = vars.storages().read();
        let renamed =
            |name: String| Some([self.rename.as_ref().map_or(Some(name.clone()), |f| f(&name))?, name]);
        let names = vars.model_parameters().into_iter().map(|parameter| parameter.name.clone());
        let entries: Vec<_> = names.filter_map(renamed).chain(self.ties.clone()).collect();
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
            let own = Layout::of(&oriented(name, vars.parameter(name)?.like().detach())?);
            Ok((saved.clone(), if own.dtype.is_int() { own } else { Layout { dtype, ..own } }))
        });
        let infos = arrange(layouts.collect::<Result<Vec<_>>>()?.into_iter())?;
        // transformers goes by this to know how the tensors are laid out.
        let metadata = BTreeMap::from([("format".into(), "pt".into())]);
        let writer = Writer::create(path.as_ref(), &infos, &metadata)?;
        for [saved, name] in &entries {
            let parameter = vars.parameter(name)?;
            let values = if parameter.like().dtype().is_int() {
                parameter.var.as_detached_tensor().to_device(&Device::Cpu)?
            } else {
                let values = parameter.merged_value()?;
                if check::too_large(&values, dtype)?.is_some() {
                    bail!("Export: {name:?} has values too large for {}; use a wider dtype", dtype.as_str());
                }
                values.to_dtype(dtype)?
            };
            writer.put(saved, &oriented(name, values)?.contiguous()?)?;
        }
        writer.finish(&metadata)
    }
}

impl std::fmt::Debug for Export<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Export").field("dtype", &self.dtype).field("ties", &self.ties).finish_non_exhaustive()
    }
}
