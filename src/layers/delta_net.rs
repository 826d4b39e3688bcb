//! Gated DeltaNet, the recurrent layer of Qwen3.5.

use super::linear::Linear;
use crate::ops::{self, Fused, GatedDeltaRule, Norm, causal_conv_silu};
use candle_core::{DType, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

/// No real layer has a larger size, so one above this is a mistake.
const MAX_SIZE: usize = 1 << 16;
/// What is added to a query's or a key's squared length before it is scaled to length 1.
const LENGTH_EPS: f64 = 1e-6;

/// The sizes of a [`GatedDeltaNet`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedDeltaNetConfig {
    /// The width of the input and of the result.
    pub width: usize,
    /// The number of heads of the queries and keys. It must divide `value_heads`.
    pub key_heads: usize,
    /// The size of a query's or a key's head.
    pub key_size: usize,
    /// The number of value heads, each with a state.
    pub value_heads: usize,
    /// The size of a value's head.
    pub value_size: usize,
    /// The number of tokens that the convolution reads.
    pub conv_taps: usize,
    /// The epsilon of the result's norm.
    pub norm_eps: f64,
}

impl GatedDeltaNetConfig {
    /// A layer of this `width` with Qwen3.5's defaults: 16 key heads and 32 value heads of 128.
    pub fn new(width: usize) -> Self {
        Self {
            width,
            key_heads: 16,
            key_size: 128,
            value_heads: 32,
            value_size: 128,
            conv_taps: 4,
            norm_eps: 1e-6,
        }
    }

    setters! {
        /// The number of heads of the queries and keys. It must divide `value_heads`.
        key_heads: usize,
        /// The size of a query's or a key's head.
        key_size: usize,
        /// The number of value heads, each with a state.
        value_heads: usize,
        /// The size of a value's head.
        value_size: usize,
        /// The number of tokens that the convolution reads.
        conv_taps: usize,
        /// The epsilon of the result's norm.
        norm_eps: f64,
    }

    fn check(&self) -> Result<()> {
        for (name, size) in [
            ("width", self.width),
            ("key_heads", self.key_heads),
            ("key_size", self.key_size),
            ("value_heads", self.value_heads),
            ("value_size", self.value_size),
            ("conv_taps", self.conv_taps),
        ] {
            if !(1..=MAX_SIZE).contains(&size) {
                bail!("GatedDeltaNetConfig: {name} is {size}; it must be from 1 to {MAX_SIZE}");
            }
        }
        if !self.value_heads.is_multiple_of(self.key_heads) {
            bail!(
                "GatedDeltaNetConfig: value_heads is {}; it must be a multiple of the {} key_heads",
                self.value_heads,
                self.key_heads
            );
        }
        Ok(())
    }

    fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }
}

/// A layer that mixes tokens by the [gated delta rule](GatedDeltaRule), in time and memory that grow
/// linearly with the row. Its tensors have the names of Qwen3.5's `linear_attn` in transformers.
///
/// ```
/// use candle_apex::{GatedDeltaNet, GatedDeltaNetConfig};
/// # use candle_core::{DType, Device, Module, Tensor};
/// # let vb = candle_apex::amp::MixedVarMap::new(candle_apex::amp::Precision::F32).var_builder(&Device::Cpu);
/// # let xs = Tensor::ones((2, 5, 32), DType::F32, &Device::Cpu)?;
///
/// let config = GatedDeltaNetConfig::new(32).key_heads(1).value_heads(2);
/// let layer = GatedDeltaNet::new(config, vb)?;
/// assert_eq!(layer.forward(&xs)?.dims(), [2, 5, 32]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GatedDeltaNet {
    config: GatedDeltaNetConfig,
    qkv: Linear,
    output_gate: Linear,
    beta: Linear,
    decay: Linear,
    conv_weight: Tensor,
    /// The logarithm of each head's rate of decay.
    log_rate: Tensor,
    decay_bias: Tensor,
    /// The inverse root of a key's size, for each of its elements.
    unit_length_weight: Tensor,
    norm_weight: Tensor,
    output: Linear,
}

impl GatedDeltaNet {
    /// Builds the layer with the weights of `vb`.
    pub fn new(config: GatedDeltaNetConfig, vb: VarBuilder) -> Result<Self> {
        config.check()?;
        let heads = config.value_heads;
        let channels = 2 * config.key_width() + config.value_width();
        let normal = Init::Randn {
            mean: 0.0,
            stdev: 0.02,
        };
        let linear = |inputs: usize, outputs: usize, name: &str| -> Result<Linear> {
            let weight = vb
                .pp(name)
                .get_with_hints((outputs, inputs), "weight", normal)?;
            Ok(Linear::new(weight, None))
        };
        let conv_shape = (channels, 1, config.conv_taps);
        // Pretrained files have these few numbers in f32, and the decay is sensitive to them.
        let exact = vb.to_dtype(DType::F32);
        let log_rates = Init::Uniform {
            lo: 0.0,
            up: 16f64.ln(),
        };
        Ok(Self {
            config,
            qkv: linear(config.width, channels, "in_proj_qkv")?,
            output_gate: linear(config.width, config.value_width(), "in_proj_z")?,
            beta: linear(config.width, heads, "in_proj_b")?,
            decay: linear(config.width, heads, "in_proj_a")?,
            conv_weight: vb.get_with_hints(conv_shape, "conv1d.weight", normal)?,
            log_rate: exact.get_with_hints(heads, "A_log", log_rates)?,
            decay_bias: exact.get_with_hints(heads, "dt_bias", Init::Const(1.0))?,
            unit_length_weight: Tensor::full(
                (config.key_size as f32).sqrt().recip(),
                config.key_size,
                vb.device(),
            )?,
            norm_weight: exact.get_with_hints(
                config.value_size,
                "norm.weight",
                Init::Const(1.0),
            )?,
            output: linear(config.value_width(), config.width, "out_proj")?,
        })
    }

    /// Mixes `xs`, `[batch, time, width]`. With the ids of packed `documents`, each document's result
    /// is the one that it has alone.
    ///
    /// It also returns the state after the last token. Give that back as `state` to continue the
    /// rows, or give an empty list to start them.
    pub fn forward_from(
        &self,
        xs: &Tensor,
        documents: Option<&Tensor>,
        state: &[Tensor],
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let config = &self.config;
        let &[batch, time, _] = xs.dims() else {
            bail!(
                "GatedDeltaNet: the input has shape {:?}; it must be [batch, time, width]",
                xs.dims()
            );
        };
        let mut rule = GatedDeltaRule::new();
        if let Some(ids) = documents {
            rule = rule.documents(ids);
        }
        let history = match state {
            [] => None,
            [history, matrices] => {
                rule = rule.state(matrices);
                Some(history)
            }
            _ => bail!("GatedDeltaNet: the state must be empty, or what an earlier call returned"),
        };

        let [qkv, output_gate] = Linear::forward_all([&self.qkv, &self.output_gate], xs)?;
        let [beta, decay] = Linear::forward_all([&self.beta, &self.decay], xs)?;
        let widths = [config.key_width(), config.key_width(), config.value_width()];
        let (qkv, history) = causal_conv_silu(&qkv, &self.conv_weight, widths, history, documents)?;

        let key_shape = (batch, time, config.key_heads, config.key_size);
        let value_shape = (batch, time, config.value_heads, config.value_size);
        let q = self.unit_length(&qkv[0].reshape(key_shape)?)?;
        let k = self.unit_length(&qkv[1].reshape(key_shape)?)?;
        let v = qkv[2].reshape(value_shape)?;
        let beta = beta.fused_to_dtype(DType::F32)?.fused_sigmoid()?;
        let (mixed, matrices) = rule.forward(&q, &k, &v, &self.log_decay(&decay)?, &beta)?;

        let norm = Norm::rms(config.norm_eps).affine(&self.norm_weight, None);
        let mixed = norm.forward(&mixed)?.reshape(output_gate.shape())?;
        let gated = ops::silu_mul(&output_gate, &mixed)?;
        Ok((self.output.forward(&gated)?, vec![history, matrices]))
    }

    /// Scales each head to a length of 1. That is an RMS norm with a constant weight.
    fn unit_length(&self, xs: &Tensor) -> Result<Tensor> {
        let size = self.config.key_size as f64;
        let norm = Norm::rms(LENGTH_EPS / size).affine(&self.unit_length_weight, None);
        norm.forward(xs)
    }

    /// `−exp(A_log) · softplus(projection + dt_bias)`.
    fn log_decay(&self, projection: &Tensor) -> Result<Tensor> {
        let biased = projection
            .fused_to_dtype(DType::F32)?
            .fused_add(&self.decay_bias)?;
        let rate = self.log_rate.fused_exp()?.fused_affine(-1.0, 0.0)?;
        biased.fused_softplus()?.fused_mul(&rate)
    }
}

impl Module for GatedDeltaNet {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let (ys, _) = self.forward_from(xs, None, &[])?;
        Ok(ys)
    }
}
