//! The answers to one prompt, and how their rewards compare.

use crate::models::Completion;
use crate::train::loss::Loss;
use candle_core::{Device, Result, Tensor, bail};

/// It is added to a group's standard deviation, so that equal rewards give advantages of 0.
const STD_EPS: f64 = 1e-4;
/// A larger reward is a mistake, and its mean would not fit the f32 in which metrics are kept.
const MAX_REWARD: f64 = 1e30;

/// The rewarded answers to one prompt, which are a row of [`Grpo`](super::Grpo)'s loss.
#[derive(Clone, Debug)]
pub struct Group {
    pub(super) prompt: Vec<u32>,
    pub(super) completions: Vec<Completion>,
    pub(super) rewards: Vec<f64>,
}

impl Group {
    /// At least two `completions` of `prompt`, each with a finite reward.
    pub fn new(prompt: &[u32], completions: &[Completion], rewards: &[f64]) -> Result<Self> {
        if completions.len() < 2 || completions.len() != rewards.len() {
            bail!(
                "Group: there are {} completions and {} rewards; give at least two, with one reward each",
                completions.len(),
                rewards.len()
            );
        }
        if completions
            .iter()
            .any(|completion| completion.tokens.len() != completion.log_probs.len())
        {
            bail!("Group: a completion lacks the log-probability of a token; give one for each");
        }
        let is_bad = |reward: &&f64| reward.is_nan() || reward.abs() > MAX_REWARD;
        if let Some(reward) = rewards.iter().find(is_bad) {
            bail!("a reward is {reward:e}; it must be a finite number within ±{MAX_REWARD:e}");
        }
        Ok(Self {
            prompt: prompt.into(),
            completions: completions.into(),
            rewards: rewards.into(),
        })
    }

    fn size(&self) -> f64 {
        self.rewards.len() as f64
    }

    pub(super) fn token_count(&self) -> usize {
        self.completions
            .iter()
            .map(|completion| completion.tokens.len())
            .sum()
    }

    fn mean_length(&self) -> f64 {
        self.token_count() as f64 / self.size()
    }

    fn unfinished_share(&self) -> f64 {
        let unfinished = self
            .completions
            .iter()
            .filter(|completion| !completion.is_stopped);
        unfinished.count() as f64 / self.size()
    }

    fn is_flat(&self) -> bool {
        self.rewards.iter().all(|&reward| reward == self.rewards[0])
    }

    /// It is exact for equal rewards, whose sum may round.
    fn mean_reward(&self) -> f64 {
        let first = self.rewards[0];
        let excess: f64 = self.rewards.iter().map(|reward| reward - first).sum();
        first + excess / self.size()
    }

    fn reward_std(&self) -> f64 {
        let mean = self.mean_reward();
        let squares: f64 = self
            .rewards
            .iter()
            .map(|reward| (reward - mean).powi(2))
            .sum();
        (squares / (self.size() - 1.0)).sqrt()
    }

    pub(super) fn advantages(&self) -> impl Iterator<Item = f64> {
        let mean = self.mean_reward();
        let scale = self.reward_std() + STD_EPS;
        self.rewards
            .iter()
            .map(move |reward| (reward - mean) / scale)
    }
}

/// Adds the metrics that are means over groups. The trainer weighs a batch by its tokens, so each is
/// a ratio of two numbers per token.
pub fn with_group_metrics(mut loss: Loss, groups: &[Group], device: &Device) -> Result<Loss> {
    let tokens: usize = groups.iter().map(Group::token_count).sum();
    let per_token = |of_group: fn(&Group) -> f64| {
        let total: f64 = groups.iter().map(of_group).sum();
        Tensor::new((total / tokens as f64) as f32, device)
    };
    let group_count = per_token(|_| 1.0)?;
    for (name, values) in [
        ("reward", per_token(Group::mean_reward)?),
        ("reward_std", per_token(Group::reward_std)?),
        ("flat_groups", per_token(|group| group.is_flat().into())?),
        ("length", per_token(Group::mean_length)?),
        ("unfinished", per_token(Group::unfinished_share)?),
    ] {
        loss = loss.ratio(name, values, group_count.clone());
    }
    Ok(loss)
}
