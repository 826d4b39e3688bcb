//! A differentiable move between devices.

use crate::autograd::{self, Sums};
use crate::kernels::device::same_queue;
use crate::kernels::transfer::{Route, send};
use candle_core::{Device, Result, Tensor};
use std::cell::RefCell;

/// `to_device` without its race, and with a backward: GPU to GPU, stream to stream, and to and from the CPU.
///
/// The result has the values that `tensor` has once the work queued so far is done, whatever is done
/// to it afterwards. Between GPUs the host does not wait, nor does the source's stream. Of a view,
/// only the view is moved. A tensor that is there already is returned as it is.
///
/// A stage of a [`Pipeline`](super::Pipeline) ties a weight of another stage by transferring it. The
/// weight then moves once a step, not once a micro-batch, and so does its gradient.
pub fn transfer(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    transfer_via(
        tensor,
        device,
        REPLICAS.with_borrow(|replicas| replicas.as_ref().map(|r| r.route).unwrap_or_default()),
    )
}

/// [`transfer`] by a chosen route, which the gradient takes too.
pub fn transfer_via(tensor: &Tensor, device: &Device, route: Route) -> Result<Tensor> {
    if same_queue(tensor.device(), device) {
        return Ok(tensor.clone());
    }
    if let Some(replica) =
        REPLICAS.with_borrow_mut(|replicas| replicas.as_mut()?.of(tensor, device, route).transpose())
    {
        return replica;
    }
    let moved = send(tensor, device, route)?.receive(device)?;
    let source = tensor.device().clone();
    autograd::attach_across(tensor, device, moved, move |grads: &[Option<Tensor>], _: &[bool]| {
        Ok(vec![Some(send(autograd::only(grads)?, &source, route)?.receive(&source)?.into_tensor())])
    })
}

thread_local! {
    static REPLICAS: RefCell<Option<Replicas>> = const { RefCell::new(None) };
}

/// The copies of other devices' variables that one worker has made in one step.
pub struct Replicas {
    route: Route,
    /// Each original with its copy, which is a variable too.
    pairs: Vec<(Tensor, Tensor)>,
}

impl Replicas {
    /// Runs `work`, in which this thread's transfers of variables make replicas.
    pub fn collect<R>(route: Route, work: impl FnOnce() -> R) -> (R, Self) {
        struct Restore(Option<Replicas>);
        impl Drop for Restore {
            fn drop(&mut self) {
                REPLICAS.set(self.0.take());
            }
        }
        let _restore = Restore(REPLICAS.replace(Some(Self { route, pairs: Vec::new() })));
        (work(), REPLICAS.take().unwrap_or(Self { route, pairs: Vec::new() }))
    }

    fn of(&mut self, tensor: &Tensor, device: &Device, route: Route) -> Result<Option<Tensor>> {
        if !tensor.is_variable() {
            return Ok(None);
        }
        let known = |(original, copy): &&(Tensor, Tensor)| {
            original.id() == tensor.id() && same_queue(copy.device(), device)
        };
        if let Some((_, copy)) = self.pairs.iter().find(known) {
            return Ok(Some(copy.clone()));
        }
        let copy = send(tensor, device, route)?.receive(device)?.into_variable();
        self.pairs.push((tensor.clone(), copy.clone()));
        Ok(Some(copy))
    }

    /// Moves the copies' gradients to their originals.
    pub fn send_home(self, sums: &mut Sums) -> Result<()> {
        for (original, copy) in self.pairs.into_iter().rev() {
            let Some(total) = sums.remove(&copy) else { continue };
            let (home, mut moved) = (original.device().clone(), Sums::default());
            moved.insert(original, send(&total, &home, self.route)?.receive(&home)?.into_tensor());
            sums.merge(moved)?;
        }
        Ok(())
    }
}
