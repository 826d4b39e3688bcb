//! The named tensors that each part of a language model hands to the next.

use super::Packed;
use crate::ops::{self, Fused, Norm};
use candle_core::{DType, Module, Result, Tensor, bail};
use std::collections::BTreeMap;

/// The tensors that flow through a language model, by name. Each [`Part`](super::Part) reads some
/// and sets some, and the others pass it by, through recomputation and between a pipeline's stages.
///
/// The residual stream is kept as two tensors: the hidden states, and a branch that has yet to be
/// added to them. [`normalize`](Self::normalize) adds the two in the kernel that normalizes them.
#[derive(Clone, Debug, Default)]
pub struct Stream {
    tensors: BTreeMap<&'static str, Tensor>,
}

impl Stream {
    /// The tokens, as integers `[batch, time]`. Only the first part has them.
    pub const TOKENS: &str = "tokens";
    /// Each token's position, as integers `[batch, time]`. Without it, each row starts at 0.
    pub const POSITIONS: &str = "positions";
    /// Each token's document, if the rows are [`Packed`].
    pub const DOCUMENTS: &str = "documents";
    /// The sum of the losses that the parts have [added](Self::add_loss), as an f32 scalar.
    pub const SIDE_LOSS: &str = "side_loss";

    pub(super) const HIDDEN: &str = "hidden";
    pub(super) const BRANCH: &str = "branch";

    /// The tensor of this name. It is an error if the stream has none.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        match self.find(name) {
            Some(tensor) => Ok(tensor),
            None => bail!(
                "the stream has no {name:?}, only {:?}; an earlier part must set it",
                Vec::from_iter(self.names())
            ),
        }
    }

    /// The tensor of this name, if the stream has one.
    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// Sets a tensor for the later parts. Its name must be one of the architecture's
    /// [`stream_names`](super::Architecture::stream_names).
    pub fn set(&mut self, name: &'static str, tensor: Tensor) {
        self.tensors.insert(name, tensor);
    }

    /// Takes a tensor out, so that it is not kept or sent on for parts that do not need it.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.tensors.remove(name)
    }

    /// Adds `term` to the tensor of this name, or sets it if there is none.
    pub fn accumulate(&mut self, name: &'static str, term: &Tensor) -> Result<()> {
        let sum = match self.find(name) {
            Some(earlier) => earlier.fused_add(term)?,
            None => term.clone(),
        };
        self.set(name, sum);
        Ok(())
    }

    /// Adds a scalar to the model's loss, such as a router's balancing loss.
    pub fn add_loss(&mut self, loss: &Tensor) -> Result<()> {
        if loss.elem_count() != 1 {
            bail!(
                "Stream::add_loss: the loss has shape {:?}; it must be one number",
                loss.dims()
            );
        }
        let scalar = loss.fused_to_dtype(DType::F32)?.reshape(())?;
        self.accumulate(Self::SIDE_LOSS, &scalar)
    }

    /// The hidden states, `[batch, time, width]`, with every branch added.
    pub fn hidden(&mut self) -> Result<Tensor> {
        if let Some(branch) = self.remove(Self::BRANCH) {
            let sum = ops::add(&branch, self.get(Self::HIDDEN)?)?;
            self.set(Self::HIDDEN, sum);
        }
        self.get(Self::HIDDEN).cloned()
    }

    /// Replaces the hidden states, with whatever branch was still to be added to them.
    pub fn set_hidden(&mut self, hidden: Tensor) {
        self.remove(Self::BRANCH);
        self.set(Self::HIDDEN, hidden);
    }

    /// Adds a branch's result to the hidden states, as a residual connection does.
    pub fn add_branch(&mut self, branch: Tensor) -> Result<()> {
        self.hidden()?;
        self.set(Self::BRANCH, branch);
        Ok(())
    }

    /// The `norm` of the [`hidden`](Self::hidden) states, which stay in the stream as they are.
    pub fn normalize(&mut self, norm: &Norm) -> Result<Tensor> {
        let Some(branch) = self.remove(Self::BRANCH) else {
            return norm.forward(self.get(Self::HIDDEN)?);
        };
        let (normalized, sum) = norm.forward_residual(&branch, self.get(Self::HIDDEN)?)?;
        self.set(Self::HIDDEN, sum);
        Ok(normalized)
    }

    /// Adds the side loss to `loss`, if there is one.
    pub fn with_side_loss(&self, loss: Tensor) -> Result<Tensor> {
        match self.find(Self::SIDE_LOSS) {
            Some(side_loss) => loss.fused_add(side_loss),
            None => Ok(loss),
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.tensors.keys().copied()
    }
}

/// The input for rows of tokens `[batch, time]` that are one document each.
impl From<&Tensor> for Stream {
    fn from(tokens: &Tensor) -> Self {
        let mut stream = Self::default();
        stream.set(Self::TOKENS, tokens.clone());
        stream
    }
}

/// The input for packed rows.
impl From<&Packed> for Stream {
    fn from(packed: &Packed) -> Self {
        let mut stream = Self::from(&packed.tokens);
        stream.set(Self::POSITIONS, packed.positions.clone());
        stream.set(Self::DOCUMENTS, packed.documents.clone());
        stream
    }
}
