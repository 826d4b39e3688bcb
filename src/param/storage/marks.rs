//! What a layer has to know of its weight besides the values.
//!
//! A `VarBuilder` hands a model only tensors, and a frozen weight gets a new id when it is
//! detached. So a layer finds the marks by the address of its weight's storage.

use crate::kernels::matmul::fp8::ALIGNMENT;
use crate::kernels::storage_key;
use crate::param::LayerPart;
use candle_core::{Layout, Tensor};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

#[derive(Clone, Default)]
pub struct Marks {
    /// Whether the layer is to multiply in FP8.
    pub is_fp8: bool,
    /// Whether the weight's memory is freed between the passes, so that no copy may be kept either.
    pub is_sharded: bool,
    /// This rank's part, under tensor parallelism.
    pub part: Option<Arc<LayerPart>>,
}

#[derive(Clone)]
struct Entry {
    marks: Marks,
    /// The layout of the view that was marked.
    layout: Layout,
    holder: Weak<Marked>,
}

fn marked() -> MutexGuard<'static, HashMap<usize, Entry>> {
    static MARKED: LazyLock<Mutex<HashMap<usize, Entry>>> = LazyLock::new(Mutex::default);
    MARKED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Marks {
    pub fn of(weight: &Tensor) -> Self {
        let key = storage_key(weight);
        let Some(Entry {
            mut marks, layout, ..
        }) = marked().get(&key).cloned()
        else {
            return Self::default();
        };
        // Another view of a split weight, such as its transpose, is not split in the same way.
        if *weight.layout() != layout {
            marks.part = None;
        }
        marks
    }

    /// Puts the marks on `weight` for as long as the result lives. `None` if there are no marks.
    pub fn put_on(self, weight: &Tensor) -> Option<Arc<Marked>> {
        if !self.is_fp8 && !self.is_sharded && self.part.is_none() {
            return None;
        }
        let key = storage_key(weight);
        let holder = Arc::new(Marked(weight.detach()));
        let entry = Entry {
            holder: Arc::downgrade(&holder),
            marks: self,
            layout: weight.layout().clone(),
        };
        marked().insert(key, entry);
        Some(holder)
    }

    /// Keeps any marks on `weight` for as long as the result lives, even if its map is dropped.
    pub fn hold(weight: &Tensor) -> Option<Arc<Marked>> {
        marked().get(&storage_key(weight))?.holder.upgrade()
    }
}

/// Holds a marked weight's storage, so that no other storage can take its address meanwhile.
#[derive(Debug)]
pub struct Marked(Tensor);

impl Drop for Marked {
    fn drop(&mut self) {
        let key = storage_key(&self.0);
        // The entry is dropped after the lock is released, because dropping the last weight of a
        // job waits for the other ranks.
        let entry = marked().remove(&key);
        drop(entry);
    }
}

/// Whether products in FP8 can take a weight of this shape.
pub fn suits_fp8(weight: &Tensor) -> bool {
    let is_aligned = |&size: &usize| size != 0 && size.is_multiple_of(ALIGNMENT);
    weight.rank() == 2 && weight.dims().iter().all(is_aligned)
}
