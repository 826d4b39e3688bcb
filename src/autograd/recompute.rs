//! Activation recomputation.

use super::attach::{Call, edges_of};
use super::engine::{Edge, Wanted, frontier, variables_of};
use super::grad_mode::{is_recording, no_retain_graph};
use super::nested::check_one_device;
use super::pass::{Pass, repeated_edges};
use super::recording::Recording;
use crate::kernels::Output;
use crate::kernels::elementwise::pointwise;
use crate::param::Buffers;
use crate::state::random::{self, Tape};
use crate::state::version::{self, serial};
use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, bail};
use std::collections::HashSet;

/// Runs `block` without keeping its activations, and runs it again when backward needs them.
///
/// Gradients are those of a plain call: for the inputs, and for every variable and activation that
/// the closure holds. A tensor that leaves the closure in another way, such as a side loss, keeps
/// its own activations. All tensors are on one device.
///
/// Draws from a [`Generator`](crate::Generator), such as dropout's, are repeated exactly if the closure's own
/// thread makes them. A map's buffers, such as BatchNorm's statistics, are updated once; for other side effects,
/// see [`is_recomputing`]. If the second run gives other outputs than the first, backward is an error.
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
    if !is_recording() {
        return block(inputs);
    }
    recompute_from(inputs, inputs, inputs.to_vec(), block)
}

/// The inputs of a recomputed closure, between its two runs.
pub(super) trait SavedInputs: Send + Sync + 'static {
    fn restore(&self) -> Result<Vec<RestoredInput>>;
}

pub(super) struct RestoredInput {
    pub tensor: Tensor,
    /// If the tensor is a new variable, the id of the edge that is to get its gradient.
    pub stands_for: Option<TensorId>,
}

impl SavedInputs for Vec<Tensor> {
    fn restore(&self) -> Result<Vec<RestoredInput>> {
        let as_it_is = |tensor: &Tensor| RestoredInput {
            tensor: tensor.clone(),
            stands_for: None,
        };
        Ok(self.iter().map(as_it_is).collect())
    }
}

/// [`recompute`] whose second run takes its inputs from `saved`. `kept` are those of the inputs that
/// `saved` holds as they are, and that must therefore not be overwritten.
pub(super) fn recompute_from(
    inputs: &[Tensor],
    kept: &[Tensor],
    saved: impl SavedInputs,
    block: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let started = version::now();
    let (outputs, tape) = Tape::record(|| block(inputs));
    let outputs = outputs?;
    // The first run's graph shows what the closure uses, and is then dropped.
    let used = frontier(&edges_of(outputs.iter().map(Some))?, started);
    if used.is_empty() {
        return Ok(outputs);
    }
    check_one_device("recompute", &used, &outputs)?;
    let variables: Vec<_> = used
        .iter()
        .filter_map(|edge| edge.node.as_variable())
        .cloned()
        .collect();
    // A closure whose weights are all frozen is known only by the model that its inputs came from.
    let of_the_model = if variables.is_empty() {
        variables_of(inputs)?
    } else {
        variables.clone()
    };
    let buffers = Buffers::near(&variables, &of_the_model, outputs[0].device());
    let recording = Recording::new(tape, &outputs)?;
    // The outputs are copied, since one may share its storage with an input or a weight.
    let values = outputs.iter().map(Output::copy).collect::<Result<_>>()?;
    drop(outputs);

    let ids: Vec<_> = used.iter().map(Edge::id).collect();
    let call = Call::new(
        used.into_iter().map(Some).collect(),
        kept.iter().chain(&variables),
    );
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let restored = saved.restore()?;
        let inputs = Vec::from_iter(restored.iter().map(|input| input.tensor.clone()));
        let run_backward = |outputs: &[Tensor]| {
            let edges = repeated_edges(outputs, grads, "recompute: the closure")?;
            Pass::within(started, &edges, grads)?.run()
        };
        let mut found = recording.replay(
            &buffers,
            || no_retain_graph(|| block(&inputs)),
            run_backward,
        )?;
        check_known(&found, &ids, started)?;
        for input in &restored {
            pass_on_gradient(&mut found, input)?;
        }
        Ok(ids.iter().map(|&id| found.get_id(id).cloned()).collect())
    };
    call.with_backward(values, backward)
}

/// Adds the gradient of a restored input to that of the edge which it stands for.
fn pass_on_gradient(found: &mut GradStore, input: &RestoredInput) -> Result<()> {
    if let Some(id) = input.stands_for
        && let Some(mut grad) = found.remove(&input.tensor)
    {
        // The closure may hold the original too.
        if let Some(other) = found.get_id(id) {
            grad = pointwise::add(&grad, &other.to_dtype(grad.dtype())?)?.into_tensor();
        }
        found.insert_id(id, grad);
    }
    Ok(())
}

/// Whether this thread is running a closure of [`recompute`], or a pipeline's stage, for the second time.
///
/// A closure that changes something of its own, such as a count of the tokens that each expert took, skips that
/// when this is true.
pub fn is_recomputing() -> bool {
    random::is_replaying()
}

/// Refuses a gradient for a variable that existed before the first run, and that only the second has used.
fn check_known(found: &GradStore, held: &[TensorId], started: usize) -> Result<()> {
    let held: HashSet<_> = held.iter().collect();
    if found
        .get_ids()
        .any(|id| serial(*id) < started && !held.contains(id))
    {
        bail!(
            "recompute: the closure used other weights the second time; it must use the same ones twice"
        );
    }
    Ok(())
}
