use super::format::{self, Managed};
use super::writer::{Writer, arrange};
use super::{Stateful, workers};
use crate::access::{Claim, Storages};
use crate::kernels::device::{copy_of, spare_bytes};
use crate::state::{Layout, Lineage, Saver};
use crate::stateful::coordinator_of;
use crate::{devices, kernels, multi_tensor};
use candle_core::{Device, Result, bail};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// Writes `parts` to one file, each under its name.
///
/// Whatever was at `path` stays whole until the new file is complete and on disk, so a kill or a
/// full disk at any moment loses nothing. Tensors are written from where they are, with no copy.
/// A step on another thread waits meanwhile, so the file holds the weights of one step.
///
/// In a job of several ranks, all call it. Rank 0 writes the one file, with the state of all. It
/// knows of the job from a map or optimizer among the parts; if there is none, add the `World`.
pub fn save(path: impl AsRef<Path>, parts: &[(&str, &dyn Stateful)]) -> Result<()> {
    Contents::with(parts, false, |contents| contents.write(path.as_ref(), None, workers::count()))
}

/// What is to be written, with no work on it still queued.
pub(super) struct Contents(Saver);

/// The claim keeps other threads from changing the tensors.
fn collect(parts: &[(&str, &dyn Stateful)], check_health: bool) -> Result<(Saver, Claim)> {
    format::check_part_names(parts.iter().map(|(name, _)| *name))?;
    let mut saver = Saver::default();
    for (name, part) in parts {
        saver.part = (*name).into();
        part.save(&mut saver)?;
    }
    let claim = Storages::of(saver.tensors.values()).read();
    workers::wait_for(saver.tensors.values())?;
    if check_health && !saver.unhealthy {
        let floats =
            || saver.tensors.iter().filter(|(_, tensor)| kernels::check_dtype(tensor.dtype(), "").is_ok());
        let norms =
            multi_tensor::l2norm(floats().map(|(_, tensor)| tensor))?.per_tensor()?.to_vec1::<f32>()?;
        let is_bad = |((name, _), norm): ((&String, _), f32)| {
            norm.is_nan() || (norm.is_infinite() && !saver.may_be_infinite.contains(name))
        };
        saver.unhealthy = floats().zip(norms).any(is_bad);
    }
    Ok((saver, claim))
}

impl Contents {
    /// Collects the parts. Of several processes, only one runs `write`.
    pub fn with(
        parts: &[(&str, &dyn Stateful)],
        check_health: bool,
        mut write: impl FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        let mut _claim = None;
        let saver = collect(parts, check_health).map(|(saver, claim)| {
            _claim = Some(claim);
            saver
        });
        coordinator_of(parts.iter().map(|(_, part)| *part)).gather(saver, &mut |saver| match saver
            .shards
            .keys()
            .next()
        {
            Some(name) => bail!("cannot save {name:?}: this process has only a part of it, and is in no job"),
            None => write(Self(saver)),
        })
    }

    pub fn is_healthy(&self) -> bool {
        !self.0.unhealthy
    }

    /// One for each model and optimizer among the parts.
    pub fn lineages(&self) -> &[Lineage] {
        &self.0.lineages
    }

    pub fn devices(&self) -> Vec<Device> {
        let groups = devices::group(self.0.tensors.values(), |tensor| tensor.device());
        groups.into_iter().map(|(device, _)| device).collect()
    }

    /// Copies the tensors, so that training can go on. A GPU keeps the copies of its own if it has
    /// room to spare, which is quick; else they go to the host.
    pub fn snapshot(mut self) -> Result<Self> {
        for (device, tensors) in devices::group(self.0.tensors.values_mut(), |tensor| tensor.device()) {
            let bytes: usize = tensors.iter().map(|t| t.elem_count() * t.dtype().size_in_bytes()).sum();
            // Twice, since the pool may have to grow by more than it is asked for.
            let target = if spare_bytes(&device)? / 2 >= bytes { device.clone() } else { Device::Cpu };
            for tensor in tensors {
                *tensor = copy_of(tensor, &target)?;
            }
            device.synchronize()?;
        }
        for (name, deferred) in std::mem::take(&mut self.0.deferred) {
            self.0.tensors.insert(name, (deferred.fetch)()?);
        }
        Ok(self)
    }

    pub fn write(&self, path: &Path, managed: Option<&Managed>, threads: usize) -> Result<()> {
        let saver @ Saver { tensors, deferred, .. } = &self.0;
        let present = tensors.iter().map(|(name, tensor)| (name.clone(), Layout::of(tensor)));
        let infos = arrange(
            present.chain(deferred.iter().map(|(name, later)| (name.clone(), later.layout.clone()))),
        )?;
        let writer = Writer::create(path, &infos, &format::metadata(&infos, saver, managed, |_| 0))?;
        let checksums = Mutex::new(HashMap::new());
        workers::for_each(
            threads,
            tensors.iter(),
            |(_, tensor)| tensor,
            |&(name, tensor)| {
                let crc = writer.put(name, tensor)?;
                checksums.lock().unwrap_or_else(PoisonError::into_inner).insert(name.as_str(), crc);
                Ok(())
            },
        )?;
        let mut checksums = checksums.into_inner().unwrap_or_else(PoisonError::into_inner);
        for (name, later) in deferred {
            checksums.insert(name, writer.put(name, &(later.fetch)()?)?);
        }
        writer.finish(&format::metadata(&infos, saver, managed, |name| checksums[name]))
    }
}
