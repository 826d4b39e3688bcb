//! Samples each replica's answers within a step.

use crate::comm::Axis;
use crate::distributed::World;
use crate::models::{Completion, Decoder, Prompt, SamplingConfig};
use candle_core::Result;

/// Continues this replica's `prompts`. All ranks call it.
pub fn sample(
    model: &Decoder,
    prompts: &[Prompt],
    config: &SamplingConfig,
    world: &World,
) -> Result<Vec<Completion>> {
    if !model.has_sharded_weights() {
        return model.generate(prompts, config);
    }
    // Each pass gathers the weights, so all replicas must make the same passes. They therefore all
    // continue all prompts, and each keeps its own.
    let own = Vec::from_iter(
        prompts
            .iter()
            .map(|prompt| (prompt.tokens.clone(), prompt.seed)),
    );
    let by_rank: Vec<Vec<(Vec<u32>, u64)>> = world.all_reduce_object("sampling", Ok(own), Ok)?;
    let mut all_prompts = Vec::new();
    let mut own_start = 0;
    for rank in world.mesh.along(world.rank(), Axis::Data) {
        if rank == world.rank() {
            own_start = all_prompts.len();
        }
        for (tokens, seed) in &by_rank[rank] {
            all_prompts.push(Prompt::new(tokens.clone(), *seed));
        }
    }
    let completions = model.generate(&all_prompts, config)?;
    Ok(completions[own_start..own_start + prompts.len()].to_vec())
}
