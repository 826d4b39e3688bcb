//! Lets variables' gradients bypass candle's zero-fill and add, in a pass that this crate starts.

use super::mailbox::accumulate;
use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};
use std::cell::RefCell;
use std::collections::HashSet;

struct Pass {
    /// A thread that waits inside rayon may run another model's backward, which must keep its gradients.
    nodes: HashSet<TensorId>,
    captured: Vec<(Tensor, Tensor)>,
}

thread_local! {
    static PASS: RefCell<Option<Pass>> = const { RefCell::new(None) };
}

/// Puts the enclosing pass back, also after an error or a panic.
struct Restore(Option<Pass>);

impl Drop for Restore {
    fn drop(&mut self) {
        PASS.set(self.0.take());
    }
}

pub fn backward(root: &Tensor) -> Result<GradStore> {
    let nodes = root.sorted_nodes().iter().map(|node| node.id()).collect();
    let _restore = Restore(PASS.replace(Some(Pass { nodes, captured: Vec::new() })));
    let mut grads = root.backward()?;
    for (variable, grad) in PASS.take().into_iter().flat_map(|pass| pass.captured) {
        let mut sum = grads.remove(&variable).map(|stock| stock.detach());
        accumulate(&mut sum, grad)?;
        sum.map(|sum| grads.insert(&variable, sum));
    }
    Ok(grads)
}

/// Keeps the gradient that `node` has for `variable` if such a pass is running; else hands it back.
pub fn offer(node: &Tensor, variable: &Tensor, grad: Tensor) -> Option<Tensor> {
    PASS.with_borrow_mut(|pass| match pass {
        Some(pass) if pass.nodes.contains(&node.id()) => {
            pass.captured.push((variable.clone(), grad));
            None
        }
        _ => Some(grad),
    })
}
