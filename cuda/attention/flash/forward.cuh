// Attention's forward pass. A warpgroup keeps 64 queries and walks over the keys. Each step
// multiplies q by a tile of keys, updates an online softmax, and adds the weights times the values
// to the result.
#pragma once
#include "attention/flash/scoring.cuh"

// The running softmax of a thread's two rows. Weights are relative to a reference score, which
// moves only when a score exceeds it by far. So most steps need no exchange between threads, and no
// rescaling of the sums.
struct OnlineSoftmax {
  // How far a score may exceed the reference, as a power of two. Weights then stay far below f16's
  // largest value.
  static constexpr float HEADROOM = 6;

  const float unit;
  float reference[2] = {-INFINITY, -INFINITY};
  // This thread's share of each denominator.
  float sums[2] = {0, 0};
  // Whether any row of the warp has a reference beyond LARGE_SCORE.
  bool is_large = false;

  // Turns scores into weights, and rescales the sums of earlier steps if it must.
  template <int HEIGHT, int PANELS>
  __device__ __forceinline__ void step(Sums (&scores)[HEIGHT], Sums (&out)[PANELS]) {
    float step_max[2] = {-INFINITY, -INFINITY};
    each<32 * HEIGHT>([&](int i) {
      step_max[Sums::half(i)] = fmaxf(step_max[Sums::half(i)], scores[i / 32][i % 32]);
    });
    if (__any_sync(ALL_LANES, fmaxf(step_max[0] - reference[0], step_max[1] - reference[1]) * unit >
                                  HEADROOM)) {
      float shrink[2];
      each<2>([&](int half) {
        const float earlier = reference[half];
        reference[half] = fmaxf(earlier, across_row(step_max[half], fmaxf));
        shrink[half] = fast_exp2((earlier - shift(half)) * unit);
        sums[half] *= shrink[half];
      });
      each<32 * PANELS>([&](int i) { out[i / 32][i % 32] *= shrink[Sums::half(i)]; });
      is_large = __any_sync(ALL_LANES, offset(0) != 0 || offset(1) != 0);
    }
    float shifts[2] = {shift(0) * unit, shift(1) * unit};
    if (is_large) {
      each<32 * HEIGHT>([&](int i) { scores[i / 32][i % 32] -= shift(Sums::half(i)); });
      shifts[1] = 0;
      shifts[0] = 0;
    }
    each<32 * HEIGHT>([&](int i) {
      float& score = scores[i / 32][i % 32];
      score = fast_exp2(fmaf(score, unit, -shifts[Sums::half(i)]));
      sums[Sums::half(i)] += score;
    });
    // Without this, the compiler moves the additions below the next product, and keeps the weights
    // in registers twice.
    asm volatile("" : "+f"(sums[0]), "+f"(sums[1]));
  }

  // The reference, or 0 for a row that has seen no key yet.
  __device__ __forceinline__ float shift(int half) const {
    return reference[half] == -INFINITY ? 0 : reference[half];
  }
  __device__ __forceinline__ float offset(int half) const {
    return fabsf(shift(half)) * unit > LARGE_SCORE ? shift(half) : 0;
  }
};

template <class Variant>
__device__ __forceinline__ void forward(const AttentionArgs& args) {
  constexpr int PANELS = Variant::PANELS;
  constexpr int HEIGHT = Variant::HEIGHT;
  __shared__ Barriers barriers;
  Block<Variant, false, 1, K, V> block(args, barriers);
  const Scoring<Variant, false, decltype(block)> scoring(block);
  OnlineSoftmax softmax{scoring.unit};
  Sums out[PANELS] = {};
  block.await_own();
  const typename Variant::Own q{block.own_tile(0)};

  for (int step = 0; step < block.steps; ++step) {
    const Position at = block.position(step);
    if (!block.sees(at)) {
      scoring.fetch_mask(step + 1);
      block.pass_over();
      continue;
    }
    Sums scores[HEIGHT];
    const Slot k = block.take_first();
    multiply_transposed(scores, q, block.tile(k.index));
    block.release_before(k);
    await_products<0>(scores);
    scoring.cap(scores);
    scoring.mask(scores, step, at);
    softmax.step(scores, out);
    scoring.drop(scores, at);
    Halves<typename Variant::T, HEIGHT> weights(scores);
    multiply_add(out, weights, block.tile(block.take_second().index));
    block.release(k);
    await_products<0>(out);
  }

  if (block.first >= block.rows) return;
  // Divides each row by its denominator, and saves the statistics that backward needs.
  float factors[2];
  each<2>([&](int half) {
    const int row = Sums::row(2 * half);
    float sum = row_sum(softmax.sums[half]);
    const bool empty = sum == 0 || block.first + row >= block.rows;
    if (args.sinks.scores && !empty) {
      const float exponent =
          args.sinks.scores[block.head] * LOG2_E - softmax.shift(half) * scoring.unit;
      const float weight = fast_exp2(exponent);
      // In this form the share is 1 for a weight that has overflowed.
      const float share = 1 / (1 + sum / weight);
      const u64 query = u64(block.batch * args.heads + block.head) * block.rows + block.first + row;
      if (threadIdx.x % 4 == 0) args.sinks.shares[query] = share;
      sum += weight;
    }
    const float offset = empty ? 0 : softmax.offset(half);
    factors[half] = empty ? 0 : scoring.kept_scale / sum;
    if (threadIdx.x % 4 != 0) return;
    const u64 index = block.stats_tile(block.head, block.first) * TILE + row;
    args.lse[index] =
        empty ? INFINITY : fmaf(softmax.shift(half) - offset, scoring.unit, log2f(sum));
    args.offsets[index] = offset;
  });
  block.store(out, factors, 0, args.out);
}
