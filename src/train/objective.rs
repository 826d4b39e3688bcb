//! Training on a list of examples, with a loss that may first run the model on each step's.

use super::config::TrainConfig;
use super::evaluation::evaluate_weighted;
use super::loss::{Loss, Metrics};
use super::trainer::{Outcome, Trainer};
use crate::autograd::no_grad;
use crate::data::{Batch, Dataset, Request};
use crate::distributed::World;
use candle_core::{Device, Result, Tensor, bail};
use std::cell::RefCell;

/// A way to learn from examples, such as [`Dpo`](super::Dpo) or [`Grpo`](super::Grpo).
///
/// Each step has two phases. [`prepare`](Self::prepare) makes a row of each of the step's examples,
/// and may sample from the model. [`loss`](Self::loss) then takes those rows in micro-batches. A run
/// resumes exactly if the two depend only on their arguments and on the weights.
pub trait Objective {
    /// What it learns from.
    type Example;
    /// What the loss needs of one example.
    type Row;

    /// A text that changes with the objective's settings and with the examples. A run refuses to
    /// resume under another.
    fn describe(&self, examples: &[Self::Example]) -> String;

    /// Makes a row for each of the drawn examples, under `no_grad`. All ranks call it, once a step.
    /// If it fails on any, the run is saved and ends.
    fn prepare(&self, draw: &Draw<Self::Example>) -> Result<Vec<Self::Row>>;

    /// The number of terms that a row gives the loss's mean.
    fn targets(&self, _row: &Self::Row) -> usize {
        1
    }

    /// The mean loss of some rows.
    fn loss(&self, rows: &[Self::Row]) -> Result<Loss>;
}

/// The examples that one replica has in a step, or in a round of an evaluation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Draw<'a, E> {
    /// The whole list of examples.
    pub all: &'a [E],
    /// The index of each drawn example in that list.
    pub indexes: Vec<usize>,
    /// A seed for each drawn example. It depends only on the run's seed and on the example's place
    /// in the run.
    pub seeds: Vec<u64>,
    /// The most rows that the model is given at a time.
    pub micro_batch_rows: usize,
    /// The job.
    pub world: &'a World,
}

impl<'a, E> Draw<'a, E> {
    /// The drawn examples.
    pub fn examples(&self) -> impl Iterator<Item = &'a E> {
        self.indexes.iter().map(|&index| &self.all[index])
    }
}

impl<'a> Trainer<'a> {
    /// Trains on `examples`, of which a batch has `batch_size`. Steps are not captured.
    ///
    /// The dropout of any [adapters](Self::lora) is on for the loss, and off for the preparation.
    pub fn fit_objective<O: Objective>(
        self,
        objective: &O,
        examples: &[O::Example],
    ) -> Result<Outcome> {
        let world = self.world;
        let config = self.config.clone();
        let lora = self.lora.clone();
        let step_rows = RefCell::new(Vec::new());

        let prepare = |drawn: &Batch| {
            if let Some(lora) = &lora {
                lora.eval();
            }
            let rows = prepare_rows(world, &config, objective, examples, drawn)?;
            let targets = rows.iter().map(|row| objective.targets(row)).collect();
            step_rows.replace(rows);
            drawn.clone().with_targets_by_row(targets)
        };
        let mut loss = |batch: &Batch| {
            if let Some(lora) = &lora {
                lora.train(&batch.generator());
            }
            objective.loss(&step_rows.borrow()[batch.row_range()])
        };
        let dataset = Indexes {
            len: examples.len(),
            description: objective.describe(examples),
        };
        let captures = false;
        let outcome = self.fit_loss(&dataset, Some(&prepare), &mut loss, captures);
        if let Some(lora) = &lora {
            lora.eval();
        }
        outcome
    }

    /// [`evaluate`](Self::evaluate) for an objective. Call [`lora`](Self::lora) first, so that the
    /// adapters' dropout is off for it.
    pub fn evaluate_objective<O: Objective>(
        mut self,
        objective: &'a O,
        examples: &'a [O::Example],
    ) -> Self {
        let world = self.world;
        let lora = self.lora.clone();
        self.evaluate = Some(Box::new(move |config| {
            if let Some(lora) = &lora {
                lora.eval();
            }
            evaluate_objective(world, config, objective, examples)
        }));
        self
    }
}

/// [`evaluate`](super::evaluate) for an objective. Any sampling has the same seeds in each call.
pub fn evaluate_objective<O: Objective>(
    world: &World,
    config: &TrainConfig,
    objective: &O,
    examples: &[O::Example],
) -> Result<(f64, Metrics)> {
    let dataset = Indexes {
        len: examples.len(),
        description: String::new(),
    };
    evaluate_weighted(world, config, &dataset, |drawn| {
        let rows = prepare_rows(world, config, objective, examples, drawn)?;
        let targets = rows.iter().map(|row| objective.targets(row)).sum();
        Ok((objective.loss(&rows)?, targets))
    })
}

/// The rows for a batch of [`Indexes`]. If it fails on one rank, it fails on all.
fn prepare_rows<O: Objective>(
    world: &World,
    config: &TrainConfig,
    objective: &O,
    examples: &[O::Example],
    drawn: &Batch,
) -> Result<Vec<O::Row>> {
    let indexes: Vec<i64> = drawn[0].to_vec1()?;
    let seeds: Vec<i64> = drawn[1].to_vec1()?;
    let draw = Draw {
        all: examples,
        indexes: indexes.into_iter().map(|index| index as usize).collect(),
        seeds: seeds.into_iter().map(i64::cast_unsigned).collect(),
        micro_batch_rows: config.micro_batch_rows(world.replicas()),
        world,
    };
    let own = no_grad(|| objective.prepare(&draw)).map(|rows| (rows, ()));
    let (rows, ()) = world.all_reduce_object_with("Objective::prepare", own, |_| Ok(()))?;
    if rows.len() != drawn.rows() {
        bail!(
            "Objective::prepare gave {} rows for {} examples; give one for each",
            rows.len(),
            drawn.rows()
        );
    }
    Ok(rows)
}

/// A data set whose batches have each row's index into a list of examples, and its seed.
struct Indexes {
    len: usize,
    description: String,
}

impl Dataset for Indexes {
    fn len(&self) -> usize {
        self.len
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn batch(&self, request: &Request) -> Result<Batch> {
        let indexes = request.indexes().into_iter().map(|index| index as i64);
        let rows = 0..request.rows.len();
        let seeds = rows.map(|row| request.generator(row).next_u64().cast_signed());
        Batch::new([
            Tensor::from_iter(indexes, &Device::Cpu)?,
            Tensor::from_iter(seeds, &Device::Cpu)?,
        ])
    }
}
