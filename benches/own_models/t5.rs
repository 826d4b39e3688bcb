//! T5-base: an encoder and a decoder, with dropout and a trained bias for relative positions.

use crate::support::steps::Workload;
use crate::{HEADS, LAYERS, NORMAL, WIDTH, batches, layer};
use candle_apex::loss::CrossEntropy;
use candle_apex::ops::{Attention, Fused, dropout};
use candle_apex::{Embedding, Generator, Linear, RmsNorm, rms_norm};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

const VOCABULARY: usize = 32128;
const BUCKETS: usize = 32;
const DROPOUT: f32 = 0.1;
const EPS: f64 = 1e-6;

/// The bucket of a key's distance from its query. Near keys have one each, and far ones share.
fn bucket(query: usize, key: usize, is_causal: bool) -> u32 {
    const FARTHEST: f32 = 128.0;
    let (count, first, distance) = match (is_causal, key > query) {
        (true, _) => (BUCKETS, 0, query.saturating_sub(key)),
        (false, true) => (BUCKETS / 2, BUCKETS / 2, key - query),
        (false, false) => (BUCKETS / 2, 0, query - key),
    };
    let exact = (count / 2) as f32;
    let far = exact + exact * (distance as f32 / exact).log(FARTHEST / exact);
    let within = if distance < count / 2 {
        distance
    } else {
        (far as usize).min(count - 1)
    };
    (first + within) as u32
}

struct CrossAttention {
    norm: RmsNorm,
    q: Linear,
    kv: [Linear; 2],
    out: Linear,
}

struct Block {
    attention_norm: RmsNorm,
    qkv: Linear,
    out: Linear,
    cross: Option<CrossAttention>,
    mlp_norm: RmsNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(is_decoder: bool, vb: VarBuilder) -> Result<Self> {
        let square = |name| layer(WIDTH, WIDTH, false, vb.pp(name));
        let mut cross = None;
        if is_decoder {
            cross = Some(CrossAttention {
                norm: rms_norm(WIDTH, EPS, vb.pp("cross_norm"))?,
                q: square("cross_q")?,
                kv: [square("cross_k")?, square("cross_v")?],
                out: square("cross_out")?,
            });
        }
        Ok(Self {
            attention_norm: rms_norm(WIDTH, EPS, vb.pp("attention_norm"))?,
            qkv: layer(WIDTH, 3 * WIDTH, false, vb.pp("qkv"))?,
            out: square("out")?,
            cross,
            mlp_norm: rms_norm(WIDTH, EPS, vb.pp("mlp_norm"))?,
            up: layer(WIDTH, 4 * WIDTH, false, vb.pp("up"))?,
            down: layer(4 * WIDTH, WIDTH, false, vb.pp("down"))?,
        })
    }
}

/// The encoder or the decoder.
struct Stack {
    is_decoder: bool,
    bias: Embedding,
    /// The bucket of each query and key.
    buckets: Tensor,
    blocks: Vec<Block>,
    norm: RmsNorm,
}

impl Stack {
    fn new(is_decoder: bool, length: usize, vb: VarBuilder) -> Result<Self> {
        let buckets = (0..length * length).map(|at| bucket(at / length, at % length, is_decoder));
        let blocks = (0..LAYERS).map(|index| Block::new(is_decoder, vb.pp(index)));
        Ok(Self {
            is_decoder,
            bias: Embedding::new(vb.get_with_hints((BUCKETS, HEADS), "bias", NORMAL)?, HEADS),
            buckets: Tensor::from_iter(buckets, vb.device())?.reshape((length, length))?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: rms_norm(WIDTH, EPS, vb.pp("norm"))?,
        })
    }

    fn forward(
        &self,
        embedded: &Tensor,
        memory: Option<&Tensor>,
        generator: &Generator,
    ) -> Result<Tensor> {
        let drop = |xs: Tensor| dropout(&xs, DROPOUT, generator);
        let bias = self
            .bias
            .forward(&self.buckets)?
            .permute((2, 0, 1))?
            .fused_contiguous()?;
        let attention = Attention::new(HEADS).scale(1.0).dropout(DROPOUT, generator);
        let self_attention = attention.clone().causal(self.is_decoder).mask(&bias);

        // Each norm adds the branch before it to the stream.
        let mut stream = drop(embedded.clone())?;
        let mut branch: Option<Tensor> = None;
        let mut normalize = |norm: &RmsNorm, branch: Option<Tensor>| -> Result<Tensor> {
            let Some(branch) = branch else {
                return norm.forward(&stream);
            };
            let (normalized, sum) = norm.forward_residual(&drop(branch)?, &stream)?;
            stream = sum;
            Ok(normalized)
        };
        for block in &self.blocks {
            let qkv = block
                .qkv
                .forward(&normalize(&block.attention_norm, branch)?)?;
            branch = Some(block.out.forward(&self_attention.forward_packed(&qkv)?)?);
            if let (Some(cross), Some(memory)) = (&block.cross, memory) {
                let q = cross.q.forward(&normalize(&cross.norm, branch)?)?;
                let [k, v] = Linear::forward_all(cross.kv.each_ref(), memory)?;
                branch = Some(cross.out.forward(&attention.forward(&q, &k, &v)?)?);
            }
            let hidden = block
                .up
                .forward(&normalize(&block.mlp_norm, branch)?)?
                .fused_relu()?;
            branch = Some(block.down.forward(&drop(hidden)?)?);
        }
        drop(normalize(&self.norm, branch)?)
    }
}

/// `lengths` are those of the encoder's rows and of the decoder's.
pub fn workload(vb: VarBuilder, rows: usize, lengths: [usize; 2]) -> anyhow::Result<Workload> {
    let device = vb.device().clone();
    let table = Embedding::new(
        vb.get_with_hints((VOCABULARY, WIDTH), "table", NORMAL)?,
        WIDTH,
    );
    let encoder = Stack::new(false, lengths[0], vb.pp("encoder"))?;
    let decoder = Stack::new(true, lengths[1], vb.pp("decoder"))?;
    let generator = Generator::new(1);
    let loss = move |batch: &[Tensor]| {
        let memory = encoder.forward(&table.forward(&batch[0])?, None, &generator)?;
        let hidden = decoder.forward(&table.forward(&batch[1])?, Some(&memory), &generator)?;
        let scaled = hidden.fused_affine((WIDTH as f64).powf(-0.5), 0.0)?;
        CrossEntropy::new().forward_linear(&scaled, table.embeddings(), None, &batch[2])
    };
    Ok(Workload {
        loss: Box::new(loss),
        batches: batches(|generator| {
            let tokens = |length| {
                generator.integers(0..VOCABULARY as i64, (rows, length), DType::U32, &device)
            };
            Ok(vec![
                tokens(lengths[0])?,
                tokens(lengths[1])?,
                tokens(lengths[1])?,
            ])
        })?,
    })
}
