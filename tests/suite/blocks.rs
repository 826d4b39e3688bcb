//! The building blocks of a transformer in one chain, against PyTorch.

use crate::support::*;
use anyhow::Result;
use candle_apex::loss::CrossEntropy;
use candle_apex::ops::{self, Attention, Gelu};
use candle_apex::{Embedding, Linear, rotary_emb};
use candle_core::{Device, Module, Var};

on_each_device!(every_op_agrees_with_pytorch);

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
