//! Masters, which keep the bits of a half weight's f32 value that the weight cannot hold.
//!
//! A weight can be overwritten through its `Var`, which leaves no trace. So a full master counts
//! only in the elements where it still rounds to the weight, and elsewhere the weight does.

use crate::kernels::elementwise::axpby::cast;
use crate::kernels::flat_view;
use crate::kernels::optim::remainder;
use crate::kernels::optim::step::MasterFormat;
use crate::kernels::runtime::device::{copy_of, overwrite};
use crate::param::Parameter;
use crate::state::access::Storages;
use crate::state::version;
use candle_core::{DType, Result, Tensor, bail};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

impl MasterFormat {
    /// The key in a checkpoint of the master of the weight `name`.
    pub fn key(self, name: &str) -> Option<String> {
        match self {
            Self::Full => Some(format!("master/{name}")),
            Self::Remainder => Some(format!("remainder/{name}")),
            Self::Absent => None,
        }
    }

    /// The dtype of the master's tensor.
    pub fn dtype(self) -> DType {
        if self == Self::Remainder {
            DType::BF16
        } else {
            DType::F32
        }
    }

    /// Splits an f32 value into a weight of `dtype` and its master.
    fn split(self, exact: &Tensor, dtype: DType) -> Result<(Tensor, Tensor)> {
        match self {
            Self::Remainder => remainder::split_tensor(exact),
            Self::Full | Self::Absent => Ok((cast(exact, dtype)?, exact.clone())),
        }
    }

    /// The f32 value of a weight and its master, in new storage.
    pub fn join(self, weight: &Tensor, master: Option<&Tensor>) -> Result<Tensor> {
        let Some(master) = master.filter(|master| master.elem_count() != 0) else {
            return cast(weight, DType::F32);
        };
        if self == Self::Remainder {
            return remainder::join_tensors(weight, master);
        }
        let is_current = cast(master, weight.dtype())?.eq(&weight.detach())?;
        is_current.where_cond(master, &cast(weight, DType::F32)?)
    }
}

#[derive(Clone, Debug)]
pub struct Master {
    pub format: MasterFormat,
    /// The elements of the weight for which this process keeps the master.
    pub elements: Range<usize>,
    /// `None` until the weight needs it, so that a frozen weight costs no memory for a master. The
    /// tensor is never handed to users.
    pub tensor: Option<Tensor>,
}

impl Master {
    /// Whether this process is to keep anything beside the weight.
    pub fn is_wanted(&self) -> bool {
        self.format != MasterFormat::Absent && !self.elements.is_empty()
    }

    /// A new tensor for this master, with which the exact value is `weight` itself.
    pub fn tensor_for(&self, weight: &Tensor) -> Result<Tensor> {
        let weight = flat_view(weight, &self.elements)?;
        if self.format == MasterFormat::Remainder {
            weight.zeros_like()
        } else {
            cast(&weight, DType::F32)
        }
    }

    /// Overwrites the master so that the exact value is `weight` itself.
    pub fn reset_to(&self, weight: &Tensor) -> Result<()> {
        match &self.tensor {
            Some(tensor) => overwrite(tensor, &self.tensor_for(weight)?),
            None => Ok(()),
        }
    }

    /// Splits a whole f32 value into a weight of `dtype` and this process's part of the master.
    fn split(&self, exact: &Tensor, dtype: DType) -> Result<(Tensor, Option<Tensor>)> {
        let (weight, whole_master) = self.format.split(exact, dtype)?;
        if !self.is_wanted() {
            return Ok((weight, None));
        }
        let own_part = flat_view(&whole_master, &self.elements)?;
        Ok((weight, Some(copy_of(&own_part, exact.device())?)))
    }
}

/// The master of one variable.
pub struct MasterCell {
    master: Mutex<Master>,
    /// How often the master has been replaced by one of another format or extent.
    times_reformed: AtomicUsize,
    /// Whether the program has read the master's value, and so may compute the next one from it.
    was_read: AtomicBool,
}

impl MasterCell {
    pub fn new(variable: &Tensor) -> Self {
        let format = if is_half(variable.dtype()) {
            MasterFormat::Full
        } else {
            MasterFormat::Absent
        };
        let master = Master {
            format,
            elements: 0..variable.elem_count(),
            tensor: None,
        };
        Self {
            master: Mutex::new(master),
            times_reformed: AtomicUsize::new(0),
            was_read: AtomicBool::new(false),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Master> {
        self.master.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Parameter {
    /// Gives a new half weight the f32 values that it was rounded from. Nothing else may hold them.
    pub(in crate::param) fn start_master(&self, exact: Tensor) {
        self.master.lock().tensor = Some(exact);
    }

    /// The master as it is now. Its tensor shares the storage of the live one.
    pub fn master(&self) -> Master {
        self.master.lock().clone()
    }

    pub fn note_master_read(&self) {
        self.master.was_read.store(true, Relaxed);
    }

    pub(super) fn was_master_read(&self) -> bool {
        self.master.was_read.load(Relaxed)
    }

    pub fn times_reformed(&self) -> usize {
        self.master.times_reformed.load(Relaxed)
    }

    /// Converts a half weight's master to `format`, and keeps only `elements` of it from now on.
    pub fn reform(&self, format: MasterFormat, elements: Range<usize>) -> Result<()> {
        let old = self.master();
        let is_unchanged = old.format == format && old.elements == elements;
        if is_unchanged || !is_half(self.var.dtype()) {
            return Ok(());
        }
        let _claim = self.storages().write();
        let mut new = Master {
            format,
            elements,
            tensor: None,
        };
        if old.tensor.is_some() || !self.is_frozen() {
            // The formats round ties differently, so the weight is written too.
            let (weight, tensor) = new.split(&self.exact_value()?, self.var.dtype())?;
            overwrite(&self.var, &weight)?;
            new.tensor = tensor;
        }
        *self.master.lock() = new;
        self.master.times_reformed.fetch_add(1, Relaxed);
        Ok(())
    }

    /// The master's tensor, which is made now if the weight needs one and has none.
    pub fn ensure_master(&self) -> Result<Option<Tensor>> {
        let master = self.master();
        if master.tensor.is_some() || !master.is_wanted() {
            return Ok(master.tensor);
        }
        let new = master.tensor_for(&self.var)?;
        // Another thread may have made one meanwhile.
        let tensor = self.master.lock().tensor.get_or_insert(new).clone();
        Ok(Some(tensor))
    }

    /// An f32 copy of the value that the next step starts from.
    pub fn exact_value(&self) -> Result<Tensor> {
        let _claim = self.storages().read();
        let master = self.master();
        if self.is_sharded_master(&master) {
            bail!(
                "the master of {:?} is sharded over the ranks, so no one of them has it; to read \
                 it, or to give it to an optimizer that shards it otherwise, save a checkpoint \
                 and load that into a new map",
                self.name
            );
        }
        if let Some(coordinator) = self.coordinator() {
            coordinator.check()?;
        }
        if self.var.dtype().is_int() {
            return self.var.detach().to_dtype(DType::F32);
        }
        master.format.join(&self.var, master.tensor.as_ref())
    }

    /// An f32 copy of the `elements` that this process updates.
    pub fn exact_elements(&self, elements: &Range<usize>) -> Result<Tensor> {
        let _claim = self.storages().read();
        let master = self.master();
        master
            .format
            .join(&flat_view(&self.var, elements)?, master.tensor.as_ref())
    }

    /// Overwrites the `elements` that this process updates, and any master, with f32 values.
    pub fn set_elements(&self, elements: &Range<usize>, exact: &Tensor) -> Result<()> {
        let _claim = self.storages().write();
        self.version.mark_written(version::now());
        let master = self.master();
        let (weight, new_master) = master.format.split(exact, self.var.dtype())?;
        overwrite(&flat_view(&self.var, elements)?, &weight)?;
        match &master.tensor {
            Some(target) => overwrite(target, &new_master),
            None => Ok(()),
        }
    }

    /// Whether other ranks keep a part of `master`, which is this parameter's.
    pub(super) fn is_sharded_master(&self, master: &Master) -> bool {
        master.format != MasterFormat::Absent && master.elements.len() != self.var.elem_count()
    }

    /// Overwrites the variable and any master. `value` is contiguous, with the variable's shape and
    /// device. It is of any float dtype, or for integers of their own.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        let _claim = self.storages().write();
        self.version.mark_written(version::now());
        let dtype = self.var.dtype();
        // Each branch copies the value first, since it may be a view of the variable.
        if dtype.is_int() {
            return overwrite(&self.var, &value.copy()?);
        }
        let master = self.master();
        if master.tensor.is_none() && master.format != MasterFormat::Remainder {
            return overwrite(&self.var, &cast(value, dtype)?);
        }
        let (weight, new_master) = master.split(&cast(value, DType::F32)?, dtype)?;
        overwrite(&self.var, &weight)?;
        if let Some(target) = &master.tensor
            && let Some(new_master) = &new_master
        {
            overwrite(target, new_master)?;
        }
        Ok(())
    }

    /// Overwrites a half weight with a contiguous `value` of its own dtype, shape and device. The
    /// master is reset only in the elements that change.
    pub(super) fn edit_weight(&self, value: &Tensor) -> Result<()> {
        let _claim = self.storages().write();
        self.version.mark_written(version::now());
        // This is a copy, since the value may be a view of the variable.
        let new_weight = cast(value, self.var.dtype())?;
        let master = self.master();
        if let Some(tensor) = &master.tensor
            && tensor.elem_count() != 0
        {
            let old = flat_view(&self.var, &master.elements)?;
            let new = flat_view(&new_weight, &master.elements)?;
            let reset = master.tensor_for(&new_weight)?;
            overwrite(tensor, &old.eq(&new)?.where_cond(tensor, &reset)?)?;
        }
        overwrite(&self.var, &new_weight)
    }

    /// A claim on the weight's storage covers its master too.
    fn storages(&self) -> Storages {
        Storages::of([self.var.as_tensor()])
    }
}
