use super::writer::{Writer, arrange};
use super::{Stateful, format, workers};
use crate::device;
use crate::kernels::device::{copy_of, spare_bytes};
use crate::state::{Layout, Saver};
use candle_core::{Device, Result};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// Writes `parts` to one file, each under its name.
///
/// Whatever was at `path` stays whole until the new file is complete and on disk, so a kill or a
/// full disk at any moment loses nothing. Tensors are written from where they are, with no copy.
pub fn save(path: impl AsRef<Path>, parts: &[(&str, &dyn Stateful)]) -> Result<()> {
    Contents::of(parts)?.write(path.as_ref(), None, workers::count())
}

/// What is to be written, with no work on it still queued.
pub(super) struct Contents(Saver);

impl Contents {
    pub fn of(parts: &[(&str, &dyn Stateful)]) -> Result<Self> {
        format::check_part_names(parts.iter().map(|(name, _)| *name))?;
        let mut saver = Saver::default();
        for (name, part) in parts {
            saver.part = (*name).into();
            part.save(&mut saver)?;
        }
        workers::wait_for(saver.tensors.values())?;
        Ok(Self(saver))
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
        Ok(self)
    }

    pub fn write(&self, path: &Path, managed_as: Option<&str>, threads: usize) -> Result<()> {
        let Saver { tensors, values, .. } = &self.0;
        let infos = arrange(tensors.iter().map(|(name, tensor)| (name.clone(), Layout::of(tensor))))?;
        let writer = Writer::create(path, &infos, &format::metadata(&infos, values, managed_as, |_| 0))?;
        let checksums = Mutex::new(HashMap::new());
        workers::for_each(threads, tensors.iter(), |name, tensor| {
            let crc = writer.put(name, tensor)?;
            checksums.lock().unwrap_or_else(PoisonError::into_inner).insert(name, crc);
            Ok(())
        })?;
        let checksums = checksums.into_inner().unwrap_or_else(PoisonError::into_inner);
        writer.finish(&format::metadata(&infos, values, managed_as, |name| checksums[name]))
    }
}
