//! The forward pass of the ops that models reach for between their layers: this crate's, and
//! candle's own. `benches/pytorch_ops.py` is the peer.

mod support;

use anyhow::Result;
use candle_apex::Generator;
use candle_apex::ops::Fused;
use candle_core::{DType, Tensor};
use support::{Bench, median, ms_since};

const WIDTH: usize = 1024;
/// The indexes that each row has in a gather or a scatter.
const PICKS: usize = 64;

type Op<'a> = Option<&'a dyn Fn() -> candle_core::Result<Tensor>>;

/// The time of the GPU's kernels, or on a CPU the wall time.
fn time(bench: &Bench, op: Op) -> Result<String> {
    let Some(op) = op.filter(|op| op().is_ok()) else {
        return Ok("-".into());
    };
    if let Some(ms) = bench.kernels_of(3, |_| op().map(drop))? {
        return Ok(format!("{ms:.3}"));
    }
    let mut samples = Vec::new();
    for _ in 0..7 {
        let start = std::time::Instant::now();
        op()?;
        bench.device.synchronize()?;
        samples.push(ms_since(start));
    }
    Ok(format!("{:.3}", median(samples)))
}

fn time_ops(bench: &Bench, rows: usize, dtype: DType) -> Result<()> {
    let device = &bench.device;
    let x = bench.random(&[rows, WIDTH], dtype)?;
    let generator = Generator::new(0);
    let columns = generator.integers(0..WIDTH as i64, (rows, PICKS), DType::U32, device)?;
    let picked = bench.random(&[rows, PICKS], dtype)?;
    let row_indexes = generator.integers(0..rows as i64, rows, DType::U32, device)?;
    let samples = x.reshape((rows / 256, 256, WIDTH))?;
    let gate = bench.random(&[rows / 256, 1, WIDTH], dtype)?;
    let transposed = bench.random(&[WIDTH, rows], dtype)?.t()?;
    let narrow = x.narrow(1, 0, 1001)?.contiguous()?;

    let table: [(&str, Op, Op); 19] = [
        (
            "gather",
            Some(&|| x.fused_gather(&columns, 1)),
            Some(&|| x.gather(&columns, 1)),
        ),
        (
            "scatter",
            Some(&|| x.fused_scatter(&columns, &picked, 1)),
            Some(&|| x.scatter(&columns, &picked, 1)),
        ),
        (
            "scatter_add",
            Some(&|| x.fused_scatter_add(&columns, &picked, 1)),
            Some(&|| x.scatter_add(&columns, &picked, 1)),
        ),
        (
            "index_add",
            Some(&|| x.fused_index_add(&row_indexes, &x, 0)),
            Some(&|| x.index_add(&row_indexes, &x, 0)),
        ),
        (
            "topk",
            Some(&|| Ok(x.fused_topk(8, 1)?.0)),
            Some(&|| x.sort_last_dim(false)?.0.narrow(1, 0, 8)),
        ),
        ("max", Some(&|| x.fused_max(1)), Some(&|| x.max(1))),
        (
            "log_sum_exp",
            Some(&|| x.fused_log_sum_exp(1)),
            Some(&|| x.log_sum_exp(1)),
        ),
        (
            "log_softmax",
            Some(&|| x.fused_log_softmax(1)),
            Some(&|| candle_nn::ops::log_softmax(&x, 1)),
        ),
        ("cumsum", Some(&|| x.fused_cumsum(1)), Some(&|| x.cumsum(1))),
        ("var", Some(&|| x.fused_var(1)), Some(&|| x.var(1))),
        (
            "clamp",
            Some(&|| x.fused_clamp(-0.5, 0.5)),
            Some(&|| x.clamp(-0.5, 0.5)),
        ),
        ("pad", None, Some(&|| x.pad_with_zeros(1, 3, 5))),
        ("softplus", Some(&|| x.fused_softplus()), None),
        ("normalize", Some(&|| x.fused_normalize(1, 1e-12)), None),
        (
            "mul by sample",
            Some(&|| samples.fused_mul(&gate)),
            Some(&|| samples.broadcast_mul(&gate)),
        ),
        (
            "sum by sample",
            Some(&|| samples.fused_sum(1)),
            Some(&|| samples.sum(1)),
        ),
        (
            "mul transposed",
            Some(&|| x.fused_mul(&transposed)),
            Some(&|| x.mul(&transposed)),
        ),
        (
            "mul odd rows",
            Some(&|| narrow.fused_mul(&narrow.get(0)?)),
            Some(&|| narrow.broadcast_mul(&narrow.get(0)?)),
        ),
        (
            "normal",
            Some(&|| generator.normal_like(&x)),
            Some(&|| x.randn_like(0.0, 1.0)),
        ),
    ];
    for (name, ours, stock) in table {
        let name = format!("{name}, {}", dtype.as_str());
        if bench.wants(&name) {
            println!(
                "{name:<24} {:>12} {:>12}",
                time(bench, ours)?,
                time(bench, stock)?
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    let rows = if bench.device.is_cpu() { 2048 } else { 32768 };
    println!(
        "{:<24} {:>12} {:>12}",
        format!("{rows}×{WIDTH}"),
        "candle-apex",
        "candle"
    );
    time_ops(&bench, rows, DType::F32)?;
    time_ops(&bench, rows, DType::BF16)
}
