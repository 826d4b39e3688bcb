use super::error::{Fault, LoadReport};
use super::file::TensorFile;
use super::format::{self, Managed};
use super::{Stateful, workers};
use crate::access::Storages;
use crate::param::{Coordinator, Findings};
use crate::state::{Fill, Layout, Restorer};
use crate::stateful::coordinator_of;
use crate::version::{self, Version};
use candle_core::{DType, Result, bail};
use std::path::Path;

pub(super) const CALL: &str = "a checkpoint's load";

/// Restores `parts` from a file that [`save`](super::save) wrote with the same names.
///
/// Build the model and the optimizer first: they are overwritten in place, on whatever devices they
/// are on now. Saved settings, such as the learning rate, replace those that they were built with, unless
/// an optimizer's config says `keep_settings`.
///
/// In a job of several ranks, all call it on the same file, and each reads its own part. The file may
/// come from a job of any size. As for a save, the parts must include a map, an optimizer or the
/// `World`.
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
    restore(path.as_ref(), parts, true).map(|loaded| loaded.report)
}

pub(super) struct Loaded {
    report: LoadReport,
    pub managed: Option<Managed>,
}

pub(super) fn restore(path: &Path, parts: &mut [(&str, &mut dyn Stateful)], partial: bool) -> Result<Loaded> {
    let coordinator = coordinator_of(parts.iter().map(|(_, part)| &**part));
    let (file, plan, findings) = plan_with_all(&*coordinator, path, parts)?;
    let report = LoadReport {
        missing: findings.missing.into_iter().collect(),
        unexpected: findings.unexpected.into_iter().collect(),
    };
    let report = report.check(path, &Vec::from_iter(findings.conflicts), partial, "`load_partial`")?;

    let on_all = |own: Result<()>| coordinator.agree(CALL, own.map(|()| Findings::default())).map(drop);
    // Two passes, since holding the tensors until all are known to be sound would double the memory.
    on_all(verify(&file, &plan.fills))?;
    let applied = apply(&file, plan);
    on_all(applied.and_then(|()| parts.iter_mut().try_for_each(|(_, part)| part.finish_restore())))
        .map_err(|error| error.context("the load failed midway, so load again before training:"))?;
    Ok(Loaded { report, managed: Managed::of(&file) })
}

/// This process's plan, and what all processes have found wrong with theirs.
fn plan_with_all<'a>(
    coordinator: &dyn Coordinator,
    path: &Path,
    parts: &'a mut [(&str, &mut dyn Stateful)],
) -> Result<(TensorFile, Restorer<'a>, Findings)> {
    let (file, plan) = match plan(path, parts) {
        Ok(planned) => planned,
        Err(error) => return coordinator.agree(CALL, Err(error)).and_then(|_| bail!("the load was refused")),
    };
    let own = Findings {
        subject: format!("a file with the checksum {}", plan.identity),
        unexpected: plan.tensors.keys().chain(plan.values.keys()).cloned().collect(),
        missing: plan.missing.iter().cloned().collect(),
        conflicts: plan.conflicts.iter().cloned().collect(),
    };
    Ok((file, plan, coordinator.agree(CALL, Ok(own))?))
}

fn verify(file: &TensorFile, fills: &[Fill]) -> Result<()> {
    let check =
        |fill: &&Fill| check_crc(file, fill, file.checksum(&fill.name)?, "does not match its checksum");
    workers::for_each(workers::count(), fills.iter(), |fill| &fill.target, check)
}

fn apply(file: &TensorFile, plan: Restorer) -> Result<()> {
    let targets = || plan.fills.iter().map(|fill| &fill.target);
    let _claim = Storages::of(targets()).write();
    workers::wait_for(targets())?;
    let now = version::now();
    for Fill { name, target, .. } in plan.fills.iter().filter(|fill| fill.target.is_variable()) {
        Version::of(target, name).mark_written(now);
    }
    let read = |fill: &&Fill| {
        let crc = file.read_into(&fill.name, &fill.shard, &fill.target)?;
        check_crc(file, fill, crc, "changed while it was being read")
    };
    workers::for_each(workers::count(), plan.fills.iter(), |fill| &fill.target, read)?;
    plan.commits.into_iter().try_for_each(|commit| commit())
}

fn check_crc(file: &TensorFile, Fill { name, .. }: &Fill, crc: u32, problem: &str) -> Result<()> {
    if format::matches_checksum(file, name, crc) {
        return Ok(());
    }
    Err(Fault::Corrupt.in_file(&file.path, format!("tensor {name:?} {problem}")))
}

fn plan<'a>(path: &Path, parts: &'a mut [(&str, &mut dyn Stateful)]) -> Result<(TensorFile, Restorer<'a>)> {
    format::check_part_names(parts.iter().map(|(name, _)| *name))?;
    let file = format::open(path)?;
    let mut plan = Restorer {
        values: format::values(&file),
        notes: format::notes(&file),
        run: Managed::of(&file).map(|managed| managed.run),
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
