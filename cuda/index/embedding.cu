// An embedding's lookup, and its gradient. The gradient is summed in f32 and in a fixed order, with
// no atomics: the first use of an id adds up all of its uses.
#include "index/indices.cuh"

constexpr u32 THREADS = 256;
constexpr u32 WARPS = THREADS / WARP;

struct EmbeddingArgs {
  u64 count;
  u64 width;
  const u32* ids;
  // The forward pass reads the table and writes the rows. The backward pass adds the rows to the
  // table.
  void* table;
  void* rows;
  u32 table_dtype;
  u32 rows_dtype;
};

// One warp copies the row of one id. An id that is out of range gets `poison`, whose bits are all
// set, which is NaN in every float type.
template <class Unit>
__device__ __forceinline__ void copy_row(const EmbeddingArgs& args, u64 row, u64 units,
                                         Unit poison) {
  const u32 id = args.ids[row];
  for (u64 i = threadIdx.x % WARP; i < units; i += WARP) {
    static_cast<Unit*>(args.rows)[row * units + i] =
        id == OUT_OF_RANGE ? poison : static_cast<const Unit*>(args.table)[id * units + i];
  }
}

KERNEL(gather, EmbeddingArgs, THREADS) {
  const u64 row = u64(blockIdx.x) * WARPS + threadIdx.x / WARP;
  const u64 bytes = args.width * (args.table_dtype == F32 ? 4 : 2);
  if (row >= args.count) return;
  if (bytes % 16 == 0) copy_row(args, row, bytes / 16, make_uint4(~0u, ~0u, ~0u, ~0u));
  else copy_row<unsigned short>(args, row, bytes / 2, 0xffff);
}

// The most ids in a launch, which bounds the search that each block makes.
constexpr u32 SEGMENT = 16384;
// The columns that one lane sums at a time, and those that a warp does.
constexpr u32 LANE_COLUMNS = 24;
constexpr u32 TILE = LANE_COLUMNS * WARP;

// How one use of an id stands to the other uses of that id.
enum Role : u32 { NOT_FIRST, ALONE, FIRST_OF_SEVERAL };

// One warp compares the id at `at` with all others, four at a time, since the ids are 16-byte
// aligned. An id that is out of range counts as `NOT_FIRST`, so that nothing is added for it.
__device__ __forceinline__ Role role_of(const EmbeddingArgs& args, u32 at) {
  const u32 id = args.ids[at];
  const u32 count = args.count;
  const u32 lane = threadIdx.x % WARP;
  const u32 whole = count / 4 * 4;
  bool before = id == OUT_OF_RANGE;
  bool after = false;
  const auto note = [&](u32 other, u32 place) {
    before |= other == id && place < at;
    after |= other == id && place > at;
  };
#pragma unroll 8
  for (u32 place = 4 * lane; place < whole; place += 4 * WARP) {
    const uint4 four = *reinterpret_cast<const uint4*>(args.ids + place);
    note(four.x, place);
    note(four.y, place + 1);
    note(four.z, place + 2);
    note(four.w, place + 3);
  }
  if (whole + lane < count) note(args.ids[whole + lane], whole + lane);
  if (__any_sync(ALL_LANES, before)) return NOT_FIRST;
  return __any_sync(ALL_LANES, after) ? FIRST_OF_SEVERAL : ALONE;
}

// Adds `term(i)` to element i of a pack of the table, which is f32 or has the rows' type.
template <class T, int N, class Term>
__device__ __forceinline__ void add_to_table(const EmbeddingArgs& args, u64 index, Term term) {
  const auto add = [&](auto type) {
    float sums[N];
    Pack<decltype(type), N>::load(args.table, index).unpack(sums);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += term(i);
    Pack<decltype(type), N>::round(sums).store(args.table, index);
  };
  if (args.table_dtype == F32) add(f32{});
  else add(T{});
}

// The whole block sums the uses of the id at `at`. Each warp takes every eighth run of 32 places.
template <class T, int N>
__device__ __forceinline__ void sum_uses(const EmbeddingArgs& args, u32 at, u32* uses,
                                         float (*staged)[TILE]) {
  constexpr int PACKS = LANE_COLUMNS / N;
  // This many rows are loaded together, since a frequent id has thousands and a load takes long.
  constexpr int AHEAD = N == 1 ? 1 : 12 / PACKS;
  const u32 id = args.ids[at];
  const u32 words = (args.count + WARP - 1) / WARP;
  const u32 lane = threadIdx.x % WARP;
  const u32 warp = threadIdx.x / WARP;
  const u32 first_word = at / WARP + warp;
  // Marks the places that have this id, with one bit each.
#pragma unroll 8
  for (u32 word = first_word; word < words; word += WARPS) {
    const u32 place = word * WARP + lane;
    const u32 other = args.ids[min(place, u32(args.count) - 1)];
    const u32 bits = __ballot_sync(ALL_LANES, place < args.count && other == id);
    if (lane == 0) uses[word] = bits;
  }
  __syncwarp();
  for (u64 first = 0; first < args.width; first += TILE) {
    float sums[PACKS][N] = {};
    u32 word = first_word;
    u32 bits = word < words ? uses[word] : 0;
    while (word < words) {
      Pack<T, N> packs[AHEAD][PACKS] = {};
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) {
        // The lowest set bit is the next use. Past the last use, the packs stay zero.
        while (bits == 0 && (word += WARPS) < words) bits = uses[word];
        const u64 start = (word * WARP + __ffs(bits) - 1) * args.width;
#pragma unroll
        for (int p = 0; p < PACKS; ++p) {
          const u64 column = first + (p * WARP + lane) * N;
          if (bits != 0 && column < args.width) {
            packs[k][p] = Pack<T, N>::load(args.rows, start + column);
          }
        }
        bits &= bits - 1;
      }
#pragma unroll
      for (int j = 0; j < AHEAD * LANE_COLUMNS; ++j) {
        const int pack = j / N % PACKS;
        sums[pack][j % N] += packs[j / LANE_COLUMNS][pack][j % N];
      }
    }
    // The warps' sums meet in shared memory, and are added in the order of the warps.
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      Pack<f32, N>::round(sums[p]).store(staged[warp], (p * WARP + lane) * N);
    }
    __syncthreads();
    for (u32 column = threadIdx.x * N; column < TILE && first + column < args.width;
         column += THREADS * N) {
      add_to_table<T, N>(args, id * args.width + first + column, [&](int i) {
        float sum = 0;
        for (u32 w = 0; w < WARPS; ++w) sum += staged[w][column + i];
        return sum;
      });
    }
    __syncthreads();
  }
}

template <class T, int N>
__device__ __forceinline__ void scatter(const EmbeddingArgs& args, Role* roles, u32* uses,
                                        float (*staged)[TILE]) {
  // A block's places lie far apart, since the first uses of frequent ids are all near the start.
  const u32 warp = threadIdx.x / WARP;
  const u32 at = warp * gridDim.x + blockIdx.x;
  const Role role = at < args.count ? role_of(args, at) : NOT_FIRST;
  if (threadIdx.x % WARP == 0) roles[warp] = role;
  // A warp adds the row of an id that is used once. The whole block then takes each other id in
  // turn.
  for (u64 column = threadIdx.x % WARP * N; role == ALONE && column < args.width;
       column += WARP * N) {
    const auto row = Pack<T, N>::load(args.rows, at * args.width + column);
    add_to_table<T, N>(args, args.ids[at] * args.width + column, [&](int i) { return row[i]; });
  }
  __syncthreads();
  for (u32 w = 0; w < WARPS; ++w) {
    if (roles[w] == FIRST_OF_SEVERAL) {
      sum_uses<T, N>(args, w * gridDim.x + blockIdx.x, uses, staged);
    }
  }
}

// A warp looks at each id. An id's first use sums all its uses, so no two blocks write one row.
KERNEL(scatter_add, EmbeddingArgs, THREADS, 2) {
  __shared__ Role roles[WARPS];
  __shared__ u32 uses[SEGMENT / WARP];
  __shared__ alignas(16) float staged[WARPS][TILE];
  with_type(args.rows_dtype, [&](auto type) {
    using T = decltype(type);
    if (args.width % WIDEST<T> == 0) scatter<T, WIDEST<T>>(args, roles, uses, staged);
    else scatter<T, 1>(args, roles, uses, staged);
  });
}

struct FewRowsArgs {
  u64 count;
  u64 width;
  const u32* ids;
  const void* rows;
  // [slices][entries][width]
  float* partials;
  u32 entries;
  u32 slice_length;
  u32 dtype;
};

// For a table of few rows, each of which many ids name. A warp takes 32 columns of one slice of the
// ids, and each lane adds up its own column of the table in shared memory.
KERNEL(sum_into_few_rows, FewRowsArgs, WARP) {
  extern __shared__ float table[];
  // This many rows are loaded together, since a load takes long.
  constexpr int AHEAD = 16;
  const u64 column_blocks = (args.width + WARP - 1) / WARP;
  const u64 slice = blockIdx.x / column_blocks;
  const u64 column = blockIdx.x % column_blocks * WARP + threadIdx.x;
  if (column >= args.width) return;
  float* sums = table + threadIdx.x;
  for (u32 entry = 0; entry < args.entries; ++entry) sums[entry * WARP] = 0;

  const u64 end = min(args.count, (slice + 1) * args.slice_length);
  with_type(args.dtype, [&](auto type) {
    for (u64 first = slice * args.slice_length; first < end; first += AHEAD) {
      u32 ids[AHEAD];
      float values[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        const u64 at = min(first + i, end - 1);
        ids[i] = args.ids[at];
        values[i] = Pack<decltype(type), 1>::load(args.rows, at * args.width + column)[0];
      }
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        if (first + i < end && ids[i] < args.entries) sums[ids[i] * WARP] += values[i];
      }
    }
  });
  for (u32 entry = 0; entry < args.entries; ++entry) {
    args.partials[(slice * args.entries + entry) * args.width + column] = sums[entry * WARP];
  }
}
