//! Attention from matrix products and the fused softmax, for any device, dtype, head size and mask.
//!
//! Only one block of scores exists at a time, and backward computes each again. The query heads that
//! share a head of keys form a group, whose rows make up one matrix. So no key is copied for each.

use super::masks::{MaskGrad, bias_of};
use crate::kernels::attention::flash::Scoring;
use crate::kernels::attention::softmax::{Scores, Softmax, softmax};
use crate::kernels::attention::spans::Spans;
use crate::kernels::dense;
use crate::kernels::matmul::product::{multiply, narrowed, operand, product};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Device, Result, Tensor};
use std::ops::Range;

/// Some queries of some whole groups of heads, and the keys that any of them sees. A block has either
/// all heads of its batches, or only one batch, so its matrices are consecutive.
struct Block {
    batches: Range<usize>,
    heads: Range<usize>,
    queries: Range<usize>,
    keys: Range<usize>,
    /// The block's first head, counting the heads of all batches.
    first_matrix: usize,
    /// The number of heads in a group.
    group: usize,
}

/// Cuts `0..len` into ranges of `at_once`, or of 1 if that is 0.
fn ranges(len: usize, at_once: usize) -> impl Iterator<Item = Range<usize>> {
    let step = at_once.max(1);
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}

/// The blocks that cover every score which some query sees.
fn blocks(scoring: &Scoring, spans: &Spans, group: usize, device: &Device) -> Vec<Block> {
    // On a CPU a block should stay in cache, and on a GPU there should be few launches.
    let usual_queries = if device.is_cpu() { 128 } else { 512 };
    let block_scores: usize = if device.is_cpu() { 1 << 20 } else { 1 << 26 };
    // A GPU's products are several times slower if the rows of scores are not aligned. The
    // softmax masks the further keys that this takes in.
    let key_multiple = if device.is_cpu() { 1 } else { 8 };
    let [all_batches, all_heads, all_queries, all_keys] = scoring.shape();
    let block_keys = match scoring.visibility.window {
        Some(window) => all_keys.min(window.saturating_add(usual_queries)),
        None => all_keys,
    };
    // With many keys, a group's matrix has no more rows than a single head's would.
    let block_queries = (block_scores / (group * block_keys).max(1))
        .clamp((usual_queries / group).max(1), usual_queries);
    let group_scores = group * block_queries.min(all_queries) * block_keys;
    let block_matrices = group * (block_scores / group_scores.max(1)).max(2);

    let mut blocks = Vec::new();
    for batches in ranges(all_batches, block_matrices / all_heads) {
        for heads in ranges(all_heads, block_matrices) {
            for queries in ranges(all_queries, block_queries) {
                let Some(seen) = seen_keys(spans, &batches, &queries) else {
                    continue;
                };
                let first_key = seen.start - seen.start % key_multiple;
                let keys = first_key..all_keys.min(seen.end.next_multiple_of(key_multiple));
                blocks.push(Block {
                    batches: batches.clone(),
                    heads: heads.clone(),
                    queries,
                    keys,
                    first_matrix: batches.start * all_heads + heads.start,
                    group,
                });
            }
        }
    }
    blocks
}

/// The range of keys that any of these queries sees in any of these batches, unless it is empty.
fn seen_keys(
    spans: &Spans,
    batches: &Range<usize>,
    queries: &Range<usize>,
) -> Option<Range<usize>> {
    let mut start = usize::MAX;
    let mut end = 0;
    for batch in batches.clone() {
        // Both ends of a span rise with the query.
        let batch_start = spans.keys_of(batch, queries.start).start;
        let batch_end = spans.keys_of(batch, queries.end - 1).end;
        if batch_start < batch_end {
            start = start.min(batch_start);
            end = end.max(batch_end);
        }
    }
    (start < end).then_some(start..end)
}

impl Block {
    fn group_count(&self) -> usize {
        self.batches.len() * self.heads.len() / self.group
    }

    fn rows_of(&self, tensor: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
        tensor
            .narrow(0, self.first_matrix / self.group, self.group_count())?
            .narrow(1, rows.start, rows.len())
    }

    fn of_queries(&self, tensor: &Tensor) -> Result<Tensor> {
        let Range { start, end } = self.queries;
        self.rows_of(tensor, &(start * self.group..end * self.group))
    }

    fn of_keys(&self, tensor: &Tensor) -> Result<Tensor> {
        self.rows_of(tensor, &self.keys)
    }

    /// The dot product of each query's row of `per_query` with each key's row of `per_key`, in f32.
    fn products(&self, per_query: &Tensor, per_key: &Tensor) -> Result<Tensor> {
        let left = self.of_queries(per_query)?;
        let right = self.of_keys(per_key)?.t()?;
        product(&left, &right, None, DType::F32)
    }

    /// Allocates a tensor with an element for each of the block's scores.
    fn empty_scores(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        let rows = self.queries.len() * self.group;
        empty((self.group_count(), rows, self.keys.len()), dtype, device)
    }

    /// Turns a tensor of the block's scores into `[groups, group, queries, keys]`.
    fn by_head(&self, scores: &Tensor) -> Result<Tensor> {
        let shape = (
            self.group_count(),
            self.queries.len(),
            self.group,
            self.keys.len(),
        );
        dense(&scores.reshape(shape)?.transpose(1, 2)?)
    }
}

/// What all blocks of a call read. q, k and v are in the form that [`matrices`] gives.
struct Inputs<'a> {
    scoring: &'a Scoring,
    spans: Spans<'a>,
    bias: Option<Tensor>,
    group: usize,
    q: Tensor,
    k: Tensor,
    v: Tensor,
}

/// The gradient of a block's weights, and where the softmax's backward writes its results.
struct SoftmaxGrads {
    dweights: Tensor,
    dscores: Tensor,
    dbias: Option<Tensor>,
}

impl<'a> Inputs<'a> {
    fn new(scoring: &'a Scoring, [q, k, v]: &[Tensor; 3]) -> Result<Self> {
        let bias = match &scoring.mask {
            Some(mask) => Some(bias_of(mask, scoring.shape())?),
            None => None,
        };
        let group = scoring.heads / k.dim(1)?;
        Ok(Self {
            scoring,
            spans: scoring.visibility.on_host()?,
            bias,
            group,
            q: matrices(q, group)?,
            k: matrices(k, 1)?,
            v: matrices(v, 1)?,
        })
    }

    fn blocks(&self) -> Vec<Block> {
        blocks(self.scoring, &self.spans, self.group, self.q.device())
    }

    /// A result like q, of which each block writes its own queries. Those that see no key are in no
    /// block, and get zeros.
    fn room_by_query(&self, blocks: &[Block]) -> Result<Tensor> {
        let [batches, heads, queries, _] = self.scoring.shape();
        let rows_of = |block: &Block| block.batches.len() * block.heads.len() * block.queries.len();
        if blocks.iter().map(rows_of).sum::<usize>() < batches * heads * queries {
            return self.q.zeros_like();
        }
        empty(self.q.shape(), self.q.dtype(), self.q.device())
    }

    /// Returns a block's attention weights. With `grads`, the same kernel runs the softmax's
    /// backward.
    fn weights(&self, block: &Block, grads: Option<&SoftmaxGrads>) -> Result<Tensor> {
        let scores = Scores {
            scoring: self.scoring,
            spans: &self.spans,
            bias: self.bias.as_ref(),
            dbias: grads.and_then(|grads| grads.dbias.as_ref()),
            group: self.group,
            first_matrix: block.first_matrix,
            first_query: block.queries.start,
            first_key: block.keys.start,
        };
        let weights = block.empty_scores(self.q.dtype(), self.q.device())?;
        softmax(&Softmax {
            x: &block.products(&self.q, &self.k)?,
            dy: grads.map(|grads| &grads.dweights),
            y: Some(&weights),
            dx: grads.map(|grads| &grads.dscores),
            scores: Some(scores),
        })?;
        Ok(weights)
    }
}

/// The tensor as `[batch·groups, time·group, size]`, where `group` heads make up each matrix.
fn matrices(tensor: &Tensor, group: usize) -> Result<Tensor> {
    let (batches, heads, time, size) = tensor.dims4()?;
    let mut by_group = tensor.clone();
    if group > 1 {
        let by_time = dense(&tensor.transpose(1, 2)?)?;
        let joined = by_time.reshape((batches, time, heads / group, group * size))?;
        by_group = joined.transpose(1, 2)?;
    }
    operand(&by_group)?.reshape((batches * heads / group, time * group, size))
}

/// Undoes [`matrices`] for a result, and gives it the dtype of `like`.
fn shaped_like(sums: Tensor, like: &Tensor, group: usize) -> Result<Tensor> {
    let (batches, heads, time, size) = like.dims4()?;
    if like.elem_count() == 0 {
        return like.zeros_like();
    }
    let values = narrowed(sums, like.dtype())?;
    if group == 1 {
        return values.reshape(like.shape());
    }
    let by_group = values.reshape((batches, heads / group, time, group * size))?;
    let by_time = dense(&by_group.transpose(1, 2)?)?;
    by_time
        .reshape((batches, time, heads, size))?
        .transpose(1, 2)
}

fn f32_zeros_like(tensor: &Tensor) -> Result<Tensor> {
    Tensor::zeros(tensor.shape(), DType::F32, tensor.device())
}

pub fn forward(scoring: &Scoring, qkv: &[Tensor; 3]) -> Result<Tensor> {
    let inputs = Inputs::new(scoring, qkv)?;
    let blocks = inputs.blocks();
    let out = inputs.room_by_query(&blocks)?;
    for block in blocks {
        let weights = inputs.weights(&block, None)?;
        let values = block.of_keys(&inputs.v)?;
        multiply(&weights, &values, &block.of_queries(&out)?, false)?;
    }
    shaped_like(out, &qkv[0], inputs.group)
}

/// Returns the gradients of q, k and v, and adds the mask's gradient to `dmask`.
pub fn backward(
    scoring: &Scoring,
    qkv: &[Tensor; 3],
    dout: &Tensor,
    dmask: Option<&MaskGrad>,
) -> Result<[Tensor; 3]> {
    let inputs = Inputs::new(scoring, qkv)?;
    let Inputs { q, k, v, .. } = &inputs;
    let dout = matrices(dout, inputs.group)?;
    let blocks = inputs.blocks();
    let dq = inputs.room_by_query(&blocks)?;
    let dk = f32_zeros_like(k)?;
    let dv = f32_zeros_like(v)?;
    for block in blocks {
        let mut grads = SoftmaxGrads {
            dweights: block.products(&dout, v)?,
            dscores: block.empty_scores(q.dtype(), q.device())?,
            dbias: None,
        };
        if dmask.is_some() {
            grads.dbias = Some(block.empty_scores(DType::F32, q.device())?);
        }
        let weights = inputs.weights(&block, Some(&grads))?;
        let dscores = &grads.dscores;
        let block_dout = block.of_queries(&dout)?;
        multiply(&weights.t()?, &block_dout, &block.of_keys(&dv)?, true)?;
        multiply(dscores, &block.of_keys(k)?, &block.of_queries(&dq)?, false)?;
        multiply(
            &dscores.t()?,
            &block.of_queries(q)?,
            &block.of_keys(&dk)?,
            true,
        )?;
        if let (Some(dmask), Some(dbias)) = (dmask, &grads.dbias) {
            let dbias = block.by_head(dbias)?;
            dmask.add(
                [block.batches, block.heads, block.queries, block.keys],
                &dbias,
            )?;
        }
    }
    Ok([
        shaped_like(dq, &qkv[0], inputs.group)?,
        shaped_like(dk, &qkv[1], 1)?,
        shaped_like(dv, &qkv[2], 1)?,
    ])
}
