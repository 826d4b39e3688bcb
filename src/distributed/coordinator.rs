//! How optimizers, scalers and checkpoints reach the other ranks: through a parameter's placement.

use super::checkpoint::{gather, load};
use super::placement::{Job, Placement};
use super::{partition, step};
use crate::comm::World;
use crate::param::parts::Part;
use crate::param::{Coordinator, Findings, Parameter, Partition, StepPlan, Write};
use crate::state::{Restorer, Saver};
use candle_core::{Result, Tensor};
use std::sync::Arc;

impl Placement {
    fn world(&self) -> &World {
        &self.group.world
    }
}

impl Coordinator for Placement {
    fn replica(&self) -> usize {
        self.world().replica()
    }

    fn check(&self) -> Result<()> {
        self.world().device().synchronize()?;
        self.world().check()
    }

    fn abort(&self, call: &str, cause: &str) {
        self.world().fail(call, cause);
    }

    fn splits_model(&self) -> bool {
        self.world().workers() > 1 || self.job.splits_weights
    }

    fn shards_master(&self) -> bool {
        self.progress().is_state_sharded
    }

    fn partition(
        &self,
        parameters: &[Arc<Parameter>],
        elementwise: bool,
    ) -> Result<Vec<Partition>> {
        Ok(partition::shard_state(parameters, elementwise))
    }

    fn begin_step(&self, plan: Result<&StepPlan>) -> Result<Option<bool>> {
        step::begin(self.world(), plan).map(Some)
    }

    /// With a split model the ranks' sums are added up, so only one replica counts each gradient.
    fn counts_in_norm(&self, parameter: &Parameter) -> bool {
        !self.splits_model()
            || Self::of(parameter).is_none_or(|placement| placement.group.rank() == 0)
    }

    fn total_squares(&self, squares: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if self.splits_model() {
            step::add_over_ranks(self.world(), &squares)
        } else {
            Ok(squares)
        }
    }

    fn end_step(&self, plan: &StepPlan) -> Result<()> {
        step::end(plan)
    }

    fn share_weights(&self, weights: &[(&Parameter, &Partition)]) -> Result<()> {
        step::share_weights(weights)
    }

    fn syncs_batch_norm(&self) -> bool {
        self.job.batch_sync.is_some()
    }

    fn sum_over_replicas(
        &self,
        what: &str,
        sums: &Tensor,
        count: usize,
    ) -> Result<(Tensor, usize)> {
        match &self.job.batch_sync {
            Some(batch_sync) => batch_sync.sum(what, sums, count),
            None => Ok((sums.clone(), count)),
        }
    }

    fn agree(&self, call: &str, own: Result<Findings>) -> Result<Findings> {
        load::agree(self.world(), call, own)
    }

    fn gather(&self, own: Result<Saver>, write: &mut Write) -> Result<()> {
        gather::save(self.world(), own, write)
    }
}

/// As a part of a checkpoint, a world saves nothing. It only makes the ranks save and load
/// together.
impl Part for World {
    fn coordinator(&self) -> Option<Arc<dyn Coordinator>> {
        // The group of all ranks exists from the start, or needs no other rank to be made.
        let group = self.all_ranks().ok()?;
        if self.size() == 1 {
            return None;
        }
        Some(Arc::new(Placement::new(group, Job::default())))
    }

    fn save(&self, _: &mut Saver) -> Result<()> {
        Ok(())
    }

    fn restore<'a>(&'a mut self, _: &mut Restorer<'a>) -> Result<()> {
        Ok(())
    }
}
