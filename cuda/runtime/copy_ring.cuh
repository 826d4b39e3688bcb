// Copies of tiles to shared memory by cp.async, and a ring buffer through which one warpgroup
// feeds the others with them. Unlike TMA, cp.async can gather rows and stop at any row.
#pragma once
#include "runtime/async_copy.cuh"
#include "runtime/barrier.cuh"
#include "runtime/tile_product.cuh"

// The start of the block's dynamic shared memory, aligned for tiles.
__device__ __forceinline__ u32 aligned_shared_memory() {
  extern __shared__ uint4 shared[];
  return (u32(__cvta_generic_to_shared(shared)) + 1023) & ~1023u;
}

// A matrix of halves in global memory. Its stride and its columns are multiples of 8.
struct Source {
  const void* first;
  u32 stride;
  int columns;
};

// Stands for a row that is outside the matrix.
constexpr u32 NO_ROW = ~0u;

// Each thread of a warpgroup copies a chunk of four rows of a tile. This is the row of a `pass`.
__device__ __forceinline__ int copied_row(int pass) {
  return threadIdx.x % WARPGROUP / 8 + 16 * pass;
}

// The address of a row. The compiler would otherwise keep the offsets of all a thread's rows in
// registers from step to step, and run out of them.
__device__ __forceinline__ const char* row_at(const char* first, u32 row, u32 stride) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(2 * stride));
  return first;
}

// A warpgroup starts to copy 64 columns from `column` on. `row_of(pass)` gives the source of
// `copied_row(pass)`. Elements outside the matrix arrive as zeros.
template <class RowOf>
__device__ __forceinline__ void gather_tile(u32 tile, const Source& source, int column,
                                            RowOf row_of) {
  const int own_column = column + threadIdx.x % 8 * 8;
  const char* first = static_cast<const char*>(source.first) + 2 * own_column;
  const u32 target = chunk_at(tile, copied_row(0), threadIdx.x % 8);
  each<4>([&](int pass) {
    const u32 row = row_of(pass);
    const bool is_inside = own_column < source.columns && row != NO_ROW;
    copy_async_or_zero(target + pass * 16 * 128, row_at(first, row, source.stride), is_inside);
  });
}

// The same for the rows from `row` on, of a matrix that ends before the row `end`.
__device__ __forceinline__ void copy_tile(u32 tile, const Source& source, int column, int row,
                                          int end) {
  const int own_column = column + threadIdx.x % 8 * 8;
  const int own_row = row + copied_row(0);
  const char* first = static_cast<const char*>(source.first) + 2 * own_column;
  const u32 target = chunk_at(tile, copied_row(0), threadIdx.x % 8);
  const int rows_left = own_column < source.columns ? end - own_row : 0;
  each<4>([&](int pass) {
    const char* chunk = row_at(first, own_row + 16 * pass, source.stride);
    copy_async_or_zero(target + pass * 16 * 128, chunk, 16 * pass < rows_left);
  });
}

// Waits until all of this thread's copies have landed.
__device__ __forceinline__ void await_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

struct CopyRing {
  static constexpr u32 MAX_SLOTS = 8;
  struct Barriers {
    Barrier full[MAX_SLOTS];
    Barrier empty[MAX_SLOTS];
  };

  Barriers& barriers;
  const u32 slots;
  const u32 slot_bytes;
  const u32 memory = aligned_shared_memory();
  // The slot that this thread fills or takes next, and the phase of its barriers.
  u32 index = 0;
  u32 parity = 0;

  // The whole block must construct it.
  __device__ __forceinline__ CopyRing(Barriers& barriers, u32 slots, u32 slot_bytes,
                                      u32 reading_warps)
      : barriers(barriers), slots(slots), slot_bytes(slot_bytes) {
    if (threadIdx.x < slots) {
      barriers.full[threadIdx.x].init(WARPGROUP);
      barriers.empty[threadIdx.x].init(reading_warps);
    }
    __syncthreads();
  }

  // The first address after the slots.
  __device__ __forceinline__ u32 end() const { return memory + slots * slot_bytes; }

  // The feeding warpgroup waits for a free slot, and `copy(address)` starts the copies into it.
  template <class Copy>
  __device__ __forceinline__ void fill(Copy copy) {
    barriers.empty[index].await(parity ^ 1);
    copy(memory + index * slot_bytes);
    // The thread arrives at the barrier when its copies have landed.
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                 :
                 : "r"(barriers.full[index].address())
                 : "memory");
    advance();
  }

  struct Slot {
    u32 index;
    u32 address;
  };

  // Waits for the next slot to be full. The barrier's phase ends only when the copies are in shared
  // memory, so products may read them at once, as in CUTLASS's kernels on cp.async.
  __device__ __forceinline__ Slot take() {
    barriers.full[index].await(parity);
    const Slot slot{index, memory + index * slot_bytes};
    advance();
    return slot;
  }

  // Each reading warp calls this when it is done with a slot.
  __device__ __forceinline__ void release(Slot slot) const {
    __syncwarp();
    if (lane() == 0) barriers.empty[slot.index].arrive();
  }

 private:
  __device__ __forceinline__ void advance() {
    ++index;
    if (index == slots) {
      index = 0;
      parity ^= 1;
    }
  }
};
