//! The sums of the tokens' picks on the CPU.

use crate::kernels::runtime::cpu::bands::for_each_band;
use crate::kernels::runtime::cpu::table::{reading, required, writing};
use candle_core::{Result, Tensor};

pub fn sum_picks(values: &Tensor, rows: &Tensor, sums: &Tensor) -> Result<()> {
    let (tokens, width) = sums.dims2()?;
    let rows_of_tokens: Vec<Vec<u32>> = rows.to_vec2()?;
    reading([Some(values)], |[values]| {
        let values = required(values)?;
        writing([Some(sums)], |[sums]| {
            let bands = for_each_band(
                (tokens, width),
                [sums],
                #[inline(always)]
                |band, [sums]| {
                    let mut sums = required(sums)?;
                    let mut buffer = vec![0.0; width];
                    let mut totals = vec![0.0; width];
                    for (place, token) in band.enumerate() {
                        totals.fill(0.0);
                        for &row in &rows_of_tokens[token] {
                            let start = row as usize * width;
                            let terms = values.read(start..start + width, &mut buffer);
                            for (total, term) in totals.iter_mut().zip(terms) {
                                *total += term;
                            }
                        }
                        sums.write(place * width, &totals);
                    }
                    Ok(())
                },
            );
            bands.into_iter().collect()
        })
    })
}
