// The steps between and after a mixture's products, which work row by row.
#include "elementwise/activation.cuh"
#include "reduce/reduce.cuh"

constexpr u32 THREADS = 256;

struct SumArgs {
  // [tokens · picks][width]
  const void* values;
  // The row of each pick.
  const u32* rows;
  // [tokens][width]
  void* sums;
  u64 tokens;
  u32 width;
  u32 picks;
  u32 dtype;
  u32 packed;
};

// Sums the rows of each token's picks, in their order. A thread takes one pack of a token.
KERNEL(sum_picks, SumArgs, THREADS) {
  with_pack(args.dtype, args.packed, [&](auto type, auto pack_width) {
    constexpr int N = decltype(pack_width)::value;
    using Values = Pack<decltype(type), N>;
    const u64 element = (u64(blockIdx.x) * THREADS + threadIdx.x) * N;
    const u64 token = element / args.width;
    const u32 column = element - token * args.width;
    if (token >= args.tokens) return;
    const u32* rows = args.rows + token * args.picks;
    float sums[N] = {};
#pragma unroll 4
    for (u32 pick = 0; pick < args.picks; ++pick) {
      const Values values = Values::load(args.values, u64(rows[pick]) * args.width + column);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += values[i];
    }
    Values::round(sums).store(args.sums, element);
  });
}

// The backward of hidden = weight · activation(gate) · up. The width is a multiple of 8.
struct GluArgs {
  // [rows][2 · width], as is `dgate_up`.
  const void* gate_up;
  // [rows][width], as is `hidden`.
  const void* dhidden;
  const float* row_weights;
  void* dgate_up;
  float* drow_weights;
  // The forward result once more. It may be null.
  void* hidden;
  u32 rows;
  u32 width;
};

// A warp takes a row.
template <class T, bool IS_GELU>
__device__ __forceinline__ void glu_backward(const GluArgs& args) {
  constexpr int N = 8;
  using Values = Pack<T, N>;
  const u64 row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
  if (row >= args.rows) return;
  const float weight = args.row_weights[row];
  float dweight[1] = {0};
  for (u32 column = threadIdx.x % WARP * N; column < args.width; column += WARP * N) {
    const u64 of_hidden = row * args.width + column;
    const u64 of_gate = 2 * row * args.width + column;
    const Values gate = Values::load(args.gate_up, of_gate);
    const Values up = Values::load(args.gate_up, of_gate + args.width);
    const Values dhidden = Values::load(args.dhidden, of_hidden);
    float dgate[N];
    float dup[N];
    float hidden[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Glu<IS_GELU> unit(gate[i], up[i]);
      dgate[i] = unit.dgate(dhidden[i] * weight);
      dup[i] = unit.dup(dhidden[i] * weight);
      hidden[i] = unit.value() * weight;
      dweight[0] = fmaf(dhidden[i], unit.value(), dweight[0]);
    }
    Values::round(dgate).store(args.dgate_up, of_gate);
    Values::round(dup).store(args.dgate_up, of_gate + args.width);
    if (args.hidden) Values::round(hidden).store(args.hidden, of_hidden);
  }
  warp_reduce(dweight, WARP, [](float a, float b) { return a + b; });
  if (threadIdx.x % WARP == 0) args.drow_weights[row] = dweight[0];
}

KERNEL(swiglu_backward_f16, GluArgs, THREADS) { glu_backward<f16, false>(args); }
KERNEL(swiglu_backward_bf16, GluArgs, THREADS) { glu_backward<bf16, false>(args); }
KERNEL(geglu_backward_f16, GluArgs, THREADS) { glu_backward<f16, true>(args); }
KERNEL(geglu_backward_bf16, GluArgs, THREADS) { glu_backward<bf16, true>(args); }
