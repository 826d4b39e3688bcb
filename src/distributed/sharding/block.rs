//! The part of a model whose sharded weights are gathered together.

use super::unit::Unit;
use crate::autograd::{StandIn, nest};
use crate::param::build_block;
use candle_core::{Result, Tensor};
use std::sync::Arc;

/// A part of a model whose weights are gathered together, such as one layer of a transformer.
///
/// In a map that [shards weights](crate::amp::MixedVarMap::shard_weights), each replica keeps only
/// some rows of the matrices that a block makes. The matrices are whole while the block runs,
/// forward or backward. In any other map a block only holds its module.
///
/// ```
/// # use candle_apex::amp::{MixedVarMap, Precision};
/// # use candle_apex::distributed::{Block, ShardConfig, World, WorldConfig};
/// # use candle_core::{Module, Tensor};
/// # let world = World::from_env(WorldConfig::default())?;
/// let vars = MixedVarMap::new(Precision::F32);
/// vars.shard_weights(&world, ShardConfig::default())?;
/// let block = Block::new(|| candle_apex::linear(2, 8, vars.var_builder(world.device())))?;
/// # let xs = Tensor::new(&[[1f32, 2.]], world.device())?;
/// let ys = block.forward(&[xs], |layer, xs| Ok(vec![layer.forward(&xs[0])?]))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Block<M> {
    module: M,
    /// `None` if the block has no sharded weight.
    unit: Option<Arc<Unit>>,
}

impl<M> Block<M> {
    /// Runs `build`, which takes the block's weights from a builder on this thread. Build blocks in
    /// the order in which they run, since each block prefetches the weights of the next.
    pub fn new(build: impl FnOnce() -> Result<M>) -> Result<Self> {
        let (module, weights) = build_block(build);
        Ok(Self {
            module: module?,
            unit: Unit::new(weights)?,
        })
    }

    /// Whether it has sharded weights, which each pass gathers from all replicas.
    pub fn is_sharded(&self) -> bool {
        self.unit.is_some()
    }

    /// Runs `forward` on the module and the inputs. All replicas must run the same blocks in the
    /// same order, and their backward passes too.
    ///
    /// Call [`recompute`](crate::autograd::recompute) within `forward`, so that one gather serves
    /// both the second run and the backward pass.
    pub fn forward(
        &self,
        inputs: &[Tensor],
        forward: impl FnOnce(&M, &[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let Some(unit) = &self.unit else {
            return forward(&self.module, inputs);
        };
        // The module computes with the whole weights, and their gradients go to this rank's shards.
        let mut stand_ins = Vec::new();
        for (parameter, sharded) in unit.weights() {
            stand_ins.push(StandIn {
                inner: sharded.whole.clone(),
                outer: parameter.var.as_tensor().clone(),
            });
        }
        let shared = unit.clone();
        unit.forward(|| {
            nest(
                inputs,
                |inputs| forward(&self.module, inputs),
                &stand_ins,
                move |pass| shared.backward(pass),
            )
        })
    }
}

impl<M: std::fmt::Debug> std::fmt::Debug for Block<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Block").field(&self.module).finish()
    }
}
