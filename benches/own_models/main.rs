//! Whole steps of models that are written as a user would, from the public API alone.
//! `benches/pytorch_own.py` is the peer.

#[path = "../support/mod.rs"]
mod support;

mod dit;
mod moe;
mod t5;

use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::loss::cross_entropy;
use candle_apex::models::{Vit, VitConfig};
use candle_apex::{Generator, Linear};
use candle_core::{DType, Module, Tensor};
use candle_nn::{Init, VarBuilder};
use support::Bench;
use support::steps::{BATCHES, Workload, start_table, time_steps};

const WIDTH: usize = 768;
const HEADS: usize = 12;
const LAYERS: usize = 12;

const NORMAL: Init = Init::Randn {
    mean: 0.0,
    stdev: 0.02,
};

/// A layer with normally distributed weights, and a bias of zeros if it has one.
fn layer(
    inputs: usize,
    outputs: usize,
    has_bias: bool,
    vb: VarBuilder,
) -> candle_core::Result<Linear> {
    let weight = vb.get_with_hints((outputs, inputs), "weight", NORMAL)?;
    let bias = has_bias.then(|| vb.get(outputs, "bias")).transpose()?;
    Ok(Linear::new(weight, bias))
}

/// The batches that `draw` makes, one after another.
fn batches(
    draw: impl Fn(&Generator) -> candle_core::Result<Vec<Tensor>>,
) -> Result<Vec<Vec<Tensor>>> {
    let generator = Generator::new(0);
    (0..BATCHES).map(|_| Ok(draw(&generator)?)).collect()
}

fn vit(vb: VarBuilder, rows: usize) -> Result<Workload> {
    let device = vb.device().clone();
    let model = Vit::new(VitConfig::BASE_16, vb)?;
    Ok(Workload {
        loss: Box::new(move |batch| {
            cross_entropy(&model.forward(&batch[0].permute((0, 3, 1, 2))?)?, &batch[1])
        }),
        batches: batches(|generator| {
            let pixels = generator.normal_as((rows, 224, 224, 3), DType::BF16, &device)?;
            Ok(vec![
                pixels,
                generator.integers(0..1000, rows, DType::U32, &device)?,
            ])
        })?,
    })
}

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    start_table();
    // A CPU takes only a few rows.
    let shrink = if bench.device.is_cpu() { 16 } else { 1 };
    let time = |name: String, build: &dyn Fn(VarBuilder) -> Result<Workload>| {
        time_steps(&bench, &name, &MixedVarMap::new(Precision::Bf16), build)
    };
    for rows in [64 / shrink, 50 / shrink] {
        time(format!("DiT-B/2, {rows}×256"), &|vb| {
            dit::workload(vb, rows)
        })?;
    }
    let rows = 16 / shrink;
    for [inputs, outputs] in [[512, 128], [501, 117]] {
        let name = format!("T5-base, {rows}×{inputs} and {rows}×{outputs}");
        time(name, &|vb| t5::workload(vb, rows, [inputs, outputs]))?;
    }
    let rows = 8usize.div_ceil(shrink);
    for length in [1024, 1001] {
        time(format!("4 blocks of 32 experts, {rows}×{length}"), &|vb| {
            moe::workload(vb, rows, length)
        })?;
    }
    let rows = 128 / shrink;
    time(format!("ViT-B/16, {rows}×224²"), &|vb| vit(vb, rows))
}
