// Tensors of random numbers. src/kernels/elementwise/noise/cpu.rs computes the same ones.
#include "elementwise/random.cuh"

constexpr u32 THREADS = 256;

struct FloatArgs {
  Draw draw;
  u64 length;
  void* target;
  u32 dtype;
  u32 is_normal;
  float lowest;
  float highest;
};

// A number strictly between 0 and 1.
__device__ __forceinline__ double uniform(u64 key, u64 index) {
  return (double(random_word(key, index) >> 12) + 0.5) / double(1ull << 52);
}

// A thread makes two neighbours. It works in f64, so that the last digits, in which the logarithms
// of a GPU and a CPU may differ, are rounded away.
KERNEL(floats, FloatArgs, THREADS) {
  const u64 first = 2 * (u64(blockIdx.x) * THREADS + threadIdx.x);
  if (first >= args.length) return;
  const u64 key = args.draw.key();
  double pair[2] = {uniform(key, first), uniform(key, first + 1)};
  if (args.is_normal) {
    // Box and Muller's method.
    constexpr double TAU = 6.283185307179586;
    const double radius = sqrt(-2 * log(pair[0]));
    sincos(TAU * pair[1], &pair[1], &pair[0]);
    pair[0] *= radius;
    pair[1] *= radius;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float value = fminf(fmaxf(float(pair[i]), args.lowest), args.highest);
    if (first + i < args.length) store_any(args.target, args.dtype, first + i, value);
  }
}

struct IntegerArgs {
  Draw draw;
  u64 length;
  void* target;
  // The smallest value, and the number of values.
  u64 start;
  u64 span;
  u32 element_bytes;
  // With rounds, the result is a permutation.
  u32 rounds;
};

// Where the swap-or-not shuffle takes `index`.
__device__ __forceinline__ u64 shuffled(u64 key, u64 index, u64 length, u32 rounds) {
  for (u32 round = 0; round < rounds; ++round) {
    const u64 word = random_word(key, round);
    const u64 pivot = __umul64hi(word, length);
    const u64 partner = pivot >= index ? pivot - index : pivot + length - index;
    if (random_word(word, max(index, partner)) >> 63) index = partner;
  }
  return index;
}

KERNEL(integers, IntegerArgs, THREADS) {
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= args.length) return;
  const u64 key = args.draw.key();
  const u64 value = args.rounds ? shuffled(key, index, args.length, args.rounds)
                                : args.start + __umul64hi(random_word(key, index), args.span);
  if (args.element_bytes == 1) static_cast<u8*>(args.target)[index] = value;
  if (args.element_bytes == 2) static_cast<u16*>(args.target)[index] = value;
  if (args.element_bytes == 4) static_cast<u32*>(args.target)[index] = value;
  if (args.element_bytes == 8) static_cast<u64*>(args.target)[index] = value;
}
