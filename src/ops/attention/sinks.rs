//! Attention with a sink: a learned score for each head, which takes a share of every query's
//! softmax and adds nothing to the result.
//!
//! The sink is computed as one more key, whose value is zero. Each head gets further dimensions. In
//! the first of them the queries hold the sink's score, the new key holds a 1, and all other keys
//! hold a 0. Since every query sees that key, the masks of causal attention, windows and documents
//! are written out as one tensor.

use super::Attention;
use crate::ops::documents;
use crate::ops::fused::Fused;
use candle_core::{DType, Device, Result, Tensor, bail};

/// The tensor-core kernels take head sizes that are multiples of this.
const EXTRA_DIMS: usize = 8;

impl Attention {
    pub(super) fn run_with_sinks(&self, inputs: &[&Tensor], sinks: &Tensor) -> Result<Tensor> {
        if sinks.dims() != [self.heads] {
            bail!(
                "attention: the sinks have shape {:?}; they must be [{}], one for each head",
                sinks.dims(),
                self.heads
            );
        }
        if self.mask.is_some() || self.soft_cap.is_some() {
            bail!("attention: sinks cannot be combined with `mask` or `soft_cap`; leave one out");
        }
        let [q, k, v] = inputs else {
            bail!("attention: with sinks, give q, k and v to `forward`, not `forward_packed`");
        };
        let is_flat = q.rank() == 3;
        let q = heads_first(q, self.heads)?;
        let k = heads_first(k, self.kv_heads)?;
        let v = heads_first(v, self.kv_heads)?;
        let (batch, heads, queries, size) = q.dims4()?;
        let scale = self.scale.unwrap_or((size as f64).sqrt().recip());

        let score = sinks.fused_affine(scale.recip(), 0.0)?;
        let score = score.fused_to_dtype(q.dtype())?.reshape((1, heads, 1, 1))?;
        let score = score.broadcast_as((batch, heads, queries, 1))?;
        let wide_q = widen(&Tensor::fused_cat(&[&q, &score], 3)?, EXTRA_DIMS - 1)?;

        let mut one_hot = vec![0f32; size + EXTRA_DIMS];
        one_hot[size] = 1.0;
        let sink_key = Tensor::new(one_hot, q.device())?.to_dtype(q.dtype())?;
        let sink_key = sink_key.broadcast_as((batch, self.kv_heads, 1, size + EXTRA_DIMS))?;
        let sink_value = sink_key.zeros_like()?;
        let wide_k = Tensor::fused_cat(&[widen(&k, EXTRA_DIMS)?, sink_key], 2)?;
        let wide_v = Tensor::fused_cat(&[widen(&v, EXTRA_DIMS)?, sink_value], 2)?;

        let visible = self.visible_keys(batch, queries, k.dim(2)?, q.device())?;
        let sink_column = Tensor::ones((visible.dim(0)?, queries, 1), DType::U8, q.device())?;
        let plain = Self {
            kv_heads: self.kv_heads,
            scale: Some(scale),
            mask: Some(Tensor::cat(&[visible, sink_column], 2)?.unsqueeze(1)?),
            dropout: self.dropout.clone(),
            ..Self::new(heads)
        };
        let mixed = plain
            .forward(&wide_q, &wide_k, &wide_v)?
            .narrow(3, 0, size)?;
        if is_flat {
            return mixed
                .transpose(1, 2)?
                .fused_reshape((batch, queries, heads * size));
        }
        mixed.fused_contiguous()
    }

    /// A u8 mask `[batch or 1, queries, keys]` of what the options let each query see.
    fn visible_keys(
        &self,
        batch: usize,
        queries: usize,
        keys: usize,
        device: &Device,
    ) -> Result<Tensor> {
        if self
            .window
            .is_some_and(|window| !self.causal || window == 0)
        {
            bail!("attention: a window must have at least one key, and needs `causal`");
        }
        let mut visible = Tensor::ones((1, queries, keys), DType::U8, device)?;
        let key_positions = Tensor::arange(0, keys as i64, device)?.reshape((1, 1, keys))?;
        // The queries are the last positions, and each sees the keys from `first` to `last`.
        let query_positions = |shift: i64| {
            let end = keys as i64 + shift;
            Tensor::arange(end - queries as i64, end, device)?.reshape((1, queries, 1))
        };
        if self.causal {
            let last = query_positions(0)?;
            visible = key_positions.broadcast_le(&last)?;
        }
        if let Some(window) = self.window {
            let first = query_positions(1 - window.min(keys) as i64)?;
            visible = visible.mul(&key_positions.broadcast_ge(&first)?)?;
        }
        if let Some(ids) = &self.documents {
            let indices = documents::indices("attention", ids, batch, keys)?;
            let is_same = indices.unsqueeze(2)?.broadcast_eq(&indices.unsqueeze(1)?)?;
            visible = visible.broadcast_mul(&is_same)?;
        }
        if let Some(key_mask) = &self.key_mask {
            let is_shown = key_mask.to_dtype(DType::I64)?.ne(0i64)?;
            visible = visible.broadcast_mul(&is_shown.reshape((batch, 1, keys))?)?;
        }
        Ok(visible)
    }
}

/// The tensor as `[batch, heads, time, size]`.
fn heads_first(xs: &Tensor, heads: usize) -> Result<Tensor> {
    match *xs.dims() {
        [batch, time, width] if heads > 0 && width.is_multiple_of(heads) => xs
            .fused_reshape((batch, time, heads, width / heads))?
            .transpose(1, 2),
        [_, own_heads, _, _] if own_heads == heads => Ok(xs.clone()),
        _ => bail!(
            "attention: an input has shape {:?}; it must be [batch, time, {heads}·size] or \
             [batch, {heads}, time, size]",
            xs.dims()
        ),
    }
}

/// Appends `count` zeros to each head.
fn widen(xs: &Tensor, count: usize) -> Result<Tensor> {
    let (batch, heads, time, _) = xs.dims4()?;
    let zeros = Tensor::zeros((batch, heads, time, count), xs.dtype(), xs.device())?;
    Tensor::fused_cat(&[xs, &zeros], 3)
}
