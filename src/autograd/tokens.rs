//! The custom ops that stand for a fused op in candle's graph.

use super::mailbox::Mailbox;
use super::{Backward, pass};
use crate::kernels::Output;
use candle_core::backend::BackendDevice;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Device, Layout, Result, Shape, Storage,
    Tensor, TensorId, backend::BackendStorage, bail,
};
use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

/// Where a tensor's gradient must be delivered.
#[derive(Clone)]
pub struct Address {
    pub mailbox: Arc<Mailbox>,
    pub output: usize,
    /// Held only to keep it open to further consumers.
    pub _inlet: Option<Arc<SharedInlet>>,
}

/// A tensor as a fused consumer sees it.
#[derive(Clone)]
pub struct Source {
    pub token: Tensor,
    pub address: Address,
}

/// The source of each visible output that is still alive.
fn sources() -> MutexGuard<'static, HashMap<TensorId, Source>> {
    static SOURCES: LazyLock<Mutex<HashMap<TensorId, Source>>> = LazyLock::new(Mutex::default);
    SOURCES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Source {
    /// For a consumer on another device, which must be the only one to use the new token.
    pub fn moved_to(self, device: &Device) -> Result<Self> {
        // Between GPUs, candle's own move would make the streams wait for each other.
        let between_gpus = device.is_cuda() && self.token.device().is_cuda();
        let token = if between_gpus {
            self.token.apply_op1(Hop(device.clone()))
        } else {
            self.token.to_device(device)
        }?;
        Ok(Self { token, ..self })
    }

    pub fn of(tensor: &Tensor) -> Result<Self> {
        if let Some(source) = sources().get(&tensor.id()) {
            return Ok(source.clone());
        }
        let known = inlets().get(&tensor.id()).and_then(Weak::upgrade);
        let inlet = match known {
            Some(inlet) => inlet,
            None => {
                let mailbox = Arc::<Mailbox>::default();
                let inlet = Arc::new(SharedInlet {
                    id: tensor.id(),
                    token: tensor.apply_op1(Inlet(mailbox.clone()))?,
                    mailbox,
                });
                inlets().insert(tensor.id(), Arc::downgrade(&inlet));
                inlet
            }
        };
        Ok(Self {
            token: inlet.token.clone(),
            address: Address { mailbox: inlet.mailbox.clone(), output: 0, _inlet: Some(inlet) },
        })
    }
}

/// The one inlet of a tensor's fused consumers, so that candle adds their gradient once. It lives as long as they do.
pub struct SharedInlet {
    id: TensorId,
    token: Tensor,
    mailbox: Arc<Mailbox>,
}

fn inlets() -> MutexGuard<'static, HashMap<TensorId, Weak<SharedInlet>>> {
    static INLETS: LazyLock<Mutex<HashMap<TensorId, Weak<SharedInlet>>>> = LazyLock::new(Mutex::default);
    INLETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The token through which fused ops take the tensor, if any do.
pub fn inlet_of(tensor: TensorId) -> Option<TensorId> {
    // Let go of after the lock is, since dropping an inlet takes it.
    let inlet = inlets().get(&tensor).and_then(Weak::upgrade);
    inlet.map(|inlet| inlet.token.id())
}

impl Drop for SharedInlet {
    fn drop(&mut self) {
        // Another thread may have put a new one there already.
        if let Entry::Occupied(entry) = inlets().entry(self.id)
            && entry.get().strong_count() == 0
        {
            entry.remove();
        }
    }
}

/// The forward half of a custom op whose result is a token, for any number of arguments.
macro_rules! makes_token {
    ($($other:tt)*) => {
        fn name(&self) -> &'static str {
            "candle-apex"
        }
        fn cpu_fwd(&self, _: &CpuStorage, _: &Layout $(, $other: &CpuStorage, _: &Layout)*) -> Result<(CpuStorage, Shape)> {
            Ok((CpuStorage::F32(Vec::new()), 0.into()))
        }
        fn cuda_fwd(&self, first: &CudaStorage, _: &Layout $(, $other: &CudaStorage, _: &Layout)*) -> Result<(CudaStorage, Shape)> {
            Ok((first.device().zeros_impl(&0.into(), DType::F32)?, 0.into()))
        }
    };
}

/// A token's way to another GPU.
struct Hop(Device);

impl CustomOp1 for Hop {
    fn name(&self) -> &'static str {
        "candle-apex"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("a token on the CPU cannot hop between GPUs")
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((self.0.as_cuda_device()?.zeros_impl(&0.into(), DType::F32)?, 0.into()))
    }

    fn bwd(&self, token: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(token.detach()))
    }
}

/// Turns a variable or a stock op's result into a token, and hands its gradient back to candle.
struct Inlet(Arc<Mailbox>);

impl CustomOp1 for Inlet {
    makes_token!();

    fn bwd(&self, input: &Tensor, token: &Tensor, token_grad: &Tensor) -> Result<Option<Tensor>> {
        match self.0.collect(token_grad, 1)?.remove(0) {
            grad if input.is_variable() => pass::offer(token, input, grad),
            // candle panics on an intermediate that gets no gradient at all.
            None => input.zeros_like().map(Some),
            grad => Ok(grad),
        }
    }
}

pub struct Node {
    pub outputs: usize,
    pub mailbox: Arc<Mailbox>,
    pub inputs: Vec<Option<Address>>,
    pub backward: OnceLock<Box<dyn Backward>>,
}

/// Joins up to three tokens into one. With a node it is the fused op; without, a joint for more inputs.
pub struct Link(pub Option<Arc<Node>>);

impl Link {
    pub fn apply(self, tokens: &[Tensor]) -> Result<Tensor> {
        match tokens {
            [a] => a.apply_op1(self),
            [a, b] => a.apply_op2(b, self),
            [a, b, c] => a.apply_op3(b, c, self),
            _ => bail!("a link takes one to three tokens, not {}", tokens.len()),
        }
    }

    /// Runs the op's backward, and returns a gradient that suits any token.
    fn run(&self, token: &Tensor, token_grad: &Tensor) -> Result<Option<Tensor>> {
        let Some((node, backward)) = self.0.as_ref().and_then(|node| Some((node, node.backward.get()?)))
        else {
            return Ok(Some(token_grad.clone()));
        };
        pass::enter(token);
        let received = node.mailbox.collect(token_grad, node.outputs)?;
        let wanted: Vec<bool> = node.inputs.iter().map(Option::is_some).collect();
        let grads =
            if received.iter().any(Option::is_some) { backward(&received, &wanted)? } else { Vec::new() };
        let (mut grads, stamp) = (grads.into_iter(), token.detach());
        for address in &node.inputs {
            let grad = grads.next().flatten();
            if let Some(Address { mailbox, output, .. }) = address {
                mailbox.deliver(&stamp, *output, grad);
            }
        }
        Ok(Some(stamp))
    }
}

impl CustomOp1 for Link {
    makes_token!();

    fn bwd(&self, _: &Tensor, token: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        self.run(token, grad)
    }
}

impl CustomOp2 for Link {
    makes_token!(_);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        token: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.run(token, grad).map(|grad| (grad.clone(), grad))
    }
}

impl CustomOp3 for Link {
    makes_token!(_ _);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        token: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.run(token, grad).map(|grad| (grad.clone(), grad.clone(), grad))
    }
}

/// Makes a token into the tensor that the user sees, and takes in the gradient from stock consumers.
pub struct Outlet {
    value: Mutex<Option<Output>>,
    address: Address,
    visible: Arc<OnceLock<TensorId>>,
}

impl Outlet {
    pub fn open(source: Source, value: Output) -> Result<Tensor> {
        let id = Arc::new(OnceLock::new());
        let outlet =
            Self { value: Mutex::new(Some(value)), address: source.address.clone(), visible: id.clone() };
        let visible = source.token.apply_op1(outlet)?;
        sources().insert(*id.get_or_init(|| visible.id()), source);
        Ok(visible)
    }

    fn take_value(&self) -> Option<Output> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl CustomOp1 for Outlet {
    fn name(&self) -> &'static str {
        "candle-apex"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        match self.take_value() {
            Some(Output { storage: Storage::Cpu(storage), shape }) => Ok((storage, shape)),
            _ => bail!("a fused op with inputs on the CPU has its output elsewhere"),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        match self.take_value() {
            Some(Output { storage: Storage::Cuda(storage), shape }) => Ok((storage, shape)),
            _ => bail!("a fused op with inputs on a GPU has its output elsewhere"),
        }
    }

    fn bwd(&self, token: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        let stamp = token.detach();
        self.address.mailbox.deliver(&stamp, self.address.output, Some(grad.detach()));
        Ok(Some(stamp))
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        // The entry is dropped after the lock is released, since it may take other outlets with it.
        let _entry = self.visible.get().and_then(|id| sources().remove(id));
    }
}
