//! The gated delta rule from matrix products in f32, for any device and any sizes.
//!
//! The tokens are taken in chunks. Within a chunk, the values that the tokens write to the state
//! depend on one another through a triangular system, which is solved for all chunks at once. Only
//! the state then passes from chunk to chunk.

use super::Sizes;
use crate::autograd::recompute;
use crate::ops::fused::Fused;
use candle_core::{D, DType, Device, Result, Tensor};

/// Takes q, k, v, the log-decays and beta, and gives the result and the last state.
pub fn run(inputs: [&Tensor; 5], state: Option<Tensor>, sizes: Sizes) -> Result<Vec<Tensor>> {
    let mut inputs = inputs.map(Tensor::clone).to_vec();
    inputs.push(match state {
        Some(state) => state,
        None => Tensor::zeros(&sizes.state_shape(), DType::F32, inputs[0].device())?,
    });
    // Backward would otherwise keep a state and a dozen matrices for each chunk.
    recompute(&inputs, move |inputs| {
        let chunks = Chunks::new(inputs, sizes)?;
        let (mixed, state) = chunks.scan(&inputs[5], sizes)?;
        Ok(vec![mixed.fused_to_dtype(inputs[2].dtype())?, state])
    })
}

impl Sizes {
    /// Turns `[batch, time, own heads, size]` into f32 `[chunks, batch·heads, chunk, size]`. The last
    /// chunk is filled with zeros, and such a token leaves the state as it is.
    fn chunked(self, xs: &Tensor) -> Result<Tensor> {
        let (batch, time, own_heads, size) = xs.dims4()?;
        let chunks = time.div_ceil(self.chunk);
        let mut xs = xs.fused_to_dtype(DType::F32)?;
        if chunks * self.chunk > time {
            let shape = (batch, chunks * self.chunk - time, own_heads, size);
            xs = Tensor::fused_cat(&[&xs, &Tensor::zeros(shape, DType::F32, xs.device())?], 1)?;
        }
        let repeats = self.heads / own_heads;
        xs.fused_reshape((batch, chunks, self.chunk, own_heads, 1, size))?
            .permute([1, 0, 3, 4, 2, 5])?
            .broadcast_as(&[chunks, batch, own_heads, repeats, self.chunk, size])?
            .fused_reshape((chunks, batch * self.heads, self.chunk, size))
    }
}

/// What each chunk contributes, apart from the state that it starts from. Each tensor is
/// `[chunks, batch·heads, .., ..]`.
struct Chunks {
    /// The values that the tokens would write into a state of zeros.
    writes: Tensor,
    /// Its product with the incoming state is what the tokens write less because of that state.
    corrections: Tensor,
    /// The queries, times the decay from the chunk's start up to each.
    decayed_queries: Tensor,
    /// How much each query reads of what each token up to it wrote.
    scores: Tensor,
    /// The transposed keys, times the decay from each to the chunk's end.
    decayed_keys: Tensor,
    /// The decay over the whole chunk.
    whole_decay: Tensor,
}

impl Chunks {
    fn new(inputs: &[Tensor], sizes: Sizes) -> Result<Self> {
        let scale = (sizes.key_size as f64).sqrt().recip();
        let q = sizes.chunked(&inputs[0])?.fused_affine(scale, 0.0)?;
        let k = sizes.chunked(&inputs[1])?;
        let v = sizes.chunked(&inputs[2])?;
        let log_decay = sizes.chunked(&inputs[3].unsqueeze(3)?)?;
        let beta = sizes.chunked(&inputs[4].unsqueeze(3)?)?;
        let chunk = sizes.chunk;
        let device = q.device();

        // `decay[i, j]` is the decay from token j to token i. Its exponent is summed over those tokens
        // alone, since a difference of two running sums would lose the digits of a small one.
        let below_diagonal = mask(chunk, device, |row, column| column < row)?;
        let up_to_diagonal = mask(chunk, device, |row, column| column <= row)?;
        let exponents = log_decay.fused_mul(&below_diagonal)?.fused_cumsum(2)?;
        let decay = exponents.fused_exp()?.fused_mul(&up_to_diagonal)?;
        let from_start = log_decay.fused_cumsum(2)?.fused_exp()?;
        let to_end = decay.narrow(2, chunk - 1, 1)?;

        // What a token writes is lessened by what the earlier tokens wrote under a like key.
        let keys_t = k.t()?;
        let weighted_keys = k.fused_mul(&beta)?;
        let overlaps = weighted_keys.fused_matmul(&keys_t)?.fused_mul(&decay)?;
        let solve = unit_lower_inverse(&overlaps)?;
        Ok(Self {
            writes: solve.fused_matmul(&v.fused_mul(&beta)?)?,
            corrections: solve.fused_matmul(&weighted_keys.fused_mul(&from_start)?)?,
            decayed_queries: q.fused_mul(&from_start)?,
            scores: q.fused_matmul(&keys_t)?.fused_mul(&decay)?,
            decayed_keys: keys_t.fused_mul(&to_end)?,
            whole_decay: from_start.narrow(2, chunk - 1, 1)?,
        })
    }

    /// Takes the `state` through the chunks. Returns the result and the last state.
    fn scan(&self, state: &Tensor, sizes: Sizes) -> Result<(Tensor, Tensor)> {
        let mut state = state.flatten_to(1)?;
        let mut results = Vec::new();
        for index in 0..self.writes.dim(0)? {
            let correction = self.corrections.get(index)?.fused_matmul(&state)?;
            let written = self.writes.get(index)?.fused_sub(&correction)?;
            let from_state = self.decayed_queries.get(index)?.fused_matmul(&state)?;
            let from_chunk = self.scores.get(index)?.fused_matmul(&written)?;
            results.push(from_state.fused_add(&from_chunk)?);

            let added = self.decayed_keys.get(index)?.fused_matmul(&written)?;
            state = state.fused_mul_add(&self.whole_decay.get(index)?, &added)?;
        }
        let mixed = Tensor::fused_cat(&results, 1)?.narrow(1, 0, sizes.time)?;
        let by_head = (sizes.batch, sizes.heads, sizes.time, sizes.value_size);
        let mixed = mixed.fused_reshape(by_head)?.transpose(1, 2)?;
        Ok((
            mixed.fused_contiguous()?,
            state.reshape(&sizes.state_shape())?,
        ))
    }
}

/// The inverse of `I + L`, where `L` is the part of `matrices` below the diagonal.
///
/// It starts from diagonal blocks of size 1, and doubles them: the inverse of `[[A, 0], [C, B]]` has
/// `−B⁻¹·C·A⁻¹` in the place of `C`. A series in powers of `L` would be shorter, but its terms grow
/// huge and cancel when keys repeat.
fn unit_lower_inverse(matrices: &Tensor) -> Result<Tensor> {
    let size = matrices.dim(D::Minus1)?;
    let device = matrices.device();
    let mut inverse = mask(size, device, |row, column| row == column)?;
    let mut block = 1;
    while block < size {
        let is_corner = |row, column| row / block % 2 == 1 && column / block + 1 == row / block;
        let corners = matrices.fused_mul(&mask(size, device, is_corner)?)?;
        let change = inverse.fused_matmul(&corners)?.fused_matmul(&inverse)?;
        inverse = inverse.fused_sub(&change)?;
        block *= 2;
    }
    Ok(inverse)
}

/// An f32 matrix `[size, size]` with a 1 where `test(row, column)` holds, and 0 elsewhere.
fn mask(size: usize, device: &Device, test: impl Fn(usize, usize) -> bool) -> Result<Tensor> {
    // As bytes, the upload is small enough for a captured step.
    let bytes = (0..size * size).map(|index| u8::from(test(index / size, index % size)));
    let values = Tensor::from_iter(bytes, device)?.to_dtype(DType::F32)?;
    values.reshape((size, size))
}
