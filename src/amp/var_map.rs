use super::{Parameter, Precision};
use crate::check::Pair;
use crate::comm::World;
use crate::kernels::{self, device::copy_to};
use crate::state::{Part, Restorer, Saver};
use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

type NameTest = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// A model's named weights in one [`Precision`], each half weight with an f32 master that the
/// optimizer updates.
///
/// It takes the place of `candle_nn::VarMap`, for any model that is built from a `VarBuilder`.
/// Clones share the same weights. A weight may also be changed through its `Var`: the next step
/// sees that it no longer matches its master, and starts from the weight.
///
/// ```
/// # use candle_apex::amp::{MixedVarMap, Precision};
/// # use candle_core::{DType, Device};
/// let vars = MixedVarMap::new(Precision::Bf16).seed(7).keep_f32(|name| name.starts_with("norm."));
/// let vb = vars.var_builder(&Device::Cpu);
/// let layer = candle_apex::linear(8, 8, vb.pp("layer"))?;
/// let norm = candle_apex::layer_norm(8, 1e-5, vb.pp("norm"))?;
/// assert_eq!((layer.weight().dtype(), norm.weight().dtype()), (DType::BF16, DType::F32));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct MixedVarMap {
    precision: Precision,
    shared: Arc<Mutex<Shared>>,
}

#[derive(Default)]
struct Shared {
    parameters: BTreeMap<String, Arc<Parameter>>,
    rules: Rules,
}

/// How parameters are made.
#[derive(Clone, Default)]
struct Rules {
    seed: u64,
    keep_f32: Vec<NameTest>,
    /// Each with the state that it sets; the last that matches wins.
    freezes: Vec<(NameTest, bool)>,
}

impl MixedVarMap {
    /// An empty map, with the seed 0.
    pub fn new(precision: Precision) -> Self {
        Self { precision, shared: Arc::default() }
    }

    /// Sets the seed for parameters made from now on.
    ///
    /// Initial values depend only on the seed and the parameter's name, not on the device, the
    /// precision or the order of creation. Two models that should differ need different seeds.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        self.lock().rules.seed = seed;
        self
    }

    /// Makes the parameters whose names pass `test` in f32, from now on. This crate's norms take
    /// f32 weights with half input. `vb.to_dtype(DType::F32)` does the same for one module.
    #[must_use]
    pub fn keep_f32(self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.lock().rules.keep_f32.push(Arc::new(test));
        self
    }

    /// The precision that the map was made with.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// A builder that makes parameters on `device`. One map may have builders for several devices.
    pub fn var_builder(&self, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(Backend(self.clone())), self.precision.dtype(), device.clone())
    }

    /// Stops the training of parameters whose names pass `test`, present and future, and returns how
    /// many present ones do.
    ///
    /// Freezing before the model is built also saves their masters, moments and gradients.
    pub fn freeze(&self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> usize {
        self.set_frozen(Arc::new(test), true)
    }

    /// Undoes [`freeze`](Self::freeze) for the names that pass `test`, and returns how many present
    /// ones do.
    ///
    /// A model that was built while they were frozen holds them detached: build it again from
    /// [`var_builder`](Self::var_builder), which hands out the same weights.
    pub fn unfreeze(&self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> usize {
        self.set_frozen(Arc::new(test), false)
    }

    /// A map of the present parameters whose names pass `test`, sharing them with this one: for
    /// giving parts of a model to different optimizers.
    #[must_use]
    pub fn subset(&self, test: impl Fn(&str) -> bool) -> Self {
        let chosen = self.parameters().into_iter().filter(|parameter| test(&parameter.name));
        let parameters = chosen.map(|parameter| (parameter.name.clone(), parameter)).collect();
        let rules = self.lock().rules.clone();
        Self { precision: self.precision, shared: Arc::new(Mutex::new(Shared { parameters, rules })) }
    }

    /// The names of all parameters, sorted.
    pub fn names(&self) -> Vec<String> {
        self.lock().parameters.keys().cloned().collect()
    }

    /// All weights, frozen ones too, in the order of [`names`](Self::names).
    pub fn all_vars(&self) -> Vec<Var> {
        self.parameters().iter().map(|parameter| parameter.var.clone()).collect()
    }

    /// The weight called `name`, as the model has it.
    pub fn var(&self, name: &str) -> Result<Var> {
        Ok(self.parameter(name)?.var.clone())
    }

    /// A copy of the full f32 value of `name`.
    pub fn master(&self, name: &str) -> Result<Tensor> {
        self.parameter(name)?.exact_value()
    }

    /// Sets `name` from a float tensor of its shape on any device. The master keeps what the
    /// weight rounds away.
    pub fn set(&self, name: &str, value: &Tensor) -> Result<()> {
        let parameter = self.parameter(name)?;
        let like = (format_args!("{name:?}"), parameter.var.as_tensor());
        Pair { op: "MixedVarMap::set", given: ("the value", value), like }.same_shape()?;
        let value = if value.dtype() == DType::F64 { value.to_dtype(DType::F32)? } else { value.clone() };
        kernels::check_supported(&value, format_args!("MixedVarMap::set: the value for {name:?}"))?;
        parameter.set(&copy_to(&value.detach(), parameter.var.device())?)
    }

    /// In the order of their names.
    pub(crate) fn parameters(&self) -> Vec<Arc<Parameter>> {
        self.lock().parameters.values().cloned().collect()
    }

    /// The number of parameters, which only grows.
    pub(crate) fn len(&self) -> usize {
        self.lock().parameters.len()
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, name: &str) -> Option<Arc<Parameter>> {
        self.lock().parameters.get(name).cloned()
    }

    fn parameter(&self, name: &str) -> Result<Arc<Parameter>> {
        self.find(name).ok_or_else(|| {
            Error::msg(format!(
                "the MixedVarMap has no parameter {name:?}; build the model first, and see `names()`"
            ))
        })
    }

    fn set_frozen(&self, test: NameTest, frozen: bool) -> usize {
        self.lock().rules.freezes.push((test.clone(), frozen));
        let matching: Vec<_> =
            self.parameters().into_iter().filter(|parameter| test(&parameter.name)).collect();
        matching.iter().for_each(|parameter| parameter.set_frozen(frozen));
        matching.len()
    }
}

impl std::fmt::Debug for MixedVarMap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MixedVarMap")
            .field("precision", &self.precision)
            .field("names", &self.names())
            .finish()
    }
}

impl Part for MixedVarMap {
    fn world(&self) -> Option<World> {
        self.lock().parameters.values().find_map(|parameter| parameter.world()).cloned()
    }

    fn save(&self, out: &mut Saver) -> Result<()> {
        if self.len() == 0 {
            bail!("cannot save {:?}: the MixedVarMap is empty; build the model first", out.part);
        }
        self.parameters().iter().try_for_each(|parameter| {
            out.tensor(&format!("weight/{}", parameter.name), &parameter.var)?;
            parameter.save_master(&parameter.name, out)
        })
    }

    fn restore<'a>(&'a mut self, input: &mut Restorer<'a>) -> Result<()> {
        if self.len() == 0 {
            bail!("cannot load {:?}: the MixedVarMap is empty; build the model first", input.part);
        }
        for parameter in self.parameters() {
            if input.fill(&format!("weight/{}", parameter.name), &parameter.var)? {
                parameter.restore_master(&parameter.name, input)?;
            }
        }
        Ok(())
    }
}

struct Backend(MixedVarMap);

impl SimpleBackend for Backend {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        kernels::check_device(device)?;
        kernels::check_dtype(dtype, format_args!("the dtype asked for {name:?}"))?;
        // Users' tests run and values are drawn with the lock released: both may take any time.
        let rules = self.0.lock().rules.clone();
        let dtype = if rules.keep_f32.iter().any(|test| test(name)) { DType::F32 } else { dtype };
        let parameter = match self.0.find(name) {
            Some(parameter) => parameter,
            None => {
                if dtype == DType::BF16 {
                    kernels::device::check_bf16(
                        device,
                        &format!("{name:?} is to be"),
                        "use the precision f16",
                    )?;
                }
                let frozen =
                    rules.freezes.iter().rfind(|(test, _)| test(name)).is_some_and(|(_, frozen)| *frozen);
                let exact =
                    Tensor::from_vec(super::init::values(rules.seed, name, &shape, init)?, &shape, device)?;
                let parameter = Parameter::new(name.into(), exact, dtype, frozen)?.registered();
                self.0.lock().parameters.entry(name.into()).or_insert(parameter).clone()
            }
        };
        let var = &parameter.var;
        if var.shape() != &shape || var.dtype() != dtype || !kernels::device::same_queue(var.device(), device)
        {
            let describe = |dtype: DType, shape: &Shape, device| {
                format!("{} {:?} on {}", dtype.as_str(), shape.dims(), crate::device::name(device))
            };
            bail!(
                "{name:?} exists as {} but is asked for as {}; use one builder for it, or another name",
                describe(var.dtype(), var.shape(), var.device()),
                describe(dtype, &shape, device)
            );
        }
        Ok(parameter.hand_out())
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.get(self.0.parameter(name)?.var.shape().clone(), name, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.find(name).is_some()
    }
}
