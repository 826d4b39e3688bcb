// The epilogues of the fused products. Each takes a warp's 16 rows of sums from its registers,
// applies the bias and then rope or an activation, and writes the results with TMA.
#pragma once
#include "elementwise/activation.cuh"
#include "matmul/fused/ring.cuh"
#include "runtime/tile_product.cuh"

// The address that this lane gives to ldmatrix or stmatrix for the nth 16 columns of a panel.
__device__ __forceinline__ u32 matrices_at(u32 rows, int n) {
  return chunk_at(rows, lane() % 16, 2 * n + lane() / 16);
}

// Writes panels through two buffers of the warp's own, so that TMA empties one while the warp fills
// the other.
struct Writer {
  static constexpr u32 BUFFER_BYTES = TILE_BYTES / 4;
  static constexpr u32 BYTES = 2 * BUFFER_BYTES;
  const GemmArgs& args;
  const u32 memory;
  u32 offset = 0;

  // Elements outside the output matrix are not written.
  template <class T>
  __device__ __forceinline__ void write(const Panel<T>& panel, int output, int row, int column) {
    if (!(args.written >> output & 1)) return;
    const u32 buffer = memory + offset;
    if (lane() == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
    __syncwarp();
    each<4>([&](int n) {
      const u32* words = &panel.words[4 * n];
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                   :
                   : "r"(matrices_at(buffer, n)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                     "r"(words[3])
                   : "memory");
    });
    fence_for_tma();
    __syncwarp();
    if (lane() == 0) {
      // The results should be the first to leave L2, because the operands are read again.
      constexpr u64 EVICT_FIRST = 0x12f0000000000000;
      asm volatile(
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
          " [%0, {%1, %2}], [%3], %4; cp.async.bulk.commit_group;"
          :
          : "l"(&args.outputs[output]), "r"(column), "r"(row), "r"(buffer), "l"(EVICT_FIRST)
          : "memory");
    }
    offset ^= BUFFER_BYTES;
  }

  __device__ __forceinline__ void finish() const {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }
};

template <class T>
__device__ __forceinline__ void add_bias(Sums& sums, const GemmArgs& args, int part, int column) {
  if (const void* bias = args.biases[part]) {
    each<8>([&](int n) {
      const auto pair =
          Pack<T, 2>::load(bias, min(column + Sums::column(4 * n), args.columns[part] - 2));
      each<4>([&](int i) { sums[4 * n + i] += pair[i % 2]; });
    });
  }
}

template <class T>
__device__ __forceinline__ Panel<T> with_bias(Sums& sums, const GemmArgs& args, int part,
                                              int column) {
  add_bias<T>(sums, args, part, column);
  return Panel<T>::round(sums.values);
}

// Replaces x with its GELU, and returns the slope there.
//
// In bf16 the gate is (1 + tanh(x·p(x²))) / 2 with the hardware's approximate tanh, which takes far
// fewer instructions and is precise enough. For the tanh form, p is its own polynomial. For the exact
// form it is fitted: the value is then within 4e-5 and the slope within 2e-4.
template <class T, Gelu KIND>
__device__ __forceinline__ float to_gelu(float& x) {
  if constexpr (std::is_same_v<T, bf16>) {
    constexpr bool IS_EXACT = KIND == GELU_ERF;
    constexpr float P0 = IS_EXACT ? 0.797611273f : 0.7978845608f;
    constexpr float P1 = IS_EXACT ? 0.036935111f : 0.03567740814f;
    constexpr float P2 = -0.000341757f;
    // Beyond this the tanh is ±1, and the fitted polynomial would turn back.
    const float square = fminf(x * x, IS_EXACT ? 36 : 400);
    const float upper = IS_EXACT ? fmaf(P2, square, P1) : P1;
    const float upper_slope = IS_EXACT ? fmaf(2.5f * P2, square, 1.5f * P1) : 1.5f * P1;
    float tanh = x * fmaf(upper, square, P0);
    asm("tanh.approx.f32 %0, %0;" : "+f"(tanh));
    const float gate = fmaf(0.5f, tanh, 0.5f);
    const float slope = fmaf(x * fmaf(-tanh, tanh, 1), fmaf(upper_slope, square, 0.5f * P0), gate);
    x *= gate;
    return slope;
  } else {
    const float slope = gelu_slope(KIND, x);
    x *= gelu_gate(KIND, gelu_clamp(x));
    return slope;
  }
}

// Applies rope to a square. Every head size divides the square's side, so it holds whole heads.
__device__ __forceinline__ void rotate_heads(Sums (&sums)[PANELS], const GemmArgs& args, int row) {
  u64 rows[2];
  each<2>([&](int half) {
    const u32 token = min(row + int(lane()) / 4 + 8 * half, args.rows - 1);
    const u32 batch = token / args.angles.times;
    rows[half] = u64(batch) * args.angles.batch_rows + (token - batch * args.angles.times);
  });
  if (args.head_size == TILE) {
    rotate<1>(sums, args.angles, rows, 1);
  } else if (args.head_size == 2 * TILE) {
    rotate<2>(sums, args.angles, rows, 1);
  } else {
    rotate<4>(sums, args.angles, rows, 1);
  }
}

// Loads the warp's rows of the two pieces in the next slot.
template <class T>
__device__ __forceinline__ void take_pieces(Panel<T>& first, Panel<T>& second, Ring& ring,
                                            u32 row_in_block) {
  const u32 rows = ring.take() + row_in_block * 128;
  each<4>([&](int i) {
    load_matrices<false>(&first.words[4 * i], matrices_at(rows, i));
    load_matrices<false>(&second.words[4 * i], matrices_at(rows + HALF_BYTES, i));
  });
  // TMA may overwrite the slot only once those loads are done.
  fence_for_tma();
  __syncwarp();
  ring.release(0);
}

// Lanes that are COUNT · 2 apart add up their first 2 · COUNT sums, and each keeps one half.
template <int COUNT>
__device__ __forceinline__ void share_sums(float (&sums)[16]) {
  const bool is_upper = lane() & 2 * COUNT;
  each<COUNT>([&](int i) {
    const float kept = is_upper ? sums[COUNT + i] : sums[i];
    const float sent = is_upper ? sums[i] : sums[COUNT + i];
    sums[i] = kept + __shfl_xor_sync(ALL_LANES, sent, 2 * COUNT);
  });
}

// Writes the sums down the warp's 16 rows of a panel. Each lane ends with two neighbouring columns.
__device__ __forceinline__ void write_column_sums(Sums& panel, const GemmArgs& args, int row,
                                                  int first_column) {
  float sums[16];
  each<16>([&](int i) { sums[i] = panel[i / 2 * 4 + i % 2] + panel[i / 2 * 4 + i % 2 + 2]; });
  share_sums<8>(sums);
  share_sums<4>(sums);
  share_sums<2>(sums);
  const int column = first_column + 2 * lane();
  if (row < args.rows && column < args.columns[0]) {
    const u64 index = u64(row / 16) * args.columns[0] + column;
    Pack<f32, 2>::round({sums[0], sums[1]}).store(args.column_sums, index);
  }
}

// `row` is the warp's first row in the result, and `row_in_block` is that row within the block.
template <class T, Epilogue EPILOGUE>
__device__ __forceinline__ void run_epilogue(Sums (&sums)[PANELS], Ring& ring, Writer& writer,
                                             Square square, int row, u32 row_in_block) {
  const GemmArgs& args = writer.args;
  if constexpr (EPILOGUE == ROPE) {
    each<PANELS>([&](int n) { add_bias<T>(sums[n], args, square.part, square.column + n * TILE); });
    if (square.part < 2) rotate_heads(sums, args, row);
  }
  using Gated = Glu<EPILOGUE == GEGLU || EPILOGUE == GEGLU_BACKWARD>;
  [[maybe_unused]] Panel<T> factors[2];
  each<IS_GLU<EPILOGUE> ? PANELS / 2 : PANELS>([&](int n) {
    const int column = square.column + n * TILE;
    if constexpr (EPILOGUE == PLAIN) {
      writer.write(with_bias<T>(sums[n], args, square.part, column), square.part, row, column);
    } else if constexpr (EPILOGUE == ROPE) {
      writer.write(Panel<T>::round(sums[n].values), square.part, row, column);
    } else if constexpr (IS_GLU<EPILOGUE>) {
      // The value is computed from the rounded gate and up, because backward will have only those.
      const Panel<T> gate = with_bias<T>(sums[n], args, 0, column);
      const Panel<T> up = with_bias<T>(sums[n + 2], args, 1, column);
      writer.write(gate, 0, row, column);
      writer.write(up, 1, row, column);
      each([&](int i) { sums[n][i] = Gated(gate[i], up[i]).value(); });
      writer.write(Panel<T>::round(sums[n].values), 2, row, column);
    } else if constexpr (EPILOGUE == TANH_GELU || EPILOGUE == ERF_GELU) {
      constexpr Gelu KIND = EPILOGUE == TANH_GELU ? GELU_TANH : GELU_ERF;
      float slopes[32];
      add_bias<T>(sums[n], args, 0, column);
      each([&](int i) { slopes[i] = to_gelu<T, KIND>(sums[n][i]); });
      writer.write(Panel<T>::round(sums[n].values), 0, row, column);
      writer.write(Panel<T>::round(slopes), 1, row, column);
    } else if constexpr (EPILOGUE == TIMES) {
      if (n % 2 == 0) take_pieces(factors[0], factors[1], ring, row_in_block);
      each([&](int i) { sums[n][i] *= factors[n % 2][i]; });
      writer.write(Panel<T>::round(sums[n].values), 0, row, column);
      if (args.column_sums) write_column_sums(sums[n], args, row, column);
    } else {
      // A gated unit's backward. The gradients overwrite gate and up, which saves registers.
      Panel<T> gate;
      Panel<T> up;
      Panel<T> value;
      take_pieces(gate, up, ring, row_in_block);
      each<16>([&](int word) {
        const Gated a(gate[2 * word], up[2 * word]);
        const Gated b(gate[2 * word + 1], up[2 * word + 1]);
        const float* grads = &sums[n][2 * word];
        gate.words[word] = Pack<T, 2>::round({a.dgate(grads[0]), b.dgate(grads[1])}).words[0];
        up.words[word] = Pack<T, 2>::round({a.dup(grads[0]), b.dup(grads[1])}).words[0];
        value.words[word] = Pack<T, 2>::round({a.value(), b.value()}).words[0];
      });
      writer.write(gate, 0, row, column);
      writer.write(up, 1, row, column);
      writer.write(value, 2, row, column);
    }
  });
}
