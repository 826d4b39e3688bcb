//! The experts of a mixture, whose matrices are stacked in two tensors.

use super::config::{INITIAL_WEIGHTS, MoeConfig};
use super::dispatch::Dispatch;
use super::routing::Routing;
use crate::device::check::Pair;
use crate::ops::Fused;
use crate::ops::grouped::{Stack, grouped_linear};
use crate::param::{Adapted, Adapter};
use candle_core::{Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use std::sync::Arc;

/// The gated MLPs of a mixture, for a router of your own. Its tensors are `gate_up_proj`,
/// `[experts, 2·expert_width, width]`, and `down_proj`, `[experts, width, expert_width]`.
///
/// Call its module `experts`. A map then knows the two for stacks of linear layers, which may have
/// [adapters](crate::lora) and be kept in NF4.
#[derive(Clone, Debug)]
pub struct Experts {
    config: MoeConfig,
    gate_up: StackedLinear,
    down: StackedLinear,
}

impl Experts {
    /// Builds the experts with the weights of `vb`.
    pub fn new(config: MoeConfig, vb: VarBuilder) -> Result<Self> {
        config.check()?;
        let layer = |inputs: usize, outputs: usize, name: &str| -> Result<_> {
            let weight =
                vb.get_with_hints((config.experts, outputs, inputs), name, INITIAL_WEIGHTS)?;
            let mut bias = None;
            if config.has_biases {
                let shape = (config.experts, outputs);
                bias = Some(vb.get_with_hints(shape, &format!("{name}_bias"), Init::Const(0.0))?);
            }
            Ok(StackedLinear {
                adapted: Adapted::claim(&weight),
                weight,
                bias,
            })
        };
        Ok(Self {
            config,
            gate_up: layer(config.width, 2 * config.expert_width, "gate_up_proj")?,
            down: layer(config.expert_width, config.width, "down_proj")?,
        })
    }

    /// The weighted sum of the results of each token's experts. It is like `xs`, `[.., width]`.
    pub fn forward(&self, xs: &Tensor, routing: &Routing) -> Result<Tensor> {
        let picks = self.check(xs, routing)?;
        let width = self.config.width;
        let tokens = xs.elem_count() / width;
        let picked = routing.experts.reshape((tokens, picks))?;
        let dispatch = Dispatch::new(&picked, self.config.experts)?;

        let by_token = xs.fused_reshape((tokens, width))?;
        let rows = by_token.fused_index_select(&dispatch.tokens, 0)?;
        let gate_up = self.gate_up.forward(&rows, &dispatch)?;
        let hidden = self.config.activation.apply_joined(&gate_up)?;
        let results = self.down.forward(&hidden, &dispatch)?;

        let by_pick = results.fused_index_select(&dispatch.rows, 0)?;
        let weights = routing.weights.fused_to_dtype(xs.dtype())?;
        let weighted = by_pick.fused_mul(&weights.fused_reshape((tokens * picks, 1))?)?;
        let sums = weighted.reshape((tokens, picks, width))?.fused_sum(1)?;
        sums.reshape(xs.shape())
    }

    /// Returns the number of picks of each token.
    fn check(&self, xs: &Tensor, routing: &Routing) -> Result<usize> {
        Pair {
            op: "Experts",
            given: ("the input", xs),
            like: ("the weight", &self.gate_up.weight),
        }
        .same_dtype()?
        .same_device()?;
        let width = self.config.width;
        if let Some((&input_width, tokens)) = xs.dims().split_last()
            && let Some((&picks, routed_tokens)) = routing.experts.dims().split_last()
            && input_width == width
            && tokens == routed_tokens
            && routing.weights.dims() == routing.experts.dims()
        {
            return Ok(picks);
        }
        bail!(
            "Experts: the input has shape {:?}, the picks {:?} and their weights {:?}; they must \
             be [.., {width}], [.., picks] and [.., picks]",
            xs.dims(),
            routing.experts.dims(),
            routing.weights.dims()
        )
    }
}

/// One linear layer for each expert.
#[derive(Clone, Debug)]
struct StackedLinear {
    /// `[experts, out, in]`.
    weight: Tensor,
    /// `[experts, out]`.
    bias: Option<Tensor>,
    adapted: Option<Arc<Adapted>>,
}

impl StackedLinear {
    fn forward(&self, rows: &Tensor, dispatch: &Dispatch) -> Result<Tensor> {
        let stack = match &self.adapted {
            Some(adapted) => Stack::Adapted(adapted.clone()),
            None => Stack::Plain(self.weight.clone()),
        };
        let mut ys = grouped_linear(rows, &stack, &dispatch.groups)?;
        if let Some(adapted) = &self.adapted
            && let Some(adapter) = &adapted.adapter
        {
            ys = ys.fused_add(&self.adapter_result(adapter, rows, dispatch)?)?;
        }
        if let Some(bias) = &self.bias {
            ys = ys.fused_add(&bias.fused_index_select(&dispatch.experts, 0)?)?;
        }
        Ok(ys)
    }

    /// The adapter has PEFT's layout: `a` is `[experts·rank, in]`, and `b` is `[out, rank·experts]`.
    fn adapter_result(
        &self,
        adapter: &Adapter,
        rows: &Tensor,
        dispatch: &Dispatch,
    ) -> Result<Tensor> {
        let (experts, outputs, inputs) = self.weight.dims3()?;
        let rank = adapter.rules.rank;
        let a = adapter.a.hand_out().reshape((experts, rank, inputs))?;
        let b = adapter.b.hand_out().reshape((outputs, rank, experts))?;
        let b = b.permute((2, 0, 1))?.fused_contiguous()?;
        let low_rank = grouped_linear(rows, &Stack::Plain(a), &dispatch.groups)?;
        let scaled = low_rank.fused_affine(adapter.rules.scale, 0.0)?;
        grouped_linear(&scaled, &Stack::Plain(b), &dispatch.groups)
    }
}
