// Sums across threads. Every order is fixed, so the same input gives the same bits.
#pragma once
#include "pack.cuh"

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// Sums over each aligned run of `lanes` lanes, a power of two.
template <class T, int K>
__device__ __forceinline__ void warp_sum(T (&values)[K], u32 lanes) {
#pragma unroll
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int k = 0; k < K; ++k) values[k] += __shfl_xor_sync(ALL_LANES, values[k], distance);
  }
}

// Sums over threadIdx.x, apart for each threadIdx.y; every thread gets the sums. blockDim.x is a
// power of two or a multiple of 32. The whole block must call it, and successive calls must
// alternate `phase` between 0 and 1: two buffers save the second barrier.
template <class T, int K>
__device__ __forceinline__ void block_sum(T (&values)[K], u32 phase) {
  __shared__ T warp_sums[2][K][WARP];
  warp_sum(values, blockDim.x);
  if (blockDim.x <= WARP) return;
  const u32 warps = blockDim.x / WARP, first = threadIdx.y * warps, lane = threadIdx.x % WARP;
  if (lane == 0) {
#pragma unroll
    for (int k = 0; k < K; ++k) warp_sums[phase][k][first + threadIdx.x / WARP] = values[k];
  }
  __syncthreads();
  const u32 lanes = 1u << (32 - __clz(warps - 1)), warp = lane & (lanes - 1);
#pragma unroll
  for (int k = 0; k < K; ++k) values[k] = warp < warps ? warp_sums[phase][k][first + warp] : T(0);
  warp_sum(values, lanes);
}

// True in the one block that arrives last of `blocks`; that block sees what thread 0 of the others
// wrote before arriving, if it reads past L1. The ticket starts at 0 and wraps back to it.
__device__ __forceinline__ bool arrives_last(u32* ticket, u32 blocks) {
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(ticket, blocks - 1) == blocks - 1;
    if (last) __threadfence();
  }
  return __syncthreads_or(last);
}
