//! Token ids: an embedding's gradient for repeated ones, and the errors for those out of range.

use crate::oracle::*;
use crate::support::*;
use anyhow::Result;
use candle_apex::Embedding;
use candle_apex::loss::{CrossEntropy, cross_entropy};
use candle_core::{DType, Device, Module, Tensor};

on_each_device!(
    embedding_sums_over_several_segments,
    indices_out_of_range_are_errors
);

fn embedding_sums_over_several_segments(device: &Device) -> Result<()> {
    for (dtype, (count, width)) in DTYPES.into_iter().flat_map(|dtype| {
        [
            (300, 1000),
            (17_000, 3),
            (1001, 768),
            (67, 1601),
            (16_390, 8),
        ]
        .map(|sizes| (dtype, sizes))
    }) {
        let ids = Tensor::from_iter(
            // Frequent ids, and some that come once or twice.
            (0..count).map(|i: u32| {
                if i % 3 == 2 && i < 900 {
                    11 + i / 3 % 200
                } else {
                    i * i % 11
                }
            }),
            &Device::Cpu,
        )?;
        let ours =
            |x: &[Tensor]| Embedding::new(x[0].clone(), width).forward(&ids.to_device(device)?);
        compare(
            "embedding",
            &inputs(&[&[212, width]], 1.0, dtype, device)?,
            ours,
            |x: &[Tensor]| x[0].index_select(&ids, 0),
        )?;
    }
    Ok(())
}

fn indices_out_of_range_are_errors(device: &Device) -> Result<()> {
    let table = random_var(&[4, 4], 0, DType::BF16, device)?;
    for bad in [4, -1, i64::from(u32::MAX), 1 << 32] {
        let ids = Tensor::new(&[3, 0, bad, 9], device)?;
        let words = [&*format!("position 2 is {bad};"), "below 4"].map(String::from);
        let words = words.each_ref().map(String::as_str);
        assert_error(
            Embedding::new(table.as_tensor().clone(), 4).forward(&ids),
            &words,
        );
        assert_error(cross_entropy(&table, &ids), &words);
        assert_error(
            CrossEntropy::new().forward_linear(&table, &table, None, &ids),
            &words,
        );
    }
    assert_error(
        cross_entropy(&table, &Tensor::new(&[0u32; 3], device)?),
        &["[4, 4]", "[3]"],
    );
    assert!(values(&cross_entropy(&table, &Tensor::new(&[3i32; 4], device)?)?)[0] > 0.0);
    Ok(())
}
