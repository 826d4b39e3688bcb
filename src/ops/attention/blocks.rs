//! Attention from matrix products and the fused softmax, for any device, dtype, head size and mask.
//!
//! Only one block of scores exists at a time, and backward works each out again.

use crate::kernels::axpby::cast;
use crate::kernels::device::empty;
use crate::kernels::matmul::{Product, operand, product};
use crate::kernels::softmax::{Scoring, Softmax, softmax};
use candle_core::{DType, Device, Result, Tensor};

/// Some queries of some heads, and the keys that any of them sees. Each is a start and a length.
struct Block {
    matrices: (usize, usize),
    queries: (usize, usize),
    keys: usize,
}

fn blocks(scoring: &Scoring, device: &Device) -> Vec<Block> {
    // A CPU wants a block to stay in cache, and a GPU few launches.
    let (rows, scores) = if device.is_cpu() { (128, 1 << 20) } else { (256, 1 << 25) };
    let [batches, heads, queries, keys] = scoring.shape;
    let (all, mut blocks) = (batches * heads, Vec::new());
    let at_once = (scores / (rows.min(queries) * keys).max(1)).max(2);
    for matrix in (0..all).step_by(at_once) {
        for query in (0..queries).step_by(rows) {
            let end = queries.min(query + rows);
            let keys = if scoring.causal { (end + keys).saturating_sub(queries) } else { keys };
            blocks.push(Block {
                matrices: (matrix, at_once.min(all - matrix)),
                queries: (query, end - query),
                keys,
            });
        }
    }
    blocks.retain(|block| block.keys > 0);
    blocks
}

impl Block {
    fn of_queries(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.narrow(0, self.matrices.0, self.matrices.1)?.narrow(1, self.queries.0, self.queries.1)
    }

    fn of_keys(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.narrow(0, self.matrices.0, self.matrices.1)?.narrow(1, 0, self.keys)
    }

    /// Each query's row of the first times each key's row of the second, in f32.
    fn scores(&self, per_query: &Tensor, per_key: &Tensor) -> Result<Tensor> {
        product(&self.of_queries(per_query)?, &self.of_keys(per_key)?.t()?, None, DType::F32)
    }

    /// The attention weights, and given their gradient that of the scores.
    fn weights(
        &self,
        scoring: &Scoring,
        q: &Tensor,
        k: &Tensor,
        dy: Option<&Tensor>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let x = self.scores(q, k)?;
        let new = || empty(x.shape(), q.dtype(), q.device());
        let (y, dx, first) = (new()?, dy.map(|_| new()).transpose()?, (self.matrices.0, self.queries.0));
        softmax(&Softmax { scoring, x: &x, first, dy, y: Some(&y), dx: dx.as_ref() })?;
        Ok((y, dx))
    }
}

/// As `[batch·heads, time, size]`, with a head of keys or values repeated for each that it serves.
fn matrices(tensor: &Tensor, heads: usize) -> Result<Tensor> {
    let (batches, own, time, size) = tensor.dims4()?;
    let repeated = tensor.unsqueeze(2)?.broadcast_as((batches, own, heads / own, time, size))?;
    operand(&repeated)?.reshape((batches * heads, time, size))
}

/// Undoes [`matrices`] for f32 sums, adding up the repeats.
fn shaped_like(sums: Tensor, like: &Tensor, heads: usize) -> Result<Tensor> {
    let (batches, own, time, size) = like.dims4()?;
    if like.elem_count() == 0 {
        return like.zeros_like();
    }
    let sums =
        if own == heads { sums } else { sums.reshape((batches * own, heads / own, time * size))?.sum(1)? };
    if like.dtype() == DType::F32 { sums } else { cast(&sums, like.dtype())? }.reshape(like.shape())
}

fn add_product(total: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
    Product { a, b, bias: None, accumulate: true, out: total }.run()
}

fn zeros_like(tensor: &Tensor) -> Result<Tensor> {
    Tensor::zeros(tensor.shape(), DType::F32, tensor.device())
}

pub fn forward(scoring: &Scoring, qkv: &[Tensor; 3]) -> Result<Tensor> {
    let heads = scoring.shape[1];
    let (q, k, v) = (matrices(&qkv[0], heads)?, matrices(&qkv[1], heads)?, matrices(&qkv[2], heads)?);
    let out = zeros_like(&q)?;
    for block in blocks(scoring, q.device()) {
        add_product(&block.of_queries(&out)?, &block.weights(scoring, &q, &k, None)?.0, &block.of_keys(&v)?)?;
    }
    shaped_like(out, &qkv[0], heads)
}

pub fn backward(scoring: &Scoring, qkv: &[Tensor; 3], dout: &Tensor) -> Result<[Tensor; 3]> {
    let heads = scoring.shape[1];
    let (q, k, v) = (matrices(&qkv[0], heads)?, matrices(&qkv[1], heads)?, matrices(&qkv[2], heads)?);
    let (dout, dq, dk, dv) = (matrices(dout, heads)?, zeros_like(&q)?, zeros_like(&k)?, zeros_like(&v)?);
    for block in blocks(scoring, q.device()) {
        let (weights, dscores) = block.weights(scoring, &q, &k, Some(&block.scores(&dout, &v)?))?;
        add_product(&block.of_keys(&dv)?, &weights.t()?, &block.of_queries(&dout)?)?;
        if let Some(dscores) = dscores {
            add_product(&block.of_queries(&dq)?, &dscores, &block.of_keys(&k)?)?;
            add_product(&block.of_keys(&dk)?, &dscores.t()?, &block.of_queries(&q)?)?;
        }
    }
    Ok([shaped_like(dq, &qkv[0], heads)?, shaped_like(dk, &qkv[1], heads)?, shaped_like(dv, &qkv[2], heads)?])
}
