//! The op in candle's graph that makes a token: an inlet from variables, or a link from other tokens.
//!
//! A token is an f64 scalar on the CPU. Each consumer posts its run to the token's mailbox and gives
//! it a gradient of 1. So the sum that candle hands to the token is the number of runs to take.

use super::run::{Mailbox, Run};
use crate::autograd::engine::rounded;
use crate::autograd::recorder;
use crate::kernels::Output;
use crate::kernels::runtime::candle_op::with_op;
use candle_core::op::Op;
use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, CustomOp3, Device, Layout, Result, Shape, Storage, Tensor,
    bail,
};
use std::sync::Arc;

/// The most arguments that a custom op of candle's can have.
pub const MAX_ARGUMENTS: usize = 3;

type Grad = Option<Tensor>;

/// The value of a token, which nothing reads.
pub fn placeholder() -> Output {
    Output {
        storage: Storage::Cpu(CpuStorage::F64(vec![0.0])),
        shape: ().into(),
    }
}

/// The forward pass of an op whose result is made by `with_op`, and which candle therefore never calls.
pub fn no_forward() -> Result<(CpuStorage, Shape)> {
    bail!("this op of candle-apex has only a backward")
}

/// Posts a run to a token. Returns the gradient that candle must be given for that token.
pub fn send(run: &Arc<Run>, target: &Mailbox) -> Result<Grad> {
    target.post(run);
    Tensor::new(1f64, &Device::Cpu).map(Some)
}

pub struct TokenOp {
    mailbox: Arc<Mailbox>,
    kind: Kind,
}

enum Kind {
    /// Its backward completes the gradients of its variables.
    Inlet,
    /// Its backward passes the run on to the mailbox of each token.
    Link(Vec<Arc<Mailbox>>),
}

impl TokenOp {
    pub fn inlet(mailbox: &Arc<Mailbox>) -> Self {
        Self {
            mailbox: mailbox.clone(),
            kind: Kind::Inlet,
        }
    }

    pub fn link(mailbox: &Arc<Mailbox>, targets: Vec<Arc<Mailbox>>) -> Self {
        Self {
            mailbox: mailbox.clone(),
            kind: Kind::Link(targets),
        }
    }

    /// Makes the token's tensor.
    pub fn apply(self, arguments: &[&Tensor]) -> Result<Tensor> {
        let op = Box::new(self);
        let op = match *arguments {
            [a] => Op::CustomOp1(a.clone(), Arc::new(op)),
            [a, b] => Op::CustomOp2(a.clone(), b.clone(), Arc::new(op)),
            [a, b, c] => Op::CustomOp3(a.clone(), b.clone(), c.clone(), Arc::new(op)),
            _ => bail!("a token cannot have {} arguments", arguments.len()),
        };
        with_op(placeholder(), op)
    }

    fn backward<const N: usize>(
        &self,
        arguments: [&Tensor; N],
        grad: &Tensor,
    ) -> Result<[Grad; N]> {
        let run = self.mailbox.receive(grad.to_scalar::<f64>()? as usize)?;
        let mut grads = [const { None }; N];
        match &self.kind {
            Kind::Link(targets) => {
                for (grad, target) in grads.iter_mut().zip(targets) {
                    *grad = send(&run, target)?;
                }
            }
            Kind::Inlet => {
                // The last argument is the oldest, and goes first, as in candle's own order.
                for (grad, variable) in grads.iter_mut().zip(arguments).rev() {
                    *grad = complete_gradient(&run, variable)?;
                }
                // candle's sums for these follow each other, so a profile names them after the largest.
                let largest = grads.iter().flatten().max_by_key(|grad| grad.elem_count());
                if let Some(grad) = largest {
                    recorder::gave_to_candle(grad);
                }
            }
        }
        Ok(grads)
    }
}

fn complete_gradient(run: &Run, variable: &Tensor) -> Result<Grad> {
    let grad = run.with_walk(|walk| {
        walk.run_for(variable)?;
        walk.take_variable(variable)
    })?;
    grad.map(|grad| rounded(grad, variable.dtype())).transpose()
}

impl CustomOp1 for TokenOp {
    fn name(&self) -> &'static str {
        "candle-apex"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        no_forward()
    }

    fn bwd(&self, a: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Grad> {
        let [of_a] = self.backward([a], grad)?;
        Ok(of_a)
    }
}

impl CustomOp2 for TokenOp {
    fn name(&self) -> &'static str {
        "candle-apex"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        no_forward()
    }

    fn bwd(&self, a: &Tensor, b: &Tensor, _: &Tensor, grad: &Tensor) -> Result<(Grad, Grad)> {
        Ok(self.backward([a, b], grad)?.into())
    }
}

impl CustomOp3 for TokenOp {
    fn name(&self) -> &'static str {
        "candle-apex"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        no_forward()
    }

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Grad, Grad, Grad)> {
        Ok(self.backward([a, b, c], grad)?.into())
    }
}
