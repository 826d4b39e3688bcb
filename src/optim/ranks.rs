//! An optimizer's step in a job of several ranks: who keeps which state, and what they exchange.

use super::Scaling;
use super::core::Core;
use super::device_state::Grads;
use super::group::refuse_unmatched;
use super::slot::{Owners, Slot};
use crate::amp::Parameter;
use crate::comm::{Group, Op, World};
use crate::kernels::flat_view;
use candle_core::{Result, Tensor, bail};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub const CALL: &str = "an optimizer's step";

/// Shares start at a multiple of this many elements, which keeps them aligned for the kernels.
const GRAIN: usize = 8;

/// Each parameter's owners. Frozen parameters are dealt out apart, since they have no state yet.
pub fn deal(parameters: &[Arc<Parameter>], elementwise: bool) -> Result<Vec<Owners>> {
    let mut piles = BTreeMap::<_, Vec<_>>::new();
    for (index, parameter) in parameters.iter().enumerate() {
        let Some(placement) = parameter.placement.get() else {
            bail!(
                "shard_state: {:?} belongs to no DataParallel; make that before the optimizer",
                parameter.name
            );
        };
        piles
            .entry((&placement.group.ranks, parameter.is_frozen()))
            .or_default()
            .push((index, parameter.var.elem_count()));
    }
    let mut owners = vec![Owners::new(); parameters.len()];
    for ((ranks, _), mut pile) in piles.into_iter().filter(|((ranks, _), _)| ranks.len() > 1) {
        pile.retain(|(_, len)| *len != 0);
        if elementwise {
            // End to end, and cut into equal parts.
            let grains: usize = pile.iter().map(|(_, len)| len.div_ceil(GRAIN)).sum();
            let (part, mut start) = (grains.div_ceil(ranks.len()) * GRAIN, 0);
            for (index, len) in pile {
                let within = |at: usize| at.clamp(start, start + len) - start;
                let places = start / part..(start + len).div_ceil(part);
                owners[index] =
                    places.map(|place| (place, within(place * part)..within((place + 1) * part))).collect();
                start += len.next_multiple_of(GRAIN);
            }
        } else {
            // The largest first, each to the rank that has least.
            pile.sort_by_key(|(_, len)| std::cmp::Reverse(*len));
            let mut loads = vec![0; ranks.len()];
            for (index, len) in pile {
                let place = (0..loads.len()).min_by_key(|&place| loads[place]).unwrap_or(0);
                loads[place] += len;
                owners[index] = vec![(place, 0..len)];
            }
        }
    }
    Ok(owners)
}

/// Each slot with its group, and whether it takes part in the step.
fn members<'a>(core: &'a Core, grads: &'a [Grads]) -> impl Iterator<Item = (&'a Slot, &'a Group, bool)> {
    let slots = core.slots().zip(grads.iter().flatten());
    slots.filter_map(|(slot, grad)| Some((slot, &slot.parameter.placement.get()?.group, grad.is_some())))
}

/// Passes on the gradients if every rank has gathered its own, and is about to make the same step. With
/// them comes whether any rank's scaler has stalled.
pub fn agree(
    world: &World,
    cores: &[&mut Core],
    gathered: Result<Vec<Vec<Grads>>>,
    scaling: Option<&Scaling>,
) -> Result<(Vec<Vec<Grads>>, bool)> {
    let own = gathered.and_then(|gathered| {
        let plans = cores.iter().zip(&gathered).map(|(core, grads)| plan(world, core, grads));
        let scaler = scaling.map(|scaling| format!(" with a scaler of {:?}", scaling.description));
        let stalled = scaling.is_some_and(|scaling| scaling.stalled);
        let own = (plans.collect::<Result<Vec<_>>>()?, scaler.unwrap_or_default(), stalled);
        Ok((gathered, own))
    });
    world.all_reduce_object_with(CALL, own, |all| {
        compare(&all).map(|()| all.iter().any(|(.., stalled)| *stalled))
    })
}

/// Takes each rank's plans and its scaler in words.
fn compare(all: &[(Vec<Plan>, String, bool)]) -> Result<()> {
    let describe = |rank: usize| {
        let (plans, scaler, _) = &all[rank];
        Vec::from_iter(plans.iter().map(|(settings, ..)| &settings[..])).join(" and ") + scaler
    };
    let (expected, mut known) = (describe(0), BTreeMap::new());
    for (rank, (plans, ..)) in all.iter().enumerate() {
        if describe(rank) != expected {
            bail!("rank 0 steps {expected}, but rank {rank} steps {}; they must be the same", describe(rank));
        }
        for (index, (_, digests, _)) in plans.iter().enumerate() {
            for (group, digest) in digests {
                let (first, expected) = *known.entry((index, group)).or_insert((rank, digest));
                if digest != expected {
                    bail!(
                        "the optimizers of ranks {first} and {rank} differ in their parameters, gradients, groups or \
                         sharding; make them alike on all ranks"
                    );
                }
            }
        }
    }
    all[0].0.iter().enumerate().try_for_each(|(index, (.., unmatched))| {
        let on_all_ranks =
            |group: usize| all.iter().all(|(plans, ..)| plans[index].2.get(group) == Some(&true));
        refuse_unmatched((0..unmatched.len()).map(on_all_ranks))
    })
}

/// An optimizer's settings in words, for each group a digest of what it does to that group's parameters, and
/// for each group whether it matches no name.
type Plan = (String, Vec<(Vec<usize>, u64)>, Vec<bool>);

fn plan(world: &World, core: &Core, grads: &[Grads]) -> Result<Plan> {
    if core.source.is_none() && world.workers() > 1 {
        bail!(
            "step: the workers of a pipeline would know their variables by the same numbers; use `for_vars`"
        );
    }
    for (Slot { parameter, .. }, grad) in core.slots().zip(grads.iter().flatten()) {
        let Some(placement) = parameter.placement.get().filter(|placement| placement.group.world.is(world))
        else {
            bail!(
                "step: {:?} is not in the DataParallel of the other parameters; give that the whole map",
                parameter.name
            );
        };
        if grad.as_ref().is_some_and(|grad| grad.elem_count() != 0) && !placement.averaged.load(Relaxed) {
            bail!(
                "step: the gradient of {:?} was not averaged over the ranks, so their weights would drift apart; get \
                 it from DataParallel's `backward` or `average`",
                parameter.name
            );
        }
    }
    let mut digests = BTreeMap::<_, DefaultHasher>::new();
    for (slot, group, takes_part) in members(core, grads) {
        let digest = digests.entry(&group.ranks).or_default();
        (
            &slot.key,
            &slot.parameter.name,
            takes_part,
            &slot.owners,
            slot.hyper.to_numbers().map(f64::to_bits),
        )
            .hash(digest);
    }
    let Core { rule, lr, clip_norm, schedule, unmatched_groups, history, .. } = core;
    let groups = unmatched_groups.len();
    let mut settings = format!(
        "{} at lr {lr}, clip_norm {clip_norm:?}, schedule {schedule:?}, {groups} groups, {history:?}",
        rule.name()
    );
    if rule.multiplies_matrices() && core.slots().all(|slot| slot.owners.is_empty()) && world.replicas() > 1 {
        let kind = crate::kernels::device::kind(world.device())?;
        settings += &format!(", on {kind} (other GPUs round differently, and need shard_state)");
    }
    let digests = digests.into_iter().map(|(group, digest)| (group.clone(), digest.finish()));
    Ok((settings, digests.collect(), unmatched_groups.clone()))
}

/// Adds up each optimizer's sum of squares over the workers of a pipeline.
pub fn add_squares(world: &World, squares: Vec<Tensor>) -> Result<Vec<Tensor>> {
    if world.workers() == 1 {
        return Ok(squares);
    }
    world.sum(CALL, &Tensor::cat(&squares, 0)?)?.chunk(squares.len(), 0)
}

/// Has each owner send the weights that it has updated.
pub fn finish(core: &Core, grads: &[Grads]) -> Result<()> {
    // Groups in one order on all ranks, or they would wait for each other.
    let mut batches = BTreeMap::<_, (&Group, Vec<Op>)>::new();
    for (slot, group, _) in members(core, grads).filter(|(.., takes_part)| *takes_part) {
        slot.parameter.placement.get().inspect(|placement| placement.averaged.store(false, Relaxed));
        for (owner, elements) in &slot.owners {
            let op = Op::Broadcast { tensor: flat_view(&slot.parameter.var, elements)?, from: *owner };
            batches.entry(&group.ranks).or_insert((group, Vec::new())).1.push(op);
        }
    }
    batches.into_values().try_for_each(|(group, ops)| group.run(ops))
}
