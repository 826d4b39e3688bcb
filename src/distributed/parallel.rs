use super::buckets::{self, Turns};
use super::members::{self, Members};
use super::reduction::{Reduction, Timing};
use crate::amp::{MixedVarMap, Placement};
use crate::autograd::{Pass, Sums};
use crate::comm::World;
use crate::kernels::clock::Mark;
use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, bail};
use serde_json::json;
use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

/// The settings of a [`DataParallel`], which are the same on all ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataParallelConfig {
    pub(super) bucket_bytes: usize,
    pub(super) reduce_in_f32: bool,
}

impl Default for DataParallelConfig {
    fn default() -> Self {
        Self { bucket_bytes: 25 << 20, reduce_in_f32: false }
    }
}

impl DataParallelConfig {
    setters! {
        /// The most that is averaged at once, unless one gradient is larger; 25 MiB by default.
        bucket_bytes: usize,
        /// Sends and sums gradients in f32, and not in their weights' dtype. For half weights that is twice the bytes.
        reduce_in_f32: bool,
    }
}

/// Keeps the replicas of a model alike, by averaging their gradients.
///
/// Every rank gets the same bits, so all take one decision on overflow and make the same step. A weight
/// that only some ranks used gets zeros from the others; one that none used gets no gradient.
///
/// In a world of several [workers](World::with_workers), each has its own part of the model. A name that
/// two of them have is one tied weight, whose gradients are added.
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
        let members = members::gather(world, vars.parameters(), format!("{config:?}"))?;
        let mut ids = HashSet::new();
        for Members { team, parameters } in &members {
            for parameter in parameters {
                parameter.placement.get_or_init(|| Placement { team: team.clone(), averaged: false.into() });
                ids.insert(parameter.var.id());
            }
        }
        Ok(Self { world: world.clone(), vars: vars.clone(), members, ids, config, sums: Sums::default() })
    }

    /// The gradients of the map's weights: those of `loss` and of what was [accumulated](Self::accumulate),
    /// averaged over the ranks.
    ///
    /// Gradients from this crate's layers are averaged while the pass goes on. candle gives those from its
    /// own ops only at the end.
    pub fn backward(&mut self, loss: &Tensor) -> Result<GradStore> {
        self.run(loss, None).map(|(grads, _)| grads)
    }

    /// Adds the gradients of `loss` to f32 sums on this rank, and sends nothing. Give a step's last
    /// micro-batch to [`backward`](Self::backward), and divide each loss by their number.
    ///
    /// If the pass fails midway, the sums so far are dropped.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        Pass::of_loss(loss, 1.0)?.run_into(&mut self.sums, |var| self.ids.contains(&var.id())).map(drop)
    }

    /// The average over the replicas of gradients that were computed some other way.
    pub fn average(&self, grads: &GradStore) -> Result<GradStore> {
        let mut averages = GradStore::default();
        self.reduce("DataParallel::average", grads, &mut averages, false).map(|_| averages)
    }

    /// [`backward`](Self::backward) that also measures when the pass and each bucket ran, as JSON in the
    /// Trace Event format, which Perfetto opens. It waits for the device.
    pub fn trace(&mut self, loss: &Tensor) -> Result<(GradStore, String)> {
        let (origin, mut pass_ended) = (Mark::now(self.world.device())?, None);
        let (grads, timings) = self.run(loss, Some(&mut pass_ended))?;
        let event = |name: &str, track: usize, bytes: usize, start: &Mark, end: &Mark| {
            let (start, end) = (start.seconds_since(&origin)? * 1e6, end.seconds_since(&origin)? * 1e6);
            Ok(
                json!({"name": name, "ph": "X", "pid": self.world.rank(), "tid": track, "ts": start, "dur": end - start, "args": {"bytes": bytes}}),
            )
        };
        let pass = pass_ended.iter().map(|end| event("backward", 1, 0, &origin, end));
        let events =
            pass.chain(timings.iter().map(|(bytes, start, end)| event("reduce", 2, *bytes, start, end)));
        Ok((
            grads,
            json!({"traceEvents": events.collect::<Result<Vec<_>>>()?, "displayTimeUnit": "ms"}).to_string(),
        ))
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

    /// It is timed if there is a place for the end of the pass.
    fn run(
        &mut self,
        loss: &Tensor,
        pass_ended: Option<&mut Option<Mark>>,
    ) -> Result<(GradStore, Vec<Timing>)> {
        const CALL: &str = "DataParallel::backward";
        let timed = pass_ended.is_some();
        let ready = self.check_complete().and_then(|()| {
            if self.world.workers() > 1 {
                bail!(
                    "{CALL}: the model is split over {} workers; run it with `Pipeline::across`",
                    self.world.workers()
                );
            }
            let pass = Pass::of_loss(loss, 1.0)?;
            let fused = pass.fused_variables().into_iter().filter(|id| self.ids.contains(id));
            let turns: Turns = fused.zip(0..).collect();
            let watched: HashSet<_> = turns.keys().copied().collect();
            Ok(((pass, watched), turns))
        });
        let ((pass, watched), buckets) =
            buckets::agree(&self.world, CALL, &self.members, &self.config, ready)?;

        let (mut sums, mut averages) = (std::mem::take(&mut self.sums), GradStore::default());
        let (rest, early) = self.world.or_fail(CALL, || {
            let early = Rc::new(RefCell::new(Reduction::new(buckets, watched.clone(), timed)));
            let (taker, accumulating) = (early.clone(), !sums.is_empty());
            let pass = pass.watch(
                watched,
                Box::new(move |var, terms| taker.borrow_mut().take(var, terms.into_iter().flatten())),
            );
            let rest = pass.run_into(&mut sums, |var| accumulating && self.ids.contains(&var.id()))?;
            if let Some(place) = pass_ended {
                *place = Some(Mark::now(self.world.device())?);
            }
            Ok((if accumulating { sums.into_store() } else { rest }, early.take().finish(&mut averages)?))
        })?;
        let late = self.reduce(CALL, &rest, &mut averages, timed)?;
        Ok((averages, early.into_iter().chain(late).collect()))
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
