//! Llama.

use super::LanguageModel;
use super::chain::{self, INIT_STDEV, Part, Parts, Whole, normal};
use crate::ops::{Attention, silu_mul};
use crate::rotary_emb::rope_flat;
use crate::{Embedding, Linear, RmsNorm, rms_norm};
use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
use std::ops::Range;

/// The sizes of a [`Llama`]. Start from a preset, and change what differs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LlamaConfig {
    /// The number of tokens.
    pub vocabulary: usize,
    /// The longest sequence.
    pub context: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The width of the MLPs' hidden layer.
    pub mlp_width: usize,
    /// The heads of queries.
    pub heads: usize,
    /// The heads of keys and values, which divide those of queries.
    pub kv_heads: usize,
    /// The size of a head, which is even.
    pub head_size: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The norms' epsilon.
    pub norm_eps: f64,
    /// The base of the rotary frequencies.
    pub rope_theta: f64,
    /// Whether the output layer's weight is the token embeddings.
    pub tied: bool,
}

impl LlamaConfig {
    /// SmolLM2 135M.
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

    setters! {
        /// The number of tokens.
        vocabulary: usize,
        /// The longest sequence.
        context: usize,
        /// The width of the residual stream.
        width: usize,
        /// The width of the MLPs' hidden layer.
        mlp_width: usize,
        /// The heads of queries.
        heads: usize,
        /// The heads of keys and values, which divide those of queries.
        kv_heads: usize,
        /// The size of a head, which is even.
        head_size: usize,
        /// The number of blocks.
        layers: usize,
        /// The norms' epsilon.
        norm_eps: f64,
        /// The base of the rotary frequencies.
        rope_theta: f64,
        /// Whether the output layer's weight is the token embeddings.
        tied: bool,
    }

    /// The cosines and sines of every position, in f32.
    fn angles(&self, vb: &VarBuilder) -> Result<[Tensor; 2]> {
        let half = self.head_size / 2;
        let angle = |i: usize| (i / half) as f64 / self.rope_theta.powf((i % half) as f64 / half as f64);
        let table_of = |f: fn(f64) -> f64| {
            Tensor::from_iter((0..self.context * half).map(|i| f(angle(i)) as f32), vb.device())?
                .reshape((self.context, half))
        };
        Ok([table_of(f64::cos)?, table_of(f64::sin)?])
    }
}

/// Llama, with grouped queries and plain rotary embeddings.
#[derive(Debug)]
pub struct Llama(Whole);

impl Llama {
    /// Takes its weights from `vb`.
    pub fn new(config: LlamaConfig, vb: VarBuilder) -> Result<Self> {
        Whole::new(&config, &vb).map(Self)
    }
}

impl LanguageModel for Llama {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        self.0.logits(tokens)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.0.loss(tokens, targets)
    }
}

impl Parts for LlamaConfig {
    fn check(&self) -> Result<()> {
        let Self { heads, kv_heads, head_size, rope_theta, .. } = *self;
        let sizes = [
            ("vocabulary", self.vocabulary),
            ("context", self.context),
            ("width", self.width),
            ("mlp_width", self.mlp_width),
            ("heads", heads),
            ("kv_heads", kv_heads),
            ("head_size", head_size),
            ("layers", self.layers),
        ];
        chain::check_sizes("LlamaConfig", &sizes)?;
        if !heads.is_multiple_of(kv_heads) {
            bail!("LlamaConfig: heads is {heads}; it must be a multiple of the {kv_heads} kv_heads");
        }
        if !head_size.is_multiple_of(2) {
            bail!("LlamaConfig: head_size is {head_size}; it must be even");
        }
        if !(rope_theta.is_finite() && rope_theta > 0.0) {
            bail!("LlamaConfig: rope_theta is {rope_theta}; it must be finite and above 0");
        }
        Ok(())
    }

    /// Multiplications in the projections for a token, over the width.
    fn costs(&self) -> Vec<f64> {
        let block = (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.mlp_width) as f64;
        [vec![0.0], vec![block; self.layers], vec![self.vocabulary as f64]].concat()
    }

    fn parts(&self, indices: Range<usize>, vb: &VarBuilder) -> Result<Vec<Part>> {
        let (Self { context, width, .. }, angles) = (*self, self.angles(vb)?);
        let part = |index: usize| -> Result<Part> {
            if index == 0 {
                let table = linear(width, self.vocabulary, vb.pp(EMBEDDINGS))?.weight().clone();
                let tokens = Embedding::new(table, width);
                return Ok(Box::new(move |inputs, _| {
                    Ok(vec![tokens.forward(chain::tokens(inputs, context)?)?])
                }));
            }
            if index <= self.layers {
                let (block, angles) =
                    (Block::new(self, vb.pp("model.layers").pp(index - 1))?, angles.clone());
                return Ok(Box::new(move |inputs, _| block.forward(inputs, &angles)));
            }
            let norm = rms_norm(width, self.norm_eps, vb.pp("model.norm"))?;
            Ok(Box::new(move |inputs, _| Ok(vec![normalize(&norm, inputs)?.0])))
        };
        indices.map(part).collect()
    }

    fn head(&self, vb: &VarBuilder) -> Result<Tensor> {
        normal(
            (self.vocabulary, self.width),
            INIT_STDEV,
            &vb.pp(if self.tied { EMBEDDINGS } else { "lm_head" }),
        )
    }

    fn tied_weight(&self) -> Option<&'static str> {
        self.tied.then_some("model.embed_tokens.weight")
    }
}

const EMBEDDINGS: &str = "model.embed_tokens";

fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    Ok(Linear::new(normal((out_dim, in_dim), INIT_STDEV, &vb)?, None))
}

/// Takes the residual stream, after the branch that is still to be added to it if there is one. Gives their
/// normalized sum, and the sum.
fn normalize(norm: &RmsNorm, inputs: &[Tensor]) -> Result<(Tensor, Tensor)> {
    match inputs {
        [branch, stream] => norm.forward_residual(branch, stream),
        _ => Ok((norm.forward(&inputs[0])?, inputs[0].clone())),
    }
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
    fn new(config: &LlamaConfig, vb: VarBuilder) -> Result<Self> {
        let &LlamaConfig { width, mlp_width, heads, kv_heads, head_size, norm_eps, .. } = config;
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

    fn forward(&self, inputs: &[Tensor], [cos, sin]: &[Tensor; 2]) -> Result<Vec<Tensor>> {
        let (xs, sum) = normalize(&self.attention_norm, inputs)?;
        let [q, k, v] = self.qkv.each_ref().map(|projection| projection.forward(&xs));
        let mixed = self.attention.forward(
            &rope_flat(&q?, cos, sin, self.heads)?,
            &rope_flat(&k?, cos, sin, self.kv_heads)?,
            &v?,
        )?;
        let (xs, sum) = self.mlp_norm.forward_residual(&self.project.forward(&mixed)?, &sum)?;
        let hidden = silu_mul(&self.gate.forward(&xs)?, &self.up.forward(&xs)?)?;
        Ok(vec![self.down.forward(&hidden)?, sum])
    }
}
