//! Cross-entropy, from logits and fused with the output layer.

use crate::oracle::*;
use crate::support::*;
use anyhow::Result;
use candle_apex::Linear;
use candle_apex::loss::{CrossEntropy, cross_entropy};
use candle_apex::multi_tensor::GradAccumulator;
use candle_core::{D, DType, Device, Module, Tensor, Var};

on_each_device!(
    cross_entropy_in_both_forms,
    linear_cross_entropy_in_several_parts
);

fn cross_entropy_in_both_forms(device: &Device) -> Result<()> {
    for (dtype, (rows, classes, smoothing)) in DTYPES.into_iter().flat_map(|dtype| {
        [
            (2, 1, 0.0),
            (9, 50_257, 0.1),
            (3, 151_936, 0.0),
            (70, 264, 0.0),
            (33, 13, 1.0),
        ]
        .map(|case| (dtype, case))
    }) {
        let targets: Vec<i64> = (0..rows)
            .map(|row| {
                if row % 4 == 1 {
                    -100
                } else {
                    (classes - 1 - row * 7 % classes) as i64
                }
            })
            .collect();
        let counted = targets.iter().filter(|&&target| target >= 0).count() as f64;
        let share = |i: usize| match targets[i / classes] {
            -100 => 0.0,
            target => {
                (smoothing / classes as f64
                    + if target as usize == i % classes {
                        1.0 - smoothing
                    } else {
                        0.0
                    })
                    / counted
            }
        };
        let shares = Tensor::from_iter((0..rows * classes).map(share), &Device::Cpu)?
            .reshape((rows, classes))?;
        // Scaled, as f16 needs.
        let expected = |logits: &Tensor| {
            (candle_nn::ops::log_softmax(logits, D::Minus1)? * &shares)?.sum_all()? * -64.0
        };
        let loss = CrossEntropy::new()
            .ignore_index(-100)
            .label_smoothing(smoothing);
        let targets = Tensor::new(&targets[..], device)?;
        let xs = inputs(&[&[rows, classes]], 6.0, dtype, device)?;
        compare(
            "cross_entropy",
            &xs,
            |x: &[Tensor]| loss.forward(&x[0], &targets)? * 64.0,
            |x: &[Tensor]| expected(&x[0]),
        )?;
        let xs = inputs(&[&[rows, 8], &[classes, 8], &[classes]], 0.7, dtype, device)?;
        let ours = |x: &[Tensor]| loss.forward_linear(&x[0], &x[1], Some(&x[2]), &targets)? * 64.0;
        compare("linear cross_entropy", &xs, ours, |x: &[Tensor]| {
            expected(&x[0].matmul(&x[1].t()?)?.broadcast_add(&x[2])?)
        })?;
    }
    let logits = random_var(&[3, 3], 0, DType::F16, device)?;
    let ignored = Tensor::new(&[2u8; 3], device)?;
    let loss = CrossEntropy::new().ignore_index(2);
    for all_ignored in [
        loss.forward(&logits, &ignored)?,
        loss.forward_linear(&logits, &logits, None, &ignored)?,
    ] {
        assert_eq!(
            (
                values(&all_ignored),
                values(grad(&all_ignored.backward()?, &logits))
            ),
            (vec![0.0], vec![0.0; 9])
        );
    }
    let masked = tensor(&[f64::NEG_INFINITY, 5e4, 5e4], DType::F32, device)?.unsqueeze(0)?;
    assert_close(
        &cross_entropy(&masked, &Tensor::new(&[1u32], device)?)?,
        &[2f64.ln()],
        "with a masked class",
    );
    Ok(())
}

/// 2,900 rows of this vocabulary are two parts. The reference takes them 100 rows at a time.
fn linear_cross_entropy_in_several_parts(device: &Device) -> Result<()> {
    let xs = inputs(
        &[&[2900, 8], &[50_257, 8], &[50_257]],
        1.0,
        DType::F32,
        device,
    )?;
    let [x, w, b] = [0, 1, 2].map(|index| Var::from_tensor(&xs[index]).unwrap());
    let targets = Tensor::from_iter((0..2900u32).map(|row| row * 17), device)?;
    let vars = vec![x.clone(), w.clone(), b.clone()];
    let mut whole = GradAccumulator::new(vars.clone());
    let mut pieces = GradAccumulator::new(vars.clone());
    whole.backward(
        &CrossEntropy::new().forward_linear(&x, &w, Some(&b), &targets)?,
        2900.0,
    )?;
    for start in (0..2900).step_by(100) {
        let logits = Linear::new(w.as_tensor().clone(), Some(b.as_tensor().clone()))
            .forward(&x.narrow(0, start, 100)?)?;
        pieces.backward(
            &cross_entropy(&logits, &targets.narrow(0, start, 100)?)?,
            100.0,
        )?;
    }
    let whole = whole.take();
    let pieces = pieces.take();
    for var in &vars {
        assert_within(
            &values(grad(&whole, var)),
            &values(grad(&pieces, var)),
            (1e-5, 2e-5),
            "in parts",
        );
    }
    Ok(())
}
