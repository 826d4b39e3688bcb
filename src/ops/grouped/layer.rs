//! The products of one linear layer of all experts, with any adapter, in both passes.
//!
//! An adapter's second factor is one more term of the layer's own product, so its result is never
//! written by itself.

use crate::autograd::wants_grad;
use crate::kernels::dense;
use crate::kernels::moe::dispatch::Dispatch;
use crate::kernels::moe::grouped::{Direction, GroupedProduct, RowOperand, Term, outer_products};
use crate::param::Adapted;
use candle_core::{Context, DType, Result, Tensor};
use std::sync::Arc;

/// The matrices of all experts, `[experts, out, in]`.
#[derive(Clone)]
pub enum Stack {
    Plain(Tensor),
    /// A frozen stack that may be in NF4. It is expanded for each pass, and is not kept.
    Adapted(Arc<Adapted>),
}

impl Stack {
    fn values(&self, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Plain(weight) => dense(weight),
            Self::Adapted(adapted) => dense(&adapted.base(dtype)?),
        }
    }
}

/// Adds `scale · b · a` to each expert's matrix.
#[derive(Clone)]
pub struct LowRank {
    /// `[experts, rank, in]`.
    pub a: Tensor,
    /// `[experts, out, rank]`.
    pub b: Tensor,
    pub scale: f64,
}

/// One linear layer for each expert, without a bias.
pub struct GroupedLayer {
    pub stack: Stack,
    pub adapter: Option<LowRank>,
}

/// The number of a layer's [`weights`](GroupedLayer::weights).
pub const WEIGHT_COUNT: usize = 3;

impl GroupedLayer {
    /// The tensors that may get a gradient: the stack, and the adapter's `a` and `b`.
    pub(super) fn weights(&self) -> [Option<&Tensor>; WEIGHT_COUNT] {
        let stack = match &self.stack {
            Stack::Plain(weight) => Some(weight),
            Stack::Adapted(_) => None,
        };
        let adapter = self.adapter.as_ref();
        [
            stack,
            adapter.map(|both| &both.a),
            adapter.map(|both| &both.b),
        ]
    }

    /// The terms whose sum is the layer's result, and what backward needs.
    pub(super) fn terms(&self, x: &RowOperand, dispatch: &Dispatch) -> Result<(Vec<Term>, Saved)> {
        let mut terms = vec![Term {
            left: x.clone(),
            stack: self.stack.values(x.values.dtype())?,
        }];
        let mut saved = Saved {
            stack: match &self.stack {
                Stack::Plain(_) => Stack::Plain(terms[0].stack.clone()),
                adapted => adapted.clone(),
            },
            adapter: None,
            needs_input: self.weights().into_iter().flatten().any(wants_grad),
        };
        if let Some(LowRank { a, b, scale }) = &self.adapter {
            let factors = LowRank {
                a: dense(a)?,
                b: dense(b)?,
                scale: *scale,
            };
            let low_rank = thin_product(x, &factors.a, Direction::Forward, *scale, dispatch)?;
            terms.push(Term {
                left: low_rank.clone(),
                stack: factors.b.clone(),
            });
            saved.adapter = Some(SavedAdapter { factors, low_rank });
        }
        Ok((terms, saved))
    }
}

/// The sum of a layer's terms.
pub fn forward_product<'a>(terms: &'a [Term], dispatch: &'a Dispatch) -> GroupedProduct<'a> {
    GroupedProduct {
        dispatch,
        terms,
        direction: Direction::Forward,
        scale: 1.0,
    }
}

/// The scaled product with one of an adapter's factors, which is as wide as the rank.
fn thin_product(
    left: &RowOperand,
    factor: &Tensor,
    direction: Direction,
    scale: f64,
    dispatch: &Dispatch,
) -> Result<RowOperand> {
    let term = Term {
        left: left.clone(),
        stack: factor.clone(),
    };
    let product = GroupedProduct {
        dispatch,
        terms: &[term],
        direction,
        scale,
    };
    Ok(RowOperand::by_row(product.run()?))
}

/// What a layer keeps for backward, besides its input.
pub struct Saved {
    stack: Stack,
    adapter: Option<SavedAdapter>,
    needs_input: bool,
}

struct SavedAdapter {
    factors: LowRank,
    /// The input times `a` and the scale.
    low_rank: RowOperand,
}

impl Saved {
    /// Whether a weight is trained, so that backward needs the layer's input.
    pub fn needs_input(&self) -> bool {
        self.needs_input
    }

    /// Begins backward with the gradient of the layer's result.
    pub fn upstream<'a>(&'a self, dy: RowOperand, dispatch: &'a Dispatch) -> Result<Upstream<'a>> {
        let mut dlow_rank = None;
        if let Some(adapter) = &self.adapter {
            let LowRank { b, scale, .. } = &adapter.factors;
            dlow_rank = Some(thin_product(&dy, b, Direction::Backward, *scale, dispatch)?);
        }
        Ok(Upstream {
            saved: self,
            dispatch,
            dy,
            dlow_rank,
        })
    }
}

/// A layer in the backward pass.
pub struct Upstream<'a> {
    saved: &'a Saved,
    dispatch: &'a Dispatch,
    dy: RowOperand,
    /// The gradient of the input times `a`.
    dlow_rank: Option<RowOperand>,
}

impl Upstream<'_> {
    /// The input's gradient, with a row for each pick.
    pub fn input_grad(&self) -> Result<Tensor> {
        let mut terms = vec![Term {
            left: self.dy.clone(),
            stack: self.saved.stack.values(self.dy.values.dtype())?,
        }];
        if let Some(adapter) = &self.saved.adapter
            && let Some(dlow_rank) = &self.dlow_rank
        {
            terms.push(Term {
                left: dlow_rank.clone(),
                stack: adapter.factors.a.clone(),
            });
        }
        let product = GroupedProduct {
            direction: Direction::Backward,
            ..forward_product(&terms, self.dispatch)
        };
        product.run()
    }

    /// The gradients of those [`weights`](GroupedLayer::weights) that are `wanted`.
    pub fn weight_grads(
        &self,
        x: Option<&RowOperand>,
        wanted: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let low_rank = self.saved.adapter.as_ref().map(|adapter| &adapter.low_rank);
        // For each weight, the gradient of its product's result, and that product's input.
        let operands = [
            [Some(&self.dy), x],
            [self.dlow_rank.as_ref(), x],
            [Some(&self.dy), low_rank],
        ];
        let mut grads = Vec::new();
        for ([dresult, input], &is_wanted) in operands.into_iter().zip(wanted) {
            let mut grad = None;
            if is_wanted {
                let (dresult, input) = dresult.zip(input).context("the experts kept no input")?;
                grad = Some(outer_products(self.dispatch, dresult, input)?);
            }
            grads.push(grad);
        }
        Ok(grads)
    }
}
