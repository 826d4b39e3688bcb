// Activations and their derivatives. Each takes one exponential, which keeps them bound by memory.
#pragma once
#include "runtime/pack.cuh"

// The codes of `gelu_code` in src/kernels/elementwise/pointwise/cuda.rs.
enum Gelu : u32 { NO_GELU, GELU_TANH, GELU_ERF };

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

// GELU is x times this gate. In the tanh form the gate is (1 + tanh u) / 2, the sigmoid of 2u.
__device__ __forceinline__ float gelu_gate(Gelu kind, float x) {
  if (kind == GELU_ERF) return 0.5f + 0.5f * erff(x * 0.70710678f);
  return sigmoid(x * fmaf(0.07135481627f, x * x, 1.5957691216f));
}

// Past ±20 the gate and the slope are 0 or 1, and a cube that overflowed would make the slope NaN.
// A NaN passes through.
__device__ __forceinline__ float gelu_clamp(float x) {
  return fabsf(x) > 20 ? copysignf(20, x) : x;
}

// GELU's derivative at a clamped x, whose gate is known.
__device__ __forceinline__ float gelu_slope(Gelu kind, float x, float gate) {
  if (kind == GELU_ERF) return fmaf(x * 0.39894228f, fast_exp(-0.5f * x * x), gate);
  return fmaf(x * gate * (1 - gate), fmaf(0.21406444882f, x * x, 1.5957691216f), gate);
}

__device__ __forceinline__ float gelu_slope(Gelu kind, float x) {
  x = gelu_clamp(x);
  return gelu_slope(kind, x, gelu_gate(kind, x));
}

// activation(gate) · up, and its gradients. The activation is SiLU, or GELU in its tanh form.
template <bool IS_GELU>
struct Glu {
  const float gate;
  const float up;
  const float s;  // The activation is the gate times this.

  __device__ __forceinline__ Glu(float gate, float up)
      : gate(gate), up(up), s(IS_GELU ? gelu_gate(GELU_TANH, gate) : sigmoid(gate)) {}
  __device__ __forceinline__ float value() const { return gate * s * up; }
  __device__ __forceinline__ float dgate(float dy) const {
    if constexpr (IS_GELU) return dy * up * gelu_slope(GELU_TANH, gelu_clamp(gate), s);
    return dy * up * s * fmaf(gate, 1 - s, 1);
  }
  __device__ __forceinline__ float dup(float dy) const { return dy * (gate * s); }
};

using Swiglu = Glu<false>;
using Geglu = Glu<true>;

// The codes of `ActivationArgs` in src/kernels/elementwise/pointwise/cuda.rs.
enum ActivationKind : u32 { IDENTITY, RELU, SILU, SIGMOID, TANH };

// An activation that is chosen at run time. Each passes a NaN on, so that an overflow still reaches
// the loss scaler's check.
struct Activation {
  u32 kind;
  float slope;  // ReLU's slope below zero.

  // A slope of 0 gives 0 even for an infinity.
  __device__ __forceinline__ float leak(float value) const {
    return slope == 0 ? 0 : value * slope;
  }

  __device__ __forceinline__ float forward(float x) const {
    if (kind == RELU) return x < 0 ? leak(x) : x;
    if (kind == SILU) return x * sigmoid(x);
    if (kind == SIGMOID) return sigmoid(x);
    return kind == TANH ? tanhf(x) : x;
  }

  __device__ __forceinline__ float backward(float x, float dy) const {
    if (kind == IDENTITY) return dy;
    if (kind == RELU) return x <= 0 ? leak(dy) : dy;
    // The derivatives of sigmoid and tanh are even, and at -|x| the term 1 - s loses no digits.
    const float s = sigmoid(kind == SILU ? x : kind == TANH ? -2 * fabsf(x) : -fabsf(x));
    return dy * s * (kind == SILU ? fmaf(x, 1 - s, 1) : kind == TANH ? 4 * (1 - s) : 1 - s);
  }
};

// Calls `body` with a copy of the activation whose kind the compiler knows, which takes the
// branches out of the loops within. That multiplies the code, so a caller turns it off with
// `WORTH_IT` where speed matters less.
template <bool WORTH_IT = true, class Body>
__device__ __forceinline__ void with_known_kind(const Activation& activation, Body body) {
  if constexpr (!WORTH_IT) body(activation);
  else if (activation.kind == IDENTITY) body(Activation{IDENTITY, 0});
  else if (activation.kind == RELU && activation.slope == 0) body(Activation{RELU, 0});
  else if (activation.kind == SILU) body(Activation{SILU, 0});
  else body(activation);
}
