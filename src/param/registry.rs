//! Finds a parameter by its variable.
//!
//! `Optimizer::new` is given only variables, and still needs each one's master, role, frozen flag
//! and process group.

use super::Parameter;
use candle_core::TensorId;
use foldhash::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

/// What made a parameter.
#[derive(Clone, Copy, PartialEq)]
pub enum Maker {
    MixedVarMap,
    /// An optimizer, from a named variable of a `candle_nn::VarMap`.
    ForVarMap,
    /// An optimizer, from a variable with no name.
    OptimizerNew,
}

struct Entry {
    parameter: Weak<Parameter>,
    maker: Maker,
}

/// A variable outside any `MixedVarMap` has an entry for each optimizer that holds it.
fn parameters() -> MutexGuard<'static, HashMap<TensorId, Vec<Entry>>> {
    static PARAMETERS: LazyLock<Mutex<HashMap<TensorId, Vec<Entry>>>> =
        LazyLock::new(Mutex::default);
    PARAMETERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The variable's latest parameter among those whose maker is accepted.
pub(super) fn find(variable: TensorId, accepts: impl Fn(Maker) -> bool) -> Option<Arc<Parameter>> {
    let parameters = parameters();
    let latest_first = parameters.get(&variable)?.iter().rev();
    latest_first
        .filter(|entry| accepts(entry.maker))
        .find_map(|entry| entry.parameter.upgrade())
}

impl Parameter {
    /// Makes the parameter findable for as long as it lives.
    pub fn register(self, maker: Maker) -> Arc<Self> {
        let parameter = Arc::new(self);
        parameter.buffers.add(&parameter);
        if let Some(weights) = &parameter.weights {
            weights.add(&parameter.var);
        }
        let entry = Entry {
            parameter: Arc::downgrade(&parameter),
            maker,
        };
        let variable = parameter.var.id();
        parameters().entry(variable).or_default().push(entry);
        parameter
    }

    /// The variable's parameter, if a map of either kind has named it.
    pub fn registered_for(variable: TensorId) -> Option<Arc<Self>> {
        find(variable, |maker| maker != Maker::OptimizerNew)
    }

    /// The variable's parameter, if a `MixedVarMap` has made it.
    pub fn in_a_map(variable: TensorId) -> Option<Arc<Self>> {
        find(variable, |maker| maker == Maker::MixedVarMap)
    }
}

impl Drop for Parameter {
    fn drop(&mut self) {
        if let Some(weights) = &self.weights {
            weights.remove(&self.var);
        }
        let mut parameters = parameters();
        let Some(entries) = parameters.get_mut(&self.var.id()) else {
            return;
        };
        entries.retain(|entry| entry.parameter.strong_count() != 0);
        if entries.is_empty() {
            parameters.remove(&self.var.id());
        }
    }
}
