//! Trains a small diffusion transformer on Fashion-MNIST, and draws samples from an average of its
//! weights.
//!
//! usage: diffusion FOLDER [STEPS]
//!
//! FOLDER has the four IDX files. The samples go to `samples.png`, with a column for each class.

use anyhow::{Context, Result};
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::no_grad;
use candle_apex::data::{Batch, Dataset, ImageFolder, Preprocessing, Request, TensorDataset};
use candle_apex::distributed::{World, WorldConfig};
use candle_apex::ops::{Attention, Fused, Gelu, Norm};
use candle_apex::train::{TrainConfig, Trainer};
use candle_apex::{Embedding, Generator, Linear, embedding, loss::mse};
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{Init, VarBuilder};

const SIDE: usize = 28;
const PATCH: usize = 4;
const ACROSS: usize = SIDE / PATCH;
const CLASSES: usize = 10;
const WIDTH: usize = 256;
const HEADS: usize = 4;
const LAYERS: usize = 6;
const EPS: f64 = 1e-6;

/// A layer whose weights have this standard deviation, and whose bias is zero.
fn layer(inputs: usize, outputs: usize, stdev: f64, vb: VarBuilder) -> candle_core::Result<Linear> {
    let weight = vb.get_with_hints(
        (outputs, inputs),
        "weight",
        Init::Randn { mean: 0.0, stdev },
    )?;
    Ok(Linear::new(weight, Some(vb.get(outputs, "bias")?)))
}

struct Block {
    /// Gives a scale, a shift and a gate for each of the two branches. It starts at zero, so that
    /// the block starts as the identity.
    modulation: Linear,
    qkv: Linear,
    out: Linear,
    mlp: [Linear; 2],
}

impl Block {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self {
            modulation: layer(WIDTH, 6 * WIDTH, 0.0, vb.pp("modulation"))?,
            qkv: layer(WIDTH, 3 * WIDTH, 0.04, vb.pp("qkv"))?,
            out: layer(WIDTH, WIDTH, 0.04, vb.pp("out"))?,
            mlp: [
                layer(WIDTH, 4 * WIDTH, 0.04, vb.pp("up"))?,
                layer(4 * WIDTH, WIDTH, 0.04, vb.pp("down"))?,
            ],
        })
    }

    fn forward(&self, stream: &Tensor, condition: &Tensor) -> candle_core::Result<Tensor> {
        let parts = self.modulation.forward(condition)?.chunk(6, 2)?;
        let normalized = Norm::layer(EPS)
            .modulate(&parts[0], &parts[1])
            .forward(stream)?;
        let mixed = Attention::new(HEADS).forward_packed(&self.qkv.forward(&normalized)?)?;
        let branch = self.out.forward(&mixed)?;

        let norm = Norm::layer(EPS).modulate(&parts[3], &parts[4]);
        let (normalized, stream) = norm.forward_gated_residual(&branch, &parts[2], stream)?;
        let branch = Linear::forward_mlp(self.mlp.each_ref(), &normalized, Gelu::Tanh)?;
        branch.fused_mul_add(&parts[5], &stream)
    }
}

/// On the straight line from noise, at time 0, to an image, at time 1, it predicts the direction.
struct Model {
    patches: Linear,
    positions: Tensor,
    frequencies: Tensor,
    time: Linear,
    classes: Embedding,
    blocks: Vec<Block>,
    head: Linear,
}

impl Model {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        let blocks = (0..LAYERS).map(|index| Block::new(vb.pp("blocks").pp(index)));
        let normal = Init::Randn {
            mean: 0.0,
            stdev: 0.3,
        };
        let frequencies = (0..WIDTH / 2).map(|index| 1.04f32.powi(index as i32));
        Ok(Self {
            patches: layer(PATCH * PATCH, WIDTH, 0.2, vb.pp("patches"))?,
            positions: vb.get_with_hints((ACROSS * ACROSS, WIDTH), "positions", normal)?,
            frequencies: Tensor::from_iter(frequencies, vb.device())?,
            time: layer(WIDTH, WIDTH, 0.06, vb.pp("time"))?,
            classes: embedding(CLASSES, WIDTH, vb.pp("classes"))?,
            blocks: blocks.collect::<candle_core::Result<_>>()?,
            head: layer(WIDTH, PATCH * PATCH, 0.0, vb.pp("head"))?,
        })
    }

    /// Takes f32 patches `[batch, patches, pixels]`, f32 times `[batch, 1, 1]` and classes `[batch]`.
    fn direction(
        &self,
        patches: &Tensor,
        times: &Tensor,
        classes: &Tensor,
    ) -> candle_core::Result<Tensor> {
        let dtype = self.positions.dtype();
        let phases = times.fused_mul(&self.frequencies)?;
        let waves = Tensor::fused_cat(&[phases.sin()?, phases.cos()?], 2)?.to_dtype(dtype)?;
        let of_class = self.classes.forward(&classes.unsqueeze(1)?)?;
        let condition = self
            .time
            .forward(&waves)?
            .fused_add(&of_class)?
            .fused_silu()?;

        let mut stream = self
            .patches
            .forward(&patches.to_dtype(dtype)?)?
            .fused_add(&self.positions)?;
        for block in &self.blocks {
            stream = block.forward(&stream, &condition)?;
        }
        self.head
            .forward(&Norm::layer(EPS).forward(&stream)?)?
            .fused_to_dtype(DType::F32)
    }

    fn loss(&self, batch: &Batch) -> candle_core::Result<Tensor> {
        let images = batch[0]
            .to_dtype(DType::F32)?
            .fused_affine(2.0 / 255.0, -1.0)?;
        // The batch's generator draws on the device, and gives a resumed run the same noise.
        let generator = batch.generator();
        let noise = generator.normal_like(&images)?;
        let times = generator.uniform((batch.rows(), 1, 1), images.device())?;
        let direction = images.fused_sub(&noise)?;
        let noisy = direction.fused_mul_add(&times, &noise)?;
        mse(&self.direction(&noisy, &times, &batch[1])?, &direction)
    }

    /// Follows the predicted direction from noise to an image of each of these classes.
    fn sample(&self, classes: &Tensor) -> candle_core::Result<Tensor> {
        const STEPS: usize = 40;
        let count = classes.elem_count();
        let device = classes.device();
        let mut patches =
            Generator::new(1).normal((count, ACROSS * ACROSS, PATCH * PATCH), device)?;
        for step in 0..STEPS {
            let times = Tensor::full(step as f32 / STEPS as f32, (count, 1, 1), device)?;
            let direction = no_grad(|| self.direction(&patches, &times, classes))?;
            patches = (patches + direction / STEPS as f64)?;
        }
        Ok(patches)
    }
}

/// The training images as bytes `[images, patches, pixels]`, and their classes.
fn read_patches(folder: &str) -> Result<TensorDataset> {
    let images = ImageFolder::open(folder, None)?
        .training(Preprocessing::new(SIDE)?)?
        .centred();
    let count = images.len();
    let all = images.batch(&Request::for_step(0, 1, 0..count, count, count))?;
    let grey = all[0].i((.., .., .., 0))?;
    let patches = grey
        .reshape((count, ACROSS, PATCH, ACROSS, PATCH))?
        .transpose(2, 3)?;
    let patches = patches.reshape((count, ACROSS * ACROSS, PATCH * PATCH))?;
    Ok(TensorDataset::new([patches, all[1].clone()])?)
}

/// Writes `rows` of samples, with a column for each class.
fn write_grid(patches: &Tensor, rows: usize, path: &str) -> Result<()> {
    let bytes = patches
        .fused_affine(127.5, 128.0)?
        .fused_clamp(0.0, 255.0)?
        .to_dtype(DType::U8)?;
    let bytes = bytes
        .to_device(&Device::Cpu)?
        .reshape((rows, CLASSES, ACROSS, ACROSS, PATCH, PATCH))?;
    let pixels = bytes
        .permute([0, 2, 4, 1, 3, 5])?
        .flatten_all()?
        .to_vec1()?;
    let grid = image::GrayImage::from_vec((CLASSES * SIDE) as u32, (rows * SIDE) as u32, pixels);
    Ok(grid
        .context("the samples do not fill the grid")?
        .save(path)?)
}

fn main() -> Result<()> {
    const ROWS: usize = 6;
    let mut args = std::env::args().skip(1);
    let folder = args
        .next()
        .context("give the folder of Fashion-MNIST's IDX files")?;
    let steps = args.next().map_or(Ok(8000), |steps| steps.parse())?;

    let world = World::from_env(WorldConfig::default())?;
    let vars = MixedVarMap::new(Precision::Bf16);
    let model = Model::new(vars.var_builder(world.device()))?;
    // At the end of the run, the model has the averaged weights.
    let config = TrainConfig::new(256).steps(steps).lr(1e-3).ema(0.999);
    Trainer::new(&world, &vars, config).fit(&read_patches(&folder)?, |batch| model.loss(batch))?;

    if world.rank() == 0 {
        let classes = (0..ROWS * CLASSES).map(|index| (index % CLASSES) as u32);
        let samples = model.sample(&Tensor::from_iter(classes, world.device())?)?;
        write_grid(&samples, ROWS, "samples.png")?;
        println!("wrote samples.png");
    }
    Ok(())
}
