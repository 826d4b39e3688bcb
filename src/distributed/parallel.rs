use super::buckets::{self, ReadyOrder};
use super::members::{self, Members};
use super::reduction::{Reduction, Timing};
use super::trace::Trace;
use crate::amp::{LossScaler, MixedVarMap, Placement};
use crate::autograd::{Pass, Sums};
use crate::comm::World;
use crate::kernels::clock::Mark;
use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, bail};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;

/// The settings of a [`DataParallel`], which are the same on all ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataParallelConfig {
    pub(super) bucket_bytes: usize,
    pub(super) reduce_in_f32: bool,
    pub(super) tied: BTreeSet<String>,
}

impl Default for DataParallelConfig {
    fn default() -> Self {
        Self { bucket_bytes: 25 << 20, reduce_in_f32: false, tied: BTreeSet::new() }
    }
}

impl DataParallelConfig {
    setters! {
        /// The most that is averaged at once, unless one gradient is larger; 25 MiB by default.
        bucket_bytes: usize,
        /// Sends and sums gradients in f32, and not in their weights' dtype. For half weights that is twice the bytes.
        reduce_in_f32: bool,
    }

    /// Lets several workers of a pipeline have `name`, as one weight whose gradients are added. Any other
    /// name that two have is an error.
    #[must_use]
    pub fn tie(mut self, name: &str) -> Self {
        self.tied.insert(name.into());
        self
    }
}

/// Keeps the replicas of a model alike, by averaging their gradients.
///
/// Every rank gets the same bits, so all take one decision on overflow and make the same step. A weight
/// that only some ranks used gets zeros from the others; one that none used gets no gradient.
///
/// In a world of several [workers](World::with_workers), each has its own part of the model, under names
/// that no other has unless the config [ties](DataParallelConfig::tie) them.
pub struct DataParallel {
    world: World,
    vars: MixedVarMap,
    members: Vec<Members>,
    ids: HashSet<TensorId>,
    config: DataParallelConfig,
    sums: Sums,
}

impl DataParallel {
    /// Checks that the ranks have built the same model on the world's device, and gives all rank 0's weights.
    pub fn new(world: &World, vars: &MixedVarMap, config: DataParallelConfig) -> Result<Self> {
        let members = members::gather(world, vars.parameters(), &config)?;
        let mut ids = HashSet::new();
        for Members { group, parameters } in &members {
            for parameter in parameters {
                parameter
                    .placement
                    .get_or_init(|| Placement { group: group.clone(), averaged: false.into() });
                ids.insert(parameter.var.id());
            }
        }
        Ok(Self { world: world.clone(), vars: vars.clone(), members, ids, config, sums: Sums::default() })
    }

    /// The gradients of the map's weights: those of `loss` as `scaler` scales it and of what was
    /// [accumulated](Self::accumulate), averaged over the ranks.
    ///
    /// Gradients from this crate's layers are averaged while the pass goes on. candle gives those from its
    /// own ops only at the end.
    pub fn backward(&mut self, loss: &Tensor, scaler: &LossScaler) -> Result<GradStore> {
        self.run(loss, scaler, false).map(|(grads, ..)| grads)
    }

    /// Adds the gradients of `loss`, as `scaler` scales it, to f32 sums on this rank, and sends nothing. Give
    /// a step's last micro-batch to [`backward`](Self::backward), and divide each loss by their number.
    ///
    /// If the pass fails midway, the sums so far are dropped.
    pub fn accumulate(&mut self, loss: &Tensor, scaler: &LossScaler) -> Result<()> {
        let pass = Pass::of_loss(&scaler.scale(loss)?, 1.0)?;
        pass.run_into(&mut self.sums, |var| self.ids.contains(&var.id())).map(drop)
    }

    /// Drops what this rank has accumulated, to begin a step again.
    pub fn discard(&mut self) {
        self.sums = Sums::default();
    }

    /// Turns gradients that were computed some other way into their average over the replicas.
    pub fn average(&self, grads: GradStore) -> Result<GradStore> {
        let mut averages = GradStore::default();
        self.reduce("DataParallel::average", &grads, &mut averages, false).map(|_| averages)
    }

    /// [`backward`](Self::backward) that also measures when the pass and each bucket ran. It waits for the device.
    pub fn trace(&mut self, loss: &Tensor, scaler: &LossScaler) -> Result<(GradStore, Trace)> {
        let origin = Mark::now(self.world.device())?;
        let (grads, pass_end, buckets) = self.run(loss, scaler, true)?;
        Ok((grads, Trace::new(self.world.rank(), &origin, pass_end.as_ref().unwrap_or(&origin), &buckets)?))
    }

    pub(crate) fn world(&self) -> &World {
        &self.world
    }

    fn check_complete(&self) -> Result<()> {
        match self.vars.len() - self.ids.len() {
            0 => Ok(()),
            added => bail!(
                "{added} weights were added to the MixedVarMap after its DataParallel was made; make that after the whole model"
            ),
        }
    }

    /// With the gradients come, if it is `timed`, the end of the pass and the buckets' times.
    fn run(
        &mut self,
        loss: &Tensor,
        scaler: &LossScaler,
        timed: bool,
    ) -> Result<(GradStore, Option<Mark>, Vec<Timing>)> {
        const CALL: &str = "DataParallel::backward";
        let ready = self.check_complete().and_then(|()| {
            if self.world.workers() > 1 {
                bail!(
                    "{CALL}: the model is split over {} workers; run it with `Pipeline::across`",
                    self.world.workers()
                );
            }
            let pass = Pass::of_loss(&scaler.scale(loss)?, 1.0)?;
            let fused = pass.fused_variables().into_iter().filter(|id| self.ids.contains(id));
            let ready_order: ReadyOrder = fused.zip(0..).collect();
            let watched: HashSet<_> = ready_order.keys().copied().collect();
            Ok(((pass, watched), ready_order))
        });
        let ((pass, watched), buckets) =
            buckets::agree(&self.world, CALL, &self.members, &self.config, ready)?;

        let (mut sums, mut averages) = (std::mem::take(&mut self.sums), GradStore::default());
        let (rest, pass_end, early) = self.world.or_fail(CALL, || {
            let early = Rc::new(RefCell::new(Reduction::new(buckets, watched.clone(), timed)));
            let (taker, accumulating) = (early.clone(), !sums.is_empty());
            let pass = pass.watch(
                watched,
                Box::new(move |var, terms| taker.borrow_mut().take(var, terms.into_iter().flatten())),
            );
            let rest = pass.run_into(&mut sums, |var| accumulating && self.ids.contains(&var.id()))?;
            let pass_end = timed.then(|| Mark::now(self.world.device())).transpose()?;
            let rest = if accumulating { sums.into_store() } else { rest };
            Ok((rest, pass_end, early.take().finish(&mut averages)?))
        })?;
        let late = self.reduce(CALL, &rest, &mut averages, timed)?;
        Ok((averages, pass_end, early.into_iter().chain(late).collect()))
    }

    /// Adds the average of `grads` to `averages`.
    fn reduce(
        &self,
        call: &str,
        grads: &GradStore,
        averages: &mut GradStore,
        timed: bool,
    ) -> Result<Vec<Timing>> {
        let given = self.ids.iter().filter(|&&id| grads.get_id(id).is_some()).map(|&id| (id, 0));
        let ready = self.check_complete().map(|()| ((), given.collect()));
        let ((), buckets) = buckets::agree(&self.world, call, &self.members, &self.config, ready)?;
        let own = buckets.iter().flat_map(|bucket| &bucket.parameters);
        let own = Vec::from_iter(
            own.filter_map(|(parameter, _)| Some((parameter.var.clone(), grads.get(&parameter.var)?))),
        );
        self.world.or_fail(call, || {
            let mut reduction = Reduction::new(buckets, own.iter().map(|(var, _)| var.id()).collect(), timed);
            own.into_iter().try_for_each(|(var, grad)| reduction.take(&var, [grad.clone()]))?;
            reduction.finish(averages)
        })
    }
}

impl std::fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DataParallel")
            .field("world", &self.world)
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
