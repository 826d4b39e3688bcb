use super::floats::FloatsMut;
use super::optimizer::Param;
use super::table::{Chunk, for_each_chunk, for_each_row, required};
use crate::kernels::step::{Coefficients, Update};
use candle_core::Result;

pub fn adam(update: Update, l2_decay: bool, amsgrad: bool) -> Result<()> {
    let Some(coefficients) = super::step::prepare(&update)? else {
        return Ok(());
    };
    for_each_row(update.rows, |row, len| {
        let [grad, written @ ..] = update.rows[row];
        for_each_chunk(
            len,
            [grad],
            written,
            #[inline(always)]
            |chunk| update_chunk(chunk, coefficients[row], l2_decay, amsgrad),
        )
    })
    .map(drop)
}

#[inline(always)]
fn update_chunk(chunk: Chunk<1, 5>, c: Coefficients, l2_decay: bool, amsgrad: bool) -> Result<()> {
    let grad = required(chunk.inputs[0])?;
    let [weight, master, first, second, largest] = chunk.outputs;
    let mut param = Param::new(weight, master)?;
    let (first, second) = (required(first)?.into_f32()?, required(second)?.into_f32()?);
    let mut largest = largest.filter(|_| amsgrad).map(FloatsMut::into_f32).transpose()?;
    let (coupled, decoupled) = if l2_decay { (c.weight_decay, 0.0) } else { (0.0, c.weight_decay) };

    // Short, so that all the arrays stream from memory together.
    const STRETCH: usize = 64;
    let mut buffer = [0.0; STRETCH];
    for tile in (0..chunk.len).step_by(STRETCH).map(|start| start..chunk.len.min(start + STRETCH)) {
        let g = grad.read(tile.clone(), &mut buffer);
        param.adopt_outside_changes::<STRETCH>(tile.clone());
        let elements = (param.exact[tile.clone()].iter_mut())
            .zip(g)
            .zip(first[tile.clone()].iter_mut().zip(&mut second[tile.clone()]));
        if let Some(largest) = &mut largest {
            for (((p, g), (m, v)), v_max) in elements.zip(&mut largest[tile.clone()]) {
                c.advance_moments(g * c.grad_factor + coupled * *p, m, v);
                *v_max = if *v_max > *v { *v_max } else { *v };
                *p -= c.lr * c.direction(*m, *v_max, decoupled, *p);
            }
        } else {
            for ((p, g), (m, v)) in elements {
                c.advance_moments(g * c.grad_factor + coupled * *p, m, v);
                *p -= c.lr * c.direction(*m, *v, decoupled, *p);
            }
        }
        param.round_to_weight(tile);
    }
    Ok(())
}
