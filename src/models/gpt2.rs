//! GPT-2.

use super::init::{INIT_STDEV, linear, normal};
use super::{Architecture, Decoder, LanguageModel, OutputLayer, Part, PartContext, Stream, check};
use crate::distributed::TensorParallel;
use crate::ops::{Attention, Fused, Gelu};
use crate::{Embedding, Generator, LayerNorm, Linear, layer_norm};
use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

/// The sizes of a [`Gpt2`]. Start from a preset, and change what differs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpt2Config {
    /// The number of tokens in the vocabulary.
    pub vocabulary: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The number of attention heads. It must divide the width.
    pub heads: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The norms' epsilon.
    pub norm_eps: f64,
    /// The dropout rate of the summed embeddings, under [`Gpt2::with_dropout`].
    pub embedding_dropout: f32,
    /// The dropout rate of the attention weights.
    pub attention_dropout: f32,
    /// The dropout rate of the results of a block's two branches.
    pub residual_dropout: f32,
}

impl Gpt2Config {
    /// A model whose tokens are bytes, small enough to train on a laptop's CPU.
    pub const TINY: Self = Self {
        vocabulary: 256,
        context: 32,
        width: 96,
        heads: 3,
        layers: 2,
        norm_eps: 1e-5,
        embedding_dropout: 0.0,
        attention_dropout: 0.0,
        residual_dropout: 0.0,
    };

    /// GPT-2 124M. Its vocabulary of 50,257 is padded to a multiple of 64, which tensor cores
    /// prefer.
    pub const GPT2_124M: Self = Self {
        vocabulary: 50304,
        context: 1024,
        width: 768,
        heads: 12,
        layers: 12,
        ..Self::TINY
    };

    setters! {
        /// The number of tokens in the vocabulary.
        vocabulary: usize,
        /// The longest sequence, in tokens.
        context: usize,
        /// The width of the residual stream.
        width: usize,
        /// The number of attention heads. It must divide the width.
        heads: usize,
        /// The number of blocks.
        layers: usize,
        /// The norms' epsilon.
        norm_eps: f64,
        /// The dropout rate of the summed embeddings, under [`Gpt2::with_dropout`].
        embedding_dropout: f32,
        /// The dropout rate of the attention weights.
        attention_dropout: f32,
        /// The dropout rate of the results of a block's two branches.
        residual_dropout: f32,
    }
}

/// GPT-2. Its output layer is its token embeddings. Its linear weights are `[out, in]`, whereas
/// transformers keeps them transposed.
#[derive(Clone, Debug)]
pub struct Gpt2(Decoder);

impl Gpt2 {
    /// Builds the model with the weights of `vb`. Dropout is off.
    pub fn new(config: Gpt2Config, vb: VarBuilder) -> Result<Self> {
        Ok(Self(Decoder::from_architecture(&config, vb)?))
    }

    /// A model on the same weights that applies the config's dropout, for training.
    #[must_use]
    pub fn with_dropout(&self, generator: &Generator) -> Self {
        Self(self.0.with_dropout(generator))
    }

    /// A model on the same weights that keeps only each block's input, and
    /// [runs the block again](crate::autograd::recompute) in backward.
    #[must_use]
    pub fn with_recomputation(&self) -> Self {
        Self(self.0.with_recomputation())
    }

    /// The same model with all that a [`Decoder`] can do, such as packed rows and generation.
    pub fn decoder(&self) -> &Decoder {
        &self.0
    }
}

impl LanguageModel for Gpt2 {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        self.0.logits(tokens)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.0.loss(tokens, targets)
    }
}

impl Gpt2Config {
    fn token_table(&self, vb: &VarBuilder) -> Result<Tensor> {
        normal((self.vocabulary, self.width), INIT_STDEV, &vb.pp("wte"))
    }
}

impl Architecture for Gpt2Config {
    fn block_count(&self) -> usize {
        self.layers
    }

    fn max_length(&self) -> usize {
        self.context
    }

    fn embeddings(&self, vb: &VarBuilder) -> Result<Part> {
        let width = self.width;
        let dropout_rate = self.embedding_dropout;
        let token_table = Embedding::new(self.token_table(vb)?, width);
        let position_weight = normal((self.context, width), INIT_STDEV, &vb.pp("wpe"))?;
        let position_table = Embedding::new(position_weight, width);
        let all_positions = Tensor::arange(0, self.context as u32, vb.device())?;

        Ok(Part::new(move |stream, context| {
            let tokens = stream.get(Stream::TOKENS)?.clone();
            let positions = match stream.remove(Stream::POSITIONS) {
                Some(positions) => positions,
                None => all_positions.narrow(0, 0, tokens.dim(1)?)?,
            };
            let of_positions = position_table.forward(&positions.broadcast_as(tokens.shape())?)?;
            stream.set_hidden(token_table.forward(&tokens)?);
            stream.add_branch(of_positions)?;
            if context.dropout.drops(dropout_rate) {
                let dropped = context.dropout(stream.hidden()?, dropout_rate)?;
                stream.set_hidden(dropped);
            }
            Ok(())
        }))
    }

    fn block(&self, index: usize, vb: &VarBuilder) -> Result<Part> {
        let block = Block::new(self, vb.pp("h").pp(index))?;
        Ok(Part::new(move |stream, context| {
            block.forward(stream, context)
        }))
    }

    fn final_norm(&self, vb: &VarBuilder) -> Result<Part> {
        let norm = layer_norm(self.width, self.norm_eps, vb.pp("ln_f"))?;
        Ok(Part::new(move |stream, _| {
            let hidden = stream.normalize(&norm.op())?;
            stream.set_hidden(hidden);
            Ok(())
        }))
    }

    fn output_layer(&self, vb: &VarBuilder) -> Result<OutputLayer> {
        Ok(OutputLayer::new(self.token_table(vb)?))
    }

    fn check(&self) -> Result<()> {
        let Self { width, heads, .. } = *self;
        let sizes = [
            ("vocabulary", self.vocabulary),
            ("context", self.context),
            ("width", width),
            ("heads", heads),
            ("layers", self.layers),
        ];
        check::sizes("Gpt2Config", &sizes)?;
        let rates = [
            ("embedding_dropout", self.embedding_dropout),
            ("attention_dropout", self.attention_dropout),
            ("residual_dropout", self.residual_dropout),
        ];
        check::dropout_rates("Gpt2Config", &rates)?;
        if !width.is_multiple_of(heads) {
            bail!("Gpt2Config: width is {width}; it must be a multiple of the {heads} heads");
        }
        Ok(())
    }

    fn tied_weight(&self) -> Option<String> {
        Some("wte.weight".into())
    }

    /// The multiplications for one token, divided by the width.
    fn block_cost(&self, _index: usize) -> f64 {
        let projections = 12 * self.width;
        let attention = self.context;
        (projections + attention) as f64
    }

    fn output_cost(&self) -> f64 {
        self.vocabulary as f64
    }

    fn tensor_parallel(&self) -> TensorParallel {
        // The config has not been checked here, so it may have no heads.
        let head_size = self.width / self.heads.max(1);
        // The positions' table is split like the tokens', so that under sequence parallelism both
        // lookups return the same share of a row.
        TensorParallel::new()
            .heads("c_attn", head_size, 3)
            .columns("c_fc")
            .rows("c_proj")
            .vocabulary("wte")
            .vocabulary("wpe")
    }
}

struct Block {
    config: Gpt2Config,
    attention_norm: LayerNorm,
    qkv: Linear,
    attention_output: Linear,
    mlp_norm: LayerNorm,
    mlp_up: Linear,
    mlp_down: Linear,
}

impl Block {
    fn new(config: &Gpt2Config, vb: VarBuilder) -> Result<Self> {
        let width = config.width;
        // Smaller weights at the branches' ends keep the stream's variance from growing with depth.
        let residual_stdev = INIT_STDEV / (2.0 * config.layers as f64).sqrt();
        Ok(Self {
            config: *config,
            attention_norm: layer_norm(width, config.norm_eps, vb.pp("ln_1"))?,
            qkv: linear(width, 3 * width, INIT_STDEV, vb.pp("attn.c_attn"))?,
            attention_output: linear(width, width, residual_stdev, vb.pp("attn.c_proj"))?,
            mlp_norm: layer_norm(width, config.norm_eps, vb.pp("ln_2"))?,
            mlp_up: linear(width, 4 * width, INIT_STDEV, vb.pp("mlp.c_fc"))?,
            mlp_down: linear(4 * width, width, residual_stdev, vb.pp("mlp.c_proj"))?,
        })
    }

    fn forward(&self, stream: &mut Stream, context: &mut PartContext) -> Result<()> {
        let rate = self.config.residual_dropout;
        let xs = stream.normalize(&self.attention_norm.op())?;
        let mixed = self.attend(&self.qkv.forward(&xs)?, context)?;
        let branch = self.attention_output.forward(&mixed)?;
        stream.add_branch(context.dropout(branch, rate)?)?;

        let xs = stream.normalize(&self.mlp_norm.op())?;
        let branch = Linear::forward_mlp([&self.mlp_up, &self.mlp_down], &xs, Gelu::Tanh)?;
        stream.add_branch(context.dropout(branch, rate)?)
    }

    fn attend(&self, qkv: &Tensor, context: &mut PartContext) -> Result<Tensor> {
        let config = &self.config;
        // Tensor parallelism hands out only this rank's share, so the weight tells its heads.
        let own_width = self.attention_output.weight().dim(1)?;
        let heads = config.heads * own_width / config.width;
        if heads != config.heads {
            context.dropout.refuse_under_tensor_parallelism(&[
                config.attention_dropout,
                config.residual_dropout,
                config.embedding_dropout,
            ])?;
        }
        let attention = context.causal(Attention::new(heads), None)?;
        let attention = context
            .dropout
            .apply_to_attention(attention, config.attention_dropout);
        if !context.is_generating() {
            return attention.forward_packed(qkv);
        }
        let qkv = qkv.fused_split(&[own_width; 3], 2)?;
        let (k, v) = context.keys_and_values(qkv[1].clone(), qkv[2].clone())?;
        attention.forward(&qkv[0], &k, &v)
    }
}
