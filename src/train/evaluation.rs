//! The mean loss and metrics over a whole data set.

use super::config::TrainConfig;
use super::loss::{Loss, Metrics, Numbers};
use crate::autograd::no_grad;
use crate::data::loader::Loader;
use crate::data::{Batch, Dataset, Request};
use crate::distributed::World;
use candle_core::{Context, Result};

/// The mean of `loss` and of its metrics over all of `dataset`, under `no_grad`, as a
/// [`Trainer`](super::Trainer) with this config takes it. It serves before and after a run.
///
/// All ranks call it. The replicas take the batches in turn, and every target counts alike.
pub fn evaluate<L: Into<Loss>>(
    world: &World,
    config: &TrainConfig,
    dataset: &dyn Dataset,
    mut loss: impl FnMut(&Batch) -> Result<L>,
) -> Result<(f64, Metrics)> {
    evaluate_weighted(world, config, dataset, |batch| {
        Ok((loss(batch)?.into(), batch.count_targets()))
    })
}

/// [`evaluate`] for a `loss` that also gives the number of targets that it is the mean of.
pub fn evaluate_weighted(
    world: &World,
    config: &TrainConfig,
    dataset: &dyn Dataset,
    mut loss: impl FnMut(&Batch) -> Result<(Loss, usize)>,
) -> Result<(f64, Metrics)> {
    config.check(world.replicas())?;
    let items = dataset.len();
    // An evaluation takes no more rows at a time than training, so it needs no more memory.
    let rows = config.micro_batch_rows(world.replicas());
    let rounds = items.div_ceil(rows * world.replicas());
    let start_of = |round: usize| (round * world.replicas() + world.replica()) * rows;
    // Sharded weights need every replica in every round, so one that has no batch repeats the last item.
    let requests = (0..rounds).map(|round| {
        let start = start_of(round).min(items - 1);
        Request::for_evaluation(config.seed, start..items.min(start + rows), items)
    });
    let requests: Vec<_> = requests.collect();

    let mut total: Option<Numbers> = None;
    let mut targets = 0;
    std::thread::scope(|scope| {
        let mut loader = Loader::start(
            scope,
            dataset,
            requests.iter().cloned(),
            config.loader_threads,
        );
        for round in 0..rounds {
            let batch =
                loader
                    .next_batch()?
                    .place(world.device(), config.seed, round, world.replica())?;
            let (numbers, count) = no_grad(|| {
                let (loss, count) = loss(&batch)?;
                Result::Ok((loss.numbers()?, count))
            })?;
            let weight = if start_of(round) < items { count } else { 0 };
            total = Some(numbers.times(weight as f64)?.add_to(total.take())?);
            targets += weight;
        }
        Result::Ok(())
    })?;
    let total = total.context("the data set to evaluate on is empty")?;
    let share = world.weight_of(targets)? / targets.max(1) as f64;
    total.times(share)?.mean(world)?.read()
}
