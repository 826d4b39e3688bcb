//! What an optimizer keeps for one parameter.

use super::hyper::Hyper;
use super::rule::{Rule, Target};
use crate::kernels::elementwise::random::Stream;
use crate::kernels::flat_view;
use crate::kernels::optim::step::{COLUMNS, MasterFormat, Settings};
use crate::kernels::runtime::device::overwrite;
use crate::param::{Parameter, Partition};
use crate::state::Shard;
use candle_core::{Result, Tensor, bail};
use std::sync::Arc;

/// The tensors cover only the elements that this process updates.
#[derive(Clone)]
pub struct Slot {
    pub parameter: Arc<Parameter>,
    /// What a checkpoint calls the parameter: its name, or for a bare variable a number.
    pub key: Arc<str>,
    pub hyper: Hyper,
    pub partition: Arc<Partition>,
    /// A view of the parameter's variable.
    pub weight: Tensor,
    /// The master and the moments are absent until the parameter is first trainable.
    pub master: Option<Tensor>,
    pub moments: Vec<Tensor>,
    /// What the variable's checksum must be, if a load could not tell that it gave this slot the
    /// right state. The next step compares it.
    pub unverified_checksum: Option<String>,
    is_allocated: bool,
    /// The parameter's count when this slot last gave the master its format.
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
        // A rule that keeps no masters has no say over a weight until it trains it. A frozen one
        // may be an average of other weights, which needs its master.
        let keeps_no_master = rule.format() == MasterFormat::Absent && partition.owners.is_empty();
        if !(keeps_no_master && parameter.is_frozen()) {
            parameter.reform(rule.format(), partition.own.clone())?;
        }
        Ok(Self {
            weight: flat_view(&parameter.var, &partition.own)?,
            times_reformed: parameter.times_reformed(),
            partition: partition.into(),
            master: None,
            moments: Vec::new(),
            unverified_checksum: None,
            is_allocated: false,
            key: key.into(),
            parameter,
            hyper,
        })
    }

    /// Makes the master and the moments, unless that has been done.
    pub fn allocate(&mut self, rule: &dyn Rule) -> Result<()> {
        if self.is_allocated || self.is_elsewhere() {
            return Ok(());
        }
        self.parameter
            .reform(rule.format(), self.partition.own.clone())?;
        self.times_reformed = self.parameter.times_reformed();
        self.master = self.parameter.ensure_master()?;
        // A load may have brought moments already.
        if self.moments.is_empty() {
            self.moments = rule.new_moments(&self.weight)?;
        }
        self.is_allocated = true;
        Ok(())
    }

    /// Whether a step should update the parameter.
    pub fn is_trainable(&self) -> bool {
        self.parameter.is_trainable()
    }

    /// Whether this process updates every element of the parameter's variable.
    pub fn is_whole(&self) -> bool {
        self.partition.own.len() == self.parameter.var.elem_count()
    }

    /// Whether other processes keep all of the parameter's state.
    pub fn is_elsewhere(&self) -> bool {
        self.partition.own.is_empty() && !self.is_whole()
    }

    /// Whether the rule needs the whole of a weight of which this rank has only a part.
    pub fn needs_gather(&self, rule: &dyn Rule) -> bool {
        !rule.is_elementwise() && !self.parameter.shard.is_whole()
    }

    /// The parameter's name, if a `MixedVarMap` made it.
    pub fn name_in_map(&self) -> Option<&str> {
        Parameter::in_a_map(self.parameter.var.id())?;
        Some(&self.parameter.name)
    }

    /// The part of the full tensor that a moment covers.
    pub fn shard_of_moment(&self, moment: usize, rule: &dyn Rule) -> Shard {
        if rule.is_scalar(moment) {
            Shard::whole(&[1])
        } else {
            self.shard()
        }
    }

    /// The part of the full tensor that this process updates.
    pub fn shard(&self) -> Shard {
        self.parameter.shard.narrow(&self.partition.own)
    }

    /// Refuses a step that would update the parameter wrongly.
    pub fn check_can_step(&self) -> Result<()> {
        if !self.parameter.is_in_a_job() {
            self.parameter.refuse_split(
                "step",
                "give the map to `DataParallel::new`, and get the gradients from that",
            )?;
        }
        if self.times_reformed != self.parameter.times_reformed() {
            bail!(
                "a later optimizer keeps the master of {:?} in another format than this one; make \
                 this one anew",
                self.parameter.name
            );
        }
        Ok(())
    }

    /// A slot with copies of the full tensors. All ranks that share the weight must call it.
    pub fn gathered(&self, rule: &dyn Rule) -> Result<Self> {
        let mut whole = self.clone();
        for tensor in whole.tensors_like_weight(rule) {
            *tensor = self.parameter.gather(tensor)?;
        }
        Ok(whole)
    }

    /// Copies this rank's part back from a slot that [`gathered`](Self::gathered) made.
    pub fn take_back(&mut self, mut whole: Self, rule: &dyn Rule) -> Result<()> {
        let parameter = self.parameter.clone();
        let parts = self.tensors_like_weight(rule);
        for (part, full) in parts.into_iter().zip(whole.tensors_like_weight(rule)) {
            overwrite(part, &parameter.own_part(full)?)?;
        }
        Ok(())
    }

    /// The weight, its master, and the moments that have an element for each of the weight's.
    fn tensors_like_weight(&mut self, rule: &dyn Rule) -> Vec<&mut Tensor> {
        let mut tensors = vec![&mut self.weight];
        tensors.extend(&mut self.master);
        for (index, moment) in self.moments.iter_mut().enumerate() {
            if !rule.is_scalar(index) {
                tensors.push(moment);
            }
        }
        tensors
    }

    /// The slot's row of `Update::rows`.
    pub fn row<'a>(&'a self, grad: Option<&'a Tensor>) -> [Option<&'a Tensor>; COLUMNS] {
        [
            grad,
            Some(&self.weight),
            self.master.as_ref(),
            self.moments.first(),
            self.moments.get(1),
            self.moments.get(2),
        ]
    }

    /// The slot's row of `Update::settings`.
    pub fn settings(&self, rule: &dyn Rule) -> [f64; Settings::LEN] {
        let hyper = &self.hyper;
        // Stochastic rounding draws from a stream for each key. An f64 holds 52 bits of it exactly.
        let stream = Stream::new(0, &self.key).0 >> 12;
        let settings = Settings {
            lr_scale: hyper.lr_scale,
            beta1: hyper.beta1,
            beta2: hyper.beta2,
            grad_weight: rule.grad_weight(hyper.beta1),
            eps: hyper.eps,
            weight_decay: hyper.weight_decay,
            update_scale: rule.update_scale(&self.parameter.shard.full_shape),
            stream: stream as f64,
            first_element: self.shard().first_index() as f64,
        };
        settings.to_array()
    }

    pub fn target(&self) -> Target<'_> {
        Target {
            name: &self.parameter.name,
            hyper: &self.hyper,
            weight: &self.weight,
            master: self.master.as_ref(),
            moments: &self.moments,
        }
    }

    /// The bytes of the master and the moments.
    pub fn state_bytes(&self) -> usize {
        let master = self.parameter.master().tensor;
        let tensors = self.moments.iter().chain(&master);
        tensors
            .map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes())
            .sum()
    }
}
