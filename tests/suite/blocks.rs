//! The other building blocks of a transformer, against their definitions and against PyTorch.

use crate::oracle::*;
use crate::support::*;
use anyhow::Result;
use candle_apex::autograd::recompute;
use candle_apex::loss::{CrossEntropy, cross_entropy};
use candle_apex::multi_tensor::GradAccumulator;
use candle_apex::ops::{self, Attention, Gelu};
use candle_apex::{Embedding, Generator, Linear, rotary_emb};
use candle_core::{D, DType, Device, Module, Tensor, Var};

on_each_device!(
    activations_and_softmax,
    linear_with_gelu,
    rotary_embeddings,
    cross_entropy_in_both_forms,
    linear_cross_entropy_in_several_parts,
    embedding_sums_over_several_segments,
    indices_out_of_range_are_errors,
    dropout_is_seeded_and_unbiased,
    recomputation_changes_no_bit,
    gradients_accumulate_straight_into_f32,
    every_op_agrees_with_pytorch,
);

/// Written out, since the backward of candle's own uses constants of six digits.
fn gelu(x: &Tensor, kind: Gelu) -> candle_core::Result<Tensor> {
    let gate = match kind {
        Gelu::Tanh => {
            ((x + (x.sqr()?.mul(x)? * 0.044715)?)? * (2.0 / std::f64::consts::PI).sqrt())?.tanh()?
        }
        _ => (x / 2f64.sqrt())?.erf()?,
    };
    (x * (gate + 1.0)?)? * 0.5
}

fn activations_and_softmax(device: &Device) -> Result<()> {
    let swiglu = |gate: &Tensor, up: &Tensor| (gate * up)? / (gate.neg()?.exp()? + 1.0)?;
    for (dtype, shape) in DTYPES
        .into_iter()
        .flat_map(|dtype| [[1, 2], [7, 30], [37, 1026], [2, 20_002]].map(|shape| (dtype, shape)))
    {
        let xs = inputs(&[&shape, &shape], 8.0, dtype, device)?;
        for kind in [Gelu::Tanh, Gelu::Erf] {
            compare(
                "gelu",
                &xs[..1],
                |x: &[Tensor]| ops::gelu(&x[0].t()?, kind),
                |x: &[Tensor]| gelu(&x[0].t()?, kind),
            )?;
        }
        compare(
            "add",
            &xs,
            |x: &[Tensor]| ops::add(&x[0], &x[1]),
            |x: &[Tensor]| &x[0] + &x[1],
        )?;
        compare(
            "silu_mul",
            &xs,
            |x: &[Tensor]| ops::silu_mul(&x[0], &x[1]),
            |x: &[Tensor]| swiglu(&x[0], &x[1]),
        )?;
        compare(
            "swiglu",
            &xs[..1],
            |x: &[Tensor]| ops::swiglu(&x[0]),
            |x: &[Tensor]| x[0].chunk(2, 1).and_then(|x| swiglu(&x[0], &x[1])),
        )?;
        compare(
            "softmax",
            &xs[..1],
            |x: &[Tensor]| ops::softmax_last_dim(&x[0]),
            |x: &[Tensor]| masked_softmax(&x[0], &x[0].ones_like()?),
        )?;
    }
    let far = var(&[-1e30, 1e30], DType::F32, device)?;
    for kind in [Gelu::Tanh, Gelu::Erf] {
        assert_close(
            grad(&ops::gelu(&far, kind)?.backward()?, &far),
            &[0.0, 1.0],
            "GELU's slope far out",
        );
    }
    assert_eq!(
        values(&ops::softmax_last_dim(&tensor(
            &[f64::NEG_INFINITY; 3],
            DType::F16,
            device
        )?)?),
        [0.0; 3]
    );
    assert_error(ops::add(&far, &far.narrow(0, 0, 1)?), &["[1]", "[2]"]);
    Ok(())
}

fn linear_with_gelu(device: &Device) -> Result<()> {
    for (dtype, (rows, width, out)) in DTYPES
        .into_iter()
        .flat_map(|dtype| [(1, 1, 1), (67, 5, 35), (300, 16, 264)].map(|sizes| (dtype, sizes)))
    {
        let xs = inputs(
            &[&[2, rows, width], &[out, width], &[out]],
            1.0,
            dtype,
            device,
        )?;
        let affine = |x: &[Tensor]| x[0].broadcast_matmul(&x[1].t()?)?.broadcast_add(&x[2]);
        let layer = |x: &[Tensor]| Linear::new(x[1].clone(), Some(x[2].clone()));
        compare(
            "linear",
            &xs,
            |x: &[Tensor]| layer(x).forward(&x[0]),
            affine,
        )?;
        for kind in [Gelu::Tanh, Gelu::Erf] {
            compare(
                "linear and gelu",
                &xs,
                |x: &[Tensor]| layer(x).forward_gelu(&x[0], kind),
                |x: &[Tensor]| gelu(&affine(x)?, kind),
            )?;
        }
    }
    Ok(())
}

fn rotary_embeddings(device: &Device) -> Result<()> {
    use candle_nn::rotary_emb::{rope_i_slow, rope_slow};
    for (dtype, size) in DTYPES
        .into_iter()
        .flat_map(|dtype| [(dtype, 6), (dtype, 32)])
    {
        let xs = inputs(&[&[2, 3, 5, size]], 1.0, dtype, device)?;
        let angles = inputs(
            &[&[2, 7, size / 2][..]; 2],
            1.0,
            if size == 6 { dtype } else { DType::F32 },
            device,
        )?;
        let cos = angles[0].get(1)?;
        let sin = angles[1].get(1)?;
        let slow = |x: &Tensor, batch| {
            rope_slow(
                x,
                &wide(&angles[0].get(batch)?)?,
                &wide(&angles[1].get(batch)?)?,
            )
        };
        compare(
            "rope",
            &xs,
            |x: &[Tensor]| rotary_emb::rope(&x[0], &cos, &sin),
            |x: &[Tensor]| slow(&x[0], 1),
        )?;
        compare(
            "rope_i",
            &xs,
            |x: &[Tensor]| rotary_emb::rope_i(&x[0], &cos, &sin),
            |x: &[Tensor]| rope_i_slow(&x[0], &wide(&cos)?, &wide(&sin)?),
        )?;
        let flat = |x: &Tensor| x.transpose(1, 2)?.flatten_from(2);
        let each = |x: &[Tensor]| {
            flat(&Tensor::cat(
                &[
                    slow(&x[0].narrow(0, 0, 1)?, 0)?,
                    slow(&x[0].narrow(0, 1, 1)?, 1)?,
                ],
                0,
            )?)
        };
        compare(
            "rope_thd",
            &xs,
            |x: &[Tensor]| {
                rotary_emb::rope_thd(&x[0].transpose(1, 2)?, &angles[0], &angles[1])?
                    .flatten_from(2)
            },
            each,
        )?;
        let heads = xs[0].dim(1)?;
        let ours =
            |x: &[Tensor]| rotary_emb::rope_flat(&flat(&x[0])?, &angles[0], &angles[1], heads);
        compare("rope_flat", &xs, ours, each)?;
        // As transformers keeps it.
        let doubled = Tensor::cat(&[&cos, &cos], 1)?;
        assert_error(
            rotary_emb::rope_flat(&flat(&xs[0])?, &doubled, &doubled, heads),
            &["size/2"],
        );
        assert_error(
            rotary_emb::rope(&xs[0], &cos.narrow(0, 0, 4)?, &sin.narrow(0, 0, 4)?),
            &["5 times"],
        );
    }
    Ok(())
}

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

fn dropout_is_seeded_and_unbiased(device: &Device) -> Result<()> {
    let run = |dtype, device: &Device, generator: &Generator| -> Result<Vec<f64>> {
        let ones = var(&[1.0; 40_003], dtype, device)?;
        let y = ops::dropout(&ones, 0.75, generator)?;
        assert_eq!(values(grad(&y.backward()?, &ones)), values(&y));
        Ok(values(&y))
    };
    let expected = run(DType::F32, &Device::Cpu, &Generator::new(1))?;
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

fn recomputation_changes_no_bit(device: &Device) -> Result<()> {
    let x = random_var(&[2, 9, 16], 1, DType::BF16, device)?;
    let w = random_var(&[16, 16], 2, DType::BF16, device)?;
    let run = |depth: usize| -> Result<_> {
        let layer = Linear::new(w.as_tensor().clone(), None);
        let generator = Generator::new(3);
        let own = generator.clone();
        let block = move |xs: &[Tensor]| {
            Ok(vec![
                ops::dropout(&layer.forward(&xs[0])?.tanh()?, 0.5, &own)?,
                xs[1].clone(),
            ])
        };
        let xs = [x.sqr()?, Tensor::new(&[7u32], device)?];
        let ys = match depth {
            0 => block(&xs),
            1 => recompute(&xs, block),
            _ => recompute(&xs, move |xs| recompute(xs, block.clone())),
        }?;
        let grads = ops::dropout(&ys[0], 0.5, &generator)?.backward()?;
        Ok((
            [&ys[0], &ys[1], grad(&grads, &x), grad(&grads, &w)].map(values),
            generator.next_u64(),
        ))
    };
    assert!(run(1)? == run(0)? && run(2)? == run(0)?);
    Ok(())
}

fn gradients_accumulate_straight_into_f32(device: &Device) -> Result<()> {
    // 257 rows of ones make a gradient that bf16 cannot hold.
    let w = Var::from_tensor(&tensor(&[1.0], DType::BF16, device)?.unsqueeze(0)?)?;
    let x = Tensor::ones((257, 1), DType::BF16, device)?;
    let mut accumulator = GradAccumulator::new(vec![w.clone()]);
    for _ in 0..3 {
        let ys = Linear::new(w.as_tensor().clone(), None).forward(&x)?;
        let rows = Embedding::new(w.as_tensor().clone(), 1).forward(&Tensor::zeros(
            257,
            DType::U32,
            device,
        )?)?;
        accumulator.backward(
            &(ops::add(&ys, &rows)?.to_dtype(DType::F32)?.sum_all()?
                + w.to_dtype(DType::F32)?.sum_all()?)?,
            0.5,
        )?;
    }
    assert_eq!(values(grad(&accumulator.take(), &w)), [1.5 * 515.0]);
    Ok(())
}

/// One chain through the ops, as `record_blocks` in `tests/fixtures/record.py` has it.
fn every_op_agrees_with_pytorch(device: &Device) -> Result<()> {
    let saved = candle_core::safetensors::load_buffer(
        include_bytes!("../fixtures/blocks.safetensors"),
        device,
    )?;
    for dtype in DTYPES {
        let names = ["table", "qkv", "up", "bias"];
        let [table, qkv, up, bias] = names.map(|name| {
            Var::from_tensor(&saved[name].to_dtype(dtype).unwrap())
                .unwrap()
                .into_inner()
        });
        let xs = Embedding::new(table.clone(), 32).forward(&saved["tokens"])?;
        let heads = Linear::new(qkv.clone(), None)
            .forward(&xs)?
            .reshape((2, 9, 8, 8))?
            .transpose(1, 2)?;
        let q = rotary_emb::rope(&heads.narrow(1, 0, 4)?, &saved["cos"], &saved["sin"])?;
        let k = rotary_emb::rope_i(&heads.narrow(1, 4, 2)?, &saved["cos"], &saved["sin"])?;
        let mixed =
            Attention::new(4)
                .kv_heads(2)
                .causal(true)
                .forward(&q, &k, &heads.narrow(1, 6, 2)?)?;
        let xs = ops::add(&xs, &mixed.transpose(1, 2)?.flatten_from(2)?)?;
        let hidden = ops::swiglu(
            &Linear::new(up.clone(), Some(bias.clone())).forward_gelu(&xs, Gelu::Erf)?,
        )?;
        let xs = ops::add(
            &ops::gelu(&hidden, Gelu::Tanh)?,
            &ops::softmax_last_dim(&xs)?,
        )?;
        let loss = CrossEntropy::new()
            .ignore_index(3)
            .label_smoothing(0.1)
            .forward_linear(&xs, &table, None, &saved["targets"])?;
        let grads = loss.backward()?;
        let relative = 4.0 * tolerance(dtype).0;
        assert_within(
            &values(&loss),
            &values(&saved["loss"]),
            (relative, 0.0),
            "loss",
        );
        for (name, var) in names.into_iter().zip([&table, &qkv, &up, &bias]) {
            let expected = values(&saved[&format!("grad.{name}")]);
            let largest = expected
                .iter()
                .fold(0f64, |largest, x| largest.max(x.abs()));
            assert_within(
                &values(grad(&grads, var)),
                &expected,
                (0.0, relative * largest),
                &format!("{name}, {dtype:?}"),
            );
        }
    }
    Ok(())
}
