//! Mixed precision: half-precision weights with f32 masters, and loss scaling.
//!
//! Precision belongs to one [`MixedVarMap`]. Nothing is patched, and no other model is affected.

mod ledger;
mod scaler;
mod scaler_config;
mod stalled;

pub use crate::param::{MixedVarMap, Precision};
pub use scaler::{LossScaler, ScalerStatus};
pub use scaler_config::ScalerConfig;
pub use stalled::Stalled;
