//! Group relative policy optimization.

use super::group::{Group, with_group_metrics};
use super::packing::PackedSequences;
use super::reference::check_reference;
use super::sampling::sample;
use crate::Generator;
use crate::autograd::no_grad;
use crate::comm::Axis;
use crate::data::{Sequence, Task};
use crate::device::check;
use crate::models::{Completion, Decoder, LogProbConfig, Prompt, SamplingConfig};
use crate::ops::Fused;
use crate::train::loss::Loss;
use crate::train::objective::{Draw, Objective};
use candle_core::{Device, Result, Tensor, bail};
use std::cell::RefCell;

/// The most by which a token's loss is multiplied for being likelier than the sampler found it.
const MAX_CORRECTION: f64 = 3.0;
const MAX_GROUP_SIZE: usize = 1 << 12;

type Reward<'a, T> = dyn FnMut(&[Sample<T>]) -> Result<Vec<f64>> + 'a;

/// GRPO, which learns from [`Task`]s. Each step samples a group of answers to each of its prompts,
/// and makes those likelier whose reward is above their group's mean. A batch's size counts prompts.
///
/// An answer's advantage is `(reward − mean) / (standard deviation + 1e-4)` within its group, and the
/// loss is a mean over all answers' tokens. Each group serves one step, so no ratio is ever clipped.
///
/// | metric | meaning |
/// |---|---|
/// | `reward`, `reward_std` | the mean reward, and the mean of the groups' standard deviations |
/// | `flat_groups` | the share of groups whose rewards are all equal, which teach nothing |
/// | `length`, `unfinished` | an answer's mean number of tokens, and the share that hit the limit |
/// | `entropy` | the policy's, at each token |
/// | `sampler_gap` | the mean distance between the sampler's log-probabilities and the trainer's |
/// | `kl` | the estimated divergence from any [reference](Self::reference) |
pub struct Grpo<'a, T> {
    policy: Decoder,
    sampling: SamplingConfig,
    reward: RefCell<Box<Reward<'a, T>>>,
    group_size: usize,
    reference: Option<Decoder>,
    beta: f64,
}

/// A sampled answer that is to be rewarded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sample<'a, T> {
    /// The task that it answers.
    pub task: &'a Task<T>,
    /// The answer.
    pub completion: &'a Completion,
}

impl<'a, T> Grpo<'a, T> {
    /// Trains `policy`, from which it samples as `sampling` says. `reward` is given all samples that
    /// a replica has in a step, and returns a finite number for each.
    pub fn new(
        policy: &Decoder,
        sampling: SamplingConfig,
        reward: impl FnMut(&[Sample<T>]) -> Result<Vec<f64>> + 'a,
    ) -> Self {
        Self {
            policy: policy.clone(),
            sampling,
            reward: RefCell::new(Box::new(reward)),
            group_size: 8,
            reference: None,
            beta: 0.0,
        }
    }

    setters! {
        /// The number of answers to each prompt. The default is 8.
        group_size: usize,
    }

    /// Adds `beta` times an estimate of the policy's divergence from `reference` to the loss.
    #[must_use]
    pub fn reference(self, reference: &Decoder, beta: f64) -> Self {
        Self {
            reference: Some(reference.clone()),
            beta,
            ..self
        }
    }

    fn check(&self) -> Result<()> {
        let group_size = self.group_size;
        if !(2..=MAX_GROUP_SIZE).contains(&group_size) {
            bail!("Grpo: group_size is {group_size}; it must be from 2 to {MAX_GROUP_SIZE}");
        }
        if self.sampling.temperature == 0.0 {
            bail!("Grpo: at temperature 0 a group's answers are all the same; sample at about 1");
        }
        if let Some(reference) = &self.reference {
            check::positive("Grpo: beta", self.beta)?;
            check_reference("Grpo", &self.policy, reference)?;
        }
        Ok(())
    }

    fn sample_groups(&self, draw: &Draw<Task<T>>) -> Result<Vec<Group>> {
        let mut prompts = Vec::new();
        for (task, &seed) in draw.examples().zip(&draw.seeds) {
            let seeds = Generator::new(seed);
            for _ in 0..self.group_size {
                prompts.push(Prompt::new(task.prompt.clone(), seeds.next_u64()));
            }
        }
        let completions = sample(&self.policy, &prompts, &self.sampling, draw.world)?;
        let by_task = || draw.examples().zip(completions.chunks(self.group_size));

        let mut samples = Vec::new();
        for (task, completions) in by_task() {
            samples.extend(
                completions
                    .iter()
                    .map(|completion| Sample { task, completion }),
            );
        }
        let rewards = self.rewards_of(&samples)?;

        let mut groups = Vec::new();
        for ((task, completions), rewards) in by_task().zip(rewards.chunks(self.group_size)) {
            groups.push(Group::new(&task.prompt, completions, rewards)?);
        }
        Ok(groups)
    }

    fn rewards_of(&self, samples: &[Sample<T>]) -> Result<Vec<f64>> {
        let rewards = self.reward.borrow_mut()(samples)?;
        if rewards.len() != samples.len() {
            bail!(
                "Grpo: the reward gave {} numbers for {} samples; give one for each",
                rewards.len(),
                samples.len()
            );
        }
        Ok(rewards)
    }
}

impl<T> Objective for Grpo<'_, T> {
    type Example = Task<T>;
    type Row = Group;

    fn describe(&self, tasks: &[Task<T>]) -> String {
        let mut crc = crc32fast::Hasher::new();
        for token in tasks.iter().flat_map(|task| &task.prompt) {
            crc.update(&token.to_le_bytes());
        }
        format!(
            "GRPO with beta {} and groups of {} on {} prompts (CRC {:08x}), sampling {}",
            self.beta,
            self.group_size,
            tasks.len(),
            crc.finalize(),
            self.sampling
        )
    }

    fn prepare(&self, draw: &Draw<Task<T>>) -> Result<Vec<Group>> {
        self.check()?;
        let groups = self.sample_groups(draw);
        // Ranks that share the layers must weigh the same tokens alike. That is checked only if no
        // rank has failed, so that none is waited for.
        if !draw.world.any(groups.is_err())?
            && let Ok(groups) = &groups
        {
            let rewards = groups
                .iter()
                .flat_map(|group| group.rewards.iter().copied());
            let rewards = Tensor::from_iter(rewards, &Device::Cpu)?;
            draw.world
                .check_same_input(Axis::Tensor, "the rewards", &rewards)?;
        }
        groups
    }

    fn targets(&self, group: &Group) -> usize {
        group.token_count()
    }

    fn loss(&self, groups: &[Group]) -> Result<Loss> {
        let device = self.policy.device();
        let mut sequences = Vec::new();
        let mut advantages = Vec::new();
        let mut of_sampler = Vec::new();
        for group in groups {
            for (completion, advantage) in group.completions.iter().zip(group.advantages()) {
                sequences.push(Sequence::new(&group.prompt, &completion.tokens)?);
                advantages.extend(completion.tokens.iter().map(|_| advantage as f32));
                of_sampler.extend_from_slice(&completion.log_probs);
            }
        }
        let sequences = PackedSequences::new(&sequences, device)?;
        let advantages = Tensor::new(advantages, device)?;
        let of_sampler = Tensor::new(of_sampler, device)?;

        let config = LogProbConfig::default().temperature(self.sampling.temperature);
        let mut of_reference = None;
        if let Some(reference) = &self.reference {
            let (log_probs, _) = no_grad(|| sequences.log_probs(reference, config))?;
            of_reference = Some(log_probs.of_targets);
        }
        let (log_probs, stream) = sequences.log_probs(&self.policy, config.entropy(true))?;
        let of_policy = log_probs.of_targets;

        // This is 1, and its gradient is that of the log-probability.
        let ratios = of_policy.fused_sub(&of_policy.detach())?.fused_exp()?;
        // The sampler rounds in other places, so it has drawn from a slightly different distribution.
        let gaps = of_policy.detach().fused_sub(&of_sampler)?;
        let corrections = gaps.fused_exp()?.fused_clamp(0.0, MAX_CORRECTION)?;
        let mut costs = corrections.fused_mul(&advantages)?.neg()?;
        let mut kl = None;
        if let Some(of_reference) = of_reference {
            let log_ratios = of_reference.fused_sub(&of_policy)?;
            let estimates = log_ratios
                .fused_exp()?
                .fused_sub(&log_ratios)?
                .fused_affine(1.0, -1.0)?;
            costs = costs.fused_add(&estimates.fused_affine(self.beta, 0.0)?)?;
            kl = Some(estimates);
        }
        let mean_cost = ratios.fused_mul(&costs)?.fused_mean_all()?;

        let mut loss =
            Loss::from(stream.with_side_loss(mean_cost)?).metric("sampler_gap", gaps.abs()?);
        if let Some(entropy) = log_probs.entropy {
            loss = loss.metric("entropy", entropy);
        }
        if let Some(kl) = kl {
            loss = loss.metric("kl", kl);
        }
        with_group_metrics(loss, groups, device)
    }
}

impl<T> std::fmt::Debug for Grpo<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grpo")
            .field("sampling", &self.sampling)
            .field("group_size", &self.group_size)
            .finish_non_exhaustive()
    }
}
