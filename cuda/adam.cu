// Adam: unscaling, clipping, the skip, the update and the half-precision copy in one pass.
#include "optimizer.cuh"

struct AdamArgs {
  Table table;
  const Coefficients* coefficients;
  u32 l2_decay;
};

template <bool AMSGRAD>
__device__ __forceinline__ void update(const AdamArgs& args) {
  const Chunk chunk(args.table);
  const Coefficients c = args.coefficients[chunk.row];
  const void* grad = chunk.tensor(GRAD);
  void *first = chunk.tensor(FIRST_MOMENT), *second = chunk.tensor(SECOND_MOMENT);
  void* largest = AMSGRAD ? chunk.tensor(MAX_SECOND_MOMENT) : nullptr;
  if (c.active == 0) return;
  const float coupled = args.l2_decay ? c.weight_decay : 0, decoupled = args.l2_decay ? 0 : c.weight_decay;

  with_param_types(chunk, [&](auto weight_type, auto grad_type) {
    const Param<decltype(weight_type)> param(chunk);
    chunk.for_each_pack<UPDATE_WIDTH>([&](auto width, u64 index) {
      constexpr int N = decltype(width)::value;
      using Floats = Pack<f32, N>;
      float p[N], m[N], v[N], v_max[N];
      const auto g = Pack<decltype(grad_type), N>::load(grad, index);
      Floats::load(first, index).unpack(m);
      Floats::load(second, index).unpack(v);
      if constexpr (AMSGRAD) Floats::load(largest, index).unpack(v_max);
      param.load(index, p);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        advance_moments(c, g[i] * c.grad_factor + coupled * p[i], m[i], v[i]);
        v_max[i] = AMSGRAD && v_max[i] > v[i] ? v_max[i] : v[i];
        p[i] -= c.lr * direction(c, m[i], v_max[i], decoupled, p[i]);
      }
      Floats::round(m).store(first, index);
      Floats::round(v).store(second, index);
      if constexpr (AMSGRAD) Floats::round(v_max).store(largest, index);
      param.store(index, p);
    });
  });
}

KERNEL(adam, AdamArgs, TABLE_THREADS, 3) { update<false>(args); }
KERNEL(amsgrad, AdamArgs, TABLE_THREADS, 3) { update<true>(args); }
