//! Finds a map's parameter by its variable, so that an optimizer which is given only the variable still
//! has its master, its frozen flag and its place in a job.

use super::Parameter;
use candle_core::{TensorId, Var};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

fn lock() -> MutexGuard<'static, HashMap<TensorId, Weak<Parameter>>> {
    static PARAMETERS: LazyLock<Mutex<HashMap<TensorId, Weak<Parameter>>>> = LazyLock::new(Mutex::default);
    PARAMETERS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Parameter {
    /// For a map, which makes it findable for as long as it lives.
    pub(super) fn registered(self) -> Arc<Self> {
        let parameter = Arc::new(self);
        lock().insert(parameter.var.id(), Arc::downgrade(&parameter));
        parameter
    }

    pub fn in_a_map(var: &Var) -> Option<Arc<Self>> {
        lock().get(&var.id())?.upgrade()
    }
}

impl Drop for Parameter {
    fn drop(&mut self) {
        lock().remove(&self.var.id());
    }
}
