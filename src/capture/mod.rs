//! Captures a training step as a CUDA graph. Its public path is `candle_apex::graph`.

mod pass;
mod recorded;

pub use pass::CapturedPass;
pub(crate) use recorded::{Recorded, WeightSetup};

use crate::amp::LossScaler;
use crate::kernels::dense;
use crate::kernels::layout::copies::copy_to;
use crate::kernels::runtime::capture;
use crate::kernels::runtime::device::{copy_of, same_queue};
use crate::optim::FusedOptimizer;
use crate::state::Layout;
use crate::{device, error};
use candle_core::{DType, Device, Result, Tensor, bail};

/// Graphs are few, since each has the memory of a step's activations to itself.
const MAX_GRAPHS: usize = 4;

/// A capture is tried several times, since another thread spoils it by dropping a device or by
/// waiting for the whole GPU.
const MAX_ATTEMPTS: usize = 4;

type LossFn<'a> = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + 'a>;

/// Forward, backward and the optimizer's step, recorded once and then replayed with one launch.
///
/// It gives the bits that the plain loop gives. New batches, a changed learning rate, loss scaling,
/// dropout and freezing all work. The first batch of a shape runs plainly and the second is
/// captured, for up to four shapes. Further shapes, and everything on the CPU, run plainly.
///
/// A replay does not call the closure. So the closure's result must depend only on its inputs and
/// on tensors that it holds, and it must neither read a tensor back nor keep a new one each time.
/// To change a value, use `Var::set`. If a tensor that a graph reads is dropped, as when a cache
/// grows, the shape is captured anew.
///
/// Other threads must not use the same [`Device`] meanwhile, or their work would be captured too:
/// open another for them. The model, the optimizer and the scaler are on one device, opened with
/// [`device::open`].
///
/// ```
/// # use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
/// # use candle_apex::optim::{AdamConfig, FusedAdam};
/// # use candle_apex::{graph::CapturedStep, loss::cross_entropy};
/// # use candle_core::{Device, Module, Tensor};
/// # let vars = MixedVarMap::new(Precision::F32);
/// # let model = candle_apex::linear(2, 2, vars.var_builder(&Device::Cpu))?;
/// # let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(1e-3))?;
/// # let mut scaler = LossScaler::for_vars(&vars)?;
/// # let xs = Tensor::new(&[[1f32, 2.]], &Device::Cpu)?;
/// # let batches = [[xs, Tensor::new(&[1u32], &Device::Cpu)?]];
/// let mut step = CapturedStep::new(&mut optimizer, &mut scaler, |batch| {
///     cross_entropy(&model.forward(&batch[0])?, &batch[1])
/// })?;
/// for batch in batches {
///     step.set_learning_rate(1e-3);
///     let loss = step.run(&batch)?;
/// }
/// step.wait()?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct CapturedStep<'a> {
    /// This field is dropped first, so that replays end before the borrows in `plain` do.
    shapes: Vec<ForShape>,
    /// The state of the weights when the graphs were captured.
    weights: WeightSetup,
    /// The shape that the closure last ran on, and so the one for which its own caches are ready.
    last_run: Vec<Layout>,
    plain: PlainStep<'a>,
    device: Device,
}

/// The optimizer and scaler are borrowed while the graphs live, so that nothing else steps them.
struct PlainStep<'a> {
    optimizer: &'a mut dyn FusedOptimizer,
    scaler: &'a mut LossScaler,
    loss: LossFn<'a>,
}

/// The graph and its buffers for batches of one shape.
struct ForShape {
    layouts: Vec<Layout>,
    /// `None` until the shape's second batch.
    captured: Option<Recorded>,
    /// How often its capture has been tried.
    attempts: usize,
    /// The graph reads the batch from these tensors.
    inputs: Vec<Tensor>,
    /// The graph writes the loss to this tensor.
    loss: Tensor,
}

impl PlainStep<'_> {
    fn run(&mut self, inputs: &[Tensor], is_recorded: bool) -> Result<Tensor> {
        let loss = (self.loss)(inputs)?;
        let grads = self.scaler.backward(&loss)?;
        self.scaler.advance(&mut [self.optimizer], &grads)?;
        // Looking for a stall may read from the device, which a recording cannot.
        if !is_recorded {
            self.scaler.check_stall(&[self.optimizer], &grads)?;
        }
        loss.detach().to_dtype(DType::F32)?.reshape(())
    }
}

impl<'a> CapturedStep<'a> {
    /// `loss` takes a batch's tensors and gives its loss, unscaled.
    pub fn new(
        optimizer: &'a mut dyn FusedOptimizer,
        scaler: &'a mut LossScaler,
        loss: impl Fn(&[Tensor]) -> Result<Tensor> + 'a,
    ) -> Result<Self> {
        let device = scaler.device().clone();
        for weight in optimizer.core().weights() {
            weight.refuse_split("CapturedStep", "run plain steps")?;
        }
        for other in optimizer.core().devices() {
            if !same_queue(other, &device) {
                bail!(
                    "CapturedStep: the scaler is on {} and a weight on another stream, of {}; a \
                     captured step runs on one",
                    device::name(&device),
                    device::name(other)
                );
            }
        }
        if device.is_cuda() && !capture::is_supported(&device) {
            error::report(
                "note",
                "steps run plainly, since capturing them needs a driver for CUDA 12.4 or newer",
            );
        }
        Ok(Self {
            shapes: Vec::new(),
            weights: WeightSetup::default(),
            last_run: Vec::new(),
            plain: PlainStep {
                optimizer,
                scaler,
                loss: Box::new(loss),
            },
            device,
        })
    }

    /// Queues one step on a batch, whose tensors may be on any device, and returns its loss in f32.
    ///
    /// # Errors
    /// A step that cannot be captured runs plainly three more times, and is then refused with the
    /// reason.
    ///
    /// A replay cannot stop at a token or target that is out of range. It puts NaN in its place,
    /// which skips the step once it reaches a gradient. A later call of `run` or of
    /// [`wait`](Self::wait) then returns the error, and does nothing else.
    pub fn run(&mut self, batch: &[Tensor]) -> Result<Tensor> {
        let mut on_device = Vec::new();
        for tensor in batch {
            on_device.push(copy_to(&dense(tensor)?, &self.device)?);
        }
        let batch = &on_device[..];
        if !capture::is_supported(&self.device) {
            return self.plain.run(batch, false);
        }

        let _claim = self.plain.optimizer.core().storages.write();
        self.take_faults()?;
        // A replay keeps no gradients, and the error for a stall needs them to name the weights.
        if self.plain.scaler.has_stalled() {
            return self.run_plainly(batch);
        }
        self.drop_outdated_graphs(batch)?;
        match self.find_shape(batch) {
            Some(index) if self.shapes[index].captured.is_some() => self.replay(index, batch),
            Some(index) => self.capture_and_run(index, batch),
            None if self.shapes.len() == MAX_GRAPHS => self.run_plainly(batch),
            None => self.add_shape(batch),
        }
    }

    fn find_shape(&self, batch: &[Tensor]) -> Option<usize> {
        let layouts = layouts_of(batch);
        self.shapes
            .iter()
            .position(|shape| shape.layouts == layouts)
    }

    fn run_plainly(&mut self, batch: &[Tensor]) -> Result<Tensor> {
        self.last_run = layouts_of(batch);
        self.plain.run(batch, false)
    }

    /// A plain step that also prepares what a capture of it will need.
    fn rehearse(&mut self, batch: &[Tensor]) -> Result<Tensor> {
        let device = self.device.clone();
        capture::rehearse(&device, || self.run_plainly(batch))
    }

    /// Forgets the graphs that no longer do what a plain step would.
    fn drop_outdated_graphs(&mut self, batch: &[Tensor]) -> Result<()> {
        let weights = WeightSetup::prepare(self.plain.optimizer)?;
        if weights != self.weights {
            self.wait()?;
            self.shapes.clear();
            self.weights = weights;
        }
        if let Some(index) = self.find_shape(batch)
            && let Some(captured) = &self.shapes[index].captured
            && captured.is_stale()?
        {
            self.wait()?;
            self.shapes.remove(index);
        }
        Ok(())
    }

    fn add_shape(&mut self, batch: &[Tensor]) -> Result<Tensor> {
        let mut inputs = Vec::new();
        for tensor in batch {
            inputs.push(copy_of(tensor, &self.device)?);
        }
        let loss = self.rehearse(&inputs)?;
        self.shapes.push(ForShape {
            layouts: layouts_of(batch),
            captured: None,
            attempts: 0,
            inputs,
            loss: copy_of(&loss, &self.device)?,
        });
        Ok(loss)
    }

    fn capture_and_run(&mut self, index: usize, batch: &[Tensor]) -> Result<Tensor> {
        // After a batch of another shape the closure may rebuild a cache, which within a capture
        // would lie in the graph's memory. So then the step runs first, and is captured afterwards.
        let shape = &self.shapes[index];
        if self.last_run != shape.layouts && shape.attempts < MAX_ATTEMPTS {
            let loss = self.rehearse(batch)?;
            // The step has been made, so a capture that fails is tried again with a later batch.
            self.capture(index, batch).ok();
            return Ok(loss);
        }
        match self.capture(index, batch) {
            Ok(()) => self.replay(index, batch),
            Err(_) if self.shapes[index].attempts < MAX_ATTEMPTS => self.rehearse(batch),
            Err(error) => Err(error.context("the step cannot be captured:")),
        }
    }

    /// Records a step on the shape's buffers, without running it.
    fn capture(&mut self, index: usize, batch: &[Tensor]) -> Result<()> {
        let shape = &mut self.shapes[index];
        shape.attempts += 1;
        // The graph need not watch for the end of these tensors: it reads a copy of the batch, and
        // the optimizer outlives it.
        let mut unwatched = batch.to_vec();
        unwatched.extend(self.plain.optimizer.core().tensors().cloned());

        let step = |inputs: &[Tensor]| self.plain.run(inputs, true);
        let inputs = shape.inputs.clone();
        capture::make_room(&self.device)?;
        shape.captured = Some(Recorded::new(inputs, shape.loss.clone(), &unwatched, step)?);
        Ok(())
    }

    fn replay(&mut self, index: usize, batch: &[Tensor]) -> Result<Tensor> {
        let shape = &self.shapes[index];
        let Some(captured) = &shape.captured else {
            bail!("CapturedStep: a shape is replayed that has not been captured");
        };
        let loss = captured.replay(batch)?;
        self.plain.optimizer.core().mark_written();
        self.plain.scaler.note_replay();
        // The caller gets a copy, since the next replay overwrites the graph's own tensor.
        copy_of(loss, &self.device)
    }

    /// Reports an index that was out of range in a replay that has ended.
    fn take_faults(&mut self) -> Result<()> {
        for shape in &mut self.shapes {
            if let Some(captured) = &mut shape.captured
                && let Err(error) = captured.take_fault()
            {
                return Err(error.context("in an earlier step:"));
            }
        }
        Ok(())
    }

    /// Waits for the steps that are queued, and reports an index that was out of range in one.
    pub fn wait(&mut self) -> Result<()> {
        self.device.synchronize()?;
        self.take_faults()
    }

    /// Sets the learning rate for the steps from now on.
    pub fn set_learning_rate(&mut self, lr: f64) {
        self.plain.optimizer.set_learning_rate(lr);
    }

    /// The optimizer, to read its reports or to save it.
    pub fn optimizer(&self) -> &dyn FusedOptimizer {
        self.plain.optimizer
    }

    /// The scaler, to read its status or to save it.
    pub fn scaler(&self) -> &LossScaler {
        self.plain.scaler
    }

    /// The number of shapes that have been captured.
    pub fn graphs(&self) -> usize {
        self.shapes
            .iter()
            .filter(|shape| shape.captured.is_some())
            .count()
    }
}

fn layouts_of(batch: &[Tensor]) -> Vec<Layout> {
    batch.iter().map(Layout::of).collect()
}

impl std::fmt::Debug for CapturedStep<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CapturedStep")
            .field("graphs", &self.graphs())
            .finish_non_exhaustive()
    }
}
