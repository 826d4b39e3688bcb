//! Finds out which weights a constructor takes from its builder.

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use std::sync::{Mutex, PoisonError};

/// Runs `build` with a builder like `vb`, and also returns each tensor that it was handed.
pub fn recording_weights<M>(
    vb: &VarBuilder,
    build: impl FnOnce(&VarBuilder) -> Result<M>,
) -> Result<(M, Vec<Tensor>)> {
    let weights = Mutex::default();
    let recorder = Recorder {
        inner: vb.clone(),
        weights: &weights,
    };
    let recording_vb =
        VarBuilder::from_backend(Box::new(recorder), vb.dtype(), vb.device().clone());
    let model = build(&recording_vb)?;
    drop(recording_vb);
    let weights = weights.into_inner().unwrap_or_else(PoisonError::into_inner);
    Ok((model, weights))
}

struct Recorder<'a> {
    inner: VarBuilder<'a>,
    weights: &'a Mutex<Vec<Tensor>>,
}

impl Recorder<'_> {
    fn record(&self, weight: Tensor) -> Tensor {
        let mut weights = self.weights.lock().unwrap_or_else(PoisonError::into_inner);
        weights.push(weight.clone());
        weight
    }
}

impl SimpleBackend for Recorder<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let inner = self.inner.clone().set_device(device.clone());
        Ok(self.record(inner.get_with_hints_dtype(shape, name, init, dtype)?))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let inner = self.inner.clone().set_device(device.clone());
        Ok(self.record(inner.get_unchecked_dtype(name, dtype)?))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.inner.contains_tensor(name)
    }
}
