//! The op in candle's graph that makes a result of ours.

use super::run::Run;
use super::token_op::{no_forward, placeholder, send};
use super::tokens::{Token, token_of};
use crate::autograd::engine::{Edge, Walk};
use crate::autograd::recorder;
use crate::kernels::Output;
use crate::kernels::layout::channels::view_first;
use crate::kernels::runtime::candle_op::with_op;
use candle_core::op::Op;
use candle_core::{CpuStorage, CustomOp1, CustomOp2, Layout, Result, Shape, Tensor};
use std::sync::Arc;

/// Makes the tensor that the user sees for one output of a node. If the value `has_channels_last`,
/// that tensor is a view of it with the channels second.
pub fn open_outlet(edge: Edge, value: Output, has_channels_last: bool) -> Result<Tensor> {
    let token = token_of(&edge.node)?;
    let keeper = token.tensor.detach();
    let token_tensor = token.tensor.clone();
    let outlet = Outlet {
        edge,
        token,
        has_channels_last,
    };
    let tensor = with_op(
        value,
        Op::CustomOp2(keeper, token_tensor, Arc::new(Box::new(outlet))),
    )?;
    if has_channels_last {
        view_first(&tensor)
    } else {
        Ok(tensor)
    }
}

/// Its arguments are a constant, called the keeper, and the node's token. candle stores gradients of
/// constants too, so the keeper's gradient lives exactly as long as the pass's results.
struct Outlet {
    edge: Edge,
    token: Arc<Token>,
    has_channels_last: bool,
}

impl CustomOp2 for Outlet {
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

    fn bwd(
        &self,
        keeper: &Tensor,
        _: &Tensor,
        result: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        recorder::got_from_candle(result);
        self.edge.node.check_not_leaked()?;
        let mut grad = grad.detach();
        if self.has_channels_last {
            grad = view_first(&grad)?;
        }
        let mut walk = Walk::new();
        walk.seed_later(self.edge.clone(), grad)?;
        let run = Run::new(walk);
        let token_grad = send(&run, &self.token.mailbox)?;
        let owner = Op::CustomOp1(keeper.clone(), Arc::new(Box::new(Owner { _run: run })));
        Ok((Some(with_op(placeholder(), owner)?), token_grad))
    }
}

/// The op of a keeper's gradient, which does nothing but own a run.
struct Owner {
    _run: Arc<Run>,
}

impl CustomOp1 for Owner {
    fn name(&self) -> &'static str {
        "candle-apex"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        no_forward()
    }
}
