//! The experts of a mixture, whose matrices are stacked in two tensors.

use super::config::{INITIAL_WEIGHTS, MoeConfig};
use super::routing::Routing;
use crate::device::check::Pair;
use crate::kernels::elementwise::pointwise::Glu;
use crate::ops::grouped::{
    ALIGNMENT, Dispatch, GroupedLayer, LowRank, Place, Stack, can_fuse_mlp, grouped_linear,
    grouped_mlp, weights_by_row,
};
use crate::ops::lookup::look_up_checked;
use crate::ops::{Fused, GatedActivation, Gelu};
use crate::param::{Adapted, Adapter};
use candle_core::{DType, Result, Tensor, bail};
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
        let picked = routing.experts().reshape((tokens, picks))?;
        let dispatch = Dispatch::new(&picked, self.config.experts)?;
        let by_token = xs.fused_reshape((tokens, width))?;
        let weights = routing.weights.fused_to_dtype(DType::F32)?;
        let row_weights = weights_by_row(&weights.fused_reshape((tokens, picks))?, &dispatch)?;

        let layers = [&self.gate_up.layer()?, &self.down.layer()?];
        let sums = match self.fusable_unit(&by_token) {
            Some(kind) => grouped_mlp(&by_token, &row_weights, layers, kind, &dispatch)?,
            None => self.step_by_step(&by_token, &row_weights, layers, &dispatch)?,
        };
        let Some(bias) = &self.down.bias else {
            return sums.reshape(xs.shape());
        };
        let all_weights = routing.weights_of_all()?.fused_to_dtype(xs.dtype())?;
        let biases = all_weights.fused_matmul(bias)?;
        sums.fused_add(&biases)?.reshape(xs.shape())
    }

    /// The experts' activation, if one op can run both layers.
    fn fusable_unit(&self, xs: &Tensor) -> Option<Glu> {
        if self.config.has_biases || !can_fuse_mlp(xs, self.config.expert_width) {
            return None;
        }
        match self.config.activation {
            GatedActivation::Silu => Some(Glu::Swiglu),
            GatedActivation::Gelu(Gelu::Tanh) => Some(Glu::Geglu),
            _ => None,
        }
    }

    /// All but the last layer's bias, with an op for each step.
    fn step_by_step(
        &self,
        xs: &Tensor,
        row_weights: &Tensor,
        [gate_up, down]: [&GroupedLayer; 2],
        dispatch: &Dispatch,
    ) -> Result<Tensor> {
        let mut rows = grouped_linear(xs, gate_up, Place::First, dispatch)?;
        if let Some(bias) = &self.gate_up.bias {
            rows = rows.fused_add(&look_up_checked(bias, &dispatch.experts, None)?)?;
        }
        let hidden = self.config.activation.apply_joined(&rows)?;
        let weighted = hidden.fused_mul(&row_weights.fused_to_dtype(xs.dtype())?)?;
        grouped_linear(&weighted, down, Place::Last, dispatch)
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
        for part in [routing.experts(), &routing.weights] {
            Pair {
                op: "Experts",
                given: ("the routing", part),
                like: ("the input", xs),
            }
            .same_device()?;
        }
        if routing.expert_count() != self.config.experts {
            bail!(
                "Experts: the routing is among {} experts; it must be among these {}",
                routing.expert_count(),
                self.config.experts
            );
        }
        let width = self.config.width;
        if let Some((&input_width, tokens)) = xs.dims().split_last()
            && let Some((&picks, routed_tokens)) = routing.experts().dims().split_last()
            && input_width == width
            && picks > 0
            && tokens == routed_tokens
            && routing.weights.dims() == routing.experts().dims()
        {
            return Ok(picks);
        }
        bail!(
            "Experts: the input has shape {:?}, the picks {:?} and their weights {:?}; they must \
             be [.., {width}], [.., picks] and [.., picks]",
            xs.dims(),
            routing.experts().dims(),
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
    /// The layer without its bias, with the adapter as it is now.
    fn layer(&self) -> Result<GroupedLayer> {
        let Some(adapted) = &self.adapted else {
            return Ok(GroupedLayer {
                stack: Stack::Plain(self.weight.clone()),
                adapter: None,
            });
        };
        let adapter = adapted.adapter.as_ref();
        Ok(GroupedLayer {
            stack: Stack::Adapted(adapted.clone()),
            adapter: adapter.map(|adapter| self.by_expert(adapter)).transpose()?,
        })
    }

    /// The adapter has PEFT's layout: `a` is `[experts·rank, in]`, and `b` is `[out, rank·experts]`.
    fn by_expert(&self, adapter: &Adapter) -> Result<LowRank> {
        let (experts, outputs, inputs) = self.weight.dims3()?;
        let rank = adapter.rules.rank;
        let mut a = adapter.a.hand_out().reshape((experts, rank, inputs))?;
        let b = adapter.b.hand_out().reshape((outputs * rank, experts))?;
        let mut b = b.t()?.fused_reshape((experts, outputs, rank))?;
        // Zeros fill the rank up to what the tensor cores take.
        let padding = rank.next_multiple_of(ALIGNMENT) - rank;
        if padding > 0 {
            let zeros = |shape| Tensor::zeros(shape, b.dtype(), b.device());
            a = Tensor::fused_cat(&[&a, &zeros((experts, padding, inputs))?], 1)?;
            b = Tensor::fused_cat(&[&b, &zeros((experts, outputs, padding))?], 2)?;
        }
        Ok(LowRank {
            a,
            b,
            scale: adapter.rules.scale,
        })
    }
}
