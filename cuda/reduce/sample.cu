// Draws a class for each row. A block summarizes one part of a row, and a warp then joins the
// parts. src/kernels/reduce/sample/mod.rs says what is computed.
#include <cfloat>

#include "elementwise/random.cuh"
#include "reduce/reduce.cuh"

constexpr u32 THREADS = 256;
constexpr int OWN = 16;

// What is known of one part of a row. Its logits are after their factor.
struct Summary {
  float best_score;
  // The first class that has that score.
  u32 best_class;
  float logit_of_best;
  float largest_logit;
  // The sum of exp(logit − largest_logit).
  float exponentials;
};

struct SampleArgs {
  // [rows][classes]
  const void* logits;
  // These two may be null.
  const float* scores;
  const u64* keys;
  // [rows][parts]
  Summary* summaries;
  // [rows]
  u32* drawn;
  float* log_probs;
  u32 classes;
  u32 parts;
  float factor;
  // The logits' dtype.
  u32 dtype;
};

// Gumbel noise. A large value comes from a word near its largest, whose complement is small and so
// keeps its digits as a float.
__device__ __forceinline__ float gumbel(u64 word) {
  constexpr float BELOW_ONE = 0x1.fffffep-1f;
  const float complement = fminf(float(~word | 1) * 0x1p-64f, BELOW_ONE);
  // This is -log1p(-complement) to 5 digits, in a third of the instructions.
  const float series = 1 + complement * (1 / 2.f + complement * (1 / 3.f + complement / 4));
  const float exponential = complement < 1 / 16.f ? complement * series : -__logf(1 - complement);
  return -__logf(exponential);
}

KERNEL(summarize, SampleArgs, THREADS) {
  const u32 row = blockIdx.x / args.parts;
  const u32 first = blockIdx.x % args.parts * OWN * THREADS + threadIdx.x;
  const u64 start = u64(row) * args.classes;
  float logits[OWN];
  float largest = -INFINITY;
  with_type(args.dtype, [&](auto type) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const u32 column = first + i * THREADS;
      const u64 index = start + min(column, args.classes - 1);
      const float logit = Pack<decltype(type), 1>::load(args.logits, index)[0];
      logits[i] = column < args.classes ? logit * args.factor : -INFINITY;
      largest = fmaxf(largest, logits[i]);
    }
  });
  largest = block_max(largest, 0);

  const u64 key = args.keys ? args.keys[row] : 0;
  float exponentials[1] = {0};
  float best_score = -INFINITY;
  u32 best_class[1] = {first};
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const u32 column = first + i * THREADS;
    if (logits[i] != -INFINITY) exponentials[0] += fast_exp(logits[i] - largest);
    if (column >= args.classes) continue;
    float score = args.scores ? args.scores[start + column] : logits[i];
    if (args.keys) score += gumbel(random_word(key, column));
    if (score > best_score) {
      best_score = score;
      best_class[0] = column;
    }
  }
  block_sum(exponentials, 1);
  const float best_of_all = block_max(best_score, 0);
  // Of equal scores, the first wins.
  if (best_score != best_of_all) best_class[0] = ~0u;
  block_reduce(best_class, 0, ~0u, [](u32 a, u32 b) { return min(a, b); });
  if (threadIdx.x != 0) return;
  const float logit_of_best =
      load_any(args.logits, args.dtype, start + best_class[0]) * args.factor;
  args.summaries[blockIdx.x] = {best_of_all, best_class[0], logit_of_best, largest,
                                exponentials[0]};
}

KERNEL(join, SampleArgs, WARP) {
  const Summary* parts = args.summaries + u64(blockIdx.x) * args.parts;
  // The lower bound keeps parts whose logits are all minus infinity from giving NaN.
  float largest = -FLT_MAX;
  float own_best_score = -INFINITY;
  u32 best_part[1] = {threadIdx.x};
  for (u32 part = threadIdx.x; part < args.parts; part += WARP) {
    largest = fmaxf(largest, parts[part].largest_logit);
    if (parts[part].best_score > own_best_score) {
      own_best_score = parts[part].best_score;
      best_part[0] = part;
    }
  }
  largest = block_max(largest, 0);
  if (own_best_score != block_max(own_best_score, 0)) best_part[0] = ~0u;
  warp_reduce(best_part, WARP, [](u32 a, u32 b) { return min(a, b); });

  float exponentials[1] = {0};
  for (u32 part = threadIdx.x; part < args.parts; part += WARP) {
    exponentials[0] += parts[part].exponentials * expf(parts[part].largest_logit - largest);
  }
  block_sum(exponentials, 0);
  if (threadIdx.x != 0) return;
  const Summary best = parts[best_part[0]];
  args.drawn[blockIdx.x] = best.best_class;
  args.log_probs[blockIdx.x] = (best.logit_of_best - largest) - logf(exponentials[0]);
}
