// Activations and their row_stats. Each takes one exponential, which keeps them bound by memory.
#pragma once
#include "pack.cuh"

// The codes of `gelu_code` in src/kernels/cuda/pointwise.rs.
enum Gelu : u32 { NO_GELU, GELU_TANH, GELU_ERF };

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

// GELU is x times this gate. (1 + tanh u) / 2 is the sigmoid of 2u.
__device__ __forceinline__ float gelu_gate(Gelu kind, float x) {
  if (kind == GELU_ERF) return 0.5f + 0.5f * erff(x * 0.70710678f);
  return sigmoid(x * fmaf(0.07135481627f, x * x, 1.5957691216f));
}

__device__ __forceinline__ float gelu_slope(Gelu kind, float x) {
  // Past 20 the slope is 0 or 1, and a cube that overflowed would make it NaN. A NaN stays one.
  x = x > 20 ? 20 : x < -20 ? -20 : x;
  const float gate = gelu_gate(kind, x);
  if (kind == GELU_ERF) return fmaf(x * 0.39894228f, fast_exp(-0.5f * x * x), gate);
  return fmaf(x * gate * (1 - gate), fmaf(0.21406444882f, x * x, 1.5957691216f), gate);
}
