//! Captures a forward pass as a CUDA graph.

use super::{Recorded, layouts_of};
use crate::kernels::dense;
use crate::kernels::runtime::capture;
use crate::kernels::runtime::device::copy_of;
use crate::state::Layout;
use candle_core::{Result, Tensor};

/// A pass without gradients that is run many times on inputs of one shape, such as a step of
/// generation. It is recorded once and then replayed with one launch, which gives the same bits.
///
/// The first call runs plainly and the second is captured. Other shapes, or the end of a tensor that
/// the graph uses, start that anew. A pass that cannot be captured, and any on the CPU, runs plainly.
///
/// The closure is under the rules of [`CapturedStep`](super::CapturedStep), and so are other
/// threads: they must not use the same device meanwhile. It may write to tensors in place.
///
/// ```
/// # use candle_apex::{graph::CapturedPass, ops::relu};
/// # use candle_core::{Device, Tensor};
/// let mut pass = CapturedPass::default();
/// for value in [-1f32, 2.0, 3.0] {
///     let xs = Tensor::new(&[value], &Device::Cpu)?;
///     let ys = pass.run(&[xs], |inputs| relu(&inputs[0]))?;
///     assert_eq!(ys.to_vec1::<f32>()?, [value.max(0.0)]);
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Default)]
pub struct CapturedPass {
    layouts: Vec<Layout>,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    New,
    /// It has run plainly, and given this result. A capture may have failed before that.
    Rehearsed {
        example: Tensor,
        has_failed: bool,
    },
    Captured(Recorded),
    /// One capture has failed.
    Failed,
    Refused,
}

impl CapturedPass {
    /// Queues `pass` on the `inputs`, which are on one device. A later call may overwrite the result.
    pub fn run(
        &mut self,
        inputs: &[Tensor],
        pass: impl Fn(&[Tensor]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Some(device) = inputs
            .first()
            .map(Tensor::device)
            .filter(|device| capture::is_supported(device))
        else {
            return pass(inputs);
        };
        let inputs = inputs.iter().map(dense).collect::<Result<Vec<_>>>()?;
        self.forget_if_outdated(&inputs)?;
        if let State::Rehearsed {
            example,
            has_failed,
        } = &self.state
        {
            let copies = inputs.iter().map(|input| copy_of(input, device));
            let buffers = copies.collect::<Result<_>>()?;
            self.state = match Recorded::new(buffers, copy_of(example, device)?, &inputs, &pass) {
                Ok(recorded) => State::Captured(recorded),
                // The closure's own tensors may have changed shape since the rehearsal, so it gets
                // one more. If the pass itself is at fault, its plain run gives the error.
                Err(_) if !has_failed => State::Failed,
                Err(_) => State::Refused,
            };
        }
        match &self.state {
            State::Captured(recorded) => Ok(recorded.replay(&inputs)?.clone()),
            State::Refused => pass(&inputs),
            State::New | State::Failed | State::Rehearsed { .. } => {
                let result = capture::rehearse(device, || pass(&inputs))?;
                self.state = State::Rehearsed {
                    example: dense(&result)?,
                    has_failed: matches!(self.state, State::Failed),
                };
                Ok(result)
            }
        }
    }

    /// Whether the last call was a replay.
    pub fn is_captured(&self) -> bool {
        matches!(self.state, State::Captured(_))
    }

    /// It also reports an index that was out of range in an earlier replay.
    fn forget_if_outdated(&mut self, inputs: &[Tensor]) -> Result<()> {
        let layouts = layouts_of(inputs);
        let mut is_outdated = layouts != self.layouts;
        if let State::Captured(recorded) = &mut self.state {
            recorded.take_fault()?;
            is_outdated |= recorded.is_stale()?;
        }
        if is_outdated {
            self.layouts = layouts;
            self.state = State::New;
        }
        Ok(())
    }
}

impl std::fmt::Debug for CapturedPass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CapturedPass")
            .field("is_captured", &self.is_captured())
            .finish_non_exhaustive()
    }
}
