//! Training state and pretrained weights in safetensors files.
//!
//! A checkpoint holds named parts, each of which is [`Stateful`]. A save never harms the file that
//! was there, and a load that is refused changes nothing. [`Manager`] keeps a folder of
//! checkpoints. [`Import`] and [`Export`] exchange weights with other programs.
//! `docs/checkpoints.md` gives the format.
//!
//! ```
//! # use candle_apex::amp::{MixedVarMap, Precision};
//! # use candle_apex::checkpoint;
//! # use candle_apex::optim::{AdamConfig, FusedAdam};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("run.safetensors");
//! # let mut vars = MixedVarMap::new(Precision::Bf16);
//! # candle_apex::linear(4, 4, vars.var_builder(&candle_core::Device::Cpu))?;
//! # let mut adam = FusedAdam::for_vars(&vars, AdamConfig::new(1e-3))?;
//! let mut step = 100;
//! checkpoint::save(&path, &[("model", &vars), ("adam", &adam), ("step", &step)])?;
//! checkpoint::load(&path, &mut [("model", &mut vars), ("adam", &mut adam), ("step", &mut step)])?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod disk;
mod error;
mod export;
mod format;
mod import;
mod load;
mod manager;
mod parts;
mod run_folder;
mod save;
mod stored;
mod tensor_file;
mod workers;
mod writer;

#[cfg(feature = "hub")]
pub(crate) use disk::{AtomicFile, refuse_link};
pub(crate) use error::BadFileMessage;
pub(crate) use export::AdapterExtras;
#[cfg(feature = "hub")]
pub(crate) use export::Weights;
pub(crate) use import::{read_json, tensor_names};

pub use crate::param::parts::{StateDict, Stateful};
pub use error::{BadFile, Fault, LoadReport};
pub use export::Export;
pub use import::{Import, stored_dtype};
pub use load::{load, load_partial};
pub use manager::Manager;
pub use save::save;

/// Maps a tensor's name to another, or to `None` to leave the tensor out.
type Rename<'a> = Box<dyn Fn(&str) -> Option<String> + 'a>;

/// Picks tensors by their names.
type NameTest<'a> = Box<dyn Fn(&str) -> bool + 'a>;

/// Two names for one weight.
#[derive(Clone, Debug)]
struct Tie {
    alias: String,
    name: String,
}
