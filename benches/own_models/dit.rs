//! DiT-B/2: a diffusion transformer on latents of 4×32×32, with adaptive norms and gates.

use crate::support::steps::Workload;
use crate::{HEADS, LAYERS, NORMAL, WIDTH, batches, layer};
use candle_apex::loss::mse;
use candle_apex::ops::{Attention, Fused, Gelu, Norm};
use candle_apex::{Embedding, Generator, Linear};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

const CHANNELS: usize = 4;
const PATCH: usize = 2;
const ACROSS: usize = 16;
const PATCH_VALUES: usize = CHANNELS * PATCH * PATCH;
const FREQUENCIES: usize = 128;

fn adaptive_norm(scale: &Tensor, shift: &Tensor) -> Norm {
    Norm::layer(1e-6).modulate(scale, shift)
}

struct Block {
    /// Gives a scale, a shift and a gate for each of the two branches.
    modulation: Linear,
    qkv: Linear,
    out: Linear,
    mlp: [Linear; 2],
}

/// The residual stream, and a gated branch that the next norm will add to it.
struct Stream {
    values: Tensor,
    branch_and_gate: Option<[Tensor; 2]>,
}

impl Stream {
    /// Returns the normalized sum, and the sum.
    fn through(&self, norm: Norm) -> Result<(Tensor, Tensor)> {
        match &self.branch_and_gate {
            Some([branch, gate]) => norm.forward_gated_residual(branch, gate, &self.values),
            None => Ok((norm.forward(&self.values)?, self.values.clone())),
        }
    }
}

impl Block {
    fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            modulation: layer(WIDTH, 6 * WIDTH, true, vb.pp("modulation"))?,
            qkv: layer(WIDTH, 3 * WIDTH, true, vb.pp("qkv"))?,
            out: layer(WIDTH, WIDTH, true, vb.pp("out"))?,
            mlp: [
                layer(WIDTH, 4 * WIDTH, true, vb.pp("up"))?,
                layer(4 * WIDTH, WIDTH, true, vb.pp("down"))?,
            ],
        })
    }

    fn forward(&self, stream: &Stream, condition: &Tensor) -> Result<Stream> {
        let parts = self.modulation.forward(condition)?.chunk(6, 2)?;
        let (normalized, values) = stream.through(adaptive_norm(&parts[0], &parts[1]))?;
        let mixed = Attention::new(HEADS).forward_packed(&self.qkv.forward(&normalized)?)?;
        let branch = self.out.forward(&mixed)?;
        let norm = adaptive_norm(&parts[3], &parts[4]);
        let (normalized, values) = norm.forward_gated_residual(&branch, &parts[2], &values)?;
        let branch = Linear::forward_mlp(self.mlp.each_ref(), &normalized, Gelu::Tanh)?;
        Ok(Stream {
            values,
            branch_and_gate: Some([branch, parts[5].clone()]),
        })
    }
}

struct Dit {
    patches: Linear,
    positions: Tensor,
    frequencies: Tensor,
    time: [Linear; 2],
    classes: Embedding,
    blocks: Vec<Block>,
    modulation: Linear,
    head: Linear,
    generator: Generator,
}

impl Dit {
    fn new(vb: VarBuilder) -> Result<Self> {
        let generator = Generator::new(1);
        let positions = generator.normal_as((ACROSS * ACROSS, WIDTH), vb.dtype(), vb.device())?;
        let frequencies =
            (0..FREQUENCIES).map(|index| 1000.0 * 1e-4f32.powf(index as f32 / FREQUENCIES as f32));
        let blocks = (0..LAYERS).map(|index| Block::new(vb.pp(index)));
        Ok(Self {
            patches: layer(PATCH_VALUES, WIDTH, true, vb.pp("patches"))?,
            positions: positions.fused_affine(0.02, 0.0)?,
            frequencies: Tensor::from_iter(frequencies, vb.device())?,
            time: [
                layer(2 * FREQUENCIES, WIDTH, true, vb.pp("time.0"))?,
                layer(WIDTH, WIDTH, true, vb.pp("time.1"))?,
            ],
            classes: Embedding::new(vb.get_with_hints((1001, WIDTH), "classes", NORMAL)?, WIDTH),
            blocks: blocks.collect::<Result<_>>()?,
            modulation: layer(WIDTH, 2 * WIDTH, true, vb.pp("modulation"))?,
            head: layer(WIDTH, PATCH_VALUES, true, vb.pp("head"))?,
            generator,
        })
    }

    /// Adds noise of a random strength to the latents, and compares the predicted noise with it.
    fn loss(&self, latents: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let rows = labels.elem_count();
        let times = self.generator.uniform((rows, 1, 1), latents.device())?;
        let noise = self.generator.normal_like(latents)?;
        let angles = times
            .fused_affine(std::f64::consts::FRAC_PI_2, 0.0)?
            .unsqueeze(1)?;
        let noisy = noise.fused_mul_add(&angles.sin()?, &latents.fused_mul(&angles.cos()?)?)?;

        let patches = noisy
            .fused_to_dtype(DType::BF16)?
            .reshape((rows, CHANNELS, ACROSS, PATCH, ACROSS, PATCH))?
            .permute([0, 2, 4, 1, 3, 5])?
            .fused_reshape((rows, ACROSS * ACROSS, PATCH_VALUES))?;
        let predicted = self
            .predict(&patches, &self.condition(&times, labels)?)?
            .reshape((rows, ACROSS, ACROSS, PATCH, PATCH, CHANNELS))?
            .permute([0, 5, 1, 3, 2, 4])?
            .fused_reshape(noise.shape())?;
        mse(&predicted, &noise)
    }

    fn condition(&self, times: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let phases = times.fused_mul(&self.frequencies)?;
        let waves =
            Tensor::fused_cat(&[phases.cos()?, phases.sin()?], 2)?.fused_to_dtype(DType::BF16)?;
        let of_time = self.time[1].forward(&self.time[0].forward(&waves)?.fused_silu()?)?;
        let of_class = self.classes.forward(&labels.unsqueeze(1)?)?;
        of_time.fused_add(&of_class)?.fused_silu()
    }

    fn predict(&self, patches: &Tensor, condition: &Tensor) -> Result<Tensor> {
        let mut stream = Stream {
            values: self.patches.forward(patches)?.fused_add(&self.positions)?,
            branch_and_gate: None,
        };
        for block in &self.blocks {
            stream = block.forward(&stream, condition)?;
        }
        let parts = self.modulation.forward(condition)?.chunk(2, 2)?;
        let (normalized, _) = stream.through(adaptive_norm(&parts[0], &parts[1]))?;
        self.head.forward(&normalized)
    }
}

pub fn workload(vb: VarBuilder, rows: usize) -> anyhow::Result<Workload> {
    let device = vb.device().clone();
    let model = Dit::new(vb)?;
    Ok(Workload {
        loss: Box::new(move |batch| model.loss(&batch[0], &batch[1])),
        batches: batches(|generator| {
            let latents =
                generator.normal((rows, CHANNELS, ACROSS * PATCH, ACROSS * PATCH), &device)?;
            Ok(vec![
                latents,
                generator.integers(0..1000, rows, DType::U32, &device)?,
            ])
        })?,
    })
}
