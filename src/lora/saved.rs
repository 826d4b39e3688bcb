//! Adapters as a part of a checkpoint: the trained weights, and checksums of the base model.

use super::Lora;
use crate::kernels::runtime::bytes;
use crate::kernels::runtime::transfer::join_threads;
use crate::param::parts::Part;
use crate::param::{Coordinator, MixedVarMap};
use crate::state::{Restorer, Saver};
use candle_core::{Result, Tensor};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

/// What a [`Lora`] keeps for saves and loads.
#[derive(Clone)]
pub struct CheckpointState {
    /// The weights that a load is filling. They are kept here because the load's plan borrows them.
    loading: MixedVarMap,
    /// The checksum of each weight of the base, by name. Reading them all again takes seconds.
    checksums: Arc<Mutex<HashMap<String, CachedChecksum>>>,
}

struct CachedChecksum {
    /// The time of the weight's last write when the checksum was taken.
    written: usize,
    crc: u32,
}

impl CheckpointState {
    pub fn new(vars: &MixedVarMap) -> Self {
        Self {
            loading: vars.clone(),
            checksums: Arc::default(),
        }
    }
}

impl Lora {
    /// The key and the CRC-32 in hex of each weight that was never trainable. The checksum of a
    /// split weight is that of the full one.
    fn base_checksums(&self) -> Result<Vec<(String, String)>> {
        self.check_unmerged("a checkpoint of a Lora")?;
        let cache = &self.checkpoint_state.checksums;
        let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
        let mut checksums = Vec::new();
        for weight in self.vars.parameters() {
            if !weight.is_untrained() {
                continue;
            }
            let written = weight.version.written();
            let crc = match cache.get(&weight.name) {
                Some(cached) if cached.written == written => cached.crc,
                _ => checksum(&weight.gather(&weight.var)?)?,
            };
            cache.insert(weight.name.clone(), CachedChecksum { written, crc });
            checksums.push((format!("base/{}", weight.name), format!("{crc:08x}")));
        }
        Ok(checksums)
    }
}

fn checksum(weight: &Tensor) -> Result<u32> {
    // The read does not wait for work that is queued on the device.
    join_threads(weight.device())?;
    weight.device().synchronize()?;
    let mut crc = crc32fast::Hasher::new();
    bytes::read(weight, &mut |piece| {
        crc.update(piece);
        Ok(())
    })?;
    Ok(crc.finalize())
}

impl Part for Lora {
    fn coordinator(&self) -> Option<Arc<dyn Coordinator>> {
        self.vars.coordinator()
    }

    fn save(&self, out: &mut Saver) -> Result<()> {
        for (key, checksum) in self.base_checksums()? {
            out.value(&key, checksum);
        }
        out.numbers("scale", &[self.config.scale()]);
        self.trained().save(out)
    }

    fn restore<'a>(&'a mut self, input: &mut Restorer<'a>) -> Result<()> {
        for (key, checksum) in self.base_checksums()? {
            if let Some(saved) = input.value::<String>(&key)
                && saved != checksum
            {
                input.conflict(
                    &key,
                    "has another checksum there, so the adapters are of another base model, \
                     precision or quantization",
                );
            }
        }
        let scale = self.config.scale();
        if let Some([saved]) = input.numbers("scale")
            && saved != scale
        {
            input.conflict(
                "scale",
                format!("is {saved} there but {scale} here, so alpha or the rank differs"),
            );
        }
        self.checkpoint_state.loading = self.trained();
        self.checkpoint_state.loading.restore(input)
    }
}
