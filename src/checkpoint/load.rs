use super::error::{Fault, Report};
use super::{Stateful, format, workers};
use crate::state::{Layout, Restorer};
use candle_core::{DType, Result};
use std::path::Path;

/// Restores `parts` from a file that [`save`](super::save) wrote with the same names.
///
/// Build the model and the optimizer first: they are overwritten in place, on whatever devices they
/// are on now. Saved settings, such as the learning rate, replace those that they were built with.
///
/// # Errors
/// A file that is truncated, corrupt, too new or does not fit gives a [`BadFile`](super::BadFile),
/// and nothing has changed: every name, shape and checksum is checked first.
pub fn load(path: impl AsRef<Path>, parts: &mut [(&str, &mut dyn Stateful)]) -> Result<()> {
    restore(path.as_ref(), parts, false).map(drop)
}

/// [`load`] that passes over names which only one side has, and reports them. A shape or dtype that
/// differs is still an error.
pub fn load_partial(path: impl AsRef<Path>, parts: &mut [(&str, &mut dyn Stateful)]) -> Result<Report> {
    restore(path.as_ref(), parts, true)
}

fn restore(path: &Path, parts: &mut [(&str, &mut dyn Stateful)], partial: bool) -> Result<Report> {
    format::check_part_names(parts.iter().map(|(name, _)| *name))?;
    let file = format::open(path)?;
    let mut plan = Restorer { values: format::values(&file), ..Restorer::default() };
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
    let unexpected = plan.tensors.into_keys().chain(plan.values.into_keys()).collect();
    let report = Report { missing: plan.missing, unexpected };
    let report = report.judge(path, &plan.conflicts, partial, "`load_partial`")?;

    // Two passes, since holding the tensors until all are known to be sound would double the memory.
    let fills = || plan.fills.iter().map(|(name, target)| (name, target));
    let check = |name: &str, crc, problem: &str| match format::matches_checksum(&file, name, crc) {
        true => Ok(()),
        false => Err(Fault::Corrupt.in_file(path, format!("tensor {name:?} {problem}"))),
    };
    workers::for_each(workers::count(), fills(), |name, _| {
        check(name, file.checksum(name)?, "does not match its checksum")
    })?;
    workers::wait_for(fills().map(|(_, target)| target))?;
    workers::for_each(workers::count(), fills(), |name, target| {
        check(name, file.read_into(name, target)?, "changed while it was being read")
    })
    .and_then(|()| plan.commits.into_iter().try_for_each(|commit| commit()))
    .map_err(|error| error.context("the load failed midway, so load again before training:"))?;
    Ok(report)
}
