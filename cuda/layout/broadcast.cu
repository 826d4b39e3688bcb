// A formula of up to four operands, each of any float type and with any strides. Its values are
// either stored, or reduced over some axes in the same pass, in a fixed order.
//
// A thread takes N elements at a time along one axis, the run. They are neighbours if N divides the
// run, so that they can move as a pack. Otherwise they lie far apart, so that the elements of
// neighbouring threads are neighbours.
#include "layout/formula.cuh"
#include "reduce/reduce.cuh"

constexpr u32 THREADS = 256;
constexpr int N = 8;
constexpr int MAX_AXES = 8;

// What has an offset: the four operands, the target, and the position within the run.
enum Slot { TARGET = 4, POSITION, SLOTS };

struct Axes {
  u64 strides[MAX_AXES][SLOTS];
  u32 sizes[MAX_AXES];
  u32 rank;
  // The product of the sizes.
  u32 length;
};

struct Access {
  void* base;
  // The distance between two of a thread's N elements.
  u64 step;
  u32 dtype;
  u32 is_packed;
};

struct BroadcastArgs {
  Axes kept;
  Axes reduced;
  Access tensors[POSITION];
  u64 run_length;
  // The distance between two of a thread's N elements, as positions in the run.
  u64 run_step;
  // Slice blockIdx.y of a reduction goes this many elements further into the target.
  u64 slice_stride;
  Formula formula;
  float p;
  float q;
  // Multiplies a reduction's result.
  float factor;
  u32 is_max;
};

struct Offsets {
  u64 of[SLOTS] = {};

  // Moves on by `index`, which counts through the axes with the first one fastest. Only the first K
  // operands exist.
  template <int K>
  __device__ __forceinline__ Offsets moved(const Axes& axes, u32 index) const {
    Offsets result = *this;
#pragma unroll 1
    for (u32 axis = 0; axis < axes.rank; ++axis) {
      u32 along = index;
      if (axis + 1 < axes.rank) {
        index /= axes.sizes[axis];
        along -= index * axes.sizes[axis];
      }
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) {
        if (slot < K || slot >= TARGET) result.of[slot] += along * axes.strides[axis][slot];
      }
    }
    return result;
  }

  // How many of the thread's N elements lie within the run. A thread is made only if one does.
  __device__ __forceinline__ int count(const BroadcastArgs& args) const {
    const u64 left = args.run_length - of[POSITION];
    int count = N;
    while ((count - 1) * args.run_step >= left) --count;
    return count;
  }
};

__device__ __forceinline__ void load(const Access& tensor, u64 at, int count, float (&values)[N]) {
  with_type(tensor.dtype, [&](auto type) {
    using T = decltype(type);
    if (tensor.is_packed) return Pack<T, N>::load(tensor.base, at).unpack(values);
    const float first = Pack<T, 1>::load(tensor.base, at)[0];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = first;
    if (tensor.step == 0) return;
#pragma unroll
    for (int i = 1; i < N; ++i) {
      values[i] = Pack<T, 1>::load(tensor.base, at + min(i, count - 1) * tensor.step)[0];
    }
  });
}

__device__ __forceinline__ void store(const Access& tensor, u64 at, int count, float (&values)[N]) {
  with_type(tensor.dtype, [&](auto type) {
    using T = decltype(type);
    if (tensor.is_packed) return Pack<T, N>::round(values).store(tensor.base, at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) Pack<T, 1>::round({values[i]}).store(tensor.base, at + i * tensor.step);
    }
  });
}

// Leaves the formula's values in `values[0]`.
template <int K>
__device__ __forceinline__ void compute(const BroadcastArgs& args, const Offsets& offsets,
                                        int count, float (&values)[K][N]) {
#pragma unroll
  for (int k = 0; k < K; ++k) load(args.tensors[k], offsets.of[k], count, values[k]);
  evaluate(args.formula, args.p, args.q, values);
}

template <int K>
__device__ __forceinline__ void map(const BroadcastArgs& args) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= args.kept.length) return;
  const Offsets offsets = Offsets{}.moved<K>(args.kept, index);
  const int count = offsets.count(args);
  float values[K][N];
  compute(args, offsets, count, values);
  store(args.tensors[TARGET], offsets.of[TARGET], count, values[0]);
}

// A sum, or a maximum in which a NaN wins.
struct Reducer {
  bool is_max;
  __device__ float neutral() const { return is_max ? -INFINITY : 0; }
  __device__ float operator()(float a, float b) const {
    return !is_max ? a + b : a > b || a != a ? a : b;
  }
};

// The run is reduced. The threads along x share one result.
template <int K>
__device__ __forceinline__ void reduce_rows(const BroadcastArgs& args) {
  const Reducer reducer{args.is_max != 0};
  const u32 row = blockIdx.x * blockDim.y + threadIdx.y;
  const Offsets start = Offsets{}.moved<K>(args.kept, row);
  // Threads past the last row stay for the barrier.
  const u32 terms = row < args.kept.length ? args.reduced.length : 0;
  float total[1] = {reducer.neutral()};
  for (u32 term = blockIdx.y * blockDim.x + threadIdx.x; term < terms;
       term += gridDim.y * blockDim.x) {
    const Offsets offsets = start.moved<K>(args.reduced, term);
    const int count = offsets.count(args);
    float values[K][N];
    compute(args, offsets, count, values);
    float part = values[0][0];
#pragma unroll
    for (int i = 1; i < N; ++i) part = i < count ? reducer(part, values[0][i]) : part;
    total[0] = reducer(total[0], part);
  }
  block_reduce(total, 0, reducer.neutral(), reducer);
  if (terms == 0 || threadIdx.x != 0) return;
  const Access& target = args.tensors[TARGET];
  const u64 at = start.of[TARGET] + blockIdx.y * args.slice_stride;
  store_any(target.base, target.dtype, at, total[0] * args.factor);
}

// The run is kept. The threads along y share N results.
template <int K>
__device__ __forceinline__ void reduce_columns(const BroadcastArgs& args) {
  __shared__ float staged[N][THREADS];
  const Reducer reducer{args.is_max != 0};
  const u32 column = blockIdx.x * blockDim.x + threadIdx.x;
  const bool is_inside = column < args.kept.length;
  const Offsets start = Offsets{}.moved<K>(args.kept, is_inside ? column : 0);
  const int count = start.count(args);
  const u32 terms = is_inside ? args.reduced.length : 0;
  float totals[N];
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i] = reducer.neutral();
  for (u32 term = blockIdx.y * blockDim.y + threadIdx.y; term < terms;
       term += gridDim.y * blockDim.y) {
    float values[K][N];
    compute(args, start.moved<K>(args.reduced, term), count, values);
#pragma unroll
    for (int i = 0; i < N; ++i) totals[i] = reducer(totals[i], values[0][i]);
  }

  // In each round, the upper half of the threads along y hands its totals to the lower half.
  const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (u32 half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) {
#pragma unroll
      for (int i = 0; i < N; ++i) staged[i][thread] = totals[i];
    }
    __syncthreads();
    if (threadIdx.y < half) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        totals[i] = reducer(totals[i], staged[i][thread + half * blockDim.x]);
      }
    }
  }
  if (!is_inside || threadIdx.y != 0) return;
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i] *= args.factor;
  store(args.tensors[TARGET], start.of[TARGET] + blockIdx.y * args.slice_stride, count, totals);
}

#define KERNELS(K)                                                          \
  KERNEL(map_##K, BroadcastArgs, THREADS, 4) { map<K>(args); }              \
  KERNEL(reduce_rows_##K, BroadcastArgs, THREADS) { reduce_rows<K>(args); } \
  KERNEL(reduce_columns_##K, BroadcastArgs, THREADS) { reduce_columns<K>(args); }
KERNELS(1)
KERNELS(2)
KERNELS(3)
KERNELS(4)
