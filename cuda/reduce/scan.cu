// Running sums along the middle axis of [outer, length, inner], in f32 and in a fixed order.
//
// The axis is cut into parts. With several, one launch finds each part's total, and a later one
// starts each part from the running sum of those totals.
#include "reduce/reduce.cuh"

constexpr u32 THREADS = 256;
// This many loads are in flight for each thread.
constexpr int AHEAD = 8;

struct ScanArgs {
  u64 outer;
  u64 length;
  u64 inner;
  u64 parts;
  u64 part_length;
  const void* source;
  // Either the target or the totals are null. Totals and carries are [outer, parts, inner].
  void* target;
  float* totals;
  const float* carries;
  u32 dtype;
  u32 is_reversed;
};

// LANES neighbouring threads scan one part together.
template <class T, u32 LANES>
__device__ __forceinline__ void scan(const ScanArgs& args) {
  const u64 group = (u64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  if (group >= args.outer * args.parts * args.inner) return;
  const u32 lane = threadIdx.x % LANES;
  const u64 part = group / args.inner % args.parts;
  const u64 base = group / args.inner / args.parts * args.length * args.inner + group % args.inner;
  const auto at = [&](u64 step) {
    return base + (args.is_reversed ? args.length - 1 - step : step) * args.inner;
  };
  const u64 end = min(args.length, (part + 1) * args.part_length);
  float carry = args.carries && part > 0 ? args.carries[group - args.inner] : 0;
  for (u64 first = part * args.part_length; first < end; first += AHEAD * LANES) {
    float values[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const u64 step = first + i * LANES + lane;
      values[i] = step < end ? Pack<T, 1>::load(args.source, at(step))[0] : 0;
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      float sum = values[i];
#pragma unroll
      for (u32 distance = 1; distance < LANES; distance *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += earlier;
      }
      sum += carry;
      carry = LANES == 1 ? sum : __shfl_sync(ALL_LANES, sum, LANES - 1);
      const u64 step = first + i * LANES + lane;
      if (args.target && step < end) Pack<T, 1>::round({sum}).store(args.target, at(step));
    }
  }
  if (args.totals && lane == 0) args.totals[group] = carry;
}

KERNEL(scan_by_threads, ScanArgs, THREADS) {
  with_type(args.dtype, [&](auto type) { scan<decltype(type), 1>(args); });
}

KERNEL(scan_by_warps, ScanArgs, THREADS) {
  with_type(args.dtype, [&](auto type) { scan<decltype(type), WARP>(args); });
}
