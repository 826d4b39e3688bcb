//! What an optimizer keeps for one parameter.

use super::group::Hyper;
use super::rule::Rule;
use crate::amp::Parameter;
use crate::kernels::flat_view;
use candle_core::{Result, Tensor, bail};
use std::ops::Range;
use std::sync::Arc;

/// The elements that each owner of a sharded parameter updates, with its place in the group.
pub type Owners = Vec<(usize, Range<usize>)>;

pub struct Slot {
    pub parameter: Arc<Parameter>,
    /// Its name in a checkpoint.
    pub key: String,
    pub hyper: Hyper,
    /// Empty unless the state is sharded.
    pub owners: Owners,
    /// The elements that this rank updates. The tensors below cover only those.
    pub shard: Range<usize>,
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
        owners: Owners,
        rule: &dyn Rule,
    ) -> Result<Self> {
        let place = parameter.placement.get().map(|placement| placement.group.rank());
        let own = match owners.iter().find(|(owner, _)| Some(*owner) == place) {
            Some((_, own)) => own.clone(),
            None if owners.is_empty() => 0..parameter.var.elem_count(),
            None => 0..0,
        };
        parameter.reform(rule.format(), own.clone())?;
        Ok(Self {
            weight: flat_view(&parameter.var, &own)?,
            times_reformed: parameter.times_reformed(),
            shard: own,
            master: None,
            moments: Vec::new(),
            allocated: false,
            parameter,
            key,
            hyper,
            owners,
        })
    }

    pub fn is_whole(&self) -> bool {
        self.shard.len() == self.parameter.var.elem_count()
    }

    /// Whether other ranks keep all of its state.
    pub fn is_elsewhere(&self) -> bool {
        self.shard.is_empty() && !self.is_whole()
    }

    /// Whether its gradient goes into this rank's part of the norm. In a pipeline the parts are
    /// added up, so each gradient is in one.
    pub fn is_counted(&self) -> bool {
        let group = self.parameter.placement.get().map(|placement| &placement.group);
        group.is_none_or(|group| group.world.workers() == 1 || group.rank() == 0)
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
