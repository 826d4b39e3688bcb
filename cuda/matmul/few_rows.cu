// The products of linear layers on few rows, as in generation, from sm_80 on. Such a product takes
// hardly longer than its launch. So one kernel does all layers that share an input, with their
// adapters and biases and any gated unit.
//
// A block computes two strips of 16 columns. Its warps share the summed dimension, load their
// operands straight from global memory, and add their sums up in a fixed order.
#include "runtime/pack.cuh"

constexpr int MAX_TERMS = 2;
constexpr int MAX_PARTS = 3;

// A matrix whose rows start on 16 bytes.
struct Matrix {
  const void* first;
  int stride;
};

// A weight, [columns][depth]. It meets the left operand's columns from `start` on.
struct Right {
  Matrix matrix;
  int start;
  // It is 0 where a term adds nothing to a part.
  int depth;
};

// The codes of `Unit` in src/kernels/matmul/fused/few_rows.rs.
enum Unit : u32 { NO_UNIT, SWIGLU, GEGLU };

// Part p of the result is the sum over the terms t of lefts[t] · rights[t][p]ᵀ, plus its bias.
struct FewRowsArgs {
  Matrix lefts[MAX_TERMS];
  Right rights[MAX_TERMS][MAX_PARTS];
  // They may be null.
  const void* biases[MAX_PARTS];
  // With a gated unit, the parts are gate and up, and the last output is the unit's value. Only
  // that one must be there.
  void* outputs[MAX_PARTS];
  int columns[MAX_PARTS];
  int rows;
  u32 unit;
};

#if __CUDA_ARCH__ >= 800
#include "elementwise/activation.cuh"
#include "runtime/tile.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int STRIP = 16;
// The terms that a warp takes at a time.
constexpr int STEP = 32;

// 16 columns of one part.
struct Strip {
  int part;
  int column;
};

// A block's two strips. For a gated unit they are the same columns of gate and up.
__device__ __forceinline__ Strip strip_of(const FewRowsArgs& args, int index) {
  if (args.unit != NO_UNIT) return {index, int(blockIdx.x) * STRIP};
  Strip strip{0, int(blockIdx.x) * 2 * STRIP};
  each<MAX_PARTS - 1>([&](int part) {
    const int padded = (args.columns[part] + 2 * STRIP - 1) / (2 * STRIP) * (2 * STRIP);
    if (strip.part == part && strip.column >= padded) strip = {part + 1, strip.column - padded};
  });
  return {strip.part, strip.column + index * STRIP};
}

// Starts to bring the block's weights to L2 while the previous kernel still runs. That is harmless
// even if that kernel writes them, since all writes go through L2.
template <class T>
__device__ __forceinline__ void prefetch_weights(const FewRowsArgs& args) {
#if __CUDA_ARCH__ >= 900
  if (blockIdx.y != 0 || threadIdx.x >= 2 * STRIP) return;
  const Strip strip = strip_of(args, threadIdx.x / STRIP);
  const int column = strip.column + threadIdx.x % STRIP;
  const Right& right = args.rights[0][strip.part];
  if (column >= args.columns[strip.part]) return;
  const T* row = static_cast<const T*>(right.matrix.first) + u64(column) * right.matrix.stride;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(2 * right.depth));
#endif
}

// The first term of one of a warp's steps. Two steps take turns at a run of 128 bytes, so that the
// first one asks for whole cache lines, which is faster than asking for two halves.
__device__ __forceinline__ int start_of(int step) {
  return (step / 2 * WARPS + threadIdx.x / WARP) * 2 * STEP + step % 2 * 8;
}

// A block takes ROW_TILES × 8 rows. The sums are transposed: a weight is the left operand of `mma`.
// A warp loads the operands of AT_ONCE steps together.
template <class T, int ROW_TILES, int AT_ONCE>
struct FewRows {
  using Eight = Pack<T, 8>;

  const FewRowsArgs& args;
  const Strip strips[2] = {strip_of(args, 0), strip_of(args, 1)};
  const int first_row = blockIdx.y * 8 * ROW_TILES;
  float sums[2][ROW_TILES][4] = {};

  static __device__ __forceinline__ Eight load(const Matrix& matrix, int row, int rows, int column,
                                               bool exists) {
    return row < rows && exists ? Eight::load(matrix.first, u64(row) * matrix.stride + column)
                                : Eight{};
  }

  // Adds a term to COUNT strips from FIRST on, whose weights meet the same columns of its left
  // operand.
  template <int FIRST, int COUNT, int STEPS>
  __device__ __forceinline__ void add_term(int term) {
    const Right& first_right = args.rights[term][strips[FIRST].part];
    const int line = lane() / 4;
#pragma unroll 1
    for (int first_step = 0; start_of(first_step) < first_right.depth; first_step += STEPS) {
      Eight weights[STEPS][COUNT][2];
      Eight inputs[STEPS][ROW_TILES];
      each<STEPS>([&](int step) {
        const int k = start_of(first_step + step) + lane() % 4 * 16;
        const bool exists = k < first_right.depth;
        each<2 * COUNT>([&](int i) {
          const Strip strip = strips[FIRST + i / 2];
          const Matrix& weight = args.rights[term][strip.part].matrix;
          const int column = strip.column + line + i % 2 * 8;
          weights[step][i / 2][i % 2] = load(weight, column, args.columns[strip.part], k, exists);
        });
        each<ROW_TILES>([&](int tile) {
          const int row = first_row + 8 * tile + line;
          inputs[step][tile] =
              load(args.lefts[term], row, args.rows, first_right.start + k, exists);
        });
      });
      each<STEPS * COUNT * ROW_TILES>([&](int i) {
        const int step = i / (COUNT * ROW_TILES);
        const int strip = i / ROW_TILES % COUNT;
        const int tile = i % ROW_TILES;
        const Eight* weight = weights[step][strip];
        mma_packs<T>(sums[FIRST + strip][tile], weight[0], weight[1], inputs[step][tile]);
      });
    }
  }

  // Adds the bias to an element, writes it if its part is wanted, and returns it rounded.
  __device__ __forceinline__ float finish(float sum, int part, int row, int column) const {
    if (args.biases[part]) sum += Pack<T, 1>::load(args.biases[part], column)[0];
    const auto rounded = Pack<T, 1>::round({sum});
    if (args.outputs[part]) rounded.store(args.outputs[part], row * args.columns[part] + column);
    return rounded[0];
  }

  // Each warp adds up all warps' sums of one tile of rows, and writes them.
  __device__ __forceinline__ void store() const {
    extern __shared__ float4 shared[];
    auto& of_warps = *reinterpret_cast<Pack<f32, 4>(*)[WARPS][2][ROW_TILES][WARP]>(shared);
    const int warp = threadIdx.x / WARP;
    each<2 * ROW_TILES>([&](int i) {
      of_warps[warp][i / ROW_TILES][i % ROW_TILES][lane()] =
          Pack<f32, 4>::round(sums[i / ROW_TILES][i % ROW_TILES]);
    });
    __syncthreads();
    if (warp >= ROW_TILES) return;

    float totals[2][4] = {};
    each<2 * WARPS>([&](int i) {
      const Pack<f32, 4> terms = of_warps[i / 2][i % 2][warp][lane()];
      each<4>([&](int n) { totals[i % 2][n] += terms[n]; });
    });
    each<4>([&](int n) {
      const int row = first_row + 8 * warp + lane() % 4 * 2 + n % 2;
      const int offset = lane() / 4 + n / 2 * 8;
      if (row >= args.rows) return;
      float results[2] = {};
      each<2>([&](int i) {
        const int column = strips[i].column + offset;
        if (column < args.columns[strips[i].part]) {
          results[i] = finish(totals[i][n], strips[i].part, row, column);
        }
      });
      const int column = strips[0].column + offset;
      if (args.unit == NO_UNIT || column >= args.columns[0]) return;
      const float value = args.unit == SWIGLU ? Swiglu(results[0], results[1]).value()
                                              : Geglu(results[0], results[1]).value();
      Pack<T, 1>::round({value}).store(args.outputs[2], row * args.columns[0] + column);
    });
  }

  __device__ __forceinline__ void run() {
    add_term<0, 2, AT_ONCE>(0);
    // Each layer's adapter has its own columns of the left operand.
    add_term<0, 1, 1>(1);
    add_term<1, 1, 1>(1);
    store();
  }
};

#define FEW_ROWS(name, T, ROWS, AT_ONCE, BLOCKS)                                     \
  PREFETCHING_KERNEL(name##_##T, FewRowsArgs, prefetch_weights<T>, THREADS, BLOCKS) { \
    FewRows<T, ROWS / 8, AT_ONCE>{args}.run();                                        \
  }
#define BOTH(name, ...)            \
  FEW_ROWS(name, f16, __VA_ARGS__) \
  FEW_ROWS(name, bf16, __VA_ARGS__)

// The loads of more steps take registers, which fewer rows leave, and a second block needs.
BOTH(product_16, 16, 4, 1)
BOTH(product_64, 64, 2, 1)
BOTH(product_64_paired, 64, 1, 2)
#endif
