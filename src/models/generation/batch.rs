//! Generates many rows at a time, each in a slot of one cache.
//!
//! Prompts go through the model in a pass of their own, and each one's cache is copied into a free
//! slot. A step then adds one token to all slots. A row that ends frees its slot for the next prompt.

use super::config::{Completion, Prompt, SamplingConfig};
use super::prefill::Prefill;
use super::sampling::{Choice, Choices, RowHistory, choose};
use super::slots::SlotCache;
use crate::Generator;
use crate::models::cache::Fill;
use crate::models::whole::Decoder;
use crate::ops::Fused;
use candle_core::{Result, Tensor, bail};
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
        let max_capacity = longest_prompt
            .saturating_add(config.max_new_tokens)
            .min(context);
        let slot_count = config.max_rows.min(prompts.len());

        let mut batch = Batch {
            model: self,
            config,
            waiting,
            slots: Vec::from_iter((0..slot_count).map(|_| None)),
            cache: SlotCache::new(self, slot_count, max_capacity, config.capture)?,
            completions: vec![Completion::default(); prompts.len()],
            last_prefill: None,
            may_pad: false,
        };
        loop {
            batch.fill_free_slots()?;
            if batch.slots.iter().all(Option::is_none) {
                return Ok(batch.completions);
            }
            batch.drop_free_slots()?;
            batch.take_steps()?;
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

struct Batch<'a> {
    model: &'a Decoder,
    config: &'a SamplingConfig,
    waiting: VecDeque<Row>,
    slots: Vec<Option<Row>>,
    cache: SlotCache<'a>,
    completions: Vec<Completion>,
    /// It is kept while the next prompt is one of its own.
    last_prefill: Option<Prefill>,
    /// Whether prompts of different lengths can share a pass. The first pass shows that.
    may_pad: bool,
}

impl Batch<'_> {
    fn fill_free_slots(&mut self) -> Result<()> {
        while self.slots.iter().any(Option::is_none) && !self.waiting.is_empty() {
            let prefill = match self.last_prefill.take() {
                Some(prefill) if self.next_row_in(&prefill).is_some() => prefill,
                _ => {
                    let prompts = self.waiting.iter().map(|row| &row.tokens[..]);
                    Prefill::new(self.model, prompts.take(self.config.max_rows), self.may_pad)?
                }
            };
            // Padding would also count towards the length at which a cache goes stale.
            self.may_pad = !prefill.has_state() && self.model.cache_limit.is_none();
            self.start_rows(&prefill)?;
            if self.next_row_in(&prefill).is_some() {
                self.last_prefill = Some(prefill);
            }
        }
        Ok(())
    }

    /// The row of `prefill` that has the next waiting prompt.
    fn next_row_in(&self, prefill: &Prefill) -> Option<usize> {
        prefill.row_of(&self.waiting.front()?.tokens)
    }

    /// Gives free slots to the next waiting rows, as far as `prefill` has their prompts.
    fn start_rows(&mut self, prefill: &Prefill) -> Result<()> {
        let free_slots = self.slots_where(Option::is_none);
        let mut rows = Vec::new();
        let mut sources = Vec::new();
        while rows.len() < free_slots.len()
            && let Some(source) = self.next_row_in(prefill)
        {
            rows.extend(self.waiting.pop_front());
            sources.push(source as u32);
        }
        let source_rows = Tensor::new(&sources[..], self.model.device())?;
        let logits = prefill.logits.fused_index_select(&source_rows, 0)?;
        let histories = Vec::from_iter(rows.iter().map(Row::history));
        let choices = Choices::read(&[choose(&logits, &histories, self.config)?])?;

        let mut fills: Vec<Fill> = Vec::new();
        for (index, row) in rows.into_iter().enumerate() {
            let slot = free_slots[index] as usize;
            let source = sources[index] as usize;
            let length = row.tokens.len();
            self.slots[slot] = self.extend(row, choices[index][0])?;
            if self.slots[slot].is_none() {
                continue;
            }
            let last = fills.last_mut();
            if !last.is_some_and(|fill| fill.try_to_add(slot, source, length)) {
                fills.push(Fill::new(slot, source, length));
            }
        }
        for fill in &fills {
            self.cache.fill(fill, prefill)?;
        }
        Ok(())
    }

    /// A free slot costs a step as much as a used one. Dropping it copies the cache, so that waits
    /// until a quarter are free.
    fn drop_free_slots(&mut self) -> Result<()> {
        let used = self.slots_where(Option::is_some);
        if 4 * used.len() > 3 * self.slots.len() {
            return Ok(());
        }
        self.cache.keep(&used)?;
        self.slots.retain(Option::is_some);
        Ok(())
    }

    fn slots_where(&self, test: fn(&Option<Row>) -> bool) -> Vec<u32> {
        let all = 0..self.slots.len() as u32;
        all.filter(|&slot| test(&self.slots[slot as usize]))
            .collect()
    }

    /// The number of steps that are queued before the host looks at their tokens. Meanwhile a GPU
    /// never waits for the host, but a row that has stopped keeps its slot.
    fn steps_at_once(&self) -> usize {
        const MAX_STEPS: usize = 16;
        // A penalty needs each row's latest token on the host.
        if self.model.device().is_cpu() || self.config.repetition_penalty != 1.0 {
            return 1;
        }
        let mut steps = MAX_STEPS;
        for row in self.slots.iter().flatten() {
            let length = row.tokens.len();
            steps =
                steps.min(self.config.max_new_tokens - self.completions[row.index].tokens.len());
            steps = steps.min(self.model.max_length() - length);
            if let Some(limit) = self.model.cache_limit.filter(|&limit| length <= limit) {
                steps = steps.min(limit + 1 - length);
            }
        }
        steps
    }

    fn take_steps(&mut self) -> Result<()> {
        // A free slot stays at position 0, and its tokens are not read.
        let nobody = Row {
            index: 0,
            tokens: vec![0],
            generator: Generator::new(0),
        };
        let rows = Vec::from_iter(self.slots.iter().map(|row| row.as_ref().unwrap_or(&nobody)));
        let histories = Vec::from_iter(rows.iter().map(|row| row.history()));
        let longest = rows.iter().map(|row| row.tokens.len()).max().unwrap_or(1);
        let step_count = self.steps_at_once();
        let mut positions = Vec::new();
        for step in 0..step_count {
            let position_of = |row: &Row| (row.tokens.len() - 1 + step) as u32;
            positions.extend(
                self.slots
                    .iter()
                    .map(|row| row.as_ref().map_or(0, position_of)),
            );
        }

        let device = self.model.device();
        let positions = Tensor::from_vec(positions, (step_count, rows.len()), device)?;
        let mut tokens = Tensor::from_iter(
            rows.iter().map(|row| row.tokens[row.tokens.len() - 1]),
            device,
        )?;
        let mut steps = Vec::new();
        for step in 0..step_count {
            let logits = self
                .cache
                .step(&tokens, &positions.get(step)?, longest + step)?;
            let choices = choose(&logits, &histories, self.config)?;
            tokens = choices.tokens.clone();
            steps.push(choices);
        }

        for (slot, choices) in Choices::read(&steps)?.into_iter().enumerate() {
            for choice in choices {
                let Some(row) = self.slots[slot].take() else {
                    break;
                };
                self.slots[slot] = self.extend(row, choice)?;
            }
        }
        Ok(())
    }

    /// Appends the chosen token, and returns the row if it is to stay in its slot.
    fn extend(&mut self, mut row: Row, choice: Choice) -> Result<Option<Row>> {
        if !choice.log_prob.is_finite() {
            bail!(
                "the model's logits are not finite. If it runs in f16, its activations have \
                 overflowed, so use bf16 or f32; otherwise its weights have diverged"
            );
        }
        row.tokens.push(choice.token);
        let completion = &mut self.completions[row.index];
        completion.tokens.push(choice.token);
        completion.log_probs.push(choice.log_prob);
        completion.is_stopped = self.config.stop_tokens.contains(&choice.token);
        if completion.is_stopped
            || completion.tokens.len() == self.config.max_new_tokens
            || row.tokens.len() == self.model.max_length()
        {
            return Ok(None);
        }
        // Past this limit the row's cache is stale, so all its tokens go through the model again.
        if self.model.cache_limit == Some(row.tokens.len() - 1) {
            self.waiting.push_front(row);
            return Ok(None);
        }
        Ok(Some(row))
    }
}
