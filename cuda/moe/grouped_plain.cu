// The grouped products without the tensor cores, for f32, for widths that are no multiples of 8,
// and for GPUs before sm_80. A block computes a square of the result, and a thread 4×4 elements.
#include "moe/args.cuh"

constexpr int SIDE = 64;
constexpr int OWN = 4;
constexpr int THREADS = (SIDE / OWN) * (SIDE / OWN);
// The length of the summed dimension that is in shared memory at a time.
constexpr int STEP = 16;

// The padding keeps a column's elements in different banks.
using Stage = float[STEP][SIDE + 4];

// Loads `element(line, k)` for all lines of a step. Neighbouring threads read neighbours in memory.
template <class Element>
__device__ __forceinline__ void load_stage(Stage& stage, bool is_k_major, int at, int depth,
                                           Element element) {
#pragma unroll
  for (int index = threadIdx.x; index < STEP * SIDE; index += THREADS) {
    const int line = is_k_major ? index / STEP : index % SIDE;
    const int k = is_k_major ? index % STEP : index / SIDE;
    stage[k][line] = at + k < depth ? element(line, at + k) : 0;
  }
}

struct Square {
  float sums[OWN][OWN] = {};
  const int first_row = threadIdx.x / (SIDE / OWN) * OWN;
  const int first_column = threadIdx.x % (SIDE / OWN) * OWN;

  // Adds the sum over k of left(row, k) · right(column, k).
  template <class Left, class Right>
  __device__ __forceinline__ void add(int depth, bool is_left_k_major, Left left,
                                      bool is_right_k_major, Right right) {
    __shared__ alignas(16) Stage stages[2];
    for (int at = 0; at < depth; at += STEP) {
      load_stage(stages[0], is_left_k_major, at, depth, left);
      load_stage(stages[1], is_right_k_major, at, depth, right);
      __syncthreads();
#pragma unroll
      for (int k = 0; k < STEP; ++k) {
        const auto lefts = Pack<f32, OWN>::load(stages[0][k], first_row);
        const auto rights = Pack<f32, OWN>::load(stages[1][k], first_column);
#pragma unroll
        for (int i = 0; i < OWN * OWN; ++i) {
          sums[i / OWN][i % OWN] = fmaf(lefts[i / OWN], rights[i % OWN], sums[i / OWN][i % OWN]);
        }
      }
      __syncthreads();
    }
  }

  // Writes the square's first `rows` and `columns`, times `scale`.
  template <class T>
  __device__ __forceinline__ void store(T* first, u64 stride, int rows, int columns,
                                        float scale) const {
#pragma unroll
    for (int i = 0; i < OWN * OWN; ++i) {
      const int row = first_row + i / OWN;
      const int column = first_column + i % OWN;
      if (row < rows && column < columns) {
        Pack<T, 1>::round({sums[i / OWN][i % OWN] * scale}).store(first, row * stride + column);
      }
    }
  }
};

// An element of an operand, or 0 past its width.
template <class T>
__device__ __forceinline__ float element_of(const RowOperand& operand, int row, int column) {
  if (column >= operand.width) return 0;
  return Pack<T, 1>::load(operand.values, u64(operand.source_of(row)) * operand.width + column)[0];
}

// The grid has a block for each square of the most bands that there can be.
KERNEL(product, ProductArgs, THREADS) {
  constexpr int SQUARES_IN_BAND = BAND_ROWS / SIDE;
  if (blockIdx.x / SQUARES_IN_BAND >= *args.band_count) return;
  const Band band = args.bands[blockIdx.x / SQUARES_IN_BAND];
  const int first_row = band.first + blockIdx.x % SQUARES_IN_BAND * SIDE;
  const int first_column = blockIdx.y * SIDE;
  if (first_row >= band.end) return;

  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    Square square;
    for (int index = 0; index < args.term_count; ++index) {
      const Term& term = args.terms[index];
      const u64 depth = term.left.width;
      const T* matrix = static_cast<const T*>(term.right) + band.group * depth * args.columns;
      const auto left = [&](int row, int k) {
        return first_row + row < band.end ? element_of<T>(term.left, first_row + row, k) : 0;
      };
      const auto right = [&](int line, u64 k) {
        const int column = first_column + line;
        const u64 place = args.is_backward ? k * args.columns + column : column * depth + k;
        return column < args.columns ? Pack<T, 1>::load(matrix, place)[0] : 0;
      };
      square.add(depth, true, left, !args.is_backward, right);
    }
    T* first = static_cast<T*>(args.out) + u64(first_row) * args.columns + first_column;
    square.store(first, args.columns, band.end - first_row, args.columns - first_column,
                 args.scale);
  });
}

KERNEL(outer, OuterArgs, THREADS) {
  const int rows = args.left.width;
  const int columns = args.right.width;
  const u32 down = (rows + SIDE - 1) / SIDE;
  const u32 group = args.by_size[blockIdx.x / down];
  const int first_row = blockIdx.x % down * SIDE;
  const int first_column = blockIdx.y * SIDE;
  const int start = args.offsets[group];

  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    const auto left = [&](int row, int k) {
      return element_of<T>(args.left, start + k, first_row + row);
    };
    const auto right = [&](int column, int k) {
      return element_of<T>(args.right, start + k, first_column + column);
    };
    Square square;
    square.add(args.offsets[group + 1] - start, false, left, false, right);
    T* first = static_cast<T*>(args.out) + (u64(group) * rows + first_row) * columns + first_column;
    square.store(first, columns, rows - first_row, columns - first_column, 1);
  });
}
