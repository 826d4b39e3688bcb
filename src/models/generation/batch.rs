//! Generates many rows at a time, each in a slot of one cache.
//!
//! A prompt goes through the model by itself, and its cache is copied into a free slot. Each step
//! then adds one token to all slots. A row that ends frees its slot for the next prompt.

use super::config::{Completion, Prompt, SamplingConfig};
use super::sampling::{Choice, RowHistory, choose};
use crate::Generator;
use crate::models::cache::{BlockCache, SlotStep};
use crate::models::stream::Stream;
use crate::models::whole::Decoder;
use crate::ops::Fused;
use candle_core::{Device, Result, Tensor, bail};
use std::collections::VecDeque;

impl Decoder {
    /// Continues each of the `prompts`, which may differ in length, and returns the completions in
    /// their order. It records no graph, and the model's own dropout is off.
    ///
    /// Equal prompts that follow one another go through the model once. With sharded weights or
    /// tensor parallelism, all ranks must call it with the same prompts.
    ///
    /// ```
    /// use candle_apex::models::{Gpt2, Gpt2Config, Prompt, SamplingConfig};
    /// # let vb = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::F32).var_builder(&candle_core::Device::Cpu);
    ///
    /// let model = Gpt2::new(Gpt2Config::TINY, vb)?;
    /// let prompts = [Prompt::new([72, 105], 0), Prompt::new([72, 105], 1), Prompt::new([65], 2)];
    /// let config = SamplingConfig::new(8).temperature(0.7).top_k(Some(20));
    /// let completions = model.decoder().generate(&prompts, &config)?;
    /// assert_eq!(completions[2].tokens.len(), 8);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn generate(&self, prompts: &[Prompt], config: &SamplingConfig) -> Result<Vec<Completion>> {
        config.check()?;
        let context = self.max_length();
        let mut waiting = VecDeque::new();
        for (index, prompt) in prompts.iter().enumerate() {
            let length = prompt.tokens.len();
            if length == 0 || length >= context {
                bail!(
                    "Decoder::generate: prompt {index} has {length} tokens; it needs at least one, \
                     and fewer than the model's context of {context}"
                );
            }
            waiting.push_back(Row {
                index,
                tokens: prompt.tokens.clone(),
                generator: Generator::new(prompt.seed),
            });
        }
        let longest_prompt = waiting
            .iter()
            .map(|row| row.tokens.len())
            .max()
            .unwrap_or(0);

        let mut batch = Batch {
            model: self,
            config,
            device: self.device().clone(),
            waiting,
            slots: Vec::from_iter((0..config.max_rows.min(prompts.len())).map(|_| None)),
            caches: Vec::new(),
            capacity: 1,
            max_capacity: longest_prompt
                .saturating_add(config.max_new_tokens)
                .min(context),
            completions: vec![Completion::default(); prompts.len()],
            last_prefill: None,
        };
        loop {
            batch.fill_free_slots()?;
            if batch.slots.iter().all(Option::is_none) {
                return Ok(batch.completions);
            }
            batch.drop_free_slots()?;
            batch.step()?;
        }
    }
}

/// A row that has not ended.
struct Row {
    /// The index of its prompt.
    index: usize,
    /// The prompt and all that has been generated. In a slot, the last token is not cached yet.
    tokens: Vec<u32>,
    generator: Generator,
}

impl Row {
    fn history(&self) -> RowHistory<'_> {
        RowHistory {
            tokens: &self.tokens,
            generator: &self.generator,
        }
    }
}

/// The pass over one row's tokens.
struct Prefill {
    tokens: Vec<u32>,
    caches: Vec<BlockCache>,
    logits: Tensor,
}

struct Batch<'a> {
    model: &'a Decoder,
    config: &'a SamplingConfig,
    device: Device,
    waiting: VecDeque<Row>,
    slots: Vec<Option<Row>>,
    /// The slots of each part of the model. It is empty until the first prompt shows their shapes.
    caches: Vec<BlockCache>,
    /// The tokens that each slot has room for.
    capacity: usize,
    max_capacity: usize,
    completions: Vec<Completion>,
    last_prefill: Option<Prefill>,
}

impl Batch<'_> {
    fn fill_free_slots(&mut self) -> Result<()> {
        while let Some(slot) = self.slots.iter().position(Option::is_none)
            && let Some(row) = self.waiting.pop_front()
        {
            let prefill = match self.last_prefill.take() {
                Some(prefill) if prefill.tokens == row.tokens => prefill,
                _ => self.prefill(&row.tokens)?,
            };
            let choice = choose(&prefill.logits, &[row.history()], self.config)?.remove(0);
            self.slots[slot] = self.extend(row, choice);
            if self.slots[slot].is_some() {
                self.copy_into_slot(slot, &prefill)?;
            }
            self.last_prefill = Some(prefill);
        }
        Ok(())
    }

    fn prefill(&self, tokens: &[u32]) -> Result<Prefill> {
        let row = Tensor::new(tokens, &self.device)?.unsqueeze(0)?;
        let mut caches = self.model.empty_caches();
        let logits = self
            .model
            .last_logits(Stream::from(&row), &mut caches, None)?;
        Ok(Prefill {
            tokens: tokens.into(),
            caches,
            logits,
        })
    }

    fn copy_into_slot(&mut self, slot: usize, prefill: &Prefill) -> Result<()> {
        if self.caches.is_empty() {
            for cache in &prefill.caches {
                self.caches.push(cache.empty_slots(self.slots.len())?);
            }
        }
        self.make_room(prefill.tokens.len())?;
        for (slots, cache) in self.caches.iter_mut().zip(&prefill.caches) {
            slots.fill_slot(slot, cache)?;
        }
        Ok(())
    }

    /// The capacity doubles, so that a large `max_new_tokens` costs no memory until it is used.
    fn make_room(&mut self, length: usize) -> Result<()> {
        if length > self.capacity {
            self.capacity = (2 * length).min(self.max_capacity);
            for cache in &mut self.caches {
                cache.grow(self.capacity)?;
            }
        }
        Ok(())
    }

    /// A free slot costs a step as much as a used one. Dropping it copies the cache, so that waits
    /// until a quarter are free.
    fn drop_free_slots(&mut self) -> Result<()> {
        let used = self.used_slots();
        if 4 * used.len() > 3 * self.slots.len() {
            return Ok(());
        }
        let used = Tensor::new(used, &self.device)?;
        for cache in &mut self.caches {
            cache.keep_slots(&used)?;
        }
        self.slots.retain(Option::is_some);
        Ok(())
    }

    fn used_slots(&self) -> Vec<u32> {
        let all = 0..self.slots.len() as u32;
        all.filter(|&slot| self.slots[slot as usize].is_some())
            .collect()
    }

    fn step(&mut self) -> Result<()> {
        // A free slot takes token 0 at position 0, and its logits are not read.
        let mut tokens = vec![0; self.slots.len()];
        let mut positions = vec![0; self.slots.len()];
        for (slot, row) in self.slots.iter().enumerate() {
            if let Some(row) = row {
                let position = row.tokens.len() - 1;
                tokens[slot] = row.tokens[position];
                positions[slot] = position as u32;
            }
        }
        let step = SlotStep::new(positions, &self.device)?;
        self.make_room(step.key_count())?;
        let mut stream = Stream::from(&Tensor::new(tokens, &self.device)?.unsqueeze(1)?);
        stream.set(Stream::POSITIONS, step.positions.clone());
        let mut logits = self
            .model
            .last_logits(stream, &mut self.caches, Some(&step))?;

        let used = self.used_slots();
        if used.len() < self.slots.len() {
            logits = logits.fused_index_select(&Tensor::new(&used[..], &self.device)?, 0)?;
        }
        let histories = Vec::from_iter(self.slots.iter().flatten().map(Row::history));
        let choices = choose(&logits, &histories, self.config)?;
        for (slot, choice) in used.into_iter().zip(choices) {
            if let Some(row) = self.slots[slot as usize].take() {
                self.slots[slot as usize] = self.extend(row, choice);
            }
        }
        Ok(())
    }

    /// Appends the chosen token, and returns the row if it is to stay in its slot.
    fn extend(&mut self, mut row: Row, choice: Choice) -> Option<Row> {
        row.tokens.push(choice.token);
        let completion = &mut self.completions[row.index];
        completion.tokens.push(choice.token);
        completion.log_probs.push(choice.log_prob);
        completion.is_stopped = self.config.stop_tokens.contains(&choice.token);
        if completion.is_stopped
            || completion.tokens.len() == self.config.max_new_tokens
            || row.tokens.len() == self.model.max_length()
        {
            return None;
        }
        // Past this limit the row's cache is stale, so all its tokens go through the model again.
        if self.model.cache_limit == Some(row.tokens.len() - 1) {
            self.waiting.push_front(row);
            return None;
        }
        Some(row)
    }
}
