// The ring buffer in shared memory through which one thread of a block feeds its two warpgroups.
//
// A slot holds the block's two tiles of the left operand, and then four tiles of the right. It is
// free only once the warps of both blocks of the cluster have read it, since each block also writes
// to the other's slots.
#pragma once
#include "matmul/fused/args.cuh"

constexpr u32 SLOTS = 4;
constexpr u32 HALF_BYTES = 2 * TILE_BYTES;
constexpr u32 SLOT_BYTES = 3 * HALF_BYTES;
constexpr u32 READING_WARPS = 2 * WARPGROUP / WARP;

// The upper bits of an address name its block in the cluster, and a descriptor has no room for them.
constexpr u32 WITHIN_BLOCK = (1 << 18) - 1;

struct RingBarriers {
  Barrier full[SLOTS];
  Barrier empty[SLOTS];
};

struct Ring {
  RingBarriers& barriers;
  const u32 memory;
  // The number of slots that this thread has filled, or taken, so far.
  u32 count = 0;

  __device__ __forceinline__ u32 end() const { return memory + SLOTS * SLOT_BYTES; }
  __device__ __forceinline__ u32 slot() const { return memory + count % SLOTS * SLOT_BYTES; }

  // Waits for the next slot to be free, and announces copies of this many bytes. The caller starts
  // the copies, and then increments `count`.
  __device__ __forceinline__ void start_filling(u32 bytes) {
    barriers.empty[count % SLOTS].await(count / SLOTS % 2 ^ 1);
    barriers.full[count % SLOTS].announce(bytes);
  }

  // Copies tiles to `offset` in the slot, and with TO_BOTH to the other block's slot too. Elements
  // outside the matrix arrive as zeros.
  template <bool TO_BOTH>
  __device__ __forceinline__ void copy(u32 offset, const TensorMap& map, int row,
                                       int column) const {
#define ASM(OPTION, LAST)                                                                  \
  asm volatile(                                                                            \
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" OPTION \
      " [%0], [%1, {%2, %3}], [%4]" LAST ";"                                               \
      :                                                                                    \
      : "r"(slot() + offset), "l"(&map), "r"(column), "r"(row),                            \
        "r"(barriers.full[count % SLOTS].address()), "h"(u16(3))                           \
      : "memory")
    if constexpr (TO_BOTH) {
      ASM(".multicast::cluster", ", %5");
    } else {
      ASM("", "");
    }
#undef ASM
  }

  // Waits for the next slot to be full, and returns its address.
  __device__ __forceinline__ u32 take() {
    barriers.full[count % SLOTS].await(count / SLOTS % 2);
    const u32 taken = slot();
    ++count;
    return taken;
  }

  // Frees the slot that was taken last, or with an `age` of 1 the one before.
  __device__ __forceinline__ void release(u32 age) const {
    if (lane() < CLUSTER) barriers.empty[(count - 1 - age) % SLOTS].arrive_in(lane());
  }
};

// Loads all that one square needs: the operands of each term, and then the epilogue's inputs. With
// TRANSPOSED the right operands are [columns, depth], as a weight is in forward. Otherwise they are
// [depth, columns].
template <bool TRANSPOSED, Epilogue EPILOGUE>
__device__ __forceinline__ void feed(Ring& ring, const GemmArgs& args, Square square) {
  const u32 block_in_cluster = blockIdx.x % CLUSTER;
  const u32 half = (1 + block_in_cluster) * HALF_BYTES;
  // A piece is one panel of an epilogue's input, and a slot holds two. With two inputs the pieces
  // alternate between them: the low bit is the input, and SHIFT drops it to give the panel.
  constexpr u32 PIECES = INPUTS<EPILOGUE> * PANELS;
  constexpr u32 SHIFT = INPUTS<EPILOGUE> / 2;
  const int row = square.row + block_in_cluster * BLOCK_ROWS;
  const int part = IS_GLU<EPILOGUE> ? block_in_cluster : square.part;
  const int column = square.column + (IS_GLU<EPILOGUE> ? 0 : block_in_cluster * 2 * TILE);
  for (int term = 0; term < args.terms; ++term) {
    const int right = term * args.parts + part;
    for (int at = 0; at < args.depths[term]; at += TILE, ++ring.count) {
      ring.start_filling(SLOT_BYTES);
      ring.copy<false>(0, args.left[term], row, at);
      const int shifted = at - args.shifts[right];
      if (TRANSPOSED) {
        ring.copy<true>(half, args.right[right], column, shifted);
      } else {
        each<2>([&](int i) {
          ring.copy<true>(half + i * TILE_BYTES, args.right[right], shifted, column + i * TILE);
        });
      }

      // The epilogue's inputs are prefetched to L2 during the last steps. Otherwise all blocks
      // would wait for memory at the same time.
      constexpr int PREFETCH_GAP = 2;
      const u32 steps_left = u32(args.depths[0] - 1 - at) / TILE;
      if (PIECES != 0 && term == 0 && steps_left % PREFETCH_GAP == 0 &&
          int(steps_left) < int(PIECES * PREFETCH_GAP)) {
        const u32 piece = PIECES - 1 - steps_left / PREFETCH_GAP;
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
                     :
                     : "l"(&args.inputs[piece & SHIFT]),
                       "r"(square.column + (piece >> SHIFT) * TILE), "r"(row)
                     : "memory");
      }
    }
  }
  for (int first = 0; first < int(PIECES); first += 2, ++ring.count) {
    ring.start_filling(2 * HALF_BYTES);
    each<2>([&](int i) {
      ring.copy<false>(i * HALF_BYTES, args.inputs[i & SHIFT], row,
                       square.column + ((first + i) >> SHIFT) * TILE);
    });
  }
}
