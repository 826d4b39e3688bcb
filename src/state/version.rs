//! When a tensor was last overwritten in place, so that backward can refuse a graph that is older.
//!
//! Time is counted in tensor ids, which candle hands out in rising order.

use crate::kernels::storage_key;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Error, Storage, Tensor, TensorId};
use foldhash::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

/// The number in a tensor's id, which says when the tensor was made.
pub fn serial(id: TensorId) -> usize {
    struct Number(usize);
    impl Hasher for Number {
        fn write(&mut self, bytes: &[u8]) {
            self.0 = bytes.try_into().map_or(0, usize::from_ne_bytes);
        }
        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }
    let mut number = Number(0);
    id.hash(&mut number);
    number.0
}

/// A time that is later than every tensor so far, and that no other call returns.
pub fn now() -> usize {
    let storage = Storage::Cpu(CpuStorage::U8(Vec::new()));
    serial(Tensor::from_storage(storage, 0, BackpropOp::none(), false).id())
}

/// The time of the last write to one storage. All views of the storage share it.
#[derive(Debug)]
pub struct Version {
    /// Tells this storage from a later one at the same address.
    variable: TensorId,
    name: String,
    written: AtomicUsize,
    writes: AtomicUsize,
    last_scaled_pass: AtomicUsize,
    last_unscaled_pass: AtomicUsize,
}

/// Entries are never removed, since a graph may outlive the optimizer that wrote to its weights. One that is
/// left behind is harmless: its time is earlier than any graph of a new storage at that address.
fn versions() -> MutexGuard<'static, HashMap<usize, Arc<Version>>> {
    static VERSIONS: LazyLock<Mutex<HashMap<usize, Arc<Version>>>> = LazyLock::new(Mutex::default);
    VERSIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Version {
    /// The version of a variable, which errors will call `name`.
    pub fn of(variable: &Tensor, name: &str) -> Arc<Self> {
        let key = storage_key(variable);
        let mut versions = versions();
        if let Some(known) = versions
            .get(&key)
            .filter(|known| known.variable == variable.id())
        {
            return known.clone();
        }
        let version = Arc::new(Self {
            variable: variable.id(),
            name: name.into(),
            written: 0.into(),
            writes: 0.into(),
            last_scaled_pass: 0.into(),
            last_unscaled_pass: 0.into(),
        });
        versions.insert(key, version.clone());
        version
    }

    /// The version of whatever variable `tensor` is a view of, if one has been registered.
    pub fn find(tensor: &Tensor) -> Option<Arc<Self>> {
        Self::at(storage_key(tensor))
    }

    /// The version of this very variable, and not one that an earlier storage has left at its address.
    pub fn of_variable(variable: &Tensor) -> Option<Arc<Self>> {
        Self::find(variable).filter(|version| version.variable == variable.id())
    }

    /// [`find`](Self::find) by a storage key.
    pub fn at(key: usize) -> Option<Arc<Self>> {
        versions().get(&key).cloned()
    }

    /// 0 if it has never been written.
    pub fn written(&self) -> usize {
        self.written.load(Relaxed)
    }

    /// How often it may have been written. Unlike the time, that is never taken back.
    pub fn writes(&self) -> usize {
        self.writes.load(Relaxed)
    }

    pub fn mark_written(&self, time: usize) {
        self.replace_time(time);
    }

    fn replace_time(&self, time: usize) -> usize {
        self.writes.fetch_add(1, Relaxed);
        self.written.fetch_max(time, Relaxed)
    }

    /// When the last pass from a scaled loss began that gave the variable a gradient, or 0.
    pub fn last_scaled_pass(&self) -> usize {
        self.last_scaled_pass.load(Relaxed)
    }

    /// The same for a loss that was not scaled.
    pub fn last_unscaled_pass(&self) -> usize {
        self.last_unscaled_pass.load(Relaxed)
    }

    /// Notes that a pass which began at `time` has given the variable a gradient.
    pub fn mark_differentiated(&self, time: usize, is_scaled: bool) {
        let last_pass = if is_scaled {
            &self.last_scaled_pass
        } else {
            &self.last_unscaled_pass
        };
        last_pass.fetch_max(time, Relaxed);
    }

    /// The error of a backward pass that needs the value from before the last write.
    pub fn stale(&self) -> Error {
        Error::msg(format!(
            "backward needs {:?} as it was in the forward pass, but a step, a load or `set` has changed it since; \
             run backward before the change, or run forward again after it",
            self.name
        ))
    }
}

/// The writes of one optimizer step. Only the device knows whether it is skipped, so they count until the host
/// has learnt that it was.
#[derive(Default)]
pub struct StepWrites {
    time: usize,
    /// Each version with its time before the step.
    before: Vec<(Arc<Version>, usize)>,
}

impl StepWrites {
    pub fn mark<'a>(versions: impl Iterator<Item = &'a Arc<Version>>) -> Self {
        let time = now();
        Self {
            time,
            before: versions
                .map(|own| (own.clone(), own.replace_time(time)))
                .collect(),
        }
    }

    /// Leaves alone what has been written again since.
    pub fn undo(&self) {
        for (version, before) in &self.before {
            version
                .written
                .compare_exchange(self.time, *before, Relaxed, Relaxed)
                .ok();
        }
    }
}
