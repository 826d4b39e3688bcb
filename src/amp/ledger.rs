//! A scaler's record of the losses that it has scaled, by which it knows the scale of a store's gradients.

use crate::autograd::{Scales, scale_loss, variables_of};
use crate::kernels::optim::scaler::state;
use crate::kernels::runtime::capture::is_capturing;
use crate::kernels::runtime::device::copy_of;
use crate::param::Parameter;
use crate::state::version;
use crate::state::version::{Version, serial};
use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, bail};
use foldhash::HashSet;
use std::collections::VecDeque;
use std::sync::Arc;

/// Gradients may wait for this many steps of other models that share the scaler.
const KEPT_SCALES: usize = 64;

pub struct Ledger {
    /// The number that names the present scale in a store's marker.
    tag: usize,
    /// Earlier scales with their tags, the newest last.
    past: VecDeque<(usize, Tensor)>,
    period: Period,
}

/// The losses that have been scaled since the last step.
#[derive(Default)]
struct Period {
    last_loss: Option<TensorId>,
    /// Whether the scale itself has been handed out, for gradients that are made some other way.
    lent: bool,
    /// Whether a loss depends on a leaf that no optimizer has. The user may carry its gradient on through the
    /// rest of a model, with a backward pass that names no scale.
    has_open_leaf: bool,
    /// The variables that the scaled losses depend on.
    variables: HashSet<TensorId>,
    /// When the first loss was scaled.
    start: usize,
}

impl Period {
    /// Whether a store that names no scale can be one that the user has filled with scaled gradients.
    fn may_explain(&self, grads: &GradStore, weights: &[Arc<Parameter>]) -> bool {
        let ids: HashSet<_> = weights.iter().map(|weight| weight.var.id()).collect();
        if ids.is_disjoint(&self.variables) {
            return self.lent || self.has_open_leaf;
        }
        // candle's own backward leaves gradients of constants in its store, and would have left the scale too.
        let is_from_candle = grads
            .get_ids()
            .any(|id| !ids.contains(id) && !self.variables.contains(id));
        self.lent || (!is_from_candle && self.passes_explain(grads, weights))
    }

    /// Whether `grad` is newer than a scaled pass of this period that reached its weight.
    fn follows_scaled_pass(&self, weight: &Parameter, grad: &Tensor) -> bool {
        (self.start..serial(grad.id())).contains(&weight.version.last_scaled_pass())
    }

    /// Whether the last pass that reached each weight was a scaled one, and its gradient is no older than that.
    fn passes_explain(&self, grads: &GradStore, weights: &[Arc<Parameter>]) -> bool {
        weights.iter().all(|weight| {
            let Some(grad) = grads.get(&weight.var) else {
                return true;
            };
            let scaled_pass = weight.version.last_scaled_pass();
            let unscaled_pass = weight.version.last_unscaled_pass();
            let was_never_reached = scaled_pass == 0 && unscaled_pass == 0;
            let is_beyond_a_leaf = self.has_open_leaf && !self.variables.contains(&weight.var.id());
            was_never_reached
                || is_beyond_a_leaf
                || (unscaled_pass < scaled_pass && self.follows_scaled_pass(weight, grad))
        })
    }

    /// Whether an old store has been filled anew from this period's passes, so that its own tag is out of date.
    fn has_refilled(&self, grads: &GradStore, weights: &[Arc<Parameter>]) -> bool {
        weights.iter().all(|weight| match grads.get(&weight.var) {
            Some(grad) => {
                self.variables.contains(&weight.var.id()) && self.follows_scaled_pass(weight, grad)
            }
            None => true,
        })
    }
}

impl Ledger {
    pub fn new() -> Self {
        Self {
            tag: version::now(),
            past: VecDeque::new(),
            period: Period::default(),
        }
    }

    pub fn scales(&self) -> Scales {
        Scales::of_tag(self.tag)
    }

    /// Scales a loss and notes that. `wide` is `loss` in f32, and `factor` a new copy of the present scale.
    pub fn scale(&mut self, loss: &Tensor, wide: &Tensor, factor: Tensor) -> Result<Tensor> {
        let period = &mut self.period;
        let variables = variables_of(std::slice::from_ref(loss))?;
        if period.last_loss == Some(loss.id()) || !Scales::of_graph(&variables).tags.is_empty() {
            bail!(
                "this loss is scaled already; a call that takes the scaler, or is its own, takes the plain loss"
            );
        }
        if period.last_loss.is_none() {
            period.start = version::now();
        }
        period.lent |= variables.is_empty() || loss.is_variable();
        period.has_open_leaf |= variables
            .iter()
            .any(|variable| Version::of_variable(variable).is_none());
        period.variables.extend(variables.iter().map(Tensor::id));
        let scaled = if variables.is_empty() || loss.elem_count() == 0 {
            wide.broadcast_mul(&factor)?
        } else {
            scale_loss(wide, factor, self.tag)?
        };
        period.last_loss = Some(scaled.id());
        Ok(scaled)
    }

    /// A tensor whose first value is the scale that the gradients of `weights` carry. `state` is the scaler's.
    pub fn scale_of(
        &self,
        grads: &GradStore,
        weights: &[Arc<Parameter>],
        state: &Tensor,
        is_off: bool,
    ) -> Result<Tensor> {
        if !is_off && self.period.last_loss.is_none() {
            bail!(
                "LossScaler::step: no loss was scaled since the last step, so these gradients would be \
                 unscaled by the wrong number. Call backward on `scaler.scale(&loss)?`, and give \
                 optimizers that share a backward pass to `step_all` together"
            );
        }
        let scales = Scales::of_store(grads, weights.iter().map(|weight| weight.var.as_tensor()));
        if is_off {
            scales.refuse_scaled("LossScaler::step", "give them to the scaler that scaled it")?;
            return Ok(state.clone());
        }
        if !scales.tags.is_empty() && scales.has_unscaled() && !self.period.has_open_leaf {
            bail!(
                "LossScaler::step: some of these gradients are of a loss that was not scaled; pass every \
                 micro-batch's loss through `scaler.scale`"
            );
        }
        let is_edited = !scales.tags.is_empty() && scales.is_scaled().is_none();
        if is_edited && self.period.has_refilled(grads, weights) {
            if !self.period.lent && !self.period.passes_explain(grads, weights) {
                bail!(
                    "LossScaler::step: these gradients were changed after a backward pass from a loss that was not \
                     scaled, and may hold its gradients; pass every micro-batch's loss through `scaler.scale`"
                );
            }
            return Ok(state.clone());
        }
        let found = scales
            .tags
            .iter()
            .map(|&tag| self.find(tag, state))
            .collect::<Result<Vec<_>>>()?;
        match &found[..] {
            [] if weights.is_empty() || self.period.may_explain(grads, weights) => {
                Ok(state.clone())
            }
            [] => bail!(
                "LossScaler::step: these gradients are of a loss that was not scaled; call backward on \
                 `scaler.scale(&loss)?`, or use `scaler.backward(&loss)`"
            ),
            [scale] => Ok(scale.clone()),
            [first, others @ ..] => {
                check_equal(first, others)?;
                Ok(first.clone())
            }
        }
    }

    fn find(&self, tag: usize, state: &Tensor) -> Result<Tensor> {
        match self.past.iter().find(|(known, _)| *known == tag) {
            Some((_, scale)) => Ok(scale.clone()),
            None if tag == self.tag => Ok(state.clone()),
            None => bail!(
                "LossScaler::step: these gradients were scaled by another scaler, or by this one before a load, a \
                 captured step or its last {KEPT_SCALES} steps; compute them again with this scaler"
            ),
        }
    }

    /// Ends the period at a step, before that moves the scale in `state`.
    pub fn close_period(&mut self, state: &Tensor, scale_moves: bool) -> Result<()> {
        // A captured step can neither keep a tensor nor free one.
        if scale_moves && !is_capturing() {
            self.past.push_back((
                self.tag,
                copy_of(&state.narrow(0, state::SCALE, 1)?, state.device())?,
            ));
            self.past
                .drain(..self.past.len().saturating_sub(KEPT_SCALES));
        }
        self.period = Period::default();
        if scale_moves {
            self.tag = version::now();
        }
        Ok(())
    }

    /// Ends the period after a captured step, which has moved the scale unseen.
    pub fn skip_period(&mut self) {
        self.period = Period::default();
        self.tag = version::now();
    }
}

/// Refuses micro-batches between which another model's step has moved the scale. It waits for the device.
fn check_equal(first: &Tensor, others: &[Tensor]) -> Result<()> {
    let read = |scale: &Tensor| scale.to_vec1::<f64>().map(|values| values[state::SCALE]);
    for other in others {
        let first = read(first)?;
        let other = read(other)?;
        if first != other {
            bail!(
                "LossScaler::step: these gradients are sums of some that were scaled by {first} and some by {other}, \
                 since another step moved the scale between them; give each model a scaler of its own"
            );
        }
    }
    Ok(())
}
