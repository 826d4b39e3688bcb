//! Attention with sinks, against its definition in f64.

use crate::oracle::{compare_chain, inputs};
use crate::support::*;
use anyhow::Result;
use candle_apex::ops::Attention;
use candle_core::{Device, Tensor};

on_each_device!(a_sink_takes_a_share_of_each_softmax);

const HEADS: usize = 4;
const SIZE: usize = 8;

fn a_sink_takes_a_share_of_each_softmax(device: &Device) -> Result<()> {
    // Each case has a length, a window, and the position at which a second document starts.
    for (time, window, second) in [
        (1, 9, 9),
        (17, 17, 17),
        (65, 5, 65),
        (70, 70, 40),
        (70, 9, 64),
        (300, 200, 20),
    ] {
        let mut visible = Vec::new();
        for query in 0..time {
            for key in 0..time {
                let is_near = key <= query && query - key < window;
                visible.push(f64::from(is_near && (key < second) == (query < second)));
            }
        }
        let visible = Tensor::from_vec(visible, (time, time), &Device::Cpu)?;
        let ids = Tensor::from_iter((0..time).map(|at| u32::from(at >= second)), device)?;
        let attention = Attention::new(HEADS)
            .kv_heads(2)
            .causal(true)
            .window(window)
            .documents(&ids.unsqueeze(0)?);

        let ours = |xs: &[Tensor]| {
            attention
                .clone()
                .sinks(&xs[3])
                .forward(&xs[0], &xs[1], &xs[2])
        };
        let reference = |xs: &[Tensor]| {
            let kv_heads = Tensor::new(&[0u32, 0, 1, 1], &Device::Cpu)?;
            let keys = xs[1].index_select(&kv_heads, 1)?;
            let scores = (xs[0].matmul(&keys.t()?)? / (SIZE as f64).sqrt())?;
            let weights = scores.exp()?.broadcast_mul(&visible)?;
            let of_sinks = xs[3].exp()?.reshape((1, HEADS, 1, 1))?;
            let totals = weights.sum_keepdim(3)?.broadcast_add(&of_sinks)?;
            weights
                .broadcast_div(&totals)?
                .matmul(&xs[2].index_select(&kv_heads, 1)?)
        };
        let shape: &[usize] = &[1, HEADS, time, SIZE];
        let kv_shape: &[usize] = &[1, 2, time, SIZE];
        for dtype in DTYPES {
            let tensors = inputs(&[shape, kv_shape, kv_shape, &[HEADS]], 1.5, dtype, device)?;
            compare_chain(&format!("{time} tokens"), 2, &tensors, ours, reference)?;
        }
    }
    Ok(())
}
