// Log-probabilities and entropies from logits that exist only for a part of the classes at a time.
// A block takes one row of a part. src/kernels/loss/log_probs/mod.rs says what is computed.
#include <cfloat>

#include "index/indices.cuh"

constexpr u32 THREADS = 256;

struct alignas(16) Summary {
  float largest;
  float exponentials;
  float weighted;
  float chosen;
};

struct alignas(16) Upstream {
  float log_total;
  float entropy;
  float dlog_prob;
  float dentropy;
};

struct PartArgs {
  // [rows][stride], as are the `grads`. The stride is a multiple of 8.
  const void* logits;
  void* grads;
  const u32* targets;
  Summary* summaries;
  const Upstream* upstream;
  // The soft cap. It may be null.
  const float* cap;
  u32 stride;
  u32 classes;
  u32 first_class;
  u32 dtype;
  float factor;
};

struct Cap {
  // Both are 0 for no cap.
  float limit;
  float inverse;

  __device__ __forceinline__ explicit Cap(const float* cap)
      : limit(cap ? *cap : 0), inverse(cap ? 1 / limit : 0) {}

  __device__ __forceinline__ float apply(float logit) const {
    return limit != 0 ? limit * tanhf(logit * inverse) : logit;
  }
};

// Calls `body(column, logits)` for each of the thread's packs. The last may reach into the padding.
template <class T, class Body>
__device__ __forceinline__ void for_each_pack(const PartArgs& args, Body body) {
  constexpr int N = WIDEST<T>;
  const u64 start = u64(blockIdx.x) * args.stride;
#pragma unroll 4
  for (u32 column = threadIdx.x * N; column < args.classes; column += THREADS * N) {
    body(column, Pack<T, N>::load(args.logits, start + column));
  }
}

template <class T>
__device__ __forceinline__ void summarize_row(const PartArgs& args) {
  constexpr int N = WIDEST<T>;
  // Half of the least value can still be subtracted from.
  constexpr float LEAST = -FLT_MAX / 2;
  const Cap cap(args.cap);
  float largest = LEAST;
  float sums[2] = {0, 0};
  const auto raise_largest_to = [&](float value) {
    const float drop = largest - value;
    const float shrink = fast_exp(drop);
    sums[1] = shrink * sums[1] + shrink * drop * sums[0];
    sums[0] *= shrink;
    largest = value;
  };
  for_each_pack<T>(args, [&](u32 column, const Pack<T, N>& logits) {
    float scores[N];
    float new_largest = largest;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = column + i < args.classes ? cap.apply(logits[i]) * args.factor : LEAST;
      new_largest = fmaxf(new_largest, scores[i]);
    }
    raise_largest_to(new_largest);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float exponential = fast_exp(scores[i] - largest);
      sums[0] += exponential;
      sums[1] = fmaf(exponential, scores[i] - largest, sums[1]);
    }
  });
  raise_largest_to(block_max(largest, 0));
  block_sum(sums, 1);
  if (threadIdx.x != 0) return;

  const u32 target = args.targets[blockIdx.x];
  const u32 column = target - args.first_class;
  float chosen = target > IGNORED ? NAN : 0;
  if (target < IGNORED && column < args.classes) {
    const float logit = Pack<T, 1>::load(args.logits, u64(blockIdx.x) * args.stride + column)[0];
    chosen = cap.apply(logit) * args.factor;
  }
  args.summaries[blockIdx.x] = {largest, sums[0], sums[1], chosen};
}

template <class T>
__device__ __forceinline__ void differentiate_row(const PartArgs& args) {
  constexpr int N = WIDEST<T>;
  const Cap cap(args.cap);
  const Upstream row = args.upstream[blockIdx.x];
  const u32 target = args.targets[blockIdx.x];
  const float dlog_prob = target > IGNORED ? NAN : row.dlog_prob;
  const u32 target_column = target - args.first_class;
  for_each_pack<T>(args, [&](u32 column, const Pack<T, N>& logits) {
    float grads[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float capped = cap.apply(logits[i]);
      const float log_prob = capped * args.factor - row.log_total;
      const float of_all = dlog_prob + row.dentropy * (log_prob + row.entropy);
      const float dscore =
          (column + i == target_column ? dlog_prob : 0) - fast_exp(log_prob) * of_all;
      const float tanh = capped * cap.inverse;
      grads[i] = dscore * args.factor * fmaf(-tanh, tanh, 1);
    }
    Pack<T, N>::round(grads).store(args.grads, u64(blockIdx.x) * args.stride + column);
  });
}

KERNEL(summarize, PartArgs, THREADS) {
  with_type(args.dtype, [&](auto type) { summarize_row<decltype(type)>(args); });
}

KERNEL(differentiate, PartArgs, THREADS) {
  with_type(args.dtype, [&](auto type) { differentiate_row<decltype(type)>(args); });
}
