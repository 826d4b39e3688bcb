//! Linear layers: a plain one, and groups of layers that run as one op.
//!
//! `plain` is a single layer. `group` has the forward and backward products of layers that share an
//! input. `shared_input`, `attention`, `mlp` and `glu` are the ops that are made of groups.

mod attention;
mod check;
mod glu;
mod group;
mod links;
mod low_rank;
mod matrices;
mod mlp;
mod plain;
mod shared_input;

pub use attention::forward_attention;
pub use check::check_linear;
pub use glu::forward_glu;
pub use mlp::forward_mlp;
pub use plain::linear;
pub use shared_input::forward_all;

use crate::kernels::Output;
use crate::param::{Adapted, Adapter};
use candle_core::{Result, Tensor};
use std::sync::Arc;

/// What a `Linear` holds.
#[derive(Clone, Debug)]
pub struct Layer {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// The weight's adapter, its form in NF4, or both.
    pub adapted: Option<Arc<Adapted>>,
    pub is_fp8: bool,
    pub is_sharded: bool,
}

impl Layer {
    fn adapter(&self) -> Option<&Adapter> {
        self.adapted.as_ref()?.adapter.as_ref()
    }
}

/// Gives the matrix of a layer's results the leading dimensions of the layer's input.
fn output_like(y: Tensor, xs: &Tensor) -> Result<Output> {
    let mut dims = xs.dims()[..xs.rank() - 1].to_vec();
    dims.push(y.dim(1)?);
    let mut output = Output::take(y)?;
    output.shape = dims.into();
    Ok(output)
}
