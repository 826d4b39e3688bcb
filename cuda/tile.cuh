// Products of 64×64 tiles of halves on tensor cores, by a block of four warps.
//
// Hopper runs them as asynchronous wgmma, and sm_80 and later as mma. Both lay results out alike: a
// warp has 16 rows, and element i of a thread is at row `Sums::row(i)` and column `Sums::column(i)`.
#pragma once
#include "async_copy.cuh"
#include "reduce.cuh"

constexpr u32 TILE = 64, TILE_BYTES = TILE * TILE * 2, TILE_THREADS = 128;

// A tile is its address in shared memory, a multiple of 1,024. Each row's eight 16-byte chunks are
// permuted by the row's number, which spreads a column over all banks and is what wgmma expects.
__device__ __forceinline__ u32 chunk_at(u32 tile, u32 row, u32 chunk) { return tile + row * 128 + ((chunk ^ (row % 8)) << 4); }

struct Sums {
  float values[32];
  static __device__ __forceinline__ u32 row(int i) { return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + i % 4 / 2 * 8; }
  static __device__ __forceinline__ u32 column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
};

// Sums rounded to halves, which are then laid out as a left operand.
template <class T>
struct Halves {
  u32 words[16];
  __device__ __forceinline__ explicit Halves(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < 16; ++i) words[i] = Pack<T, 2>::round({sums.values[2 * i], sums.values[2 * i + 1]}).words[0];
  }
};

// Starts copying a matrix's first `rows` and `columns` to tiles side by side, and zeros to the rest.
template <int PANELS, class T>
__device__ __forceinline__ void load_tiles(u32 tile, const T* matrix, u64 stride, int rows, u32 columns) {
  const u32 chunk = threadIdx.x % 8, row = threadIdx.x / 8, target = chunk_at(tile, row, chunk);
  const T* source = matrix + row * stride + chunk * 8;
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const bool inside = int(row + pass * 16) < rows && panel * TILE + chunk * 8 < columns;
      copy_async_or_zero(target + panel * TILE_BYTES + pass * 16 * 128, inside ? source + pass * 16 * stride + panel * TILE : matrix, inside);
    }
  }
}

// Waits until all tiles that the block has loaded can be multiplied.
__device__ __forceinline__ void await_tiles() {
  commit_copies();
  wait_for_copies(0);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
}

// Rounds the sums and writes them by way of the free tile, so that each thread stores 16 bytes at once.
template <class T>
__device__ __forceinline__ void store_tile(const Sums& sums, u32 tile, T* matrix, u64 stride, int rows, int columns) {
  const Halves<T> halves(sums);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(chunk_at(tile, Sums::row(2 * i), i / 2) + threadIdx.x % 4 * 4), "r"(halves.words[i]) : "memory");
  }
  __syncwarp();
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int row = threadIdx.x / WARP * 16 + pass * 4 + threadIdx.x % WARP / 8, chunk = threadIdx.x % 8;
    const uint4 bits = *static_cast<const uint4*>(__cvta_shared_to_generic(chunk_at(tile, row, chunk)));
    if (row < rows && chunk * 8 < columns) *reinterpret_cast<uint4*>(matrix + row * stride + chunk * 8) = bits;
  }
}

// Runs the statement that the macro `ASM` makes of T's name in PTX.
#define FOR_HALF_TYPE(T, ASM) \
  if constexpr (std::is_same_v<T, f16>) ASM("f16"); else ASM("bf16")

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Groups of eight rows are 1,024 bytes apart, and the top bits choose the 128-byte permutation.
__device__ __forceinline__ u64 descriptor(u32 address) { return u64(0x40000040) << 32 | 0x400000u | address >> 4; }

#define EIGHT_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define ALL_SUMS EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24)
#define WGMMA(TYPE) \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE \
  " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "

// Keeps the compiler from moving its own uses of the registers across this point.
__device__ __forceinline__ void pin(Sums& sums) { asm volatile("" : ALL_SUMS::"memory"); }

// Starts sums = left · rightᵀ, each PANELS tiles wide.
template <class T, int PANELS>
__device__ __forceinline__ void multiply_transposed(Sums& sums, u32 left, u32 right) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < 4 * PANELS; ++k) {
    const u32 offset = (k / 4 * TILE_BYTES + k % 4 * 32) >> 4;
#define ASM(TYPE) \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0; " WGMMA(TYPE) "%32, %33, add, 1, 1, 0, 0; }" \
               : ALL_SUMS : "l"(descriptor(left) + offset), "l"(descriptor(right) + offset), "r"(k))
    FOR_HALF_TYPE(T, ASM);
#undef ASM
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts sums[panel] += left · right's tile `panel`.
template <class T, int PANELS>
__device__ __forceinline__ void multiply_add(Sums (&panels)[PANELS], Halves<T>& left, u32 right) {
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(left.words[i])::"memory");
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) pin(panels[panel]);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    Sums& sums = panels[panel];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const u32* a = &left.words[4 * k];
#define ASM(TYPE) \
  asm volatile(WGMMA(TYPE) "{%32,%33,%34,%35}, %36, 1, 1, 1, 1;" \
               : ALL_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(right) + ((panel * TILE_BYTES + k * 16 * 128) >> 4)))
      FOR_HALF_TYPE(T, ASM);
#undef ASM
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all products but the latest PENDING. Then `pin` each result before using it.
template <int PENDING>
__device__ __forceinline__ void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

#else

// Four 8×8 matrices; each eighth of the lanes gives the rows of one.
template <bool TRANSPOSED>
__device__ __forceinline__ void load_matrices(u32 (&words)[4], u32 row_address) {
#define ASM(TRANS) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row_address) : "memory")
  if constexpr (TRANSPOSED) ASM(".trans"); else ASM("");
#undef ASM
}

// Adds a 16×16 by 16×16 product to columns 16n to 16n + 15.
template <class T>
__device__ __forceinline__ void mma(Sums& sums, int n, const u32* a, const u32 (&b)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* c = &sums[8 * n + 4 * half];
#define ASM(TYPE) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]))
    FOR_HALF_TYPE(T, ASM);
#undef ASM
  }
}

__device__ __forceinline__ void pin(Sums&) {}

template <class T, int PANELS>
__device__ __forceinline__ void multiply_transposed(Sums& sums, u32 left, u32 right) {
  const u32 lane = threadIdx.x % WARP;
  sums = {};
#pragma unroll
  for (int k = 0; k < 4 * PANELS; ++k) {
    u32 a[4], b[4];
    load_matrices<false>(a, chunk_at(left + k / 4 * TILE_BYTES, threadIdx.x / WARP * 16 + lane % 16, k % 4 * 2 + lane / 16));
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      load_matrices<false>(b, chunk_at(right + k / 4 * TILE_BYTES, n * 16 + lane / 16 * 8 + lane % 8, k % 4 * 2 + lane / 8 % 2));
      mma<T>(sums, n, a, b);
    }
  }
}

template <class T, int PANELS>
__device__ __forceinline__ void multiply_add(Sums (&panels)[PANELS], Halves<T>& left, u32 right) {
  const u32 lane = threadIdx.x % WARP;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int n = 0; n < 4 * PANELS; ++n) {
      u32 b[4];
      load_matrices<true>(b, chunk_at(right + n / 4 * TILE_BYTES, k * 16 + lane % 16, n % 4 * 2 + lane / 16));
      mma<T>(panels[n / 4], n % 4, &left.words[4 * k], b);
    }
  }
}

template <int PENDING>
__device__ __forceinline__ void await_products() {}

#endif
