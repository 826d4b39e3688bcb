//! Products for mixtures of experts. They are candle's, and have no backward.

use super::no_backward::refuse_gradients;
use candle_core::quantized::QTensor;
use candle_core::{DType, Result, Tensor};

const INSTEAD: &str = "moe::Experts";

/// candle's `moe_gemm`. A tensor that wants a gradient is an error.
pub fn moe_gemm(
    input: &Tensor,
    weights: &Tensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
) -> Result<Tensor> {
    let mut inputs = vec![input, weights];
    inputs.extend(topk_weights);
    refuse_gradients("moe_gemm", INSTEAD, &inputs)?;
    candle_nn::moe::moe_gemm(
        input,
        weights,
        topk_weights,
        sorted_token_ids,
        experts_ids,
        topk,
        is_prefill,
    )
}

/// candle's `moe_gemm_gguf`. A tensor that wants a gradient is an error.
#[expect(clippy::too_many_arguments, reason = "candle's signature")]
pub fn moe_gemm_gguf(
    input: &Tensor,
    weights: &QTensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
    dtype: DType,
) -> Result<Tensor> {
    let mut inputs = vec![input];
    inputs.extend(topk_weights);
    refuse_gradients("moe_gemm_gguf", INSTEAD, &inputs)?;
    candle_nn::moe::moe_gemm_gguf(
        input,
        weights,
        topk_weights,
        sorted_token_ids,
        experts_ids,
        topk,
        is_prefill,
        dtype,
    )
}
