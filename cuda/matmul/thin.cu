// The products of LoRA's adapters: a large matrix x with thin factors, of rank 16 at most.
//
//   by row:    x · factor,  which has a row for each row of x
//   by column: xᵀ · factor, which has a row for each column of x
//
// Both are bound by reading x, so one pass makes both, and applies any dropout on the way. x goes
// from global memory straight into mma's registers: a thread loads 8 neighbouring columns, and the
// factors are loaded in that same order of the columns. Blocks write partial sums, which
// `finish` adds in a fixed order. src/kernels/matmul/thin/cuda.rs mirrors the arguments.
#include "elementwise/random.cuh"

#if __CUDA_ARCH__ >= 800
#include "runtime/tile.cuh"

constexpr int MAX_JOBS = 12;
constexpr int RANK = 16;
constexpr u32 WARPS = 8;
constexpr u32 THREADS = WARPS * WARP;
// A warp walks down a strip of this many columns, which is one square of a dropout's mask.
constexpr u32 STRIP = SQUARE;
// mma takes 16 rows at a time, and a step is two such slabs.
constexpr u32 SLAB_ROWS = 16;
constexpr u32 STEP_ROWS = 2 * SLAB_ROWS;

// A matrix of `rank` columns, in any layout.
struct Thin {
  u16* values;
  u32 row_stride;
  u32 rank_stride;

  __device__ __forceinline__ u16* at(u32 row, u32 column) const {
    return values + u64(row) * row_stride + u64(column) * rank_stride;
  }
};

struct Part {
  Thin factor;
  Thin out;
  // By row it is [slices][rows][RANK], and by column [bands][RANK][columns].
  float* partials;
  float scale;
};

struct Job {
  // A dense matrix whose `columns` are a multiple of 8.
  const u16* x;
  Part by_row;
  Part by_column;
  Dropout dropout;
  u32 columns;
  u32 rank;
  // A slice is the columns of one block. The jobs' slices follow each other along the grid.
  u32 first_slice;
  u32 slices;
};

struct ThinArgs {
  Job jobs[MAX_JOBS];
  // The result of `expand`.
  void* sum;
  u32 job_count;
  u32 rows;
  // A band is the rows of one block, which are a multiple of STEP_ROWS.
  u32 band_rows;
  u32 bands;
};

// In mma's operands, a lane's `group` is a row and its `place` chooses a pair of columns.
__device__ __forceinline__ u32 group() { return lane() / 4; }
__device__ __forceinline__ u32 place() { return lane() % 4; }

// The first of a lane's 8 columns in one half of a strip.
__device__ __forceinline__ u32 own_column(u32 strip, int half) {
  return strip + 32 * half + 8 * place();
}

// An element of a factor of `rows`, or zero outside it.
__device__ __forceinline__ u32 element(const Thin& factor, u32 rows, u32 rank, u32 row, u32 column) {
  return row < rows && column < rank ? *factor.at(row, column) : 0;
}

__device__ __forceinline__ u32 pair_of(u32 low, u32 high) { return low | high << 16; }

// The word of a lane's first element in the slab at `row`. Its other elements are at fixed places
// from that one.
__device__ __forceinline__ u32 slab_word(u64 key, u32 row, u32 strip, u32 columns) {
  const u32 word = square_word(key, square_at(row, strip, columns));
  return word * square_factor(group(), 8 * place()) * square_factor(row & 48, 0);
}

// Loads a pack of x past L1. A warp reads only 64 bytes of a row at a time, so this also asks L2 for
// the 256 around them, which memory delivers faster in one piece.
template <class T>
__device__ __forceinline__ Pack<T, 8> load_once(const u16* at) {
  Pack<T, 8> pack;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
               : "l"(at));
  return pack;
}

// A lane's share of 16 rows of a strip, and of the same rows of the factor by column.
template <class T>
struct Slab {
  // By the row, `group` or 8 further, and then by the half of the strip.
  Pack<T, 8> x[2][2];
  // The elements of factorᵀ as mma's left operand. They are paired only when they are used, so
  // that nothing waits for the loads until then.
  u32 factor[8];

  template <bool BY_COLUMN>
  __device__ __forceinline__ void load(const Job& job, u32 first_row, u32 end_row, u32 strip) {
    each<4>([&](int i) {
      const u32 row = first_row + group() + 8 * (i / 2);
      const u32 column = own_column(strip, i % 2);
      x[i / 2][i % 2] = {};
      if (row < end_row && column < job.columns) {
        x[i / 2][i % 2] = load_once<T>(job.x + u64(row) * job.columns + column);
      }
    });
    if constexpr (BY_COLUMN) {
      each<8>([&](int i) {
        const u32 row = first_row + 2 * place() + i % 2 + 8 * (i / 4);
        factor[i] = element(job.by_column.factor, end_row, job.rank, row, group() + 8 * (i / 2 % 2));
      });
    }
  }

  // Zeroes the dropped elements. `finish` scales the others.
  __device__ __forceinline__ void drop(u32 word, u32 threshold) {
    each<16>([&](int i) {
      const u32 row = 8 * (i / 8);
      const u32 column = 32 * (i / 4 % 2) + 2 * (i % 4);
      u32& pair = x[i / 8][i / 4 % 2].words[i % 4];
      if (word * square_factor(row, column) < threshold) pair &= 0xffff0000;
      if (word * square_factor(row, column + 1) < threshold) pair &= 0xffff;
    });
  }
};

template <class T, bool BY_ROW, bool BY_COLUMN, bool DROPS>
__device__ __forceinline__ void thin_products(const ThinArgs& args) {
  // Each warp's sums by row, for two steps in turn, so that one barrier a step is enough.
  __shared__ float2 staged[2][WARPS][WARPS][WARP];
  u32 index = 0;
  while (index + 1 < args.job_count && blockIdx.x >= args.jobs[index + 1].first_slice) ++index;
  const Job& job = args.jobs[index];
  const u32 warp = threadIdx.x / WARP;
  const u32 slice = blockIdx.x - job.first_slice;
  const u32 strip = (slice * WARPS + warp) * STRIP;
  const u32 first_row = blockIdx.y * args.band_rows;
  const u32 end_row = min(first_row + args.band_rows, args.rows);

  Slab<T> slabs[2];
  each<2>([&](int s) {
    slabs[s].template load<BY_COLUMN>(job, first_row + s * SLAB_ROWS, end_row, strip);
  });
  // The factor by row as mma's right operand: by the half of the rank, and then as a row of x is.
  u32 factor[2][2][4];
  if constexpr (BY_ROW) {
    each<16>([&](int i) {
      const u32 row = own_column(strip, i / 4 % 2) + 2 * (i % 4);
      const u32 column = group() + 8 * (i / 8);
      const auto get = [&](u32 row) {
        return element(job.by_row.factor, job.columns, job.rank, row, column);
      };
      factor[i / 8][i / 4 % 2][i % 4] = pair_of(get(row), get(row + 1));
    });
  }
  const u64 key = DROPS ? job.dropout.key() : 0;

  // The transposed sums by column, for each word of a row of x.
  float by_column[2][4][4] = {};
  u32 turn = 0;
  for (u32 row = first_row; row < end_row; row += STEP_ROWS, turn ^= 1) {
    each<2>([&](int s) {
      Slab<T>& slab = slabs[s];
      const u32 slab_row = row + s * SLAB_ROWS;
      if constexpr (DROPS) {
        slab.drop(slab_word(key, slab_row, strip, job.columns), job.dropout.threshold);
      }
      if constexpr (BY_ROW) {
        float by_row[2][4] = {};
        each<4>([&](int k) {
          const u32* upper = &slab.x[0][k / 2].words[k % 2 * 2];
          const u32* lower = &slab.x[1][k / 2].words[k % 2 * 2];
          each<2>([&](int n) {
            const u32* right = &factor[n][k / 2][k % 2 * 2];
            mma_fragment<T>(by_row[n], {upper[0], lower[0], upper[1], lower[1]},
                            {right[0], right[1]});
          });
        });
        each<4>([&](int i) {
          const float* sums = &by_row[i / 2][i % 2 * 2];
          staged[turn][warp][4 * s + i][lane()] = make_float2(sums[0], sums[1]);
        });
      }
      if constexpr (BY_COLUMN) {
        u32 left[4];
        each<4>([&](int i) { left[i] = pair_of(slab.factor[2 * i], slab.factor[2 * i + 1]); });
        each<8>([&](int i) {
          const u32 upper = transposed(slab.x[0][i / 4].words[i % 4]);
          const u32 lower = transposed(slab.x[1][i / 4].words[i % 4]);
          mma_fragment<T>(by_column[i / 4][i % 4], left, {upper, lower});
        });
      }
      slab.template load<BY_COLUMN>(job, slab_row + STEP_ROWS, end_row, strip);
    });

    if constexpr (BY_ROW) {
      // Each warp adds up one of the eight pairs that a lane has staged.
      __syncthreads();
      float2 sum = {0, 0};
      each<WARPS>([&](int other) {
        sum.x += staged[turn][other][warp][lane()].x;
        sum.y += staged[turn][other][warp][lane()].y;
      });
      const u32 own_row = row + warp / 4 * SLAB_ROWS + warp % 2 * 8 + group();
      const u64 at = (u64(slice) * args.rows + own_row) * RANK + warp / 2 % 2 * 8 + 2 * place();
      if (own_row < end_row) *reinterpret_cast<float2*>(job.by_row.partials + at) = sum;
    }
  }

  if constexpr (BY_COLUMN) {
    each<4>([&](int i) {
      const u32 column = own_column(strip, i % 2);
      float sums[8];
      each<8>([&](int j) { sums[j] = by_column[i % 2][j / 2][i / 2 * 2 + j % 2]; });
      const u64 at = (u64(blockIdx.y) * RANK + group() + 8 * (i / 2)) * job.columns + column;
      if (column < job.columns) Pack<f32, 8>::round(sums).store(job.by_column.partials, at);
    });
  }
}

// Adds up the partial sums. The grid has the elements, and then each job's two parts.
template <class T>
__device__ __forceinline__ void finish(const ThinArgs& args) {
  const Job& job = args.jobs[blockIdx.y / 2];
  const bool is_by_row = blockIdx.y % 2 == 0;
  const Part& part = is_by_row ? job.by_row : job.by_column;
  const u32 len = (is_by_row ? args.rows : job.columns) * RANK;
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  const u32 row = is_by_row ? index / RANK : index % job.columns;
  const u32 column = is_by_row ? index % RANK : index / job.columns;
  if (!part.partials || index >= len || column >= job.rank) return;
  const u32 count = is_by_row ? job.slices : args.bands;
  float sum = 0;
#pragma unroll 16
  for (u32 i = 0; i < count; ++i) sum += part.partials[u64(i) * len + index];
  Pack<T, 1>::round({sum * part.scale}).store(part.out.at(row, column), 0);
}

// The other direction: sum = Σ dropout(factor by column · factor by rowᵀ) over the jobs, which has
// the shape of x. A warp computes one step of one strip.
template <class T>
__device__ __forceinline__ void expand(const ThinArgs& args) {
  const u32 columns = args.jobs[0].columns;
  const u32 strip = (blockIdx.y * WARPS + threadIdx.x / WARP) * STRIP;
  const u32 first_row = blockIdx.x * STEP_ROWS;
  if (strip >= columns) return;

  // By the slab, by its row for this lane, and by the half of the strip.
  float sums[2][2][2][8] = {};
  for (u32 index = 0; index < args.job_count; ++index) {
    const Job& job = args.jobs[index];
    const u64 key = job.dropout.key();
    u32 left[2][4];
    u32 words[2];
    each<2>([&](int s) {
      const u32 slab_row = first_row + s * SLAB_ROWS;
      words[s] = slab_word(key, slab_row, strip, columns);
      each<4>([&](int i) {
        const auto get = [&](u32 column) {
          const u32 row = slab_row + group() + 8 * (i % 2);
          return element(job.by_column.factor, args.rows, job.rank, row, column);
        };
        const u32 column = 2 * place() + 8 * (i / 2);
        left[s][i] = pair_of(get(column), get(column + 1));
      });
    });
    each<8>([&](int i) {
      // The product's columns are in the order that leaves a lane with 8 neighbours.
      const u32 offset = 32 * (i / 4) + 2 * (i % 4);
      const auto get = [&](u32 column) {
        const u32 row = strip + offset + 8 * (group() / 2) + group() % 2;
        return element(job.by_row.factor, columns, job.rank, row, column);
      };
      const u32 first = pair_of(get(2 * place()), get(2 * place() + 1));
      const u32 second = pair_of(get(2 * place() + 8), get(2 * place() + 9));
      each<2>([&](int s) {
        float product[4] = {};
        mma_fragment<T>(product, left[s], {first, second});
        each<4>([&](int j) {
          const u32 bits = words[s] * square_factor(8 * (j / 2), offset + j % 2);
          float& sum = sums[s][j / 2][i / 4][i % 4 * 2 + j % 2];
          if (bits >= job.dropout.threshold) sum = fmaf(product[j], job.dropout.scale, sum);
        });
      });
    });
  }
  each<8>([&](int i) {
    const u32 row = first_row + 8 * (i / 2) + group();
    const u32 column = own_column(strip, i % 2);
    if (row < args.rows && column < columns) {
      Pack<T, 8>::round(sums[i / 4][i / 2 % 2][i % 2]).store(args.sum, u64(row) * columns + column);
    }
  });
}

#define PRODUCTS(name, T, ...) \
  KERNEL(name##_##T, ThinArgs, THREADS, 2) { thin_products<T, __VA_ARGS__>(args); }
#define KERNELS(T)                                           \
  PRODUCTS(both, T, true, true, false)                       \
  PRODUCTS(by_row, T, true, false, false)                    \
  PRODUCTS(by_column, T, false, true, false)                 \
  PRODUCTS(by_row_dropped, T, true, false, true)             \
  PRODUCTS(by_column_dropped, T, false, true, true)          \
  KERNEL(finish_##T, ThinArgs, THREADS) { finish<T>(args); } \
  KERNEL(expand_##T, ThinArgs, THREADS) { expand<T>(args); }

KERNELS(f16)
KERNELS(bf16)
#endif
