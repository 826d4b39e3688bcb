//! Turns a router's logits into each token's experts and their weights.
//!
//! The picks are always in range, so the ops here skip the check for which the host would wait.

use super::config::{MoeConfig, Scoring};
use crate::device::check::Pair;
use crate::kernels::index::indices::{Range, with_checked};
use crate::kernels::index::scatter::Mode;
use crate::kernels::reduce::top_k::top_indexes;
use crate::ops::fused::indexing::{gather_checked, scatter_checked};
use crate::ops::lookup::look_up_checked;
use crate::ops::{Fused, softmax_last_dim};
use candle_core::{D, DType, Result, Tensor, bail};

/// Keeps a sum of sigmoids that have all underflowed from dividing by zero.
const SUM_EPS: f64 = 1e-20;

/// The experts that each token goes through. The leading dimensions are those of the tokens.
#[derive(Clone, Debug)]
pub struct Routing {
    experts: Tensor,
    expert_count: usize,
    /// The factor of each picked expert's result, as f32 `[.., picks]`.
    pub weights: Tensor,
    /// The scores of all experts, as f32 `[.., experts]`.
    pub scores: Tensor,
}

impl Routing {
    /// Routes by `logits`, `[.., experts]`, in f32. Any `choice_bias`, f32 `[experts]`, is added to
    /// the scores for the choice alone.
    ///
    /// A token whose logits have overflowed gets weights of NaN, so that the step is skipped.
    pub fn new(config: &MoeConfig, logits: &Tensor, choice_bias: Option<&Tensor>) -> Result<Self> {
        config.check()?;
        if logits.dims().last() != Some(&config.experts) {
            bail!(
                "Routing: the logits have shape {:?}; they must be [.., {}]",
                logits.dims(),
                config.experts
            );
        }
        let logits = logits.fused_to_dtype(DType::F32)?;
        let scores = match config.scoring {
            Scoring::Softmax => softmax_last_dim(&logits)?,
            Scoring::Sigmoid => logits.fused_sigmoid()?,
        };

        let mut ranking = scores.detach();
        if let Some(bias) = choice_bias {
            ranking = ranking.fused_add(&bias.detach())?;
        }
        if config.picked_groups < config.groups {
            ranking = within_best_groups(config, &ranking)?;
        }
        let experts = top_indexes(&ranking, config.picks)?;

        let mut weights = gather_checked(&scores, experts.clone(), scores.rank() - 1)?;
        if config.normalizes {
            let sums = weights.fused_sum_keepdim(D::Minus1)?;
            weights = weights.fused_div(&sums.fused_affine(1.0, SUM_EPS)?)?;
        }
        if config.scale != 1.0 {
            weights = weights.fused_affine(config.scale, 0.0)?;
        }
        Ok(Self {
            experts,
            expert_count: config.experts,
            weights,
            scores,
        })
    }

    /// The picked experts, as u32 `[.., picks]`.
    pub fn experts(&self) -> &Tensor {
        &self.experts
    }

    pub(super) fn expert_count(&self) -> usize {
        self.expert_count
    }

    /// The routing with picks of your own: integers `[.., picks]`, and their `weights` of that shape.
    pub fn with_picks(self, experts: &Tensor, weights: &Tensor) -> Result<Self> {
        let pair = Pair {
            op: "Routing::with_picks",
            given: ("the tensor of weights", weights),
            like: ("the tensor of experts", experts),
        };
        pair.same_shape()?.same_device()?;
        let range = Range {
            what: "Routing::with_picks: the expert",
            limit: self.expert_count,
            ignored: None,
            is_comparison: false,
        };
        with_checked(experts, range, |checked| {
            Ok(Self {
                experts: checked.indices.reshape(experts.shape())?,
                weights: weights.fused_to_dtype(DType::F32)?,
                ..self
            })
        })
    }

    /// Multiplies each pick's weight by its expert's entry of `factors`, `[experts]`.
    pub fn scale_experts(self, factors: &Tensor) -> Result<Self> {
        if factors.dims() != [self.expert_count] {
            bail!(
                "Routing::scale_experts: the factors have shape {:?}; they must be [{}]",
                factors.dims(),
                self.expert_count
            );
        }
        let pair = Pair {
            op: "Routing::scale_experts",
            given: ("the tensor of factors", factors),
            like: ("the routing", &self.experts),
        };
        pair.same_device()?;
        let table = factors.fused_to_dtype(DType::F32)?.unsqueeze(1)?;
        let of_picks = look_up_checked(&table, &self.experts, None)?.squeeze(D::Minus1)?;
        Ok(Self {
            weights: self.weights.fused_mul(&of_picks)?,
            ..self
        })
    }

    /// Each token's weight of each expert, as f32 `[tokens, experts]`. It is 0 where not picked.
    pub(super) fn weights_of_all(&self) -> Result<Tensor> {
        self.spread(&self.weights.fused_to_dtype(DType::F32)?)
    }

    /// Adds an f32 value for each pick to zeros `[tokens, experts]`.
    fn spread(&self, values: &Tensor) -> Result<Tensor> {
        let picks = self.experts.dim(D::Minus1)?;
        let tokens = self.experts.elem_count() / picks.max(1);
        let zeros = Tensor::zeros((tokens, self.expert_count), DType::F32, values.device())?;
        let picked = self.experts.reshape((tokens, picks))?;
        let values = values.fused_reshape((tokens, picks))?;
        scatter_checked(Mode::Add, &zeros, picked, &values, 1)
    }

    /// The sums over the tokens that [`balance_loss`](super::balance_loss) and [`loads`](super::loads)
    /// take, as f32 `[2, experts]`: how often each expert was picked, and its shares of the scores.
    /// Add the totals of all layers to pool them, as transformers does.
    ///
    /// A `mask` of the tokens' shape has a 1 for each token that counts, and a 0 for padding.
    pub fn totals(&self, mask: Option<&Tensor>) -> Result<Tensor> {
        let experts = self.scores.dim(D::Minus1)?;
        let tokens = self.scores.elem_count() / experts;
        let scores = self.scores.reshape((tokens, experts))?;
        let sums = scores.fused_sum_keepdim(1)?.fused_affine(1.0, SUM_EPS)?;
        let mut shares = scores.fused_div(&sums)?;

        let ones = Tensor::ones(self.experts.shape(), DType::F32, scores.device())?;
        let mut is_picked = self.spread(&ones)?;
        if let Some(mask) = mask {
            if mask.elem_count() != tokens {
                bail!(
                    "Routing::totals: the mask has shape {:?}; it must have a number for each of \
                     the {tokens} tokens",
                    mask.dims()
                );
            }
            let mask = mask.detach().to_dtype(DType::F32)?.reshape((tokens, 1))?;
            is_picked = is_picked.fused_mul(&mask)?;
            shares = shares.fused_mul(&mask)?;
        }
        let rows = [
            is_picked.fused_sum_keepdim(0)?,
            shares.fused_sum_keepdim(0)?,
        ];
        Tensor::fused_cat(&rows, 0)
    }
}

/// The `ranking`, `[.., experts]`, with −∞ for the experts outside each token's best groups.
fn within_best_groups(config: &MoeConfig, ranking: &Tensor) -> Result<Tensor> {
    let group_size = config.experts / config.groups;
    let tokens = ranking.elem_count() / config.experts;
    let by_group = ranking.reshape((tokens, config.groups, group_size))?;
    let (best_two, _) = by_group.fused_topk(group_size.min(2), 2)?;
    let group_scores = best_two.fused_sum(2)?;
    let (_, best_groups) = group_scores.fused_topk(config.picked_groups, 1)?;

    let device = ranking.device();
    let hidden = Tensor::full(f32::NEG_INFINITY, group_scores.shape(), device)?;
    let zeros = Tensor::zeros(best_groups.shape(), DType::F32, device)?;
    let penalties = scatter_checked(Mode::Write, &hidden, best_groups, &zeros, 1)?;
    let ranking_by_group = by_group.fused_add(&penalties.unsqueeze(2)?)?;
    ranking_by_group.reshape(ranking.shape())
}
