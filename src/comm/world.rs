//! A rank's handle on its job.

use super::host::{self, ByMail};
use super::mail::{Kind, Mail};
use super::{Op, Pending, RankFailed, Transport};
use crate::kernels::device::{copy_of, copy_to};
use crate::kernels::{self, dense};
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// One process's place in a job of several, with its device and its connections to the others.
///
/// Calls that involve other ranks must be made by all of them, in the same order. When the last clone
/// and the last weight that uses it are dropped, a process waits for the others to end too.
#[derive(Clone)]
pub struct World {
    pub(super) shared: Arc<Shared>,
    pub(super) workers: usize,
}

pub(super) struct Shared {
    pub mail: Arc<Mail>,
    pub device: Device,
    /// Whether the other ranks are processes, and so may need this one until they end.
    pub lingers: bool,
    #[cfg(feature = "nccl")]
    pub nccl: Option<Arc<super::nccl::Nccl>>,
    pub transports: Mutex<HashMap<Vec<usize>, Arc<dyn Transport>>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let rank = self.mail.rank;
            self.mail.fail(RankFailed::new(rank, format!("rank {rank} panicked; see its own output")));
        }
        #[cfg(feature = "nccl")]
        self.nccl.iter().for_each(|nccl| nccl.drain());
        self.mail.say_farewell();
        // Rank 0 passes on the others' mail, and NCCL may still be sending what its kernels have let go of.
        if self.lingers {
            self.mail.linger();
        }
        #[cfg(feature = "nccl")]
        self.nccl.iter().for_each(|nccl| nccl.close());
    }
}

/// Some ranks, this one among them, and their transport.
#[derive(Clone)]
pub struct Team {
    pub world: World,
    /// Sorted.
    pub ranks: Vec<usize>,
    transport: Arc<dyn Transport>,
}

impl Team {
    /// This rank's index in `ranks`.
    pub fn place(&self) -> usize {
        self.ranks.partition_point(|&rank| rank < self.world.rank())
    }

    pub fn start(&self, ops: Vec<Op>, timed: bool) -> Result<Pending> {
        self.world.check()?;
        self.transport.start(ops, timed)
    }

    /// Puts the ops in the device's own order.
    pub fn run(&self, ops: Vec<Op>) -> Result<()> {
        self.start(ops, false)?.finish()
    }
}

impl World {
    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.shared.mail.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.shared.mail.size
    }

    /// The device to build this rank's model on.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// Arranges the ranks as replicas of a pipeline that has `workers` processes. The replicas of one
    /// worker have neighbouring ranks, since they exchange the most.
    pub fn with_workers(&self, workers: usize) -> Result<Self> {
        if workers == 0 || !self.size().is_multiple_of(workers) {
            bail!(
                "{} ranks cannot form pipelines of {workers} workers; start a multiple of that",
                self.size()
            );
        }
        Ok(Self { workers, ..self.clone() })
    }

    /// The processes in one pipeline: 1, unless [`with_workers`](Self::with_workers) said otherwise.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// The worker of a [`Schedule`](crate::pipeline::Schedule) that this rank is.
    pub fn worker(&self) -> usize {
        self.rank() / self.replicas()
    }

    /// The copies of the whole model, each of which takes a part of the batch.
    pub fn replicas(&self) -> usize {
        self.size() / self.workers
    }

    /// The copy that this rank belongs to.
    pub fn replica(&self) -> usize {
        self.rank() % self.replicas()
    }

    /// The mean of a float tensor over all ranks, in f32 on this rank's device. It does not wait for the device.
    pub fn mean(&self, tensor: &Tensor) -> Result<Tensor> {
        let own = kernels::check_supported(tensor, "World::mean: the tensor").and_then(|()| {
            copy_to(&dense(tensor)?, self.device())?.to_dtype(DType::F32)? / self.size() as f64
        });
        let own = self.agree("World::mean", own, |own| format!("the shape {:?}", own.dims()))?;
        self.sum("World::mean", &own)
    }

    /// Whether `flag` is set on any rank. It waits for their hosts, so it is a barrier too.
    pub fn any(&self, flag: bool) -> Result<bool> {
        self.meet("World::any", Ok(flag), |flags| Ok(flags.contains(&true)))
    }

    /// The sum over all ranks of a float tensor on this rank's device, on whose shape they have agreed.
    pub(crate) fn sum(&self, call: &str, tensor: &Tensor) -> Result<Tensor> {
        self.or_fail(call, || {
            let total = copy_of(&dense(tensor)?, self.device())?;
            self.everyone()?.run(vec![Op::Sum(total.clone())]).map(|()| total)
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.shared.mail.check()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    pub(crate) fn everyone(&self) -> Result<Team> {
        self.team((0..self.size()).collect())
    }

    /// The first time, all of `ranks` must call it.
    pub(crate) fn team(&self, ranks: Vec<usize>) -> Result<Team> {
        let mut known = self.shared.transports.lock().unwrap_or_else(PoisonError::into_inner);
        let transport = match known.get(&ranks) {
            Some(transport) => transport.clone(),
            None => known.entry(ranks.clone()).insert_entry(self.connect(&ranks)?).get().clone(),
        };
        Ok(Team { world: self.clone(), ranks, transport })
    }

    fn connect(&self, ranks: &[usize]) -> Result<Arc<dyn Transport>> {
        #[cfg(feature = "nccl")]
        if let Some(nccl) = self.shared.nccl.as_ref().filter(|_| ranks.len() > 1 || self.size() == 1) {
            return nccl.connect(ranks);
        }
        Ok(Arc::new(ByMail { mail: self.shared.mail.clone(), ranks: ranks.into() }))
    }

    /// Runs work that other ranks are waiting for. If it fails or panics, that ends the job.
    pub(crate) fn or_fail<R>(&self, call: &str, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let fail = |cause: &dyn std::fmt::Display| {
            if self.size() > 1 {
                let detail = format!("rank {} failed in {call}: {cause}", self.rank());
                self.shared.mail.fail(RankFailed::new(self.rank(), detail));
            }
        };
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
            Ok(result) => result.inspect_err(|error| fail(error)),
            Err(panic) => {
                fail(&crate::error::panic_message(&*panic));
                std::panic::resume_unwind(panic)
            }
        }
    }

    /// Every rank brings a value to `call`. Rank 0 `decide`s on them, and all get the result. An error that
    /// one brings, or that `decide` gives, is an error on all, after which the job can go on.
    pub(crate) fn meet<T: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        own: Result<T>,
        decide: impl FnOnce(Vec<T>) -> Result<R>,
    ) -> Result<R> {
        let mail = &self.shared.mail;
        self.check()?;
        if self.size() == 1 {
            return decide(vec![own?]);
        }
        let brought = encode(&(call, own.as_ref().map_err(ToString::to_string)))?;
        let answer = self.or_fail(call, || {
            if self.rank() != 0 {
                mail.send(0, Kind::Meeting, brought)?;
                // A little longer than rank 0 waits, since it knows who is missing.
                let grace = (mail.limit / 4).min(Duration::from_secs(5));
                return mail.receive(0, Kind::Meeting, call, mail.limit + grace);
            }
            let (started, mut all) = (Instant::now(), vec![brought]);
            for rank in 1..self.size() {
                all.push(mail.receive(
                    rank,
                    Kind::Meeting,
                    call,
                    mail.limit.saturating_sub(started.elapsed()),
                )?);
            }
            let answer = encode(&values_of(call, &all).and_then(decide).map_err(|error| error.to_string()))?;
            (1..self.size()).try_for_each(|rank| mail.send(rank, Kind::Meeting, answer.clone()))?;
            Ok(answer)
        })?;
        own?;
        decode::<std::result::Result<R, String>>(&answer)?.map_err(Error::Msg)
    }

    /// Passes on `own` if no rank has an error and all `describe` theirs alike.
    pub(crate) fn agree<T>(&self, call: &str, own: Result<T>, describe: impl Fn(&T) -> String) -> Result<T> {
        let (description, own) = match own {
            Ok(own) => (Ok(describe(&own)), Some(own)),
            Err(error) => (Err(error), None),
        };
        self.meet(call, description, |all| match all.iter().position(|other| *other != all[0]) {
            Some(rank) => bail!(
                "{call}: rank 0 has {}, and rank {rank} has {}; they must be the same",
                all[0],
                all[rank]
            ),
            None => Ok(()),
        })?;
        own.ok_or_else(|| Error::msg("a meeting passed over an error"))
    }

    /// Sends a value to one rank, without waiting for it.
    pub(crate) fn tell(&self, to: usize, value: &impl Serialize) -> Result<()> {
        self.shared.mail.send(to, Kind::Data, encode(value)?)
    }

    pub(crate) fn hear<T: DeserializeOwned>(&self, from: usize, call: &str) -> Result<T> {
        decode(&self.shared.mail.receive(from, Kind::Data, call, self.shared.mail.limit)?)
    }

    /// Sends a contiguous tensor on any device, by way of the hosts.
    pub(crate) fn tell_tensor(&self, to: usize, tensor: &Tensor) -> Result<()> {
        host::send(&self.shared.mail, tensor, to)
    }

    pub(crate) fn hear_tensor(&self, from: usize, target: &Tensor) -> Result<()> {
        host::receive(&self.shared.mail, target, from)
    }
}

fn values_of<T: DeserializeOwned>(call: &str, brought: &[Vec<u8>]) -> Result<Vec<T>> {
    let value = |(rank, bytes): (usize, &Vec<u8>)| match decode::<(String, std::result::Result<Value, String>)>(
        bytes,
    )? {
        (other, _) if other != call => {
            bail!(
                "rank 0 called {call} while rank {rank} called {other}; all ranks must make the same calls, in the same order"
            )
        }
        (_, Err(error)) => bail!("on rank {rank}: {error}"),
        (_, Ok(value)) => serde_json::from_value(value).map_err(unreadable),
    };
    brought.iter().enumerate().map(value).collect()
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::wrap)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(unreadable)
}

fn unreadable(cause: serde_json::Error) -> Error {
    Error::msg(format!(
        "another rank's message cannot be read ({cause}); all ranks must run the same program"
    ))
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "World(rank {} of {} on {})", self.rank(), self.size(), crate::device::name(self.device()))
    }
}
