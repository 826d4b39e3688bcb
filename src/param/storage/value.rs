//! A parameter's value as its model sees it, whatever form it is kept in.

use super::adapted::{self, Adapter, Quantized};
use super::master::is_half;
use crate::kernels::layout::copies::copy_to;
use crate::kernels::optim::step::MasterFormat;
use crate::kernels::{dense, flat_view};
use crate::param::Parameter;
use crate::state::{Layout, Shard};
use candle_core::{DType, Device, Result, Tensor};

impl Parameter {
    /// The tensor that the model has. It differs from `var` for an adapted or a sharded weight.
    pub fn like(&self) -> &Tensor {
        if let Some(adapted) = &self.adapted {
            &adapted.handed
        } else if let Some(sharded) = &self.sharded {
            &sharded.whole
        } else {
            &self.var
        }
    }

    /// The dtype and shape that the model asked for, before any split.
    pub fn full_layout(&self) -> Layout {
        let mut layout = Layout::of(self.like());
        if self.is_split() {
            layout.shape = self.shard.full_shape.clone();
        }
        layout
    }

    /// Joins the ranks' parts of a tensor that is split as the weight is. All ranks that share the
    /// weight must call it.
    pub fn gather(&self, own: &Tensor) -> Result<Tensor> {
        let mut joined = own.detach();
        if let Some(sharded) = &self.sharded {
            let peers = &sharded.replicas.peers;
            joined = peers.gather_parts(&joined, 0, &sharded.rows)?;
        }
        if let Some(part) = &self.part {
            joined = part.join(&joined)?;
        }
        Ok(joined)
    }

    /// Cuts this rank's part from a contiguous tensor of the full shape. The part is contiguous.
    pub fn own_part(&self, full: &Tensor) -> Result<Tensor> {
        if !self.is_split() {
            return Ok(full.clone());
        }
        let part = self.shard.take(full)?;
        dense(&part.reshape(self.var.shape())?)
    }

    /// The elements of which this rank has the exact values.
    pub fn exact_shard(&self) -> Shard {
        if self.quantized().is_some() {
            return Shard::whole(self.like().dims());
        }
        let master = self.master();
        if master.format == MasterFormat::Absent {
            self.shard.clone()
        } else {
            self.shard.narrow(&master.elements)
        }
    }

    /// The values of [`exact_shard`](Self::exact_shard), without any adapter. Floats come in f32,
    /// and integers in their own dtype.
    pub fn exact_part(&self) -> Result<Tensor> {
        if self.like().dtype().is_int() {
            return Ok(self.var.as_detached_tensor());
        }
        let master = self.master();
        if self.is_sharded_master(&master) {
            let weight = dense(&flat_view(&self.var, &master.elements)?)?;
            return master.format.join(&weight, master.tensor.as_ref());
        }
        if self.is_split() {
            self.exact_value()
        } else {
            self.value()
        }
    }

    /// [`exact_part`](Self::exact_part) for an export. An adapter is used with the pretrained
    /// weight, so a quantized one is exported with the values of its file.
    pub fn exported_part(&self) -> Result<Tensor> {
        if let Some(quantized) = self.quantized()
            && let Some(original) = quantized.original_value()?
        {
            return Ok(original);
        }
        self.exact_part()
    }

    pub fn quantized(&self) -> Option<&Quantized> {
        self.adapted.as_ref()?.quantized.as_ref()
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapted.as_ref()?.adapter.as_ref()
    }

    /// An f32 copy of the whole weight, without any adapter.
    pub fn value(&self) -> Result<Tensor> {
        self.refuse_split(
            "cannot read a whole weight",
            "write it with `Export`, on all ranks",
        )?;
        if let Some(adapted) = &self.adapted
            && adapted.quantized.is_some()
        {
            return adapted.base(DType::F32);
        }
        self.exact_value()
    }

    /// An f32 copy of the whole weight on the host, with any adapter added.
    pub fn merged_value(&self) -> Result<Tensor> {
        let value = self.value()?.to_device(&Device::Cpu)?;
        if let Some(Adapter { a, b, rules, .. }) = self.adapter() {
            adapted::merge(&value, &a.exact_value()?, &b.exact_value()?, rules.scale)?;
        }
        Ok(value)
    }

    /// Refuses floats on the host that NF4 cannot hold.
    pub fn check_quantizable(&self, value: &Tensor) -> Result<()> {
        adapted::quantize(&self.name, value)?;
        Ok(())
    }

    /// Replaces the parameter's value, as a load does. `value` is contiguous, of the full shape and
    /// on any device. It has floats of at most 32 bits, or for integers their own dtype.
    pub fn set_value(&self, value: &Tensor) -> Result<()> {
        let device = self.var.device();
        let Some(Quantized { absmax, .. }) = self.quantized() else {
            return self.set(&copy_to(&self.own_part(value)?, device)?);
        };
        let quantized = adapted::quantize(&self.name, &copy_to(value, device)?)?;
        self.set(&quantized.codes)?;
        absmax.set(&quantized.absmax)
    }

    /// [`set_value`](Self::set_value) for a value that may have been computed from this parameter.
    /// A program may do that after every step, so no small change may be rounded away.
    pub fn set_keeping_precision(&self, value: &Tensor) -> Result<()> {
        let dtype = self.var.dtype();
        if !is_half(dtype) {
            return self.set_value(value);
        }
        let own_part = copy_to(&self.own_part(value)?, self.var.device())?;
        if value.dtype() == dtype {
            return self.edit_weight(&own_part);
        }
        // A frozen weight that is only filled, as by a program's own loader, needs no master.
        if !self.is_frozen() || self.was_master_read() {
            self.ensure_master()?;
        }
        self.set(&own_part)
    }
}
