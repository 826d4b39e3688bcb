//! Scaled dot-product attention.

mod blocks;
mod layout;
mod masks;
mod one_query;
mod saved;
mod scoring;
mod sinks;

use crate::autograd::{Wanted, attach, only, span, wants_grad};
use crate::device::check::Pair;
use crate::kernels::attention::flash::{Flash, gives_mask_grad, supports};
use crate::kernels::runtime::device::empty;
use crate::kernels::{self, Output};
use crate::state::random::Generator;
use candle_core::{Result, Tensor};
use layout::{Layout, readable};
use saved::Saved;

/// `softmax(q·kᵀ·scale + masks)·v` for each head, without keeping the scores.
///
/// The options combine freely. On a GPU from sm_80 on, f16 and bf16 with a head size that is a
/// multiple of 8 up to 256 use tensor-core kernels, which read q, k and v without copying them.
/// Everything else works through the scores a block at a time, with ordinary products.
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
    window: Option<usize>,
    scale: Option<f64>,
    soft_cap: Option<f64>,
    documents: Option<Tensor>,
    key_mask: Option<Tensor>,
    mask: Option<Tensor>,
    dropout: Option<(f32, Generator)>,
    sinks: Option<Tensor>,
}

impl Attention {
    /// Full attention with this many heads, scaled by `1/√size`.
    pub fn new(heads: usize) -> Self {
        Self {
            heads,
            kv_heads: heads,
            causal: false,
            window: None,
            scale: None,
            soft_cap: None,
            documents: None,
            key_mask: None,
            mask: None,
            dropout: None,
            sinks: None,
        }
    }

    setters! {
        /// Fewer heads of keys and values, each serving a run of query heads.
        kv_heads: usize,
        /// Hides later keys. With more keys than queries, the queries are the last positions.
        causal: bool,
    }

    /// The factor by which the scores are multiplied, in place of `1/√size`.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self {
            scale: Some(scale),
            ..self
        }
    }

    /// With [`causal`](Self::causal), a query sees only itself and the `keys - 1` before it.
    #[must_use]
    pub fn window(self, keys: usize) -> Self {
        Self {
            window: Some(keys),
            ..self
        }
    }

    /// Makes the scaled scores `cap·tanh(score/cap)`, before any mask.
    #[must_use]
    pub fn soft_cap(self, cap: f64) -> Self {
        Self {
            soft_cap: Some(cap),
            ..self
        }
    }

    /// The document ids of packed rows, as integers `[batch, time]`. Each run of equal ids is a
    /// document, and a query sees only its own. An id that comes again later in the row starts
    /// another document.
    #[must_use]
    pub fn documents(self, ids: &Tensor) -> Self {
        Self {
            documents: Some(ids.clone()),
            ..self
        }
    }

    /// The mask of a padded batch, as integers `[batch, keys]` in which 0 hides a key.
    #[must_use]
    pub fn key_mask(self, key_mask: &Tensor) -> Self {
        Self {
            key_mask: Some(key_mask.clone()),
            ..self
        }
    }

    /// Any mask that broadcasts to `[batch, heads, queries, keys]`. Floats are added to the scaled
    /// scores. In integers, 0 hides a score, so a mask that was made for `masked_fill` needs
    /// `eq(0u8)`. A mask of floats gets a gradient if it wants one, as a trained bias does.
    #[must_use]
    pub fn mask(self, mask: &Tensor) -> Self {
        Self {
            mask: Some(mask.clone()),
            ..self
        }
    }

    /// Drops attention weights, with one draw from the generator for each call. To evaluate, use an
    /// `Attention` without dropout.
    #[must_use]
    pub fn dropout(self, drop_p: f32, generator: &Generator) -> Self {
        Self {
            dropout: Some((drop_p, generator.clone())),
            ..self
        }
    }

    /// A learned score for each head, `[heads]`, that joins every query's softmax and adds nothing to
    /// the result, as gpt-oss has it. It is neither scaled nor capped.
    #[must_use]
    pub fn sinks(self, scores: &Tensor) -> Self {
        Self {
            sinks: Some(scores.clone()),
            ..self
        }
    }

    /// Takes `[batch, time, heads·size]`, as projections give, or `[batch, heads, time, size]`. The
    /// result has `q`'s shape, and is contiguous. Transposed and sliced views are not copied.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        for given in [("k", k), ("v", v)] {
            Pair {
                op: "attention",
                given,
                like: ("q", q),
            }
            .same_dtype()?
            .same_device()?;
        }
        self.run(&[q, k, v])
    }

    /// Takes `[batch, time, (heads + 2·kv_heads)·size]` with q, k and v side by side, and gives
    /// `[batch, time, heads·size]`.
    pub fn forward_packed(&self, qkv: &Tensor) -> Result<Tensor> {
        self.run(&[qkv])
    }

    /// The number of heads of the queries, and that of the keys and values.
    pub(crate) fn heads(&self) -> [usize; 2] {
        [self.heads, self.kv_heads]
    }

    /// The masks that backward reads.
    pub(crate) fn masks(&self) -> [Option<&Tensor>; 2] {
        [self.mask.as_ref(), self.key_mask.as_ref()]
    }

    /// The mask, if it wants a gradient.
    fn learned_mask(&self) -> Option<&Tensor> {
        self.mask.as_ref().filter(|mask| wants_grad(mask))
    }

    /// The sinks, if they want a gradient.
    fn learned_sinks(&self) -> Option<&Tensor> {
        self.sinks.as_ref().filter(|sinks| wants_grad(sinks))
    }

    /// Whether a gradient goes to anything besides q, k and v.
    pub(crate) fn has_own_weights(&self) -> bool {
        self.learned_mask().is_some() || self.learned_sinks().is_some()
    }

    fn run(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        if let Some(out) = self.run_for_one_query(inputs)? {
            return Ok(out);
        }
        let _span = span("attention", inputs[0]);
        let (out, saved) = self.compute(inputs)?;
        let mut graph_inputs = Vec::from_iter(inputs.iter().copied().map(Some));
        let own_weights = [self.learned_mask(), self.learned_sinks()];
        graph_inputs.extend(own_weights.into_iter().filter(Option::is_some));
        let mut reads = graph_inputs.clone();
        reads.extend(self.masks());
        let [out] = attach(&graph_inputs, &reads, [Output::take(out)?], |[out]| {
            let out = saved.needs_result().then_some(out);
            move |grads: &[Option<Tensor>], _: &Wanted| {
                let input_grads = saved.backward(out.as_ref(), only(grads)?, None)?;
                Ok(input_grads.into_iter().map(Some).collect())
            }
        })?;
        Ok(out)
    }

    /// Computes the result outside the graph, and returns it with what backward needs. The inputs
    /// are q, k and v, or one tensor in which they are packed.
    pub(crate) fn compute(&self, inputs: &[&Tensor]) -> Result<(Tensor, Saved)> {
        kernels::check_supported(inputs[0], "attention: the input")?;
        let layout = Layout::of(inputs, self.heads, self.kv_heads)?;
        let mut readable_inputs = Vec::new();
        for input in inputs {
            readable_inputs.push(readable(input)?);
        }
        let qkv = layout.split(&readable_inputs)?;
        let scoring = self.scoring(&qkv)?;
        let learned_mask = self.learned_mask().map(Tensor::detach);

        let q = &qkv[0];
        let out;
        let mut lse = None;
        if supports(q, &scoring)? {
            out = empty(layout.out_shape(), q.dtype(), q.device())?;
            let flash = Flash {
                scoring: &scoring,
                qkv: &qkv,
                out: &layout.by_head(&out)?,
            };
            let row_stats = flash.forward()?;
            let has_grad = |mask: &Tensor| gives_mask_grad(&scoring, mask.elem_count());
            if learned_mask.as_ref().is_none_or(has_grad) {
                lse = Some(row_stats);
            }
        } else {
            out = layout.as_given(&blocks::forward(&scoring, &qkv)?)?;
        }
        let input_shapes = inputs.iter().map(|input| input.shape().clone()).collect();
        let saved = Saved {
            layout,
            scoring,
            qkv,
            input_shapes,
            lse,
            learned_mask,
            learned_sinks: self.learned_sinks().map(Tensor::dtype),
        };
        Ok((out, saved))
    }
}
