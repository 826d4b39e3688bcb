//! What an optimizer keeps for one parameter.

use super::group::Hyper;
use super::rule::Rule;
use crate::kernels::flat_view;
use crate::param::{Parameter, Partition};
use crate::state::Shard;
use candle_core::{Result, Tensor, bail};
use std::sync::Arc;

pub struct Slot {
    pub parameter: Arc<Parameter>,
    /// Its name in a checkpoint.
    pub key: Arc<str>,
    pub hyper: Hyper,
    /// The tensors below cover only the elements that this process updates.
    pub partition: Arc<Partition>,
    pub weight: Tensor,
    /// These two are empty until the parameter is first trainable.
    pub master: Option<Tensor>,
    pub moments: Vec<Tensor>,
    allocated: bool,
    times_reformed: usize,
}

impl Slot {
    pub fn new(
        parameter: Arc<Parameter>,
        key: String,
        hyper: Hyper,
        partition: Partition,
        rule: &dyn Rule,
    ) -> Result<Self> {
        parameter.reform(rule.format(), partition.own.clone())?;
        Ok(Self {
            weight: flat_view(&parameter.var, &partition.own)?,
            times_reformed: parameter.times_reformed(),
            partition: partition.into(),
            master: None,
            moments: Vec::new(),
            allocated: false,
            key: key.into(),
            parameter,
            hyper,
        })
    }

    /// Whether a step should update it.
    pub fn is_trainable(&self) -> bool {
        self.parameter.is_trainable()
    }

    pub fn is_whole(&self) -> bool {
        self.partition.own.len() == self.parameter.var.elem_count()
    }

    /// Whether other processes keep all of its state.
    pub fn is_elsewhere(&self) -> bool {
        self.partition.own.is_empty() && !self.is_whole()
    }

    /// Empty for a plain variable.
    pub fn name_if_any(&self) -> &str {
        Parameter::in_a_map(self.parameter.var.id()).map_or("", |_| &self.parameter.name)
    }

    /// The part of the full tensor that its moments are for.
    pub fn shard(&self) -> Shard {
        self.parameter.shard.narrow(&self.partition.own)
    }

    pub fn check_current(&self) -> Result<()> {
        if self.times_reformed != self.parameter.times_reformed() {
            bail!(
                "a later optimizer keeps the master of {:?} in another format than this one; make this one anew",
                self.parameter.name
            );
        }
        Ok(())
    }

    pub fn allocate(&mut self, rule: &dyn Rule) -> Result<()> {
        if !self.allocated && !self.is_elsewhere() {
            self.master = self.parameter.ensure_master()?;
            if self.moments.is_empty() {
                self.moments = rule.new_moments(&self.weight)?;
            }
            self.allocated = true;
        }
        Ok(())
    }

    pub fn state_bytes(&self) -> usize {
        let tensors = self.moments.iter().cloned().chain(self.parameter.master().tensor);
        tensors.map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes()).sum()
    }
}
