//! How evenly a router uses its experts.

use crate::ops::Fused;
use candle_core::{Result, Tensor, bail};

/// The balancing loss of [`Routing::totals`](super::Routing::totals), as transformers has it: the
/// number of experts times the sum, over them, of picks per token times mean score.
///
/// It equals the number of picks if the routing is even, and is 0 if no token counts.
pub fn balance_loss(totals: &Tensor) -> Result<Tensor> {
    let experts = check("balance_loss", totals)?;
    let picks = totals.get(0)?.detach();
    let shares = totals.get(1)?;
    // Each token's shares add up to 1.
    let tokens = at_least_one(&shares.detach().fused_sum_all()?)?;
    let picks_per_token = picks.fused_div(&tokens)?;
    let mean_shares = shares.fused_div(&tokens)?;
    let sum = picks_per_token.fused_mul(&mean_shares)?.fused_sum_all()?;
    sum.fused_affine(experts as f64, 0.0)
}

/// Each expert's share of all picks in [`Routing::totals`](super::Routing::totals), as f32
/// `[experts]`.
pub fn loads(totals: &Tensor) -> Result<Tensor> {
    check("loads", totals)?;
    let picks = totals.detach().get(0)?;
    picks.fused_div(&at_least_one(&picks.fused_sum_all()?)?)
}

/// Returns the number of experts.
fn check(op: &str, totals: &Tensor) -> Result<usize> {
    match *totals.dims() {
        [2, experts] => Ok(experts),
        _ => bail!(
            "{op}: the totals have shape {:?}; they must be [2, experts], from `Routing::totals`",
            totals.dims()
        ),
    }
}

fn at_least_one(count: &Tensor) -> Result<Tensor> {
    count.fused_clamp(1.0, f64::INFINITY)
}
