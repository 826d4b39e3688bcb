// The formulas of the broadcasting kernels. src/kernels/layout/broadcast/formula.rs has the
// same list, and explains each.
#pragma once
#include "runtime/pack.cuh"

enum Formula : u32 {
  COPY,
  AFFINE,
  CLAMP,
  SOFTPLUS,
  SQUARE,
  ADD,
  SUB,
  MUL,
  DIV,
  CLAMP_GRAD,
  SOFTPLUS_GRAD,
  SHIFTED_EXP,
  LOG_PLUS,
  SQUARED_DIFFERENCE,
  EQUALS,
  MUL_ADD,
  DIVISOR_GRAD,
  SCALED_SHIFTED_EXP,
  SCALED_DIFFERENCE,
  LOG_SOFTMAX,
  WHERE_EQUAL,
  LOG_SOFTMAX_GRAD,
  DIFFERENCE_OF_PRODUCTS,
};

__device__ __forceinline__ float shifted_exp(float x, float largest) {
  return fast_exp(isinf(largest) ? x : x - largest);
}

__device__ __forceinline__ bool is_same(float a, float b) { return a == b || (a != a && b != b); }

// Replaces the first of K operands, each of N elements, by the formula's values.
template <int K, int N>
__device__ __forceinline__ void evaluate(Formula formula, float p, float q, float (&values)[K][N]) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[0][i] = function(values[0][i], values[1 % K][i], values[2 % K][i], values[3 % K][i]);
    }
  };
#define CASE(name, value) \
  if (formula == name) return apply([=](float a, float b, float c, float d) { return value; })
  if constexpr (K == 1) {
    CASE(AFFINE, fmaf(a, p, q));
    CASE(CLAMP, a < p ? p : a > q ? q : a);
    CASE(SOFTPLUS, (a < 0 ? 0 : a) + log1pf(fast_exp(-fabsf(a))));
    CASE(SQUARE, a * a);
  } else if constexpr (K == 2) {
    CASE(ADD, a + b);
    CASE(SUB, a - b);
    CASE(MUL, a * b);
    CASE(DIV, a / b);
    CASE(CLAMP_GRAD, b >= p && b <= q ? a : 0);
    CASE(SOFTPLUS_GRAD, a / (1 + fast_exp(-b)));
    CASE(SHIFTED_EXP, shifted_exp(a, b));
    CASE(LOG_PLUS, logf(a) + b);
    CASE(SQUARED_DIFFERENCE, (a - b) * (a - b));
    CASE(EQUALS, is_same(a, b) ? 1.0f : 0.0f);
  } else if constexpr (K == 3) {
    CASE(MUL_ADD, fmaf(a, b, c));
    CASE(DIVISOR_GRAD, -a * (b / c) / c);
    CASE(SCALED_SHIFTED_EXP, shifted_exp(a, b) * c);
    CASE(SCALED_DIFFERENCE, (a - b) * c * p);
    CASE(LOG_SOFTMAX, a - b - c);
    CASE(WHERE_EQUAL, is_same(a, b) ? c : 0);
  } else {
    CASE(LOG_SOFTMAX_GRAD, d - shifted_exp(a, b) * c);
    CASE(DIFFERENCE_OF_PRODUCTS, a * b - c * d);
  }
#undef CASE
}
