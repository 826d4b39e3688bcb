//! The norms of the heads of q and k, and then their rotation.

use super::norm::Norm;
use super::rope::Rope;
use crate::autograd::{span, wants_grad};
use crate::device::check::Pair;
use crate::kernels::attention::normed_rope::{NormedHeads, normed_rope, supports};
use crate::kernels::dense;
use candle_core::{Module, Result, Tensor, bail};

const OP: &str = "Rope::forward_normed";

impl Rope {
    /// Takes each head of q and of k through that tensor's norm, and then rotates it. Both tensors are
    /// `[batch, time, heads·size]`, and k may have fewer heads.
    ///
    /// For RMSNorms with weights and without gradients, as in generation, a GPU does that in one kernel.
    pub fn forward_normed(
        &self,
        [q, k]: [&Tensor; 2],
        [q_norm, k_norm]: [&Norm; 2],
        size: usize,
    ) -> Result<[Tensor; 2]> {
        let q_by_head = by_head(q, size)?;
        let k_by_head = by_head(k, size)?;
        Pair {
            op: OP,
            given: ("k", k),
            like: ("q", q),
        }
        .same_dtype()?
        .same_device()?;
        if q.dims()[..2] == k.dims()[..2]
            && let Some(q) = self.for_kernel(&q_by_head, q_norm)?
            && let Some(k) = self.for_kernel(&k_by_head, k_norm)?
        {
            let _span = span("norm and rope", &q.x);
            return normed_rope(&[q, k]);
        }

        let step_by_step = |by_head: &Tensor, norm: &Norm| {
            let normalized = norm.forward(by_head)?.flatten_from(2)?;
            self.forward_flat(&normalized, by_head.dim(2)?)
        };
        Ok([
            step_by_step(&q_by_head, q_norm)?,
            step_by_step(&k_by_head, k_norm)?,
        ])
    }

    /// Returns `None` if the kernel cannot take this tensor or its norm.
    fn for_kernel(&self, by_head: &Tensor, norm: &Norm) -> Result<Option<NormedHeads>> {
        let Some((weight, eps)) = norm.as_plain_rms(by_head)? else {
            return Ok(None);
        };
        if wants_grad(by_head) || wants_grad(weight) {
            return Ok(None);
        }
        let x = by_head.flatten_from(2)?;
        let rope = self.plan_flat(OP, &x, x.dims(), by_head.dim(2)?)?;
        if !supports(&x, &rope) {
            return Ok(None);
        }
        Ok(Some(NormedHeads {
            x: dense(&x)?,
            weight: dense(weight)?,
            eps,
            rope,
        }))
    }
}

/// Gives `[batch, time, heads, size]`.
fn by_head(xs: &Tensor, size: usize) -> Result<Tensor> {
    match *xs.dims() {
        [batch, time, width] if size > 0 && width.is_multiple_of(size) => {
            xs.reshape((batch, time, width / size, size))
        }
        _ => bail!(
            "{OP}: an input has shape {:?}; it must be [batch, time, heads·{size}]",
            xs.dims()
        ),
    }
}
