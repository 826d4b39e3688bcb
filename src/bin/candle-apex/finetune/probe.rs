//! Records the tensors that `tests/against_transformers.py` compares.

use super::dataset::Dataset;
use super::family::Family;
use crate::common::data::Data;
use crate::common::trainer::Run;
use anyhow::{Context, Result};
use candle_apex::autograd::no_grad;
use candle_apex::models::{Decoder, LanguageModel};
use candle_core::{Device, Tensor};
use std::collections::HashMap;
use std::path::Path;

pub struct Probe<'a> {
    path: &'a Path,
    tensors: HashMap<String, Tensor>,
}

impl<'a> Probe<'a> {
    /// Records the first batch, with its loss and gradients before training.
    pub fn start(
        run: &Run<Dataset>,
        family: &Family,
        model: &Decoder,
        path: &'a Path,
    ) -> Result<Self> {
        let batch = run.data.first_rows(run.args.seed, run.data.batch_size())?;
        let batch = batch.to_device(run.world.device())?;
        let mut stream = model.forward(family.input(&batch)?)?;
        let loss = model.loss_of(&mut stream, &batch[1])?;
        let grads = loss.backward()?;

        let mut tensors = HashMap::new();
        let trained = run.trained_vars();
        for name in trained.names() {
            // A constant, such as a router's bias for its choice, has no gradient.
            if let Some(grad) = grads.get(trained.var(&name)?.as_tensor()) {
                tensors.insert(format!("grad.{name}"), grad.to_device(&Device::Cpu)?);
            }
        }
        let names = ["inputs", "targets", "positions", "documents"];
        for (name, tensor) in names.into_iter().zip(batch.tensors()) {
            tensors.insert(name.into(), tensor.clone());
        }
        tensors.insert("loss".into(), loss.detach());
        Ok(Self { path, tensors })
    }

    /// Adds that batch's logits after training, and writes the file.
    pub fn finish(mut self, model: &Decoder) -> Result<()> {
        let inputs = &self.tensors["inputs"];
        let logits = no_grad(|| model.logits(inputs))?;
        self.tensors.insert("logits".into(), logits);
        candle_core::safetensors::save(&self.tensors, self.path)
            .with_context(|| format!("cannot write --probe {}", self.path.display()))
    }
}
