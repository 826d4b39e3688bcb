//! Measures the loss and the accuracy on the validation set.

use super::images::Images;
use super::model::Model;
use crate::common::launch::warn;
use crate::common::trainer::Run;
use anyhow::{Result, bail};
use candle_apex::autograd::no_grad;
use candle_apex::data::Dataset;
use candle_apex::loss::cross_entropy;
use candle_apex::train::Metrics;
use candle_core::{Error, Tensor};
use std::cell::RefCell;
use std::collections::BTreeSet;

/// Training does not depend on a validation image, so a damaged one is left out. It is named at
/// once, and becomes an error only after the model has been saved.
#[derive(Default)]
pub struct Validator {
    /// The messages for this rank's damaged images.
    damaged: RefCell<BTreeSet<String>>,
}

impl Validator {
    /// Returns the loss and the accuracy, which are NaN if no image can be read. Each replica takes
    /// a share of the images.
    pub fn validate(&self, run: &Run<Images>, model: &Model) -> Result<(f64, Metrics)> {
        let world = &run.world;
        let validation = &run.data.validation;
        // A batch is no larger than a replica's in training, and the replicas take them in turn.
        let rows = run.data.batch_size.div_ceil(world.replicas());
        let starts = (world.replica() * rows..validation.len()).step_by(rows * world.replicas());
        let mut loss_sum = 0.0;
        let mut correct = 0;
        let mut images = 0;
        for start in starts {
            let (batch, failures) =
                validation.readable(start..validation.len().min(start + rows))?;
            for failure in &failures {
                self.note_damage(failure);
            }
            if batch.rows() == 0 {
                continue;
            }
            let batch = batch.to_device(world.device())?;
            let inputs = run.data.normalizer.forward(&batch[0])?;
            let logits = no_grad(|| model.logits(&inputs))?;
            let mean_loss: f32 = cross_entropy(&logits, &batch[1])?.to_scalar()?;
            loss_sum += mean_loss * batch.rows() as f32;
            let matches: Vec<u8> = logits.argmax(1)?.eq(&batch[1])?.to_vec1()?;
            correct += matches.iter().filter(|&&is_match| is_match == 1).count();
            images += batch.rows();
        }

        let local_sums = Tensor::new(&[loss_sum, correct as f32, images as f32], world.device())?;
        let means: Vec<f32> = world.mean(&local_sums)?.to_vec1()?;
        let replicas = world.replicas() as f64;
        let total_loss = f64::from(means[0]) * replicas;
        let total_correct = (f64::from(means[1]) * replicas).round();
        let total_images = (f64::from(means[2]) * replicas).round();
        let accuracy = total_correct / total_images;
        Ok((total_loss / total_images, [("accuracy", accuracy)].into()))
    }

    fn note_damage(&self, error: &Error) {
        let message = error.to_string();
        if self.damaged.borrow_mut().insert(message.clone()) {
            warn(&format!(
                "warning: {message}; validation goes on without it"
            ));
        }
    }

    /// Fails if this rank has left an image out.
    pub fn check_complete(&self) -> Result<()> {
        let damaged = self.damaged.borrow();
        if let Some(first) = damaged.first() {
            bail!(
                "the run has finished, but its validation left out {} images; replace or remove \
                 them. The first: {first}",
                damaged.len()
            );
        }
        Ok(())
    }
}
