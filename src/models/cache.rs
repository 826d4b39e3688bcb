//! What generation keeps of the earlier tokens, for one block.
//!
//! There are two ways to add tokens. `append` makes new tensors, so a cache can be cloned and each
//! copy continued. `write` works in place on a batch of slots, in which each row has its own length.

use crate::ops::Fused;
use candle_core::{Device, Result, Tensor, bail};
use std::collections::HashMap;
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

    /// Writes one token for each row, and returns the keys and values up to the longest row's end.
    pub fn write(
        &mut self,
        keys: &Tensor,
        values: &Tensor,
        step: &SlotStep,
    ) -> Result<(Tensor, Tensor)> {
        let [all_keys, all_values] = &self.keys_and_values[..] else {
            bail!("a block cached keys and values for a later token, and none for the prompt");
        };
        for (all, new) in [(all_keys, keys), (all_values, values)] {
            let columns = step.positions.unsqueeze(2)?.broadcast_as(new.shape())?;
            all.scatter_set(&columns.contiguous()?, &new.fused_contiguous()?, 1)?;
        }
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
            let (rows, old_capacity, width) = tensor.dims3()?;
            let shape = (rows, capacity - old_capacity, width);
            let room = Tensor::zeros(shape, tensor.dtype(), tensor.device())?;
            *tensor = Tensor::fused_cat(&[&*tensor, &room], 1)?;
        }
        Ok(())
    }

    /// Overwrites the slot `row` with a cache of one row.
    pub fn fill_slot(&mut self, row: usize, source: &Self) -> Result<()> {
        for (slots, tokens) in self.keys_and_values.iter().zip(&source.keys_and_values) {
            let slot = slots.get(row)?;
            // The mask hides what the slot held, but a hidden NaN would still reach the result.
            slot.zero_set()?;
            slot.slice_set(&tokens.get(0)?.fused_contiguous()?, 0, 0)?;
        }
        for (slots, state) in self.state.iter_mut().zip(&source.state) {
            *slots = slots.fused_contiguous()?;
            slots.slice_set(&state.fused_contiguous()?, 0, row)?;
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

/// One step of generation in a batch of slots: a token for each row, at a position of its own.
#[derive(Debug)]
pub struct SlotStep {
    /// The positions as u32 `[rows, 1]`, on the model's device.
    pub positions: Tensor,
    host_positions: Vec<u32>,
    /// The key mask for each window. All blocks share them.
    masks: Mutex<HashMap<Option<usize>, Tensor>>,
}

impl SlotStep {
    pub fn new(positions: Vec<u32>, device: &Device) -> Result<Self> {
        Ok(Self {
            positions: Tensor::from_slice(&positions, (positions.len(), 1), device)?,
            host_positions: positions,
            masks: Mutex::default(),
        })
    }

    /// The length of the longest row, with its new token.
    pub fn key_count(&self) -> usize {
        let last_position = self.host_positions.iter().max().copied();
        last_position.unwrap_or(0) as usize + 1
    }

    /// The keys that each row's new token sees, as u8 `[rows, key_count]`.
    pub fn key_mask(&self, window: Option<usize>) -> Result<Tensor> {
        let mut masks = self.masks.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(mask) = masks.get(&window) {
            return Ok(mask.clone());
        }
        let key_count = self.key_count();
        let mut visible = vec![0u8; self.host_positions.len() * key_count];
        for (row, &position) in visible.chunks_mut(key_count).zip(&self.host_positions) {
            let end = position as usize + 1;
            let start = end.saturating_sub(window.unwrap_or(end));
            row[start..end].fill(1);
        }
        let shape = (self.host_positions.len(), key_count);
        let mask = Tensor::from_vec(visible, shape, self.positions.device())?;
        masks.insert(window, mask.clone());
        Ok(mask)
    }
}
