//! Runs some work a second time as it ran the first, and checks that it did.

use super::depth::variables_of;
use crate::kernels::indices::with_equal;
use crate::kernels::l2norm::checksums;
use crate::kernels::{self, dense};
use crate::param::{Buffers, Snapshot};
use crate::random::Tape;
use candle_core::{Result, Tensor};

const DIFFERS: &str = "recomputed work gave other outputs the second time, so its gradients would be wrong. It must \
    not read a value or a weight that changes before backward, and must draw its random numbers from a Generator, on \
    its own thread";

pub struct Recording {
    tape: Tape,
    /// Of the first run's outputs.
    checksums: Option<Tensor>,
    /// The buffers that the work may update.
    buffers: Vec<Tensor>,
}

impl Recording {
    /// For work that drew `tape` and made `outputs`, all on one device, from `inputs` and `variables`.
    pub fn new(tape: Tape, inputs: &[Tensor], variables: &[Tensor], outputs: &[Tensor]) -> Result<Self> {
        // Work whose weights are all frozen is known only by the model that its inputs came from.
        let buffers = match variables {
            [] => Buffers::unclaimed(&variables_of(inputs)),
            _ => Buffers::near(variables),
        };
        Ok(Self { tape, checksums: checksums_of(outputs)?, buffers })
    }

    /// Runs `work` again, and gives its outputs to `then`. The host waits for the comparison only once `then` has
    /// queued its work, so a GPU stays busy.
    pub fn replay<R>(
        &self,
        work: impl FnOnce() -> Result<Vec<Tensor>>,
        then: impl FnOnce(&[Tensor]) -> Result<R>,
    ) -> Result<R> {
        let snapshot = Snapshot::of(&self.buffers)?;
        let outputs = self.tape.replay(work);
        snapshot.restore()?;
        let outputs = outputs?;
        match (&self.checksums, checksums_of(&outputs)?) {
            (Some(first), Some(second)) => with_equal(first, &second, DIFFERS, || then(&outputs)),
            _ => then(&outputs),
        }
    }
}

/// `None` while a step is captured: the run before the capture has been checked, and replays call no closure.
fn checksums_of(outputs: &[Tensor]) -> Result<Option<Tensor>> {
    let Some(device) = outputs.first().map(Tensor::device).filter(|_| !kernels::graph::is_capturing()) else {
        return Ok(None);
    };
    let floats = outputs.iter().filter(|output| {
        kernels::check_dtype(output.dtype(), "").is_ok()
            && kernels::device::same_queue(output.device(), device)
    });
    let floats = floats.map(dense).collect::<Result<Vec<_>>>()?;
    checksums(device, &floats)?.narrow(0, floats.len(), 1).map(Some)
}
