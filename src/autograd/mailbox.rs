//! Carries gradients from a fused op's consumers to the op, within one backward pass.

use crate::kernels::pointwise;
use candle_core::{DType, Result, Tensor, TensorId};
use std::hash::{Hash, Hasher};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};

/// The number in a tensor's id. candle counts them up, so they say which tensor was made first.
pub fn serial(id: TensorId) -> usize {
    struct Number(usize);
    impl Hasher for Number {
        fn write(&mut self, bytes: &[u8]) {
            self.0 = bytes.try_into().map_or(0, usize::from_ne_bytes);
        }
        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }
    let mut number = Number(0);
    id.hash(&mut number);
    number.0
}

struct Delivery {
    thread: ThreadId,
    time: usize,
    output: usize,
    grad: Option<Tensor>,
}

/// A graph may be walked again, by several threads at once, or after a pass that failed midway and
/// left gradients behind. So each delivery says which thread made it and when, and a pass collects
/// only its own. Leftovers go when the graph does.
#[derive(Default)]
pub struct Mailbox(Mutex<Vec<Delivery>>);

impl Mailbox {
    /// `stamp` is a tensor made during the sender's backward call. Every such call delivers, if only `None`.
    pub fn deliver(&self, stamp: &Tensor, output: usize, grad: Option<Tensor>) {
        let delivery = Delivery { thread: thread::current().id(), time: serial(stamp.id()), output, grad };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(delivery);
    }

    /// The sum of this pass's deliveries for each of `outputs`.
    ///
    /// `token_grad` is candle's gradient for the receiver's token. candle made it right after the
    /// pass's first sender returned, and adding to an empty tensor keeps its id. So the pass's
    /// deliveries are those from the last sender before that tensor on.
    pub fn collect(&self, token_grad: &Tensor, outputs: usize) -> Result<Vec<Option<Tensor>>> {
        let (thread, made) = (thread::current().id(), serial(token_grad.id()));
        let mut deliveries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = deliveries.iter().filter(|d| d.thread == thread && d.time < made);
        let Some(first) = earlier.map(|d| d.time).max() else {
            candle_core::bail!(
                "a fused op's backward was called with no gradient delivered: this candle version is not supported"
            );
        };
        let own: Vec<_> = deliveries.extract_if(.., |d| d.thread == thread && d.time >= first).collect();
        drop(deliveries);

        let mut sums = vec![None; outputs];
        for delivery in own {
            if let Some(grad) = delivery.grad {
                accumulate(&mut sums[delivery.output], grad)?;
            }
        }
        Ok(sums)
    }
}

pub fn accumulate(sum: &mut Option<Tensor>, grad: Tensor) -> Result<()> {
    *sum = Some(match sum.take() {
        Some(sum) if sum.dtype() == DType::F64 => sum.add(&grad)?,
        Some(sum) => pointwise::add(&sum, &grad)?.into_tensor(),
        None => grad,
    });
    Ok(())
}
