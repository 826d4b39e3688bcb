//! Writes the tokens a row at a time.

use super::Write;
use candle_core::{Result, Tensor};

pub fn write_tokens(writes: &[Write; 2], positions: &Tensor) -> Result<()> {
    for (row, position) in positions.to_vec1::<u32>()?.into_iter().enumerate() {
        for write in writes {
            let token = write.tokens.get(row)?;
            write
                .cache
                .get(row)?
                .slice_set(&token, 0, position as usize)?;
        }
    }
    Ok(())
}
