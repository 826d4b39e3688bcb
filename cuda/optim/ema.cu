// Moves each average towards its parameter's f32 value. A skipped step writes nothing.
#include "optim/update.cuh"

// The average has the place in the table that an optimizer's gradient has.
constexpr u32 AVERAGE = GRAD;

struct EmaArgs {
  Table table;
  // Null if the step made no check.
  const Decision* decision;
  // For each row, the number of steps that have updated it.
  const double* steps;
  double decay;
  u32 warms_up;
};

// A weight that has no master.
template <class W>
struct BareParam {
  void* weight;

  template <int N>
  __device__ __forceinline__ void load(u64 index, float (&values)[N]) const {
    Pack<W, N>::load(weight, index).unpack(values);
  }
};

template <class P>
__device__ __forceinline__ void move_average(const Chunk& chunk, const P& param, float share) {
  void* averages = chunk.tensor(AVERAGE);
  chunk.for_each_pack<UPDATE_WIDTH>([&](auto width, u64 index) {
    constexpr int N = decltype(width)::value;
    const auto old = Pack<f32, N>::load(averages, index);
    float values[N];
    param.load(index, values);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = fmaf(share, values[i] - old[i], old[i]);
    Pack<f32, N>::round(values).store(averages, index);
  });
}

KERNEL(ema, EmaArgs, TABLE_THREADS) {
  if (args.decision && args.decision->skip != 0) return;
  const Chunk chunk(args.table);
  const double steps = args.steps[chunk.row];
  const float share = 1 - (args.warms_up ? fmin(args.decay, steps / (steps + 9)) : args.decay);
  if (chunk.has(MASTER) && chunk.dtype(MASTER) == BF16) {
    return move_average(chunk, SplitParam(chunk), share);
  }
  with_type(chunk.dtype(WEIGHT), [&](auto type) {
    using W = decltype(type);
    if (chunk.has(MASTER)) {
      move_average(chunk, Param<W>(chunk), share);
    } else {
      move_average(chunk, BareParam<W>{chunk.tensor(WEIGHT)}, share);
    }
  });
}
