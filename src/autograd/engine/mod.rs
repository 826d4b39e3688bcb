//! The graph of a model, and the backward pass over it.
//!
//! Every op is a [`Node`] with a rule for its gradients. This crate's ops bring their own rules.
//! candle's ops are adopted: when an op of ours or a pass meets the result of one, it reads the ops
//! behind that result and makes a node for each from the table in `rules`. A [`Walk`] then runs
//! the nodes from the newest to the oldest, and sums the gradients on the way.

mod adopt;
mod graph;
mod math;
mod rule;
mod rules;
mod sum;
mod survey;
mod walk;

pub use adopt::edge_of;
pub use graph::{Edge, Node, Operation, OutputType};
pub use math::rounded;
pub use rule::{
    Backward, ImageBackward, PendingGrads, Rule, Sink, Wanted, image_rule, only, plain_rule,
};
pub use rules::{scatter_source, scatter_target};
pub use survey::{frontier, variables_of, variables_read_by_candle};
pub use walk::Walk;
