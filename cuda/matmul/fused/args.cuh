// The arguments of the fused products, and the order in which the result's squares are computed.
// src/kernels/matmul/fused/cuda.rs mirrors the arguments.
#pragma once
#include "runtime/barrier.cuh"
#include "attention/rope.cuh"
#include "elementwise/random.cuh"

constexpr int MAX_TERMS = 4;
constexpr int MAX_PARTS = 3;
constexpr int MAX_RIGHTS = 6;

// Part p of the result is the sum over the terms t of left[t] · right[t · parts + p].
struct GemmArgs {
  TensorMap left[MAX_TERMS];
  TensorMap right[MAX_RIGHTS];
  TensorMap outputs[MAX_PARTS];
  TensorMap inputs[2];
  // The bias of each part, or null.
  const void* biases[MAX_PARTS];
  // For TIMES, the column sums of each 16 rows of the output, or null.
  float* column_sums;
  int depths[MAX_TERMS];
  // For each right operand, the column of the left operand at which it starts.
  int shifts[MAX_RIGHTS];
  int columns[MAX_PARTS];
  int rows;
  int terms;
  int parts;
  // Bit i is set if output i is wanted.
  u32 written;
  int head_size;
  Angles angles;
  // In a kernel that drops, each stretch of the last term's depth is an adapter's, whose product
  // goes through its own dropout. A stretch ends at a multiple of 16.
  Dropout dropouts[MAX_PARTS];
  int stretch_ends[MAX_PARTS];
};

// What the kernel makes of the sums before it writes them.
enum Epilogue {
  // Each part is an output.
  PLAIN,
  // Each part is an output, and the heads of the first two are rotated.
  ROPE,
  // For these two, the parts are gate and up. The outputs are gate, up and activation(gate) · up.
  SWIGLU,
  GEGLU,
  // For these two, the one part is the gradient of activation(gate) · up, and the inputs are gate
  // and up. The outputs are their two gradients, and activation(gate) · up.
  SWIGLU_BACKWARD,
  GEGLU_BACKWARD,
  // For these two, the outputs are the GELU of the one part, and its slope.
  TANH_GELU,
  ERF_GELU,
  // The output is the one part times the input, element by element.
  TIMES,
};

template <Epilogue EPILOGUE>
constexpr bool IS_GLU = (EPILOGUE == SWIGLU || EPILOGUE == GEGLU);

template <Epilogue EPILOGUE>
constexpr bool IS_GLU_BACKWARD = (EPILOGUE == SWIGLU_BACKWARD || EPILOGUE == GEGLU_BACKWARD);

// The number of input matrices that an epilogue reads.
template <Epilogue EPILOGUE>
constexpr int INPUTS = IS_GLU_BACKWARD<EPILOGUE> ? 2 : (EPILOGUE == TIMES ? 1 : 0);

// A cluster of two blocks, one above the other, computes a 256×256 square of the result. Each block
// loads half of the right operand for both.
constexpr int CLUSTER = 2;
constexpr int BLOCK_ROWS = 2 * TILE;
constexpr int PANELS = 4;
constexpr int SQUARE_SIDE = PANELS * TILE;

// The first row and column of a square, within its part of the result.
struct Square {
  int row;
  int column;
  int part;
};

template <Epilogue EPILOGUE>
struct Squares {
  // The columns that a square takes from a part. For a gated unit, half of a square is gate and
  // half is up.
  static constexpr int WIDTH = IS_GLU<EPILOGUE> ? SQUARE_SIDE / 2 : SQUARE_SIDE;
  static constexpr bool BY_PART = (EPILOGUE == PLAIN || EPILOGUE == ROPE);

  const GemmArgs& args;
  // The number of squares in each direction.
  const int down = (args.rows + SQUARE_SIDE - 1) / SQUARE_SIDE;
  const int across = BY_PART ? across_part(0) + across_part(1) + across_part(2) : across_part(0);

  __device__ __forceinline__ int across_part(int part) const {
    return (args.columns[part] + WIDTH - 1) / WIDTH;
  }

  // Calls `body` for each of this cluster's squares. They go in bands of a few rows, in alternating
  // directions, so that the squares in progress share most of their operands in L2.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
    constexpr int BAND = 8;
    for (u32 index = blockIdx.x / CLUSTER; index < down * across; index += gridDim.x / CLUSTER) {
      const u32 band = index / (BAND * across);
      const u32 within = index - band * BAND * across;
      const u32 height = min(BAND, down - int(band) * BAND);
      int column = band % 2 ? across - 1 - within / height : within / height;
      int part = 0;
      if (BY_PART) {
        each<MAX_PARTS - 1>([&](int i) {
          if (part == i && column >= across_part(i)) {
            column -= across_part(i);
            ++part;
          }
        });
      }
      body(Square{int(band * BAND + within % height) * SQUARE_SIDE, column * WIDTH, part});
    }
  }
};
