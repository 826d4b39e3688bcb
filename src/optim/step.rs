//! One step of one or several optimizers: the norm, clipping, the decision to skip, and the update.

use super::core::Core;
use super::device_state::{DeviceState, Grads};
use super::{FusedOptimizer, ranks};
use crate::comm::{self, World};
use crate::device;
use crate::kernels::step::{Clip, decide_step, new_decision};
use crate::kernels::{self, storage_key};
use crate::multi_tensor::add_up;
use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, bail};

/// What a step needs of the scaler that scaled its gradients.
pub struct Scaling<'a> {
    pub state: &'a Tensor,
    /// Equal on all ranks if their scales are.
    pub description: &'a dyn std::fmt::Debug,
    /// Whether this rank has heard of a stall.
    pub stalled: bool,
}

pub struct Stepped {
    /// On the scaler's device, if any check was made.
    pub decision: Option<Tensor>,
    /// `None` in one process.
    pub stalled_on_any_rank: Option<bool>,
}

pub fn step_together(
    optimizers: &mut [&mut dyn FusedOptimizer],
    grads: &GradStore,
    scaling: Option<&Scaling>,
) -> Result<Stepped> {
    let scaler = scaling.map(|scaling| scaling.state);
    let mut cores: Vec<&mut Core> = optimizers.iter_mut().map(|optimizer| optimizer.core_mut()).collect();
    let world = cores.iter().find_map(|core| core.world()).cloned();
    let gathered = check_together(&cores, scaler)
        .and_then(|()| cores.iter_mut().map(|core| core.gather(grads)).collect());
    let (mut gathered, stalled_on_any_rank) = match &world {
        Some(world) => ranks::agree(world, &cores, gathered, scaling).map(|(own, any)| (own, Some(any)))?,
        None => (gathered?, None),
    };
    comm::or_fail(world.as_ref(), ranks::CALL, || {
        // A gradient that is a view of a weight would change while it is being read.
        for grad in gathered.iter_mut().flatten().flatten().flatten() {
            let key = storage_key(grad);
            if cores.iter().any(|core| core.storages.binary_search(&key).is_ok()) {
                *grad = grad.force_contiguous()?;
            }
        }
        let mut decisions = match scaler.is_some() || cores.iter().any(|core| core.clip_norm.is_some()) {
            true => decide(&mut cores, &gathered, scaler, world.as_ref())?.into_iter().map(Some).collect(),
            false => vec![None; cores.len()],
        };
        for ((core, grads), decision) in cores.iter_mut().zip(&gathered).zip(&decisions) {
            // Every device gets its copy first, since a copy waits for the work that is queued before it.
            let copies = core
                .states
                .iter()
                .map(|state| state.receive(decision.as_ref()))
                .collect::<Result<Vec<_>>>()?;
            for ((state, grads), decision) in core.states.iter_mut().zip(grads).zip(copies) {
                state.update(grads, decision.as_ref(), core.schedule.as_ref(), &*core.rule)?;
            }
            core.last_decision.clone_from(decision);
            core.history.steps += 1;
            if world.is_some() {
                ranks::finish(core, grads)?;
            }
        }
        Ok(Stepped { decision: decisions.pop().flatten(), stalled_on_any_rank })
    })
}

fn check_together(cores: &[&mut Core], scaler: Option<&Tensor>) -> Result<()> {
    let devices = cores.iter().flat_map(|core| core.devices()).chain(scaler.map(Tensor::device));
    kernels::device::check_streams("step", devices)?;
    for (index, core) in cores.iter().enumerate().skip(1) {
        for parameter in core.slots().map(|slot| &slot.parameter).filter(|parameter| !parameter.is_frozen()) {
            let key = storage_key(&parameter.var);
            if let Some(first) =
                cores[..index].iter().position(|other| other.storages.binary_search(&key).is_ok())
            {
                bail!(
                    "step_all: optimizers {first} and {index} both have {:?}, and would update it twice; give each \
                     a `subset` of its own",
                    parameter.name
                );
            }
        }
    }
    Ok(())
}

/// A decision for each optimizer. They clip apart, and skip together.
fn decide(
    cores: &mut [&mut Core],
    gathered: &[Vec<Grads>],
    scaler: Option<&Tensor>,
    world: Option<&World>,
) -> Result<Vec<Tensor>> {
    let devices = cores.iter().flat_map(|core| &core.states).map(DeviceState::device);
    let home = scaler.map_or_else(|| device::home(devices), |scaler| scaler.device().clone());
    let mut squares = Vec::new();
    for (core, grads) in cores.iter_mut().zip(gathered) {
        let sums = core.states.iter_mut().zip(grads).map(|(state, grads)| state.sum_squares(grads));
        squares.push(add_up(&sums.collect::<Result<Vec<_>>>()?, world.map_or(&home, World::device))?);
    }
    if let Some(world) = world {
        let totals = ranks::add_squares(world, squares)?;
        squares = totals.iter().map(|total| kernels::device::copy_to(total, &home)).collect::<Result<_>>()?;
    }
    let all_squares = add_up(&squares, &home)?;
    let decision = |(core, own): (&&mut Core, &Tensor)| {
        let clip = core.clip_norm.map_or(Clip::NONE, |max_norm| core.rule.clip(max_norm));
        // The last one's memory again, since a captured step can neither free nor keep any.
        let reused =
            core.last_decision.clone().filter(|last| kernels::device::same_queue(last.device(), &home));
        let decision = reused.map_or_else(|| new_decision(&home), Ok)?;
        decide_step(own, &all_squares, scaler, clip, &decision).map(|()| decision)
    };
    cores.iter().zip(&squares).map(decision).collect()
}
