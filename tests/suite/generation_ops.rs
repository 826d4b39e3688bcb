//! Writing the keys and values of a step of generation into their caches.

use crate::support::*;
use anyhow::Result;
use candle_apex::ops::TokenWriter;
use candle_core::{DType, Device, Tensor};

on_each_device!(
    each_row_gets_its_token_at_its_position,
    bad_writes_are_refused,
);

fn each_row_gets_its_token_at_its_position(device: &Device) -> Result<()> {
    let positions = [4, 0, 2];
    let writer = TokenWriter::new(&Tensor::new(&positions.map(|at| at as i64), device)?, 5)?;
    for dtype in DTYPES {
        for widths in [[3, 8], [1032, 131]] {
            let keys = random(&[3, 5, widths[0]], 0, dtype, device)?;
            let values_cache = random(&[3, 7, widths[1]], 1, dtype, device)?;
            let new_keys = random(&[3, 1, widths[0]], 2, dtype, device)?;
            let new_values = random(&[3, 1, widths[1]], 3, dtype, device)?;
            let expected_of = |cache: &Tensor, tokens: &Tensor| -> Result<Vec<f64>> {
                let (_, capacity, width) = cache.dims3()?;
                let mut expected = values(cache);
                for (row, token) in values(tokens).chunks(width).enumerate() {
                    let start = (row * capacity + positions[row]) * width;
                    expected[start..][..width].copy_from_slice(token);
                }
                Ok(expected)
            };
            let expected_keys = expected_of(&keys, &new_keys)?;
            let expected_values = expected_of(&values_cache, &new_values)?;
            writer.write([&keys, &values_cache], [&new_keys, &new_values])?;
            assert_eq!(values(&keys), expected_keys);
            assert_eq!(values(&values_cache), expected_values);
        }
    }
    Ok(())
}

fn bad_writes_are_refused(device: &Device) -> Result<()> {
    let positions = Tensor::new(&[1u32, 5], device)?;
    assert_error(TokenWriter::new(&positions, 5), &["is 5", "below 5"]);

    let writer = TokenWriter::new(&positions, 6)?;
    let ones = Tensor::ones((2, 1, 4), DType::F32, device)?;
    let cache = Tensor::zeros((2, 6, 4), DType::F32, device)?;
    let short = Tensor::zeros((2, 5, 4), DType::F32, device)?;
    let result = writer.write([&cache, &short], [&ones, &ones]);
    assert_error(result, &["[2, 5, 4]", "6 or more"]);
    assert_eq!(values(&cache), [0.0; 48]);
    Ok(())
}
