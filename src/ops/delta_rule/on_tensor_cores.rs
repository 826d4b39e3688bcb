//! The gated delta rule as one op, for the tensors that its kernels support.

use crate::autograd::{Wanted, attach};
use crate::kernels::layout::broadcast::Expression;
use crate::kernels::recurrent::delta_rule::DeltaRule;
use crate::kernels::{Output, dense};
use candle_core::{Result, Tensor};

/// Takes q, k, v, and the log-decays and beta in f32. Gives the result and the last state.
pub fn run(inputs: [&Tensor; 5], state: Option<Tensor>) -> Result<Vec<Tensor>> {
    let [q, k, v, log_decay, beta] = inputs;
    let call = DeltaRule {
        q: dense(q)?,
        k: dense(k)?,
        v: dense(v)?,
        log_decay: dense(log_decay)?,
        beta: dense(beta)?,
        state: state.as_ref().map(dense).transpose()?,
    };
    let outputs = call.forward()?;
    let results = [
        Output::take(outputs.out)?,
        Output::take(outputs.last_state)?,
    ];

    let chunks = outputs.chunks;
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let dout = match &grads[0] {
            Some(dout) => dense(dout)?,
            None => call.v.zeros_like()?,
        };
        let dlast_state = grads[1].as_ref().map(dense).transpose()?;
        let grads = call.backward(&chunks, &dout, dlast_state.as_ref())?;
        Ok(vec![
            Some(sum_to_key_heads(grads.dq, &call.q)?),
            Some(sum_to_key_heads(grads.dk, &call.k)?),
            Some(grads.dv),
            Some(grads.dlog_decay),
            Some(grads.dbeta),
            grads.dstate,
        ])
    };
    let mut inputs = inputs.map(Some).to_vec();
    inputs.push(state.as_ref());
    Ok(attach(&inputs, &inputs, results, |_| backward)?.into())
}

/// Sums a gradient over the value heads that share each head of `keys`.
fn sum_to_key_heads(grad: Tensor, keys: &Tensor) -> Result<Tensor> {
    if grad.shape() == keys.shape() {
        return Ok(grad);
    }
    let size = keys.dim(3)?;
    let rows = keys.elem_count() / size;
    let by_repeat = Expression::of(&grad.reshape((rows, (), size))?)?;
    let sums = by_repeat.sum_to(&(rows, 1, size).into(), keys.dtype())?;
    sums.reshape(keys.shape())
}
