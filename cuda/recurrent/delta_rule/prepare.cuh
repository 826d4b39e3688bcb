// Computes what a chunk needs that does not depend on the state: its gates, the inverse T and the
// scores P. A block of one warpgroup takes one chunk of one head.
#pragma once
#include "recurrent/delta_rule/head.cuh"

// What follows the tiles of the keys and the queries in shared memory.
struct PrepareMemory {
  Gates gates;
  // The matrix whose sum with the identity is inverted. The padding spreads a column over the
  // banks.
  alignas(16) float overlaps[CHUNK][CHUNK + 8];
};

// One warp computes the gates, and each lane takes two neighbouring tokens. A token past the row's
// end neither decays the state nor writes to it.
template <class T>
__device__ __forceinline__ void compute_gates(Gates& gates, const Head<T>& head, int chunk) {
  const DeltaArgs& args = head.args;
  double log_decays[2];
  each<2>([&](int i) {
    const int token = 2 * lane() + i;
    const int time = chunk * CHUNK + token;
    log_decays[i] = time < args.time ? args.log_decay[head.of_token(time)] : 0;
    gates.beta[token] = time < args.time ? args.beta[head.of_token(time)] : 0;
  });
  const double up_to_second = warp_running_sum(log_decays[0] + log_decays[1]);
  const double sums[2] = {up_to_second - log_decays[1], up_to_second};
  const double total = __shfl_sync(ALL_LANES, up_to_second, WARP - 1);
  each<2>([&](int i) {
    const int token = 2 * lane() + i;
    const float high = sums[i];
    gates.log_high[token] = high;
    gates.log_low[token] = sums[i] - high;
    gates.from_start[token] = expf(high);
    gates.to_end[token] = expf(total - sums[i]);
  });
}

// A thread finds one column of the inverse by forward substitution, in f32, and stores it as a row.
template <class T>
__device__ __forceinline__ void invert_column(const PrepareMemory& memory, Chunk& result) {
  float column[CHUNK] = {};
  each<CHUNK>([&](int row) {
    float sum = row == int(threadIdx.x);
    each<CHUNK / 4>([&](int run) {
      if (4 * run >= row) return;
      const auto overlaps = Pack<f32, 4>::load(memory.overlaps[row], 4 * run);
      each<4>([&](int i) {
        if (4 * run + i < row) sum = fmaf(-overlaps[i], column[4 * run + i], sum);
      });
    });
    column[row] = sum;
  });
  Pack<T, CHUNK>::round(column).store(result.transposed_inverse[threadIdx.x], 0);
}

template <class T>
__device__ __forceinline__ void prepare_chunk(const DeltaArgs& args) {
  const Head<T> head{args, blockIdx.x / args.chunk_count};
  const int chunk = blockIdx.x % args.chunk_count;
  Chunk& result = args.chunks[blockIdx.x];
  const u32 keys = aligned_shared_memory();
  const u32 queries = keys + KEY_PANELS * TILE_BYTES;
  PrepareMemory& memory = *in_shared<PrepareMemory>(queries + KEY_PANELS * TILE_BYTES);

  head.copy_keys(keys, head.keys(args.k), chunk);
  head.copy_keys(queries, head.keys(args.q), chunk);
  if (threadIdx.x < WARP) compute_gates(memory.gates, head, chunk);
  await_all_copies();
  show_to_products();
  __syncthreads();

  Sums overlaps[1] = {};
  Sums scores[1] = {};
  prepare(overlaps, scores);
  as_one_product([&] {
    add_key_product<T>(overlaps, keys, keys);
    add_key_product<T>(scores, queries, keys);
  });
  await_products<0>(overlaps, scores);
  const Gates& gates = memory.gates;
  each([&](int i) {
    const int row = Sums::row(i);
    const int column = Sums::column(i);
    const float decay = gates.decay(row, column);
    overlaps[0][i] = column < row ? overlaps[0][i] * decay * gates.beta[row] : 0;
    scores[0][i] = column <= row ? scores[0][i] * decay * args.scale : 0;
  });
  each<16>([&](int pair) {
    const auto values = Pack<f32, 2>::round({overlaps[0][2 * pair], overlaps[0][2 * pair + 1]});
    values.store(memory.overlaps[Sums::row(2 * pair)], Sums::column(2 * pair));
  });
  __syncthreads();

  const Target<T> target{reinterpret_cast<T*>(result.scores), CHUNK, CHUNK, CHUNK};
  store_panel(Panel<T>::round(scores[0].values), queries, target);
  if (threadIdx.x < sizeof(Gates) / 16) {
    reinterpret_cast<uint4*>(&result.gates)[threadIdx.x] =
        reinterpret_cast<const uint4*>(&gates)[threadIdx.x];
  }
  if (threadIdx.x < CHUNK) invert_column<T>(memory, result);
}
