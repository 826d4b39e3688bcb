//! Parameters, and the map that names them.
//!
//! This file has [`Parameter`] itself. `storage` says in what form its values are kept, `placement`
//! which part of it this process holds, and `parts` how it goes into a checkpoint.

pub mod parts;
pub mod placement;
pub mod storage;

mod buffers;
mod builder;
mod draws;
mod init;
mod precision;
mod registry;
mod rules;
mod var_map;
mod weights;

pub use buffers::{Buffers, Snapshot};
pub use draws::DrawSeed;
pub use placement::coordinator::{
    Coordinator, Findings, OneProcess, OptimizerPlan, Owner, ParameterPlan, Partition, StepPlan,
    Write, Writers, or_abort,
};
pub use placement::layer_part::{LayerPart, LayerPlan, Style};
pub use placement::peers::Peers;
pub use placement::sharded::{Replicas, Sharded, build_block};
pub use precision::Precision;
pub use registry::Maker;
pub use storage::adapted::{
    Adapted, Adapter, AdapterRules, Mode, TOKEN_ROWS_SUFFIX, is_stack, layer_of, merge,
};
pub use storage::marks::{Marks, suits_fp8};
pub use var_map::MixedVarMap;
pub use weights::Weights;

use crate::state::Shard;
use crate::state::version::Version;
use candle_core::{DType, Result, Tensor, Var, bail};
use draws::ModelDraws;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
pub(crate) use storage::marks::Marked;
use storage::master::MasterCell;

/// Chooses parameters or layers by their names.
pub type NameTest = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// What changes a parameter's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// An optimizer trains it, unless it is frozen.
    Weight,
    /// The model updates it by itself. It is saved and loaded, and never optimized.
    Buffer,
    /// Only a load changes it, as with the codes and scales of a quantized weight.
    Constant,
}

impl Role {
    /// Guesses the role of a tensor from its name and dtype. A `VarBuilder` has no way to say that
    /// a tensor is a buffer, so candle's BatchNorm asks for its statistics as it does for weights.
    pub fn by_convention(name: &str, dtype: DType) -> Self {
        let last_component = name.rsplit('.').next();
        let is_statistic = matches!(last_component, Some("running_mean" | "running_var"));
        // transformers keeps these as buffers that nothing updates.
        let is_fixed = matches!(
            last_component,
            Some("e_score_correction_bias" | "layer_scalar")
        );
        if is_statistic || dtype.is_int() {
            Self::Buffer
        } else if is_fixed {
            Self::Constant
        } else {
            Self::Weight
        }
    }
}

/// One weight or buffer, shared by its map and its optimizers.
pub struct Parameter {
    pub name: String,
    /// The values that this process holds.
    pub var: Var,
    pub role: Role,
    /// The full tensor's shape, and the part of it that `var` holds.
    pub shard: Shard,
    /// When `var` was last overwritten.
    pub version: Arc<Version>,
    /// The buffers of the parameter's model.
    pub buffers: Buffers,
    /// The weights of the parameter's model, if it is one of them and a `MixedVarMap` made it.
    pub weights: Option<Weights>,
    /// Set if the weight has an adapter or is kept in NF4.
    pub adapted: Option<Arc<Adapted>>,
    /// Set if tensor parallelism splits the weight.
    pub part: Option<Arc<LayerPart>>,
    /// Set if each replica keeps only some of the weight's rows.
    pub sharded: Option<Sharded>,
    /// The id of the import that gave it its value: 0 before any, and after `MixedVarMap::set`.
    pub imported_by: AtomicUsize,
    /// Whether an import has tied it to another name, or transposed it.
    pub is_tied_or_transposed: AtomicBool,
    /// Keeps the weight's [`Marks`] findable for as long as the parameter lives.
    marked: Option<Arc<Marked>>,
    /// What the dropout of the parameter's model draws by, if a `MixedVarMap` made it.
    draws: Option<Arc<ModelDraws>>,
    master: Arc<MasterCell>,
    is_frozen: AtomicBool,
    /// Whether the parameter has ever been other than frozen.
    was_unfrozen: AtomicBool,
    /// Whether the last model to ask for the weight got it detached, and so gives it no gradient.
    is_detached: AtomicBool,
    /// Set when the parameter joins a job. It then holds `None` if the job is this process alone.
    coordinator: OnceLock<Option<Arc<dyn Coordinator>>>,
}

impl Parameter {
    /// Makes a parameter of a variable that is whole and in no job.
    pub fn adopt(name: String, var: Var, role: Role, buffers: Buffers) -> Self {
        // Two optimizers of one variable share its master, or each would undo the other's steps.
        let master = match registry::find(var.id(), |_| true) {
            Some(earlier) => earlier.master.clone(),
            None => Arc::new(MasterCell::new(&var)),
        };
        Self {
            shard: Shard::whole(var.dims()),
            version: Version::of(&var, &name),
            master,
            weights: None,
            adapted: None,
            part: None,
            sharded: None,
            imported_by: AtomicUsize::new(0),
            is_tied_or_transposed: AtomicBool::new(false),
            marked: None,
            draws: None,
            is_frozen: AtomicBool::new(false),
            was_unfrozen: AtomicBool::new(false),
            is_detached: AtomicBool::new(false),
            coordinator: OnceLock::new(),
            name,
            var,
            role,
            buffers,
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen.load(Relaxed)
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.is_frozen.store(frozen, Relaxed);
        if !frozen {
            self.was_unfrozen.store(true, Relaxed);
        }
    }

    /// The word that a checkpoint has for whether the parameter is frozen.
    pub fn training_state(&self) -> &'static str {
        if self.is_frozen() {
            "frozen"
        } else {
            "trainable"
        }
    }

    pub fn is_trainable(&self) -> bool {
        self.role == Role::Weight && !self.is_frozen()
    }

    /// Whether no step or forward pass can ever have changed the parameter.
    pub fn is_untrained(&self) -> bool {
        match self.role {
            Role::Weight => !self.was_unfrozen.load(Relaxed),
            Role::Buffer => false,
            Role::Constant => true,
        }
    }

    pub fn is_detached(&self) -> bool {
        self.is_detached.load(Relaxed)
    }

    /// Whether the weight is sharded or split by tensor parallelism, even if over only one rank.
    pub fn is_split(&self) -> bool {
        self.part.is_some() || self.sharded.is_some()
    }

    /// Refuses a split weight, for a `call` that needs the whole one.
    pub fn refuse_split(&self, call: &str, fix: &str) -> Result<()> {
        if self.is_split() {
            bail!(
                "{call}: {:?} is split over the ranks, by sharding or tensor parallelism; {fix}",
                self.name
            );
        }
        Ok(())
    }

    pub fn is_in_a_job(&self) -> bool {
        self.coordinator.get().is_some()
    }

    /// Makes the parameter part of a job. `coordinator` is `None` if the job has one process.
    pub fn join_job(&self, coordinator: Option<Arc<dyn Coordinator>>) {
        if let Some(draws) = &self.draws
            && let Some(coordinator) = &coordinator
        {
            draws.join_replica(coordinator.replica());
        }
        self.coordinator.get_or_init(|| coordinator);
    }

    /// `None` unless other processes take part in the parameter's training.
    pub fn coordinator(&self) -> Option<&Arc<dyn Coordinator>> {
        self.coordinator.get()?.as_ref()
    }

    /// The tensor to give to a model.
    ///
    /// A frozen weight is detached, so that backward spends nothing on it. A buffer never is,
    /// because candle's layers copy a buffer that is no variable, and would then miss a load.
    pub fn hand_out(&self) -> Tensor {
        let is_detached = self.is_frozen() && self.role == Role::Weight;
        if self.is_detached.swap(is_detached, Relaxed) != is_detached {
            self.buffers.note_detachment();
        }
        // An adapted weight is detached already, and its layer finds the adapter by the tensor's
        // id.
        if is_detached && self.adapted.is_none() {
            self.like().detach()
        } else {
            self.like().clone()
        }
    }
}
