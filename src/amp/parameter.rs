//! One weight with its master, shared by a variable map and its optimizers.

use super::master::Master;
use crate::comm::{Group, World};
use crate::kernels::axpby::{cast, copy_into};
use crate::kernels::device::{copy_to, overwrite};
use crate::kernels::flat_view;
use crate::kernels::step::MasterFormat;
use crate::state::{Restorer, Saver};
use candle_core::{DType, Device, Result, Tensor, Var, bail};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

pub struct Parameter {
    pub name: String,
    pub var: Var,
    master: Mutex<Master>,
    /// How often the master has been replaced by one of another format or shard.
    reformed: AtomicUsize,
    frozen: AtomicBool,
    /// Whether the last model to ask for the weight got it detached, and so gives it no gradient.
    detached: AtomicBool,
    /// Set by `DataParallel`.
    pub placement: OnceLock<Placement>,
}

/// A weight's place in a job.
pub struct Placement {
    /// The ranks that have it.
    pub group: Group,
    /// Whether its gradient has been averaged since the last step.
    pub averaged: AtomicBool,
}

impl Parameter {
    /// A variable from outside, whose master starts from its rounded value.
    pub fn adopt(name: String, var: Var) -> Self {
        let format = if var.dtype() == DType::F32 { MasterFormat::Absent } else { MasterFormat::Full };
        Self {
            master: Mutex::new(Master { format, shard: 0..var.elem_count(), tensor: None }),
            reformed: 0.into(),
            frozen: false.into(),
            detached: false.into(),
            placement: OnceLock::new(),
            name,
            var,
        }
    }

    /// From f32 values that nothing else holds, which become the master if one is needed.
    pub fn new(name: String, exact: Tensor, dtype: DType, frozen: bool) -> Result<Self> {
        let half = dtype != DType::F32;
        let parameter =
            Self::adopt(name, Var::from_tensor(&if half { cast(&exact, dtype)? } else { exact.clone() })?);
        parameter.set_frozen(frozen);
        parameter.lock().tensor = (half && !frozen).then_some(exact);
        Ok(parameter)
    }

    fn lock(&self) -> MutexGuard<'_, Master> {
        self.master.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.load(Relaxed)
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.frozen.store(frozen, Relaxed);
    }

    pub fn is_detached(&self) -> bool {
        self.detached.load(Relaxed)
    }

    /// The job of several ranks that it is a part of.
    pub fn world(&self) -> Option<&World> {
        self.placement.get().map(|placement| &placement.group.world).filter(|world| world.size() > 1)
    }

    /// The weight for a model. A frozen one is detached, so that backward spends nothing on it.
    pub fn hand_out(&self) -> Tensor {
        let frozen = self.is_frozen();
        self.detached.store(frozen, Relaxed);
        if frozen { self.var.detach() } else { self.var.as_tensor().clone() }
    }

    pub fn master(&self) -> Master {
        self.lock().clone()
    }

    pub fn times_reformed(&self) -> usize {
        self.reformed.load(Relaxed)
    }

    /// From now on a half weight's master has this format, and covers only `shard`.
    pub fn reform(&self, format: MasterFormat, shard: Range<usize>) -> Result<()> {
        let (old, mut new) = (self.master(), Master { format, shard, tensor: None });
        if self.var.dtype() == DType::F32 || (old.format, &old.shard) == (new.format, &new.shard) {
            return Ok(());
        }
        if old.tensor.is_some() || !self.is_frozen() {
            let (weight, kept) = new.split(&self.exact_value()?, self.var.dtype())?;
            overwrite(&self.var, &weight)?;
            new.tensor = kept;
        }
        *self.lock() = new;
        self.reformed.fetch_add(1, Relaxed);
        Ok(())
    }

    /// The master as kernels see it, made now if the weight needs one and has none.
    pub fn ensure_master(&self) -> Result<Option<Tensor>> {
        let master = self.master();
        if master.tensor.is_some() || !master.is_wanted() {
            return Ok(master.tensor);
        }
        let made = self.new_master(&master)?;
        Ok(Some(self.lock().tensor.get_or_insert(made).clone()))
    }

    /// One that adds nothing to the weight.
    fn new_master(&self, master: &Master) -> Result<Tensor> {
        let weight = flat_view(&self.var, &master.shard)?;
        if master.format == MasterFormat::Remainder { weight.zeros_like() } else { cast(&weight, DType::F32) }
    }

    /// An f32 copy of the value that the next step starts from.
    pub fn exact_value(&self) -> Result<Tensor> {
        let master = self.master();
        if master.format != MasterFormat::Absent && master.shard.len() != self.var.elem_count() {
            bail!(
                "the master of {:?} is sharded over the ranks, so no one of them has it; to read it, or to give it to \
                 an optimizer that shards it otherwise, save a checkpoint and load that into a new map",
                self.name
            );
        }
        if let Some(world) = self.world() {
            // A step that was queued when the job failed has left garbage.
            self.var.device().synchronize().and_then(|()| world.check())?;
        }
        master.format.join(&self.var, master.tensor.as_ref())
    }

    /// Sets the weight and its master from a float tensor of its shape, on its device.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        let master = self.master();
        let (weight, kept) = master.split(&cast(value, DType::F32)?, self.var.dtype())?;
        overwrite(&self.var, &weight)?;
        master.tensor.zip(kept).map_or(Ok(()), |(target, kept)| overwrite(&target, &kept))
    }

    pub fn save_master(&self, name: &str, out: &mut Saver) -> Result<()> {
        let Master { format, shard, tensor } = self.master();
        format
            .key(name)
            .zip(tensor)
            .map_or(Ok(()), |(key, tensor)| out.shard(&key, &self.var, &shard, &tensor))
    }

    /// Either side may lack a master, where the weight has always been frozen, or have another format of one.
    pub fn restore_master(self: &Arc<Self>, name: &str, input: &mut Restorer) -> Result<()> {
        let (master, this) = (self.master(), self.clone());
        let saved = [MasterFormat::Full, MasterFormat::Remainder].into_iter().find_map(|format| {
            format
                .key(name)
                .filter(|key| self.var.dtype() != DType::F32 && input.layout(key).is_some())
                .zip(Some(format))
        });
        // A map and an optimizer of its plain variables both have it, and a change of format must be made once.
        if !input.masters.insert(Arc::as_ptr(self).addr()) {
            saved.inspect(|(key, _)| input.pass_over(key));
            return Ok(());
        }
        match saved {
            None => input.then(move || match &master.tensor {
                Some(target) if master.format == MasterFormat::Full => {
                    copy_into(target, &flat_view(&this.var, &master.shard)?)
                }
                Some(target) if target.elem_count() != 0 => target.zero_set(),
                _ => Ok(()),
            }),
            // Other ranks load it.
            Some((_, format))
                if format == master.format && master.shard.is_empty() && self.var.elem_count() != 0 => {}
            Some((key, format)) if format == master.format => {
                let target = master.tensor.clone().map_or_else(|| self.new_master(&master), Ok)?;
                input.fill_shard(&key, &self.var, &master.shard, &target)?;
                input.assign(move || this.lock().tensor = Some(target));
            }
            Some((key, format)) => {
                let kept = Tensor::zeros(self.var.shape(), format.dtype(), &Device::Cpu)?;
                input.fill(&key, &kept)?;
                input.then(move || {
                    this.ensure_master()?;
                    this.set(&format.join(&this.var, Some(&copy_to(&kept, this.var.device())?))?)
                });
            }
        }
        Ok(())
    }
}
