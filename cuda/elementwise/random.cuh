// Counter-based random numbers, and dropout's choice of elements. src/kernels/elementwise/random.rs
// gives the same bits on the CPU.
#pragma once
#include "runtime/pack.cuh"

constexpr u64 RANDOM_STRIDE = 0x9e3779b97f4a7c15ull;

// Word `index` of the SplitMix64 generator whose seed is `stream`.
__device__ __forceinline__ u64 random_word(u64 stream, u64 index) {
  u64 word = stream + (index + 1) * RANDOM_STRIDE;
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9ull;
  word = (word ^ (word >> 27)) * 0x94d049bb133111ebull;
  return word ^ (word >> 31);
}

// One draw of a generator.
struct Draw {
  u64 stream;
  u64 draw;
  const u64* live;  // In a CUDA graph: this replay's stream, and what to add to the draw.

  __device__ u64 key() const {
    return live ? random_word(live[0], live[1] + draw) : random_word(stream, draw);
  }
};

// Zeroes the elements whose 32 random bits are below a threshold, and scales the others.
struct Dropout : Draw {
  u32 threshold;  // 0 for no dropout.
  float scale;

  // Two neighbouring elements take the two halves of one word.
  __device__ float apply(u64 key, u64 index, float value) const {
    const u32 bits = random_word(key, index / 2) >> (index % 2 * 32);
    return bits >= threshold ? value * scale : 0;
  }
};

// Attention's weights are too many for a random word each. So a square of 64 queries by 64 keys has
// one odd word, and an element's bits are that word times a factor for its place. This costs one
// multiplication, whether a kernel holds the square by rows or by columns. The inputs of adapters
// are dropped in the same way, with rows for queries and columns for keys.
constexpr u32 SQUARE = 64;

__device__ __forceinline__ u32 square_word(u64 key, u64 square) {
  return u32(random_word(key, square) >> 32) | 1;
}

// The number of the square that holds an element of a matrix with so many `columns`.
__device__ __forceinline__ u64 square_at(u64 row, u64 column, u64 columns) {
  return row / SQUARE * ((columns + SQUARE - 1) / SQUARE) + column / SQUARE;
}

// The factor for a place: one constant to the power of the query's index within the square, times
// another to the power of the key's. Both powers are found by repeated squaring.
__device__ __forceinline__ u32 square_factor(u32 query, u32 key) {
  u32 factor = 1;
  u32 of_query = 0x915f77f5;
  u32 of_key = 0x93d765dd;
#pragma unroll
  for (u32 bit = 1; bit < SQUARE; bit *= 2) {
    factor *= (query & bit ? of_query : 1) * (key & bit ? of_key : 1);
    of_query *= of_query;
    of_key *= of_key;
  }
  return factor;
}
