//! What a component puts in a checkpoint: named tensors, and named values as text.

mod plain;
mod restorer;

pub use restorer::{Layout, Restorer};

use crate::comm::World;
use candle_core::{Result, Tensor};
use std::collections::BTreeMap;
use std::ops::{Deref, Range};

/// Something that a checkpoint can hold. It cannot be implemented elsewhere.
///
/// | type | what is saved |
/// |---|---|
/// | [`MixedVarMap`](crate::amp::MixedVarMap) | weights and masters |
/// | this crate's optimizers | moments, step counts, the learning rate, clipping, group settings and the place in a schedule |
/// | [`LossScaler`](crate::amp::LossScaler) | its scale, counts and config |
/// | [`Generator`](crate::Generator) | its seed and position |
/// | [`World`](crate::distributed::World) | nothing; it makes ranks save and load together where no map or optimizer among the parts does |
/// | `candle_nn::VarMap`, `Var` | the values, loaded in place |
/// | `Tensor` | the values; loading replaces it, with the saved shape, on its own device |
/// | integers, floats, `bool`, `String` | the value, exactly |
pub trait Stateful: Part {}

impl<T: Part + ?Sized> Stateful for T {}

pub trait Part {
    /// The job of several ranks that it belongs to, all of which then save and load together.
    fn world(&self) -> Option<World> {
        None
    }

    fn save(&self, out: &mut Saver) -> Result<()>;

    /// Says what a load would do, and changes nothing.
    fn restore<'a>(&'a mut self, input: &mut Restorer<'a>) -> Result<()>;
}

impl Part for World {
    fn world(&self) -> Option<World> {
        (self.size() > 1).then(|| self.clone())
    }

    fn save(&self, _: &mut Saver) -> Result<()> {
        Ok(())
    }

    fn restore<'a>(&'a mut self, _: &mut Restorer<'a>) -> Result<()> {
        Ok(())
    }
}

/// The job that any of the named parts belongs to.
pub fn world_of<'a>(parts: &[(&str, impl Deref<Target = dyn Stateful + 'a>)]) -> Option<World> {
    parts.iter().find_map(|(_, part)| part.world())
}

/// Where a part's state came from, by which ranks tell that theirs are alike without reading it.
#[derive(Debug, Default)]
pub struct History {
    /// The checksum of the checkpoint that it was last loaded from.
    pub loaded: Option<String>,
    /// Those since.
    pub steps: u64,
}

/// The name in the file of a part's `key`. A part that is one thing has the empty key.
fn full_name(part: &str, key: &str) -> String {
    if key.is_empty() { part.into() } else { format!("{part}/{key}") }
}

#[derive(Default)]
pub struct Saver {
    /// The part that is being saved.
    pub part: String,
    /// Contiguous, and sharing the storage of the live tensors.
    pub tensors: BTreeMap<String, Tensor>,
    /// For those that are only this rank's shard: the shape of the whole, and the shard's first element.
    pub shards: BTreeMap<String, (Vec<usize>, usize)>,
    pub values: BTreeMap<String, String>,
}

impl Saver {
    pub fn tensor(&mut self, key: &str, tensor: &Tensor) -> Result<()> {
        crate::kernels::check_device(tensor.device())?;
        self.tensors.insert(full_name(&self.part, key), tensor.detach().contiguous()?);
        Ok(())
    }

    /// `tensor` is the `elements` of a tensor that is shaped like `whole`.
    pub fn shard(
        &mut self,
        key: &str,
        whole: &Tensor,
        elements: &Range<usize>,
        tensor: &Tensor,
    ) -> Result<()> {
        if elements.len() != whole.elem_count() {
            self.shards.insert(full_name(&self.part, key), (whole.dims().into(), elements.start));
        }
        self.tensor(key, tensor)
    }

    pub fn value(&mut self, key: &str, value: impl ToString) {
        self.values.insert(full_name(&self.part, key), value.to_string());
    }

    /// Several numbers as one value, each with the digits that give it back exactly.
    pub fn numbers(&mut self, key: &str, numbers: &[f64]) {
        self.value(key, numbers.iter().map(|number| format!("{number:?}")).collect::<Vec<_>>().join(" "));
    }
}
