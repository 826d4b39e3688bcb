use super::core::{Core, Rule, rule_name};
use super::group::CommonConfig;
use crate::kernels::{self, step::Update};
use candle_core::Result;
use candle_nn::ParamsAdamW;

/// AdamW, Adam with L2 regularisation, and AMSGrad, as in PyTorch.
///
/// ```
/// use candle_apex::optim::FusedAdam;
/// use candle_core::{Device, Var};
/// use candle_nn::{Optimizer, ParamsAdamW};
///
/// let w = Var::new(&[1f32, 2.], &Device::Cpu)?;
/// let mut optimizer = FusedAdam::new(vec![w.clone()], ParamsAdamW::default().into())?;
/// optimizer.backward_step(&w.sqr()?.sum_all()?)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct FusedAdam(Core);

optimizer!(FusedAdam, AdamConfig);

/// The settings of [`FusedAdam`]. The defaults are those of candle's and PyTorch's AdamW: learning
/// rate 1e-3, betas 0.9 and 0.999, eps 1e-8, weight decay 0.01, no clipping.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdamConfig {
    common: CommonConfig,
    l2_decay: bool,
    amsgrad: bool,
}

impl Default for AdamConfig {
    fn default() -> Self {
        Self { common: CommonConfig::new(1e-8, None), l2_decay: false, amsgrad: false }
    }
}

impl From<ParamsAdamW> for AdamConfig {
    fn from(params: ParamsAdamW) -> Self {
        Self::new(params.lr)
            .betas(params.beta1, params.beta2)
            .eps(params.eps)
            .weight_decay(params.weight_decay)
    }
}

impl AdamConfig {
    setters! {
        /// Adds the weight decay to the gradient, as classic Adam does, instead of to the update.
        l2_decay: bool,
        /// Divides by the largest second moment so far, which takes 4 more bytes a parameter.
        amsgrad: bool,
    }

    fn rule(&self) -> Box<dyn Rule> {
        Box::new(Adam { l2_decay: self.l2_decay, amsgrad: self.amsgrad })
    }
}

#[derive(Debug)]
struct Adam {
    l2_decay: bool,
    amsgrad: bool,
}

impl Rule for Adam {
    fn name(&self) -> String {
        rule_name("adam", &[("l2_decay", self.l2_decay), ("amsgrad", self.amsgrad)])
    }

    fn moments(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][..if self.amsgrad { 3 } else { 2 }]
    }

    fn apply(&self, update: Update) -> Result<()> {
        kernels::adam::adam(update, self.l2_decay, self.amsgrad)
    }
}
