//! The bits of a half weight's f32 value that the weight itself cannot hold.

use crate::kernels::axpby::cast;
use crate::kernels::step::MasterFormat;
use crate::kernels::{flat_view, remainder};
use candle_core::{DType, Result, Tensor};
use std::ops::Range;

impl MasterFormat {
    /// What a checkpoint calls it.
    pub fn key(self, name: &str) -> Option<String> {
        match self {
            Self::Full => Some(format!("master/{name}")),
            Self::Remainder => Some(format!("remainder/{name}")),
            Self::Absent => None,
        }
    }

    pub fn dtype(self) -> DType {
        if self == Self::Remainder { DType::BF16 } else { DType::F32 }
    }

    /// The f32 value of a weight and what is `kept` beside it, in new storage.
    pub fn join(self, weight: &Tensor, kept: Option<&Tensor>) -> Result<Tensor> {
        match kept.filter(|kept| kept.elem_count() != 0) {
            None => cast(weight, DType::F32),
            Some(kept) if self == Self::Remainder => remainder::join_tensors(weight, kept),
            Some(kept) => {
                cast(kept, weight.dtype())?.eq(&weight.detach())?.where_cond(kept, &cast(weight, DType::F32)?)
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Master {
    pub format: MasterFormat,
    /// The elements that this rank keeps it for.
    pub shard: Range<usize>,
    /// Only a half weight that has been trainable has one. It is never handed to users.
    pub tensor: Option<Tensor>,
}

impl Master {
    pub fn is_wanted(&self) -> bool {
        self.format != MasterFormat::Absent && !self.shard.is_empty()
    }

    /// A whole f32 value as a weight of `dtype`, and as this rank's shard of what is kept beside it.
    pub fn split(&self, exact: &Tensor, dtype: DType) -> Result<(Tensor, Option<Tensor>)> {
        let (weight, kept) = match self.format {
            MasterFormat::Remainder => remainder::split_tensor(exact)?,
            MasterFormat::Full | MasterFormat::Absent => (cast(exact, dtype)?, exact.clone()),
        };
        let own = || crate::kernels::device::copy_of(&flat_view(&kept, &self.shard)?, exact.device());
        Ok((weight, self.is_wanted().then(own).transpose()?))
    }
}
