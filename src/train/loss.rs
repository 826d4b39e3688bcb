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
    metrics: BTreeMap<&'static str, Metric>,
}

#[derive(Clone, Debug)]
struct Metric {
    values: Tensor,
    denominator: Option<Tensor>,
}

/// A metric's entry in [`Numbers`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MetricName {
    name: &'static str,
    /// A ratio takes two values: its numerator, and then its denominator.
    is_ratio: bool,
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
    /// One whose name has a `/` goes to the files, and not to the terminal.
    #[must_use]
    pub fn metric(mut self, name: &'static str, values: Tensor) -> Self {
        let metric = Metric {
            values,
            denominator: None,
        };
        self.metrics.insert(name, metric);
        self
    }

    /// Adds a metric that only some rows have, such as the mean score of the good answers. The means
    /// of `values` and of `denominator` are each averaged over batches, and then divided. A report
    /// leaves the metric out if its denominator is 0.
    #[must_use]
    pub fn ratio(mut self, name: &'static str, values: Tensor, denominator: Tensor) -> Self {
        let metric = Metric {
            values,
            denominator: Some(denominator),
        };
        self.metrics.insert(name, metric);
        self
    }

    /// The mean loss.
    pub fn value(&self) -> &Tensor {
        &self.value
    }

    /// The loss and then each metric, as one f32 vector outside any graph.
    pub(super) fn numbers(&self) -> Result<Numbers> {
        let mut values = vec![scalar_loss(&self.value.detach())?.reshape(())?];
        let mut names = Vec::new();
        for (&name, metric) in &self.metrics {
            if RESERVED_NAMES.contains(&name) {
                bail!(
                    "a metric is named {name:?}, as a number of the trainer's own is; give it another name"
                );
            }
            for tensor in std::iter::once(&metric.values).chain(&metric.denominator) {
                values.push(tensor.detach().to_dtype(DType::F32)?.mean_all()?);
            }
            let is_ratio = metric.denominator.is_some();
            names.push(MetricName { name, is_ratio });
        }
        Ok(Numbers {
            names,
            values: Tensor::stack(&values, 0)?,
        })
    }
}

/// A loss and its metrics, which stay on the device until they are read.
pub struct Numbers {
    /// The names of the metrics, which follow the loss in `values`.
    pub names: Vec<MetricName>,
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
                    Vec::from_iter(total.names.iter().map(|metric| metric.name)),
                    Vec::from_iter(self.names.iter().map(|metric| metric.name))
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
        Ok(take_numbers(&self.names, &mut &values[..]))
    }
}

/// Takes the loss and the metrics off the start of `values`, which are those of [`Numbers`] with
/// these `names`.
pub fn take_numbers(names: &[MetricName], values: &mut &[f64]) -> (f64, Metrics) {
    let mut take = || values.split_off_first().copied().unwrap_or(f64::NAN);
    let loss = take();
    let mut metrics = Metrics::new();
    for metric in names {
        let value = take();
        let denominator = if metric.is_ratio { take() } else { 1.0 };
        if denominator != 0.0 {
            metrics.insert(metric.name, value / denominator);
        }
    }
    (loss, metrics)
}
