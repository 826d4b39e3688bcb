//! One step of the moving averages of many parameters.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::{Row, Workspace};
use candle_core::{Result, Tensor};

pub struct Averaging<'a> {
    /// Each row has an f32 average, its weight, and any master or remainder of the weight.
    pub rows: &'a [Row<'a, 3>],
    /// The optimizer's decision on its latest step. If that was skipped, nothing changes.
    pub decision: Option<&'a Tensor>,
    /// For each row, the number of steps that have updated it, in f64.
    pub steps: &'a Tensor,
    pub decay: f64,
    /// Whether the decay after `n` steps is at most `n / (n + 9)`.
    pub warms_up: bool,
}

/// `average += (1 − decay) · (value − average)`, for the f32 value of each parameter.
pub fn update(call: &Averaging, workspace: &mut Workspace) -> Result<()> {
    on_device!(call.steps.device(), update(call, workspace))
}
