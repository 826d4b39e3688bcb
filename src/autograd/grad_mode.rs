//! Whether this thread's fused ops record a graph.

use candle_core::Tensor;
use std::cell::Cell;

thread_local! {
    static IS_RECORDING: Cell<bool> = const { Cell::new(true) };
}

/// Runs `work` with this crate's ops recording nothing and keeping no activation, as `torch.no_grad` does.
///
/// It holds for the calling thread alone. candle's own ops still record where they take a weight, up to the next op of
/// this crate. Backward through a graph that was recorded earlier works as usual.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::F32);
/// # let layer = candle_apex::linear(2, 2, vars.var_builder(&Device::Cpu))?;
/// # let xs = Tensor::new(&[[1f32, 2.]], &Device::Cpu)?;
/// let ys = candle_apex::autograd::no_grad(|| layer.forward(&xs))?;
/// assert!(!ys.track_op());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn no_grad<R>(work: impl FnOnce() -> R) -> R {
    with_recording(false, work)
}

pub fn with_recording<R>(is_recording: bool, work: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_RECORDING.set(self.0);
        }
    }
    let _restore = Restore(IS_RECORDING.replace(is_recording));
    work()
}

pub fn is_recording() -> bool {
    IS_RECORDING.get()
}

/// Whether a fused op that takes the tensor now will give it a gradient.
pub fn wants_grad(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float() && is_recording()
}
