//! Whether this thread's fused ops record a graph, and for how many passes.

use candle_core::Tensor;
use std::cell::Cell;
use std::thread::LocalKey;

thread_local! {
    static IS_RECORDING: Cell<bool> = const { Cell::new(true) };
    static RETAINS_GRAPH: Cell<bool> = const { Cell::new(true) };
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

/// Runs a `forward` pass whose graph is for one backward pass, as PyTorch's are without `retain_graph`.
///
/// Each of this crate's ops that it calls on this thread frees its activations as soon as its backward has run, so
/// gradients take their place in memory. That holds for every way to run backward. A second pass through one is an error.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::F32);
/// # let layer = candle_apex::linear(2, 2, vars.var_builder(&Device::Cpu))?;
/// # let xs = Tensor::new(&[[1f32, 2.]], &Device::Cpu)?;
/// let loss = candle_apex::autograd::no_retain_graph(|| layer.forward(&xs)?.sum_all())?;
/// let grads = loss.backward()?;
/// assert!(loss.backward().is_err());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn no_retain_graph<R>(forward: impl FnOnce() -> R) -> R {
    with_flag(&RETAINS_GRAPH, false, forward)
}

pub fn with_recording<R>(is_recording: bool, work: impl FnOnce() -> R) -> R {
    with_flag(&IS_RECORDING, is_recording, work)
}

fn with_flag<R>(flag: &'static LocalKey<Cell<bool>>, value: bool, work: impl FnOnce() -> R) -> R {
    struct Restore(&'static LocalKey<Cell<bool>>, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(flag, flag.replace(value));
    work()
}

pub fn retains_graph() -> bool {
    RETAINS_GRAPH.get()
}

pub fn is_recording() -> bool {
    IS_RECORDING.get()
}

/// Whether a fused op that takes the tensor now will give it a gradient.
pub fn wants_grad(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float() && is_recording()
}
