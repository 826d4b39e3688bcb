//! Tensor parallelism: the plan that says which layers of a model are split, and how.

use crate::amp::MixedVarMap;
use crate::comm::{Axis, World};
use crate::param::{LayerPlan, Marks, Style};
use candle_core::{Result, Tensor, bail};
use std::sync::Arc;

/// How [`MixedVarMap::split_layers`] splits a model, as Megatron-LM does. Each method takes the end
/// of the names of some layers: `"up"` stands for `h.0.up`, `h.1.up` and so on.
///
/// A layer that is split by its outputs must lead to one that is split by [`rows`](Self::rows),
/// through ops that work on each head or column alone. Between the two layers a rank has only its
/// own heads, so take their number from the tensors.
/// [`models::tensor_parallel`](crate::models::tensor_parallel) has the plans of this crate's
/// language models.
///
/// ```
/// # use candle_apex::distributed::TensorParallel;
/// let plan = TensorParallel::new()
///     .heads("qkv", 64, 3)
///     .rows("project")
///     .columns("up")
///     .rows("down")
///     .vocabulary("tokens");
/// ```
#[derive(Clone, Debug, Default)]
pub struct TensorParallel {
    styles: Vec<(String, Style)>,
    sequence: bool,
    /// What the model has that cannot be split.
    obstacle: Option<String>,
}

impl TensorParallel {
    /// A plan that splits nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The plan of a model that cannot be split. [`MixedVarMap::split_layers`] refuses it, and names
    /// the `obstacle`, such as "a mixture of experts".
    pub fn unsupported(obstacle: &str) -> Self {
        Self {
            obstacle: Some(obstacle.into()),
            ..Self::default()
        }
    }

    /// Splits a `Linear` by its outputs, which need not divide evenly.
    #[must_use]
    pub fn columns(self, layer: &str) -> Self {
        self.with(layer, Style::Columns)
    }

    /// Splits a `Linear` by its heads of this `size`, whose number the ranks must divide. A layer
    /// that gives q, k and v one after another has 3 `sections`, and any other has 1.
    #[must_use]
    pub fn heads(self, layer: &str, size: usize, sections: usize) -> Self {
        self.with(layer, Style::Heads { size, sections })
    }

    /// Splits a `Linear` by its inputs. The ranks add up their results.
    #[must_use]
    pub fn rows(self, layer: &str) -> Self {
        self.with(layer, Style::Rows)
    }

    /// Splits an `Embedding` or an output layer by its tokens.
    /// [`forward_linear`](crate::loss::CrossEntropy::forward_linear) then leaves the logits split,
    /// and a `Linear` gathers them.
    #[must_use]
    pub fn vocabulary(self, layer: &str) -> Self {
        self.with(layer, Style::Vocabulary)
    }

    setters! {
        /// Sequence parallelism: outside the split layers, each rank has only its share of each
        /// sequence's tokens. The tensors there are `[.., time, width]` and start from a split
        /// embedding. The ranks must divide `time`.
        sequence: bool,
    }

    fn with(mut self, layer: &str, style: Style) -> Self {
        self.styles.push((layer.into(), style));
        self
    }
}

impl MixedVarMap {
    /// Has each rank make only its slice of the plan's layers, in a world that was arranged
    /// [`with_tensor_parallel`](World::with_tensor_parallel). The initial values are those of the
    /// whole model.
    ///
    /// All ranks call it, before the model is built. Then train with a
    /// [`DataParallel`](super::DataParallel) as usual, which refuses a name in the plan that fits
    /// no layer.
    ///
    /// The ranks that share the layers must be given the same batch. They compare checksums of it,
    /// and a difference ends the job.
    pub fn split_layers(&self, world: &World, plan: TensorParallel) -> Result<()> {
        const CALL: &str = "MixedVarMap::split_layers";
        if let Some(obstacle) = &plan.obstacle {
            bail!("tensor parallelism cannot split {obstacle}; shard the weights instead");
        }
        let is_empty = self.before_building(CALL, |_| ());
        world.agree(
            CALL,
            is_empty.map(|()| format!("{plan:?} on {:?}", world.mesh)),
        )?;
        let peers = Arc::new(world.group(Axis::Tensor)?);
        let world = world.clone();
        let check_same =
            move |name: &str, tensor: &Tensor| world.check_same_input(Axis::Tensor, name, tensor);
        let plan = Arc::new(LayerPlan::new(
            peers,
            Box::new(check_same),
            plan.styles,
            plan.sequence,
        ));
        self.before_building(CALL, |rules| rules.layers = Some(plan))
    }
}

/// Whether this rank has only a part of `weight`, because tensor parallelism has split it.
pub fn is_split(weight: &Tensor) -> bool {
    Marks::of(weight).part.is_some()
}
