//! The part of an optimizer's state that lives on one device.

use super::ParamState;
use super::core::Rule;
use super::group::Hyper;
use crate::amp::Parameter;
use crate::kernels::device::{copy_to, write_values, zeros_like};
use crate::kernels::step::{Settings, Update};
use crate::kernels::{Workspace, l2norm};
use crate::multi_tensor::checked_grad;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use std::sync::Arc;

/// A gradient for each of a shard's parameters that takes part in a step.
pub type Grads = Vec<Option<Tensor>>;

pub struct Slot {
    pub parameter: Arc<Parameter>,
    /// Its name in a checkpoint.
    pub key: String,
    pub hyper: Hyper,
    /// Empty until the parameter is first trainable.
    pub moments: Vec<Tensor>,
}

impl Slot {
    fn allocate(&mut self, rule: &dyn Rule) -> Result<()> {
        self.parameter.ensure_master()?;
        if self.moments.is_empty() {
            self.moments =
                rule.moments().iter().map(|_| zeros_like(&self.parameter.var)).collect::<Result<_>>()?;
        }
        Ok(())
    }
}

/// The rows of `Update::settings`.
pub fn settings_table(hypers: impl Iterator<Item = Hyper>, rule: &dyn Rule) -> Vec<f64> {
    let row = |Hyper { lr_scale, betas: (beta1, beta2), eps, weight_decay, .. }| {
        Settings { lr_scale, beta1, beta2, grad_weight: rule.grad_weight(beta1), eps, weight_decay }
            .to_array()
    };
    hypers.flat_map(row).collect()
}

pub struct Shard {
    device: Device,
    pub slots: Vec<Slot>,
    lr: Tensor,
    /// The value in `lr`.
    sent_lr: f64,
    pub settings: Tensor,
    pub steps: Tensor,
    norm_workspace: Workspace,
    update_workspace: Workspace,
}

impl Shard {
    pub fn new(device: Device, mut slots: Vec<Slot>, rule: &dyn Rule) -> Result<Self> {
        slots
            .iter_mut()
            .filter(|slot| !slot.parameter.is_frozen())
            .try_for_each(|slot| slot.allocate(rule))?;
        let settings = settings_table(slots.iter().map(|slot| slot.hyper), rule);
        Ok(Self {
            lr: Tensor::zeros(1, DType::F64, &device)?,
            sent_lr: 0.0,
            settings: Tensor::from_vec(settings, (slots.len(), Settings::LEN), &device)?,
            steps: Tensor::zeros(slots.len(), DType::F64, &device)?,
            norm_workspace: Workspace::default(),
            update_workspace: Workspace::default(),
            slots,
            device,
        })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The checked gradients of the trainable parameters. Those that lack one they need go to `missing`.
    pub fn gather(&self, grads: &GradStore, missing: &mut Vec<Arc<Parameter>>) -> Result<Grads> {
        let mut gathered = Vec::with_capacity(self.slots.len());
        for Slot { parameter, hyper, .. } in &self.slots {
            let trainable = !parameter.is_frozen();
            let grad =
                if trainable { checked_grad("step", &parameter.name, &parameter.var, grads)? } else { None };
            // candle leaves an empty tensor out of the graph, and there is nothing to train in it.
            if trainable && grad.is_none() && !hyper.allow_missing_grads && parameter.var.elem_count() != 0 {
                missing.push(parameter.clone());
            }
            gathered.push(grad);
        }
        Ok(gathered)
    }

    pub fn send_lr(&mut self, lr: f64) -> Result<()> {
        if lr != self.sent_lr {
            write_values(&self.lr, &[lr])?;
            self.sent_lr = lr;
        }
        Ok(())
    }

    /// Makes the state of parameters that were unfrozen.
    pub fn make_ready(&mut self, grads: &Grads, rule: &dyn Rule) -> Result<()> {
        let mut taking_part = self.slots.iter_mut().zip(grads).filter(|(_, grad)| grad.is_some());
        taking_part.try_for_each(|(slot, _)| slot.allocate(rule))
    }

    pub fn sum_squares(&mut self, grads: &Grads) -> Result<Tensor> {
        l2norm::sum_squares(&self.device, &mut self.norm_workspace, grads.iter().map(Option::as_ref))
    }

    pub fn receive(&self, verdict: Option<&Tensor>) -> Result<Option<Tensor>> {
        verdict.map(|verdict| copy_to(verdict, &self.device)).transpose()
    }

    pub fn update(&mut self, grads: &Grads, verdict: Option<&Tensor>, rule: &dyn Rule) -> Result<()> {
        let rows = self.slots.iter().zip(grads).map(|(Slot { parameter, moments, .. }, grad)| {
            let weight = parameter.var.as_tensor();
            [grad.as_ref(), Some(weight), parameter.master(), moments.first(), moments.get(1), moments.get(2)]
        });
        rule.apply(Update {
            device: &self.device,
            workspace: &mut self.update_workspace,
            rows: &rows.collect::<Vec<_>>(),
            verdict,
            lr: &self.lr,
            settings: &self.settings,
            steps: &self.steps,
        })
    }

    pub fn param_state(&self, var: &Var, rule: &dyn Rule) -> Result<Option<ParamState>> {
        let Some(index) = self.slots.iter().position(|slot| slot.parameter.var.id() == var.id()) else {
            return Ok(None);
        };
        let slot = &self.slots[index];
        let copies = rule
            .moments()
            .iter()
            .zip(&slot.moments)
            .map(|(name, moment)| Ok((*name, moment.force_contiguous()?)));
        Ok(Some(ParamState {
            step: self.steps.get(index)?.to_scalar::<f64>()? as u64,
            master: slot.parameter.exact_value()?,
            moments: copies.collect::<Result<_>>()?,
        }))
    }
}
