//! The objectives of post-training. Each has the loss of TRL's trainer of the same name.

mod distillation;
mod dpo;
mod group;
mod grpo;
mod kto;
mod packing;
mod pairs;
mod reference;
mod reward;
mod sampling;

pub use distillation::Distillation;
pub use dpo::Dpo;
pub use group::Group;
pub use grpo::{Grpo, Sample};
pub use kto::{Kto, KtoRow};
pub use reward::RewardModel;
