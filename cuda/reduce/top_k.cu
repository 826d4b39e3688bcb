// The columns of each row's k largest values, the largest first. A block takes one row.
//
// Each element has a key of its own, so there are no ties. A radix selection finds a bound that
// exactly k keys reach, and those are then sorted.
#include "reduce/reduce.cuh"

constexpr u32 BINS = 256;

struct TopArgs {
  const void* rows;
  // For each row, room for `room` keys. That is k, rounded up to a power of two.
  u64* keys;
  u32* columns;
  u32 width;
  u32 k;
  u32 room;
  u32 dtype;
};

// src/kernels/reduce/top_k/cpu.rs has the same function, and explains it.
__device__ __forceinline__ u64 key_of(float value, u32 column) {
  const u32 bits = __float_as_uint(value == 0 ? 0.0f : value);
  const u32 rank = value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return u64(rank) << 32 | ~column;
}

struct Selection {
  u32 bins[BINS];
  // The bin of the k-th key, and how many keys are still wanted from that bin.
  u32 bin;
  u32 wanted;
  u32 collected;
};

// One warp walks down the bins until they hold `wanted` keys.
__device__ __forceinline__ void find_bin(Selection& selection, u32 wanted) {
  constexpr u32 OWN = BINS / WARP;
  const u32 highest = BINS - 1 - threadIdx.x * OWN;
  u32 own = 0;
  for (u32 i = 0; i < OWN; ++i) own += selection.bins[highest - i];
  const u32 reached = warp_running_sum(own);
  u32 above = reached - own;
  if (above >= wanted || reached < wanted) return;
  u32 bin = highest;
  while (above + selection.bins[bin] < wanted) above += selection.bins[bin--];
  selection.bin = bin;
  selection.wanted = wanted - above;
}

// A bitonic sort by the whole block, into descending order.
__device__ __forceinline__ void sort(u64* keys, u32 count) {
  for (u32 run = 2; run <= count; run *= 2) {
    for (u32 gap = run / 2; gap > 0; gap /= 2) {
      for (u32 pair = threadIdx.x; pair < count / 2; pair += blockDim.x) {
        const u32 first = 2 * pair - (pair & (gap - 1));
        const u64 a = keys[first];
        const u64 b = keys[first + gap];
        const bool descends = (first & run) == 0;
        if ((a < b) == descends) {
          keys[first] = b;
          keys[first + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}

template <class T>
__device__ __forceinline__ void select(const TopArgs& args, Selection& selection) {
  const auto for_each_key = [&](auto visit) {
    const u64 start = u64(blockIdx.x) * args.width;
#pragma unroll 4
    for (u32 column = threadIdx.x; column < args.width; column += blockDim.x) {
      visit(key_of(Pack<T, 1>::load(args.rows, start + column)[0], column));
    }
  };
  // Each round fixes eight more bits of the bound, until all keys of its bin are wanted.
  u64 bound = 0;
  u32 wanted = args.k;
  for (int shift = 56; shift >= 0; shift -= 8) {
    for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x) selection.bins[bin] = 0;
    __syncthreads();
    for_each_key([&](u64 key) {
      const u64 bin = (key ^ bound) >> shift;
      if (bin < BINS) atomicAdd(&selection.bins[bin], 1);
    });
    __syncthreads();
    if (threadIdx.x < WARP) find_bin(selection, wanted);
    __syncthreads();
    bound |= u64(selection.bin) << shift;
    wanted = selection.wanted;
    const bool is_exact = selection.bins[selection.bin] == wanted;
    __syncthreads();
    if (is_exact) break;
  }

  u64* keys = args.keys + u64(blockIdx.x) * args.room;
  if (threadIdx.x == 0) selection.collected = 0;
  for (u32 i = args.k + threadIdx.x; i < args.room; i += blockDim.x) keys[i] = 0;
  __syncthreads();
  for_each_key([&](u64 key) {
    if (key >= bound) keys[atomicAdd(&selection.collected, 1)] = key;
  });
  __syncthreads();
  sort(keys, args.room);
  for (u32 i = threadIdx.x; i < args.k; i += blockDim.x) {
    args.columns[u64(blockIdx.x) * args.k + i] = ~u32(keys[i]);
  }
}

KERNEL(top_k, TopArgs, 1024) {
  __shared__ Selection selection;
  with_type(args.dtype, [&](auto type) { select<decltype(type)>(args, selection); });
}
