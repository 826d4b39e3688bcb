//! The differentiable ops of a mixture's experts. Their callers have checked that the shapes, dtypes
//! and devices agree.
//!
//! A pick's weight multiplies the expert's hidden layer and not its result, which is wider. The last
//! step is then a plain sum over each token's picks.

mod layer;
mod mlp;

pub use crate::kernels::moe::dispatch::{Dispatch, MAX_EXPERTS};
pub use crate::kernels::moe::grouped::ALIGNMENT;
pub use layer::{GroupedLayer, LowRank, Stack};
pub use mlp::{can_fuse_mlp, grouped_mlp};

use crate::autograd::{Wanted, attach, only, span};
use crate::kernels::index::embedding::gather;
use crate::kernels::moe::grouped::RowOperand;
use crate::kernels::moe::sum_picks::sum_picks;
use crate::kernels::{Output, dense};
use candle_core::{Result, Tensor};

/// Where a layer stands in the experts' MLP.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// It takes a row for each token, and gives one for each pick.
    First,
    /// It takes a row for each pick, and gives each token's sum.
    Last,
}

/// One layer of all experts, by itself.
pub fn grouped_linear(
    xs: &Tensor,
    layer: &GroupedLayer,
    place: Place,
    dispatch: &Dispatch,
) -> Result<Tensor> {
    let _span = span("grouped linear", xs);
    let x = RowOperand {
        values: dense(xs)?,
        is_by_token: place == Place::First,
    };
    let (terms, saved) = layer.terms(&x, dispatch)?;
    let mut y = layer::forward_product(&terms, dispatch).run()?;
    if place == Place::Last {
        y = sum_picks(&y, dispatch)?;
    }

    let saved_x = saved.needs_input().then_some(x);
    let dispatch = dispatch.clone();
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let dy = RowOperand {
            values: dense(only(grads)?)?,
            is_by_token: place == Place::Last,
        };
        let upstream = saved.upstream(dy, &dispatch)?;
        let mut dx = wanted[0].then(|| upstream.input_grad()).transpose()?;
        if place == Place::First {
            dx = dx.map(|rows| sum_picks(&rows, &dispatch)).transpose()?;
        }
        let mut grads = vec![dx];
        grads.extend(upstream.weight_grads(saved_x.as_ref(), &wanted[1..])?);
        Ok(grads)
    };
    let inputs = [&[Some(xs)], &layer.weights()[..]].concat();
    let [y] = attach(&inputs, &inputs, [Output::take(y)?], |_| backward)?;
    Ok(y)
}

/// Puts the picks' f32 `weights`, `[tokens, picks]`, into the order of the rows, as `[rows, 1]`.
pub fn weights_by_row(weights: &Tensor, dispatch: &Dispatch) -> Result<Tensor> {
    let column = (dispatch.row_count(), 1);
    let by_pick = dense(weights)?.reshape(column)?;
    let by_row = gather(&by_pick, &dispatch.picks, column.into())?;

    let rows = dispatch.rows.clone();
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let by_pick = gather(&dense(only(grads)?)?, &rows.flatten_all()?, column.into())?;
        Ok(vec![Some(by_pick.reshape(rows.shape())?)])
    };
    let [by_row] = attach(&[Some(weights)], &[], [Output::take(by_row)?], |_| backward)?;
    Ok(by_row)
}
