//! The optimizers' updates, and the values that steer a step.
//!
//! The rules name an element's values as the papers do: `g` is the gradient, `p` the parameter, `m`
//! and `v` the first and second moments, and `u` the direction of the update. `c` holds the step's
//! [`Coefficients`](step::Coefficients).

pub mod adagrad;
pub mod adam;
pub mod control;
pub mod cpu_state;
pub mod cpu_update;
pub mod ema;
pub mod lamb;
pub mod muon;
pub mod novograd;
pub mod remainder;
pub mod scaler;
pub mod sgd;
pub mod step;
