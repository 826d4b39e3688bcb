//! One step of one or several optimizers: the norm, clipping, the decision to skip, and the update.
//!
//! The decision is a small tensor that stays on the device, where the update's kernel reads it. So
//! the host queues the whole step without learning whether it will be skipped.

use super::FusedOptimizer;
use super::core::Core;
use super::device_state::Grads;
use crate::autograd::Scales;
use crate::device;
use crate::kernels::layout::copies::copy_to;
use crate::kernels::optim::step::{Clip, MAX_SQUARABLE, decide_step, new_decision};
use crate::kernels::runtime::device::{check_streams, same_queue};
use crate::multi_tensor::add_up;
use crate::param::{Coordinator, OneProcess, OptimizerPlan, ParameterPlan, StepPlan, or_abort};
use crate::state::access::Storages;
use crate::state::version::StepWrites;
use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, bail};
use std::sync::Arc;

/// What a step needs of the scaler that scaled its gradients.
pub struct Scaling<'a> {
    pub device: &'a Device,
    /// The scale that the gradients carry, as the first f64 of a tensor on `device`. An error says
    /// why the scaler refuses the gradients.
    pub scale: Result<Tensor>,
    /// Equal on all processes if their scales are.
    pub description: String,
    /// Whether this process's scaler has signalled a stall.
    pub stalled: bool,
}

/// What a step tells its scaler.
pub struct Stepped {
    /// The decision, on the scaler's device. `None` if the step took no norm.
    pub decision: Option<Tensor>,
    /// Whether any process's scaler has signalled a stall. `None` if this is the only process.
    pub stalled_anywhere: Option<bool>,
    pub writes: Arc<StepWrites>,
}

/// The gradients that a step has accepted.
#[derive(Default)]
struct Accepted {
    /// By optimizer, and then by device.
    grads: Vec<Vec<Grads>>,
    /// The scale that they carry, if a scaler makes the step.
    scale: Option<Tensor>,
}

/// Steps the optimizers with one decision to skip. Each clips by the norm of its own gradients.
pub fn step_together(
    optimizers: &mut [&mut dyn FusedOptimizer],
    store: &GradStore,
    scaling: Option<Scaling>,
) -> Result<Stepped> {
    let _span = crate::autograd::step_span();
    let mut cores: Vec<&mut Core> = optimizers
        .iter_mut()
        .map(|optimizer| optimizer.core_mut())
        .collect();
    let of_job = cores.iter().find_map(|core| core.coordinator()).cloned();
    let has_other_ranks = of_job.is_some();
    let coordinator = of_job.unwrap_or_else(|| Arc::new(OneProcess));
    let weights = Storages::union(cores.iter().map(|core| &core.storages));
    let _claim = weights.write();

    let mut plan = StepPlan {
        optimizers: Vec::new(),
        scaler: scaling.as_ref().map(|scaling| scaling.description.clone()),
        stalled: scaling.as_ref().is_some_and(|scaling| scaling.stalled),
    };
    // A refusal goes through the coordinator, so that no other rank is left waiting.
    let mut accepted = Accepted::default();
    let own_plan = match accept(&mut cores, store, scaling) {
        Ok(all) => {
            accepted = all;
            // Only other ranks read these plans, which cost the host time for each parameter.
            if has_other_ranks {
                for (core, grads) in cores.iter().zip(&accepted.grads) {
                    plan.optimizers.push(plan_of(core, grads, store));
                }
            }
            Ok(&plan)
        }
        Err(refusal) => Err(refusal),
    };
    let stalled_anywhere = coordinator.begin_step(own_plan)?;

    or_abort(&*coordinator, "an optimizer's step", || {
        copy_views_of(&weights, &mut accepted)?;
        let decisions = decide(&mut cores, &accepted, &*coordinator)?;
        let writes = Arc::new(mark_written(&cores, &accepted));
        for (index, core) in cores.iter_mut().enumerate() {
            update(core, &accepted.grads[index], decisions.get(index))?;
            core.last_writes = writes.clone();
        }
        coordinator.end_step(&plan)?;
        Ok(Stepped {
            decision: decisions.last().cloned(),
            stalled_anywhere,
            writes,
        })
    })
}

/// Makes every check that can refuse the step.
fn accept(
    cores: &mut [&mut Core],
    store: &GradStore,
    scaling: Option<Scaling>,
) -> Result<Accepted> {
    let devices = cores.iter().flat_map(|core| core.devices());
    let scaler_device = scaling.as_ref().map(|scaling| scaling.device);
    check_streams("step", devices.chain(scaler_device))?;
    check_disjoint(cores)?;

    let mut accepted = Accepted::default();
    if let Some(scaling) = scaling {
        accepted.scale = Some(scaling.scale?);
    } else {
        let weights = cores
            .iter()
            .flat_map(|core| core.weights())
            .map(|weight| weight.var.as_tensor());
        Scales::of_store(store, weights).refuse_scaled("step", "give them to `scaler.step`")?;
    }
    for core in cores {
        accepted.grads.push(core.accept(store)?);
    }
    Ok(accepted)
}

/// Refuses a trainable weight that two of the optimizers have.
fn check_disjoint(cores: &[&mut Core]) -> Result<()> {
    for (index, core) in cores.iter().enumerate().skip(1) {
        for weight in core.trainable_weights() {
            let has_weight = |other: &&mut Core| other.storages.contains(&weight.var);
            if let Some(earlier) = cores[..index].iter().position(has_weight) {
                bail!(
                    "step_all: optimizers {earlier} and {index} both have {:?}, and would update \
                     it twice; give each a `subset` of its own",
                    weight.name
                );
            }
        }
    }
    Ok(())
}

/// Describes one optimizer's step, for the ranks to compare.
fn plan_of<'a>(core: &Core, accepted: &[Grads], store: &'a GradStore) -> OptimizerPlan<'a> {
    let mut parameters = Vec::new();
    for (slot, accepted_grad) in core.slots().zip(accepted.iter().flatten()) {
        let grad = match accepted_grad {
            Some(_) => store.get(&slot.parameter.var),
            None => None,
        };
        parameters.push(ParameterPlan {
            parameter: slot.parameter.clone(),
            key: slot.key.clone(),
            partition: slot.partition.clone(),
            settings: slot.hyper.to_numbers(),
            grad,
        });
    }
    let settings = format!(
        "{} at lr {}, clip_norm {:?}, schedule {:?}, {} groups, {:?}",
        core.rule.name(),
        core.lr,
        core.clip_norm,
        core.schedule,
        core.unmatched_groups.len(),
        core.history
    );
    OptimizerPlan {
        settings,
        from_map: core.is_from_mixed_map(),
        multiplies_matrices: core.rule.multiplies_matrices(),
        unmatched_groups: core.unmatched_groups.clone(),
        parameters,
    }
}

/// Copies each gradient that is a view of a weight, since that would change while it is being read.
fn copy_views_of(weights: &Storages, accepted: &mut Accepted) -> Result<()> {
    for device_grads in accepted.grads.iter_mut().flatten() {
        for grad in device_grads.iter_mut().flatten() {
            if weights.contains(grad) {
                *grad = grad.force_contiguous()?;
            }
        }
    }
    Ok(())
}

/// Takes the gradients' norms, and returns a decision for each optimizer. A step with neither a
/// scaler nor clipping takes no norm, and has no decisions.
fn decide(
    cores: &mut [&mut Core],
    accepted: &Accepted,
    coordinator: &dyn Coordinator,
) -> Result<Vec<Tensor>> {
    let scale = accepted.scale.as_ref();
    if scale.is_none() && cores.iter().all(|core| core.clip_norm.is_none()) {
        return Ok(Vec::new());
    }
    let home = match scale {
        Some(scale) => scale.device().clone(),
        None => device::home(cores.iter().flat_map(|core| core.devices())),
    };

    let mut squares = Vec::new();
    for (core, grads) in cores.iter_mut().zip(&accepted.grads) {
        let mut by_device = Vec::new();
        for (state, grads) in core.states.iter_mut().zip(grads) {
            by_device.push(state.sum_squares(grads, coordinator)?);
        }
        squares.push(add_up(&by_device, &home)?);
    }
    let squares = coordinator.total_squares(squares)?;
    let all_squares = add_up(&squares, &home)?;

    let skip_above = if cores.iter().any(|core| may_overflow_squares(core)) {
        f64::from(MAX_SQUARABLE)
    } else {
        f64::INFINITY
    };
    let mut decisions = Vec::new();
    for (core, own_squares) in cores.iter().zip(&squares) {
        let mut clip = match core.clip_norm {
            Some(max_norm) => core.rule.clip(max_norm),
            None => Clip::NONE,
        };
        clip.skip_above = skip_above;
        // The last decision's memory is reused, since a captured step can neither free memory nor
        // keep what it allocates.
        let decision = match &core.last_decision {
            Some(last) if same_queue(last.device(), &home) => last.clone(),
            _ => new_decision(&home)?,
        };
        decide_step(own_squares, &all_squares, scale, clip, &decision)?;
        decisions.push(decision);
    }
    Ok(decisions)
}

/// Whether a finite gradient could make a moment infinite. Clipping brings any into range.
fn may_overflow_squares(core: &Core) -> bool {
    let max_norm = core.clip_norm.unwrap_or(f64::INFINITY);
    core.rule.keeps_squares() && max_norm > f64::from(MAX_SQUARABLE)
}

/// Marks the weights that take part in the step as overwritten.
fn mark_written(cores: &[&mut Core], accepted: &Accepted) -> StepWrites {
    let slots = cores.iter().flat_map(|core| core.slots());
    let grads = accepted.grads.iter().flatten().flatten();
    let versions = slots
        .zip(grads)
        .filter(|(_, grad)| grad.is_some())
        .map(|(slot, _)| &slot.parameter.version);
    StepWrites::mark(versions)
}

fn update(core: &mut Core, grads: &[Grads], decision: Option<&Tensor>) -> Result<()> {
    // Every device gets its copy of the decision before any update is queued, because a copy waits
    // for the work that is queued before it.
    let mut copies = Vec::new();
    if let Some(decision) = decision {
        for device in core.devices() {
            copies.push(copy_to(decision, device)?);
        }
    }
    let schedule = core.schedule.as_ref();
    for (index, state) in core.states.iter_mut().enumerate() {
        state.update(&grads[index], copies.get(index), schedule, &*core.rule)?;
    }
    core.last_decision = decision.cloned();
    core.history.steps += 1;
    Ok(())
}
