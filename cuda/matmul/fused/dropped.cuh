// The adapters' share of an input's gradient, when they have dropout.
//
// A mask applies to an adapter's product and not to the sums of all terms. So each adapter's
// product goes to registers of its own, a panel at a time, and is masked as it is added.
#pragma once
#include "matmul/fused/ring.cuh"

// Starts to add the product of the kth 16 elements of a step's depth, for one panel. The right
// operand is [depth, columns].
template <class T>
__device__ __forceinline__ void multiply_panel(Sums& sums, u32 left, u32 right, int k) {
  const u64 rows = descriptor(left & WITHIN_BLOCK, k * 32);
  const u64 columns = descriptor(right & WITHIN_BLOCK, k * 16 * 128);
#define ASM(TYPE)                                                                    \
  asm volatile(WGMMA("64", TYPE, "1", "{" FIRST_32 "}, %32, %33, add, 1, 1, 0, 1")   \
               : ALL_SUMS(sums)                                                      \
               : "l"(rows), "l"(columns))
  FOR_HALF_TYPE(T, ASM);
#undef ASM
}

// Takes the last term's steps from the ring. `first_row` is the warp's first row in the result.
template <class T>
__device__ __forceinline__ void add_dropped_term(Sums (&sums)[PANELS], Ring& ring,
                                                 const GemmArgs& args, u32 group, int first_row,
                                                 int first_column) {
  const int depth = args.depths[args.terms - 1];
  const u64 first_square = square_at(first_row, first_column, args.columns[0]);
  const u32 thread_factor = square_factor(Sums::row(0), Sums::column(0));
  int adapter = 0;
  int start = 0;
  // ptxas serializes all of a kernel's products if one of these loops could be skipped, or if a
  // product stayed pending from one turn to the next.
#pragma unroll 1
  do {
    const u32 slot = ring.take();
    const int step_start = start;
    const int step_end = min(depth, step_start + TILE);
#pragma unroll 1
    do {
      const int end = min(args.stretch_ends[adapter], step_end);
      const Dropout& dropout = args.dropouts[adapter];
      const u64 key = dropout.key();
      each<PANELS>([&](int n) {
        Sums product[1] = {};
        pin(product);
        int at = start;
#pragma unroll 1
        do {
          as_one_product([&] {
            multiply_panel<T>(product[0], slot + group * TILE_BYTES,
                              slot + HALF_BYTES + n * TILE_BYTES, (at - step_start) / 16);
          });
          await_products<0>(product);
          at += 16;
        } while (at < end);
        const u32 word = square_word(key, first_square + n) * thread_factor;
        each([&](int i) {
          const u32 bits = word * square_factor(8 * Sums::half(i), Sums::offset(i));
          if (bits >= dropout.threshold) sums[n][i] = fmaf(product[0][i], dropout.scale, sums[n][i]);
        });
      });
      if (end == args.stretch_ends[adapter]) ++adapter;
      start = end;
    } while (start < step_end);
    ring.release(0);
  } while (start < depth);
}
