// The gradients of one chunk of one head, from what backward's two scans have saved. With dS for
// the outgoing state's gradient:
//
//   M = scale · lower(dO·Uᵀ ∘ D)      N = −strictly_lower(Z·Uᵀ ∘ D)      dV = beta · Z
//
//   dQ         = scale · from_start · dO·Sᵀ + M·K
//   dK_reading = −beta · from_start · Z·Sᵀ + beta · N·K
//   dK_writing = to_end · U·dSᵀ + Mᵀ·Q + (beta · N)ᵀ·K
//
// A key reads the state, to find its token's error, and writes to it. dK is the sum of both parts.
// Each of three warpgroups computes one of the three lines. G raises what a token reads and lowers
// what it writes, so its gradient is q·dQ + k·dK_reading − k·dK_writing for each token.
#pragma once
#include "recurrent/delta_rule/head.cuh"

template <class T>
struct ChunkGradients {
  enum Role : u32 { QUERY, READING_KEY, WRITING_KEY };
  static constexpr u32 THREADS = 3 * WARPGROUP;

  // The tiles in shared memory. For one panel of values at a time, LEFTS has dO, Z and U.
  static constexpr u32 QUERIES = 0;
  static constexpr u32 KEYS = QUERIES + KEY_PANELS * TILE_BYTES;
  static constexpr u32 LEFTS = KEYS + KEY_PANELS * TILE_BYTES;
  static constexpr u32 STATE = LEFTS + 3 * TILE_BYTES;
  static constexpr u32 DSTATE = STATE + KEY_PANELS * TILE_BYTES;
  static constexpr u32 END_OF_TILES = DSTATE + KEY_PANELS * TILE_BYTES;
  // Once the values are done, their tiles hold M, beta · N, and dK_reading in f32.
  static constexpr u32 M = LEFTS;
  static constexpr u32 BETA_N = LEFTS + TILE_BYTES;
  static constexpr u32 HANDED_OVER = STATE;

  // What follows the tiles.
  struct Vectors {
    Gates gates;
    // Each role's share of G's gradient.
    float dlog_sums[3][CHUNK];
    // The share that goes through `to_end`, and so belongs to the last token's G too.
    float dlog_to_end[CHUNK];
    float dbeta_from_values[CHUNK];
    float dbeta_from_keys[CHUNK];
    // Each warp's part of the sum of S ∘ dS.
    float state_dots[THREADS / WARP];
  };

  using KeySums = Sums[KEY_PANELS];

  const DeltaArgs& args;
  const Head<T> head{args, blockIdx.x / args.chunk_count};
  const int chunk = blockIdx.x % args.chunk_count;
  const u32 role = uniform(threadIdx.x / WARPGROUP);
  const u32 memory = aligned_shared_memory();
  Vectors& vectors = *in_shared<Vectors>(memory + END_OF_TILES);
  const Gates& gates = vectors.gates;

  __device__ __forceinline__ void copy_panel(int panel) const {
    const u32 left = memory + LEFTS + role * TILE_BYTES;
    if (role == QUERY) {
      copy_tile(left, head.values(args.dout), panel * TILE, chunk * CHUNK, args.time);
      copy_dense<KEY_PANELS>(memory + STATE, head.saved(args.states, KEY_SIZE, chunk, panel));
    } else if (role == READING_KEY) {
      copy_dense<1>(left, head.saved(args.dresiduals, TILE, chunk, panel));
      copy_dense<KEY_PANELS>(memory + DSTATE, head.saved(args.dstates, KEY_SIZE, chunk, panel));
    } else {
      copy_dense<1>(left, head.saved(args.writes, TILE, chunk, panel));
    }
  }

  // The chunks of v that a thread of the last warpgroup takes.
  struct OwnValues {
    Pack<T, 8> packs[4] = {};
  };

  __device__ __forceinline__ OwnValues load_values(int panel) const {
    const Source source = head.values(args.v);
    const int column = panel * TILE + threadIdx.x % 8 * 8;
    OwnValues values;
    each<4>([&](int pass) {
      const int time = chunk * CHUNK + copied_row(pass);
      if (time < args.time && column < source.columns) {
        values.packs[pass] = Pack<T, 8>::load(source.first, u64(time) * source.stride + column);
      }
    });
    return values;
  }

  // Writes a panel of dV, and adds each token's Z·V to beta's gradient.
  __device__ __forceinline__ void finish_values(const OwnValues& values, int panel) const {
    const u32 dresiduals = memory + LEFTS + READING_KEY * TILE_BYTES;
    OwnValues grads;
    each<4>([&](int pass) {
      const int row = copied_row(pass);
      const auto z = Pack<T, 8>::load(in_shared<T>(chunk_at(dresiduals, row, threadIdx.x % 8)), 0);
      float dvalues[8];
      float dot[1] = {0};
      each<8>([&](int i) {
        dvalues[i] = z[i] * gates.beta[row];
        dot[0] = fmaf(z[i], values.packs[pass][i], dot[0]);
      });
      grads.packs[pass] = Pack<T, 8>::round(dvalues);
      warp_reduce(dot, 8, [](float a, float b) { return a + b; });
      if (threadIdx.x % 8 == 0) {
        vectors.dbeta_from_values[row] = dot[0] + (panel ? vectors.dbeta_from_values[row] : 0);
      }
    });
    const Target<T> target = head.target(args.dv, args.value_size, chunk, panel);
    target.store(grads.packs, copied_row(0), 16, threadIdx.x % 8);
  }

  // This thread's part of the sum of S ∘ dS over the panel in shared memory.
  __device__ __forceinline__ float state_dot() const {
    float dot = 0;
    for (u32 at = 16 * threadIdx.x; at < KEY_PANELS * TILE_BYTES; at += 16 * THREADS) {
      const auto state = Pack<T, 8>::load(in_shared<T>(memory + STATE + at), 0);
      const auto dstate = Pack<T, 8>::load(in_shared<T>(memory + DSTATE + at), 0);
      each<8>([&](int i) { dot = fmaf(state[i], dstate[i], dot); });
    }
    return dot;
  }

  // Sums over all values: the role's left operand times S or dS, and times U.
  __device__ __forceinline__ void sum_over_values(KeySums& grads, Sums (&square)[1]) const {
    const u32 left = memory + LEFTS + role * TILE_BYTES;
    const u32 state = memory + (role == WRITING_KEY ? DSTATE : STATE);
    const u32 writes = memory + LEFTS + WRITING_KEY * TILE_BYTES;
    float dot[1] = {0};
    int panel = 0;
#pragma unroll 1
    do {
      copy_panel(panel);
      OwnValues values;
      if (role == WRITING_KEY) values = load_values(panel);
      await_all_copies();
      show_to_products();
      __syncthreads();
      prepare(grads, square);
      as_one_product([&] {
        add_product<T, K_MAJOR, MN_MAJOR>(grads, left, state);
        add_product<T, K_MAJOR, K_MAJOR>(square, left, writes);
      });
      dot[0] += state_dot();
      if (role == WRITING_KEY) finish_values(values, panel);
      await_products<0>(grads, square);
      __syncthreads();
    } while (++panel < args.value_panels);
    warp_reduce(dot, WARP, [](float a, float b) { return a + b; });
    if (lane() == 0) vectors.state_dots[threadIdx.x / WARP] = dot[0];
  }

  // A number for each of the thread's two rows.
  struct ByRow {
    float values[2];

    __device__ __forceinline__ void store(float* vector) const {
      if (threadIdx.x % 4 == 0)
        each<2>([&](int half) { vector[Sums::row(2 * half)] = values[half]; });
    }
  };

  // The dot product of each row of `grads` with that token's query or key.
  static __device__ __forceinline__ ByRow row_dots(KeySums& grads, u32 tiles) {
    float dots[2] = {0, 0};
    each<KEY_PANELS>([&](int n) {
      const Panel<T> panel = load_panel<T, K_MAJOR>(tiles + n * TILE_BYTES);
      each([&](int i) { dots[Sums::half(i)] = fmaf(grads[n][i], panel[i], dots[Sums::half(i)]); });
    });
    return {{row_sum(dots[0]), row_sum(dots[1])}};
  }

  template <class FactorOf>
  static __device__ __forceinline__ void scale_rows(KeySums& grads, FactorOf factor_of) {
    const float factors[2] = {factor_of(Sums::row(0)), factor_of(Sums::row(2))};
    each<32 * KEY_PANELS>([&](int i) { grads[i / 32][i % 32] *= factors[Sums::half(i)]; });
  }

  __device__ __forceinline__ void start_query(KeySums& grads, Sums& square) const {
    scale_rows(grads, [&](int row) { return args.scale * gates.from_start[row]; });
    each([&](int i) {
      const int row = Sums::row(i);
      const int column = Sums::column(i);
      square[i] = column <= row ? square[i] * gates.decay(row, column) * args.scale : 0;
    });
    place_panel(Panel<T>::round(square.values), memory + M);
  }

  __device__ __forceinline__ void start_reading_key(KeySums& grads, Sums& square) const {
    scale_rows(grads, [&](int row) { return -gates.from_start[row]; });
    ByRow dbeta = row_dots(grads, memory + KEYS);
    scale_rows(grads, [&](int row) { return gates.beta[row]; });

    Sums overlaps[1] = {};
    prepare(overlaps);
    as_one_product([&] { add_key_product<T>(overlaps, memory + KEYS, memory + KEYS); });
    await_products<0>(overlaps);
    float dots[2] = {0, 0};
    each([&](int i) {
      const int row = Sums::row(i);
      const int column = Sums::column(i);
      const float n = column < row ? -square[i] * gates.decay(row, column) : 0;
      dots[Sums::half(i)] = fmaf(n, overlaps[0][i], dots[Sums::half(i)]);
      square[i] = n * gates.beta[row];
    });
    place_panel(Panel<T>::round(square.values), memory + BETA_N);
    each<2>([&](int half) { dbeta.values[half] += row_sum(dots[half]); });
    dbeta.store(vectors.dbeta_from_keys);
  }

  __device__ __forceinline__ void start_writing_key(KeySums& grads) const {
    scale_rows(grads, [&](int row) { return gates.to_end[row]; });
    row_dots(grads, memory + KEYS).store(vectors.dlog_to_end);
  }

  // Adds the terms with M and N. Both sides of G's gradient take the same rounded M and N, so what
  // should cancel between them does.
  __device__ __forceinline__ void add_within_chunk(KeySums& grads) const {
    prepare(grads);
    if (role == WRITING_KEY) {
      as_one_product([&] {
        add_product<T, MN_MAJOR, MN_MAJOR>(grads, memory + M, memory + QUERIES);
        add_product<T, MN_MAJOR, MN_MAJOR>(grads, memory + BETA_N, memory + KEYS);
      });
      await_products<0>(grads);
    } else {
      const u32 left = memory + (role == QUERY ? M : BETA_N);
      as_one_product([&] { add_product<T, K_MAJOR, MN_MAJOR>(grads, left, memory + KEYS); });
      await_products<0>(grads);
    }
  }

  // One warp writes the gates' gradients. A log-decay is part of its own token's G and of all later
  // ones, so each lane takes two tokens, from the chunk's end backwards.
  __device__ __forceinline__ void store_gate_grads() const {
    const int later = CHUNK - 1 - 2 * lane();
    float dlog_sums[2];
    each<2>([&](int i) {
      const auto& of_roles = vectors.dlog_sums;
      const int token = later - i;
      dlog_sums[i] =
          of_roles[QUERY][token] + of_roles[READING_KEY][token] - of_roles[WRITING_KEY][token];
    });
    float dlast[1] = {vectors.dlog_to_end[later] + vectors.dlog_to_end[later - 1]};
    if (lane() < THREADS / WARP) dlast[0] += gates.whole_decay() * vectors.state_dots[lane()];
    warp_reduce(dlast, WARP, [](float a, float b) { return a + b; });
    const float from_earlier = dlast[0] + warp_running_sum(dlog_sums[0] + dlog_sums[1]);
    const float dlog_decays[2] = {from_earlier - dlog_sums[1], from_earlier};
    each<2>([&](int i) {
      const int token = later - i;
      const int time = chunk * CHUNK + token;
      if (time >= args.time) return;
      args.dlog_decay[head.of_token(time)] = dlog_decays[i];
      args.dbeta[head.of_token(time)] =
          vectors.dbeta_from_values[token] + vectors.dbeta_from_keys[token];
    });
  }

  __device__ __forceinline__ void run() const {
    if (role == WRITING_KEY) {
      head.copy_keys(memory + QUERIES, head.keys(args.q), chunk);
      head.copy_keys(memory + KEYS, head.keys(args.k), chunk);
      copy_gates(memory + END_OF_TILES, args.chunks[blockIdx.x].gates);
    }
    KeySums grads = {};
    Sums square[1] = {};
    sum_over_values(grads, square);

    if (role == QUERY) {
      start_query(grads, square[0]);
    } else if (role == READING_KEY) {
      start_reading_key(grads, square[0]);
    } else {
      start_writing_key(grads);
    }
    show_to_products();
    __syncthreads();

    add_within_chunk(grads);
    const u32 own_tiles = memory + (role == QUERY ? QUERIES : KEYS);
    row_dots(grads, own_tiles).store(vectors.dlog_sums[role]);
    float* handed_over = in_shared<float>(memory + HANDED_OVER) + threadIdx.x % WARPGROUP;
    if (role == READING_KEY) {
      each<32 * KEY_PANELS>([&](int i) { handed_over[i * WARPGROUP] = grads[i / 32][i % 32]; });
    }
    __syncthreads();

    if (role == READING_KEY) {
      if (threadIdx.x % WARPGROUP < WARP) store_gate_grads();
      return;
    }
    if (role == WRITING_KEY) {
      each<32 * KEY_PANELS>([&](int i) { grads[i / 32][i % 32] += handed_over[i * WARPGROUP]; });
    }
    each<KEY_PANELS>([&](int n) {
      const Target<T> target =
          head.target(role == QUERY ? args.dq : args.dk, args.key_size, chunk, n);
      store_panel(Panel<T>::round(grads[n].values), own_tiles + n * TILE_BYTES, target);
    });
  }
};
