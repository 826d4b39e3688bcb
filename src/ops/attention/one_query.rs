//! Attention for one query in each row, as in generation.
//!
//! Such a call does little but read the keys and values. A GPU has a kernel for it, which reads
//! only those that the query sees, and reads them once for all heads that share them.

use super::layout::{Layout, readable};
use super::{Attention, masks, sinks};
use crate::autograd::{span, wants_grad};
use crate::kernels::attention::one_query::{OneQuery, supports};
use crate::kernels::dense;
use candle_core::{Result, Tensor};

impl Attention {
    /// Returns `None` for any other call, and for one that the kernel cannot take.
    pub(super) fn run_for_one_query(&self, inputs: &[&Tensor]) -> Result<Option<Tensor>> {
        let &[q, k, v] = inputs else {
            return Ok(None);
        };
        let has_one_query = matches!(q.dims(), [_, 1, _] | [_, _, 1, _]);
        let has_other_options =
            self.mask.is_some() || self.documents.is_some() || self.dropout.is_some();
        let has_backward = inputs.iter().copied().any(wants_grad) || self.has_own_weights();
        if !has_one_query || !q.device().is_cuda() || has_other_options || has_backward {
            return Ok(None);
        }
        let layout = Layout::of(inputs, self.heads, self.kv_heads)?;
        let [q_by_head, k, v] = layout.split(&[dense(q)?, readable(k)?, readable(v)?])?;
        if !supports(&k) {
            return Ok(None);
        }
        let _span = span("attention", q);
        let (batches, _, keys, size) = k.dims4()?;
        self.check_options(1, keys)?;
        self.check_masks(q, [batches, self.heads, 1, keys])?;

        // The one query is the last position, so only a window hides keys from it.
        let seen = self.window.map_or(keys, |window| window.min(keys));
        let last_keys = |tensor: &Tensor, dim| tensor.narrow(dim, keys - seen, seen);
        let mut key_mask = None;
        if let Some(mask) = &self.key_mask {
            key_mask = Some(masks::bytes_of(&last_keys(mask, 1)?)?);
        }
        let sinks = self.sinks.as_ref();
        let call = OneQuery {
            q: dense(&q_by_head.squeeze(2)?)?,
            keys_and_values: [last_keys(&k, 2)?, last_keys(&v, 2)?],
            key_mask,
            sinks: sinks
                .map(|scores| sinks::checked(scores, &q_by_head))
                .transpose()?,
            scale: self.scale_for(size),
            cap: self.soft_cap.map(|cap| cap as f32),
        };
        Ok(Some(call.run()?.reshape(q.shape())?))
    }
}
