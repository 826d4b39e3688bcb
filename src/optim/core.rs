//! What all optimizers share: checking gradients, the norm, clipping and the decision to skip.

use super::group::CommonConfig;
use super::missing::{self, MissingGrads};
use super::shard::{Grads, Shard, Slot};
use super::{FusedOptimizer, ParamState, StepReport};
use crate::amp::{MixedVarMap, Parameter};
use crate::kernels::step::{Clip, Update, judge, new_verdict, verdict};
use crate::kernels::{self, storage_key};
use crate::multi_tensor::add_up;
use crate::{autograd, check, device};
use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var, bail};
use candle_nn::VarMap;
use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, PoisonError};

/// An algorithm: all that is not shared.
pub trait Rule: std::fmt::Debug + Send + Sync {
    /// The algorithm with the options that are on. A checkpoint loads only into a rule of the same name.
    fn name(&self) -> String;

    /// The names of the f32 tensors that it keeps for each parameter, in the order of the table's columns.
    fn moments(&self) -> &'static [&'static str];

    /// The weight with which a gradient enters the first moment.
    fn grad_weight(&self, beta1: f64) -> f64 {
        1.0 - beta1
    }

    fn clip(&self, max_norm: f64) -> Clip {
        Clip::to(max_norm)
    }

    fn apply(&self, update: Update) -> Result<()>;
}

/// Seals [`FusedOptimizer`]: it cannot be named outside the crate.
pub trait HasCore {
    fn core(&self) -> &Core;
    fn core_mut(&mut self) -> &mut Core;
}

pub struct Core {
    pub(crate) lr: f64,
    pub(super) rule: Box<dyn Rule>,
    pub(super) clip_norm: Option<f64>,
    pub(super) shards: Vec<Shard>,
    /// The weights' storage keys, sorted.
    storages: Vec<usize>,
    missing: MissingGrads,
    /// The map that the parameters came from, and its size at the time.
    pub(super) source: Option<(MixedVarMap, usize)>,
    pub(super) last_verdict: Option<Tensor>,
}

/// `algorithm`, followed by the names of the options that are on.
pub fn rule_name(algorithm: &str, options: &[(&str, bool)]) -> String {
    options
        .iter()
        .filter(|(_, on)| *on)
        .fold(algorithm.into(), |name, (option, _)| format!("{name} {option}"))
}

impl Core {
    pub(super) fn new(vars: Vec<Var>, config: &CommonConfig, rule: Box<dyn Rule>) -> Result<Self> {
        let mut floats: Vec<_> =
            vars.into_iter().enumerate().filter(|(_, var)| !var.dtype().is_int()).collect();
        // `VarMap::all_vars` comes in hash order, which must not reach the order of sums.
        floats.sort_by_key(|(_, var)| autograd::serial(var.id()));
        floats.dedup_by_key(|(_, var)| var.id());
        let adopt = |(index, var): (usize, Var)| {
            Arc::new(Parameter::adopt(format!("variable {index} of shape {:?}", var.dims()), var))
        };
        Self::build(floats.into_iter().map(adopt).collect(), None, false, config, rule)
    }

    pub(super) fn for_var_map(vars: &VarMap, config: &CommonConfig, rule: Box<dyn Rule>) -> Result<Self> {
        let vars = BTreeMap::from_iter(vars.data().lock().unwrap_or_else(PoisonError::into_inner).clone());
        let mut seen = HashSet::new();
        let trained = |(name, var): &(String, Var)| {
            !var.dtype().is_int() && !missing::is_running_statistic(name) && seen.insert(var.id())
        };
        let parameters: Vec<_> = vars
            .into_iter()
            .filter(trained)
            .map(|(name, var)| Arc::new(Parameter::adopt(name, var)))
            .collect();
        if parameters.is_empty() {
            bail!("for_var_map: the VarMap has nothing to train; build the model before its optimizer");
        }
        Self::build(parameters, None, true, config, rule)
    }

    pub(super) fn for_vars(vars: &MixedVarMap, config: &CommonConfig, rule: Box<dyn Rule>) -> Result<Self> {
        let mut parameters = vars.parameters();
        if parameters.is_empty() {
            bail!("for_vars: the MixedVarMap is empty; build the model before its optimizer");
        }
        let source = (vars.clone(), parameters.len());
        parameters.retain(|parameter| !missing::is_running_statistic(&parameter.name));
        Self::build(parameters, Some(source), true, config, rule)
    }

    fn build(
        parameters: Vec<Arc<Parameter>>,
        source: Option<(MixedVarMap, usize)>,
        named: bool,
        config: &CommonConfig,
        rule: Box<dyn Rule>,
    ) -> Result<Self> {
        for parameter in &parameters {
            kernels::check_supported(&parameter.var, &parameter.name)?;
        }
        let settings = config.resolve(&parameters, named)?;
        let mut storages: Vec<_> = parameters.iter().map(|parameter| storage_key(&parameter.var)).collect();
        storages.sort_unstable();
        // Plain variables have no names, so a checkpoint knows them by the order in which they were made.
        let slots = parameters.into_iter().zip(settings).enumerate().map(|(index, (parameter, hyper))| {
            let key = if named { parameter.name.clone() } else { index.to_string() };
            Slot { parameter, key, hyper, moments: Vec::new() }
        });
        let groups = device::group(slots, |slot| slot.parameter.var.device());
        let shards = groups.into_iter().map(|(device, members)| Shard::new(device, members, &*rule));
        Ok(Self {
            lr: config.lr,
            clip_norm: config.clip_norm,
            shards: shards.collect::<Result<_>>()?,
            storages,
            missing: if named { MissingGrads::Refuse } else { MissingGrads::Warn },
            source,
            last_verdict: None,
            rule,
        })
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.shards.iter().map(Shard::device)
    }

    /// Does what a replay of a captured step cannot, and returns which parameters are frozen.
    pub(crate) fn get_ready(&mut self) -> Result<Vec<bool>> {
        self.send_lr()?;
        Ok(self.shards.iter().flat_map(|shard| &shard.slots).map(|slot| slot.parameter.is_frozen()).collect())
    }

    /// Everything that can refuse a step. Gives each shard's gradients.
    fn gather(&mut self, grads: &GradStore) -> Result<Vec<Grads>> {
        self.send_lr()?;
        let mut missing = Vec::new();
        let gathered =
            self.shards.iter().map(|shard| shard.gather(grads, &mut missing)).collect::<Result<Vec<_>>>()?;
        self.missing.report(&missing)?;
        for (shard, grads) in self.shards.iter_mut().zip(&gathered) {
            shard.make_ready(grads, &*self.rule)?;
        }
        Ok(gathered)
    }

    /// Also refuses a map that has grown.
    fn send_lr(&mut self) -> Result<()> {
        check::non_negative("the learning rate", self.lr)?;
        if let Some((vars, known)) = &self.source
            && vars.len() != *known
        {
            bail!(
                "{} parameters were added to the MixedVarMap after this optimizer was made, and would not be \
                 trained; make it after the whole model, or from a `subset`",
                vars.len() - known
            );
        }
        self.shards.iter_mut().try_for_each(|shard| shard.send_lr(self.lr))
    }

    pub(super) fn last_step(&self) -> Result<Option<StepReport>> {
        let values = self.last_verdict.as_ref().map(Tensor::to_vec1::<f64>).transpose()?;
        Ok(values.map(|values| StepReport {
            grad_norm: values[verdict::NORM],
            skipped: values[verdict::SKIP] != 0.0,
        }))
    }

    pub(super) fn param_state(&self, var: &Var) -> Result<ParamState> {
        match self.shards.iter().find_map(|shard| shard.param_state(var, &*self.rule).transpose()) {
            Some(state) => state,
            None => {
                bail!("param_state: the variable of shape {:?} is not one of this optimizer's", var.dims())
            }
        }
    }
}

impl std::fmt::Debug for Core {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}, lr {}, {} parameters", self.rule, self.lr, self.storages.len())
    }
}

/// One step of several optimizers with one decision on skipping. `scaler` is the state of the scaler
/// that scaled the gradients. Returns a verdict, on the scaler's device, if any check was made.
pub fn step_together(
    optimizers: &mut [&mut dyn FusedOptimizer],
    grads: &GradStore,
    scaler: Option<&Tensor>,
) -> Result<Option<Tensor>> {
    let mut cores: Vec<&mut Core> = optimizers.iter_mut().map(|optimizer| optimizer.core_mut()).collect();
    let mut gathered = cores.iter_mut().map(|core| core.gather(grads)).collect::<Result<Vec<_>>>()?;
    // A gradient that is a view of a weight would change while it is being read.
    for grad in gathered.iter_mut().flatten().flatten().flatten() {
        let key = storage_key(grad);
        if cores.iter().any(|core| core.storages.binary_search(&key).is_ok()) {
            *grad = grad.force_contiguous()?;
        }
    }

    let mut verdicts = vec![None; cores.len()];
    if scaler.is_some() || cores.iter().any(|core| core.clip_norm.is_some()) {
        let devices = cores.iter().flat_map(|core| &core.shards).map(Shard::device);
        let home = scaler.map_or_else(|| device::home(devices), |scaler| scaler.device().clone());
        let mut squares = Vec::new();
        for (core, grads) in cores.iter_mut().zip(&gathered) {
            let sums = core.shards.iter_mut().zip(grads).map(|(shard, grads)| shard.sum_squares(grads));
            squares.push(add_up(&sums.collect::<Result<Vec<_>>>()?, &home)?);
        }
        let all_squares = add_up(&squares, &home)?;
        for ((core, own), verdict) in cores.iter().zip(&squares).zip(&mut verdicts) {
            let clip = core.clip_norm.map_or(Clip::NONE, |max_norm| core.rule.clip(max_norm));
            // The last one's memory again, since a captured step can neither free nor keep any.
            let reused =
                core.last_verdict.clone().filter(|last| kernels::device::same_queue(last.device(), &home));
            judge(
                own,
                &all_squares,
                scaler,
                clip,
                verdict.insert(reused.map_or_else(|| new_verdict(&home), Ok)?),
            )?;
        }
    }

    for ((core, grads), verdict) in cores.iter_mut().zip(&gathered).zip(&verdicts) {
        // Every device gets its copy first, since a copy waits for the work that is queued before it.
        let copies =
            core.shards.iter().map(|shard| shard.receive(verdict.as_ref())).collect::<Result<Vec<_>>>()?;
        for ((shard, grads), verdict) in core.shards.iter_mut().zip(grads).zip(copies) {
            shard.update(grads, verdict.as_ref(), &*core.rule)?;
        }
        core.last_verdict.clone_from(verdict);
    }
    Ok(verdicts.pop().flatten())
}
