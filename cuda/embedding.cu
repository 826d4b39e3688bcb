// A table lookup, and its gradient summed in f32 and in a fixed order.
#include "indices.cuh"

constexpr u32 THREADS = 256, WARPS = THREADS / WARP;

struct EmbeddingArgs {
  u64 count, width;
  const u32* ids;
  void *table, *rows;  // Forward reads the table and writes the rows; backward adds the rows to the table.
  u32 table_dtype, rows_dtype;
};

// A warp for each id. Set bits are NaN in every float type, which is what a bad id gets.
template <class Unit>
__device__ __forceinline__ void copy_row(const EmbeddingArgs& args, u64 row, u64 units, Unit poison) {
  const u32 id = args.ids[row];
  for (u64 i = threadIdx.x % WARP; i < units; i += WARP) {
    static_cast<Unit*>(args.rows)[row * units + i] = id == OUT_OF_RANGE ? poison : static_cast<const Unit*>(args.table)[id * units + i];
  }
}

KERNEL(gather, EmbeddingArgs, THREADS) {
  const u64 row = u64(blockIdx.x) * WARPS + threadIdx.x / WARP, bytes = args.width * (args.table_dtype == F32 ? 4 : 2);
  if (row >= args.count) return;
  if (bytes % 16 == 0) copy_row(args, row, bytes / 16, make_uint4(~0u, ~0u, ~0u, ~0u));
  else copy_row<unsigned short>(args, row, bytes / 2, 0xffff);
}

// The most ids in a launch, which bounds the search that each block makes.
constexpr u32 SEGMENT = 16384;
constexpr u32 LANE_COLUMNS = 24, TILE = LANE_COLUMNS * WARP;

// A block for each id. That of an id's first use sums all its uses, so no two blocks write one row.
KERNEL(scatter_add, EmbeddingArgs, THREADS) {
  __shared__ u32 uses[SEGMENT / WARP];
  __shared__ float staged[WARPS][TILE];
  const u32 id = args.ids[blockIdx.x], count = args.count, words = (count + WARP - 1) / WARP;
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  bool used_before = id == OUT_OF_RANGE;
#pragma unroll 8
  for (u32 word = warp; word < words; word += WARPS) {
    const u32 at = word * WARP + lane;
    const bool same = at < count && args.ids[at] == id;
    used_before |= same && at < blockIdx.x;
    const u32 bits = __ballot_sync(ALL_LANES, same);
    if (lane == 0) uses[word] = bits;
  }
  if (__syncthreads_or(used_before)) return;

  for (u64 first = 0; first < args.width; first += TILE) {
    float sums[LANE_COLUMNS] = {};
    with_type(args.rows_dtype, [&](auto type) {
      for (u32 word = blockIdx.x / WARP + warp; word < words; word += WARPS) {
        for (u32 bits = uses[word]; bits != 0; bits &= bits - 1) {
          const u64 start = (word * WARP + __ffs(bits) - 1) * args.width;
#pragma unroll
          for (u32 i = 0; i < LANE_COLUMNS; ++i) {
            const u64 column = first + i * WARP + lane;
            sums[i] += column < args.width ? Pack<decltype(type), 1>::load(args.rows, start + column)[0] : 0;
          }
        }
      }
    });
#pragma unroll
    for (u32 i = 0; i < LANE_COLUMNS; ++i) staged[warp][i * WARP + lane] = sums[i];
    __syncthreads();
    for (u32 i = threadIdx.x; i < TILE && first + i < args.width; i += THREADS) {
      const u64 at = id * args.width + first + i;
      float sum = load_any(args.table, args.table_dtype, at);
      for (u32 w = 0; w < WARPS; ++w) sum += staged[w][i];
      store_any(args.table, args.table_dtype, at, sum);
    }
    __syncthreads();
  }
}
