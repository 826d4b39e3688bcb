//! Both layers of all experts as one op, on the tensor cores.
//!
//! The first product gathers the tokens' rows and applies the activation. Backward keeps only the
//! input and that product's result, and makes the hidden layer again.

use super::layer::{GroupedLayer, WEIGHT_COUNT, forward_product};
use crate::autograd::{Wanted, attach, only, span, wants_grad};
use crate::kernels::elementwise::pointwise::Glu;
use crate::kernels::moe::dispatch::Dispatch;
use crate::kernels::moe::glu::glu_backward;
use crate::kernels::moe::grouped::{RowOperand, suits_tensor_cores};
use crate::kernels::moe::sum_picks::sum_picks;
use crate::kernels::{Output, dense};
use candle_core::{Context, Result, Tensor};

/// Whether [`grouped_mlp`] can take this input, `[tokens, width]`.
pub fn can_fuse_mlp(xs: &Tensor, expert_width: usize) -> bool {
    suits_tensor_cores(xs, &[xs.dims()[1], expert_width])
}

/// The sum over each token's picks of `down(weight · activation(gate) · up)`. The `row_weights`
/// come from [`weights_by_row`](super::weights_by_row), and any adapter's rank is a multiple of
/// [`ALIGNMENT`](super::ALIGNMENT).
pub fn grouped_mlp(
    xs: &Tensor,
    row_weights: &Tensor,
    [gate_up, down]: [&GroupedLayer; 2],
    kind: Glu,
    dispatch: &Dispatch,
) -> Result<Tensor> {
    let _span = span("experts", xs);
    let mut inputs = vec![Some(xs), Some(row_weights)];
    inputs.extend(gate_up.weights());
    inputs.extend(down.weights());
    let has_backward = inputs.iter().copied().flatten().any(wants_grad);

    let x = RowOperand::by_token(dense(xs)?);
    let weights = dense(row_weights)?;
    let (terms, first_layer) = gate_up.terms(&x, dispatch)?;
    let first = forward_product(&terms, dispatch).glu(kind, &weights, has_backward)?;
    // A stack that was expanded from NF4 is freed before the next one is.
    drop(terms);
    let (terms, last_layer) = down.terms(&RowOperand::by_row(first.hidden), dispatch)?;
    let y = sum_picks(&forward_product(&terms, dispatch).run()?, dispatch)?;

    let saved_gate_up = first.gate_up;
    let saved_x = first_layer.needs_input().then_some(x);
    let dispatch = dispatch.clone();
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let (wanted_of_first, wanted_of_last) = wanted[2..].split_at(WEIGHT_COUNT);
        let dy = RowOperand::by_token(dense(only(grads)?)?);
        let last = last_layer.upstream(dy, &dispatch)?;
        let unit = glu_backward(
            kind,
            saved_gate_up.as_ref().context("the experts kept no gate")?,
            &weights,
            &last.input_grad()?,
            last_layer.needs_input(),
        )?;
        let hidden = unit.hidden.map(RowOperand::by_row);
        let last_grads = last.weight_grads(hidden.as_ref(), wanted_of_last)?;
        drop(hidden);

        let first = first_layer.upstream(RowOperand::by_row(unit.dgate_up), &dispatch)?;
        let mut dx = None;
        if wanted[0] {
            dx = Some(sum_picks(&first.input_grad()?, &dispatch)?);
        }
        let mut grads = vec![dx, Some(unit.drow_weights)];
        grads.extend(first.weight_grads(saved_x.as_ref(), wanted_of_first)?);
        grads.extend(last_grads);
        Ok(grads)
    };
    let [y] = attach(&inputs, &inputs, [Output::take(y)?], |_| backward)?;
    Ok(y)
}
