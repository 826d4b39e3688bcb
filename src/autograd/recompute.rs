//! Activation recomputation.

use super::nodes::attach_all;
use super::pass::Pass;
use crate::check::Pair;
use crate::kernels::{Output, dense, device::copy_of};
use crate::random::Tape;
use candle_core::{Result, Tensor, Var};
use std::collections::HashSet;

/// Runs `block` without keeping its activations, and runs it again when backward needs them.
///
/// Gradients are those of a plain call: for the inputs, and for every variable that the closure
/// holds. Draws from a [`Generator`](crate::Generator), such as dropout's, are repeated
/// exactly if the closure's own thread makes them. Anything else must come out the same twice, so
/// `candle_nn::Dropout` would give wrong gradients. Pass activations as inputs: backward runs again
/// through all that lies behind one that the closure holds. All tensors are on one device.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// # let vars = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::F32);
/// # let layer = candle_apex::linear(4, 4, vars.var_builder(&Device::Cpu))?;
/// # let xs = Tensor::new(&[[1f32, 2., 3., 4.]], &Device::Cpu)?;
/// let layer = layer.clone();
/// let ys = candle_apex::autograd::recompute(&[xs], move |xs| Ok(vec![layer.forward(&xs[0])?.tanh()?]))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn recompute(
    inputs: &[Tensor],
    block: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let saved: Vec<_> = inputs.iter().map(Tensor::detach).collect();
    let (outputs, tape) = Tape::record(|| block(&saved));
    let outputs = outputs?;
    let mut seen = HashSet::new();
    let nodes = outputs.iter().flat_map(Tensor::sorted_nodes);
    let variables: Vec<_> =
        nodes.filter(|node| node.is_variable() && seen.insert(node.id())).cloned().collect();
    let Some(like) = outputs.first() else { return Ok(outputs) };
    for tensor in inputs.iter().filter(|input| input.track_op()).chain(&variables).chain(&outputs) {
        Pair {
            op: "recompute",
            given: ("an input, weight or output", tensor),
            like: ("the first output", like),
        }
        .same_device()?;
    }
    // Copies, since an output may share its storage with an input or a weight.
    let own = |output: &Tensor| Output::take(copy_of(&dense(output)?, output.device())?);
    let values = outputs.iter().map(own).collect::<Result<Vec<_>>>()?;
    drop(outputs);

    let sources: Vec<_> =
        inputs.iter().map(|x| x.dtype().is_float().then_some(x)).chain(variables.iter().map(Some)).collect();
    let variables = variables.clone();
    attach_all(&sources, values, |_| {
        move |grads: &[Option<Tensor>], wanted: &[bool]| {
            let leaf = |(input, &wanted): (&Tensor, &bool)| match wanted {
                true => Var::from_tensor(input).map(Var::into_inner),
                false => Ok(input.clone()),
            };
            let inputs = saved.iter().zip(wanted).map(leaf).collect::<Result<Vec<_>>>()?;
            let outputs = tape.replay(|| block(&inputs))?;
            let mut found = Pass::of_repeated(&outputs, grads, "recompute: the closure")?.run()?;
            Ok(inputs.iter().chain(&variables).map(|source| found.remove(source)).collect())
        }
    })
}
