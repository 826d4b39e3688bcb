//! The map that names a model's parameters. `builder.rs` makes them.

use super::draws::ModelDraws;
use super::rules::Rules;
use super::{Buffers, Marks, NameTest, Parameter, Precision, Weights, suits_fp8};
use crate::device::check;
use crate::device::check::Pair;
use crate::kernels;
use crate::state::access::Storages;
use crate::state::{Layout, Lineage};
use candle_core::{DType, Device, Result, Tensor, Var, bail};
use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A model's named weights in one [`Precision`]. Each half weight has an f32 master, which the
/// optimizer updates.
///
/// It takes the place of `candle_nn::VarMap`, for any model that is built from a `VarBuilder`.
/// Clones share the same weights. A weight may also be changed through its `Var`: the next step
/// sees that it no longer matches its master, and starts from the weight.
///
/// ```
/// # use candle_apex::amp::{MixedVarMap, Precision};
/// # use candle_core::{DType, Device};
/// let vars = MixedVarMap::new(Precision::Bf16)
///     .seed(7)
///     .keep_f32(|name| name.starts_with("norm."));
/// let vb = vars.var_builder(&Device::Cpu);
/// let layer = candle_apex::linear(8, 8, vb.pp("layer"))?;
/// let norm = candle_apex::layer_norm(8, 1e-5, vb.pp("norm"))?;
/// assert_eq!(layer.weight().dtype(), DType::BF16);
/// assert_eq!(norm.weight().dtype(), DType::F32);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct MixedVarMap {
    precision: Precision,
    contents: Arc<Mutex<Contents>>,
}

/// What the clones of a map share.
#[derive(Clone, Default)]
pub(super) struct Contents {
    pub parameters: BTreeMap<String, Arc<Parameter>>,
    pub rules: Rules,
    pub buffers: Buffers,
    pub weights: Weights,
    pub draws: Arc<ModelDraws>,
    lineage: Lineage,
}

impl MixedVarMap {
    /// An empty map, with the seed 0.
    pub fn new(precision: Precision) -> Self {
        Self {
            precision,
            contents: Arc::default(),
        }
    }

    /// Sets the seed for parameters made from now on, and for the model's
    /// [`nn::Dropout`](crate::nn::Dropout) layers.
    ///
    /// Initial values depend only on the seed and the parameter's name, not on the device, the
    /// precision or the order of creation. Two models that should differ need different seeds.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        self.lock().rules.seed = seed;
        self.lock().draws.set_seed(seed);
        self
    }

    /// Makes the parameters whose names pass `test` in f32, from now on. This crate's norms take
    /// f32 weights with half input. `vb.to_dtype(DType::F32)` does the same for one module.
    #[must_use]
    pub fn keep_f32(self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.lock().rules.keep_f32.push(Arc::new(test));
        self
    }

    /// Makes the parameters whose names pass `test` buffers, from now on.
    ///
    /// A buffer is state that the model updates by itself. It is saved and loaded, and never
    /// optimized. Integers, and candle's `running_mean` and `running_var`, always are buffers.
    #[must_use]
    pub fn buffers(self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.lock().rules.buffers.push(Arc::new(test));
        self
    }

    /// Keeps the matrices whose names pass `test` in NF4, from now on. That takes 4.5 bits an
    /// element, as in QLoRA. They are never trained, and are quantized as they are imported or set.
    ///
    /// Only this crate's `Linear` can apply such a weight. The tensor that a model gets has the
    /// weight's shape and holds NaN. The map's variables are the codes, under the weight's name,
    /// and their scales, under `NAME.absmax`.
    #[must_use]
    pub fn quantize_nf4(self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.lock().rules.nf4.push(Arc::new(test));
        self
    }

    /// Makes each [`Linear`](crate::Linear) whose weight's name passes `test`
    /// [multiply in FP8](crate::Linear::fp8), from now on.
    ///
    /// Weights, masters and checkpoints stay as they are. This crate's models never use FP8 for
    /// their output layers.
    #[must_use]
    pub fn fp8(self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.lock().rules.fp8.push(Arc::new(test));
        self
    }

    /// The matrices that [`fp8`](Self::fp8) chose, but that stay in the map's precision because one
    /// of their dimensions is no multiple of 16.
    pub fn unsuited_to_fp8(&self) -> Vec<String> {
        let mut names = Vec::new();
        for parameter in self.parameters() {
            let weight = parameter.like();
            if Marks::of(weight).is_fp8 && !suits_fp8(weight) {
                names.push(parameter.name.clone());
            }
        }
        names
    }

    /// The precision that the map was made with.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Stops the training of parameters whose names pass `test`, present and future. Returns how
    /// many of the present ones pass.
    ///
    /// Freezing before the model is built also saves the memory of masters, moments and gradients.
    pub fn freeze(&self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> usize {
        self.set_frozen(Arc::new(test), true)
    }

    /// Undoes [`freeze`](Self::freeze) for the names that pass `test`. Returns how many of the
    /// present parameters pass.
    ///
    /// A model that was built while they were frozen holds them detached. Build it again from
    /// [`var_builder`](Self::var_builder), which hands out the same weights.
    pub fn unfreeze(&self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> usize {
        self.set_frozen(Arc::new(test), false)
    }

    /// A map that shares the present parameters whose names pass `test` with this one. Use it to
    /// give parts of a model to different optimizers.
    ///
    /// If it has a weight and neither matrix of that weight's adapter, its builders and its exports
    /// give the weight without the adapter.
    #[must_use]
    pub fn subset(&self, test: impl Fn(&str) -> bool) -> Self {
        // The lock is released before `test` runs, since that may use the map.
        let mut contents = self.lock().clone();
        contents.parameters.retain(|name, _| test(name));
        Self {
            precision: self.precision,
            contents: Arc::new(Mutex::new(contents)),
        }
    }

    /// Whether the weight has an adapter, and this map is a subset that has none of its matrices.
    pub(crate) fn leaves_out_adapter_of(&self, weight: &Parameter) -> bool {
        let is_absent = |matrix: &Parameter| self.find(&matrix.name).is_none();
        weight
            .adapter()
            .is_some_and(|adapter| is_absent(&adapter.a) && is_absent(&adapter.b))
    }

    /// The names of all parameters, sorted.
    pub fn names(&self) -> Vec<String> {
        self.lock().parameters.keys().cloned().collect()
    }

    /// All weights, frozen ones too, in the order of [`names`](Self::names).
    pub fn all_vars(&self) -> Vec<Var> {
        self.parameters()
            .iter()
            .map(|parameter| parameter.var.clone())
            .collect()
    }

    /// The weight called `name`, as the model has it. If the weight is split over ranks, this is
    /// the part that this rank holds.
    pub fn var(&self, name: &str) -> Result<Var> {
        Ok(self.parameter(name)?.var.clone())
    }

    /// A copy of the full f32 value of `name`.
    pub fn master(&self, name: &str) -> Result<Tensor> {
        let parameter = self.parameter(name)?;
        parameter.note_master_read();
        parameter.value()
    }

    /// Sets `name` from a float tensor of its shape on any device. A finite value that is too large
    /// for the weight's dtype is an error.
    ///
    /// What becomes of a half weight's master depends on the value's dtype:
    ///
    /// - In the weight's own dtype, the value is an edit of the weight, such as a clamp. The master
    ///   stays as it is for each element that the edit leaves alone.
    /// - In any other dtype, the value is exact, and the master keeps what the weight rounds away.
    ///   A frozen weight that has no master gets one only if [`master`](Self::master) has been
    ///   called for it, as in a moving average. Otherwise it is rounded, and takes no more memory.
    pub fn set(&self, name: &str, value: &Tensor) -> Result<()> {
        let parameter = self.parameter(name)?;
        let Layout { dtype, shape } = parameter.full_layout();
        let like_weight = Tensor::zeros((), dtype, &Device::Cpu)?.broadcast_as(shape)?;
        let like = (format_args!("{name:?}"), &like_weight);
        let pair = Pair {
            op: "MixedVarMap::set",
            given: ("the value", value),
            like,
        };
        pair.same_shape()?;
        if dtype.is_int() {
            pair.same_dtype()?;
            return parameter.set_value(&kernels::dense(value)?);
        }

        let what = format_args!("MixedVarMap::set: the value for {name:?}");
        if value.dtype() != DType::F64 {
            kernels::check_supported(value, what)?;
        }
        check::fits(what, value, dtype)?;
        let value = match value.dtype() {
            DType::F64 => kernels::dense(&value.to_dtype(DType::F32)?)?,
            _ => kernels::dense(value)?,
        };
        parameter.set_keeping_precision(&value)?;
        parameter.imported_by.store(0, Relaxed);
        Ok(())
    }

    pub(crate) fn storages(&self) -> Storages {
        Storages::of(self.all_vars().iter().map(Var::as_tensor))
    }

    pub(crate) fn lineage(&self) -> Lineage {
        self.lock().lineage.clone()
    }

    /// All parameters, in the order of their names.
    pub(crate) fn parameters(&self) -> Vec<Arc<Parameter>> {
        self.lock().parameters.values().cloned().collect()
    }

    /// The parameters that the model asked for, without their adapters and NF4 scales.
    pub(crate) fn model_parameters(&self) -> Vec<Arc<Parameter>> {
        let mut parameters = self.parameters();
        let mut companions = HashSet::new();
        for parameter in &parameters {
            if let Some(adapted) = &parameter.adapted {
                companions.extend(adapted.companions().map(|companion| companion.var.id()));
            }
        }
        parameters.retain(|parameter| !companions.contains(&parameter.var.id()));
        parameters
    }

    /// Changes the rules and runs `build`. If that fails, the map is put back as it was. If it
    /// succeeds, the changes stay, except those to the pending names.
    pub(crate) fn try_build<M>(
        &self,
        change: impl FnOnce(&mut Rules),
        build: impl FnOnce() -> Result<M>,
    ) -> Result<M> {
        let before = self.lock().clone();
        change(&mut self.lock().rules);
        let built = build();
        let mut contents = self.lock();
        if built.is_ok() {
            contents.rules.pending = before.rules.pending;
            contents.rules.on_request = before.rules.on_request;
        } else {
            *contents = before;
        }
        built
    }

    /// Changes how an empty map will make its parameters.
    pub(crate) fn before_building(
        &self,
        call: &str,
        change: impl FnOnce(&mut Rules),
    ) -> Result<()> {
        let mut contents = self.lock();
        if !contents.parameters.is_empty() {
            bail!(
                "{call}: the map has {} parameters already; call it before the model is built",
                contents.parameters.len()
            );
        }
        change(&mut contents.rules);
        Ok(())
    }

    /// Whether the map was told to shard weights, and whether it was told to split layers.
    pub(crate) fn splits(&self) -> [bool; 2] {
        let rules = &self.lock().rules;
        [rules.replicas.is_some(), rules.layers.is_some()]
    }

    /// The number of parameters.
    pub(crate) fn len(&self) -> usize {
        self.lock().parameters.len()
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn find(&self, name: &str) -> Option<Arc<Parameter>> {
        self.lock().parameters.get(name).cloned()
    }

    pub(crate) fn parameter(&self, name: &str) -> Result<Arc<Parameter>> {
        let Some(parameter) = self.find(name) else {
            bail!(
                "the MixedVarMap has no parameter {name:?}; build the model first, and see \
                 `names()`"
            );
        };
        Ok(parameter)
    }

    fn set_frozen(&self, test: NameTest, frozen: bool) -> usize {
        self.lock().rules.freezes.push((test.clone(), frozen));
        let mut matching = self.parameters();
        matching.retain(|parameter| test(&parameter.name));
        for parameter in &matching {
            parameter.set_frozen(frozen);
        }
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
