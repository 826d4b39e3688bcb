//! One worker's way through its actions.

use super::batch::MicroBatch;
use super::exchange::Exchange;
use super::runner::Pipeline;
use super::stage::{Stage, StageFailed};
use super::transfer::Replicas;
use super::{Action, transfer_via};
use crate::autograd::{Pass, Sums, scalar_loss};
use crate::check;
use crate::error::panic_message;
use crate::kernels::clock::Mark;
use crate::kernels::transfer::join_threads;
use crate::random::Tape;
use candle_core::{Error, Result, Tensor, bail};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What all workers of one step share.
#[derive(Clone, Copy)]
pub struct Step<'s, 'a> {
    pub pipeline: &'s Pipeline<'a>,
    pub micro_batches: &'s [MicroBatch],
    pub exchange: &'s Exchange,
    /// In training, the loss scale, on the last stage's device.
    pub scale: Option<&'s Tensor>,
    pub timed: bool,
}

#[derive(Default)]
pub struct WorkerOutput {
    pub sums: Sums,
    pub replicas: Option<Replicas>,
    /// By micro-batch: the weighted loss, or without training the last stage's outputs.
    pub results: Vec<(usize, Vec<Tensor>)>,
    pub marks: Vec<(Action, Mark, Mark)>,
}

/// What a forward pass leaves for the backward one.
struct Held {
    inputs: Vec<Tensor>,
    outputs: std::result::Result<Vec<Tensor>, Tape>,
}

struct Worker<'s, 'a> {
    step: Step<'s, 'a>,
    held: HashMap<(usize, usize), Held>,
    done: WorkerOutput,
}

impl Step<'_, '_> {
    /// A failure goes to the exchange, which stops the other workers.
    pub fn work(self, actions: &[Action]) -> WorkerOutput {
        let mut worker = Worker { step: self, held: HashMap::new(), done: WorkerOutput::default() };
        let ((), replicas) = Replicas::collect(self.pipeline.route, || {
            for &action in actions {
                let outcome = catch_unwind(AssertUnwindSafe(|| worker.act(action))).unwrap_or_else(|panic| {
                    Err(Error::Msg(format!("it panicked: {}", panic_message(&*panic))))
                });
                if let Err(cause) = outcome {
                    return self.exchange.fail(StageFailed::error(
                        action,
                        &self.pipeline.stage(action).device,
                        cause,
                    ));
                }
            }
        });
        WorkerOutput { replicas: Some(replicas), ..worker.done }
    }
}

impl Worker<'_, '_> {
    fn act(&mut self, action: Action) -> Result<()> {
        let Step { pipeline, exchange, micro_batches, timed, .. } = self.step;
        let (device, stages) = (&pipeline.stage(action).device, pipeline.schedule.stages());
        exchange.check()?;
        let payload = match action {
            Action { backward: false, stage: 0, .. } => {
                self.fetch(&micro_batches[action.micro_batch].inputs, action)?.into_iter().map(Some).collect()
            }
            Action { backward: true, .. } if action.stage + 1 == stages => {
                let scale = self.step.scale.ok_or_else(|| Error::msg("the last stage has no loss scale"))?;
                vec![Some(scale.clone())]
            }
            _ => exchange.receive(action)?,
        };
        let start = timed.then(|| Mark::now(device)).transpose()?;
        let payload =
            if action.backward { self.backward(action, payload)? } else { self.forward(action, payload)? };
        if let Some(start) = start {
            self.done.marks.push((action, start, Mark::now(device)?));
        }
        action.feeds(stages).map_or(Ok(()), |next| exchange.send(next, &payload))?;
        join_threads(device)
    }

    /// Moves the user's inputs or targets to the stage.
    fn fetch(&self, tensors: &[Tensor], action: Action) -> Result<Vec<Tensor>> {
        let pipeline = self.step.pipeline;
        tensors
            .iter()
            .map(|tensor| transfer_via(tensor, &pipeline.stage(action).device, pipeline.route))
            .collect()
    }

    fn forward(&mut self, action: Action, payload: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let Step { pipeline, scale, .. } = self.step;
        let inputs: Vec<_> = payload.into_iter().flatten().collect();
        let (outputs, tape) = Tape::record(|| self.compute(action, &inputs));
        let outputs = outputs?;
        if action.stage + 1 == pipeline.schedule.stages() {
            self.done.results.push((action.micro_batch, outputs.iter().map(Tensor::detach).collect()));
        }
        let payload = outputs.iter().cloned().map(Some).collect();
        if scale.is_some() {
            let outputs = if pipeline.recompute { Err(tape) } else { Ok(outputs) };
            self.held.insert((action.stage, action.micro_batch), Held { inputs, outputs });
        }
        Ok(payload)
    }

    /// The stage's outputs; in training, the last stage's is the micro-batch's part of the loss.
    fn compute(&self, action: Action, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Step { pipeline, micro_batches, scale, .. } = self.step;
        let stage = pipeline.stage(action);
        let mut outputs = (stage.forward)(inputs)?;
        if scale.is_some() && action.stage + 1 == pipeline.schedule.stages() {
            let batch = &micro_batches[action.micro_batch];
            let loss = scalar_loss(&(pipeline.loss)(&outputs, &self.fetch(&batch.targets, action)?)?)?;
            // By a tensor, since candle cuts the graph at a product with the number 0.
            let weight = Tensor::full(batch.weight as f32, (), loss.device())?;
            outputs = vec![(loss.reshape(())? * weight)?];
        }
        // The first micro-batch shows whether the weights are where they belong.
        check_placement(stage, &outputs, action.micro_batch == 0)?;
        Ok(outputs)
    }

    fn backward(&mut self, action: Action, grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let Some(Held { inputs, outputs }) = self.held.remove(&(action.stage, action.micro_batch)) else {
            bail!("its forward pass has not run");
        };
        let outputs = outputs.or_else(|tape| tape.replay(|| self.compute(action, &inputs)))?;
        let pass = Pass::of_repeated(&outputs, &grads, "the stage")?;
        let is_input = |variable: &Tensor| inputs.iter().any(|input| input.id() == variable.id());
        let mut found = pass.run_into(&mut self.done.sums, |variable| !is_input(variable))?;
        Ok(inputs.iter().map(|input| found.remove(input)).collect())
    }
}

/// candle lets tensors of two streams of one GPU meet, and the result is then a race.
fn check_placement(stage: &Stage, outputs: &[Tensor], weights_too: bool) -> Result<()> {
    let check = |what: &str, tensor: &Tensor| {
        let given = (format_args!("{what} of shape {:?}", tensor.dims()), tensor.device());
        check::same_device("pipeline", given, ("the stage", &stage.device))
    };
    for output in outputs {
        check("an output", output)?;
        if weights_too {
            output
                .sorted_nodes()
                .into_iter()
                .filter(|node| node.is_variable())
                .try_for_each(|node| check("a weight", node))?;
        }
    }
    Ok(())
}
