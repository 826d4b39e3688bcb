//! GPT-2, with the tensor names of its Hugging Face checkpoints.

use super::model::LanguageModel;
use candle_apex::loss::CrossEntropy;
use candle_apex::ops::{Attention, Gelu};
use candle_apex::pipeline::{self, Stage, transfer};
use candle_apex::{Embedding, LayerNorm, Linear, layer_norm};
use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use std::ops::Range;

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

struct Block {
    attention_norm: LayerNorm,
    qkv: Linear,
    attention: Attention,
    project: Linear,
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
            qkv: linear(width, 3 * width, INIT_STDEV, vb.pp("attn.c_attn"))?,
            attention: Attention::new(config.heads).causal(true),
            project: linear(width, width, residual_stdev, vb.pp("attn.c_proj"))?,
            mlp_norm: layer_norm(width, config.norm_eps, vb.pp("ln_2"))?,
            expand: linear(width, 4 * width, INIT_STDEV, vb.pp("mlp.c_fc"))?,
            contract: linear(4 * width, width, residual_stdev, vb.pp("mlp.c_proj"))?,
        })
    }

    /// Takes and gives the residual stream with the branch that is still to be added to it, so that
    /// each addition is fused into the next norm.
    fn forward(&self, branch: &Tensor, stream: &Tensor) -> Result<Vec<Tensor>> {
        let (xs, stream) = self.attention_norm.forward_residual(branch, stream)?;
        let mixed = self.attention.forward_packed(&self.qkv.forward(&xs)?)?;
        let (xs, stream) = self.mlp_norm.forward_residual(&self.project.forward(&mixed)?, &stream)?;
        Ok(vec![self.contract.forward(&self.expand.forward_gelu(&xs, Gelu::Tanh)?)?, stream])
    }
}

/// The model is a chain of these, which a pipeline cuts into stages.
enum Link {
    Embed { tokens: Embedding, positions: Embedding, counting: Tensor },
    Block(Box<Block>),
    FinalNorm(LayerNorm),
}

impl Link {
    fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        match (self, inputs) {
            (Self::Embed { tokens, positions, counting }, [ids]) => {
                let places = counting.narrow(0, 0, ids.dim(1)?)?.broadcast_as(ids.shape())?;
                Ok(vec![positions.forward(&places)?, tokens.forward(ids)?])
            }
            (Self::Block(block), [branch, stream]) => block.forward(branch, stream),
            (Self::FinalNorm(norm), [branch, stream]) => Ok(vec![norm.forward_residual(branch, stream)?.0]),
            _ => bail!("a part of GPT-2 cannot take {} tensors", inputs.len()),
        }
    }
}

fn through(links: &[Link], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    links.iter().try_fold(inputs.to_vec(), |xs, link| link.forward(&xs))
}

pub struct Gpt2 {
    /// The links of each stage that this process has, and its device.
    stages: Vec<(Vec<Link>, Device)>,
    /// The token embeddings, which are the output layer's weight too. Only the first and the last stage need them.
    table: Option<Tensor>,
}

impl Gpt2 {
    /// The weight that both the first and the last stage have.
    pub const TIED: &str = "wte.weight";

    pub fn new(config: Config, vb: VarBuilder) -> Result<Self> {
        Self::split(config, &[Some(vb)])
    }

    /// With a stage of about equal cost for each entry, of which those without a builder are another
    /// process's. Stages for which no link is left only pass things on.
    pub fn split(config: Config, builders: &[Option<VarBuilder>]) -> Result<Self> {
        let Config { vocabulary, context, width, layers, .. } = config;
        // Multiplications for a token, over twice the width.
        let costs =
            [vec![0.0], vec![(12 * width + context) as f64; layers], vec![vocabulary as f64]].concat();
        let mut ranges = pipeline::balance(&costs, builders.len().min(costs.len()))?;
        ranges.resize(builders.len(), costs.len()..costs.len());

        let new_table = |vb: &VarBuilder| normal((vocabulary, width), INIT_STDEV, &vb.pp("wte"));
        let table =
            builders[0].as_ref().or(builders[builders.len() - 1].as_ref()).map(new_table).transpose()?;
        let link = |index: usize, vb: &VarBuilder| match index {
            0 => Ok(Link::Embed {
                tokens: Embedding::new(new_table(vb)?, width),
                positions: Embedding::new(normal((context, width), INIT_STDEV, &vb.pp("wpe"))?, width),
                counting: Tensor::arange(0, context as u32, vb.device())?,
            }),
            _ if index <= layers => {
                Block::new(&config, vb.pp("h").pp(index - 1)).map(|block| Link::Block(block.into()))
            }
            _ => layer_norm(width, config.norm_eps, vb.pp("ln_f")).map(Link::FinalNorm),
        };
        let stage = |(range, vb): (Range<usize>, &VarBuilder)| {
            Ok((range.map(|index| link(index, vb)).collect::<Result<_>>()?, vb.device().clone()))
        };
        let own = ranges.into_iter().zip(builders).filter_map(|(range, vb)| Some((range, vb.as_ref()?)));
        Ok(Self { stages: own.map(stage).collect::<Result<_>>()?, table })
    }

    /// The last gives what [`head_loss`](Self::head_loss) takes.
    pub fn stages(&self) -> Vec<Stage<'_>> {
        self.stages.iter().map(|(links, device)| Stage::new(device, |xs| through(links, xs))).collect()
    }

    pub fn has_head(&self) -> bool {
        self.table.is_some()
    }

    fn table_on(&self, device: &Device) -> Result<Tensor> {
        self.table
            .as_ref()
            .map_or_else(|| bail!("this part of GPT-2 has no output layer"), |table| transfer(table, device))
    }

    pub fn head_loss(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let (table, targets) = (self.table_on(hidden.device())?, transfer(targets, hidden.device())?);
        CrossEntropy::new().forward_linear(hidden, &table, None, &targets)
    }

    pub fn head_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Linear::new(self.table_on(hidden.device())?, None).forward(hidden)?.to_dtype(DType::F32)
    }

    /// The stages one after another.
    fn hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        let outputs = self.stages.iter().try_fold(vec![tokens.clone()], |xs, (links, device)| {
            through(links, &xs.into_iter().map(|x| transfer(&x, device)).collect::<Result<Vec<_>>>()?)
        });
        Ok(outputs?.remove(0))
    }
}

impl LanguageModel for Gpt2 {
    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        self.head_logits(&self.hidden(tokens)?)
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.head_loss(&self.hidden(tokens)?, targets)
    }
}
