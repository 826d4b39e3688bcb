//! Seeded random numbers.
//!
//! A draw is named by a [`Key`], from which the host or a kernel works out the numbers. The key
//! usually comes from the generator's position. Under recomputation it comes from a [`Tape`], and
//! in a captured step from [`LiveDraws`].

mod live;
mod tape;
mod tensors;

pub(crate) use live::LiveDraws;
pub(crate) use tape::{Tape, is_replaying};

use super::version;
use crate::kernels::elementwise::random::{Key, Stream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Seeded random numbers that are the same on every device, and whose position a checkpoint can
/// hold.
///
/// Each call is one draw, whatever its size, and depends only on the seed and the number of draws
/// before it. Clones share one position.
#[derive(Clone, Debug)]
pub struct Generator(Arc<Mutex<Position>>);

#[derive(Clone, Copy, Debug)]
struct Position {
    seed: u64,
    draws: u64,
    /// The replica is not saved, so that all replicas can share one saved position.
    replica: usize,
    /// When the generator was made, as [`version::now`] counts.
    made: usize,
}

impl Generator {
    /// A generator that has made no draw yet.
    pub fn new(seed: u64) -> Self {
        Self::for_replica(seed, 0)
    }

    /// A generator that draws other numbers for each replica of a distributed job.
    ///
    /// A checkpoint holds one seed and one position for all replicas, and so loads into any number
    /// of them. A pipeline's workers need different seeds, or they would draw the same numbers.
    pub fn for_replica(seed: u64, replica: usize) -> Self {
        let position = Position {
            seed,
            draws: 0,
            replica,
            made: version::now(),
        };
        Self(Arc::new(Mutex::new(position)))
    }

    /// Draws 64 random bits, which is enough to seed any other generator for one batch.
    pub fn next_u64(&self) -> u64 {
        self.next_stream().word(0)
    }

    /// Makes one draw, whose key the host knows.
    pub(crate) fn next_stream(&self) -> Stream {
        live::refuse_host_draw();
        let key = self.key();
        key.stream.branch(key.draw)
    }

    /// Makes one draw, whose numbers a kernel works out.
    pub(crate) fn key(&self) -> Key {
        tape::draw(self, || match live::draw(self) {
            Some(captured) => captured,
            None => self.advance(1),
        })
    }

    /// Moves the position on by `draws`, and returns the key of the first of them.
    fn advance(&self, draws: u64) -> Key {
        let mut position = self.lock();
        // Replica 0 draws what a single process does.
        let name = if position.replica == 0 {
            String::new()
        } else {
            format!("replica {}", position.replica)
        };
        let key = Key {
            stream: Stream::new(position.seed, &name),
            draw: position.draws,
            live: None,
        };
        position.draws = position.draws.wrapping_add(draws);
        key
    }

    /// The seed, and the number of draws so far.
    pub(crate) fn position(&self) -> (u64, u64) {
        let position = self.lock();
        (position.seed, position.draws)
    }

    /// Goes to a saved [`position`](Self::position).
    pub(crate) fn seek(&self, seed: u64, draws: u64) {
        let mut position = self.lock();
        position.seed = seed;
        position.draws = draws;
    }

    /// Whether the two are clones of one generator.
    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn lock(&self) -> MutexGuard<'_, Position> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
