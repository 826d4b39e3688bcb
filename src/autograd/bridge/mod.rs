//! Lets candle's `loss.backward()` drive the engine.
//!
//! candle must call us with the gradient of each result of ours that it reaches, and must then take
//! each variable's gradient from us. So in candle's graph a result depends only on a token: a
//! scalar that stands for the set of variables behind it.
//!
//!   variables → inlet → token ─┐
//!   variables → inlet → token ─┴→ link → token → outlet → result → candle's later ops
//!
//! An outlet's backward seeds a walk. candle calls an inlet only after all outlets that depend on
//! its variables, so the inlet can then run the nodes behind those outlets. None of the graph in
//! between is in candle's, which therefore stays shallow however deep the model is.

mod outlet;
mod run;
mod token_op;
mod tokens;

pub use outlet::open_outlet;
