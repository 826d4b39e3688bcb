//! Updates the weights, and gathers the step's numbers without waiting for the device.

use super::checkpoints::State;
use super::loss::{MetricName, Metrics, Numbers, take_numbers};
use crate::amp::ScalerStatus;
use crate::kernels::layout::copies::copy_to;
use crate::kernels::runtime::capture::is_capturing;
use crate::kernels::runtime::device::copy_of;
use crate::kernels::runtime::transfer::Readback;
use crate::optim::FusedOptimizer;
use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor};

/// All numbers of a step, in one vector so that a single copy brings them to the host.
#[derive(Clone)]
pub struct Readings {
    /// The names of the loss's metrics.
    pub names: Vec<MetricName>,
    /// In f64: the first schedule's count before the step, the loss and its metrics, the scaler's
    /// state, and each optimizer's gradient norm.
    pub values: Tensor,
}

/// A step's [`Readings`] on their way to the host.
pub struct QueuedReadings {
    names: Vec<MetricName>,
    values: Readback,
}

/// A step's [`Readings`] on the host.
pub struct StepNumbers {
    pub loss: f64,
    pub metrics: Metrics,
    pub lr: f64,
    pub grad_norm: Option<f64>,
    pub scaler: ScalerStatus,
}

/// Queues the optimizers' step.
pub fn update_weights(state: &mut State, numbers: Numbers, grads: &GradStore) -> Result<Readings> {
    let home = state.scaler.device().clone();
    let schedule_count = match state.optimizers[0].core().schedule_count() {
        Some(count) => copy_of(count, count.device())?,
        None => Tensor::zeros(1, DType::F64, &home)?,
    };

    let mut optimizers: Vec<&mut dyn FusedOptimizer> = Vec::new();
    for optimizer in &mut state.optimizers {
        optimizers.push(optimizer.as_mut());
    }
    state.scaler.advance(&mut optimizers, grads)?;
    for (average, optimizer) in state.averages.iter_mut().zip(&optimizers) {
        average.update(&**optimizer)?;
    }
    // Looking for a stall may read from the device, which a recording cannot.
    if !is_capturing() {
        state.scaler.check_stall(&optimizers, grads)?;
    }

    let mut parts = vec![
        schedule_count,
        numbers.values.to_dtype(DType::F64)?,
        state.scaler.state().clone(),
    ];
    for optimizer in &state.optimizers {
        parts.extend(optimizer.core().last_grad_norm()?);
    }
    for part in &mut parts {
        *part = copy_to(part, &home)?;
    }
    Ok(Readings {
        names: numbers.names,
        values: Tensor::cat(&parts, 0)?,
    })
}

impl Readings {
    pub fn send_to_host(self) -> Result<QueuedReadings> {
        Ok(QueuedReadings {
            names: self.names,
            values: Readback::start(&self.values)?,
        })
    }
}

impl QueuedReadings {
    /// Waits for this step, and not for any later one.
    pub fn wait(self, state: &State) -> Result<StepNumbers> {
        let values = self.values.wait()?;
        let schedule_count = values[0] as u64;
        let mut rest = &values[1..];
        let (loss, metrics) = take_numbers(&self.names, &mut rest);
        let (scaler_state, norms) = rest.split_at(state.scaler.state().elem_count());
        let first_optimizer = state.optimizers[0].core();
        Ok(StepNumbers {
            loss,
            metrics,
            lr: first_optimizer.learning_rate_after(schedule_count),
            // Each optimizer gives the norm of its own gradients.
            grad_norm: norms.iter().copied().reduce(f64::hypot),
            scaler: state.scaler.status_from(scaler_state),
        })
    }
}
