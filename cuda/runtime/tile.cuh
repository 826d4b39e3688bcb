// Products of 64×64 tiles of halves on tensor cores. A warpgroup, which is four warps, computes
// each product.
//
// Hopper runs them as asynchronous wgmma, and other GPUs from sm_80 on as mma. Both lay results out
// alike: a warp has 16 rows, and element i of a thread is at row `Sums::row(i)` and column
// `Sums::column(i)`.
#pragma once
#include "reduce/reduce.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER
#endif

constexpr int TILE = 64;
constexpr u32 TILE_BYTES = TILE * TILE * 2;
constexpr u32 WARPGROUP = 128;

__device__ __forceinline__ u32 lane() { return threadIdx.x % WARP; }

// The first of this warp's rows in a tile.
__device__ __forceinline__ u32 warp_row() { return threadIdx.x % WARPGROUP / WARP * 16; }

// The address of a 16-byte chunk of a tile's row.
//
// A tile is known by its address in shared memory, a multiple of 1,024. Each row's eight chunks are
// swizzled by the row's number, which spreads a column over all banks and is what wgmma and TMA
// expect. A wider matrix is several panels, one after the other, each 64 columns wide and some
// tiles high.
__device__ __forceinline__ u32 chunk_at(u32 tile, u32 row, u32 chunk) {
  return tile + row * 128 + ((chunk ^ (row % 8)) << 4);
}

template <class T>
__device__ __forceinline__ T* in_shared(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// A thread's 32 accumulators of a 64×64 result. They lie in two rows, 8 apart.
struct Sums {
  float values[32];

  // Which of the thread's two rows element i is in.
  static __device__ constexpr int half(int i) { return i % 4 / 2; }
  // How far element i is from the thread's first column.
  static __device__ constexpr int offset(int i) { return i / 4 * 8 + i % 2; }
  static __device__ __forceinline__ int row(int i) { return warp_row() + lane() / 4 + half(i) * 8; }
  static __device__ __forceinline__ int column(int i) { return threadIdx.x % 4 * 2 + offset(i); }
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
};

// Calls `body(i)` for each i below N, unrolled, so that arrays stay in registers.
template <int N = 32, class Body>
__device__ __forceinline__ void each(Body body) {
#pragma unroll
  for (int i = 0; i < N; ++i) body(i);
}

// Reduces `value` over the four threads that share a row.
template <class Op>
__device__ __forceinline__ float across_row(float value, Op op) {
  value = op(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return op(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

__device__ __forceinline__ float row_sum(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

// Loads four 8×8 matrices from shared memory. Each group of eight lanes gives the addresses of one
// matrix's rows.
template <bool TRANSPOSED>
__device__ __forceinline__ void load_matrices(u32* words, u32 row_address) {
#define ASM(TRANS)                                                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])         \
               : "r"(row_address)                                                       \
               : "memory")
  if constexpr (TRANSPOSED) {
    ASM(".trans");
  } else {
    ASM("");
  }
#undef ASM
}

// A left operand of N tiles side by side, in registers: four words for each 16 columns.
template <class T, int N>
struct Halves {
  u32 words[16 * N];

  __device__ __forceinline__ explicit Halves(const Sums (&sums)[N]) {
    each<16 * N>([&](int i) {
      const float* pair = &sums[i / 16].values[i % 16 * 2];
      words[i] = Pack<T, 2>::round({pair[0], pair[1]}).words[0];
    });
  }
};

// A left operand that stays in shared memory. Holding it in registers across a loop is no faster,
// and ptxas 13.0 then overwrites those registers after their first wgmma.
template <class T, int N>
struct Tiles {
  u32 tile;
};

// Scales the sums, by one of `factors` for each of the thread's two rows, and writes them to the
// first `rows` and `columns` of `matrix`. They pass through the free shared memory at `tile`, so
// that each thread can store 16 bytes at once.
template <class T, int PANELS>
__device__ __forceinline__ void store_tiles(Sums (&sums)[PANELS], const float (&factors)[2],
                                            u32 tile, T* matrix, u64 stride, int rows,
                                            int columns) {
  each<32 * PANELS>([&](int i) { sums[i / 32][i % 32] *= factors[Sums::half(i)]; });
  const Halves<T, PANELS> halves(sums);
  each<16 * PANELS>([&](int i) {
    const u32 panel = tile + i / 16 * TILE_BYTES;
    const u32 address = chunk_at(panel, Sums::row(2 * i), i % 16 / 2) + threadIdx.x % 4 * 4;
    *in_shared<u32>(address) = halves.words[i];
  });
  __syncwarp();
  each<4 * PANELS>([&](int i) {
    const int row = warp_row() + i / PANELS * 4 + lane() / 8;
    const int chunk = threadIdx.x % 8;
    const int column = i % PANELS * TILE + chunk * 8;
    const u32 panel = tile + i % PANELS * TILE_BYTES;
    const auto values = Pack<T, 8>::load(in_shared<uint4>(chunk_at(panel, row, chunk)), 0);
    if (row < rows && column < columns) {
      values.store(matrix, row * stride + column);
    }
  });
}

// Runs `ASM("f16")` or `ASM("bf16")`, whichever is T's name in PTX.
#define FOR_HALF_TYPE(T, ASM)           \
  if constexpr (std::is_same_v<T, f16>) \
    ASM("f16");                         \
  else                                  \
    ASM("bf16")

// Adds a 16×16 by 16×8 product to a warp's sums. With `row` = lane / 4 and `pair` = lane % 4:
//
// - `a` has two neighbouring terms of `row`, of `row` + 8, and then two later terms of each.
// - `b` has those same four terms of the column `row`.
// - `sums` has the columns 2·`pair` and 2·`pair` + 1 of `row`, and then of `row` + 8.
//
// A sum does not depend on which term a lane calls its first. So a lane can take all four from one
// load of 16 bytes, as long as it does so for both operands.
template <class T>
__device__ __forceinline__ void mma_fragment(float* sums, const u32 (&a)[4], const u32 (&b)[2]) {
#define ASM(TYPE)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  FOR_HALF_TYPE(T, ASM);
#undef ASM
}

// Adds 32 terms, of which each lane has loaded eight: of its two rows, and of its column.
template <class T>
__device__ __forceinline__ void mma_packs(float* sums, const Pack<T, 8>& upper,
                                          const Pack<T, 8>& lower, const Pack<T, 8>& column) {
  each<2>([&](int step) {
    const int word = 2 * step;
    mma_fragment<T>(
        sums, {upper.words[word], lower.words[word], upper.words[word + 1], lower.words[word + 1]},
        {column.words[word], column.words[word + 1]});
  });
}

// Transposes the 8×8 matrix of halves of which each lane holds two.
__device__ __forceinline__ u32 transposed(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Both headers below define these functions, in which `right` has PANELS panels of HEIGHT tiles:
//
// - multiply_transposed(sums[HEIGHT], left, right) starts sums = left · rightᵀ.
// - multiply_add(sums[PANELS], left, right) starts sums += left · right.
// - await_products<PENDING>(results...) waits for all products but the latest PENDING.

#ifdef HOPPER
#include "runtime/wgmma.cuh"
#else
#include "runtime/mma.cuh"
#endif
