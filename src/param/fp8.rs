//! The weights whose linear layers multiply in FP8.
//!
//! A builder hands a model only tensors, and a frozen one under a new id. So a `Linear` finds the mark by its weight's storage.

use crate::kernels::fp8::ALIGNMENT;
use crate::kernels::storage_key;
use candle_core::Tensor;
use std::collections::HashSet;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

fn marked() -> MutexGuard<'static, HashSet<usize>> {
    static MARKED: LazyLock<Mutex<HashSet<usize>>> = LazyLock::new(Mutex::default);
    MARKED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It holds the weight's storage, so that no other can have that address meanwhile.
pub struct Fp8Mark(Tensor);

impl Fp8Mark {
    pub fn new(weight: &Tensor) -> Self {
        let key = storage_key(weight);
        marked().insert(key);
        Self(weight.detach())
    }

    pub fn is_on(weight: &Tensor) -> bool {
        let key = storage_key(weight);
        marked().contains(&key)
    }
}

impl Drop for Fp8Mark {
    fn drop(&mut self) {
        let key = storage_key(&self.0);
        marked().remove(&key);
    }
}

/// Whether products in FP8 can take a weight of this shape.
pub fn suits_fp8(weight: &Tensor) -> bool {
    matches!(*weight.dims(), [outs, ins] if outs * ins != 0 && (outs | ins).is_multiple_of(ALIGNMENT))
}
