use crate::reference::l2;
use crate::support::*;
use anyhow::Result;
use candle_apex::multi_tensor::{GradAccumulator, axpby, clip_grad_norm, l2norm, scale};
use candle_apex::{Embedding, Linear, ops};
use candle_core::DType::{BF16, F16, F32};
use candle_core::{DType, Device, Module, Tensor, Var};

on_each_device!(
    l2norm_matches_the_reference,
    l2norm_has_the_range_of_f32,
    thousands_of_tensors_with_empty_ones_anywhere,
    scale_and_axpby_take_any_dtypes,
    views_give_the_values_that_they_show,
    non_finite_values_are_flagged_wherever_they_are,
    clipping_reports_the_norm_and_shrinks_only_long_gradients,
    accumulation_is_in_f32,
    micro_batches_add_up_to_the_whole,
    bad_input_is_refused,
    gradients_accumulate_straight_into_f32,
);

/// Around a pack, a tile, and each chunk size of either device.
pub const LENGTHS: [usize; 17] = [
    1, 7, 8, 9, 0, 511, 513, 2047, 2048, 2049, 8191, 8193, 16383, 16385, 65535, 65536, 65537,
];

fn mixed_list(seed: usize, device: &Device) -> Result<Vec<Tensor>> {
    let make = |(i, &len): (usize, &usize)| {
        random(&[len], (seed + i) as u64, DTYPES[(seed + i) % 3], device)
    };
    LENGTHS.iter().enumerate().map(make).collect()
}

fn l2norm_matches_the_reference(device: &Device) -> Result<()> {
    for (seed, dtype) in DTYPES.into_iter().enumerate() {
        let mut tensors = mixed_list(seed, device)?;
        tensors.push(random(&[700, 1001], 9, dtype, device)?);
        let norms = l2norm(&tensors)?;
        let expected: Vec<f64> = tensors.iter().map(|tensor| l2(&values(tensor))).collect();
        assert_exact(&values(&norms.per_tensor()?), &expected);
        assert_exact(&values(&norms.total()?), &[l2(&expected)]);
        assert!(!norms.any_non_finite()?);
    }
    Ok(())
}

fn l2norm_has_the_range_of_f32(device: &Device) -> Result<()> {
    for (dtype, unit) in [
        (F32, 2f64.powi(100)),
        (F32, 2f64.powi(-100)),
        (BF16, 2f64.powi(120)),
        (F16, 8192.0),
    ] {
        let norms = l2norm([&tensor(&[3.0 * unit, 4.0 * unit], dtype, device)?])?;
        assert_exact(&values(&norms.total()?), &[5.0 * unit]);
        assert!(!norms.any_non_finite()?);
    }
    Ok(())
}

fn thousands_of_tensors_with_empty_ones_anywhere(device: &Device) -> Result<()> {
    for count in [0, 1, 2, 32, 33, 1025, 3000] {
        let lengths: Vec<usize> = (0..count)
            .map(|i| if i + 1 == count { 0 } else { i * i % 5 })
            .collect();
        let tensors = lengths
            .iter()
            .map(|&len| tensor(&vec![2.0; len], BF16, device))
            .collect::<Result<Vec<_>>>()?;
        let expected: Vec<f64> = lengths
            .iter()
            .map(|&len| 2.0 * (len as f64).sqrt())
            .collect();
        let norms = l2norm(&tensors)?;
        assert_exact(&values(&norms.per_tensor()?), &expected);
        assert_exact(&values(&norms.total()?), &[l2(&expected)]);
        let scaled = scale(&tensors, 0.5, F32)?.tensors;
        assert_eq!(
            scaled.iter().map(values).collect::<Vec<_>>(),
            lengths
                .iter()
                .map(|&len| vec![1.0; len])
                .collect::<Vec<_>>()
        );
    }
    Ok(())
}

fn scale_and_axpby_take_any_dtypes(device: &Device) -> Result<()> {
    for (seed, dtype) in [None, Some(F32), Some(F16), Some(BF16)]
        .into_iter()
        .enumerate()
    {
        for shift in 0..3 {
            let xs = mixed_list(seed, device)?;
            let ys = mixed_list(seed + 30 + shift, device)?;
            // Neither factor survives rounding to a half type.
            let scaled = scale(&xs, 0.999, dtype)?;
            let sums = axpby(0.999, &xs, -1.001, &ys, dtype)?;
            assert!(!scaled.any_non_finite()? && !sums.any_non_finite()?);
            for (((x, y), scaled), sum) in
                xs.iter().zip(&ys).zip(&scaled.tensors).zip(&sums.tensors)
            {
                assert_eq!(
                    (scaled.dtype(), sum.dtype()),
                    (dtype.unwrap_or(x.dtype()), dtype.unwrap_or(y.dtype()))
                );
                let ax: Vec<f64> = values(x).iter().map(|x| 0.999 * x).collect();
                assert_close(scaled, &ax, "scale");
                assert_close(
                    sum,
                    &ax.iter()
                        .zip(values(y))
                        .map(|(ax, y)| ax - 1.001 * y)
                        .collect::<Vec<_>>(),
                    "axpby",
                );
            }
        }
    }
    Ok(())
}

fn views_give_the_values_that_they_show(device: &Device) -> Result<()> {
    for dtype in DTYPES {
        let base = random(&[37, 24], 1, dtype, device)?;
        let flat = base.flatten_all()?;
        let views = [
            base.clone(),
            base.clone(),
            base.t()?,
            base.narrow(0, 2, 30)?,
            base.narrow(1, 3, 9)?,
            flat.narrow(0, 1, 801)?,
            flat.narrow(0, 888, 0)?,
            base.get(5)?.broadcast_left(4)?,
            flat.get(3)?,
        ];
        let expected: Vec<f64> = views.iter().map(|view| l2(&values(view))).collect();
        assert_exact(&values(&l2norm(&views)?.per_tensor()?), &expected);
        for (view, sum) in views
            .iter()
            .zip(axpby(3.0, &views, -1.0, &views, F32)?.tensors)
        {
            assert_eq!(sum.dims(), view.dims());
            assert_exact(
                &values(&sum),
                &values(view).iter().map(|x| 2.0 * x).collect::<Vec<_>>(),
            );
        }
    }
    Ok(())
}

fn non_finite_values_are_flagged_wherever_they_are(device: &Device) -> Result<()> {
    for dtype in DTYPES {
        for (place, bad) in [
            (0, f64::NAN),
            (40_000, f64::INFINITY),
            (70_002, f64::NEG_INFINITY),
        ] {
            let mut data = vec![1.0; 70_003];
            let clean = tensor(&data, dtype, device)?;
            data[place] = bad;
            let dirty = [clean.clone(), tensor(&data, dtype, device)?];
            let clean = [clean.clone(), clean];
            assert!(l2norm(&dirty)?.any_non_finite()?);
            assert!(scale(&dirty, 0.0, None)?.any_non_finite()?);
            assert!(axpby(1.0, &clean, 1.0, &dirty, None)?.any_non_finite()?);
        }
    }
    let large = [tensor(&[70_000.0], F32, device)?];
    assert!(
        scale(&large, 1.0, F16)?.any_non_finite()?
            && !scale(&large, 1.0, BF16)?.any_non_finite()?
    );
    Ok(())
}

fn clipping_reports_the_norm_and_shrinks_only_long_gradients(device: &Device) -> Result<()> {
    let w = var(&[1.0], F16, device)?;
    let vars = [w.clone(), w.clone(), var(&[1.0], F32, device)?];
    let mut grads = grad_of(&w, &[300.0])?;
    assert_eq!(values(&clip_grad_norm(&vars, &mut grads, 1000.0)?), [300.0]);
    assert_eq!(values(grad(&grads, &w)), [300.0]);
    assert_eq!(values(&clip_grad_norm(&vars, &mut grads, 1.0)?), [300.0]);
    assert_eq!(values(grad(&grads, &w)), [1.0]);

    let mut grads = grad_of(&w, &[f64::INFINITY])?;
    clip_grad_norm(&vars, &mut grads, 1.0)?;
    assert!(
        !values(grad(&grads, &w))[0].is_finite(),
        "clipping hid an overflow"
    );
    Ok(())
}

fn accumulation_is_in_f32(device: &Device) -> Result<()> {
    let w = var(&[0.0; 9], BF16, device)?;
    let late = var(&[0.0], F32, device)?;
    let unused = var(&[0.0], F32, device)?;
    let mut accumulator =
        GradAccumulator::new(vec![w.clone(), late.clone(), unused.clone(), w.clone()]);
    let ones = grad_of(&w, &[1.0; 9])?;
    let twos = grad_of(&late, &[2.0])?;
    for _ in 0..512 {
        accumulator.add(&ones, 1.0)?;
    }
    accumulator.add(&twos, 1.0)?;
    accumulator.add(&twos, 0.5)?;
    let sums = accumulator.take();
    assert_eq!(
        (values(grad(&sums, &w)), values(grad(&sums, &late))),
        (vec![512.0; 9], vec![3.0])
    );
    assert!(sums.get(&unused).is_none());
    assert_eq!(values(grad(&twos, &late)), [2.0], "an input was changed");

    accumulator.add(&ones, 1.0)?;
    assert_eq!(
        (
            values(grad(&accumulator.take(), &w))[0],
            values(grad(&sums, &w))[0]
        ),
        (1.0, 512.0)
    );
    Ok(())
}

fn micro_batches_add_up_to_the_whole(device: &Device) -> Result<()> {
    let w = var(&[1.0], F32, device)?;
    let x = Tensor::arange(1f32, 9.0, device)?;
    for split in [&[8][..], &[4, 4], &[2, 2, 2, 2], &[3, 3, 2]] {
        let mut accumulator = GradAccumulator::new(vec![w.clone()]);
        let mut start = 0;
        for &size in split {
            accumulator.add(
                &x.narrow(0, start, size)?
                    .broadcast_mul(&w)?
                    .mean_all()?
                    .backward()?,
                size as f64 / 8.0,
            )?;
            start += size;
        }
        assert_exact(&values(grad(&accumulator.take(), &w)), &[4.5]);
    }
    Ok(())
}

fn bad_input_is_refused(device: &Device) -> Result<()> {
    let two = tensor(&[1.0; 2], F32, device)?;
    let three = tensor(&[1.0; 3], F32, device)?;
    assert_error(
        l2norm([&two, &two.to_dtype(DType::F64)?]),
        &["tensor 1", "f64", "f32, f16 or bf16"],
    );
    assert_error(scale([&two], f64::NAN, None), &["factor", "NaN"]);
    assert_error(scale([&two], 1e300, None), &["factor", "1e300"]);
    assert_error(scale([&two], 1.0, DType::U8), &["u8"]);
    assert_error(
        axpby(1.0, [&two], 1.0, [&three], None),
        &["y 0", "[3]", "[2]"],
    );
    assert_error(
        axpby(1.0, [&two, &two], 1.0, [&two], None),
        &["2 xs", "1 ys"],
    );

    let a = var(&[1.0; 2], F32, device)?;
    let b = var(&[1.0; 2], F32, device)?;
    assert_error(
        clip_grad_norm(&[], &mut store([]), -1.0),
        &["max_norm", "-1"],
    );
    let mut accumulator = GradAccumulator::new(vec![a.clone(), b.clone()]);
    assert_error(
        accumulator.add(&store([(&a, two), (&b, three)]), 1.0),
        &["variable 1", "[3]"],
    );
    assert!(
        accumulator.take().get(&a).is_none(),
        "a refused call added something"
    );
    Ok(())
}

fn gradients_accumulate_straight_into_f32(device: &Device) -> Result<()> {
    // 257 rows of ones make a gradient that bf16 cannot hold.
    let w = Var::from_tensor(&tensor(&[1.0], BF16, device)?.unsqueeze(0)?)?;
    let x = Tensor::ones((257, 1), BF16, device)?;
    let mut accumulator = GradAccumulator::new(vec![w.clone()]);
    for _ in 0..3 {
        let ys = Linear::new(w.as_tensor().clone(), None).forward(&x)?;
        let rows = Embedding::new(w.as_tensor().clone(), 1).forward(&Tensor::zeros(
            257,
            DType::U32,
            device,
        )?)?;
        accumulator.backward(
            &(ops::add(&ys, &rows)?.to_dtype(F32)?.sum_all()? + w.to_dtype(F32)?.sum_all()?)?,
            0.5,
        )?;
    }
    assert_eq!(values(grad(&accumulator.take(), &w)), [1.5 * 515.0]);
    Ok(())
}
