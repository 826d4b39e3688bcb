//! Attention forward and backward in bf16, at several shapes and with each option.
//! `benches/pytorch_step.py attention` is the peer.

mod support;

use anyhow::Result;
use candle_apex::ops::Attention;
use candle_apex::{Generator, autograd};
use candle_core::{DType, Tensor, Var};
use support::Bench;

/// Work is counted in square tiles of this many queries and keys.
const TILE: usize = 64;

#[derive(Clone, Copy)]
struct Shape {
    batches: usize,
    heads: usize,
    kv_heads: usize,
    time: usize,
    head_size: usize,
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            batches,
            heads,
            kv_heads,
            time,
            head_size,
        } = self;
        write!(f, "{batches}×{heads}/{kv_heads}×{time}×{head_size}")
    }
}

/// The inputs of one shape, and the time of plain causal attention on them.
struct Problem<'a> {
    bench: &'a Bench,
    shape: Shape,
    q: Var,
    k: Var,
    v: Var,
    /// The gradient of the output.
    dy: Tensor,
    plain_ms: f64,
}

impl<'a> Problem<'a> {
    /// Draws the inputs, times plain causal attention on them and prints that row.
    fn new(bench: &'a Bench, shape: Shape) -> Result<Self> {
        let random = |heads: usize| {
            let dims = [shape.batches, shape.time, heads * shape.head_size];
            bench.random(&dims, DType::BF16)
        };
        let input = |heads: usize| -> Result<Var> {
            // This factor gives the uniform values a variance near 1.
            let values = (random(heads)? * 1.7)?;
            Ok(Var::from_tensor(&values)?)
        };
        let mut problem = Self {
            bench,
            shape,
            q: input(shape.heads)?,
            k: input(shape.kv_heads)?,
            v: input(shape.kv_heads)?,
            dy: random(shape.heads)?,
            plain_ms: f64::NAN,
        };
        problem.plain_ms = problem.time(&problem.causal())?;
        println!("{:<52} {:>9.3}", shape.to_string(), problem.plain_ms);
        Ok(problem)
    }

    fn causal(&self) -> Attention {
        Attention::new(self.shape.heads)
            .kv_heads(self.shape.kv_heads)
            .causal(true)
    }

    /// Times forward and backward: by the GPU's kernels if possible, or else by the wall clock.
    fn time(&self, attention: &Attention) -> Result<f64> {
        let work = |_| {
            let output = attention.forward(&self.q, &self.k, &self.v)?;
            autograd::backward(&output, &self.dy)?;
            Ok(())
        };
        match self.bench.kernels_of(5, work)? {
            Some(ms) => Ok(ms),
            None => self.bench.wall(work),
        }
    }

    /// Times calls that follow each other without a pause, so that the card is at its power limit.
    fn in_a_row(&self) -> Result<()> {
        const CALLS: usize = 10;
        let attention = self.causal();
        let ms = self.bench.wall(|_| {
            for _ in 0..CALLS {
                autograd::backward(&attention.forward(&self.q, &self.k, &self.v)?, &self.dy)?;
            }
            Ok(())
        })?;
        println!(
            "  {:<50} {:>9.3}",
            "wall, of ten calls in a row",
            ms / CALLS as f64
        );
        Ok(())
    }

    /// The share of causal attention's tiles in which some query sees some key.
    fn share_of_tiles(&self, sees: impl Fn(usize, usize, usize) -> bool) -> f64 {
        let mut seen = 0;
        let mut all = 0;
        for batch in 0..self.shape.batches {
            for query in (0..self.shape.time).step_by(TILE) {
                for first_key in (0..=query).step_by(TILE) {
                    // Each option leaves a query one unbroken span of keys, so it is enough to test
                    // the tile's first key and its last.
                    let last_key = query.min(first_key + TILE - 1);
                    if sees(batch, query, first_key) || sees(batch, query, last_key) {
                        seen += 1;
                    }
                    all += 1;
                }
            }
        }
        f64::from(seen) / f64::from(all)
    }

    /// Times `attention` and prints its row. `sees(batch, query, key)` says whether the query may
    /// attend to the key, which is never later than the query.
    fn report(
        &self,
        name: &str,
        attention: &Attention,
        sees: impl Fn(usize, usize, usize) -> bool,
    ) -> Result<()> {
        let share = self.share_of_tiles(sees);
        let ms = self.time(attention)?;
        let cost_per_tile = ms / (share * self.plain_ms);
        println!("  {name:<50} {ms:>9.3} {share:>11.2} {cost_per_tile:>14.2}");
        Ok(())
    }

    /// A u32 tensor that holds `value(batch, token)` for each token.
    fn per_token(&self, value: impl Fn(usize, usize) -> usize) -> Result<Tensor> {
        let Shape { batches, time, .. } = self.shape;
        let mut values = Vec::new();
        for batch in 0..batches {
            for token in 0..time {
                values.push(value(batch, token) as u32);
            }
        }
        Ok(Tensor::from_vec(
            values,
            (batches, time),
            &self.bench.device,
        )?)
    }

    fn options(&self) -> Result<()> {
        let Shape { batches, time, .. } = self.shape;

        let generator = Generator::new(0);
        self.report(
            "dropout 0.1",
            &self.causal().dropout(0.1, &generator),
            sees_every_key,
        )?;
        self.report("soft cap", &self.causal().soft_cap(50.0), sees_every_key)?;

        // The rows' lengths are spread evenly between half of `time` and all of it.
        let length = |batch: usize| time / 2 + (2 * batch + 1) * time / (4 * batches);
        let key_mask = self.per_token(|batch, key| usize::from(key < length(batch)))?;
        let padded = self.causal().key_mask(&key_mask);
        self.report("padding", &padded, |batch, _, key| key < length(batch))?;

        let window = time / 4;
        let windowed = self.causal().window(window);
        self.report("a window of a quarter", &windowed, |_, query, key| {
            query - key < window
        })?;

        // The extra 11 tokens keep the documents' edges off the tiles' edges.
        let document = |token: usize| token / (time / 4 + 11);
        let documents = self.per_token(|_, token| document(token))?;
        let packed = self.causal().documents(&documents);
        self.report("four documents", &packed, |_, query, key| {
            document(query) == document(key)
        })
    }

    /// Times explicit masks in each way that they broadcast, and in each dtype.
    fn masks(&self) -> Result<()> {
        const MAX_ELEMENTS: usize = 1 << 29;
        let Shape {
            batches,
            heads,
            time,
            ..
        } = self.shape;
        let mut shapes = vec![
            [batches, 1, 1, time],
            [1, 1, time, time],
            [batches, 1, time, time],
            [1, heads, time, time],
            [batches, heads, time, time],
        ];
        shapes.retain(|shape| shape.iter().product::<usize>() <= MAX_ELEMENTS);
        shapes.dedup();
        for shape in shapes {
            for dtype in [DType::U8, DType::BF16, DType::F32] {
                let values = self.bench.random(&shape, DType::BF16)?;
                let mask = if dtype.is_int() {
                    // Nine values in ten are above this threshold.
                    values.gt(-0.8)?
                } else {
                    values.to_dtype(dtype)?
                };
                let name = format!("mask {} {shape:?}", dtype.as_str());
                self.report(&name, &self.causal().mask(&mask), sees_every_key)?;
            }
        }
        Ok(())
    }
}

fn sees_every_key(_batch: usize, _query: usize, _key: usize) -> bool {
    true
}

/// Whether a shape is also timed with explicit masks.
#[derive(PartialEq)]
enum Masks {
    Timed,
    Skipped,
}

fn time_shape(bench: &Bench, shape: Shape, masks: Masks) -> Result<()> {
    if !bench.wants(&shape.to_string()) {
        return Ok(());
    }
    let problem = Problem::new(bench, shape)?;
    problem.in_a_row()?;
    if bench.is_brief {
        return Ok(());
    }
    problem.options()?;
    if masks == Masks::Timed {
        problem.masks()?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    println!(
        "{:<52} {:>9} {:>11} {:>14}",
        "batch×heads/kv×time×size", "ms", "tiles seen", "× plain a tile"
    );
    let shape = |batches, heads, kv_heads, time, head_size| Shape {
        batches,
        heads,
        kv_heads,
        time,
        head_size,
    };
    if bench.device.is_cpu() {
        return time_shape(&bench, shape(2, 4, 4, 2048, 64), Masks::Skipped);
    }
    time_shape(&bench, shape(8, 12, 12, 1024, 64), Masks::Timed)?;
    time_shape(&bench, shape(8, 32, 8, 2048, 64), Masks::Skipped)?;
    time_shape(&bench, shape(1, 32, 8, 16384, 64), Masks::Skipped)?;
    time_shape(&bench, shape(4, 32, 8, 4096, 128), Masks::Timed)?;
    time_shape(&bench, shape(1, 32, 8, 16384, 128), Masks::Skipped)?;
    time_shape(&bench, shape(4, 8, 4, 4096, 256), Masks::Skipped)?;
    time_shape(&bench, shape(4, 8, 4, 4096, 512), Masks::Skipped)?;
    time_shape(&bench, shape(4, 8, 1, 2048, 256), Masks::Skipped)?;
    time_shape(&bench, shape(4, 8, 1, 2048, 512), Masks::Skipped)?;
    time_shape(&bench, shape(8, 12, 12, 1001, 80), Masks::Timed)
}
