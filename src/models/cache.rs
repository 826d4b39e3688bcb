//! What generation keeps of the earlier tokens, for one block.
//!
//! There are two ways to add tokens. `append` makes new tensors, so a cache can be cloned and each
//! copy continued. `write` works in place on a batch of slots, in which each row has its own length.

use crate::ops::{Fused, TokenWriter};
use candle_core::{Result, Tensor, bail};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

#[derive(Clone, Debug, Default)]
pub struct BlockCache {
    /// The keys and then the values, each `[batch, time, heads·size]`. It is empty for a block
    /// without attention. In a batch of slots, `time` is the capacity.
    keys_and_values: Vec<Tensor>,
    /// The state of a recurrent block.
    pub state: Vec<Tensor>,
}

impl BlockCache {
    pub fn is_empty(&self) -> bool {
        self.keys_and_values.is_empty() && self.state.is_empty()
    }

    pub fn append(&mut self, mut keys: Tensor, mut values: Tensor) -> Result<(Tensor, Tensor)> {
        if let [past_keys, past_values] = &self.keys_and_values[..] {
            keys = Tensor::fused_cat(&[past_keys, &keys], 1)?;
            values = Tensor::fused_cat(&[past_values, &values], 1)?;
        }
        self.keys_and_values = vec![keys.clone(), values.clone()];
        Ok((keys, values))
    }

    /// Writes one token for each row, and returns the keys and values that the step covers.
    pub fn write(
        &mut self,
        keys: &Tensor,
        values: &Tensor,
        step: &SlotStep,
    ) -> Result<(Tensor, Tensor)> {
        let [all_keys, all_values] = &self.keys_and_values[..] else {
            bail!("a block cached keys and values for a later token, and none for the prompt");
        };
        step.writer.write([all_keys, all_values], [keys, values])?;
        let length = step.key_count();
        Ok((
            all_keys.narrow(1, 0, length)?,
            all_values.narrow(1, 0, length)?,
        ))
    }

    /// A batch of `rows` empty slots with room for one token, for a block whose cache is like `self`.
    pub fn empty_slots(&self, rows: usize) -> Result<Self> {
        let mut slots = Self::default();
        for tensor in &self.keys_and_values {
            let shape = (rows, 1, tensor.dim(2)?);
            let zeros = Tensor::zeros(shape, tensor.dtype(), tensor.device())?;
            slots.keys_and_values.push(zeros);
        }
        for tensor in &self.state {
            let mut shape = tensor.dims().to_vec();
            shape[0] = rows;
            let zeros = Tensor::zeros(shape, tensor.dtype(), tensor.device())?;
            slots.state.push(zeros);
        }
        Ok(slots)
    }

    /// Gives each slot room for `capacity` tokens, which must be no less than it has.
    pub fn grow(&mut self, capacity: usize) -> Result<()> {
        for tensor in &mut self.keys_and_values {
            let (rows, _, width) = tensor.dims3()?;
            let larger = Tensor::zeros((rows, capacity, width), tensor.dtype(), tensor.device())?;
            larger.slice_set(tensor, 1, 0)?;
            *tensor = larger;
        }
        Ok(())
    }

    /// Removes some slots' tokens. Hiding them is not enough, since a hidden NaN still reaches a
    /// product.
    pub fn clear_slots(&self, slots: &Range<usize>) -> Result<()> {
        for tensor in &self.keys_and_values {
            tensor.narrow(0, slots.start, slots.len())?.zero_set()?;
        }
        Ok(())
    }

    /// Copies rows of `source` into slots.
    pub fn fill_slots(&self, fill: &Fill, source: &Self) -> Result<()> {
        for (slots, rows) in self.keys_and_values.iter().zip(&source.keys_and_values) {
            let tokens = fill.for_each_slot(&rows.narrow(1, 0, fill.length)?)?;
            let own_slots = slots.narrow(0, fill.slots.start, fill.slots.len())?;
            own_slots.slice_set(&tokens, 1, 0)?;
        }
        for (slots, rows) in self.state.iter().zip(&source.state) {
            slots.slice_set(&fill.for_each_slot(rows)?, 0, fill.slots.start)?;
        }
        Ok(())
    }

    /// Overwrites the slots' state with that of `stepped`, a clone that has taken a step. The tensors
    /// stay the same ones, as a captured step needs.
    pub fn take_state(&self, stepped: &Self) -> Result<()> {
        let mut values = Vec::new();
        for new in &stepped.state {
            // A block may hand on a view of its old state, which is about to be overwritten.
            let is_old = self.state.iter().any(|old| shares_storage(old, new));
            values.push(if is_old {
                new.force_contiguous()?
            } else {
                new.fused_contiguous()?
            });
        }
        for (slots, new) in self.state.iter().zip(values) {
            slots.slice_set(&new, 0, 0)?;
        }
        Ok(())
    }

    /// Keeps only the slots with these indices.
    pub fn keep_slots(&mut self, rows: &Tensor) -> Result<()> {
        for tensor in self.keys_and_values.iter_mut().chain(&mut self.state) {
            *tensor = tensor.fused_index_select(rows, 0)?;
        }
        Ok(())
    }
}

fn shares_storage(a: &Tensor, b: &Tensor) -> bool {
    let address = |tensor: &Tensor| std::ptr::from_ref(&*tensor.storage_and_layout().0);
    address(a) == address(b)
}

/// Neighbouring slots that one copy fills with prompts of one length.
pub struct Fill {
    pub slots: Range<usize>,
    /// The prompts' rows in their own cache: one for each slot, or one for all.
    rows: Range<usize>,
    pub length: usize,
}

impl Fill {
    pub fn new(slot: usize, row: usize, length: usize) -> Self {
        Self {
            slots: slot..slot + 1,
            rows: row..row + 1,
            length,
        }
    }

    /// Takes one more slot if the same copy can fill it, and returns whether it did.
    pub fn try_to_add(&mut self, slot: usize, row: usize, length: usize) -> bool {
        let is_same_row = self.rows == (row..row + 1);
        let is_next_row = self.rows.end == row && self.rows.len() == self.slots.len();
        let fits = self.slots.end == slot && self.length == length && (is_same_row || is_next_row);
        if fits {
            self.slots.end = slot + 1;
            self.rows.end = row + 1;
        }
        fits
    }

    /// Each slot's row of `all_rows`, as a contiguous tensor.
    fn for_each_slot(&self, all_rows: &Tensor) -> Result<Tensor> {
        let rows = all_rows.narrow(0, self.rows.start, self.rows.len())?;
        let mut shape = rows.dims().to_vec();
        shape[0] = self.slots.len();
        rows.broadcast_as(shape)?.fused_contiguous()
    }
}

/// One step of generation in a batch of slots: a token for each row, at a position of its own. The
/// host does not read the positions, so the step can be captured.
#[derive(Debug)]
pub struct SlotStep {
    /// u32 `[rows, 1]`.
    positions: Tensor,
    /// The u32 numbers from 0 on, for at least as many keys as the longest row has.
    key_positions: Tensor,
    writer: TokenWriter,
    /// The key mask for each window, which all blocks share.
    masks: Mutex<HashMap<Option<usize>, Tensor>>,
}

impl SlotStep {
    pub fn new(positions: Tensor, key_positions: Tensor) -> Result<Self> {
        Ok(Self {
            writer: TokenWriter::new(&positions, key_positions.elem_count())?,
            positions,
            key_positions,
            masks: Mutex::default(),
        })
    }

    fn key_count(&self) -> usize {
        self.key_positions.elem_count()
    }

    /// The keys that each row's new token sees, as u8 `[rows, key_count]`.
    pub fn key_mask(&self, window: Option<usize>) -> Result<Tensor> {
        let mut masks = self.masks.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(mask) = masks.get(&window) {
            return Ok(mask.clone());
        }
        let keys = self.key_positions.unsqueeze(0)?;
        let mut mask = keys.broadcast_le(&self.positions)?;
        if let Some(window) = window.filter(|&window| window < self.key_count()) {
            let first_to_miss = keys.affine(1.0, window as f64)?;
            mask = mask.mul(&first_to_miss.broadcast_gt(&self.positions)?)?;
        }
        masks.insert(window, mask.clone());
        Ok(mask)
    }
}
