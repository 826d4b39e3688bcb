//! Recomputation whose saved inputs wait in host memory.

use super::engine::edge_of;
use super::grad_mode::is_recording;
use super::recompute::{RestoredInput, SavedInputs, recompute_from};
use crate::kernels::runtime::transfer::offload::{Copying, Mover, Parked};
use crate::kernels::{Output, dense};
use candle_core::{DType, Result, Tensor, TensorId};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// [`recompute`](super::recompute) for the blocks of one forward pass, whose saved inputs wait in
/// host memory. The GPU then holds the activations of only one block, however deep the model is.
///
/// A block's inputs go to the host while it runs, and come back while the block after it runs its
/// backward. The host's memory is pinned, and is kept for later steps until the process ends. A step
/// that offloads cannot be captured.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::F32);
/// # let layers = [candle_apex::linear(4, 4, vars.var_builder(&Device::Cpu))?];
/// # let mut xs = vec![Tensor::new(&[[1f32, 2., 3., 4.]], &Device::Cpu)?];
/// let mut offload = candle_apex::autograd::Offload::default();
/// for layer in layers {
///     xs = offload.recompute(&xs, move |xs| Ok(vec![layer.forward(&xs[0])?.tanh()?]))?;
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Default)]
pub struct Offload {
    mover: Mover,
    latest: Weak<BlockInputs>,
}

/// The saved inputs of one block.
struct BlockInputs {
    inputs: Mutex<Vec<Input>>,
    /// The block before this one, whose backward comes next.
    earlier: Weak<BlockInputs>,
}

enum Input {
    /// An input that is no float, or is a weight, stays on its device.
    Kept(Tensor),
    Parked {
        values: Parked,
        /// The edge that gets the input's gradient.
        edge: Option<TensorId>,
        /// The copy back to the device, once it has been started.
        fetching: Option<Copying>,
    },
}

impl Offload {
    /// Runs `block` as [`recompute`](super::recompute) does, with the same results and gradients.
    pub fn recompute(
        &mut self,
        inputs: &[Tensor],
        block: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Result<Vec<Tensor>> {
        if !is_recording() {
            return block(inputs);
        }
        let mut saved = Vec::new();
        let mut kept = Vec::new();
        // These are dropped once the block is queued, so that the copies run beside it.
        let mut copies = Vec::new();
        for input in inputs {
            let is_float = matches!(input.dtype(), DType::F32 | DType::F16 | DType::BF16);
            if !is_float || input.is_variable() {
                saved.push(Input::Kept(input.clone()));
                kept.push(input.clone());
                continue;
            }
            let (values, copying) = self.mover.park(&dense(input)?)?;
            copies.push(copying);
            saved.push(Input::Parked {
                values,
                edge: edge_of(input)?.map(|edge| edge.id()),
                fetching: None,
            });
        }
        let saved = Arc::new(BlockInputs {
            inputs: Mutex::new(saved),
            earlier: self.latest.clone(),
        });
        self.latest = Arc::downgrade(&saved);
        recompute_from(inputs, &kept, saved, block)
    }
}

impl BlockInputs {
    fn lock(&self) -> MutexGuard<'_, Vec<Input>> {
        self.inputs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start_fetching(&self) -> Result<()> {
        for input in self.lock().iter_mut() {
            if let Input::Parked {
                values, fetching, ..
            } = input
                && fetching.is_none()
            {
                *fetching = Some(values.fetch()?);
            }
        }
        Ok(())
    }
}

impl Input {
    fn restore(&mut self) -> Result<RestoredInput> {
        match self {
            Self::Kept(tensor) => Ok(RestoredInput {
                tensor: tensor.clone(),
                stands_for: None,
            }),
            Self::Parked {
                values,
                edge,
                fetching,
            } => {
                let copying = match fetching.take() {
                    Some(started) => started,
                    None => values.fetch()?,
                };
                let mut tensor = copying.finish();
                if edge.is_some() {
                    tensor = Output::take(tensor)?.into_variable();
                }
                Ok(RestoredInput {
                    tensor,
                    stands_for: *edge,
                })
            }
        }
    }
}

impl SavedInputs for Arc<BlockInputs> {
    fn restore(&self) -> Result<Vec<RestoredInput>> {
        let restored = self.lock().iter_mut().map(Input::restore).collect();
        if let Some(earlier) = self.earlier.upgrade() {
            earlier.start_fetching()?;
        }
        restored
    }
}

impl std::fmt::Debug for Offload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Offload").finish_non_exhaustive()
    }
}
