//! Llama, with the tensor names of its Hugging Face checkpoints.

use super::model::LanguageModel;
use candle_apex::loss::CrossEntropy;
use candle_apex::ops::{Attention, silu_mul};
use candle_apex::rotary_emb::rope_flat;
use candle_apex::{Embedding, Linear, RmsNorm, rms_norm};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub layers: usize,
    pub norm_eps: f64,
    pub rope_theta: f64,
    /// Whether the output layer's weight is the token embeddings.
    pub tied: bool,
}

impl Config {
    pub const SMOLLM2_135M: Self = Self {
        vocabulary: 49152,
        context: 8192,
        width: 576,
        mlp_width: 1536,
        heads: 9,
        kv_heads: 3,
        head_size: 64,
        layers: 30,
        norm_eps: 1e-5,
        rope_theta: 100_000.0,
        tied: true,
    };
}

fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    Ok(Linear::new(
        vb.get_with_hints((out_dim, in_dim), "weight", Init::Randn { mean: 0.0, stdev: 0.02 })?,
        None,
    ))
}

struct Block {
    attention_norm: RmsNorm,
    qkv: [Linear; 3],
    heads: usize,
    kv_heads: usize,
    attention: Attention,
    project: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let &Config { width, mlp_width, heads, kv_heads, head_size, norm_eps, .. } = config;
        let projection =
            |name: &str, heads: usize| linear(width, heads * head_size, vb.pp("self_attn").pp(name));
        Ok(Self {
            attention_norm: rms_norm(width, norm_eps, vb.pp("input_layernorm"))?,
            qkv: [
                projection("q_proj", heads)?,
                projection("k_proj", kv_heads)?,
                projection("v_proj", kv_heads)?,
            ],
            heads,
            kv_heads,
            attention: Attention::new(heads).kv_heads(kv_heads).causal(true),
            project: linear(heads * head_size, width, vb.pp("self_attn.o_proj"))?,
            mlp_norm: rms_norm(width, norm_eps, vb.pp("post_attention_layernorm"))?,
            gate: linear(width, mlp_width, vb.pp("mlp.gate_proj"))?,
            up: linear(width, mlp_width, vb.pp("mlp.up_proj"))?,
            down: linear(mlp_width, width, vb.pp("mlp.down_proj"))?,
        })
    }

    fn forward(&self, stream: Stream, [cos, sin]: &[Tensor; 2]) -> Result<Stream> {
        let (xs, sum) = stream.normalize(&self.attention_norm)?;
        let [q, k, v] = self.qkv.each_ref().map(|projection| projection.forward(&xs));
        let mixed = self.attention.forward(
            &rope_flat(&q?, cos, sin, self.heads)?,
            &rope_flat(&k?, cos, sin, self.kv_heads)?,
            &v?,
        )?;
        let (xs, sum) = self.mlp_norm.forward_residual(&self.project.forward(&mixed)?, &sum)?;
        let hidden = silu_mul(&self.gate.forward(&xs)?, &self.up.forward(&xs)?)?;
        Ok(Stream { sum, branch: Some(self.down.forward(&hidden)?) })
    }
}

/// The residual stream, with the branch that is still to be added to it by the next norm.
struct Stream {
    sum: Tensor,
    branch: Option<Tensor>,
}

impl Stream {
    fn normalize(self, norm: &RmsNorm) -> Result<(Tensor, Tensor)> {
        match self.branch {
            Some(branch) => norm.forward_residual(&branch, &self.sum),
            None => Ok((norm.forward(&self.sum)?, self.sum)),
        }
    }
}

pub struct Llama {
    tokens: Embedding,
    blocks: Vec<Block>,
    final_norm: RmsNorm,
    head: Linear,
    /// Cosines and sines, in f32.
    angles: [Tensor; 2],
}

impl Llama {
    pub fn new(config: Config, vb: VarBuilder) -> Result<Self> {
        let Config { vocabulary, context, width, .. } = config;
        let (table, half) = (linear(width, vocabulary, vb.pp("model.embed_tokens"))?, config.head_size / 2);
        let angle = |i: usize| (i / half) as f64 / config.rope_theta.powf((i % half) as f64 / half as f64);
        let table_of = |f: fn(f64) -> f64| {
            Tensor::from_iter((0..context * half).map(|i| f(angle(i)) as f32), vb.device())?
                .reshape((context, half))
        };
        Ok(Self {
            tokens: Embedding::new(table.weight().clone(), width),
            blocks: (0..config.layers)
                .map(|i| Block::new(&config, vb.pp("model.layers").pp(i)))
                .collect::<Result<_>>()?,
            final_norm: rms_norm(width, config.norm_eps, vb.pp("model.norm"))?,
            head: if config.tied { table } else { linear(width, vocabulary, vb.pp("lm_head"))? },
            angles: [table_of(f64::cos)?, table_of(f64::sin)?],
        })
    }

    fn hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        let start = Stream { sum: self.tokens.forward(tokens)?, branch: None };
        let end = self.blocks.iter().try_fold(start, |stream, block| block.forward(stream, &self.angles))?;
        Ok(end.normalize(&self.final_norm)?.0)
    }
}

impl LanguageModel for Llama {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.hidden(tokens)?)?.to_dtype(DType::F32)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        CrossEntropy::new().forward_linear(&self.hidden(tokens)?, self.head.weight(), None, targets)
    }
}
