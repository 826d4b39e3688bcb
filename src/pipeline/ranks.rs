//! What the ranks of a pipeline settle before a step.

use super::Schedule;
use super::batch::MicroBatch;
use crate::comm::World;
use candle_core::{Result, bail};
use std::hash::{DefaultHasher, Hash, Hasher};

/// Passes on the micro-batches if all ranks run one schedule, and the workers of a replica have batches of
/// one size. With them comes the mean over the replicas of a batch's weight.
pub fn agree(
    world: &World,
    call: &str,
    schedule: &Schedule,
    own: Result<Vec<MicroBatch>>,
) -> Result<(Vec<MicroBatch>, f64)> {
    let mut digest = DefaultHasher::new();
    schedule.actions().hash(&mut digest);
    let own = own.map(|own| {
        let rows: usize = own.iter().map(|batch| batch.inputs[0].dims()[0]).sum();
        // As bits, which JSON keeps exactly.
        let weight = own.iter().map(|batch| batch.weight).sum::<f64>().to_bits();
        (own, (digest.finish(), rows, weight))
    });
    let (micro_batches, mean) = world.all_reduce_object_with(call, own, |all| {
        for (rank, (digest, rows, _)) in all.iter().enumerate() {
            let (first, first_rows) = (rank % world.replicas(), all[rank % world.replicas()].1);
            if *digest != all[0].0 {
                bail!("{call}: ranks 0 and {rank} have different schedules; give all ranks the same");
            }
            if *rows != first_rows {
                bail!(
                    "{call}: rank {first} has a batch of {first_rows} rows, and rank {rank} of {rows}; \
                     give all workers of a replica the same batch"
                );
            }
        }
        let last = schedule.worker_of(schedule.stages() - 1).unwrap_or(0);
        let weights =
            all.iter().skip(last * world.replicas()).take(world.replicas()).map(|own| f64::from_bits(own.2));
        Ok((weights.sum::<f64>() / world.replicas() as f64).to_bits())
    })?;
    Ok((micro_batches, f64::from_bits(mean)))
}
