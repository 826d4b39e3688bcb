//! LayerNorm and RMSNorm.

use crate::ops::Norm;
use candle_core::{Module, Result, Tensor};
use candle_nn::{LayerNormConfig, VarBuilder};

/// `candle_nn::LayerNorm`, fused and with a backward. For a norm with no weight, see [`Norm`].
#[derive(Clone, Debug)]
pub struct LayerNorm(candle_nn::LayerNorm);

impl LayerNorm {
    /// A norm with a weight and a bias of shape `[width]`, in the input's dtype or in f32.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new(weight, bias, eps))
    }

    /// A norm with a weight only.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new_no_bias(weight, eps))
    }

    /// A norm with a weight only, which does not take the mean away.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::rms_norm(weight, eps))
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// Whether the mean is taken away.
    pub fn remove_mean(&self) -> bool {
        self.0.remove_mean()
    }

    /// Returns `(norm(xs + residual), xs + residual)` from one pass.
    pub fn forward_residual(&self, xs: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        self.op().forward_residual(xs, residual)
    }

    /// The layer as an op, which has more options.
    pub fn op(&self) -> Norm {
        let norm = if self.remove_mean() {
            Norm::layer(self.eps())
        } else {
            Norm::rms(self.eps())
        };
        norm.affine(self.weight(), self.bias())
    }
}

impl Module for LayerNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.op().forward(xs)
    }
}

/// A [`LayerNorm`] with the tensors `weight` and `bias`. As in candle, `affine: false` drops only
/// the bias.
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(LayerNorm)
}

/// A [`LayerNorm`] with only the tensor `weight`.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(LayerNorm)
}

/// `candle_nn::RmsNorm`, fused and with a backward.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// A norm with a weight of shape `[width]`, in the input's dtype or in f32.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// The same norm as a [`LayerNorm`] that does not take the mean away.
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The layer as an op, which has more options.
    pub fn op(&self) -> Norm {
        self.0.op()
    }

    /// The same as `forward`. candle needs this method because its `forward` has no backward.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }

    /// Returns `(norm(xs + residual), xs + residual)` from one pass.
    pub fn forward_residual(&self, xs: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        self.0.forward_residual(xs, residual)
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.0.forward(xs)
    }
}

/// An [`RmsNorm`] with the tensor `weight`.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    let stock = candle_nn::rms_norm(size, eps, vb)?;
    Ok(RmsNorm(LayerNorm(stock.into_inner())))
}
