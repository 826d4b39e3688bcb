//! Training across processes and machines, one process for each GPU.
//!
//! ```
//! use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
//! use candle_apex::distributed::{DataParallel, DataParallelConfig, World, WorldConfig};
//! use candle_apex::optim::{AdamConfig, FusedAdam};
//! # use candle_core::{Module, Tensor};
//!
//! let world = World::from_env(WorldConfig::default())?;
//! let vars = MixedVarMap::new(Precision::F32);
//! let model = candle_apex::linear(8, 4, vars.var_builder(world.device()))?;
//! let mut parallel = DataParallel::new(&world, &vars, DataParallelConfig::default())?;
//! let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(1e-3).shard_state(true))?;
//! let mut scaler = LossScaler::for_vars(&vars)?;
//!
//! // Each rank takes its own part of the data, by `world.replica()`.
//! # let xs = Tensor::new(&[[1f32; 8]; 16], world.device())?;
//! # let ys = Tensor::new(&[1u32; 16], world.device())?;
//! let loss = candle_apex::loss::cross_entropy(&model.forward(&xs)?, &ys)?;
//! let grads = parallel.backward(&loss, &scaler)?;
//! scaler.step(&mut optimizer, &grads)?;
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! For a model that one GPU cannot hold,
//! [shard its weights](crate::amp::MixedVarMap::shard_weights),
//! [split its layers](crate::amp::MixedVarMap::split_layers), or use a
//! [pipeline](crate::pipeline::Pipeline::across). Checkpoints are saved and loaded as in one
//! process, but by all ranks together.

mod checkpoint;
mod data;
mod sharding;
mod tensor;

mod batch_sync;
mod collectives;
mod coordinator;
mod drift;
mod partition;
mod parts;
mod placement;
mod step;
mod trace;

pub use crate::comm::{Axis, RankFailed, World, WorldConfig};
pub use collectives::ProcessGroup;
pub use data::config::DataParallelConfig;
pub use data::parallel::DataParallel;
pub use sharding::ShardConfig;
pub use sharding::block::Block;
pub use tensor::{TensorParallel, is_split};
pub use trace::Trace;
