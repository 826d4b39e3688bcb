//! GPT-2, with the tensor names of its Hugging Face checkpoints.

use super::model::LanguageModel;
use candle_apex::{Embedding, LayerNorm, Linear, layer_norm, ops};
use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
    pub norm_eps: f64,
}

impl Config {
    /// For bytes, and small enough for a laptop's CPU.
    pub const TINY: Self =
        Self { vocabulary: 256, context: 32, width: 96, heads: 3, layers: 2, norm_eps: 1e-5 };

    /// The vocabulary of 50,257 is padded to a multiple of 64, which tensor cores prefer.
    pub const GPT2_124M: Self =
        Self { vocabulary: 50304, context: 1024, width: 768, heads: 12, layers: 12, ..Self::TINY };
}

const INIT_STDEV: f64 = 0.02;

fn normal(shape: (usize, usize), stdev: f64, vb: &VarBuilder) -> Result<Tensor> {
    vb.get_with_hints(shape, "weight", Init::Randn { mean: 0.0, stdev })
}

fn linear(in_dim: usize, out_dim: usize, stdev: f64, vb: VarBuilder) -> Result<Linear> {
    Ok(Linear::new(normal((out_dim, in_dim), stdev, &vb)?, Some(vb.get(out_dim, "bias")?)))
}

struct Attention {
    qkv: Linear,
    out: Linear,
    heads: usize,
}

impl Attention {
    fn forward(&self, xs: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, time, width) = xs.dims3()?;
        let head_size = width / self.heads;
        let qkv = self
            .qkv
            .forward(xs)?
            .reshape((batch, time, 3, self.heads, head_size))?
            .permute((2, 0, 3, 1, 4))?;
        let qkv = qkv.reshape((3 * batch * self.heads, time, head_size))?.chunk(3, 0)?;
        let queries = (&qkv[0] / (head_size as f64).sqrt())?;
        // In f32, since candle's sums on the CPU accumulate in the tensor's own dtype.
        let scores = ops::matmul(&queries, &qkv[1].t()?)?.to_dtype(DType::F32)?.broadcast_add(mask)?;
        let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.to_dtype(xs.dtype())?;
        let mixed = ops::matmul(&weights, &qkv[2])?.reshape((batch, self.heads, time, head_size))?;
        self.out.forward(&mixed.transpose(1, 2)?.reshape((batch, time, width))?)
    }
}

struct Block {
    attention_norm: LayerNorm,
    attention: Attention,
    mlp_norm: LayerNorm,
    expand: Linear,
    contract: Linear,
}

impl Block {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let width = config.width;
        // Keeps the residual stream's variance from growing with depth.
        let residual_stdev = INIT_STDEV / (2.0 * config.layers as f64).sqrt();
        Ok(Self {
            attention_norm: layer_norm(width, config.norm_eps, vb.pp("ln_1"))?,
            attention: Attention {
                qkv: linear(width, 3 * width, INIT_STDEV, vb.pp("attn.c_attn"))?,
                out: linear(width, width, residual_stdev, vb.pp("attn.c_proj"))?,
                heads: config.heads,
            },
            mlp_norm: layer_norm(width, config.norm_eps, vb.pp("ln_2"))?,
            expand: linear(width, 4 * width, INIT_STDEV, vb.pp("mlp.c_fc"))?,
            contract: linear(4 * width, width, residual_stdev, vb.pp("mlp.c_proj"))?,
        })
    }

    /// Takes and gives the residual stream with the branch that is still to be added to it, so that
    /// each addition is fused into the next norm.
    fn forward(&self, branch: &Tensor, stream: &Tensor, mask: &Tensor) -> Result<(Tensor, Tensor)> {
        let (xs, stream) = self.attention_norm.forward_residual(branch, stream)?;
        let (xs, stream) = self.mlp_norm.forward_residual(&self.attention.forward(&xs, mask)?, &stream)?;
        // In f32, since the backward of candle's GELU cubes its input, which overflows f16 from 41 on.
        let hidden = self.expand.forward(&xs)?.to_dtype(DType::F32)?.gelu()?.to_dtype(xs.dtype())?;
        Ok((self.contract.forward(&hidden)?, stream))
    }
}

pub struct Gpt2 {
    pub config: Config,
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    final_norm: LayerNorm,
    head: Linear,
    mask: Tensor,
}

impl Gpt2 {
    pub fn new(config: Config, vb: VarBuilder) -> Result<Self> {
        let Config { vocabulary, context, width, .. } = config;
        let table = normal((vocabulary, width), INIT_STDEV, &vb.pp("wte"))?;
        let future =
            (0..context * context).map(|i| if i % context > i / context { f32::NEG_INFINITY } else { 0.0 });
        Ok(Self {
            config,
            tokens: Embedding::new(table.clone(), width),
            positions: Embedding::new(normal((context, width), INIT_STDEV, &vb.pp("wpe"))?, width),
            blocks: (0..config.layers)
                .map(|i| Block::new(&config, vb.pp("h").pp(i)))
                .collect::<Result<_>>()?,
            final_norm: layer_norm(width, config.norm_eps, vb.pp("ln_f"))?,
            head: Linear::new(table, None),
            mask: Tensor::from_iter(future, vb.device())?.reshape((context, context))?,
        })
    }
}

impl LanguageModel for Gpt2 {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let (batch, time) = tokens.dims2()?;
        let mask = self.mask.narrow(0, 0, time)?.narrow(1, 0, time)?;
        let positions = Tensor::arange(0, time as u32, tokens.device())?.broadcast_left(batch)?;
        let (mut branch, mut stream) = (self.positions.forward(&positions)?, self.tokens.forward(tokens)?);
        for block in &self.blocks {
            (branch, stream) = block.forward(&branch, &stream, &mask)?;
        }
        let (xs, _) = self.final_norm.forward_residual(&branch, &stream)?;
        self.head.forward(&xs)?.to_dtype(DType::F32)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        candle_nn::loss::cross_entropy(&self.logits(tokens)?.flatten_to(1)?, &targets.flatten_all()?)
    }
}
