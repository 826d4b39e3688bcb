//! A loss with its named metrics.

use crate::autograd::scalar_loss;
use crate::distributed::World;
use candle_core::{DType, Result, Tensor, bail};
use std::collections::BTreeMap;

/// Numbers by their names, such as an accuracy.
pub type Metrics = BTreeMap<&'static str, f64>;

/// The names that a report has for numbers of its own.
const RESERVED_NAMES: [&str; 8] = [
    "step",
    "epoch",
    "loss",
    "validation_loss",
    "lr",
    "grad_norm",
    "loss_scale",
    "skipped",
];

/// The mean loss of a batch, and any further numbers to report. A plain `Tensor` converts into one.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(super) value: Tensor,
    metrics: BTreeMap<&'static str, Tensor>,
}

impl From<Tensor> for Loss {
    fn from(value: Tensor) -> Self {
        Self {
            value,
            metrics: BTreeMap::new(),
        }
    }
}

impl Loss {
    /// Adds a metric, which is the mean of `values`. It is averaged over batches as the loss is.
    #[must_use]
    pub fn metric(mut self, name: &'static str, values: Tensor) -> Self {
        self.metrics.insert(name, values);
        self
    }

    /// The loss and then each metric, as one f32 vector outside any graph.
    pub(super) fn numbers(&self) -> Result<Numbers> {
        let mut values = vec![scalar_loss(&self.value.detach())?.reshape(())?];
        for (name, metric) in &self.metrics {
            if RESERVED_NAMES.contains(name) {
                bail!(
                    "a metric is named {name:?}, as a number of the trainer's own is; give it another name"
                );
            }
            values.push(metric.detach().to_dtype(DType::F32)?.mean_all()?);
        }
        Ok(Numbers {
            names: self.metrics.keys().copied().collect(),
            values: Tensor::stack(&values, 0)?,
        })
    }
}

/// A loss and its metrics, which stay on the device until they are read.
pub struct Numbers {
    /// The names of the metrics, which follow the loss in `values`.
    pub names: Vec<&'static str>,
    pub values: Tensor,
}

impl Numbers {
    /// These numbers times `weight`.
    pub fn times(self, weight: f64) -> Result<Self> {
        // The mean of no targets may be NaN, which a weight of 0 would not cancel.
        let values = if weight == 0.0 {
            self.values.zeros_like()?
        } else {
            (&self.values * weight)?
        };
        Ok(Self { values, ..self })
    }

    /// Adds these numbers to a `total`, which may have none yet.
    pub fn add_to(self, total: Option<Self>) -> Result<Self> {
        let mut values = self.values;
        if let Some(total) = total {
            if total.names != self.names {
                bail!(
                    "one batch has the metrics {:?} and another {:?}; give all the same",
                    total.names,
                    self.names
                );
            }
            values = (total.values + values)?;
        }
        Ok(Self {
            names: self.names,
            values,
        })
    }

    /// The mean over all ranks.
    pub fn mean(self, world: &World) -> Result<Self> {
        if world.size() == 1 {
            return Ok(self);
        }
        Ok(Self {
            values: world.mean(&self.values)?,
            ..self
        })
    }

    /// Waits for the device, and returns the loss and the metrics.
    pub fn read(&self) -> Result<(f64, Metrics)> {
        let values = self.values.to_dtype(DType::F64)?.to_vec1()?;
        Ok(split_numbers(&self.names, &values))
    }
}

/// The loss and the metrics, from the values of [`Numbers`] with these `names`.
pub fn split_numbers(names: &[&'static str], values: &[f64]) -> (f64, Metrics) {
    let metrics = names.iter().copied().zip(values[1..].iter().copied());
    (values[0], metrics.collect())
}
