// Reductions across threads. Every order is fixed, so the same input gives the same bits.
#pragma once
#include "runtime/pack.cuh"

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// Combines the values of each aligned run of `lanes` lanes, where `lanes` is a power of two.
template <class T, int K, class Op>
__device__ __forceinline__ void warp_reduce(T (&values)[K], u32 lanes, Op op) {
#pragma unroll
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      values[k] = op(values[k], __shfl_xor_sync(ALL_LANES, values[k], distance));
    }
  }
}

// The sum of the values of this lane and all lanes before it.
template <class T>
__device__ __forceinline__ T warp_running_sum(T value) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) {
    const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % WARP >= distance) value += earlier;
  }
  return value;
}

// Combines the values over threadIdx.x, separately for each threadIdx.y, and gives every thread the
// results. blockDim.x is a power of two or a multiple of 32. The whole block must call it.
// Successive calls must alternate `phase` between 0 and 1, since two buffers save a second barrier.
template <class T, int K, class Op>
__device__ __forceinline__ void block_reduce(T (&values)[K], u32 phase, T neutral, Op op) {
  __shared__ T of_warps[2][K][WARP];
  warp_reduce(values, blockDim.x, op);
  if (blockDim.x <= WARP) return;
  const u32 warps = blockDim.x / WARP;
  const u32 first = threadIdx.y * warps;
  const u32 lane = threadIdx.x % WARP;
  if (lane == 0) {
#pragma unroll
    for (int k = 0; k < K; ++k) of_warps[phase][k][first + threadIdx.x / WARP] = values[k];
  }
  __syncthreads();
  // The number of warps, rounded up to a power of two.
  const u32 lanes = 1u << (32 - __clz(warps - 1));
  const u32 warp = lane & (lanes - 1);
#pragma unroll
  for (int k = 0; k < K; ++k) values[k] = warp < warps ? of_warps[phase][k][first + warp] : neutral;
  warp_reduce(values, lanes, op);
}

template <class T, int K>
__device__ __forceinline__ void block_sum(T (&values)[K], u32 phase) {
  block_reduce(values, phase, T(0), [](T a, T b) { return a + b; });
}

__device__ __forceinline__ float block_max(float value, u32 phase) {
  float values[1] = {value};
  block_reduce(values, phase, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  return values[0];
}

// Returns true in the one block that arrives last of `blocks`. That block sees what thread 0 of
// each other block wrote before arriving, if it reads past L1. The ticket starts at 0, and wraps
// back to 0 for the next launch.
__device__ __forceinline__ bool arrives_last(u32* ticket, u32 blocks) {
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(ticket, blocks - 1) == blocks - 1;
    if (last) __threadfence();
  }
  return __syncthreads_or(last);
}
