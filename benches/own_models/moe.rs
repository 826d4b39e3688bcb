//! A language model of four blocks, each with a mixture of 32 experts of which a token takes 4.

use crate::support::steps::{Workload, token_batches};
use crate::{NORMAL, layer};
use candle_apex::loss::CrossEntropy;
use candle_apex::moe::{MixtureOfExperts, MoeConfig, balance_loss};
use candle_apex::ops::{Attention, Fused};
use candle_apex::rotary_emb::Rope;
use candle_apex::{Embedding, Generator, Linear, RmsNorm, rms_norm};
use candle_core::{Device, Module, Result, Tensor};
use candle_nn::VarBuilder;

const VOCABULARY: usize = 32_000;
const WIDTH: usize = 1024;
const HEADS: usize = 16;
const LAYERS: usize = 4;
const BALANCE_FACTOR: f64 = 0.01;
const EPS: f64 = 1e-6;

struct Block {
    attention_norm: RmsNorm,
    qkv: [Linear; 3],
    out: Linear,
    mixture_norm: RmsNorm,
    mixture: MixtureOfExperts,
}

impl Block {
    fn new(vb: VarBuilder) -> Result<Self> {
        let square = |name| layer(WIDTH, WIDTH, false, vb.pp(name));
        Ok(Self {
            attention_norm: rms_norm(WIDTH, EPS, vb.pp("attention_norm"))?,
            qkv: [square("q")?, square("k")?, square("v")?],
            out: square("out")?,
            mixture_norm: rms_norm(WIDTH, EPS, vb.pp("mixture_norm"))?,
            mixture: MixtureOfExperts::new(MoeConfig::new(WIDTH, 512, 32, 4), vb.pp("mixture"))?,
        })
    }

    /// Returns the residual stream and the router's balancing loss.
    fn forward(&self, xs: &Tensor, rope: &Rope) -> Result<(Tensor, Tensor)> {
        let attention = Attention::new(HEADS).causal(true);
        let normalized = self.attention_norm.forward(xs)?;
        let mixed = Linear::forward_attention(self.qkv.each_ref(), &normalized, rope, &attention)?;
        let xs = xs.fused_add(&self.out.forward(&mixed)?)?;
        let (branch, routing) = self.mixture.forward(&self.mixture_norm.forward(&xs)?)?;
        Ok((
            xs.fused_add(&branch)?,
            balance_loss(&routing.totals(None)?)?,
        ))
    }
}

fn rope(length: usize, device: &Device) -> Result<Rope> {
    const PAIRS: usize = WIDTH / HEADS / 2;
    let angle = |at: usize| (at / PAIRS) as f32 * 1e-4f32.powf((at % PAIRS) as f32 / PAIRS as f32);
    let angles = Tensor::from_iter((0..length * PAIRS).map(angle), device)?;
    let angles = angles.reshape((length, PAIRS))?;
    Ok(Rope::new(&angles.cos()?, &angles.sin()?))
}

pub fn workload(vb: VarBuilder, rows: usize, length: usize) -> anyhow::Result<Workload> {
    let table = |name| vb.get_with_hints((VOCABULARY, WIDTH), name, NORMAL);
    let embedding = Embedding::new(table("embedding")?, WIDTH);
    let blocks = (0..LAYERS).map(|index| Block::new(vb.pp(index)));
    let blocks = blocks.collect::<Result<Vec<_>>>()?;
    let norm = rms_norm(WIDTH, EPS, vb.pp("norm"))?;
    let head = table("head")?;
    let rope = rope(length, vb.device())?;

    let loss = move |batch: &[Tensor]| {
        let mut xs = embedding.forward(&batch[0])?;
        let mut side_losses = Vec::new();
        for block in &blocks {
            let (ys, side_loss) = block.forward(&xs, &rope)?;
            xs = ys;
            side_losses.push(side_loss.fused_affine(BALANCE_FACTOR, 0.0)?);
        }
        let mut loss =
            CrossEntropy::new().forward_linear(&norm.forward(&xs)?, &head, None, &batch[1])?;
        for side_loss in &side_losses {
            loss = loss.fused_add(side_loss)?;
        }
        Ok(loss)
    };
    Ok(Workload {
        loss: Box::new(loss),
        batches: token_batches(
            (rows, length),
            VOCABULARY as u32,
            &Generator::new(0),
            vb.device(),
        )?,
    })
}
