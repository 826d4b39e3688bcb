//! Scaled dot-product attention.

mod blocks;
mod layout;

use super::pointwise::draw_dropout;
use crate::autograd::{attach, only};
use crate::check::{self, Pair};
use crate::kernels::attention::{Flash, supports};
use crate::kernels::device::empty;
use crate::kernels::softmax::Scoring;
use crate::kernels::{self, Output, axpby::cast, dense};
use crate::random::Generator;
use candle_core::{DType, Result, Tensor, bail};
use layout::Layout;

/// `softmax(q·kᵀ·scale + masks)·v` for each head, without keeping the scores.
///
/// On a GPU from sm_80 on, f16 and bf16 with a head size that is a multiple of 8 up to 128 take one
/// tensor-core kernel that reads q, k and v where they lie. Everything else, and any call with a
/// [`mask`](Self::mask) or [`dropout`](Self::dropout), works through the scores a block at a time.
/// A query that may see no key gives zeros.
///
/// ```
/// # use candle_apex::ops::Attention;
/// # use candle_core::{DType, Device, Tensor};
/// let qkv = Tensor::zeros((2, 10, 3 * 4 * 64), DType::F32, &Device::Cpu)?;
/// let mixed = Attention::new(4).causal(true).forward_packed(&qkv)?;
/// assert_eq!(mixed.dims(), [2, 10, 4 * 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    heads: usize,
    kv_heads: usize,
    causal: bool,
    scale: Option<f64>,
    key_mask: Option<Tensor>,
    mask: Option<Tensor>,
    dropout: Option<(f32, Generator)>,
}

impl Attention {
    /// Full attention with this many heads, scaled by `1/√size`.
    pub fn new(heads: usize) -> Self {
        Self { heads, kv_heads: heads, causal: false, scale: None, key_mask: None, mask: None, dropout: None }
    }

    setters! {
        /// Fewer heads of keys and values, each serving a run of query heads.
        kv_heads: usize,
        /// Hides later keys. With more keys than queries, the queries are the last positions.
        causal: bool,
    }

    /// What multiplies the scores.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// For padded batches: integers of shape `[batch, keys]`, in which 0 hides a key.
    #[must_use]
    pub fn key_mask(self, key_mask: &Tensor) -> Self {
        Self { key_mask: Some(key_mask.clone()), ..self }
    }

    /// Any mask that broadcasts to `[batch, heads, queries, keys]`. Floats are added to the scaled
    /// scores; of integers, 0 hides a score, so a mask that was made for `masked_fill` needs `eq(0u8)`. It
    /// gets no gradient, so it must not want one.
    #[must_use]
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Drops attention weights, with one draw for each call. To evaluate, use an `Attention` without it.
    #[must_use]
    pub fn dropout(self, drop_p: f32, generator: &Generator) -> Self {
        Self { dropout: Some((drop_p, generator.clone())), ..self }
    }

    /// Takes `[batch, time, heads·size]`, as projections give, or `[batch, heads, time, size]`. The result is like `q`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        for given in [("k", k), ("v", v)] {
            Pair { op: "attention", given, like: ("q", q) }.same_dtype()?.same_device()?;
        }
        self.run(&[q, k, v])
    }

    /// Takes `[batch, time, (heads + 2·kv_heads)·size]` with q, k and v side by side, and gives
    /// `[batch, time, heads·size]`.
    pub fn forward_packed(&self, qkv: &Tensor) -> Result<Tensor> {
        self.run(&[qkv])
    }

    fn run(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        kernels::check_supported(inputs[0], "attention: the input")?;
        let layout = Layout::of(inputs, self.heads, self.kv_heads)?;
        let qkv = layout.split(&inputs.iter().map(|input| dense(input)).collect::<Result<Vec<_>>>()?)?;
        let (scoring, dtype) = (self.scoring(&qkv)?, qkv[0].dtype());
        let (out, lse) = if supports(&qkv[0], &scoring)? {
            let out = empty(layout.out_shape(), dtype, qkv[0].device())?;
            let lse = Flash { scoring: &scoring, qkv: &qkv, out: &layout.by_head(&out)? }.forward()?;
            (out, Some(lse))
        } else {
            (layout.as_given(&blocks::forward(&scoring, &qkv)?)?, None)
        };
        let shapes: Vec<_> = inputs.iter().map(|input| input.shape().clone()).collect();
        let inputs = Vec::from_iter(inputs.iter().copied().map(Some));
        let reads = [&inputs[..], &[self.mask.as_ref(), self.key_mask.as_ref()]].concat();
        let [out] = attach(&inputs, &reads, [Output::take(out)?], |[out]| {
            let saved = lse.map(|lse| (lse, out));
            move |grads: &[Option<Tensor>], _: &[bool]| {
                let dout = layout.by_head(&dense(only(grads)?)?)?;
                let grads = match &saved {
                    Some((lse, out)) => {
                        let grads = shapes
                            .iter()
                            .map(|shape| empty(shape, dtype, out.device()))
                            .collect::<Result<Vec<_>>>()?;
                        let flash = Flash { scoring: &scoring, qkv: &qkv, out: &layout.by_head(out)? };
                        flash.backward(lse, &dout, &layout.split(&grads)?).map(|()| grads)?
                    }
                    None => layout.join(&blocks::backward(&scoring, &qkv, &dout)?)?,
                };
                Ok(grads.into_iter().map(Some).collect())
            }
        })?;
        Ok(out)
    }

    fn scoring(&self, [q, k, _]: &[Tensor; 3]) -> Result<Scoring> {
        let ((batches, heads, queries, size), keys) = (q.dims4()?, k.dims4()?.2);
        let (shape, scale) =
            ([batches, heads, queries, keys], self.scale.unwrap_or((size as f64).sqrt().recip()));
        check::finite("attention: the scale", scale)?;
        for (name, mask) in [("the key mask", &self.key_mask), ("the mask", &self.mask)] {
            let Some(mask) = mask else { continue };
            kernels::check_copyable(mask, name)?;
            Pair { op: "attention", given: (name, mask), like: ("q", q) }.same_device()?;
        }
        let key_mask = self.key_mask.as_ref().map(|mask| match mask.dtype() {
            dtype if !dtype.is_int() || mask.dims() != [batches, keys] => bail!(
                "attention: the key mask is {} {:?}; it must be integers of shape [{batches}, {keys}]",
                dtype.as_str(),
                mask.dims()
            ),
            DType::U8 => mask.detach().contiguous(),
            _ if mask.elem_count() == 0 => Tensor::zeros(mask.shape(), DType::U8, mask.device()),
            _ => mask.detach().ne(&mask.zeros_like()?),
        });
        let (key_mask, bias) =
            (key_mask.transpose()?, self.mask.as_ref().map(|mask| bias_of(mask, shape)).transpose()?);
        let dropout =
            self.dropout.as_ref().map_or(Ok(None), |(drop_p, generator)| draw_dropout(*drop_p, generator))?;
        Ok(Scoring { shape, scale: scale as f32, causal: self.causal, key_mask, bias, dropout })
    }
}

/// What a mask adds to the scores.
fn bias_of(mask: &Tensor, shape: [usize; 4]) -> Result<Tensor> {
    if mask.dtype().is_float() && mask.track_op() {
        bail!(
            "attention: the mask wants a gradient; detach it, or write the attention with `matmul` and `softmax_last_dim`"
        );
    }
    if mask.broadcast_as(&shape).is_err() {
        bail!("attention: the mask has shape {:?}; it must broadcast to {shape:?}", mask.dims());
    }
    let mask = mask.detach();
    let bias = match mask.dtype() {
        DType::F32 => mask,
        _ if mask.elem_count() == 0 => Tensor::zeros(mask.shape(), DType::F32, mask.device())?,
        dtype if dtype.is_int() => mask.ne(&mask.zeros_like()?)?.to_dtype(DType::F32)?.log()?,
        dtype => kernels::check_dtype(dtype, "attention: the mask").and_then(|()| cast(&mask, DType::F32))?,
    };
    bias.broadcast_as(&shape)
}
