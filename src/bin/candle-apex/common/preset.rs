//! The models that are trained from scratch.

use candle_apex::distributed::TensorParallel;
use candle_apex::models::{
    Decoder, DecoderConfig, Gpt2Config, LlamaConfig, Split, tensor_parallel,
};
use candle_apex::moe::MoeConfig;
use candle_core::Result;
use candle_nn::VarBuilder;
use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Preset {
    /// 0.25M parameters, 256 tokens, batches of 32×32
    Tiny,
    /// A Llama of 0.5M parameters whose tokens pick 2 of 8 experts, 256 tokens, batches of 32×32
    TinyMoe,
    /// GPT-2 124M, 50,304 tokens, batches of 8×1024
    #[value(name = "gpt2-124m", alias = "gpt2")]
    Gpt2,
    /// A Llama of width 1,024 and 140M parameters, 49,152 tokens, batches of 16×1024
    #[value(name = "llama-140m")]
    Llama140m,
    /// The shape of Llama 3.2 1B, 128,256 tokens, batches of 8×2048
    #[value(name = "llama-1b")]
    Llama1b,
}

/// The factor of the balancing loss, if `--balance-loss` gives none.
const BALANCE_LOSS: f64 = 0.01;

pub enum Config {
    Gpt2(Gpt2Config),
    Decoder(Box<DecoderConfig>),
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub layers: usize,
}

impl Preset {
    /// The preset's config, with any setting that is given in the place of its own.
    pub fn config(
        self,
        vocabulary: Option<usize>,
        context: Option<usize>,
        balance_loss: Option<f64>,
    ) -> Config {
        let gpt2 = |own: Gpt2Config| {
            let resized = own.vocabulary(vocabulary.unwrap_or(own.vocabulary));
            Config::Gpt2(resized.context(context.unwrap_or(own.context)))
        };
        let llama = |own: LlamaConfig| {
            let resized = own.vocabulary(vocabulary.unwrap_or(own.vocabulary));
            Box::new(DecoderConfig::from(
                resized.context(context.unwrap_or(own.context)),
            ))
        };
        match self {
            Self::Tiny => gpt2(Gpt2Config::TINY),
            Self::TinyMoe => {
                let sizes = LlamaConfig::SMOLLM2_135M
                    .vocabulary(256)
                    .context(32)
                    .width(64)
                    .heads(4)
                    .kv_heads(2)
                    .head_size(16)
                    .layers(4);
                let config = llama(sizes).with_experts(MoeConfig::new(sizes.width, 64, 8, 2));
                Config::Decoder(
                    config
                        .balance_loss(balance_loss.unwrap_or(BALANCE_LOSS))
                        .into(),
                )
            }
            Self::Gpt2 => gpt2(Gpt2Config::GPT2_124M),
            Self::Llama140m => Config::Decoder(llama(
                LlamaConfig::SMOLLM2_135M
                    .context(1024)
                    .width(1024)
                    .mlp_width(2816)
                    .heads(16)
                    .kv_heads(4)
                    .layers(8),
            )),
            Self::Llama1b => Config::Decoder(llama(
                LlamaConfig::SMOLLM2_135M
                    .vocabulary(128_256)
                    .context(2048)
                    .width(2048)
                    .mlp_width(8192)
                    .heads(32)
                    .kv_heads(8)
                    .layers(16)
                    .rope_theta(500_000.0),
            )),
        }
    }

    pub fn batch_size(self) -> usize {
        match self {
            Self::Tiny | Self::TinyMoe => 32,
            Self::Llama140m => 16,
            Self::Gpt2 | Self::Llama1b => 8,
        }
    }

    /// The peak learning rate for Adam.
    pub fn learning_rate(self) -> f64 {
        match self {
            Self::Tiny | Self::TinyMoe => 5e-4,
            Self::Gpt2 | Self::Llama140m => 6e-4,
            Self::Llama1b => 3e-4,
        }
    }
}

impl Config {
    pub fn sizes(&self) -> Sizes {
        match self {
            Self::Gpt2(config) => Sizes {
                vocabulary: config.vocabulary,
                context: config.context,
                width: config.width,
                layers: config.layers,
            },
            Self::Decoder(config) => Sizes {
                vocabulary: config.sizes().vocabulary,
                context: config.sizes().context,
                width: config.sizes().width,
                layers: config.sizes().layers,
            },
        }
    }

    pub fn experts(&self) -> Option<MoeConfig> {
        match self {
            Self::Gpt2(_) => None,
            Self::Decoder(config) => config.experts(),
        }
    }

    pub fn build(&self, vb: VarBuilder) -> Result<Decoder> {
        match self {
            Self::Gpt2(config) => Decoder::from_architecture(config, vb),
            Self::Decoder(config) => Decoder::new(config, vb),
        }
    }

    pub fn split(&self, builders: &[Option<VarBuilder>]) -> Result<Split> {
        match self {
            Self::Gpt2(config) => Split::new(config, builders),
            Self::Decoder(config) => Split::new(&**config, builders),
        }
    }

    pub fn tensor_parallel(&self) -> TensorParallel {
        match self {
            Self::Gpt2(config) => tensor_parallel(config),
            Self::Decoder(config) => tensor_parallel(&**config),
        }
    }

    /// The floating-point operations of a training step's matrix products. Recomputation, and the
    /// attention scores that causality hides, do not count.
    pub fn flops_per_token(&self) -> f64 {
        let sizes = self.sizes();
        let query_width = match self {
            Self::Gpt2(config) => config.width,
            Self::Decoder(config) => config.sizes().heads * config.sizes().head_size,
        };
        let weights_per_block = match self {
            Self::Gpt2(config) => 12 * config.width * config.width,
            Self::Decoder(config) => {
                let llama = config.sizes();
                let attention = 2 * (llama.heads + llama.kv_heads) * llama.head_size;
                let mlp = match config.experts() {
                    Some(layer) => 3 * layer.picks * layer.expert_width + layer.experts,
                    None => 3 * llama.mlp_width,
                };
                llama.width * (attention + mlp)
            }
        };
        // Attention has two products, and each sees half the context on average.
        let attention = query_width * sizes.context;
        let output_layer = sizes.width * sizes.vocabulary;
        let multiply_adds = sizes.layers * (weights_per_block + attention) + output_layer;
        // A multiply-add is two operations, and backward takes twice as many as forward.
        6.0 * multiply_adds as f64
    }
}
