use super::config::CommonConfig;
use super::core::Core;
use super::hyper::Hyper;
use super::rule::{Rule, Target, rule_name};
use crate::error::list;
use crate::kernels;
use crate::kernels::optim::step::Update;
use crate::kernels::runtime::device::check_bf16;
use crate::param::{Parameter, is_stack};
use candle_core::{Result, bail};
use std::sync::Arc;

/// Muon, as in PyTorch: momentum, made nearly orthogonal by Newton–Schulz iterations in bf16.
///
/// It is for the matrices of hidden layers, and takes each of [a mixture's experts](crate::moe::Experts)
/// as a matrix of its own. Give embeddings, the output layer and all vectors to
/// another optimizer, and step both with `LossScaler::step_all`:
///
/// ```
/// # use candle_apex::amp::{MixedVarMap, Precision};
/// # use candle_apex::optim::{AdamConfig, FusedAdam, FusedMuon, MuonConfig};
/// # let vars = MixedVarMap::new(Precision::Bf16);
/// # candle_apex::linear(4, 4, vars.var_builder(&candle_core::Device::Cpu).pp("blocks.0"))?;
/// let is_matrix = |name: &str| vars.var(name).is_ok_and(|var| var.rank() == 2);
/// let hidden = |name: &str| name.starts_with("blocks.") && is_matrix(name);
/// let muon = FusedMuon::for_vars(&vars.subset(hidden), MuonConfig::new(0.02))?;
/// let adam = FusedAdam::for_vars(&vars.subset(|name| !hidden(name)), AdamConfig::new(3e-4))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct FusedMuon(Core);

optimizer!(FusedMuon, MuonConfig, momentum);
constructors_from_lr!(FusedMuon, MuonConfig);

/// The settings of [`FusedMuon`]. The defaults are PyTorch's: learning rate 1e-3, Nesterov momentum
/// of 0.95, weight decay 0.1, five iterations, and no clipping.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MuonConfig {
    common: CommonConfig,
    nesterov: bool,
    ns_steps: usize,
    match_rms_adamw: bool,
}

impl Default for MuonConfig {
    fn default() -> Self {
        let hyper = Hyper {
            beta1: 0.95,
            weight_decay: 0.1,
            ..Hyper::PLAIN
        };
        Self {
            common: CommonConfig::new(1e-3, hyper),
            nesterov: true,
            ns_steps: 5,
            match_rms_adamw: false,
        }
    }
}

impl MuonConfig {
    setters! {
        /// Whether the gradient is mixed with the new momentum once more.
        nesterov: bool,
        /// The Newton–Schulz iterations, from 1 to 99.
        ns_steps: usize,
        /// Scales a step by `0.2·√max(rows, columns)`, so that AdamW's learning rate suits it. By
        /// default a step is scaled by `√max(1, rows/columns)`.
        match_rms_adamw: bool,
    }

    fn rule(&self) -> Box<dyn Rule> {
        Box::new(Muon {
            nesterov: self.nesterov,
            ns_steps: self.ns_steps,
            match_rms_adamw: self.match_rms_adamw,
        })
    }
}

#[derive(Debug)]
struct Muon {
    nesterov: bool,
    ns_steps: usize,
    match_rms_adamw: bool,
}

impl Rule for Muon {
    fn name(&self) -> String {
        let name = format!("muon ns_steps={}", self.ns_steps);
        let options = [
            ("nesterov", self.nesterov),
            ("match_rms_adamw", self.match_rms_adamw),
        ];
        rule_name(&name, &options)
    }

    fn settings(&self) -> &'static [&'static str] {
        &["momentum"]
    }

    fn check(&self, parameters: &[Arc<Parameter>]) -> Result<()> {
        if !(1..100).contains(&self.ns_steps) {
            bail!("ns_steps is {}; it must be from 1 to 99", self.ns_steps);
        }
        let mut others = Vec::new();
        for parameter in parameters {
            if parameter.var.rank() != 2 && !is_stack(&parameter.name, parameter.var.dims()) {
                others.push(&parameter.name);
            }
        }
        if !others.is_empty() {
            bail!(
                "Muon updates only matrices, which these are not: {}. Give it a `subset`, and them \
                 to another optimizer",
                list(others)
            );
        }
        for parameter in parameters {
            let device = parameter.var.device();
            check_bf16(device, "Muon iterates in", "use another optimizer")?;
        }
        Ok(())
    }

    fn moments(&self) -> &'static [&'static str] {
        &["momentum_buffer"]
    }

    fn is_elementwise(&self) -> bool {
        false
    }

    fn multiplies_matrices(&self) -> bool {
        true
    }

    fn update_scale(&self, shape: &[usize]) -> f64 {
        // A stack of experts has its matrices in the last two dimensions.
        let rows = shape[shape.len() - 2] as f64;
        let columns = shape[shape.len() - 1].max(1) as f64;
        if self.match_rms_adamw {
            0.2 * rows.max(columns).sqrt()
        } else {
            (rows / columns).max(1.0).sqrt()
        }
    }

    fn apply(&self, update: Update, _: &[Target]) -> Result<()> {
        kernels::optim::muon::muon(update, self.nesterov, self.ns_steps)
    }
}
