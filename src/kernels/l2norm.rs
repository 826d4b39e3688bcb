//! Sums of squares over many tensors.

use super::{Row, Workspace};
use candle_core::{Device, Result, Tensor};

/// Each tensor's sum of squares and then their total, as f64 of shape `[tensors + 1]`.
/// A sum is non-finite exactly when one of its elements is.
pub fn sum_squares<'a>(
    device: &Device,
    workspace: &mut Workspace,
    tensors: impl Iterator<Item = Option<&'a Tensor>>,
) -> Result<Tensor> {
    let rows: Vec<Row<1>> = tensors.map(|tensor| [tensor]).collect();
    on_device!(device, l2norm::sum_squares(workspace, &rows))
}
