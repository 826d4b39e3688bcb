//! What the ranks check and exchange around an optimizer's step.

use super::drift::{self, describe};
use super::placement::Placement;
use crate::comm::{Group, Op, World};
use crate::kernels::flat_view;
use crate::kernels::layout::copies::copy_to;
use crate::kernels::runtime::device::kind;
use crate::optim::refuse_unmatched;
use crate::param::{OptimizerPlan, Parameter, ParameterPlan, Partition, Role, StepPlan};
use candle_core::{Result, Tensor, bail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

const CALL: &str = "an optimizer's step";

/// Weights are compared after at most this many steps, since a change through a `Var` leaves no
/// trace on the host.
const COMPARE_EVERY: u64 = 100;

/// What a rank says of the step that it is about to make.
#[derive(Serialize, Deserialize)]
struct Announcement {
    optimizers: Vec<OptimizerSummary>,
    scaler: Option<String>,
    flags: Flags,
}

#[derive(Serialize, Deserialize)]
struct OptimizerSummary {
    settings: String,
    digests: Vec<GroupDigest>,
    /// For each parameter group, whether it matches no name on this rank.
    unmatched_groups: Vec<bool>,
}

/// A hash of what an optimizer does to the parameters that the same ranks have.
#[derive(Serialize, Deserialize)]
struct GroupDigest {
    ranks: Vec<usize>,
    digest: u64,
}

/// Each flag holds for the job if it holds for any rank.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Flags {
    /// The loss scaler has stalled.
    stalled: bool,
    /// A weight has been set or loaded, or has not been compared for long.
    compare_weights: bool,
    /// A gradient is not the tensor that was averaged, though it may have been made from that.
    compare_grads: bool,
}

/// Succeeds if every rank is about to make the same step. Returns whether any rank's scaler has
/// stalled.
pub fn begin(world: &World, plan: Result<&StepPlan>) -> Result<bool> {
    world.poll_input_checks()?;
    let own = plan.and_then(|plan| Ok((plan, announce(world, plan)?)));
    let (plan, flags) = world.all_reduce_object_with(CALL, own, |all| compare(&all))?;
    if flags.compare_weights {
        compare_weights(world, plan)?;
    }
    if flags.compare_grads {
        compare_grads(world, plan)?;
    }
    Ok(flags.stalled)
}

/// Notes the step, and gathers the weights of which each rank has updated only its shard.
pub fn end(plan: &StepPlan) -> Result<()> {
    let mut updated = Vec::new();
    for (planned, placement) in placed(plan) {
        let mut progress = placement.progress();
        progress.version = Some(planned.parameter.version.written());
        progress.unchecked_steps += 1;
        if planned.grad.is_some() {
            progress.averaged = None;
            updated.push((&*planned.parameter, &*planned.partition));
        }
    }
    share_weights(&updated)
}

/// Gives every replica the elements of these weights that the others own.
pub fn share_weights(weights: &[(&Parameter, &Partition)]) -> Result<()> {
    // The groups are sorted by their ranks: in different orders, ranks would wait for each other.
    let mut gathers = BTreeMap::<&[usize], (&Group, Vec<Op>)>::new();
    for &(parameter, partition) in weights {
        if let Some(placement) = Placement::of(parameter)
            && !partition.owners.is_empty()
        {
            let group = &placement.group;
            let (_, ops) = gathers.entry(&group.ranks).or_insert((group, Vec::new()));
            ops.push(gather_op(&parameter.var, partition, group)?);
        }
    }
    for (group, ops) in gathers.into_values() {
        group.run(ops)?;
    }
    Ok(())
}

/// Adds up each optimizer's sum of squares over the ranks that the model is split over.
pub fn add_over_ranks(world: &World, squares: &[Tensor]) -> Result<Vec<Tensor>> {
    let own = Tensor::cat(squares, 0)?;
    let totals = world.sum(CALL, &copy_to(&own, world.device())?)?;
    copy_to(&totals, own.device())?.chunk(squares.len(), 0)
}

/// The step's parameters that are in a job, each with its placement.
fn placed<'a>(plan: &'a StepPlan) -> impl Iterator<Item = (&'a ParameterPlan<'a>, &'a Placement)> {
    let parameters = plan
        .optimizers
        .iter()
        .flat_map(|optimizer| &optimizer.parameters);
    parameters.filter_map(|planned| Some((planned, Placement::of(&planned.parameter)?)))
}

/// The all-gather that gives every replica the elements that each has updated.
fn gather_op(weight: &Tensor, partition: &Partition, group: &Group) -> Result<Op> {
    let mut lengths = vec![0; group.ranks.len()];
    for owner in &partition.owners {
        lengths[owner.index] = owner.elements.len();
    }
    Ok(Op::AllGather {
        own: flat_view(weight, &partition.own)?,
        whole: weight.detach(),
        lengths,
    })
}

fn compare_weights(world: &World, plan: &StepPlan) -> Result<()> {
    let mut weights = Vec::new();
    for (planned, _) in placed(plan) {
        let parameter = &planned.parameter;
        if parameter.role == Role::Weight {
            weights.push((describe("the weight", parameter), parameter.var.as_tensor()));
        }
    }
    drift::check(world, "step", weights, drift::WEIGHTS_FIX)?;
    if let Some((_, placement)) = placed(plan).next()
        && let Some(batch_sync) = &placement.job.batch_sync
    {
        batch_sync.check_is_applied(world)?;
    }
    for (_, placement) in placed(plan) {
        placement.progress().unchecked_steps = 0;
    }
    Ok(())
}

fn compare_grads(world: &World, plan: &StepPlan) -> Result<()> {
    let mut grads = Vec::new();
    for (planned, _) in placed(plan) {
        if let Some(grad) = planned.grad {
            grads.push((describe("the gradient of", &planned.parameter), grad));
        }
    }
    let fix = "step with the gradients that DataParallel has averaged";
    drift::check(world, "step", grads, fix)
}

fn announce(world: &World, plan: &StepPlan) -> Result<Announcement> {
    let mut optimizers = Vec::new();
    for optimizer in &plan.optimizers {
        optimizers.push(summarize(world, optimizer)?);
    }
    let mut flags = Flags {
        stalled: plan.stalled,
        ..Flags::default()
    };
    for (planned, placement) in placed(plan) {
        let progress = placement.progress();
        let was_written = progress.version != Some(planned.parameter.version.written());
        flags.compare_weights |= was_written || progress.unchecked_steps >= COMPARE_EVERY;

        if let Some(grad) = planned.grad
            && grad.elem_count() != 0
        {
            let Some(averaged) = progress.averaged else {
                bail!(
                    "step: the gradient of {:?} was not averaged over the ranks, so their weights \
                     would drift apart; get it from DataParallel's `backward` or `average`",
                    planned.parameter.name
                );
            };
            flags.compare_grads |= grad.id() != averaged;
        }
    }
    Ok(Announcement {
        optimizers,
        scaler: plan.scaler.clone(),
        flags,
    })
}

fn summarize(world: &World, plan: &OptimizerPlan) -> Result<OptimizerSummary> {
    if !plan.from_map && world.workers() > 1 {
        bail!(
            "step: the workers of a pipeline would know their variables by the same numbers; use \
             `for_vars`"
        );
    }
    let digests = digests_of(world, plan)?;

    // If every replica computes the whole update, their GPUs must round alike.
    let mut settings = plan.settings.clone();
    let is_whole = |planned: &ParameterPlan| planned.partition.owners.is_empty();
    let is_replicated = world.replicas() > 1 && plan.parameters.iter().all(is_whole);
    if plan.multiplies_matrices && is_replicated {
        let gpu = kind(world.device())?;
        settings += &format!(", on {gpu} (other GPUs round differently, and need shard_state)");
    }
    Ok(OptimizerSummary {
        settings,
        digests,
        unmatched_groups: plan.unmatched_groups.clone(),
    })
}

fn digests_of(world: &World, plan: &OptimizerPlan) -> Result<Vec<GroupDigest>> {
    let mut hashers = BTreeMap::<&[usize], DefaultHasher>::new();
    for planned in &plan.parameters {
        let name = &planned.parameter.name;
        let group = match Placement::of(&planned.parameter) {
            Some(placement) if placement.group.world.is_same_job(world) => &placement.group,
            _ => bail!(
                "step: {name:?} is not in the DataParallel of the other parameters; give that the \
                 whole map"
            ),
        };
        let hasher = hashers.entry(&group.ranks).or_default();
        planned.key.hash(hasher);
        name.hash(hasher);
        planned.grad.is_some().hash(hasher);
        planned.partition.owners.hash(hasher);
        planned.settings.map(f64::to_bits).hash(hasher);
    }
    let mut digests = Vec::new();
    for (ranks, hasher) in hashers {
        digests.push(GroupDigest {
            ranks: ranks.into(),
            digest: hasher.finish(),
        });
    }
    Ok(digests)
}

impl Announcement {
    fn settings(&self) -> String {
        let optimizers = self
            .optimizers
            .iter()
            .map(|optimizer| optimizer.settings.as_str());
        let mut text = optimizers.collect::<Vec<_>>().join(" and ");
        if let Some(scaler) = &self.scaler {
            text += &format!(" with a scaler of {scaler}");
        }
        text
    }
}

/// Takes each rank's announcement, and gives the flags of the job.
fn compare(all: &[Announcement]) -> Result<Flags> {
    let expected_settings = all[0].settings();
    let mut first_seen = BTreeMap::new();
    let mut flags = Flags::default();
    for (rank, announcement) in all.iter().enumerate() {
        let settings = announcement.settings();
        if settings != expected_settings {
            bail!(
                "rank 0 steps {expected_settings}, but rank {rank} steps {settings}; they must be \
                 the same"
            );
        }
        for (index, optimizer) in announcement.optimizers.iter().enumerate() {
            for GroupDigest { ranks, digest } in &optimizer.digests {
                let (first, expected) = *first_seen.entry((index, ranks)).or_insert((rank, digest));
                if digest != expected {
                    bail!(
                        "the optimizers of ranks {first} and {rank} differ in their parameters, \
                         gradients, groups or sharding; make them alike on all ranks"
                    );
                }
            }
        }
        flags.stalled |= announcement.flags.stalled;
        flags.compare_weights |= announcement.flags.compare_weights;
        flags.compare_grads |= announcement.flags.compare_grads;
    }
    refuse_groups_that_match_nothing(all)?;
    Ok(flags)
}

/// In a pipeline, a parameter group need only match a name on some rank.
fn refuse_groups_that_match_nothing(all: &[Announcement]) -> Result<()> {
    for (index, optimizer) in all[0].optimizers.iter().enumerate() {
        let is_unmatched_everywhere = |group: usize| {
            all.iter().all(|announcement| {
                announcement.optimizers[index].unmatched_groups.get(group) == Some(&true)
            })
        };
        refuse_unmatched((0..optimizer.unmatched_groups.len()).map(is_unmatched_everywhere))?;
    }
    Ok(())
}
