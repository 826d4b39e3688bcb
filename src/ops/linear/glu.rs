//! `down(activation(gate(x)) · up(x))` as one op, with the gated unit fused into the products or
//! the FP8 casts.
//!
//! It keeps gate and up for backward, which computes `hidden = activation(gate) · up` again.

use super::check::{check_down, check_layer};
use super::group::{Group, Upstream};
use super::matrices::Matrices;
use super::{Layer, output_like};
use crate::autograd::{Wanted, only, span, wants_grad};
use crate::device::check::Pair;
use crate::kernels::elementwise::pointwise::Glu;
use crate::kernels::matmul::fp8::{self, SwigluBackward, Usage};
use crate::kernels::matmul::fused;
use crate::kernels::matmul::scale::Scale;
use candle_core::{Context, Result, Tensor};

/// Either both gate and up are in FP8, or neither is.
pub fn forward_glu(
    op: &str,
    kind: Glu,
    [gate, up, down]: [&Layer; 3],
    xs: &Tensor,
) -> Result<Tensor> {
    let name = if kind == Glu::Swiglu {
        "swiglu mlp"
    } else {
        "geglu mlp"
    };
    let _span = span(name, &gate.weight);
    let rows = check_layer(op, xs, gate)?;
    let weights = Pair {
        op,
        given: ("up's weight", &up.weight),
        like: ("the gate's", &gate.weight),
    };
    weights.same_shape()?;
    check_layer(op, xs, up)?;
    check_down(op, gate, down)?;

    let (gate_up, mut links) = Group::new(&[gate, up], rows, wants_grad(xs))?;
    let (down, down_links) = Group::new(&[down], rows, gate_up.wants_grads())?;
    let mut mlp = Mlp {
        kind,
        gate_up,
        down,
        x: Matrices::default(),
        gate_up_results: None,
        hidden_scale: None,
    };
    let y = output_like(mlp.forward(xs)?, xs)?;

    links.append(down_links);
    links.set_input(xs, mlp.gate_up.reads_input());
    let in_shape = xs.dims().to_vec();
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        mlp.backward(only(grads)?, wanted, &in_shape)
    };
    links.attach(y, |_| backward)
}

/// The layers, and what forward leaves for backward.
struct Mlp {
    kind: Glu,
    gate_up: Group,
    down: Group,
    x: Matrices,
    gate_up_results: Option<[Tensor; 2]>,
    /// The scale of `hidden` in FP8.
    hidden_scale: Option<Scale>,
}

impl Mlp {
    /// Whether only FP8 products read `hidden` and the gradients of gate and up. Those are then
    /// never written in a wider dtype. The casts have SwiGLU alone.
    fn is_all_fp8(&self) -> bool {
        self.kind == Glu::Swiglu
            && self.gate_up.is_fp8
            && self.down.is_fp8
            && !self.gate_up.has_adapters()
            && !self.down.has_adapters()
            && !self.gate_up.has_biases()
    }

    fn forward(&mut self, xs: &Tensor) -> Result<Tensor> {
        let hidden = self.compute_hidden(xs)?;
        self.down.forward(&hidden)?.run_one()
    }

    /// Its operands are freed on return, before down's product allocates.
    fn compute_hidden(&mut self, xs: &Tensor) -> Result<Matrices> {
        let x = self.gate_up.input(xs)?;
        let product = self.gate_up.forward(&x)?;
        self.x = self.gate_up.saved_input(x);
        if self.is_all_fp8() {
            let parts = product.run()?;
            let results = [parts[0].clone(), parts[1].clone()];
            let hidden = fp8::swiglu(&results)?;
            self.gate_up_results = Some(results);
            self.hidden_scale = hidden.rowwise[0].scale.clone();
            return Ok(Matrices::only_fp8(hidden));
        }
        let (hidden, results) = product.glu(self.kind, self.down.wants_grads())?;
        self.gate_up_results = results;
        self.down.input_for(&hidden, Usage::ROWWISE)
    }

    /// Returns the gradients in the order of the op's inputs.
    fn backward(
        &self,
        dy: &Tensor,
        wanted: &Wanted,
        in_shape: &[usize],
    ) -> Result<Vec<Option<Tensor>>> {
        let Self { gate_up, down, .. } = self;
        // Layers that share a weight share its sink, so they ask in the order of their products.
        let down_requests = down.requests(wanted, 2, &[true])?;
        let gate_up_requests = gate_up.requests(wanted, 0, &[true; 2])?;
        let upstream = down.upstream(down.output_grads(std::slice::from_ref(dy))?)?;
        let (hidden, dgate_up) = self.through_glu(&upstream)?;
        let down_grads = down.parameter_grads(&hidden, &upstream, down_requests)?;
        // These are large, so they are freed before the next products allocate.
        drop(hidden);
        drop(upstream);

        let mut grads = match dgate_up {
            Some(dgate_up) => gate_up.backward(&self.x, dgate_up, gate_up_requests, in_shape)?,
            None => gate_up.no_grads(),
        };
        grads.extend(down_grads);
        Ok(grads)
    }

    /// Returns `hidden` as down's gradients need it, and the gradients of gate and up if anything
    /// before the gated unit needs them.
    fn through_glu(&self, upstream: &Upstream) -> Result<(Matrices, Option<Matrices>)> {
        let Self { gate_up, down, .. } = self;
        let results = self.gate_up_results.as_ref();
        let results = results.context("gate and up were not kept")?;
        let hidden_usage = Usage {
            rowwise: false,
            columnwise: down.trains_weights(),
        };
        if !gate_up.wants_grads() {
            let hidden = down.input_for(&fused::glu(self.kind, results)?, hidden_usage)?;
            return Ok((hidden, None));
        }
        let dhidden = down.input_grad(upstream)?;
        if self.is_all_fp8() {
            let call = SwigluBackward {
                gate_up: results,
                grad: &dhidden.run_one()?,
                value_scale: self.hidden_scale.as_ref(),
                value_usage: hidden_usage,
                grad_usage: gate_up.grad_usage(),
            };
            let casts = call.run()?;
            let hidden = Matrices::only_fp8(casts.value);
            return Ok((hidden, Some(Matrices::only_fp8(casts.grads))));
        }
        let (grads, hidden) = dhidden.glu_backward(self.kind, results, down.reads_input())?;
        let hidden = match hidden {
            Some(hidden) => down.input_for(&hidden, hidden_usage)?,
            None => Matrices::default(),
        };
        Ok((hidden, Some(gate_up.output_grads(&grads)?)))
    }
}
