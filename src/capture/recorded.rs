//! Work that has been captured as a CUDA graph, with the buffers and draws that a replay needs.

use crate::kernels::runtime::capture::{self, Graph};
use crate::kernels::runtime::device::overwrite;
use crate::optim::FusedOptimizer;
use crate::state::random::LiveDraws;
use candle_core::{Result, Tensor};

/// A graph that reads a batch from tensors of its own, and writes one result.
pub struct Recorded {
    graph: Graph,
    draws: LiveDraws,
    inputs: Vec<Tensor>,
    output: Tensor,
}

impl Recorded {
    /// Records `work` on `inputs` without running it. Its result will be copied to `output`.
    ///
    /// `unwatched` lists tensors whose end the graph need not watch for, since they outlive it or
    /// it does not use them.
    pub fn new(
        inputs: Vec<Tensor>,
        output: Tensor,
        unwatched: &[Tensor],
        work: impl FnOnce(&[Tensor]) -> Result<Tensor>,
    ) -> Result<Self> {
        let device = output.device();
        let record = || capture::capture(device, unwatched, || overwrite(&output, &work(&inputs)?));
        let (graph, draws) = LiveDraws::collect(device, record)?;
        Ok(Self {
            graph,
            draws,
            inputs,
            output,
        })
    }

    /// Queues the work on a batch of contiguous tensors. The next replay overwrites the result.
    pub fn replay(&self, batch: &[Tensor]) -> Result<&Tensor> {
        for (input, tensor) in self.inputs.iter().zip(batch) {
            overwrite(input, tensor)?;
        }
        self.draws.advance()?;
        self.graph.launch()?;
        Ok(&self.output)
    }

    /// Whether a tensor that the graph uses has been freed. It must then not be replayed.
    pub fn is_stale(&self) -> Result<bool> {
        self.graph.is_stale()
    }

    /// Reports an index that was out of range in a replay that has ended.
    pub fn take_fault(&mut self) -> Result<()> {
        self.graph.take_fault()
    }
}

/// What a captured step takes for granted about an optimizer's weights.
#[derive(Default, PartialEq)]
pub struct WeightSetup {
    /// Whether each parameter is frozen.
    frozen: Vec<bool>,
    /// How often masters have been replaced, as a later optimizer of another format does.
    masters_replaced: usize,
}

impl WeightSetup {
    /// It also does the host's part of the optimizer's step, which a replay leaves out.
    pub fn prepare(optimizer: &mut dyn FusedOptimizer) -> Result<Self> {
        let frozen = optimizer.core_mut().get_ready()?;
        let weights = optimizer.core().weights();
        Ok(Self {
            frozen,
            masters_replaced: weights.map(|weight| weight.times_reformed()).sum(),
        })
    }
}
