// LayerNorm and RMSNorm, forward and backward. The residual's addition is fused into both, and the
// sums for the weight's and the bias's gradients into backward, so that each row is read once.
//
// blockDim.x threads share a row, and a block holds blockDim.y rows. The packed kernels load 16
// bytes at a time, and at most four packs a thread. The general kernels take wider rows, and rely on
// the cache to read a row again.
//
// The rows may be those of several samples, each with a weight and a bias of its own.
#include "norm/row_packs.cuh"
#include "reduce/reduce.cuh"

// What backward needs of a row. `shift` makes up for the rounding of `mean`, which would otherwise
// be most of the error on rows whose mean is far larger than their spread.
struct alignas(16) RowStats {
  float mean;
  float rstd;
  float shift;
  float unused;
  __device__ float normalize(float x) const { return fmaf(x - mean, rstd, shift); }
};

struct Shape {
  u64 rows;
  u64 width;
  u64 samples;
  u64 sample_rows;
  u32 dtype;
  u32 weight_dtype;
  u32 centered;
  float eps;

  __device__ u64 sample_of(u64 row) const { return samples == 1 ? 0 : row / sample_rows; }
};

// The index in the weight and the bias of a row's first pack. For ragged rows, each sample's weight
// is repeated for as many rows as a pack has elements, so that its packs are aligned as the row's.
template <class T, int PACKS, bool RAGGED>
__device__ __forceinline__ u64 weight_start(const RowPacks<T, PACKS, RAGGED>& packs, u64 sample,
                                            u64 row) {
  return (RAGGED ? sample * packs.N + row % packs.N : sample) * packs.width - packs.lead;
}

struct ForwardArgs {
  Shape shape;
  // All inputs but x may be null.
  const void* x;
  const void* residual;
  const void* weight;
  const void* bias;
  void* y;
  void* sum;
  RowStats* stats;
};

struct BackwardArgs {
  Shape shape;
  const void* x;
  const void* dy;
  // `dsum` and `weight` may be null.
  const void* dsum;
  const void* weight;
  const RowStats* stats;
  void* dx;
  // Partial sums of dweight and dbias, as [slices][2][samples][width], or null. reduce/columns.cu
  // adds them up.
  float* partials;
  // The number of rows that each thread keeps in shared memory.
  u64 stages;
};

__device__ __forceinline__ u64 block_row() { return u64(blockIdx.x) * blockDim.y + threadIdx.y; }

// Computes a row's statistics in two passes. `for_each(visit)` visits this thread's share of the
// row.
template <class ForEach>
__device__ __forceinline__ RowStats row_stats(const Shape& shape, ForEach for_each) {
  const float inverse = 1.0f / shape.width;
  float mean = 0;
  if (shape.centered) {
    float total[1] = {0};
    for_each([&](float x) { total[0] += x; });
    block_sum(total, 0);
    mean = total[0] * inverse;
  }
  float sums[2] = {0, 0};
  for_each([&](float x) {
    sums[0] += x - mean;
    sums[1] = fmaf(x - mean, x - mean, sums[1]);
  });
  block_sum(sums, 1);
  // The error of the rounded mean.
  const float mean_error = shape.centered ? sums[0] * inverse : 0;
  const float variance = fmaxf(sums[1] * inverse - mean_error * mean_error, 0);
  // Squares that overflow would give rstd 0 and a plausible but wrong row.
  const float rstd = isfinite(sums[1]) ? 1 / sqrtf(variance + shape.eps) : NAN;
  return {mean, rstd, -mean_error * rstd, 0};
}

template <class T, class W, int PACKS, bool RAGGED>
__device__ __forceinline__ void forward(const ForwardArgs& args) {
  constexpr int N = WIDEST<T>;
  using Values = Pack<T, N>;
  const Shape& shape = args.shape;
  const u64 row = block_row();
  // Threads past the last row stay for the barriers, as if their row were empty.
  const RowPacks<T, PACKS, RAGGED> packs(row, shape.width, shape.rows, row < shape.rows);

  Values x[PACKS] = {};
  packs.for_each([&](int p, u32 place) { x[p] = packs.load(args.x, place); });
  if (args.residual) {
    Values residual[PACKS] = {};
    packs.for_each([&](int p, u32 place) { residual[p] = packs.load(args.residual, place); });
    packs.for_each([&](int p, u32 place) {
      float sum[N];
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] = x[p][i] + residual[p][i];
      x[p] = Values::round(sum);
      packs.store(x[p], args.sum, place);
    });
  }

  const RowStats stats = row_stats(shape, [&](auto visit) {
    packs.for_each([&](int p, u32 place) {
      const u32 own = packs.own_bits(place);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (own >> i & 1) visit(x[p][i]);
      }
    });
  });
  if (threadIdx.x == 0 && packs.width != 0) args.stats[row] = stats;

  const u64 first_weight = weight_start(packs, shape.sample_of(row), row);
  packs.for_each([&](int p, u32 place) {
    float y[N];
    const auto bias = args.bias ? Pack<W, N>::load(args.bias, first_weight + place) : Pack<W, N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = stats.normalize(x[p][i]);
    if (args.weight) {
      const auto weight = Pack<W, N>::load(args.weight, first_weight + place);
#pragma unroll
      for (int i = 0; i < N; ++i) y[i] = fmaf(y[i], weight[i], bias[i]);
    }
    packs.store(Values::round(y), args.y, place);
  });
}

// Turns a row's sums of q and q·h into the means that dx subtracts. Here q is dy·weight, and h is
// the normalized x.
struct RowGrad {
  float mean_q;
  float mean_qh;
  __device__ RowGrad(const Shape& shape, float (&sums)[2], u32 phase) {
    block_sum(sums, phase);
    const float inverse = 1.0f / shape.width;
    mean_q = shape.centered ? sums[0] * inverse : 0;
    mean_qh = sums[1] * inverse;
  }
  __device__ float dx(const RowStats& stats, float q, float h) const {
    return stats.rstd * (q - mean_q - h * mean_qh);
  }
};

constexpr u32 BACKWARD_THREADS = 512;

// One block on each multiprocessor walks the rows, and each thread keeps the weight gradients of
// its own columns in registers. That leaves too few threads to hide memory latency by their number,
// so each copies its share of the next `stages` rows to shared memory ahead of use.
//
// A block keeps to one sample. With ragged rows, the launch must give a thread only rows that are a
// multiple of N apart, so that its packs hold the same columns in each.
template <class T, class W, int PACKS, bool RAGGED>
__device__ __forceinline__ void backward(const BackwardArgs& args) {
  constexpr int N = WIDEST<T>;
  using Values = Pack<T, N>;
  enum Stream { X, DY, DSUM };
  extern __shared__ uint4 shared[];
  const Shape& shape = args.shape;
  const u32 width = shape.width;
  const u32 stages = args.stages;
  const u32 streams = args.dsum ? 3 : 2;
  const u32 threads = blockDim.x * blockDim.y;
  const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
  const u32 sample = blockIdx.x % u32(shape.samples);
  const u32 slice = blockIdx.x / u32(shape.samples);
  const u64 turns = shape.sample_rows;
  const u64 stride = u64(gridDim.x / u32(shape.samples)) * blockDim.y;
  const auto slot = [&](u32 stage, Stream stream, int p) {
    return &shared[((stage * streams + stream) * PACKS + p) * threads + thread];
  };
  // The walk starts at the last row, since the end of dy is the most likely to be still in L2.
  const auto row_at = [&](u64 turn) { return (sample + 1) * turns - 1 - turn; };
  const auto packs_at = [&](u64 turn) {
    return RowPacks<T, PACKS, RAGGED>(row_at(turn), width, shape.rows, turn < turns);
  };
  const auto prefetch = [&](u32 stage, u64 turn) {
    const auto packs = packs_at(turn);
    packs.for_each([&](int p, u32 place) {
      packs.fetch(slot(stage, X, p), args.x, place);
      packs.fetch(slot(stage, DY, p), args.dy, place);
      if (args.dsum) packs.fetch(slot(stage, DSUM, p), args.dsum, place);
    });
    commit_copies();
  };
  const auto stats_at = [&](u64 turn) {
    return turn < turns ? args.stats[row_at(turn)] : RowStats{};
  };

  const u64 first_turn = u64(slice) * blockDim.y + threadIdx.y;
  const u64 first_weight = weight_start(packs_at(first_turn), sample, row_at(first_turn));
  for (u32 stage = 0; stage < stages; ++stage) prefetch(stage, first_turn + stage * stride);
  RowStats next = stats_at(first_turn);
  // This thread's sums for dweight, and for dbias.
  float grads[2][PACKS][N] = {};
  u64 turn = first_turn;
  for (u32 stage = 0, phase = 0; turn - threadIdx.y < turns; turn += stride, phase ^= 1) {
    const auto packs = packs_at(turn);
    const RowStats stats = next;
    next = stats_at(turn + stride);
    wait_for_copies(stages - 1);
    // With zeros in their place, the elements of other rows add nothing to the sums.
    packs.for_each([&](int p, u32 place) {
      if (packs.has_pack(place)) return;
      const auto trim = [&](uint4* at) { packs.own_part(Values::load(at, 0), place).store(at, 0); };
      trim(slot(stage, X, p));
      trim(slot(stage, DY, p));
    });
    const auto for_each_element = [&](int p, u32 place, auto visit) {
      const auto x = Values::load(slot(stage, X, p), 0);
      const auto dy = Values::load(slot(stage, DY, p), 0);
      float q[N];
      dy.unpack(q);
      if (args.weight) {
        const auto weight = Pack<W, N>::load(args.weight, first_weight + place);
#pragma unroll
        for (int i = 0; i < N; ++i) q[i] *= weight[i];
      }
#pragma unroll
      for (int i = 0; i < N; ++i) visit(i, dy[i], q[i], stats.normalize(x[i]));
    };

    float sums[2] = {0, 0};
    packs.for_each([&](int p, u32 place) {
      for_each_element(p, place, [&](int i, float dy, float q, float h) {
        sums[0] += q;
        sums[1] = fmaf(q, h, sums[1]);
        grads[0][p][i] = fmaf(dy, h, grads[0][p][i]);
        grads[1][p][i] += dy;
      });
    });
    const RowGrad row_grad(shape, sums, phase);
    packs.for_each([&](int p, u32 place) {
      float dx[N];
      for_each_element(p, place,
                       [&](int i, float, float q, float h) { dx[i] = row_grad.dx(stats, q, h); });
      if (args.dsum) {
        const auto dsum = Values::load(slot(stage, DSUM, p), 0);
#pragma unroll
        for (int i = 0; i < N; ++i) dx[i] += dsum[i];
      }
      packs.store(Values::round(dx), args.dx, place);
    });
    prefetch(stage, turn + stages * stride);
    stage = stage + 1 == stages ? 0 : stage + 1;
  }
  if (!args.partials) return;

  // Adds up the block's rows in the staging memory. One stage has room for one gradient in f32. A
  // thread that had no row gives the zeros of any row.
  const auto own = packs_at(min(first_turn, turns - 1));
  float* staged = reinterpret_cast<float*>(shared);
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    __syncthreads();
    own.for_each([&](int p, u32 place) {
      const u32 at = threadIdx.y * width + place - own.lead;
      if constexpr (RAGGED) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (own.has(place + i)) staged[at + i] = grads[kind][p][i];
        }
      } else {
        Pack<f32, N>::round(grads[kind][p]).store(staged, at);
      }
    });
    __syncthreads();
    for (u32 column = thread; column < width; column += threads) {
      float sum = 0;
      for (u32 y = 0; y < blockDim.y; ++y) sum += staged[y * width + column];
      args.partials[((u64(slice) * 2 + kind) * shape.samples + sample) * width + column] = sum;
    }
  }
}

#define KERNELS(suffix, ...)                                                   \
  KERNEL(forward_##suffix, ForwardArgs, 1024) { forward<__VA_ARGS__>(args); } \
  KERNEL(backward_##suffix, BackwardArgs, BACKWARD_THREADS, 1) { backward<__VA_ARGS__>(args); }
#define PACKED(T, W)                   \
  KERNELS(T##_##W##_1, T, W, 1, false) \
  KERNELS(T##_##W##_2, T, W, 2, false) \
  KERNELS(T##_##W##_3, T, W, 3, false) \
  KERNELS(T##_##W##_4, T, W, 4, false) \
  KERNELS(T##_##W##_ragged, T, W, 4, true)
PACKED(f32, f32)
PACKED(f16, f16)
PACKED(f16, f32)
PACKED(bf16, bf16)
PACKED(bf16, f32)

// Calls `body(index in the weight, index in the rows)` for this thread's share of its row.
template <class Body>
__device__ __forceinline__ void for_each_column(const Shape& shape, Body body) {
  if (block_row() >= shape.rows) return;
  const u64 first_weight = shape.sample_of(block_row()) * shape.width;
  for (u64 column = threadIdx.x; column < shape.width; column += blockDim.x) {
    body(first_weight + column, block_row() * shape.width + column);
  }
}

KERNEL(forward_general, ForwardArgs, 1024) {
  const Shape& shape = args.shape;
  const u32 dtype = shape.dtype;
  if (args.residual) {
    for_each_column(shape, [&](u64, u64 at) {
      store_any(args.sum, dtype, at,
                load_any(args.x, dtype, at) + load_any(args.residual, dtype, at));
    });
  }
  const void* x = args.residual ? args.sum : args.x;
  const RowStats stats = row_stats(shape, [&](auto visit) {
    for_each_column(shape, [&](u64, u64 at) { visit(load_any(x, dtype, at)); });
  });
  if (threadIdx.x == 0 && block_row() < shape.rows) args.stats[block_row()] = stats;
  for_each_column(shape, [&](u64 column, u64 at) {
    const float weight = args.weight ? load_any(args.weight, shape.weight_dtype, column) : 1;
    const float bias = args.bias ? load_any(args.bias, shape.weight_dtype, column) : 0;
    store_any(args.y, dtype, at, fmaf(stats.normalize(load_any(x, dtype, at)), weight, bias));
  });
}

KERNEL(backward_general, BackwardArgs, 1024) {
  const Shape& shape = args.shape;
  const RowStats stats = block_row() < shape.rows ? args.stats[block_row()] : RowStats{};
  const auto for_each_element = [&](auto visit) {
    for_each_column(shape, [&](u64 column, u64 at) {
      const float weight = args.weight ? load_any(args.weight, shape.weight_dtype, column) : 1;
      visit(at, load_any(args.dy, shape.dtype, at) * weight,
            stats.normalize(load_any(args.x, shape.dtype, at)));
    });
  };
  float sums[2] = {0, 0};
  for_each_element([&](u64, float q, float h) {
    sums[0] += q;
    sums[1] = fmaf(q, h, sums[1]);
  });
  const RowGrad row_grad(shape, sums, 0);
  for_each_element([&](u64 at, float q, float h) {
    store_any(args.dx, shape.dtype, at,
              row_grad.dx(stats, q, h) + (args.dsum ? load_any(args.dsum, shape.dtype, at) : 0));
  });
}

// A thread sums one column of one sample over the rows of slice blockIdx.y.
KERNEL(partials_general, BackwardArgs, 128) {
  const Shape& shape = args.shape;
  const u64 weights = shape.samples * shape.width;
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= weights) return;
  const u64 first_row = index / shape.width * shape.sample_rows;
  const u64 column = index % shape.width;
  float dweight = 0;
  float dbias = 0;
  for (u64 row = first_row + blockIdx.y; row < first_row + shape.sample_rows; row += gridDim.y) {
    const u64 at = row * shape.width + column;
    const float dy = load_any(args.dy, shape.dtype, at);
    dweight = fmaf(dy, args.stats[row].normalize(load_any(args.x, shape.dtype, at)), dweight);
    dbias += dy;
  }
  args.partials[(u64(blockIdx.y) * 2) * weights + index] = dweight;
  args.partials[(u64(blockIdx.y) * 2 + 1) * weights + index] = dbias;
}
