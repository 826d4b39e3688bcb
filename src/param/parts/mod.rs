//! The parts of a checkpoint: things that can be saved and loaded under a name.

mod master;
mod plain;
mod state_dict;
mod var_map;

pub use state_dict::StateDict;

use super::{Coordinator, OneProcess};
use crate::state::{Restorer, Saver};
use candle_core::{Result, bail};
use std::collections::HashSet;
use std::sync::Arc;

/// Something that a checkpoint can hold. To make a type of your own one, implement [`StateDict`].
///
/// | type | what is saved |
/// |---|---|
/// | [`MixedVarMap`](crate::amp::MixedVarMap) | weights, buffers and masters |
/// | [`Lora`](crate::lora::Lora) | the same without the frozen base model, and a checksum of that |
/// | this crate's optimizers | moments, step counts, the learning rate, clipping, group settings and the place in a schedule |
/// | [`Ema`](crate::optim::Ema) | the averages |
/// | [`LossScaler`](crate::amp::LossScaler) | its scale, counts and config |
/// | [`Generator`](crate::Generator) | its seed and position |
/// | [`World`](crate::distributed::World) | nothing; it makes ranks save and load together where no map or optimizer among the parts does |
/// | `candle_nn::VarMap`, `Var` | the values, loaded in place |
/// | `Tensor` | the values; loading replaces it, with the saved shape, on its own device |
/// | integers, floats, `bool`, `String` | the value, exactly |
pub trait Stateful: Part {}

impl<T: Part + ?Sized> Stateful for T {}

/// The methods behind [`Stateful`], which users can neither call nor implement.
pub trait Part {
    /// `Some` if other processes save and load the part together with this process.
    fn coordinator(&self) -> Option<Arc<dyn Coordinator>> {
        None
    }

    /// Gives the part's tensors and values to `out`.
    fn save(&self, out: &mut Saver) -> Result<()>;

    /// Adds what a load would do to the plan in `input`. It changes nothing itself, so that a load
    /// which is refused leaves every part as it was.
    fn restore<'a>(&'a mut self, input: &mut Restorer<'a>) -> Result<()>;

    /// Runs once every part has been restored.
    fn finish_restore(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The coordinator of the first part that is in a job.
pub fn coordinator_of<'a>(
    mut parts: impl Iterator<Item = &'a dyn Stateful>,
) -> Arc<dyn Coordinator> {
    parts
        .find_map(Part::coordinator)
        .unwrap_or_else(|| Arc::new(OneProcess))
}

/// Refuses names that would make the keys in a file ambiguous.
pub fn check_names<'a>(names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashSet::new();
    for name in names {
        if name.is_empty() || name.contains('/') || !seen.insert(name) {
            bail!(
                "{name:?} cannot name a part of a checkpoint; use a name of its own, not empty \
                 and with no '/'"
            );
        }
    }
    Ok(())
}
