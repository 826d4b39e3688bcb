//! The custom ops that stand for a fused op in candle's graph.

use super::mailbox::Mailbox;
use crate::kernels::Output;
use candle_core::backend::BackendDevice;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
    TensorId, backend::BackendStorage, bail,
};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

/// Takes the gradient of each output, where one came, and which inputs want a gradient. Gives a
/// gradient for each input; those not wanted may be `None`.
pub trait Backward:
    Fn(&[Option<Tensor>], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static
{
}
impl<F: Fn(&[Option<Tensor>], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static> Backward
    for F
{
}

/// Makes `outputs`, already computed from `inputs`, part of the graph. All are on one device.
///
/// `make_backward` is called only if an input is tracked. It gets the outputs outside the graph, and
/// whatever it keeps must be detached likewise, or the graph would hold itself alive.
pub fn attach<const N: usize, B: Backward>(
    inputs: &[Option<&Tensor>],
    outputs: [Output; N],
    make_backward: impl FnOnce([Tensor; N]) -> B,
) -> Result<[Tensor; N]> {
    let sources = inputs
        .iter()
        .map(|input| input.filter(|input| input.track_op()).map(Source::of).transpose())
        .collect::<Result<Vec<_>>>()?;
    let mut tokens: Vec<Tensor> = sources.iter().flatten().map(|source| source.token.clone()).collect();
    if tokens.is_empty() {
        return Ok(outputs.map(Output::into_tensor));
    }
    let node = Arc::new(Node {
        outputs: N,
        mailbox: Arc::default(),
        inputs: sources.into_iter().map(|source| source.map(|source| source.address)).collect(),
        backward: OnceLock::new(),
    });
    // The joint goes last, so that candle visits it straight after the node, as `Mailbox` needs.
    while tokens.len() > 3 {
        let joint = Link(None).apply(&tokens.split_off(tokens.len() - 3))?;
        tokens.push(joint);
    }
    let token = Link(Some(node.clone())).apply(&tokens)?;

    let mut visible = Vec::with_capacity(N);
    for (output, value) in outputs.into_iter().enumerate() {
        let address = Address { mailbox: node.mailbox.clone(), output };
        visible.push(Outlet::open(Source { token: token.clone(), address }, value)?);
    }
    node.backward.get_or_init(|| Box::new(make_backward(std::array::from_fn(|i| visible[i].detach()))));
    Ok(std::array::from_fn(|i| visible[i].clone()))
}

/// Where a tensor's gradient must be delivered.
#[derive(Clone)]
struct Address {
    mailbox: Arc<Mailbox>,
    output: usize,
}

/// A tensor as a fused consumer sees it.
#[derive(Clone)]
struct Source {
    token: Tensor,
    address: Address,
}

/// The source of each visible output that is still alive.
fn sources() -> MutexGuard<'static, HashMap<TensorId, Source>> {
    static SOURCES: LazyLock<Mutex<HashMap<TensorId, Source>>> = LazyLock::new(Mutex::default);
    SOURCES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Source {
    fn of(tensor: &Tensor) -> Result<Self> {
        if let Some(source) = sources().get(&tensor.id()) {
            return Ok(source.clone());
        }
        let mailbox = Arc::<Mailbox>::default();
        Ok(Self { token: tensor.apply_op1(Inlet(mailbox.clone()))?, address: Address { mailbox, output: 0 } })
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

/// Turns a variable or a stock op's result into a token, and hands its gradient back to candle.
struct Inlet(Arc<Mailbox>);

impl CustomOp1 for Inlet {
    makes_token!();

    fn bwd(&self, input: &Tensor, token: &Tensor, token_grad: &Tensor) -> Result<Option<Tensor>> {
        match self.0.collect(token_grad, 1)?.remove(0) {
            Some(grad) if input.is_variable() => Ok(super::capture::offer(token, input, grad)),
            // candle panics on an intermediate that gets no gradient at all.
            None if !input.is_variable() => input.zeros_like().map(Some),
            grad => Ok(grad),
        }
    }
}

struct Node {
    outputs: usize,
    mailbox: Arc<Mailbox>,
    inputs: Vec<Option<Address>>,
    backward: OnceLock<Box<dyn Backward>>,
}

/// Joins up to three tokens into one. With a node it is the fused op; without, a joint for more inputs.
struct Link(Option<Arc<Node>>);

impl Link {
    fn apply(self, tokens: &[Tensor]) -> Result<Tensor> {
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
        let received = node.mailbox.collect(token_grad, node.outputs)?;
        let wanted: Vec<bool> = node.inputs.iter().map(Option::is_some).collect();
        let grads =
            if received.iter().any(Option::is_some) { backward(&received, &wanted)? } else { Vec::new() };
        let (mut grads, stamp) = (grads.into_iter(), token.detach());
        for address in &node.inputs {
            let grad = grads.next().flatten();
            if let Some(Address { mailbox, output }) = address {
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
struct Outlet {
    value: Mutex<Option<Output>>,
    address: Address,
    visible: Arc<OnceLock<TensorId>>,
}

impl Outlet {
    fn open(source: Source, value: Output) -> Result<Tensor> {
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
