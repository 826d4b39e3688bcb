//! The backward pass of a group of layers.

use super::Group;
use super::member::{PARAMETERS, Trained};
use crate::autograd::{Sink, Wanted};
use crate::kernels::matmul::fp8::Usage;
use crate::kernels::matmul::fused::{FusedProduct, Right, Term};
use crate::kernels::matmul::operand::Operand;
use crate::kernels::matmul::scale::Format;
use crate::ops::linear::low_rank::ResultGrads;
use crate::ops::linear::matrices::Matrices;
use crate::ops::linear::plain::weight_grad;
use candle_core::{Result, Tensor};

/// What this backward pass wants of one layer.
pub struct Request {
    wants: Trained,
    /// Where the weight's gradient is to be summed, if the pass has a place for it.
    sink: Option<Sink>,
}

/// The gradients that arrive at a group from its results.
pub struct Upstream {
    dy: Matrices,
    /// What the adapters make of those gradients, if there are adapters.
    of_adapters: Option<ResultGrads>,
}

impl Group {
    /// What this pass wants of each layer. Backward must call this before it does any work.
    ///
    /// `earlier_layers` is the number of the op's layers before this group's. `have_grads` says
    /// which of the group's results have a gradient.
    pub fn requests(
        &self,
        wanted: &Wanted,
        earlier_layers: usize,
        have_grads: &[bool],
    ) -> Result<Vec<Request>> {
        let mut requests = Vec::new();
        for (index, member) in self.members.iter().enumerate() {
            // The op's first input is `xs`, and each layer's parameters follow.
            let start = 1 + (earlier_layers + index) * PARAMETERS;
            let mut wants = Trained::default();
            if have_grads[index] {
                wants = Trained::new(std::array::from_fn(|offset| wanted[start + offset]));
            }
            let mut sink = None;
            if wants.weight {
                sink = wanted.sink(member.weight_id)?;
            }
            requests.push(Request { wants, sink });
        }
        Ok(requests)
    }

    /// The copies in FP8 that backward needs of the results' gradients.
    pub fn grad_usage(&self) -> Usage {
        Usage {
            rowwise: self.wants_input_grad,
            columnwise: self.trains_weights(),
        }
    }

    /// The results' gradients in the forms that backward takes.
    pub fn output_grads(&self, dys: &[Tensor]) -> Result<Matrices> {
        self.to_matrices(dys, Format::E5m2, self.grad_usage())
    }

    /// Returns the input's gradient, in `in_shape`, and then those of each layer's parameters.
    pub fn backward(
        &self,
        x: &Matrices,
        dy: Matrices,
        requests: Vec<Request>,
        in_shape: &[usize],
    ) -> Result<Vec<Option<Tensor>>> {
        let upstream = self.upstream(dy)?;
        let mut grads = self.parameter_grads(x, &upstream, requests)?;
        // The input's gradient comes last, so that it is still in cache for the op that takes it.
        let mut dx = None;
        if self.wants_input_grad {
            dx = Some(self.input_grad(&upstream)?.run_one()?.reshape(in_shape)?);
        }
        grads.insert(0, dx);
        Ok(grads)
    }

    /// What [`backward`](Self::backward) would return for a group that wants no gradient.
    pub fn no_grads(&self) -> Vec<Option<Tensor>> {
        vec![None; 1 + self.members.len() * PARAMETERS]
    }

    /// Adds the gradient of the adapters' hidden values, which both of the steps below take.
    pub fn upstream(&self, dy: Matrices) -> Result<Upstream> {
        let trains_b = self.members.iter().any(|member| member.trains.adapter_b);
        let of_adapters = match &self.low_rank {
            Some(low_rank) => Some(low_rank.result_grads(&dy.plain, trains_b)?),
            None => None,
        };
        Ok(Upstream { dy, of_adapters })
    }

    /// Returns the product that gives the input's gradient, for the caller to run.
    pub fn input_grad(&self, upstream: &Upstream) -> Result<FusedProduct> {
        let weights = self.weights_for_backward()?;
        let mut terms = Vec::new();
        for (left, weight) in upstream.dy.rowwise()?.into_iter().zip(weights) {
            let rights = vec![Some(Right::whole(weight))];
            terms.push(Term { left, rights });
        }
        let mut product = FusedProduct {
            terms,
            biases: vec![None],
            dropped: Vec::new(),
            dtype: self.dtype,
        };
        if let (Some(low_rank), Some(grads)) = (&self.low_rank, &upstream.of_adapters) {
            low_rank.add_input_grad(&grads.hidden, &mut product)?;
        }
        Ok(product)
    }

    /// The gradients of each layer's parameters, in the order of the op's inputs.
    pub fn parameter_grads(
        &self,
        x: &Matrices,
        upstream: &Upstream,
        requests: Vec<Request>,
    ) -> Result<Vec<Option<Tensor>>> {
        let dy = &upstream.dy;
        let a_grads = self.adapter_a_grads(x, upstream)?;
        let mut x_columnwise = None;
        if self.trains_weights() {
            x_columnwise = Some(x.columnwise(0)?);
        }
        let mut grads = Vec::new();
        for (index, (request, da)) in requests.into_iter().zip(a_grads).enumerate() {
            let mut dweight = None;
            if request.wants.weight
                && let Some(x) = &x_columnwise
            {
                dweight = weight_grad(&dy.columnwise(index)?, x, request.sink, self.dtype)?;
            }
            let mut dbias = None;
            if request.wants.bias {
                dbias = Some(dy.column_sums(index)?);
            }
            let da = da.filter(|_| request.wants.adapter_a);
            let mut db = None;
            if request.wants.adapter_b
                && let Some(of_adapters) = &upstream.of_adapters
            {
                db = of_adapters.b[index].clone();
            }
            grads.extend([dweight, dbias, da, db]);
        }
        Ok(grads)
    }

    /// For each layer, the gradient of its adapter's `a`, if any of those is trained.
    fn adapter_a_grads(&self, x: &Matrices, upstream: &Upstream) -> Result<Vec<Option<Tensor>>> {
        if self.trains_adapter_a()
            && let Some(low_rank) = &self.low_rank
            && let Some(grads) = &upstream.of_adapters
        {
            return low_rank.a_grads(&x.plain[0], &grads.hidden, self.dtype);
        }
        Ok(vec![None; self.members.len()])
    }

    /// The transposed weights: one for each layer, or in FP8 one for all.
    fn weights_for_backward(&self) -> Result<Vec<Operand>> {
        if self.is_fp8 && self.is_sharded {
            return Ok(self.cast_weights(Usage::COLUMNWISE)?.columnwise);
        }
        if self.is_fp8 {
            return Ok(self.columnwise_weights.clone());
        }
        let mut weights = Vec::new();
        for member in &self.members {
            weights.push(Operand::unscaled(member.weight_for_product()?.t()?));
        }
        Ok(weights)
    }
}
