//! Checks the model that a policy is compared with.

use crate::models::Decoder;
use crate::param::Adapted;
use candle_core::{Result, Tensor, bail};
use std::collections::HashSet;

/// Refuses a reference that cannot stand beside the policy. One on the policy's own weights would
/// move with it, and the loss would never change.
pub fn check_reference(objective: &str, policy: &Decoder, reference: &Decoder) -> Result<()> {
    let is_trained = |weight: &&Tensor| {
        weight.is_variable() || Adapted::find(weight).is_some_and(|layer| layer.adapter.is_some())
    };
    let trained = HashSet::<_>::from_iter(policy.weights().filter(is_trained).map(Tensor::id));
    let of_reference = HashSet::from_iter(reference.weights().map(Tensor::id));
    if !trained.is_empty() && trained.is_subset(&of_reference) {
        bail!(
            "{objective}: both models have the same weights and adapters; build the second from \
             `Lora::base`, or load it into a map of its own"
        );
    }
    let vocabulary = policy.output_layer().vocabulary()?;
    let other_vocabulary = reference.output_layer().vocabulary()?;
    if vocabulary != other_vocabulary {
        bail!(
            "{objective}: one model has {vocabulary} tokens and the other {other_vocabulary}; they \
             must share a tokenizer"
        );
    }
    Ok(())
}
