//! Records the tensors that `tests/vision_against_pytorch.py` compares.

use super::images::Images;
use super::model::Model;
use super::network::Network;
use super::statistics::Statistics;
use crate::common::data::Data;
use crate::common::outputs::check_writable;
use crate::common::trainer::Run;
use anyhow::{Context, Result};
use candle_apex::loss::cross_entropy;
use candle_core::{Device, Tensor};
use std::collections::HashMap;
use std::path::Path;

pub struct Probe<'a> {
    path: &'a Path,
    tensors: HashMap<String, Tensor>,
}

impl<'a> Probe<'a> {
    /// Records the first batch, with its logits, loss and gradients before training.
    pub fn start(
        run: &Run<Images>,
        network: &Network,
        model: &Model,
        path: &'a Path,
    ) -> Result<Self> {
        check_writable(path, "--probe")?;
        let rows = run.data.batch_size().div_ceil(run.world.replicas());
        let batch = run
            .data
            .first_rows(run.args.seed, rows)?
            .to_device(run.world.device())?;
        let inputs = run.data.normalizer.forward(&batch[0])?;
        let first_logits = model.logits(&inputs)?.detach();

        let statistics = Statistics::copy_of(&run.vars)?;
        let training_logits = model.training_logits(&inputs, &batch)?;
        let loss = cross_entropy(&training_logits, &batch[1])?;
        let grads = loss.backward()?;
        statistics.restore()?;

        let mut tensors = HashMap::new();
        for (name, var) in run.vars.names().into_iter().zip(run.vars.all_vars()) {
            if let Some(grad) = grads.get(&var) {
                let name = network.stored_name(&name).unwrap_or(name);
                tensors.insert(format!("grad.{name}"), grad.to_device(&Device::Cpu)?);
            }
        }
        tensors.insert("inputs".into(), inputs);
        tensors.insert("targets".into(), batch[1].clone());
        tensors.insert("first_logits".into(), first_logits);
        tensors.insert("loss".into(), loss.detach());
        Ok(Self { path, tensors })
    }

    /// Adds that batch's logits after training, and writes the file.
    pub fn finish(mut self, model: &Model) -> Result<()> {
        let logits = model.logits(&self.tensors["inputs"])?;
        self.tensors.insert("logits".into(), logits);
        candle_core::safetensors::save(&self.tensors, self.path)
            .with_context(|| format!("cannot write --probe {}", self.path.display()))
    }
}
