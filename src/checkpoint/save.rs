use super::gather::{self, Scattered};
use super::writer::{Writer, arrange};
use super::{Stateful, format, workers};
use crate::device;
use crate::kernels::device::{copy_of, spare_bytes};
use crate::state::{Layout, Saver, world_of};
use candle_core::{Device, Result};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// Writes `parts` to one file, each under its name.
///
/// Whatever was at `path` stays whole until the new file is complete and on disk, so a kill or a
/// full disk at any moment loses nothing. Tensors are written from where they are, with no copy.
///
/// In a job of several ranks, all call it. Rank 0 writes the one file, with the state of all. It
/// knows of the job from a map or optimizer among the parts; if there is none, add the `World`.
pub fn save(path: impl AsRef<Path>, parts: &[(&str, &dyn Stateful)]) -> Result<()> {
    Contents::with(parts, |contents| contents.write(path.as_ref(), None, workers::count()))
}

/// What is to be written, with no work on it still queued.
pub(super) struct Contents(Saver, Option<Scattered>);

fn collect(parts: &[(&str, &dyn Stateful)]) -> Result<Saver> {
    format::check_part_names(parts.iter().map(|(name, _)| *name))?;
    let mut saver = Saver::default();
    for (name, part) in parts {
        saver.part = (*name).into();
        part.save(&mut saver)?;
    }
    workers::wait_for(saver.tensors.values())?;
    Ok(saver)
}

impl Contents {
    /// Of several ranks, only rank 0 runs `write`.
    pub fn with(parts: &[(&str, &dyn Stateful)], write: impl FnOnce(Self) -> Result<()>) -> Result<()> {
        match world_of(parts) {
            Some(world) => {
                gather::save(&world, collect(parts), |saver, scattered| write(Self(saver, Some(scattered))))
            }
            None => write(Self(collect(parts)?, None)),
        }
    }

    pub fn devices(&self) -> Vec<Device> {
        device::group(self.0.tensors.values(), |tensor| tensor.device())
            .into_iter()
            .map(|(device, _)| device)
            .collect()
    }

    fn scattered(&self) -> impl Iterator<Item = (&String, &Layout, &Scattered)> {
        self.1.iter().flat_map(|all| all.layouts().map(move |(name, layout)| (name, layout, all)))
    }

    /// Copies the tensors, so that training can go on. A GPU keeps the copies of its own if it has
    /// room to spare, which is quick; else they go to the host.
    pub fn snapshot(mut self) -> Result<Self> {
        for (device, tensors) in device::group(self.0.tensors.values_mut(), |tensor| tensor.device()) {
            let bytes: usize = tensors.iter().map(|t| t.elem_count() * t.dtype().size_in_bytes()).sum();
            // Twice, since the pool may have to grow by more than it is asked for.
            let place = if spare_bytes(&device)? / 2 >= bytes { device.clone() } else { Device::Cpu };
            for tensor in tensors {
                *tensor = copy_of(tensor, &place)?;
            }
            device.synchronize()?;
        }
        let fetched = self.scattered().map(|(name, _, all)| Ok((name.clone(), all.fetch(name)?)));
        let fetched = fetched.collect::<Result<Vec<_>>>()?;
        self.0.tensors.extend(fetched);
        Ok(Self(self.0, None))
    }

    pub fn write(&self, path: &Path, managed_as: Option<&str>, threads: usize) -> Result<()> {
        let Saver { tensors, values, .. } = &self.0;
        let own = tensors.iter().map(|(name, tensor)| (name.clone(), Layout::of(tensor)));
        let infos =
            arrange(own.chain(self.scattered().map(|(name, layout, _)| (name.clone(), layout.clone()))))?;
        let writer = Writer::create(path, &infos, &format::metadata(&infos, values, managed_as, |_| 0))?;
        let checksums = Mutex::new(HashMap::new());
        workers::for_each(threads, tensors.iter(), |name, tensor| {
            let crc = writer.put(name, tensor)?;
            checksums.lock().unwrap_or_else(PoisonError::into_inner).insert(name, crc);
            Ok(())
        })?;
        let mut checksums = checksums.into_inner().unwrap_or_else(PoisonError::into_inner);
        for (name, _, all) in self.scattered() {
            checksums.insert(name, writer.put(name, &all.fetch(name)?)?);
        }
        writer.finish(&format::metadata(&infos, values, managed_as, |name| checksums[name]))
    }
}
