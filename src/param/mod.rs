//! Parameters: what each is, its master, the part of it that is held here, and the map that names them.

mod adapted;
mod buffers;
mod builder;
mod coordinator;
mod fp8;
mod init;
mod master;
mod parameter;
mod peers;
mod precision;
mod registry;
mod saved;
mod value;
mod var_map;

pub use adapted::{Adapted, Adapter, AdapterRules, Mode};
pub use buffers::{Buffers, Snapshot};
pub use coordinator::{
    Coordinator, Findings, OneProcess, OptimizerPlan, Owner, ParameterPlan, Partition, StepPlan, or_abort,
};
pub use fp8::{Fp8Mark, suits_fp8};
pub use parameter::{Parameter, Role};
pub use peers::Peers;
pub use precision::Precision;
pub use var_map::MixedVarMap;
