//! Adapters as a part of a checkpoint.

use super::Lora;
use crate::kernels::{bytes, transfer::join_threads};
use crate::param::{Coordinator, MixedVarMap, Parameter};
use crate::state::{Restorer, Saver};
use crate::stateful::Part;
use candle_core::Result;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone)]
pub struct Saved {
    /// What a load is filling, which has to outlive its plan.
    loading: MixedVarMap,
    /// The CRC-32 of each weight of the base, with the time of the write that it is of. Reading them all takes seconds.
    checksums: Arc<Mutex<HashMap<String, (usize, u32)>>>,
}

impl Saved {
    pub fn new(vars: &MixedVarMap) -> Self {
        Self { loading: vars.clone(), checksums: Arc::default() }
    }
}

impl Lora {
    fn trained(&self) -> MixedVarMap {
        self.vars.subset(|name| self.vars.parameter(name).is_ok_and(|parameter| !parameter.is_untrained()))
    }

    fn base_checksum(&self) -> Result<String> {
        self.check_unmerged("a checkpoint of a Lora")?;
        let mut known = self.saved.checksums.lock().unwrap_or_else(PoisonError::into_inner);
        let mut all = crc32fast::Hasher::new();
        for weight in self.vars.parameters().iter().filter(|parameter| parameter.is_untrained()) {
            let written = weight.version.written();
            let crc = match known.get(&weight.name) {
                Some(&(time, crc)) if time == written => crc,
                _ => checksum(weight)?,
            };
            known.insert(weight.name.clone(), (written, crc));
            all.update(weight.name.as_bytes());
            all.update(&crc.to_le_bytes());
        }
        Ok(format!("{:08x}", all.finalize()))
    }
}

fn checksum(weight: &Parameter) -> Result<u32> {
    join_threads(weight.var.device())?;
    weight.var.device().synchronize()?;
    let mut crc = crc32fast::Hasher::new();
    bytes::read(&weight.var, &mut |piece| {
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
        out.value("base", self.base_checksum()?);
        out.numbers("scale", &[self.config.scale()]);
        self.trained().save(out)
    }

    fn restore<'a>(&'a mut self, input: &mut Restorer<'a>) -> Result<()> {
        let (base, scale) = (self.base_checksum()?, self.config.scale());
        if let Some(saved) = input.value::<String>("base").filter(|saved| *saved != base) {
            let problem = format!(
                "has the checksum {saved:?} there but {base:?} here, so the adapters are of another base model, \
                 precision or quantization"
            );
            input.conflict("base", problem);
        }
        if let Some([saved]) = input.numbers("scale").filter(|&[saved]| saved != scale) {
            input.conflict(
                "scale",
                format!("is {saved} there but {scale} here, so alpha or the rank differs"),
            );
        }
        self.saved.loading = self.trained();
        self.saved.loading.restore(input)
    }
}
