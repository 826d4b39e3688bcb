//! The self-attention of a decoder's block.

use super::config::{AttentionConfig, DecoderConfig, KeySource, LayerConfig, QkNorms};
use super::frequencies::PerLayerType;
use super::norm::{Norm, normalize_runs};
use super::positions::{QUERY_FACTORS, rope_of};
use crate::Linear;
use crate::models::init::linear_b;
use crate::models::{PartContext, Stream};
use crate::ops::{self, Attention, Fused};
use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

/// The stream's names for the keys and the values that a block shares with the later ones.
pub const SHARED_KEYS_AND_VALUES: PerLayerType<[&str; 2]> = PerLayerType {
    full: ["shared_keys", "shared_values"],
    sliding: ["shared_sliding_keys", "shared_sliding_values"],
};

pub struct SelfAttention {
    settings: AttentionConfig,
    layer: LayerConfig,
    projections: Projections,
    o_proj: Linear,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    v_norm: Option<ops::Norm>,
    /// The op without what depends on the pass: its masks and its dropout.
    attention: Attention,
    /// The query heads of this rank. Under tensor parallelism they are only some of the model's.
    heads: usize,
    /// The key and value heads of this rank.
    kv_heads: usize,
    has_all_heads: bool,
}

/// The layers that give q, k and v.
enum Projections {
    Apart([Linear; 3]),
    Joined(Linear),
    /// The values are the keys before their norm and rope.
    QueriesAndKeys([Linear; 2]),
    /// The keys and values are an earlier block's.
    Queries(Linear),
}

impl Projections {
    fn new(config: &DecoderConfig, layer: LayerConfig, vb: &VarBuilder) -> Result<Self> {
        let linear = |outputs: usize, name: &str| {
            linear_b(config.sizes.width, outputs, config.biases.qkv, vb.pp(name))
        };
        let q_width = config.sizes.heads * layer.head_size;
        let kv_width = layer.kv_heads * layer.head_size;
        if config.joins_projections {
            return Ok(Self::Joined(linear(q_width + 2 * kv_width, "qkv_proj")?));
        }
        let gate_width = if config.attention.has_output_gate {
            q_width
        } else {
            0
        };
        let q_proj = linear(q_width + gate_width, "q_proj")?;
        if layer.keys == KeySource::Earlier {
            return Ok(Self::Queries(q_proj));
        }
        let k_proj = linear(kv_width, "k_proj")?;
        if layer.values_from_keys {
            return Ok(Self::QueriesAndKeys([q_proj, k_proj]));
        }
        Ok(Self::Apart([q_proj, k_proj, linear(kv_width, "v_proj")?]))
    }
}

impl SelfAttention {
    pub fn new(config: &DecoderConfig, layer: LayerConfig, vb: VarBuilder) -> Result<Self> {
        let settings = config.attention;
        let all_heads = config.sizes.heads;
        let head_size = layer.head_size;
        let projections = Projections::new(config, layer, &vb)?;

        let qk_norm = |heads: usize, name: &str| match settings.qk_norms {
            QkNorms::None => Ok(None),
            QkNorms::EachHead => Norm::new(config, head_size, vb.pp(name)).map(Some),
            QkNorms::AllHeadsTogether => {
                Norm::new(config, heads * head_size, vb.pp(name)).map(Some)
            }
        };
        let q_norm = qk_norm(all_heads, "q_norm")?;
        let k_norm = match layer.keys {
            KeySource::Earlier => None,
            KeySource::Own | KeySource::OwnAndShared => qk_norm(layer.kv_heads, "k_norm")?,
        };
        let v_norm = ops::Norm::rms(config.sizes.norm_eps);
        let has_bias = config.biases.attention_output;
        let o_proj = linear_b(
            all_heads * head_size,
            config.sizes.width,
            has_bias,
            vb.pp("o_proj"),
        )?;

        // Tensor parallelism hands out only this rank's columns, so the weight tells its heads.
        let heads = o_proj.weight().dim(1)? / head_size;
        let kv_heads = layer.kv_heads * heads / all_heads;
        let mut attention = Attention::new(heads).kv_heads(kv_heads);
        if let Some(scale) = settings.scale {
            attention = attention.scale(scale);
        }
        if let Some(cap) = settings.cap {
            attention = attention.soft_cap(cap);
        }
        if settings.has_sinks {
            attention = attention.sinks(&vb.get_with_hints(heads, "sinks", Init::Const(0.0))?);
        }

        Ok(Self {
            settings,
            layer,
            projections,
            o_proj,
            q_norm,
            k_norm,
            v_norm: settings.normalizes_values.then_some(v_norm),
            attention,
            heads,
            kv_heads,
            has_all_heads: heads == all_heads,
        })
    }

    pub fn forward(
        &self,
        xs: &Tensor,
        stream: &mut Stream,
        context: &mut PartContext,
    ) -> Result<Tensor> {
        let attention = self.attention_for(context)?;
        let has_window = self.layer.window.is_some();

        // The fused op is faster, but it has no place for other steps and does not return its keys.
        if let Projections::Apart(qkv) = &self.projections
            && self.is_plain()
            && !context.is_generating()
        {
            let rope = rope_of(stream, has_window, self.layer.head_size)?;
            let mixed = Linear::forward_attention(qkv.each_ref(), xs, &rope, &attention)?;
            return self.o_proj.forward(&mixed);
        }

        let (q, own_keys_and_values) = self.project(xs)?;
        let (q, gate) = self.split_off_gate(q)?;
        let (mut q, own_keys_and_values) = match own_keys_and_values {
            Some([k, v]) => {
                let [q, k] = self.prepare_both(q, k, stream)?;
                (q, Some([k, self.prepare_values(v)?]))
            }
            None => (
                self.prepare(q, self.q_norm.as_ref(), self.heads, stream)?,
                None,
            ),
        };
        if let Some(factors) = stream.find(QUERY_FACTORS) {
            q = q.fused_mul(&factors.detach().fused_to_dtype(q.dtype())?)?;
        }

        let [keys_name, values_name] = SHARED_KEYS_AND_VALUES.of(has_window);
        let (k, v) = match own_keys_and_values {
            Some([k, v]) => context.keys_and_values(k, v)?,
            None => (
                stream.get(keys_name)?.clone(),
                stream.get(values_name)?.clone(),
            ),
        };
        if self.layer.keys == KeySource::OwnAndShared {
            stream.set(keys_name, k.clone());
            stream.set(values_name, v.clone());
        }

        let mut mixed = attention.forward(&q, &k, &v)?;
        if let Some(gate) = gate {
            mixed = mixed.fused_mul(&gate.fused_sigmoid()?)?;
        }
        self.o_proj.forward(&mixed)
    }

    /// Whether rope is the only step between the projections and the attention.
    fn is_plain(&self) -> bool {
        let settings = &self.settings;
        self.layer.has_rope
            && self.layer.keys == KeySource::Own
            && settings.qk_norms == QkNorms::None
            && !settings.normalizes_values
            && !settings.has_output_gate
            && settings.clip.is_none()
            && settings.query_growth.is_none()
    }

    /// The attention op with this pass's masks and dropout.
    fn attention_for(&self, context: &PartContext) -> Result<Attention> {
        let rate = self.settings.dropout;
        if !self.has_all_heads {
            context.dropout.refuse_under_tensor_parallelism(&[rate])?;
        }
        let attention = context.causal(self.attention.clone(), self.layer.window)?;
        Ok(context.dropout.apply_to_attention(attention, rate))
    }

    /// The queries, and the keys and values if the block has its own.
    fn project(&self, xs: &Tensor) -> Result<(Tensor, Option<[Tensor; 2]>)> {
        match &self.projections {
            Projections::Apart(layers) => {
                let [q, k, v] = Linear::forward_all(layers.each_ref(), xs)?;
                Ok((q, Some([k, v])))
            }
            Projections::Joined(layer) => {
                let heads = [self.heads, self.kv_heads, self.kv_heads];
                let widths = heads.map(|heads| heads * self.layer.head_size);
                let qkv = layer.forward(xs)?.fused_split(&widths, 2)?;
                Ok((qkv[0].clone(), Some([qkv[1].clone(), qkv[2].clone()])))
            }
            Projections::QueriesAndKeys(layers) => {
                let [q, k] = Linear::forward_all(layers.each_ref(), xs)?;
                Ok((q, Some([k.clone(), k])))
            }
            Projections::Queries(layer) => Ok((layer.forward(xs)?, None)),
        }
    }

    /// With an output gate, each head of the projection has its query and then its gate.
    fn split_off_gate(&self, projected: Tensor) -> Result<(Tensor, Option<Tensor>)> {
        if !self.settings.has_output_gate {
            return Ok((projected, None));
        }
        let (batch, time, _) = projected.dims3()?;
        let size = self.layer.head_size;
        let by_head = projected.reshape((batch, time, self.heads, 2 * size))?;
        let halves = by_head.fused_split(&[size, size], 3)?;
        Ok((halves[0].flatten_from(2)?, Some(halves[1].flatten_from(2)?)))
    }

    /// Prepares the queries and the keys, in one op where there is one for their steps.
    fn prepare_both(&self, q: Tensor, k: Tensor, stream: &Stream) -> Result<[Tensor; 2]> {
        if let Some(q_norm) = &self.q_norm
            && let Some(k_norm) = &self.k_norm
            && self.settings.qk_norms == QkNorms::EachHead
            && self.settings.clip.is_none()
            && self.layer.has_rope
        {
            let size = self.layer.head_size;
            let rope = rope_of(stream, self.layer.window.is_some(), size)?;
            return rope.forward_normed([&q, &k], [&q_norm.op()?, &k_norm.op()?], size);
        }
        Ok([
            self.prepare(q, self.q_norm.as_ref(), self.heads, stream)?,
            self.prepare(k, self.k_norm.as_ref(), self.kv_heads, stream)?,
        ])
    }

    /// Takes queries or keys through their norm, the clip and rope.
    fn prepare(
        &self,
        mut xs: Tensor,
        norm: Option<&Norm>,
        heads: usize,
        stream: &Stream,
    ) -> Result<Tensor> {
        if let Some(norm) = norm {
            xs = norm.forward_runs(&xs)?;
        }
        xs = self.clip(xs)?;
        if !self.layer.has_rope {
            return Ok(xs);
        }
        let rope = rope_of(stream, self.layer.window.is_some(), self.layer.head_size)?;
        rope.forward_flat(&xs, heads)
    }

    fn prepare_values(&self, mut values: Tensor) -> Result<Tensor> {
        if let Some(norm) = &self.v_norm {
            values = normalize_runs(norm, &values, self.layer.head_size)?;
        }
        self.clip(values)
    }

    fn clip(&self, xs: Tensor) -> Result<Tensor> {
        match self.settings.clip {
            Some(limit) => xs.fused_clamp(-limit, limit),
            None => Ok(xs),
        }
    }
}
