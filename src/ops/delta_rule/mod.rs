//! The gated delta rule, the recurrence of Gated DeltaNet.

mod composed;
mod on_tensor_cores;

use super::documents;
use super::fused::Fused;
use crate::autograd::span;
use crate::device::check::Pair;
use crate::kernels;
use crate::kernels::recurrent::delta_rule::supports;
use candle_core::{DType, Result, Tensor, bail};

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
/// On a GPU from sm_80 on, it runs on the tensor cores if q, k and v are all f16 or all bf16, with
/// head sizes that are multiples of 8 up to 128. Everything else is computed in f32.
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
        let mut state = None;
        if let Some(given) = &self.state {
            state = Some(given.fused_to_dtype(DType::F32)?);
        }
        if v.elem_count() == 0 {
            let zeros = || Tensor::zeros(&sizes.state_shape(), DType::F32, v.device());
            return Ok((v.clone(), state.map_or_else(zeros, Ok)?));
        }
        let mut log_decay = log_decay.fused_to_dtype(DType::F32)?;
        log_decay = log_decay.fused_clamp(ERASE, f64::INFINITY)?;
        if let Some(ids) = &self.documents {
            let is_start = documents::boundaries(OP, ids, sizes.batch, sizes.time)?.unsqueeze(2)?;
            let erase = Tensor::new(ERASE as f32, v.device())?;
            log_decay = is_start.fused_where_cond(&erase, &log_decay)?;
        }

        let inputs = [q, k, v, &log_decay, &beta.fused_to_dtype(DType::F32)?];
        let mut outputs = if supports(q, k, v) {
            on_tensor_cores::run(inputs, state)?
        } else {
            composed::run(inputs, state, sizes)?
        };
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
        let state = self.state.iter().map(|state| ("the state", state));
        for given in state.chain(self.documents.iter().map(|ids| ("the tensor of ids", ids))) {
            let pair = Pair {
                op: OP,
                given,
                like: ("v", v),
            };
            pair.same_device()?;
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
}
