//! A training loop for any model, with checkpoints, exact resumes, evaluation and reports.
//!
//! [`Trainer`] is the entry. docs/trainer.md has a whole program.

mod checkpoints;
mod config;
mod evaluation;
mod health;
mod loss;
mod objective;
mod objectives;
mod pass;
mod plan;
mod replay;
mod report;
mod run;
mod stop;
mod trainer;
mod update;

pub use config::{Decay, TrainConfig};
pub use evaluation::evaluate;
pub use loss::{Loss, Metrics};
pub use objective::{Draw, Objective, evaluate_objective};
pub use objectives::{Distillation, Dpo, Group, Grpo, Kto, KtoRow, RewardModel, Sample};
pub use plan::Plan;
pub use report::{Evaluation, Event, Step};
pub use stop::StopRequest;
pub use trainer::{Outcome, Trainer};
