// The products that tile.cuh describes, for GPUs from sm_80 on other than Hopper. They use `mma`,
// so each product is done when its function returns.
#pragma once

// Adds a 16×16 by 16×16 product to columns 16n to 16n + 15 of the warp's sums. One instruction
// covers 8 columns.
template <class T>
__device__ __forceinline__ void mma(Sums& sums, int n, const u32* a, const u32 (&b)[4]) {
  each<2>([&](int half) {
    mma_fragment<T>(&sums[8 * n + 4 * half], {a[0], a[1], a[2], a[3]},
                    {b[2 * half], b[2 * half + 1]});
  });
}

template <class T, int PANELS>
__device__ __forceinline__ void multiply_transposed(Sums (&sums)[1], const Tiles<T, PANELS>& left,
                                                    u32 right) {
  sums[0] = {};
  // Each step k adds 16 terms, which are two chunks of a row.
  each<4 * PANELS>([&](int k) {
    u32 a[4];
    u32 b[4];
    const u32 left_panel = left.tile + k / 4 * TILE_BYTES;
    const u32 left_row = warp_row() + lane() % 16;
    const u32 left_chunk = k % 4 * 2 + lane() / 16;
    load_matrices<false>(a, chunk_at(left_panel, left_row, left_chunk));
    each<4>([&](int n) {
      const u32 panel = right + k / 4 * TILE_BYTES;
      const u32 row = n * 16 + lane() / 16 * 8 + lane() % 8;
      const u32 chunk = k % 4 * 2 + lane() / 8 % 2;
      load_matrices<false>(b, chunk_at(panel, row, chunk));
      mma<T>(sums[0], n, a, b);
    });
  });
}

template <class T, int PANELS>
__device__ __forceinline__ void multiply_add(Sums (&sums)[PANELS], Halves<T, 1>& left, u32 right) {
  each<4>([&](int k) {
    each<4 * PANELS>([&](int n) {
      u32 b[4];
      const u32 panel = right + n / 4 * TILE_BYTES;
      const u32 row = k * 16 + lane() % 16;
      const u32 chunk = n % 4 * 2 + lane() / 16;
      load_matrices<true>(b, chunk_at(panel, row, chunk));
      mma<T>(sums[n / 4], n % 4, &left.words[4 * k], b);
    });
  });
}

// No product is ever pending here.
template <int PENDING, class... Results>
__device__ __forceinline__ void await_products(Results&...) {}
