//! Mixtures of experts: each token goes through a few of many small MLPs, which a router picks.
//!
//! No token is dropped, an expert may get none, and a pass repeats its bits. The routing stays on
//! the device, so the layer never waits for the host, and a step with it can be captured.
//!
//! ```
//! use candle_apex::moe::{MixtureOfExperts, MoeConfig, balance_loss};
//! # use candle_core::{DType, Device, Tensor};
//! # let vb = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::F32).var_builder(&Device::Cpu);
//! # let xs = Tensor::ones((2, 5, 32), DType::F32, &Device::Cpu)?;
//!
//! // Each token goes through 2 of 8 experts, whose hidden layers are 16 wide.
//! let layer = MixtureOfExperts::new(MoeConfig::new(32, 16, 8, 2), vb.pp("mlp"))?;
//! let (ys, routing) = layer.forward(&xs)?;
//! let side_loss = (balance_loss(&routing.totals(None)?)? * 0.01)?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod balance;
mod config;
mod experts;
mod routing;

pub use balance::{balance_loss, loads};
pub use config::{MoeConfig, Scoring, SharedExpert};
pub use experts::Experts;
pub use routing::Routing;

use crate::layers::gated_mlp::GatedMlp;
use crate::layers::linear::Linear;
use crate::ops::{self, Fused};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use config::INITIAL_WEIGHTS;

/// A router, its [`Experts`], and any shared expert, with the tensor names of transformers.
#[derive(Clone, Debug)]
pub struct MixtureOfExperts {
    config: MoeConfig,
    router: Linear,
    /// Under [`Scoring::Sigmoid`], what is added to the scores for the choice alone.
    choice_bias: Option<Tensor>,
    experts: Experts,
    shared: Option<GatedMlp>,
    shared_gate: Option<Linear>,
}

impl MixtureOfExperts {
    /// Builds the layer with the weights of `vb`.
    pub fn new(config: MoeConfig, vb: VarBuilder) -> Result<Self> {
        config.check()?;
        let router_vb = vb.pp(config.router_name);
        let mut choice_bias = None;
        if config.scoring == Scoring::Sigmoid {
            let exact = router_vb.to_dtype(DType::F32);
            choice_bias = Some(exact.get(config.experts, "e_score_correction_bias")?);
        }
        let mut router_bias = None;
        if config.has_biases {
            router_bias =
                Some(router_vb.get_with_hints(config.experts, "bias", Init::Const(0.0))?);
        }
        let router_weight = weight(config.width, config.experts, &router_vb)?;

        let mut shared = None;
        let mut shared_gate = None;
        match config.shared {
            SharedExpert::None => {}
            SharedExpert::Added { width } => {
                shared = Some(shared_mlp(&config, width, &vb.pp("shared_experts"))?);
            }
            SharedExpert::Gated { width } => {
                shared = Some(shared_mlp(&config, width, &vb.pp("shared_expert"))?);
                shared_gate = Some(linear(config.width, 1, &vb.pp("shared_expert_gate"))?);
            }
        }
        Ok(Self {
            config,
            // In FP8, rounding would change too many picks.
            router: Linear::new(router_weight, router_bias).fp8(false),
            choice_bias,
            experts: Experts::new(config, vb.pp("experts"))?,
            shared,
            shared_gate,
        })
    }

    /// Returns the result, which is like `xs`, `[.., width]`, and how the tokens were routed.
    pub fn forward(&self, xs: &Tensor) -> Result<(Tensor, Routing)> {
        let logits = self.router_logits(xs)?;
        let routing = Routing::new(&self.config, &logits, self.choice_bias.as_ref())?;
        let mut ys = self.experts.forward(xs, &routing)?;
        if let Some(shared) = &self.shared {
            let mut shared_ys = shared.forward(xs)?;
            if let Some(gate) = &self.shared_gate {
                shared_ys = shared_ys.fused_mul(&gate.forward(xs)?.fused_sigmoid()?)?;
            }
            ys = ops::add(&ys, &shared_ys)?;
        }
        Ok((ys, routing))
    }

    fn router_logits(&self, xs: &Tensor) -> Result<Tensor> {
        match self.config.scoring {
            Scoring::Softmax => self.router.forward(xs),
            // The choice bias moves the scores by less than half precision resolves.
            Scoring::Sigmoid => self.router.forward_in_f32(xs),
        }
    }
}

fn weight(inputs: usize, outputs: usize, vb: &VarBuilder) -> Result<Tensor> {
    vb.get_with_hints((outputs, inputs), "weight", INITIAL_WEIGHTS)
}

fn linear(inputs: usize, outputs: usize, vb: &VarBuilder) -> Result<Linear> {
    Ok(Linear::new(weight(inputs, outputs, vb)?, None))
}

fn shared_mlp(config: &MoeConfig, hidden_width: usize, vb: &VarBuilder) -> Result<GatedMlp> {
    Ok(GatedMlp::new(
        linear(config.width, hidden_width, &vb.pp("gate_proj"))?,
        linear(config.width, hidden_width, &vb.pp("up_proj"))?,
        linear(hidden_width, config.width, &vb.pp("down_proj"))?,
        config.activation,
    ))
}
