//! Making inputs and comparing results.

use anyhow::Result;
use candle_apex::Linear;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision, ScalerConfig};
use candle_apex::models::Gpt2Config;
use candle_apex::optim::FusedOptimizer;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// A vector, rounded to `dtype` on the host.
pub fn tensor(values: &[f64], dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(Tensor::new(values, &Device::Cpu)?
        .to_dtype(dtype)?
        .to_device(device)?)
}

pub fn var(values: &[f64], dtype: DType, device: &Device) -> Result<Var> {
    Ok(Var::from_tensor(&tensor(values, dtype, device)?)?)
}

/// Seeded values between −1 and 1.
pub fn noise(len: usize, seed: u64) -> Vec<f64> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

pub fn random(shape: &[usize], seed: u64, dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(tensor(&noise(shape.iter().product(), seed), dtype, device)?.reshape(shape)?)
}

pub fn random_var(shape: &[usize], seed: u64, dtype: DType, device: &Device) -> Result<Var> {
    Ok(Var::from_tensor(&random(shape, seed, dtype, device)?)?)
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    if tensor.elem_count() == 0 {
        return Vec::new();
    }
    let read = || {
        tensor
            .to_device(&Device::Cpu)?
            .to_dtype(DType::F64)?
            .flatten_all()?
            .to_vec1()
    };
    read().expect("reading a tensor")
}

pub fn store<'a>(pairs: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut grads = GradStore::default();
    for (var, grad) in pairs {
        grads.insert(var, grad);
    }
    grads
}

/// A store with one gradient, in the variable's dtype.
pub fn grad_of(var: &Var, grad: &[f64]) -> Result<GradStore> {
    Ok(store([(
        var,
        tensor(grad, var.dtype(), var.device())?.reshape(var.shape())?,
    )]))
}

#[track_caller]
pub fn grad<'a>(grads: &'a GradStore, var: &Tensor) -> &'a Tensor {
    grads.get(var).expect("a gradient")
}

pub fn master(optimizer: &dyn FusedOptimizer, var: &Var) -> Vec<f64> {
    values(
        &optimizer
            .param_state(var)
            .expect("a parameter's state")
            .master,
    )
}

/// A parameter's step count, weight, master and moments in one list.
pub fn whole_state(optimizer: &dyn FusedOptimizer, var: &Var) -> Vec<f64> {
    let state = optimizer.param_state(var).expect("a parameter's state");
    let tensors = [var.as_tensor(), &state.master]
        .into_iter()
        .chain(state.moments.values());
    tensors
        .flat_map(values)
        .chain([state.steps as f64])
        .collect()
}

/// The relative and absolute error allowed in a result of `dtype`.
pub fn tolerance(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::BF16 => (1.6e-2, 1e-5),
        DType::F16 => (1e-3, 1e-5),
        _ => (1.3e-6, 1e-5),
    }
}

#[track_caller]
pub fn assert_within(
    actual: &[f64],
    expected: &[f64],
    (relative, absolute): (f64, f64),
    what: &str,
) {
    assert_eq!(actual.len(), expected.len(), "{what}: lengths");
    for (i, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let close = (actual - expected).abs() <= absolute + relative * expected.abs();
        assert!(close, "{what}: element {i} is {actual}, not {expected}");
    }
}

#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &[f64], what: &str) {
    assert_within(&values(actual), expected, tolerance(actual.dtype()), what);
}

/// For values worked out by hand: a few roundings of f32, and no absolute slack to hide in.
#[track_caller]
pub fn assert_exact(actual: &[f64], expected: &[f64]) {
    assert_within(actual, expected, (1.3e-6, 0.0), "value");
}

/// The result must be an error whose message has all of `words`.
#[track_caller]
pub fn assert_error<T>(result: Result<T, impl std::fmt::Display>, words: &[&str]) {
    let Err(error) = result else {
        panic!("expected an error with {words:?}")
    };
    let message = error.to_string();
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}

/// A scaler that leaves the loss as it is.
pub fn unscaled(device: &Device) -> Result<LossScaler> {
    Ok(LossScaler::new(ScalerConfig::off(), device)?)
}

/// Another stream of the same GPU, or the CPU again.
pub fn sibling(device: &Device) -> Result<Device> {
    Ok(candle_apex::device::open(&candle_apex::device::name(
        device,
    ))?)
}

/// For 32 tokens, in sequences of up to 8.
pub const fn tiny_gpt(width: usize, layers: usize) -> Gpt2Config {
    let mut config = Gpt2Config::TINY;
    (config.vocabulary, config.context, config.heads) = (32, 8, 2);
    (config.width, config.layers) = (width, layers);
    config
}

pub fn one(value: f64, dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(tensor(&[value], dtype, device)?.reshape((1, 1))?)
}

/// A map with a 1×1 layer `name` of this weight and no bias.
pub fn scalar_model(name: &str, weight: f64, device: &Device) -> Result<(MixedVarMap, Linear)> {
    let vars = MixedVarMap::new(Precision::F32);
    let weight =
        vars.var_builder(device)
            .get_with_hints((1, 1), name, candle_nn::Init::Const(weight))?;
    Ok((vars, Linear::new(weight, None)))
}

/// How many random cases a test tries. `FUZZ_CASES` raises it.
pub fn cases(usual: usize) -> usize {
    std::env::var("FUZZ_CASES").map_or(usual, |cases| {
        cases.parse().expect("FUZZ_CASES is a number")
    })
}

/// A seed for each of those cases.
pub fn seeds(usual: usize) -> std::ops::Range<u64> {
    0..cases(usual) as u64
}

/// The generator was made from `seed`, and must have made this many draws.
#[track_caller]
pub fn assert_draws(generator: &candle_apex::Generator, seed: u64, draws: usize) {
    let fresh = candle_apex::Generator::new(seed);
    assert_eq!(
        std::iter::repeat_with(|| fresh.next_u64()).nth(draws),
        Some(generator.next_u64()),
        "{draws} draws"
    );
}
