//! Ops of your own, recomputation, evaluation with no graph, and a check and a profile of a model.
//!
//! Plain `loss.backward()` works through every op of this crate, so most programs need nothing here.

// `engine` keeps the graph and walks it. `bridge` lets candle's `backward` drive that walk.
// `attach` puts an op of this crate into both, and `pass` starts a walk with no help from candle.

mod attach;
mod bridge;
mod engine;
mod function;
mod grad_mode;
mod nested;
mod offload;
mod pass;
mod recompute;
pub(crate) mod recorder;
mod recording;
mod scales;
mod sums;

use crate::device::check::Pair;
use crate::kernels;
use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

pub(crate) use attach::{attach, attach_image, attach_many};
pub(crate) use engine::{
    Backward, PendingGrads, Sink, Wanted, only, scatter_source, scatter_target, variables_of,
    variables_read_by_candle,
};
pub(crate) use grad_mode::{is_training, wants_grad, with_recording};
pub(crate) use nested::{StandIn, nest};
pub(crate) use pass::{Pass, scalar_loss};
pub(crate) use recorder::{span, step_span};
pub(crate) use recording::Recording;
pub(crate) use scales::{Scales, adopt_loss, scale_loss};
pub(crate) use sums::Sums;

pub use crate::inspect::gradcheck::{Finding, GradientCheck, check_gradients};
pub use crate::inspect::profile::{Profile, ProfileRow, profile};
pub use function::{Context, Function};
pub use grad_mode::{no_grad, no_retain_graph};
pub use offload::Offload;
pub use recompute::{is_recomputing, recompute};

/// The gradients of all variables, given the gradient `grad` of `output`.
///
/// It is `(output * grad)?.sum_all()?.backward()` without the product and the sum, and with this
/// crate's rules for every op in the graph.
pub fn backward(output: &Tensor, grad: &Tensor) -> Result<GradStore> {
    kernels::check_device(output.device())?;
    let pair = Pair {
        op: "backward",
        given: ("the gradient", grad),
        like: ("the output", output),
    };
    pair.same_shape()?.same_dtype()?.same_device()?;
    Pass::new(output, grad)?.run()
}
