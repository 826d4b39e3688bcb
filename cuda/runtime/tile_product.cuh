// Products of 64×64 tiles whose operands may lie either way round. A warpgroup computes each, by
// wgmma on Hopper and by mma on other GPUs.
//
// Start them within `as_one_product`, and call `await_products` before reading their sums.
#pragma once
#include "runtime/tile.cuh"

// How an operand lies in its tile. K is the summed dimension, and M and N are the result's.
enum Major {
  // Each row of the tile runs along K, as in a linear layer's input and weight.
  K_MAJOR,
  // Each row of the tile runs along M or N.
  MN_MAJOR,
};

// A thread's 32 elements of a tile, in the order of `Sums`. That is also the order in which a
// product takes a left operand from registers.
template <class T>
using Panel = Pack<T, 32>;

// Loads a tile as a left operand. An MN_MAJOR tile comes out transposed.
template <class T, Major MAJOR>
__device__ __forceinline__ Panel<T> load_panel(u32 tile) {
  Panel<T> panel;
  each<4>([&](int k) {
    if constexpr (MAJOR == K_MAJOR) {
      const u32 row = warp_row() + lane() % 16;
      load_matrices<false>(&panel.words[4 * k], chunk_at(tile, row, 2 * k + lane() / 16));
    } else {
      const u32 row = 16 * k + lane() / 16 * 8 + lane() % 8;
      const u32 chunk = warp_row() / 8 + lane() / 8 % 2;
      load_matrices<true>(&panel.words[4 * k], chunk_at(tile, row, chunk));
    }
  });
  return panel;
}

// Writes a thread's elements to their places in a tile of shared memory.
template <class T>
__device__ __forceinline__ void place_panel(const Panel<T>& panel, u32 tile) {
  each<16>([&](int word) {
    const u32 chunk = chunk_at(tile, Sums::row(2 * word), word / 2);
    *in_shared<u32>(chunk + threadIdx.x % 4 * 4) = panel.words[word];
  });
}

// Where a tile goes in global memory. Only its first `rows` and `columns` are written.
template <class T>
struct Target {
  T* first;
  int stride;
  int rows;
  int columns;

  // Stores one 16-byte chunk of four rows, which are `gap` apart.
  __device__ __forceinline__ void store(const Pack<T, 8> (&packs)[4], int first_row, int gap,
                                        int chunk) const {
    T* own = first + (first_row * stride + chunk * 8);
    const int rows_left = chunk * 8 < columns ? rows - first_row : 0;
    each<4>([&](int i) {
      if (i * gap < rows_left) packs[i].store(own + i * gap * stride, 0);
    });
  }
};

// Stores a panel through the free tile `staging`, so that each thread can store 16 bytes at once.
// A warp touches only its own rows of that tile.
template <class T>
__device__ __forceinline__ void store_panel(const Panel<T>& panel, u32 staging, Target<T> target) {
  place_panel(panel, staging);
  __syncwarp();
  const int chunk = threadIdx.x % 8;
  const int first_row = warp_row() + lane() / 8;
  Pack<T, 8> packs[4];
  each<4>([&](int i) {
    packs[i] = Pack<T, 8>::load(in_shared<uint4>(chunk_at(staging, first_row + 4 * i, chunk)), 0);
  });
  __syncwarp();
  target.store(packs, first_row, 4, chunk);
}

// Stores the transpose of a panel. A warp touches only its own columns of `staging`.
template <class T>
__device__ __forceinline__ void store_transposed(const Panel<T>& panel, u32 staging,
                                                 Target<T> target) {
  const int first_chunk = warp_row() / 8;
  each<16>([&](int word) {
    const u32 chunk = chunk_at(staging, word / 2 * 8 + lane() / 4, first_chunk + word % 2);
    *in_shared<u32>(chunk + threadIdx.x % 4 * 4) = transposed(panel.words[word]);
  });
  __syncwarp();
  const int chunk = first_chunk + lane() % 2;
  Pack<T, 8> packs[4];
  each<4>([&](int i) {
    const u32 address = chunk_at(staging, lane() / 2 + 16 * i, chunk);
    packs[i] = Pack<T, 8>::load(in_shared<uint4>(address), 0);
  });
  __syncwarp();
  target.store(packs, lane() / 2, 16, chunk);
}

// Both branches below define these functions. `right` is N tiles, one after the other.
//
// - add_product<T, LEFT, RIGHT>(sums[N], left, right, add) starts sums += left · right, with both
//   operands in shared memory. It overwrites the sums if `add` is 0.
// - add_product<T, RIGHT>(sums[N], left, right) does so with the left operand in registers.
// - prepare(values...) must be called on the sums and left operands in registers that the thread
//   has written, before the product begins.
// - show_to_products() must be called by a thread that has written or awaited a tile, before a
//   product reads that tile.

#ifdef HOPPER

template <Major MAJOR>
__device__ __forceinline__ u64 operand_at(u32 tile, int k) {
  return descriptor(tile, MAJOR == K_MAJOR ? k * 32 : k * 16 * 128);
}

template <class T, Major LEFT, Major RIGHT, int N>
__device__ __forceinline__ void add_product(Sums (&sums)[N], u32 left, u32 right, int add = 1) {
#define INPUTS                                                                           \
  "l"(operand_at<LEFT>(left, k)), "l"(operand_at<RIGHT>(right, k)), "r"(add | k), "n"(int(LEFT)), \
      "n"(int(RIGHT))
#define ONE_TILE(TYPE)                                                                   \
  asm volatile(WGMMA("64", TYPE, "%34", "{" FIRST_32 "}, %32, %33, add, 1, 1, %35, %36") \
               : ALL_SUMS(sums[0])                                                       \
               : INPUTS)
#define TWO_TILES(TYPE)                                                                       \
  asm volatile(                                                                               \
      WGMMA("128", TYPE, "%66", "{" FIRST_32 "," NEXT_32 "}, %64, %65, add, 1, 1, %67, %68") \
      : ALL_SUMS(sums[0]), ALL_SUMS(sums[1])                                                  \
      : INPUTS)
#define FOUR_TILES(TYPE)                                                                          \
  asm volatile(WGMMA("256", TYPE, "%130",                                                         \
                     "{" FIRST_32 "," NEXT_32 "," LAST_64 "}, %128, %129, add, 1, 1, %131, %132") \
               : ALL_SUMS(sums[0]), ALL_SUMS(sums[1]), ALL_SUMS(sums[2]), ALL_SUMS(sums[3])       \
               : INPUTS)
  each<4>([&](int k) {
    if constexpr (N == 1) {
      FOR_HALF_TYPE(T, ONE_TILE);
    } else if constexpr (N == 2) {
      FOR_HALF_TYPE(T, TWO_TILES);
    } else {
      FOR_HALF_TYPE(T, FOUR_TILES);
    }
  });
#undef INPUTS
#undef ONE_TILE
#undef TWO_TILES
#undef FOUR_TILES
}

template <class T, Major RIGHT, int N>
__device__ __forceinline__ void add_product(Sums (&sums)[N], const Panel<T>& left, u32 right) {
  each<4>([&](int k) {
    wgmma<T, N, RIGHT == MN_MAJOR>(sums, &left.words[4 * k], operand_at<RIGHT>(right, k));
  });
}

template <class T>
__device__ __forceinline__ void pin(Panel<T>& panel) {
  each<16>([&](int i) { asm volatile("" : "+r"(panel.words[i])::"memory"); });
}

template <class... Values>
__device__ __forceinline__ void prepare(Values&... values) {
  (pin(values), ...);
}

__device__ __forceinline__ void show_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#else

template <class T, Major RIGHT, int N>
__device__ __forceinline__ void add_product(Sums (&sums)[N], const Panel<T>& left, u32 right) {
  each<4>([&](int k) {
    each<4 * N>([&](int n) {
      u32 b[4];
      const u32 tile = right + n / 4 * TILE_BYTES;
      if constexpr (RIGHT == K_MAJOR) {
        const u32 row = n % 4 * 16 + lane() / 16 * 8 + lane() % 8;
        load_matrices<false>(b, chunk_at(tile, row, 2 * k + lane() / 8 % 2));
      } else {
        load_matrices<true>(b, chunk_at(tile, 16 * k + lane() % 16, n % 4 * 2 + lane() / 16));
      }
      mma<T>(sums[n / 4], n % 4, &left.words[4 * k], b);
    });
  });
}

template <class T, Major LEFT, Major RIGHT, int N>
__device__ __forceinline__ void add_product(Sums (&sums)[N], u32 left, u32 right, int add = 1) {
  if (!add) each<N>([&](int n) { sums[n] = {}; });
  add_product<T, RIGHT>(sums, load_panel<T, LEFT>(left), right);
}

template <class Start>
__device__ __forceinline__ void as_one_product(Start start) {
  start();
}

template <class... Values>
__device__ __forceinline__ void prepare(Values&...) {}

__device__ __forceinline__ void show_to_products() {}

#endif
