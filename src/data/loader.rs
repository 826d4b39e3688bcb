//! Makes batches on worker threads, ahead of the steps that take them.

use super::{Batch, Dataset, Request};
use crate::error::panic_message;
use candle_core::{Context, Result, bail};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::Scope;

/// The batches of a list of requests, in their order. Dropping it ends the threads.
pub struct Loader {
    /// The threads take the requests in turn, so they are read in turn too.
    threads: Vec<Receiver<Result<Batch>>>,
    taken: usize,
    /// A thread holds this lock for reading while it makes a batch.
    at_work: Arc<RwLock<()>>,
}

impl Loader {
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        dataset: &'scope dyn Dataset,
        requests: impl Iterator<Item = Request> + Clone + Send + 'scope,
        threads: usize,
    ) -> Self {
        let at_work = Arc::new(RwLock::new(()));
        let mut receivers = Vec::new();
        for thread in 0..threads {
            let (sender, receiver) = sync_channel(1);
            let own_requests = requests.clone().skip(thread).step_by(threads);
            let at_work = at_work.clone();
            scope.spawn(move || {
                for request in own_requests {
                    let working = at_work.read().unwrap_or_else(PoisonError::into_inner);
                    let batch = load(dataset, &request);
                    drop(working);
                    if sender.send(batch).is_err() {
                        break;
                    }
                }
            });
            receivers.push(receiver);
        }
        Self {
            threads: receivers,
            taken: 0,
            at_work,
        }
    }

    /// Runs `work` while no thread makes a batch. A data set may use the GPU, and a capture would
    /// record that work and not run it.
    pub fn paused<R>(&self, work: impl FnOnce() -> R) -> R {
        let _paused = self.at_work.write().unwrap_or_else(PoisonError::into_inner);
        work()
    }

    pub fn next_batch(&mut self) -> Result<Batch> {
        let thread = &self.threads[self.taken % self.threads.len()];
        self.taken += 1;
        thread
            .recv()
            .ok()
            .context("the loader has no more batches")?
    }
}

/// A panic becomes an error, so that the run is still saved.
fn load(dataset: &dyn Dataset, request: &Request) -> Result<Batch> {
    let batch = match catch_unwind(AssertUnwindSafe(|| dataset.batch(request))) {
        Ok(batch) => batch?,
        Err(panic) => bail!("the data set panicked: {}", panic_message(&*panic)),
    };
    if batch.rows() != request.rows.len() {
        bail!(
            "the data set gave a batch of {} rows for a request of {}; give a row for each of `request.indexes()`",
            batch.rows(),
            request.rows.len()
        );
    }
    Ok(batch)
}
