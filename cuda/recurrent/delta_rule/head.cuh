// Where one head of one row lies in the delta rule's tensors.
#pragma once
#include "recurrent/delta_rule/args.cuh"
#include "runtime/copy_ring.cuh"

constexpr int KEY_PANELS = KEY_SIZE / TILE;

template <class T>
struct Head {
  const DeltaArgs& args;
  // It counts the heads of all rows.
  const u32 index;
  const u32 head = index % args.heads;
  const u64 first_token = u64(index / args.heads) * args.time;

  // The index of a token in the tensors that have one number for each token and head.
  __device__ __forceinline__ u64 of_token(int time) const {
    return (first_token + time) * args.heads + head;
  }

  // The index of a chunk among all chunks.
  __device__ __forceinline__ u64 of_chunk(int chunk) const {
    return u64(index) * args.chunk_count + chunk;
  }

  // The head's rows of q or k.
  __device__ __forceinline__ Source keys(const void* tensor) const {
    const u32 key_head = head / (args.heads / args.key_heads);
    const u64 start = (first_token * args.key_heads + key_head) * args.key_size;
    return {static_cast<const T*>(tensor) + start, u32(args.key_heads * args.key_size),
            args.key_size};
  }

  // The head's rows of v or of the result's gradient.
  __device__ __forceinline__ Source values(const void* tensor) const {
    return {static_cast<const T*>(tensor) + of_token(0) * args.value_size,
            u32(args.heads * args.value_size), args.value_size};
  }

  // One panel of a chunk's rows, in a result [batch][time][heads][size].
  __device__ __forceinline__ Target<T> target(void* tensor, int size, int chunk, int panel) const {
    T* first = static_cast<T*>(tensor) + of_token(chunk * CHUNK) * size + panel * TILE;
    return {first, args.heads * size, args.time - chunk * CHUNK, size - panel * TILE};
  }

  // One panel of a chunk's values in `states`, `dstates`, `writes` or `dresiduals`. It has 64 rows
  // of this `width`.
  __device__ __forceinline__ T* saved(void* tensor, int width, int chunk, int panel) const {
    return static_cast<T*>(tensor) + (of_chunk(chunk) * args.value_panels + panel) * TILE * width;
  }

  // A warpgroup starts to copy both tiles of a chunk's queries or keys.
  __device__ __forceinline__ void copy_keys(u32 tiles, const Source& source, int chunk) const {
    each<KEY_PANELS>([&](int panel) {
      copy_tile(tiles + panel * TILE_BYTES, source, panel * TILE, chunk * CHUNK, args.time);
    });
  }
};

// A warpgroup starts to copy a dense matrix of 64 rows and PANELS tiles.
template <int PANELS>
__device__ __forceinline__ void copy_dense(u32 tiles, const void* matrix) {
  const Source source{matrix, PANELS * TILE, PANELS * TILE};
  each<PANELS>([&](int n) { copy_tile(tiles + n * TILE_BYTES, source, n * TILE, 0, TILE); });
}

// A warpgroup starts to copy a chunk's gates.
__device__ __forceinline__ void copy_gates(u32 target, const Gates& gates) {
  const u32 piece = threadIdx.x % WARPGROUP;
  if (piece < sizeof(Gates) / 16) {
    copy_async_or_zero(target + 16 * piece, reinterpret_cast<const uint4*>(&gates) + piece, true);
  }
}

// Starts to add left · rightᵀ, where both are a chunk's queries or keys.
template <class T>
__device__ __forceinline__ void add_key_product(Sums (&sums)[1], u32 left, u32 right) {
  each<KEY_PANELS>([&](int n) {
    add_product<T, K_MAJOR, K_MAJOR>(sums, left + n * TILE_BYTES, right + n * TILE_BYTES);
  });
}
