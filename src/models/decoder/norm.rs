//! A decoder's RMSNorm.

use super::config::{DecoderConfig, NormWeight};
use crate::ops::{self, Fused};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

pub struct Norm {
    weight: Tensor,
    form: NormWeight,
    eps: f64,
}

impl Norm {
    pub fn new(config: &DecoderConfig, width: usize, vb: VarBuilder) -> Result<Self> {
        let initial = match config.norm_weight {
            NormWeight::Plain => 1.0,
            NormWeight::OnePlus => 0.0,
        };
        Ok(Self {
            weight: vb.get_with_hints(width, "weight", Init::Const(initial))?,
            form: config.norm_weight,
            eps: config.sizes.norm_eps,
        })
    }

    pub fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.op()?.forward(xs)
    }

    /// Normalizes each run of `xs`, `[batch, time, width]`, that is as wide as the norm.
    pub fn forward_runs(&self, xs: &Tensor) -> Result<Tensor> {
        normalize_runs(&self.op()?, xs, self.weight.dim(0)?)
    }

    pub fn op(&self) -> Result<ops::Norm> {
        let factor = match self.form {
            NormWeight::Plain => self.weight.clone(),
            NormWeight::OnePlus => {
                // In half precision, the sum would lose most bits of a small weight.
                let wide = self.weight.fused_to_dtype(DType::F32)?;
                wide.fused_affine(1.0, 1.0)?
            }
        };
        Ok(ops::Norm::rms(self.eps).affine(&factor, None))
    }
}

/// Applies `norm` to each run of `size` elements of `xs`, `[batch, time, width]`, such as each head.
pub fn normalize_runs(norm: &ops::Norm, xs: &Tensor, size: usize) -> Result<Tensor> {
    let (batch, time, width) = xs.dims3()?;
    let by_run = xs.reshape((batch, time, width / size, size))?;
    norm.forward(&by_run)?.reshape(xs.shape())
}
