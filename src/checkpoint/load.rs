use super::error::{BadFile, Fault, LoadReport};
use super::file::TensorFile;
use super::{Stateful, format, workers};
use crate::comm::World;
use crate::state::{Layout, Restorer, world_of};
use candle_core::{DType, Result};
use std::collections::BTreeSet;
use std::path::Path;

pub(super) const CALL: &str = "a checkpoint's load";

/// Restores `parts` from a file that [`save`](super::save) wrote with the same names.
///
/// Build the model and the optimizer first: they are overwritten in place, on whatever devices they
/// are on now. Saved settings, such as the learning rate, replace those that they were built with, unless
/// an optimizer's config says `keep_settings`.
///
/// In a job of several ranks, all call it on the same file, and each reads its own part. The file may
/// come from a job of any size. As for a save, the parts must tell of the job.
///
/// # Errors
/// A file that is truncated, corrupt, too new or does not fit gives a [`BadFile`](super::BadFile),
/// and nothing has changed: every name, shape and checksum is checked first.
pub fn load(path: impl AsRef<Path>, parts: &mut [(&str, &mut dyn Stateful)]) -> Result<()> {
    restore(path.as_ref(), parts, false).map(drop)
}

/// [`load`] that passes over names which only one side has, and reports them. A shape or dtype that
/// differs is still an error.
pub fn load_partial(path: impl AsRef<Path>, parts: &mut [(&str, &mut dyn Stateful)]) -> Result<LoadReport> {
    restore(path.as_ref(), parts, true)
}

fn restore(path: &Path, parts: &mut [(&str, &mut dyn Stateful)], partial: bool) -> Result<LoadReport> {
    let world = world_of(parts);
    let (file, plan) = match &world {
        Some(world) => plan_together(world, plan(path, parts)),
        None => plan(path, parts),
    }?;
    let unexpected = plan.tensors.into_keys().chain(plan.values.into_keys()).collect();
    let report = LoadReport { missing: plan.missing, unexpected };
    let report = report.check(path, &plan.conflicts, partial, "`load_partial`")?;

    // Two passes, since holding the tensors until all are known to be sound would double the memory.
    let fills = || plan.fills.iter().map(|(name, target)| (name, target));
    let check = |name: &str, crc, problem: &str| match format::matches_checksum(&file, name, crc) {
        true => Ok(()),
        false => Err(Fault::Corrupt.in_file(path, format!("tensor {name:?} {problem}"))),
    };
    let on_all_ranks = |own: Result<()>| match &world {
        Some(world) => BadFile::broadcast(world, CALL, own),
        None => own,
    };
    let checked = workers::for_each(workers::count(), fills(), |name, _| {
        check(name, file.checksum(name)?, "does not match its checksum")
    });
    on_all_ranks(checked.and_then(|()| workers::wait_for(fills().map(|(_, target)| target))))?;
    let filled = workers::for_each(workers::count(), fills(), |name, target| {
        let start = plan.starts.get(name).copied().unwrap_or(0);
        check(name, file.read_into(name, start, target)?, "changed while it was being read")
    });
    on_all_ranks(filled.and_then(|()| plan.commits.into_iter().try_for_each(|commit| commit())))
        .map_err(|error| error.context("the load failed midway, so load again before training:"))?;
    Ok(report)
}

fn plan<'a>(path: &Path, parts: &'a mut [(&str, &mut dyn Stateful)]) -> Result<(TensorFile, Restorer<'a>)> {
    format::check_part_names(parts.iter().map(|(name, _)| *name))?;
    let file = format::open(path)?;
    let mut plan = Restorer {
        values: format::values(&file),
        identity: format::identity(&file).into(),
        ..Restorer::default()
    };
    for (name, info) in &file.tensors {
        // candle reads several of safetensors' dtypes as one of its own; `save` writes only that one.
        let Some(dtype) = DType::try_from(info.dtype).ok().filter(|dtype| info.dtype == (*dtype).into())
        else {
            return Err(Fault::Corrupt.in_file(path, format!("tensor {name:?} has the dtype {}", info.dtype)));
        };
        plan.tensors.insert(name.clone(), Layout { dtype, shape: info.shape.clone() });
    }
    for (name, part) in parts {
        plan.part = (*name).into();
        part.restore(&mut plan)?;
    }
    Ok((file, plan))
}

/// Gives every rank's plan the faults of all. A name is unexpected only if no rank wants it.
fn plan_together<'a>(
    world: &World,
    own: Result<(TensorFile, Restorer<'a>)>,
) -> Result<(TensorFile, Restorer<'a>)> {
    let own = Ok(BadFile::broadcast(world, CALL, own)?);
    let (file, mut plan) =
        world.agree(CALL, own, |(file, _)| format!("a file with the checksum {}", format::identity(file)))?;
    let unclaimed = BTreeSet::from_iter(plan.tensors.keys().chain(plan.values.keys()).cloned());
    let faults = (
        unclaimed,
        BTreeSet::from_iter(plan.missing.drain(..)),
        BTreeSet::from_iter(plan.conflicts.drain(..)),
    );
    let (unclaimed, missing, conflicts) = world.all_reduce_object(CALL, Ok(faults), |all| {
        Ok(all.into_iter().reduce(|a, b| (&a.0 & &b.0, &a.1 | &b.1, &a.2 | &b.2)).unwrap_or_default())
    })?;
    plan.tensors.retain(|name, _| unclaimed.contains(name));
    plan.values.retain(|name, _| unclaimed.contains(name));
    (plan.missing, plan.conflicts) = (missing.into_iter().collect(), conflicts.into_iter().collect());
    Ok((file, plan))
}
