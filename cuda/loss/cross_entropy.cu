// Cross-entropy and its gradient in one kernel, so that no tensor of probabilities is ever stored.
//
// A block takes a row. Its first pass finds the maximum and the sum of exponentials together (the
// online softmax). The second pass writes the gradient, which may take the logits' place. L2 cannot
// hold all blocks' rows of a large vocabulary. So the first pass keeps the start of the row in shared
// memory, and the second goes backwards, to begin with what was read last.
#include <cfloat>

#include "index/indices.cuh"

struct CrossEntropyArgs {
  u64 rows;
  u64 classes;
  u64 stride;
  const void* logits;
  const u32* targets;
  float* losses;  // May be null.
  void* grads;    // May be null, or the logits.
  // If these are not null, the gradient is multiplied by the loss's gradient, `upstream`, and
  // divided by the number of rows that count. Without `counted`, each row has its own `upstream`.
  const float* upstream;
  const float* counted;
  float factor;
  float smoothing;
  u32 dtype;
  // The logits of a row that shared memory has room for, which are whole packs.
  u32 staged;

  __device__ float factor_of(u64 row) const {
    if (!upstream) return factor;
    return counted ? factor * *upstream / *counted : factor * upstream[row];
  }
};

extern __shared__ uint4 staged_logits[];

enum Order { FORWARDS, BACKWARDS };

// Calls `body(width, column)` for this thread's packs. Rows that are not aligned go an element at a
// time.
template <class T, Order ORDER, class Body>
__device__ __forceinline__ void for_each_pack(const CrossEntropyArgs& args, Body body) {
  constexpr int N = WIDEST<T>;
  const u32 classes = args.classes;
  const u32 whole = args.stride % N == 0 ? classes / N * N : 0;
  const u32 first = threadIdx.x * N;
  const u32 step = blockDim.x * N;
  const u32 count = (whole + step - 1 - first) / step;
#pragma unroll 2
  for (u32 i = 0; i < count; ++i) {
    body(std::integral_constant<int, N>{}, first + step * (ORDER == FORWARDS ? i : count - 1 - i));
  }
  for (u32 i = whole + threadIdx.x; i < classes; i += blockDim.x) {
    body(std::integral_constant<int, 1>{}, i);
  }
}

// What the loss needs to know about some or all of a row's classes.
struct alignas(16) Summary {
  float largest;       // The largest logit.
  float exponentials;  // The sum of exp(logit - largest).
  float chosen;        // The target's logit, or 0 if the target is not among these classes.
  float total;         // The sum of the logits, for label smoothing.
};

// Summarizes this block's row, and gives every thread the result. `target` may be out of range.
template <class T>
__device__ __forceinline__ Summary summarize(const CrossEntropyArgs& args, u32 target) {
  const T* logits = static_cast<const T*>(args.logits) + blockIdx.x * args.stride;
  const float chosen = target < args.classes ? Pack<T, 1>::load(logits, target)[0] : 0;

  // Starting from the least finite value, a logit of minus infinity gives no NaN.
  float own_max = -FLT_MAX;
  float sums[2] = {0, 0};  // The sum of the exponentials, and the sum of the logits.
  for_each_pack<T, FORWARDS>(args, [&](auto width, u32 column) {
    constexpr int N = decltype(width)::value;
    const auto x = Pack<T, N>::load(logits, column);
    if (column < args.staged) x.store(staged_logits, column);
    const float before = own_max;
#pragma unroll
    for (int i = 0; i < N; ++i) own_max = fmaxf(own_max, x[i]);
    sums[0] *= fast_exp(before - own_max);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[0] += fast_exp(x[i] - own_max);
      sums[1] += x[i];
    }
  });
  const float largest = block_max(own_max, 0);
  sums[0] *= fast_exp(own_max - largest);
  block_sum(sums, 1);
  return {largest, sums[0], chosen, sums[1]};
}

// Writes the loss and the gradient of this block's row, which has the logits of the classes from
// `first` on. `summary_of(target)` must cover all classes.
template <class T, class SummaryOf>
__device__ __forceinline__ void cross_entropy_row(const CrossEntropyArgs& args, u32 first,
                                                  u32 all_classes, SummaryOf summary_of) {
  const u64 start = blockIdx.x * args.stride;
  const T* logits = static_cast<const T*>(args.logits) + start;
  T* grads = static_cast<T*>(args.grads) + start;
  const u32 named = args.targets[blockIdx.x];
  const u32 target = named - first;
  // An ignored target gives zeros, and one that is out of range gives NaN.
  if (named >= IGNORED) {
    const float value = named == IGNORED ? 0 : NAN;
    if (args.losses && threadIdx.x == 0) args.losses[blockIdx.x] = value;
    if (!args.grads) return;
    for (u32 i = threadIdx.x; i < args.classes; i += blockDim.x) {
      Pack<T, 1>::round({value}).store(grads, i);
    }
    return;
  }
  const Summary row = summary_of(target);
  const float kept = 1 - args.smoothing;
  const float spread = args.smoothing / all_classes;
  if (args.losses && threadIdx.x == 0) {
    const float smoothed =
        args.smoothing == 0 ? 0 : args.smoothing * row.largest - spread * row.total;
    args.losses[blockIdx.x] = logf(row.exponentials) + kept * (row.largest - row.chosen) + smoothed;
  }
  if (!args.grads) return;

  const float factor = args.factor_of(blockIdx.x);
  // The gradient is factor · (softmax - spread), less factor · kept at the target.
  const float each = factor / row.exponentials;
  const float floor = -factor * spread;
  for_each_pack<T, BACKWARDS>(args, [&](auto width, u32 column) {
    constexpr int N = decltype(width)::value;
    float values[N];
    // A thread reads back only what it has staged itself.
    const void* source = column < args.staged ? static_cast<const void*>(staged_logits) : logits;
    Pack<T, N>::load(source, column).unpack(values);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = fmaf(fast_exp(values[i] - row.largest), each, floor);
    if (target - column < N) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] -= column + i == target ? factor * kept : 0;
    }
    Pack<T, N>::round(values).store(grads, column);
  });
}

// Where a multiprocessor holds two blocks, one row's reading overlaps another's writing.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int RESIDENT_BLOCKS = 2;
#else
constexpr int RESIDENT_BLOCKS = 1;
#endif

KERNEL(cross_entropy, CrossEntropyArgs, 1024, RESIDENT_BLOCKS) {
  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    cross_entropy_row<T>(args, 0, args.classes,
                         [&](u32 target) { return summarize<T>(args, target); });
  });
}

// Where the classes are split over ranks, each rank summarizes its own share. The ranks exchange
// their summaries, and each then finishes its share from all of them.
struct ShareArgs {
  CrossEntropyArgs own;
  Summary* summaries;  // [ranks][rows]
  u32 first;
  u32 all_classes;
  u32 ranks;
};

KERNEL(summarize_share, ShareArgs, 1024, RESIDENT_BLOCKS) {
  with_type(args.own.dtype, [&](auto type) {
    const Summary row =
        summarize<decltype(type)>(args.own, args.own.targets[blockIdx.x] - args.first);
    if (threadIdx.x == 0) args.summaries[blockIdx.x] = row;
  });
}

KERNEL(cross_entropy_of_share, ShareArgs, 1024, RESIDENT_BLOCKS) {
  Summary row{-FLT_MAX, 0, 0, 0};
  for (u32 rank = 0; rank < args.ranks; ++rank) {
    const Summary own = args.summaries[rank * args.own.rows + blockIdx.x];
    const float largest = fmaxf(row.largest, own.largest);
    const float exponentials = row.exponentials * fast_exp(row.largest - largest) +
                               own.exponentials * fast_exp(own.largest - largest);
    row = {largest, exponentials, row.chosen + own.chosen, row.total + own.total};
  }
  with_type(args.own.dtype, [&](auto type) {
    cross_entropy_row<decltype(type)>(args.own, args.first, args.all_classes,
                                      [&](u32) { return row; });
  });
}

// A thread takes a whole row. This is for few classes, as in segmentation, which would leave most
// of a block idle.
KERNEL(cross_entropy_narrow, CrossEntropyArgs, 256) {
  const u64 row = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 start = row * args.stride;
  if (row >= args.rows) return;
  with_type(args.dtype, [&](auto type) {
    using One = Pack<decltype(type), 1>;
    const auto logit = [&](u32 column) { return One::load(args.logits, start + column)[0]; };
    const u32 target = args.targets[row];
    const u32 classes = args.classes;
    const float unusable = target == IGNORED ? 0 : NAN;
    const float kept = 1 - args.smoothing;
    const float spread = args.smoothing / classes;
    float largest = -FLT_MAX;
    float exponentials = 0;
    float total = 0;
    for (u32 i = 0; i < classes; ++i) {
      largest = fmaxf(largest, logit(i));
      total += logit(i);
    }
    for (u32 i = 0; i < classes; ++i) exponentials += fast_exp(logit(i) - largest);
    if (args.losses) {
      const float smoothed = args.smoothing == 0 ? 0 : args.smoothing * largest - spread * total;
      args.losses[row] = target >= IGNORED
                             ? unusable
                             : logf(exponentials) + kept * (largest - logit(target)) + smoothed;
    }
    if (!args.grads) return;
    const float factor = args.factor_of(row);
    const float each = factor / exponentials;
    for (u32 i = 0; i < classes; ++i) {
      const float grad = fmaf(fast_exp(logit(i) - largest), each, -factor * spread) -
                         (i == target ? factor * kept : 0);
      One::round({target >= IGNORED ? unusable : grad}).store(args.grads, start + i);
    }
  });
}

struct MeanArgs {
  u64 rows;
  const float* losses;
  const float* counted;  // The divisor. If it is null, the result is the sum.
  float* mean;           // One result for each block.
};

KERNEL(mean_loss, MeanArgs, 1024) {
  double sum[1] = {0};
#pragma unroll 4
  for (u64 row = blockIdx.x * blockDim.x + threadIdx.x; row < args.rows;
       row += gridDim.x * blockDim.x)
    sum[0] += args.losses[row];
  block_sum(sum, 0);
  if (threadIdx.x == 0) args.mean[blockIdx.x] = args.counted ? sum[0] / *args.counted : sum[0];
}
