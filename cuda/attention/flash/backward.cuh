// Attention's backward pass: one kernel for the queries' gradient, and then one for the gradients
// of the keys and values. Each also rotates its gradient back through rope.
//
// Both compute the weights again. That takes seven products where five would do, but needs no
// atomics, so the same input gives the same bits.
#pragma once
#include "attention/flash/scoring.cuh"

// The statistics of element i's query, where the queries are a thread's two rows.
struct RowStats {
  float lses[2];
  float deltas[2];
  const float* offsets;  // Null unless a row of the warp has one.

  __device__ __forceinline__ float lse(int i) const { return lses[Sums::half(i)]; }
  __device__ __forceinline__ float delta(int i) const { return deltas[Sums::half(i)]; }
  __device__ __forceinline__ float offset(int i) const { return offsets[Sums::row(i)]; }
  __device__ __forceinline__ bool has_offsets() const { return offsets; }
};

// The statistics of element i's query, where the queries are the columns of transposed scores.
struct ColumnStats {
  const TileStats& tile;

  __device__ __forceinline__ float lse(int i) const { return TileStats::of_column(tile.lse, i); }
  __device__ __forceinline__ float delta(int i) const {
    return TileStats::of_column(tile.delta, i);
  }
  __device__ __forceinline__ float offset(int i) const {
    return TileStats::of_column(tile.offsets, i);
  }
  __device__ __forceinline__ bool has_offsets() const {
    const float2 two = reinterpret_cast<const float2*>(tile.offsets)[lane()];
    return __any_sync(ALL_LANES, two.x != 0 || two.y != 0);
  }
};

// Turns capped scores into the weights before dropout.
template <int HEIGHT, class Scoring, class Stats>
__device__ __forceinline__ void to_weights(Sums (&scores)[HEIGHT], const Scoring& scoring,
                                           const Stats& stats, int step, Position at) {
  scoring.mask(scores, step, at);
  if (stats.has_offsets()) {
    each<32 * HEIGHT>([&](int i) { scores[i / 32][i % 32] -= stats.offset(i % 32); });
  }
  each<32 * HEIGHT>([&](int i) {
    scores[i / 32][i % 32] =
        fast_exp2(fmaf(scores[i / 32][i % 32], scoring.unit, -stats.lse(i % 32)));
  });
}

// Turns `scores` into the weights after dropout, and turns `grads` from the weights' gradient into
// the scores' gradient. The caller still has to apply dropout's scale to the weights, and
// attention's scale to the gradient. With PENDING, the product that gives `grads` is still running.
template <bool PENDING, int HEIGHT, class Scoring, class Stats>
__device__ __forceinline__ void differentiate(Sums (&scores)[HEIGHT], Sums (&grads)[HEIGHT],
                                              const Scoring& scoring, const Stats& stats, int step,
                                              Position at) {
  const auto each_element = [](auto body) {
    each<32 * HEIGHT>([&](int i) { body(i / 32, i % 32); });
  };
  const auto centered = [&](int n, int i) {
    return fmaf(grads[n][i], scoring.kept_scale, -stats.delta(i));
  };
  // The cap's derivative goes in first, since the tanh is not kept.
  if (scoring.has_cap) {
    scoring.cap(scores);
    if (PENDING) await_products<0>(grads);
    scoring.drop(grads, at);
    each_element(
        [&](int n, int i) { grads[n][i] = centered(n, i) * fmaf(-scores[n][i], scores[n][i], 1); });
  }
  to_weights(scores, scoring, stats, step, at);
  if (PENDING) await_products<0>(grads);
  if (scoring.has_cap) {
    each_element([&](int n, int i) { grads[n][i] *= scores[n][i]; });
    scoring.drop(scores, at);
  } else if (scoring.has_dropout) {
    scoring.each_choice(at, [&](int n, int i, bool kept) {
      grads[n][i] = scores[n][i] * (kept ? centered(n, i) : -stats.delta(i));
      scores[n][i] = kept ? scores[n][i] : 0;
    });
  } else {
    each_element(
        [&](int n, int i) { grads[n][i] = scores[n][i] * (grads[n][i] - stats.delta(i)); });
  }
}

// Computes each row's delta, the sum of dout · out, and stores all statistics for the keys' kernel.
template <class Block>
__device__ __forceinline__ RowStats share_row_stats(const Block& block) {
  using T = typename Block::T;
  const AttentionArgs& args = block.args;
  RowStats stats = {};
  if (block.first >= block.rows) return stats;
  const u64 tile = block.stats_tile(block.head, block.first);
  each<2>([&](int half) {
    const int row = Sums::row(2 * half);
    const int query = min(block.first + row, block.rows - 1);
    float dot = 0;
    each<2 * Block::PANELS>([&](int pass) {
      const u32 column = pass * 32 + threadIdx.x % 4 * 8;
      const auto load = [&](const View& view) {
        return column < args.size
                   ? Pack<T, 8>::load(view.at<T>(block.batch, block.head, query), column)
                   : Pack<T, 8>{};
      };
      const auto out = load(args.out);
      const auto dout = load(args.inputs[DOUT]);
      each<8>([&](int i) { dot = fmaf(out[i], dout[i], dot); });
    });
    stats.lses[half] = args.lse[tile * TILE + row];
    stats.deltas[half] = row_sum(dot);
  });
  const float offsets[2] = {args.offsets[tile * TILE + Sums::row(0)],
                            args.offsets[tile * TILE + Sums::row(2)]};
  if (__any_sync(ALL_LANES, offsets[0] != 0 || offsets[1] != 0)) {
    stats.offsets = args.offsets + tile * TILE;
  }
  each<2>([&](int half) {
    TileStats& shared = args.row_stats[tile];
    const int place = TileStats::place(Sums::row(2 * half));
    if (threadIdx.x % 4 == 0) {
      shared.lse[place] = stats.lses[half];
      shared.delta[place] = stats.deltas[half];
      shared.offsets[place] = offsets[half];
    }
  });
  return stats;
}

// Rotates the gradient of a block's rows back through rope. Angles are given only for heads that
// fill their tiles.
template <class Block>
__device__ __forceinline__ void rotate_back(Sums (&grads)[Block::PANELS], const Block& block) {
  const Angles& angles = block.args.angles;
  if (!angles.cos) return;
  u64 rows[2];
  each<2>([&](int half) {
    rows[half] = u64(block.batch) * angles.batch_rows +
                 min(block.first + Sums::row(2 * half), block.rows - 1);
  });
  rotate<Block::PANELS>(grads, angles, rows, -1);
}

// Writes a tile of the scores' gradient, which a trained mask needs. Neighbouring lanes first trade
// words, so that the four lanes of a row fill a whole sector of 32 bytes.
template <class Block>
__device__ __forceinline__ void store_dscores(const Halves<typename Block::T, 1>& dscores,
                                              const Block& block, Position at) {
  const AttentionArgs& args = block.args;
  const u64 pitch = tiles_of(args.visibility.keys) * TILE;
  const u64 matrix = (block.batch - args.first_batch) * args.heads + block.head;
  const u64 row = matrix * tiles_of(block.rows) * TILE + block.first + Sums::row(0);
  const bool is_odd = threadIdx.x % 2;
  const u64 first = row * pitch + at.row + (is_odd ? 8 : 0) + threadIdx.x % 4 / 2 * 4;
  each<8>([&](int i) {
    // These two words are of one row, and lie eight columns apart.
    const u32 left = dscores.words[i / 2 * 4 + i % 2];
    const u32 right = dscores.words[i / 2 * 4 + i % 2 + 2];
    const u32 traded = __shfl_xor_sync(ALL_LANES, is_odd ? left : right, 1);
    const Pack<typename Block::T, 4> pack = {{is_odd ? traded : left, is_odd ? right : traded}};
    pack.store(args.dscores, first + i % 2 * 8 * pitch + i / 2 * 16);
  });
}

// A warpgroup keeps 64 queries and walks over the keys, summing dq.
template <class Variant>
__device__ __forceinline__ void backward_q(const AttentionArgs& args) {
  constexpr int HEIGHT = Variant::HEIGHT;
  __shared__ Barriers barriers;
  Block<Variant, false, 2, V, K> block(args, barriers);
  const Scoring<Variant, false, decltype(block)> scoring(block);
  const RowStats stats = share_row_stats(block);
  Sums dq[Variant::PANELS] = {};
  block.await_own();
  const typename Variant::Own q{block.own_tile(0)};
  const typename Variant::Own dout{block.own_tile(1)};

  for (int step = 0; step < block.steps; ++step) {
    const Position at = block.position(step);
    if (!block.sees(at)) {
      scoring.fetch_mask(step + 1);
      block.pass_over();
      continue;
    }
    Sums scores[HEIGHT];
    Sums grads[HEIGHT];
    const Slot v = block.take_first();
    multiply_transposed(grads, dout, block.tile(v.index));
    block.release_before(v);
    const u32 k = block.tile(block.take_second().index);
    multiply_transposed(scores, q, k);
    await_products<1>(grads);
    block.release(v);
    await_products<0>(scores);
    differentiate<false>(scores, grads, scoring, stats, step, at);
    Halves<typename Variant::T, HEIGHT> dscores(grads);
    if constexpr (Variant::OPTIONS) {
      if (args.dscores) store_dscores(dscores, block, at);
    }
    multiply_add(dq, dscores, k);
    await_products<0>(dq);
  }
  rotate_back(dq, block);
  block.store(dq, {args.scale, args.scale}, 0, args.dq);
}

// A warpgroup keeps 64 keys and walks over the queries, summing dk and dv. It computes the scores
// transposed, so that they come out as left operands. The registers cannot hold both gradients of
// the largest heads, so for those VALUES is false and `backward_v` computes dv.
template <class Variant, bool VALUES = true>
__device__ __forceinline__ void backward_kv(const AttentionArgs& args) {
  __shared__ Barriers barriers;
  Block<Variant, true, 2, DOUT, Q> block(args, barriers);
  const Scoring<Variant, true, decltype(block)> scoring(block);
  Sums dk[Variant::PANELS] = {};
  Sums dv[Variant::PANELS] = {};
  block.await_own();
  const typename Variant::Own k{block.own_tile(0)};
  const typename Variant::Own v{block.own_tile(1)};

  for (int step = 0; step < block.steps; ++step) {
    const Position at = block.position(step);
    if (!block.sees(at)) {
      scoring.fetch_mask(step + 1);
      block.pass_over();
      continue;
    }
    Sums scores[1];
    Sums grads[1];
    const Slot dout = block.take_first();
    Slot q;
    // With VALUES, the weights are computed while the second product runs. That needs both items of
    // the step at once, and the ring of the largest heads is too short for it.
    if constexpr (VALUES) {
      q = block.take_second();
      multiply_transposed(scores, k, block.tile(q.index));
      multiply_transposed(grads, v, block.tile(dout.index));
      block.release_before(dout);
      await_products<1>(scores);
    } else {
      multiply_transposed(grads, v, block.tile(dout.index));
      block.release_before(dout);
      q = block.take_second();
      multiply_transposed(scores, k, block.tile(q.index));
      await_products<1>();
      block.release(dout);
      await_products<0>(grads, scores);
    }
    differentiate<VALUES>(scores, grads, scoring,
                          ColumnStats{*in_shared<TileStats>(block.stats(q.index))}, step, at);
    Halves<typename Variant::T, 1> weights(scores);
    Halves<typename Variant::T, 1> dscores(grads);
    if (VALUES) multiply_add(dv, weights, block.tile(dout.index));
    multiply_add(dk, dscores, block.tile(q.index));
    if (VALUES && !Variant::SOLO) {
      await_products<1>(dv);
      block.release(dout);
    }
    if constexpr (VALUES) {
      await_products<0>(dk, dv);
    } else {
      await_products<0>(dk);
    }
  }
  // dv is stored first, which frees registers for the angles.
  if (VALUES) block.store(dv, {scoring.kept_scale, scoring.kept_scale}, 1, args.dv);
  rotate_back(dk, block);
  block.store(dk, {args.scale, args.scale}, 0, args.dk);
}

template <class Variant>
__device__ __forceinline__ void backward_k(const AttentionArgs& args) {
  backward_kv<Variant, false>(args);
}

template <class Variant>
__device__ __forceinline__ void backward_v(const AttentionArgs& args) {
  __shared__ Barriers barriers;
  Block<Variant, true, 1, Q, DOUT> block(args, barriers);
  const Scoring<Variant, true, decltype(block)> scoring(block);
  Sums dv[Variant::PANELS] = {};
  block.await_own();
  const typename Variant::Own k{block.own_tile(0)};

  for (int step = 0; step < block.steps; ++step) {
    const Position at = block.position(step);
    if (!block.sees(at)) {
      scoring.fetch_mask(step + 1);
      block.pass_over();
      continue;
    }
    Sums scores[1];
    const Slot q = block.take_first();
    multiply_transposed(scores, k, block.tile(q.index));
    block.release_before(q);
    await_products<0>(scores);
    scoring.cap(scores);
    to_weights(scores, scoring, ColumnStats{*in_shared<TileStats>(block.stats(q.index))}, step, at);
    scoring.drop(scores, at);
    Halves<typename Variant::T, 1> weights(scores);
    multiply_add(dv, weights, block.tile(block.take_second().index));
    block.release(q);
    await_products<0>(dv);
  }
  block.store(dv, {scoring.kept_scale, scoring.kept_scale}, 0, args.dv);
}
