//! A parameter as its model sees it, whatever form it is kept in.

use super::Parameter;
use super::adapted::{self, Adapter, Quantized};
use crate::kernels::device::copy_to;
use crate::kernels::matmul::Product;
use candle_core::{DType, Device, Result, Tensor};

impl Parameter {
    /// A tensor of the shape and dtype that the model asked for.
    pub fn like(&self) -> &Tensor {
        self.adapted.as_ref().map_or(self.var.as_tensor(), |adapted| &adapted.handed)
    }

    pub fn quantized(&self) -> Option<&Quantized> {
        self.adapted.as_ref()?.quantized.as_ref()
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapted.as_ref()?.adapter.as_ref()
    }

    /// A copy in f32, without any adapter.
    pub fn value(&self) -> Result<Tensor> {
        match self.adapted.as_ref().filter(|adapted| adapted.quantized.is_some()) {
            Some(adapted) => adapted.base(DType::F32),
            None => self.exact_value(),
        }
    }

    /// The same on the host, with any adapter added.
    pub fn merged_value(&self) -> Result<Tensor> {
        let value = self.value()?.to_device(&Device::Cpu)?;
        if let Some(Adapter { a, b, rules }) = self.adapter() {
            let a = (a.exact_value()?.to_device(&Device::Cpu)? * rules.scale)?;
            let b = b.exact_value()?.to_device(&Device::Cpu)?;
            Product { a: &b, b: &a, bias: None, accumulate: true, out: &value }.run()?;
        }
        Ok(value)
    }

    /// Refuses floats on the host that NF4 cannot hold.
    pub fn check_quantizable(&self, value: &Tensor) -> Result<()> {
        adapted::quantize(&self.name, value).map(drop)
    }

    /// From a dense tensor on any device: floats of at most 32 bits, or for integers their own dtype.
    pub fn set_value(&self, value: &Tensor) -> Result<()> {
        let device = self.var.device();
        let Some(Quantized { absmax, .. }) = self.quantized() else {
            return self.set(&copy_to(value, device)?);
        };
        let quantized = adapted::quantize(&self.name, &copy_to(value, device)?)?;
        self.set(&quantized.codes)?;
        absmax.set(&quantized.absmax)
    }
}
