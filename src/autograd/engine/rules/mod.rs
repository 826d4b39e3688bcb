//! The table of rules for candle's ops.
//!
//! A line names an op. For each operand it lists the tensors that the operand's gradient reads, and
//! then gives that gradient from those and from `dy`, the gradient of the result.

mod custom;
mod elementwise;
mod images;
mod indexing;
mod views;

pub use indexing::{scatter_source, scatter_target};

use super::math::{multiply, rounded, scale, sum_to, zeros};
use super::rule::{Rule, Wanted};
use super::sum::{Gradient, GradientSum, inverse};
use crate::kernels::layout::copies::copy_to;
use crate::kernels::matmul::batched;
use crate::kernels::{dense, storage_key};
use candle_core::op::{BinaryOp, Op, ReduceOp};
use candle_core::{Context, Result, Tensor};
use std::sync::Arc;

/// The rule for the op that made `y`.
#[rustfmt::skip]
pub fn rule_of<'a>(y: &Tensor, op: &'a Op) -> Result<Adopted<'a>> {
    let rule = |name| Adopted::new(name, y);
    Ok(match *op {
        Op::Binary(ref a, ref b, BinaryOp::Add) => rule("add")
            .operand(a, [], |[], dy| Ok(dy.clone()))
            .operand(b, [], |[], dy| Ok(dy.clone())),
        Op::Binary(ref a, ref b, BinaryOp::Sub) => rule("sub")
            .operand(a, [], |[], dy| Ok(dy.clone()))
            .operand(b, [], |[], dy| scale(dy, -1.0)),
        Op::Binary(ref a, ref b, BinaryOp::Mul) => rule("mul")
            .operand(a, [b], |[b], dy| multiply(dy, b))
            .operand(b, [a], |[a], dy| multiply(dy, a)),
        Op::Binary(ref a, ref b, BinaryOp::Div) => rule("div")
            .operand(a, [b], |[b], dy| dy.div(b))
            .operand(b, [a, b], |[a, b], dy| elementwise::divisor(a, b, dy)),
        Op::Binary(ref a, ref b, BinaryOp::Maximum) => rule("maximum")
            .operand(a, [a, b], |[a, b], dy| elementwise::where_greater(a, b, dy))
            .operand(b, [a, b], |[a, b], dy| elementwise::where_greater(b, a, dy)),
        Op::Binary(ref a, ref b, BinaryOp::Minimum) => rule("minimum")
            .operand(a, [a, b], |[a, b], dy| elementwise::where_greater(b, a, dy))
            .operand(b, [a, b], |[a, b], dy| elementwise::where_greater(a, b, dy)),
        Op::WhereCond(ref mask, ref a, ref b) => rule("where_cond")
            .operand(a, [mask], |[mask], dy| mask.where_cond(dy, &zeros(dy.shape(), dy)?))
            .operand(b, [mask], |[mask], dy| mask.where_cond(&zeros(dy.shape(), dy)?, dy)),
        Op::Unary(ref x, function) => elementwise::unary(x, y, function),
        Op::Affine { ref arg, mul: 0.0, .. } => rule("affine")
            .operand(arg, [], |[], _| Ok(Gradient::Zero)),
        Op::Affine { ref arg, mul, .. } => rule("affine")
            .operand(arg, [], move |[], dy| scale(dy, mul)),
        Op::Elu(ref x, alpha) => rule("elu")
            .operand(x, [x], move |[x], dy| elementwise::elu(x, alpha, dy)),
        Op::Powf(ref x, exponent) => rule("powf")
            .operand(x, [x], move |[x], dy| elementwise::powf(x, exponent, dy)),

        Op::Reduce(ref x, ReduceOp::Sum, _) => {
            let shape = x.shape().clone();
            rule("sum").operand(x, [], move |[], dy| dy.broadcast_as(&shape))
        }
        Op::Reduce(ref x, ReduceOp::Max | ReduceOp::Min, _) => rule("max or min")
            .operand(x, [x, y], |[x, y], dy| elementwise::extremum(x, y, dy)),
        Op::Broadcast(ref x) => {
            let shape = x.shape().clone();
            rule("broadcast").operand(x, [], move |[], dy| sum_to(dy, &shape))
        }
        Op::Matmul(ref a, ref b) => {
            let a_is_transposed = batched::is_transposed(a);
            let b_is_transposed = batched::is_transposed(b);
            rule("matmul")
                .operand(a, [b], move |[b], dy| batched::laid_out(dy, &b.t()?, a_is_transposed))
                .operand(b, [a], move |[a], dy| batched::laid_out(&a.t()?, dy, b_is_transposed))
        }

        Op::Copy(ref x) => rule("contiguous")
            .operand(x, [], |[], dy| Ok(dy.clone())),
        Op::ToDType(ref x) => {
            let dtype = x.dtype();
            rule("to_dtype").operand(x, [], move |[], dy| rounded(dy.clone(), dtype))
        }
        Op::ToDevice(ref x) => {
            let device = x.device().clone();
            rule("to_device").operand(x, [], move |[], dy| copy_to(&dense(dy)?, &device))
        }
        Op::Reshape(ref x) => views::reshape_or_unfold(x, y)?,
        Op::Transpose(ref x, first, second) => rule("transpose")
            .operand(x, [], move |[], dy| dy.transpose(first, second)),
        Op::Permute(ref x, ref order) => {
            let undone = inverse(order);
            rule("permute").operand(x, [], move |[], dy| dy.permute(undone.as_slice()))
        }
        Op::Narrow(ref x, axis, start, _) => views::narrow(x, y, axis, start),
        Op::Cat(ref parts, axis) => views::cat(parts, y, axis),
        Op::SliceScatter0(ref x, ref part, start) => {
            let shape = part.shape().clone();
            let length = shape.dims()[0];
            rule("slice_scatter")
                .operand(x, [], move |[], dy| dy.slice_scatter0(&zeros(&shape, dy)?, start))
                .operand(part, [], move |[], dy| dy.narrow(0, start, length))
        }

        Op::IndexSelect(ref x, ref ids, axis) => {
            let entries = x.dims()[axis];
            rule("index_select")
                .operand(x, [ids], move |[ids], dy| indexing::index_select(ids, axis, entries, dy))
        }
        Op::IndexAdd(ref x, ref ids, ref source, axis) => rule("index_add")
            .operand(x, [], |[], dy| Ok(dy.clone()))
            .operand(source, [ids], move |[ids], dy| dense(dy)?.index_select(&dense(ids)?, axis)),
        Op::Gather(ref x, ref ids, axis) => {
            let shape = x.shape().clone();
            rule("gather")
                .operand(x, [ids], move |[ids], dy| indexing::gather(ids, axis, &shape, dy))
        }
        Op::ScatterAdd(ref x, ref ids, ref source, axis) => rule("scatter_add")
            .operand(x, [], |[], dy| Ok(dy.clone()))
            .operand(source, [ids], move |[ids], dy| dense(dy)?.gather(&dense(ids)?, axis)),
        Op::Scatter(ref x, ref ids, ref source, axis) => rule("scatter")
            .operand(x, [ids], move |[ids], dy| indexing::scatter_target(ids, axis, dy))
            .operand(source, [ids], move |[ids], dy| indexing::scatter_source(ids, axis, dy)),

        Op::Conv1D { ref arg, ref kernel, padding, stride, dilation }
        | Op::Conv2D { ref arg, ref kernel, padding, stride, dilation } =>
            images::conv(arg, kernel, y, images::Steps { padding, stride, dilation })?,
        Op::ConvTranspose1D { ref arg, ref kernel, padding, stride, dilation, .. }
        | Op::ConvTranspose2D { ref arg, ref kernel, padding, stride, dilation, .. } =>
            images::conv_transpose(arg, kernel, y, images::Steps { padding, stride, dilation })?,
        Op::AvgPool2D { ref arg, kernel_size, stride } => images::avg_pool(arg, y, kernel_size, stride)?,
        Op::MaxPool2D { ref arg, kernel_size, stride } => images::max_pool(arg, y, kernel_size, stride)?,
        Op::UpsampleNearest1D { ref arg, .. } | Op::UpsampleNearest2D { ref arg, .. } => images::nearest(arg, y)?,
        Op::UpsampleBilinear2D { ref arg, align_corners, .. } => images::bilinear(arg, y, align_corners)?,

        Op::CustomOp1(ref a, _) => custom::rule(&[a], y),
        Op::CustomOp2(ref a, ref b, _) => custom::rule(&[a, b], y),
        Op::CustomOp3(ref a, ref b, ref c, _) => custom::rule(&[a, b, c], y),

        // These give integers, which have no gradient.
        Op::Cmp(..) | Op::Reduce(_, ReduceOp::ArgMax | ReduceOp::ArgMin, _) => rule("comparison"),
    })
}

/// Gives one operand's gradient from the result's.
type Formula = Box<dyn Fn(&Tensor) -> Result<Gradient> + Send + Sync>;

/// An op of candle's with its rule, before it becomes a node.
pub struct Adopted<'a> {
    pub name: &'static str,
    /// The operands that can have a gradient.
    pub operands: Vec<&'a Tensor>,
    /// One for each operand.
    formulas: Vec<Formula>,
    /// Takes the place of the formulas for an op that gives all gradients in one call.
    joint_rule: Option<Arc<dyn Rule>>,
    /// The storage keys of what the rule reads.
    reads: Vec<usize>,
    is_empty: bool,
}

impl<'a> Adopted<'a> {
    fn new(name: &'static str, result: &Tensor) -> Self {
        Self {
            name,
            operands: Vec::new(),
            formulas: Vec::new(),
            joint_rule: None,
            reads: Vec::new(),
            is_empty: result.elem_count() == 0,
        }
    }

    /// Adds an operand whose gradient is `formula(reads, dy)`. For a constant, nothing is kept.
    fn operand<const N: usize, G: Into<Gradient>>(
        mut self,
        operand: &'a Tensor,
        reads: [&Tensor; N],
        formula: impl Fn(&[Tensor; N], &Tensor) -> Result<G> + Send + Sync + 'static,
    ) -> Self {
        if !operand.track_op() {
            return self;
        }
        self.operands.push(operand);
        // Kernels fail on tensors with no elements, and there is nothing to compute.
        if self.is_empty || operand.elem_count() == 0 {
            let shape = operand.shape().clone();
            let dtype = operand.dtype();
            let device = operand.device().clone();
            self.formulas.push(Box::new(move |_| {
                Ok(Tensor::zeros(&shape, dtype, &device)?.into())
            }));
            return self;
        }
        self.reads.extend(reads.map(storage_key));
        let kept = reads.map(Tensor::detach);
        self.formulas
            .push(Box::new(move |dy| Ok(formula(&kept, dy)?.into())));
        self
    }

    /// The node's rule, and the storage keys of what it reads.
    pub fn into_rule(self) -> (Arc<dyn Rule>, Vec<usize>) {
        if let Some(rule) = self.joint_rule {
            return (rule, self.reads);
        }
        let formulas = self.formulas;
        let rule = move |mut sums: Vec<GradientSum>, wanted: &Wanted| {
            let dy = sums
                .remove(0)
                .total()?
                .context("an op was run with no gradient")?;
            let mut gradients = Vec::with_capacity(formulas.len());
            for (formula, &is_wanted) in formulas.iter().zip(wanted.iter()) {
                gradients.push(if is_wanted { Some(formula(&dy)?) } else { None });
            }
            Ok(gradients)
        };
        (Arc::new(rule), self.reads)
    }
}
