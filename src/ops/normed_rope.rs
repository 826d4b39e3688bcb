//! The norms of the heads of q and k, and then their rotation.

use super::norm::Norm;
use super::rope::Rope;
use crate::autograd::{Wanted, attach_many, span};
use crate::device::check::Pair;
use crate::kernels::attention::normed_rope::{self, NormedHeads, supports};
use crate::kernels::dense;
use candle_core::{Module, Result, Tensor, bail};

const OP: &str = "Rope::forward_normed";

impl Rope {
    /// Takes each head of q and of k through that tensor's norm, and then rotates it. Both tensors are
    /// `[batch, time, heads·size]`, and k may have fewer heads.
    ///
    /// For RMSNorms with weights, a GPU does that in one kernel, and its backward in another.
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
            && let Some(q) = self.for_kernel(q, &q_by_head, q_norm)?
            && let Some(k) = self.for_kernel(k, &k_by_head, k_norm)?
            && q.weight.dtype() == k.weight.dtype()
        {
            return in_one_kernel([q, k]);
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

    /// Returns `None` if the kernels cannot take this tensor or its norm.
    fn for_kernel(&self, x: &Tensor, by_head: &Tensor, norm: &Norm) -> Result<Option<NormedHeads>> {
        let Some((weight, eps)) = norm.as_plain_rms(by_head)? else {
            return Ok(None);
        };
        let rope = self.plan_flat(OP, x, x.dims(), by_head.dim(2)?)?;
        if !supports(x, &rope) {
            return Ok(None);
        }
        Ok(Some(NormedHeads {
            x: x.clone(),
            weight: weight.clone(),
            eps,
            rope,
        }))
    }
}

/// Takes the tensors as the caller gave them, since gradients must find their way back to those.
fn in_one_kernel([q, k]: [NormedHeads; 2]) -> Result<[Tensor; 2]> {
    let _span = span("norm and rope", &q.x);
    let made_dense = |heads: &NormedHeads| -> Result<_> {
        Ok(NormedHeads {
            x: dense(&heads.x)?,
            weight: dense(&heads.weight)?,
            eps: heads.eps,
            rope: heads.rope.clone(),
        })
    };
    let saved = [made_dense(&q)?, made_dense(&k)?];
    let outputs = normed_rope::forward(&saved)?;

    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let dy = |index: usize| match &grads[index] {
            Some(grad) => dense(grad),
            None => saved[index].x.zeros_like(),
        };
        let wants_dweight = wanted[2] || wanted[3];
        let computed = normed_rope::backward(&saved, &[dy(0)?, dy(1)?], wants_dweight)?;
        let mut input_grads = vec![None; 4];
        // The inputs of a result that the loss does not depend on get no gradient.
        for index in (0..2).filter(|&index| grads[index].is_some()) {
            input_grads[index] = Some(computed.dx[index].clone());
            input_grads[2 + index] = computed.dweight.as_ref().map(|both| both[index].clone());
        }
        Ok(input_grads)
    };
    let inputs = [&q.x, &k.x, &q.weight, &k.weight];
    let reads = [&inputs[..], &[&q.rope.cos, &q.rope.sin]].concat();
    let results = attach_many(&inputs.map(Some), &reads, outputs.into(), backward)?;
    Ok([results[0].clone(), results[1].clone()])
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
