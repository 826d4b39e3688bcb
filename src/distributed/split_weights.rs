//! Tests that ranks which hold different parts of one weight are not taken for its replicas.

use super::{DataParallel, DataParallelConfig, World, WorldConfig};
use crate::checkpoint;
use crate::optim::{AdamConfig, FusedAdam, FusedOptimizer};
use crate::param::{MixedVarMap, Precision};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::Optimizer;

fn matrix(first: f32) -> Result<Tensor> {
    Tensor::arange(first, first + 36.0, &Device::Cpu)?.reshape((3, 12))
}

/// A map with half of the matrix's columns.
fn half(full: &Tensor, index: usize) -> Result<MixedVarMap> {
    let vars = MixedVarMap::new(Precision::Bf16);
    vars.add_slice("w", full, 1, 6 * index..6 * index + 6).map(|()| vars)
}

fn on_ranks(size: usize, rank: impl Fn(World) -> Result<()> + Sync) -> Result<()> {
    let worlds = World::threads(size, WorldConfig::default().device("cpu"))?;
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(worlds.into_iter().map(|world| scope.spawn(|| rank(world))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })
}

fn rows(tensor: &Tensor) -> Result<Vec<Vec<f32>>> {
    tensor.to_dtype(DType::F32)?.to_vec2()
}

#[test]
fn a_split_weight_is_saved_whole_and_loaded_in_parts() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, config) =
        (folder.path().join("saved"), AdamConfig::new(1.0).betas(0.5, 0.5).weight_decay(0.0));
    on_ranks(4, |world| {
        let world = world.with_workers(2)?;
        let vars = half(&matrix(2.0)?, world.worker())?;
        let parallel = DataParallel::new(&world, &vars, DataParallelConfig::default())?;
        let mut optimizer = FusedAdam::for_vars(&vars, config.clone().shard_state(true))?;
        let (w, mut grads) = (vars.var("w")?, GradStore::default());
        grads.insert(&w, w.as_detached_tensor());
        optimizer.step(&parallel.average(grads)?)?;
        checkpoint::save(&path, &[("model", &vars), ("optimizer", &optimizer)])
    })?;
    let saved = candle_core::safetensors::load(&path, &Device::Cpu)?;
    assert_eq!(rows(&saved["model/weight/w"])?, rows(&matrix(1.0)?)?);
    assert_eq!(rows(&saved["optimizer/exp_avg/w"])?, rows(&(matrix(2.0)? * 0.5)?)?);

    let mut vars = half(&matrix(100.0)?, 1)?;
    let mut optimizer = FusedAdam::for_vars(&vars, config)?;
    checkpoint::load(&path, &mut [("model", &mut vars), ("optimizer", &mut optimizer)])?;
    let state = optimizer.param_state(&vars.var("w")?)?;
    assert_eq!(rows(&state.master)?, rows(&saved["model/master/w"].narrow(1, 6, 6)?)?);
    assert_eq!(rows(&state.moments["exp_avg"])?, rows(&saved["optimizer/exp_avg/w"].narrow(1, 6, 6)?)?);
    assert!(
        checkpoint::save(&path, &[("model", &vars)])
            .is_err_and(|error| error.to_string().contains("only a part"))
    );
    Ok(())
}

#[test]
fn replicas_must_hold_the_same_part() -> Result<()> {
    on_ranks(2, |world| {
        let outcome =
            DataParallel::new(&world, &half(&matrix(0.0)?, world.rank())?, DataParallelConfig::default());
        assert!(outcome.is_err_and(|error| error.to_string().contains("weights that rank 1 lacks")));
        Ok(())
    })
}
