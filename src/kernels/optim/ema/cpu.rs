//! Moving averages on the CPU.

use super::Averaging;
use crate::kernels::Workspace;
use crate::kernels::optim::control::decision;
use crate::kernels::optim::cpu_state::read_exact;
use crate::kernels::runtime::cpu::floats::{TILE, tiles};
use crate::kernels::runtime::cpu::table::{for_each_chunk, for_each_row, required};
use candle_core::Result;

pub fn update(call: &Averaging, _: &mut Workspace) -> Result<()> {
    if let Some(decision) = call.decision
        && decision.to_vec1::<f64>()?[decision::SKIP] != 0.0
    {
        return Ok(());
    }
    let steps = call.steps.to_vec1::<f64>()?;
    for_each_row(call.rows, |row, len| {
        let [average, weight, master] = call.rows[row];
        let mut decay = call.decay;
        if call.warms_up {
            decay = decay.min(steps[row] / (steps[row] + 9.0));
        }
        let share = (1.0 - decay) as f32;
        for_each_chunk(
            len,
            [weight, master],
            [average],
            #[inline(always)]
            |chunk| {
                let [weight, master] = chunk.inputs;
                let [averages] = chunk.outputs;
                let averages = required(averages)?.into_f32()?;
                let mut values = [0.0; TILE];
                for tile in tiles(chunk.len) {
                    read_exact(required(weight)?, master, tile.clone(), &mut values);
                    for (average, value) in averages[tile].iter_mut().zip(&values) {
                        *average += share * (value - *average);
                    }
                }
                Ok(())
            },
        )
    })?;
    Ok(())
}
