// The arguments of the grouped products. src/kernels/moe/grouped/cuda.rs mirrors them.
#pragma once
#include "runtime/pack.cuh"

// The most rows of one group that a block takes at a time.
constexpr int BAND_ROWS = 128;

// Up to BAND_ROWS rows of one group. `dispatch.cu` lists the bands of all groups.
struct alignas(16) Band {
  u32 group;
  int first;
  int end;
};

// A dense matrix with a row for each of the groups' rows. If `tokens` is not null, the matrix has a
// row for each token, and row r is read from `tokens[r]`.
struct RowOperand {
  const void* values;
  const u32* tokens;
  int width;

  __device__ __forceinline__ u32 source_of(int row) const { return tokens ? tokens[row] : row; }
};

// Each group's rows of `left` times that group's matrix of `right`. That is
// [groups][columns][width] for a forward product, and [groups][width][columns] for a backward one.
struct Term {
  RowOperand left;
  const void* right;
};

// `out` is `scale` times the sum of the terms.
struct ProductArgs {
  Term terms[2];
  const Band* bands;
  const u32* band_count;
  // [rows][columns]. With a gated unit it may be null.
  void* out;
  // For a gated unit, whose sums are gate and up side by side: `hidden` is [rows][columns / 2], and
  // gets activation(gate) · up times each row's weight.
  void* hidden;
  const float* row_weights;
  int term_count;
  int columns;
  float scale;
  u32 is_backward;
  u32 dtype;
  // The number of slots in the ring.
  u32 slots;
};

// Each group's matrix of `out` is the sum over its rows of leftᵀ · right.
struct OuterArgs {
  RowOperand left;
  RowOperand right;
  // The first row of each group, and then the end of the last.
  const int* offsets;
  // The groups, from the one with the most rows down.
  const u32* by_size;
  // [groups][left.width][right.width]
  void* out;
  u32 groups;
  u32 dtype;
  u32 slots;
};
