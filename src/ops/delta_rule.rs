//! The gated delta rule, the recurrence of Gated DeltaNet.
//!
//! The tokens are taken in chunks. Within a chunk, the values that the tokens write to the state
//! depend on one another through a triangular system, which is solved for all chunks at once. Only
//! the state then passes from chunk to chunk. Everything is a matrix product in f32.

use super::documents;
use super::fused::Fused;
use crate::autograd::{recompute, span};
use crate::device::check::Pair;
use crate::kernels;
use candle_core::{D, DType, Device, Result, Tensor, bail};

const OP: &str = "gated_delta_rule";
const MAX_CHUNK: usize = 64;
/// A log-decay whose exponential is exactly 0 in f32, so that it erases the state. Lower ones are
/// raised to it, which keeps their sums finite.
const ERASE: f64 = -200.0;

/// A recurrence in which each value head has an f32 state `S` of shape `[key size, value size]`. For
/// each token:
///
/// 1. `S ← exp(log_decay) · S`
/// 2. `S ← S + k · (beta · (v − Sᵀk))ᵀ`
/// 3. The result is `Sᵀq / √(key size)`.
///
/// The keys should have a length of at most 1, or the state may grow without bound.
///
/// ```
/// # use candle_apex::ops::GatedDeltaRule;
/// # use candle_core::{DType, Device, Tensor};
/// # let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, &Device::Cpu);
/// // 100 tokens, with 2 key heads of 8 and 4 value heads of 16.
/// let q = zeros(&[1, 100, 2, 8])?;
/// let k = zeros(&[1, 100, 2, 8])?;
/// let v = zeros(&[1, 100, 4, 16])?;
/// let log_decay = zeros(&[1, 100, 4])?;
/// let beta = zeros(&[1, 100, 4])?;
/// let (mixed, state) = GatedDeltaRule::new().forward(&q, &k, &v, &log_decay, &beta)?;
/// assert_eq!([mixed.dims(), state.dims()], [[1, 100, 4, 16], [1, 4, 8, 16]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct GatedDeltaRule {
    documents: Option<Tensor>,
    state: Option<Tensor>,
}

/// The sizes of a call.
#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    time: usize,
    /// The number of value heads.
    heads: usize,
    key_size: usize,
    value_size: usize,
    /// The tokens in a chunk, a power of two. With 1, the steps are those of the plain recurrence.
    chunk: usize,
}

impl GatedDeltaRule {
    /// The rule for rows that are one document each, from a state of zeros.
    pub fn new() -> Self {
        Self::default()
    }

    /// The document ids of packed rows, as [`Attention::documents`](super::Attention::documents)
    /// takes them. Each new document starts from a state of zeros.
    #[must_use]
    pub fn documents(self, ids: &Tensor) -> Self {
        Self {
            documents: Some(ids.clone()),
            ..self
        }
    }

    /// Continues from the state that an earlier call returned.
    #[must_use]
    pub fn state(self, state: &Tensor) -> Self {
        Self {
            state: Some(state.clone()),
            ..self
        }
    }

    /// Takes `q` and `k` as `[batch, time, key heads, key size]`, `v` as `[batch, time, heads, value
    /// size]`, and `log_decay` and `beta` as `[batch, time, heads]`. Each key head serves a run of
    /// value heads. The inputs may differ in their float dtypes.
    ///
    /// Returns the result, which is like `v`, and the last state as f32 `[batch, heads, key size,
    /// value size]`. Both have gradients.
    pub fn forward(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        log_decay: &Tensor,
        beta: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let sizes = self.check([q, k, v, log_decay, beta])?;
        let _span = span("gated delta rule", v);
        let state = match &self.state {
            Some(state) => state.fused_to_dtype(DType::F32)?,
            None => Tensor::zeros(&sizes.state_shape(), DType::F32, v.device())?,
        };
        if v.elem_count() == 0 {
            return Ok((v.clone(), state));
        }
        let mut log_decay = log_decay.fused_to_dtype(DType::F32)?;
        log_decay = log_decay.fused_clamp(ERASE, f64::INFINITY)?;
        if let Some(ids) = &self.documents {
            let is_start = documents::boundaries(OP, ids, sizes.batch, sizes.time)?.unsqueeze(2)?;
            let erase = Tensor::new(ERASE as f32, v.device())?;
            log_decay = is_start.fused_where_cond(&erase, &log_decay)?;
        }

        // Backward would otherwise keep a state and a dozen matrices for each chunk.
        let inputs = [
            q.clone(),
            k.clone(),
            v.clone(),
            log_decay,
            beta.clone(),
            state,
        ];
        let mut outputs = recompute(&inputs, move |inputs| {
            let chunks = Chunks::new(inputs, sizes)?;
            let (mixed, state) = chunks.scan(&inputs[5], sizes)?;
            Ok(vec![mixed.fused_to_dtype(inputs[2].dtype())?, state])
        })?;
        let mixed = outputs.remove(0);
        Ok((mixed, outputs.remove(0)))
    }

    fn check(&self, inputs: [&Tensor; 5]) -> Result<Sizes> {
        let [q, k, v, log_decay, beta] = inputs;
        for given in ["q", "k", "v", "log_decay", "beta"].into_iter().zip(inputs) {
            kernels::check_supported(given.1, format_args!("{OP}: {}", given.0))?;
            let like = ("v", v);
            Pair {
                op: OP,
                given,
                like,
            }
            .same_device()?;
        }
        if let [batch, time, key_heads, key_size] = *q.dims()
            && let [_, _, heads, value_size] = *v.dims()
            && k.dims() == q.dims()
            && v.dims().starts_with(&[batch, time])
            && log_decay.dims() == [batch, time, heads]
            && beta.dims() == log_decay.dims()
            && key_heads * key_size > 0
            && heads.is_multiple_of(key_heads)
        {
            let sizes = Sizes {
                batch,
                time,
                heads,
                key_size,
                value_size,
                chunk: time.next_power_of_two().min(MAX_CHUNK),
            };
            let shape = sizes.state_shape();
            if let Some(state) = &self.state
                && state.dims() != shape
            {
                bail!(
                    "{OP}: the state has shape {:?}; it must be {shape:?}",
                    state.dims()
                );
            }
            return Ok(sizes);
        }
        bail!(
            "{OP}: q, k, v, log_decay and beta have shapes {:?}; q and k must be [batch, time, key \
             heads, key size], v [batch, time, heads, value size], and the others [batch, time, \
             heads], where the key heads divide the heads",
            inputs.map(Tensor::dims)
        )
    }
}

impl Sizes {
    fn state_shape(self) -> [usize; 4] {
        [self.batch, self.heads, self.key_size, self.value_size]
    }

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
    let values = (0..size * size).map(|index| f32::from(test(index / size, index % size)));
    Tensor::from_iter(values, device)?.reshape((size, size))
}
