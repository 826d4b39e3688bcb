//! Linear layers that work together, against the same sums in candle's f64 ops.

use crate::decoders::assert_near;
use crate::oracle::wide;
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::autograd::{backward, no_grad};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::multi_tensor::GradAccumulator;
use candle_apex::ops::{Fused, Gelu};
use candle_apex::{Generator, Linear, linear, linear_b};
use candle_core::{DType, Device, Module, Tensor, Var};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use std::collections::HashMap;

on_each_device!(
    random_groups_give_the_plain_sums,
    many_squares_give_the_plain_sums,
    a_gelu_on_many_squares_gives_the_plain_sums,
    few_rows_of_wide_layers_give_the_plain_sums,
    an_unused_result_gives_its_layer_no_gradient,
    a_shared_weight_accumulates_all_its_gradients,
    layers_that_do_not_fit_are_refused,
);

const NAMES: [&str; 3] = ["first", "second", "third"];

#[derive(Clone, Debug)]
struct Case {
    precision: Precision,
    is_mlp: bool,
    /// Makes an MLP one of the second and third layers alone.
    gelu: Option<Gelu>,
    /// Gives a gated MLP GELU in the place of SiLU.
    is_geglu: bool,
    rows: usize,
    /// The input's, and each layer's result's.
    widths: [usize; 4],
    biases: [bool; 3],
    frozen: [bool; 3],
    adapted: [bool; 3],
    rank: usize,
    dropout: f32,
    is_quantized: bool,
    trains_input: bool,
}

impl Case {
    /// Widths are mostly those that Hopper's kernel takes, on both sides of its tiles' edges.
    fn draw(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut pick = |choices: &[usize]| *choices.choose(&mut rng).unwrap();
        let rows = pick(&[1, 15, 64, 127, 129, 256, 300]);
        let mut widths = [(); 4].map(|()| pick(&[8, 24, 56, 64, 72, 128, 136, 256, 264, 21]));
        let rank = pick(&[3, 8, 16, 16, 72]);
        let precision = pick(&[0, 1, 1, 2, 2]);
        let is_mlp = rng.random_bool(0.6);
        let has_adapters = rng.random_bool(0.5);
        if is_mlp {
            widths[2] = widths[1];
        }
        Self {
            precision: [Precision::F32, Precision::Bf16, Precision::F16][precision],
            is_mlp,
            rows,
            widths,
            biases: rng.random(),
            frozen: [(); 3].map(|()| rng.random_bool(0.25)),
            adapted: [rng.random_bool(0.7), true, rng.random_bool(0.7)]
                .map(|is_on| is_on && has_adapters),
            rank,
            dropout: if rng.random_bool(0.4) { 0.25 } else { 0.0 },
            is_quantized: rng.random_bool(0.2),
            trains_input: rng.random_bool(0.8),
            gelu: [Some(Gelu::Tanh), Some(Gelu::Erf), None, None][rng.random_range(0..4)]
                .filter(|_| is_mlp),
            is_geglu: rng.random(),
        }
    }

    fn build(&self, vars: &MixedVarMap, device: &Device) -> Result<(Vec<Linear>, Option<Lora>)> {
        let frozen = self.frozen;
        vars.freeze(move |name| {
            (0..3).any(|index| frozen[index] && name == format!("{}.weight", NAMES[index]))
        });
        let layer = |index: usize| {
            let ins = self.widths[if self.is_mlp && index == 2 { 1 } else { 0 }];
            linear_b(
                ins,
                self.widths[index + 1],
                self.biases[index],
                vars.var_builder(device).pp(NAMES[index]),
            )
        };
        let layers = || (0..3).map(layer).collect::<candle_core::Result<Vec<_>>>();
        if !self.adapted.contains(&true) {
            return Ok((layers()?, None));
        }
        let targets = Vec::from_iter(
            (0..3)
                .filter(|&index| self.adapted[index])
                .map(|index| NAMES[index]),
        );
        let config = LoraConfig::new(self.rank, targets)
            .alpha(1.5 * self.rank as f64)
            .dropout(self.dropout);
        let (layers, lora) = Lora::build(config, vars, layers)?;
        for name in vars.names().iter().filter(|name| name.contains("lora_B")) {
            vars.set(
                name,
                &(random(vars.var(name)?.dims(), 1, DType::F32, device)? * 0.3)?,
            )?;
        }
        Ok((layers, Some(lora)))
    }

    fn ours(
        &self,
        layers: &[Linear],
        lora: Option<&Lora>,
        xs: &Tensor,
    ) -> candle_core::Result<Tensor> {
        lora.inspect(|lora| lora.train(&Generator::new(5)));
        let layers = [0, 1, 2].map(|index| &layers[index]);
        match (self.is_mlp, self.gelu) {
            (_, Some(gelu)) => Linear::forward_mlp([layers[1], layers[2]], xs, gelu),
            (true, _) if self.is_geglu => Linear::forward_geglu(layers, xs),
            (true, _) => Linear::forward_swiglu(layers, xs),
            _ => Tensor::fused_cat(&Linear::forward_all(layers, xs)?, 2),
        }
    }

    fn reference(
        &self,
        weights: &HashMap<String, Var>,
        xs: &Tensor,
    ) -> candle_core::Result<Tensor> {
        let generator = Generator::new(5);
        let layer = |index: usize, x: &Tensor| {
            let get = |part: &str| weights.get(&format!("{}.{part}", NAMES[index]));
            let mut y = x.matmul(&get("weight").unwrap().t()?)?;
            if let Some((a, b)) = get("lora_A.weight").zip(get("lora_B.weight")) {
                let kept = wide(&adapter_mask(x.dims2()?, self.dropout, &generator)?)?;
                y = (y + ((x * kept)?.matmul(&a.t()?)?.matmul(&b.t()?)? * 1.5)?)?;
            }
            get("bias").map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
        };
        let x = xs.squeeze(0)?;
        if let Some(gelu) = self.gelu {
            let hidden = layer(1, &x)?;
            let hidden = if gelu == Gelu::Tanh {
                hidden.gelu()
            } else {
                hidden.gelu_erf()
            }?;
            return layer(2, &hidden)?.unsqueeze(0);
        }
        let first = layer(0, &x)?;
        let second = layer(1, &x)?;
        match self.is_mlp {
            true if self.is_geglu => layer(2, &(first.gelu()? * second)?),
            true => layer(2, &(first.silu()? * second)?),
            false => Tensor::cat(&[first, second, layer(2, &x)?], 1),
        }?
        .unsqueeze(0)
    }

    fn check(&self, device: &Device) -> Result<()> {
        let is_quantized = self.is_quantized;
        let dtype = self.precision.dtype();
        let what = format!("{self:?}");
        let vars = MixedVarMap::new(self.precision)
            .quantize_nf4(move |name| is_quantized && name == "second.weight");
        let (layers, lora) = self.build(&vars, device)?;
        let input = random_var(&[1, self.rows, self.widths[0]], 2, dtype, device)?;
        let xs = if self.trains_input {
            input.as_tensor().clone()
        } else {
            input.as_detached_tensor()
        };
        let ys = self.ours(&layers, lora.as_ref(), &xs)?;
        assert_eq!(
            values(&no_grad(|| self.ours(&layers, lora.as_ref(), &xs))?),
            values(&ys),
            "{what}"
        );
        let dy = random(ys.dims(), 3, dtype, device)?;
        let grads = backward(&ys, &dy)?;

        let exact = |name: String| {
            Ok((
                name.clone(),
                Var::from_tensor(&wide(&vars.master(&name)?.to_dtype(dtype)?)?)?,
            ))
        };
        let weights = vars
            .names()
            .into_iter()
            .map(exact)
            .collect::<Result<HashMap<_, _>>>()?;
        let x = Var::from_tensor(&wide(&input)?)?;
        let expected = self.reference(&weights, &x)?;
        let share = match dtype {
            DType::F32 => 2e-5,
            DType::F16 => 3e-3,
            _ => 0.02,
        };
        assert_near(&ys, &expected, share, &what);
        let expected = (expected * wide(&dy)?)?.sum_all()?.backward()?;
        assert_eq!(grads.get(&input).is_some(), self.trains_input, "{what}");
        grads
            .get(&input)
            .inspect(|dx| assert_near(dx, grad(&expected, &x), share, &what));
        for (name, exact) in &weights {
            let index = NAMES
                .iter()
                .position(|layer| name.starts_with(layer))
                .unwrap();
            let is_trained = match name.split_once('.').unwrap().1 {
                "weight" => lora.is_none() && !self.frozen[index] && !(is_quantized && index == 1),
                "bias" => lora.is_none(),
                rest => rest.starts_with("lora_"),
            };
            let is_trained = is_trained && (index > 0 || self.gelu.is_none());
            let found = grads.get(vars.var(name)?.as_tensor());
            assert_eq!(found.is_some(), is_trained, "{name} of {what}");
            found.inspect(|found| {
                assert_near(
                    found,
                    grad(&expected, exact),
                    share,
                    &format!("{name} of {what}"),
                )
            });
        }
        Ok(())
    }
}

/// The factors by which an adapter's dropout multiplies its input, on the CPU. They are the result of
/// a layer that is only an adapter, whose two matrices are the identity.
pub fn adapter_mask(
    shape: (usize, usize),
    dropout: f32,
    generator: &Generator,
) -> candle_core::Result<Tensor> {
    let ones = Tensor::ones(shape, DType::F32, &Device::Cpu)?;
    if dropout == 0.0 {
        return Ok(ones);
    }
    let (_, width) = shape;
    let vars = MixedVarMap::new(Precision::F32);
    let config = LoraConfig::new(width, ["layer"]).dropout(dropout);
    let vb = vars.var_builder(&Device::Cpu).pp("layer");
    let (layer, lora) = Lora::build(config, &vars, || linear_b(width, width, false, vb))?;
    let identity = Tensor::eye(width, DType::F32, &Device::Cpu)?;
    vars.set("layer.weight", &identity.zeros_like()?)?;
    vars.set("layer.lora_A.weight", &identity)?;
    vars.set("layer.lora_B.weight", &identity)?;
    lora.train(generator);
    no_grad(|| layer.forward(&ones))
}

#[test]
fn an_adapters_dropout_drops_its_share_everywhere_and_independently() -> Result<()> {
    let generator = Generator::new(1);
    let dropped = || {
        adapter_mask((1000, 200), 0.05, &generator)?
            .eq(0.0)?
            .to_dtype(DType::F64)
    };
    let first = dropped()?;
    let mean = |tensor: &Tensor| tensor.mean_all()?.to_scalar::<f64>();
    // Each bound is about five standard deviations.
    assert!((mean(&first)? - 0.05).abs() < 0.0025);
    let by_column = values(&first.mean(0)?);
    assert!(by_column.iter().all(|share| (share - 0.05).abs() < 0.035));
    for other in [
        dropped()?,
        first.roll(1, 0)?,
        first.roll(1, 1)?,
        first.roll(64, 0)?,
    ] {
        assert!((mean(&(&first * other)?)? - 0.0025).abs() < 0.0006);
    }
    Ok(())
}

fn random_groups_give_the_plain_sums(device: &Device) -> Result<()> {
    seeds(if device.is_cpu() { 60 } else { 200 })
        .try_for_each(|seed| Case::draw(seed).check(device))
}

/// More than a GPU has multiprocessors, in more than one band, with an edge on every side.
fn sides_of_many_squares(device: &Device) -> (usize, usize) {
    if device.is_cpu() {
        (300, 520)
    } else {
        (2803, 3032)
    }
}

/// A GPU takes the first bias's gradient within the product that goes back through the GELU.
fn a_gelu_on_many_squares_gives_the_plain_sums(device: &Device) -> Result<()> {
    let (rows, wide) = sides_of_many_squares(device);
    for (gelu, widths) in [
        (Gelu::Tanh, [328, wide, wide, 72]),
        (Gelu::Erf, [72, wide, wide, 584]),
    ] {
        let case = Case {
            precision: Precision::Bf16,
            is_mlp: true,
            gelu: Some(gelu),
            rows,
            widths,
            biases: [true; 3],
            frozen: [false; 3],
            is_geglu: false,
            adapted: [false; 3],
            rank: 0,
            dropout: 0.0,
            is_quantized: false,
            trains_input: true,
        };
        case.check(device)?;
    }
    Ok(())
}

fn many_squares_give_the_plain_sums(device: &Device) -> Result<()> {
    let (rows, wide) = sides_of_many_squares(device);
    for (is_mlp, widths) in [
        (true, [328, wide, wide, 72]),
        (false, [200, wide - 512, 248, 256]),
        (false, [wide, 72, 64, 40]),
    ] {
        // A rank of 0 stands for no adapters.
        let adapters = [(0, 0.0), (16, 0.0), (16, 0.25), (8, 0.25), (40, 0.25)];
        for (index, (rank, dropout)) in adapters.into_iter().enumerate() {
            let case = Case {
                precision: Precision::Bf16,
                is_mlp,
                gelu: None,
                rows,
                widths,
                biases: [true, false, true],
                frozen: [false; 3],
                is_geglu: index % 3 == 1 || rank == 8,
                adapted: [rank != 0; 3],
                rank,
                dropout,
                is_quantized: false,
                trains_input: true,
            };
            case.check(device)?;
        }
    }
    Ok(())
}

/// The kernel for few rows then takes several steps, in blocks of both of its heights.
fn few_rows_of_wide_layers_give_the_plain_sums(device: &Device) -> Result<()> {
    for (rows, is_mlp, widths) in [
        (33, true, [1096, 1100, 1100, 40]),
        (64, true, [264, 1112, 1112, 72]),
        (17, false, [1096, 2100, 20, 136]),
        (3, false, [2056, 8, 72, 33]),
    ] {
        for rank in [0, 16] {
            let case = Case {
                precision: Precision::Bf16,
                is_mlp,
                gelu: None,
                rows,
                widths,
                biases: [true, false, true],
                frozen: [false; 3],
                is_geglu: rank == 0,
                adapted: [rank != 0, false, rank != 0],
                rank,
                dropout: 0.0,
                is_quantized: false,
                trains_input: true,
            };
            case.check(device)?;
        }
    }
    Ok(())
}

fn an_unused_result_gives_its_layer_no_gradient(device: &Device) -> Result<()> {
    let vb = MixedVarMap::new(Precision::Bf16).var_builder(device);
    let [used, unused] = [
        linear(16, 24, vb.pp("used"))?,
        linear(16, 8, vb.pp("unused"))?,
    ];
    let xs = random_var(&[9, 16], 1, DType::BF16, device)?;
    let dy = random(&[9, 24], 2, DType::BF16, device)?;
    let [_, ys] = Linear::forward_all([&unused, &used], &xs)?;
    let grads = backward(&ys, &dy)?;
    let expected = backward(&used.forward(&xs)?, &dy)?;
    assert!(grads.get(unused.weight()).is_none() && grads.get(unused.bias().unwrap()).is_none());
    for var in [xs.as_tensor(), used.weight()] {
        assert_near(grad(&grads, var), grad(&expected, var), 0.01, "a gradient");
    }

    let none = xs.narrow(0, 0, 0)?;
    assert_eq!(
        Linear::forward_all([&unused, &used], &none)?.map(|ys| ys.dims().to_vec()),
        [[0, 8], [0, 24]]
    );
    let ys = Linear::forward_swiglu([&used, &used, &linear(24, 8, vb.pp("down"))?], &none)?;
    assert!(
        values(grad(&backward(&ys, &ys)?, used.weight()))
            .iter()
            .all(|&value| value == 0.0)
    );
    Ok(())
}

fn a_shared_weight_accumulates_all_its_gradients(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let layer = linear(16, 16, vars.var_builder(device))?;
    let xs = random(&[9, 16], 1, DType::F32, device)?;
    let mut sums = GradAccumulator::new(vars.all_vars());
    for _ in 0..2 {
        sums.backward(&Linear::forward_swiglu([&layer; 3], &xs)?.sum_all()?, 0.5)?;
    }
    let hidden = layer.forward(&xs)?;
    let sums = sums.take();
    let expected = layer
        .forward(&(hidden.silu()? * hidden)?)?
        .sum_all()?
        .backward()?;
    vars.all_vars()
        .iter()
        .for_each(|var| assert_near(grad(&sums, var), grad(&expected, var), 1e-5, "a sum"));
    Ok(())
}

fn layers_that_do_not_fit_are_refused(device: &Device) -> Result<()> {
    let vb = MixedVarMap::new(Precision::F32).var_builder(device);
    let [a, b, c] = [
        linear(4, 8, vb.pp("a"))?,
        linear(4, 6, vb.pp("b"))?,
        linear(8, 4, vb.pp("c"))?,
    ];
    let xs = Tensor::zeros((2, 4), DType::F32, device)?;
    assert_error(Linear::forward_all([&a, &c], &xs), &["[4, 8]", "[2, 4]"]);
    assert_error(
        Linear::forward_swiglu([&a, &b, &c], &xs),
        &["up's weight", "[6, 4]", "[8, 4]"],
    );
    assert_error(
        Linear::forward_swiglu([&b, &b, &c], &xs),
        &["down's weight", "[4, 8]", "[out, 6]"],
    );
    assert_error(
        Linear::forward_mlp([&b, &c], &xs, Gelu::Erf),
        &["down's weight", "[4, 8]", "[out, 6]"],
    );
    let half = linear(8, 4, vb.pp("half").to_dtype(DType::F16))?;
    assert_error(
        Linear::forward_swiglu([&a, &a, &half], &xs),
        &["f16", "f32"],
    );
    Ok(())
}
