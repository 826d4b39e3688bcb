//! The sizes and choices of a mixture of experts.

use crate::device::check;
use crate::ops::GatedActivation;
use crate::ops::grouped::MAX_EXPERTS;
use candle_core::{Result, bail};
use candle_nn::Init;

/// No real layer has a larger size, so one above this is a mistake.
const MAX_SIZE: usize = 1 << 18;

/// transformers' initial values, for the router and the experts.
pub const INITIAL_WEIGHTS: Init = Init::Randn {
    mean: 0.0,
    stdev: 0.02,
};

/// The settings of a [`MixtureOfExperts`](super::MixtureOfExperts).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MoeConfig {
    /// The width of the input and of the result.
    pub width: usize,
    /// The width of an expert's hidden layer.
    pub expert_width: usize,
    /// The number of experts, at most 8,192.
    pub experts: usize,
    /// The number of experts that each token goes through.
    pub picks: usize,
    /// How the router's logits become scores.
    pub scoring: Scoring,
    /// Whether the picked scores are divided by their sum. The default is true.
    pub normalizes: bool,
    /// The factor of the picked scores.
    pub scale: f64,
    /// The number of equal groups that the experts form.
    pub groups: usize,
    /// A token picks only within this many groups: those whose two best scores have the largest sum.
    pub picked_groups: usize,
    /// The experts' activation. The default is SiLU.
    pub activation: GatedActivation,
    /// Whether the router and the experts have biases.
    pub has_biases: bool,
    /// An MLP that all tokens go through.
    pub shared: SharedExpert,
    /// The name of the router's module. The default is `gate`.
    pub router_name: &'static str,
}

/// How a router's logits become the experts' scores.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scoring {
    /// A softmax over all experts.
    Softmax,
    /// A sigmoid of each logit, as in DeepSeek-V3 and GLM-4.5. The choice, but not the weights, also
    /// counts the router's `e_score_correction_bias`, which is not trained.
    Sigmoid,
}

/// An MLP beside the experts, whose result is added to theirs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum SharedExpert {
    /// There is none.
    None,
    /// It is called `shared_experts`, as in GLM-4.5.
    Added {
        /// The width of its hidden layer.
        width: usize,
    },
    /// It is called `shared_expert`, and is multiplied by the sigmoid of `shared_expert_gate`, as in
    /// Qwen3.5.
    Gated {
        /// The width of its hidden layer.
        width: usize,
    },
}

impl MoeConfig {
    /// A layer in which each token goes through `picks` of the `experts`, with Mixtral's routing.
    pub fn new(width: usize, expert_width: usize, experts: usize, picks: usize) -> Self {
        Self {
            width,
            expert_width,
            experts,
            picks,
            scoring: Scoring::Softmax,
            normalizes: true,
            scale: 1.0,
            groups: 1,
            picked_groups: 1,
            activation: GatedActivation::Silu,
            has_biases: false,
            shared: SharedExpert::None,
            router_name: "gate",
        }
    }

    setters! {
        /// How the router's logits become scores.
        scoring: Scoring,
        /// Whether the picked scores are divided by their sum. The default is true.
        normalizes: bool,
        /// The factor of the picked scores.
        scale: f64,
        /// The number of equal groups that the experts form.
        groups: usize,
        /// A token picks only within this many groups: those whose two best scores have the largest
        /// sum.
        picked_groups: usize,
        /// The experts' activation. The default is SiLU.
        activation: GatedActivation,
        /// Whether the router and the experts have biases.
        has_biases: bool,
        /// An MLP that all tokens go through.
        shared: SharedExpert,
        /// The name of the router's module. The default is `gate`.
        router_name: &'static str,
    }

    /// Refuses settings that describe no layer.
    pub fn check(&self) -> Result<()> {
        let Self {
            experts,
            picks,
            groups,
            picked_groups,
            ..
        } = *self;
        let mut sizes = vec![
            ("width", self.width),
            ("expert_width", self.expert_width),
            ("experts", experts),
            ("picks", picks),
            ("groups", groups),
            ("picked_groups", picked_groups),
        ];
        if let SharedExpert::Added { width } | SharedExpert::Gated { width } = self.shared {
            sizes.push(("the shared expert's width", width));
        }
        for (name, size) in sizes {
            if !(1..=MAX_SIZE).contains(&size) {
                bail!("MoeConfig: {name} is {size}; it must be from 1 to {MAX_SIZE}");
            }
        }
        if experts > MAX_EXPERTS {
            bail!("MoeConfig: there are {experts} experts; the limit is {MAX_EXPERTS}");
        }
        if picks > experts {
            bail!(
                "MoeConfig: each token picks {picks} of {experts} experts; pick at most {experts}"
            );
        }
        if !experts.is_multiple_of(groups) || picked_groups > groups {
            bail!(
                "MoeConfig: {experts} experts form {groups} groups, of which {picked_groups} are \
                 picked; the groups must be equal in size, and no fewer than are picked"
            );
        }
        let within_reach = picked_groups * (experts / groups);
        if picks > within_reach {
            bail!(
                "MoeConfig: each token picks {picks} experts, and its {picked_groups} groups have \
                 only {within_reach}; pick more groups"
            );
        }
        let is_valid = self.scale.is_finite() && self.scale > 0.0;
        check::number(
            "MoeConfig: scale",
            self.scale,
            "finite and above 0",
            is_valid,
        )
    }
}
