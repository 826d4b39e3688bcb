//! A generator's random tensors and masks: their distributions, and that every device and replay agrees.

use crate::small_run::undisturbed;
use crate::support::*;
use anyhow::Result;
use candle_apex::Generator;
use candle_apex::graph::CapturedStep;
use candle_apex::ops::{self, Fused};
use candle_apex::optim::{FusedSgd, SgdConfig};
use candle_core::DType::{BF16, F16, F32, F64, I16, I32, I64, U8, U32};
use candle_core::{Device, Tensor};

on_each_device!(
    every_device_draws_what_the_cpu_does,
    floats_have_their_moments_and_bounds,
    a_permutation_has_each_index_once,
    each_replay_of_a_step_draws_anew,
    bad_requests_draw_nothing,
    dropout_is_seeded_and_unbiased,
);

fn every_device_draws_what_the_cpu_does(device: &Device) -> Result<()> {
    let draw = |device: &Device| -> Result<Vec<Vec<f64>>> {
        let generator = Generator::new(7);
        let mut tensors = vec![
            generator.permutation(3001, device)?,
            generator.normal(0, device)?,
        ];
        for dtype in [F32, F16, BF16, F64] {
            tensors.push(generator.uniform_as(10_001, dtype, device)?);
            tensors.push(generator.normal_as((3, 3335), dtype, device)?);
        }
        for (range, dtype) in [
            (0..256, U8),
            (5..1 << 32, U32),
            (-9..9, I16),
            (-9..1 << 31, I32),
            (i64::MIN..i64::MAX, I64),
        ] {
            let integers = generator.integers(range, 999, dtype, device)?;
            assert_eq!(integers.dtype(), dtype);
            tensors.push(integers);
        }
        Ok(tensors.iter().map(values).collect())
    };
    assert!(draw(device)? == draw(&Device::Cpu)?);
    Ok(())
}

fn floats_have_their_moments_and_bounds(device: &Device) -> Result<()> {
    const COUNT: usize = 100_000;
    let moment =
        |values: &[f64], power| values.iter().map(|x| x.powi(power)).sum::<f64>() / COUNT as f64;
    let generator = Generator::new(1);
    for dtype in DTYPES {
        let uniform = values(&generator.uniform_as(COUNT, dtype, device)?);
        assert!(uniform.iter().all(|&x| 0.0 < x && x < 1.0), "{dtype:?}");
        assert_within(
            &[1, 2].map(|power| moment(&uniform, power)),
            &[0.5, 1.0 / 3.0],
            (0.0, 0.005),
            "uniform",
        );
        let normal = values(&generator.normal_as(COUNT, dtype, device)?);
        assert_within(
            &[1, 2, 4].map(|power| moment(&normal, power)),
            &[0.0, 1.0, 3.0],
            (0.04, 0.015),
            "normal",
        );
    }
    let integers = values(&generator.integers(-2..3, COUNT, I64, device)?);
    let shares = [-2.0, -1.0, 0.0, 1.0, 2.0]
        .map(|value| integers.iter().filter(|&&x| x == value).count() as f64);
    assert_within(&shares, &[COUNT as f64 / 5.0; 5], (0.03, 0.0), "integers");
    Ok(())
}

fn a_permutation_has_each_index_once(device: &Device) -> Result<()> {
    let generator = Generator::new(2);
    for len in [0, 1, 2, 1000, 4099] {
        let mut indexes = values(&generator.permutation(len, device)?);
        assert_eq!(indexes.is_sorted(), len < 2 || indexes == [0.0, 1.0]);
        indexes.sort_by(f64::total_cmp);
        assert_eq!(indexes, Vec::from_iter((0..len).map(|index| index as f64)));
    }
    Ok(())
}

#[test]
fn all_orders_are_equally_likely() -> Result<()> {
    // Each of the 24 orders comes about 500 times, with a deviation of 22.
    let generator = Generator::new(3);
    let mut counts = std::collections::HashMap::<Vec<u32>, usize>::new();
    for _ in 0..12_000 {
        *counts
            .entry(generator.permutation(4, &Device::Cpu)?.to_vec1()?)
            .or_default() += 1;
    }
    assert_eq!(counts.len(), 24);
    assert!(
        counts.values().all(|count| (410..590).contains(count)),
        "{counts:?}"
    );
    Ok(())
}

fn each_replay_of_a_step_draws_anew(device: &Device) -> Result<()> {
    undisturbed(device, || {
        let (vars, layer) = scalar_model("weight", 1.0, device)?;
        let noisy_loss = |generator: &Generator| {
            let order = generator.permutation(9, device)?.to_dtype(F32)?;
            let counts = generator.integers(0..9, 9, U32, device)?.to_dtype(F32)?;
            let floats = generator
                .normal(9, device)?
                .fused_mul_add(&order, &generator.uniform(9, device)?)?;
            floats
                .fused_add(&counts)?
                .fused_mul(layer.weight())?
                .fused_sum_all()
        };
        let mut optimizer = FusedSgd::for_vars(&vars, SgdConfig::new(0.0))?;
        let mut scaler = unscaled(device)?;
        let [captured, plain] = [5, 5].map(Generator::new);
        let mut step = CapturedStep::new(&mut optimizer, &mut scaler, |_: &[Tensor]| {
            noisy_loss(&captured)
        })?;
        for _ in 0..5 {
            assert_eq!(values(&step.run(&[])?), values(&noisy_loss(&plain)?));
        }
        Ok(())
    })
}

fn bad_requests_draw_nothing(device: &Device) -> Result<()> {
    let generator = Generator::new(4);
    assert_error(generator.integers(3..3, 1, U32, device), &["3..3", "empty"]);
    assert_error(generator.integers(0..257, 1, U8, device), &["u8", "0..257"]);
    assert_error(
        generator.integers(0..2, 1, F32, device),
        &["f32", "integer type"],
    );
    assert_error(generator.normal_as(1, U32, device), &["u32", "`integers`"]);
    assert_error(
        generator.permutation(usize::MAX, device),
        &["permutation", "u32"],
    );
    assert_draws(&generator, 4, 0);
    Ok(())
}

fn dropout_is_seeded_and_unbiased(device: &Device) -> Result<()> {
    let run = |dtype, device: &Device, generator: &Generator| -> Result<Vec<f64>> {
        let ones = var(&[1.0; 40_003], dtype, device)?;
        let y = ops::dropout(&ones, 0.75, generator)?;
        assert_eq!(values(grad(&y.backward()?, &ones)), values(&y));
        Ok(values(&y))
    };
    let expected = run(F32, &Device::Cpu, &Generator::new(1))?;
    assert!(
        expected.iter().all(|&y| y == 0.0 || y == 4.0)
            && (expected.iter().sum::<f64>() / 40_003.0 - 1.0).abs() < 0.03
    );
    for dtype in DTYPES {
        let generator = Generator::new(1);
        assert!(
            run(dtype, device, &generator)? == expected
                && run(dtype, device, &generator)? != expected
        );
    }
    Ok(())
}
