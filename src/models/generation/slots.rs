//! The cache of a batch of rows, and the step that adds one token to each.

use super::prefill::Prefill;
use crate::distributed::is_split;
use crate::graph::CapturedPass;
use crate::models::cache::{BlockCache, Fill, SlotStep};
use crate::models::stream::Stream;
use crate::models::whole::Decoder;
use candle_core::{Result, Tensor};

/// A cache with a slot for each row, which is written in place.
pub struct SlotCache<'a> {
    model: &'a Decoder,
    /// An entry for each part of the model. It is empty until the first prompt shows their shapes.
    parts: Vec<BlockCache>,
    slot_count: usize,
    /// The numbers below the capacity, which is the tokens that each slot has room for.
    key_positions: Tensor,
    max_capacity: usize,
    /// Until the first step, all free slots hold zeros.
    has_stepped: bool,
    captured: Option<CapturedPass>,
}

impl<'a> SlotCache<'a> {
    /// No row will have more than `max_capacity` tokens.
    pub fn new(
        model: &'a Decoder,
        slot_count: usize,
        max_capacity: usize,
        captures: bool,
    ) -> Result<Self> {
        // A graph cannot exchange anything with other ranks.
        let needs_ranks = model.has_sharded_weights() || model.weights().any(is_split);
        let captures = captures && model.device().is_cuda() && !needs_ranks;
        Ok(Self {
            model,
            parts: Vec::new(),
            slot_count,
            key_positions: Tensor::new(&[0u32], model.device())?,
            max_capacity,
            has_stepped: false,
            captured: captures.then(CapturedPass::default),
        })
    }

    /// Copies some prompts' caches from `prefill` into their slots.
    pub fn fill(&mut self, fill: &Fill, prefill: &Prefill) -> Result<()> {
        if self.parts.is_empty() {
            for cache in &prefill.caches {
                self.parts.push(cache.empty_slots(self.slot_count)?);
            }
        }
        self.make_room(fill.length)?;
        for (slots, cache) in self.parts.iter().zip(&prefill.caches) {
            if self.has_stepped {
                slots.clear_slots(&fill.slots)?;
            }
            slots.fill_slots(fill, cache)?;
        }
        Ok(())
    }

    /// The capacity grows as it is needed, so that a large `max_new_tokens` costs no memory until
    /// it is used. It grows in large steps, since each one copies the cache and needs a new capture.
    fn make_room(&mut self, length: usize) -> Result<()> {
        const MIN_GROWTH: usize = 512;
        if length <= self.key_positions.elem_count() {
            return Ok(());
        }
        let mut capacity = length + length.max(MIN_GROWTH);
        if capacity + capacity / 2 >= self.max_capacity {
            capacity = self.max_capacity;
        }
        self.key_positions = Tensor::arange(0, capacity as u32, self.model.device())?;
        for cache in &mut self.parts {
            cache.grow(capacity)?;
        }
        Ok(())
    }

    /// Keeps only the slots with these indices.
    pub fn keep(&mut self, slots: &[u32]) -> Result<()> {
        self.slot_count = slots.len();
        let slots = Tensor::new(slots, self.model.device())?;
        for cache in &mut self.parts {
            cache.keep_slots(&slots)?;
        }
        Ok(())
    }

    /// Caches one token in each slot, and returns the logits that follow. The next step may
    /// overwrite them. `tokens` and `positions` are u32 `[slots]`, and `longest` is the length of
    /// the longest row with its new token.
    pub fn step(&mut self, tokens: &Tensor, positions: &Tensor, longest: usize) -> Result<Tensor> {
        self.make_room(longest)?;
        self.has_stepped = true;
        let inputs = [tokens.unsqueeze(1)?, positions.unsqueeze(1)?];
        let pass = |inputs: &[Tensor], key_positions: Tensor| {
            let mut stream = Stream::from(&inputs[0]);
            stream.set(Stream::POSITIONS, inputs[1].clone());
            let step = SlotStep::new(inputs[1].clone(), key_positions)?;
            let mut stepped = self.parts.clone();
            let logits = self.model.last_logits(stream, &mut stepped, Some(&step))?;
            for (cache, stepped) in self.parts.iter().zip(&stepped) {
                cache.take_state(stepped)?;
            }
            Ok(logits)
        };
        match &mut self.captured {
            // A graph has fixed shapes, so it covers the slots' whole capacity.
            Some(captured) => {
                captured.run(&inputs, |inputs| pass(inputs, self.key_positions.clone()))
            }
            None => pass(&inputs, self.key_positions.narrow(0, 0, longest)?),
        }
    }
}
