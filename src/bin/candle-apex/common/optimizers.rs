//! The optimizers that the flags choose.

use super::args::{Algorithm, KeptState, RunArgs, is_in_a_block};
use candle_apex::amp::MixedVarMap;
use candle_apex::optim::*;
use candle_apex::train::Plan;
use candle_core::{Result, bail};

impl Algorithm {
    /// A learning rate that suits the algorithm, as a multiple of Adam's.
    pub fn lr_factor(self) -> f64 {
        match self {
            Self::Adam | Self::Muon => 1.0,
            Self::Lamb | Self::Adagrad => 20.0,
            Self::Sgd | Self::Novograd => 200.0,
        }
    }

    fn default_weight_decay(self) -> f64 {
        match self {
            Self::Adam | Self::Lamb | Self::Muon => 0.1,
            Self::Sgd => 1e-4,
            Self::Adagrad => 0.0,
            Self::Novograd => 1e-3,
        }
    }
}

/// Builds one optimizer, or for Muon two.
pub fn build(
    args: &RunArgs,
    plan: &Plan,
    vars: &MixedVarMap,
    shard_state: bool,
    has_adapters: bool,
) -> Result<Vec<Box<dyn FusedOptimizer>>> {
    let weight_decay = match args.weight_decay {
        Some(decay) => decay,
        None if has_adapters => 0.0,
        None => args.optimizer.default_weight_decay(),
    };
    let clip_norm = (args.clip_norm != 0.0).then_some(args.clip_norm);
    // The configs have these methods in common, but no trait, so this is a macro.
    macro_rules! with_shared_settings {
        ($config:expr) => {
            $config
                .weight_decay(weight_decay)
                .group(ParamGroup::norms_and_biases().weight_decay(0.0))
                .clip_norm(clip_norm)
                .schedule(plan.schedule.clone())
                .shard_state(shard_state)
                .keep_settings(true)
        };
    }

    let state = match args.adam_state {
        KeptState::F32 => AdamState::F32,
        KeptState::Remainder => AdamState::Remainder,
        KeptState::Stochastic => AdamState::Stochastic,
    };
    let uses_adam = matches!(args.optimizer, Algorithm::Adam | Algorithm::Muon);
    if state != AdamState::F32 && !uses_adam {
        bail!("--adam-state needs --optimizer adam or muon");
    }
    let lr = plan.lr;
    let adam = with_shared_settings!(AdamConfig::new(lr).state(state));

    let optimizer: Box<dyn FusedOptimizer> = match args.optimizer {
        Algorithm::Adam => Box::new(FusedAdam::for_vars(vars, adam)?),
        Algorithm::Lamb => {
            let config = LambConfig::new(lr);
            Box::new(FusedLamb::for_vars(vars, with_shared_settings!(config))?)
        }
        Algorithm::Sgd => {
            let config = SgdConfig::new(lr).momentum(0.9).nesterov(true);
            Box::new(FusedSgd::for_vars(vars, with_shared_settings!(config))?)
        }
        Algorithm::Adagrad => {
            let config = AdagradConfig::new(lr);
            Box::new(FusedAdagrad::for_vars(vars, with_shared_settings!(config))?)
        }
        Algorithm::Novograd => {
            let config = NovoGradConfig::new(lr).betas(0.9, 0.98);
            Box::new(FusedNovoGrad::for_vars(
                vars,
                with_shared_settings!(config),
            )?)
        }
        Algorithm::Muon => {
            let is_block_matrix = |name: &str| {
                // Experts are stacked, so their matrices have three dimensions and their biases two.
                let is_stacked = name.contains(".experts.") && !name.contains(".lora_");
                let rank = if is_stacked { 3 } else { 2 };
                is_in_a_block(name) && vars.var(name).is_ok_and(|var| var.rank() == rank)
            };
            let matrices = vars.subset(is_block_matrix);
            let others = vars.subset(|name| !is_block_matrix(name));
            let config = MuonConfig::new(lr).match_rms_adamw(true);
            let adam = FusedAdam::for_vars(&others, adam)?;
            let muon = FusedMuon::for_vars(&matrices, with_shared_settings!(config))?;
            return Ok(vec![Box::new(adam), Box::new(muon)]);
        }
    };
    Ok(vec![optimizer])
}
