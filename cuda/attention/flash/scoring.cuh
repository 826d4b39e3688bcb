// What happens to a step's scores between their product and the softmax (the soft cap and the
// masks), and to its weights after the softmax (dropout).
#pragma once
#include "attention/flash/block.cuh"
#include "attention/flash/mask.cuh"

constexpr float LOG2_E = 1.4426950409f;

// A weight is exp2(score·unit − shift), from one fused multiply-add that is off by the rounding of
// the shift. From this scaled score on the error would show, so such a row first subtracts its
// largest score from the others, which is exact.
constexpr float LARGE_SCORE = 128;

// A bit for each of a tile's first `count` columns.
__device__ __forceinline__ u64 first_columns(int count) {
  return count >= TILE ? ~0ull : (1ull << max(count, 0)) - 1;
}

template <class Variant, bool KEY_ROWS, class Block>
struct Scoring {
  static constexpr int HEIGHT = Variant::HEIGHT;
  using Scores = Sums[HEIGHT];

  const Block& block;
  const AttentionArgs& args = block.args;
  const bool has_cap = Variant::OPTIONS && args.cap != 0;
  const bool has_mask = Variant::OPTIONS && args.mask.element_bytes != 0;
  const bool has_dropout = Variant::OPTIONS && args.dropout.threshold != 0;
  // Scores are multiplied by `factor` as late as possible: when a mask is added, or else as part of
  // `unit`, which turns a score into a power of two.
  const float factor = has_cap ? args.cap : args.scale;
  const float unit = (has_mask ? 1 : factor) * LOG2_E;
  const float kept_scale = has_dropout ? args.dropout.scale : 1;
  // The span that each of the thread's two rows sees.
  Span spans[2];
  // The span that all rows of the warp see. Steps within it need no masking.
  Span seen_by_all;
  u64 dropout_key;
  // Dropout's factor for the position of the thread's first element in a tile.
  u32 dropout_factor;

  __device__ __forceinline__ explicit Scoring(const Block& block) : block(block) {
    each<2>([&](int half) {
      // Rows past the end are never stored.
      const int row = min(block.first + Sums::row(2 * half), block.rows - 1);
      spans[half] =
          KEY_ROWS && !args.visibility.is_usable(block.batch, row) ? Span{} : block.span_of(row);
    });
    const Span common = !KEY_ROWS && block.padding.has_holes ? Span{} : spans[0].within(spans[1]);
    seen_by_all = {__reduce_max_sync(ALL_LANES, common.start),
                   __reduce_min_sync(ALL_LANES, common.end)};
    if (has_dropout) {
      dropout_key = args.dropout.key();
      dropout_factor = in_square(Sums::row(0), Sums::column(0));
    }
    fetch_mask(0);
  }

  // Starts to copy the mask for a step. It is called for each step, whether or not the warpgroup
  // sees it.
  __device__ __forceinline__ void fetch_mask(int step) const {
    if (!has_mask || step >= block.steps) return;
    const Position at = block.position(step);
    if (!block.sees(at)) return;
    const int own = block.first + warp_row();
    __syncwarp();
    with_mask_part<typename Variant::T, KEY_ROWS>(args.mask, [&](auto part) {
      each<HEIGHT>([&](int n) {
        const int other = at.row + n * TILE;
        part.fetch(mask_part(n), args, block.batch, query_head(at), KEY_ROWS ? other : own,
                   KEY_ROWS ? own : other);
      });
    });
    commit_copies();
  }

  // Replaces each score with its tanh. Multiplying by `factor` later gives the capped score.
  __device__ __forceinline__ void cap(Scores& scores) const {
    if (!has_cap) return;
    const float inner = __fdividef(args.scale, args.cap);
    each<32 * HEIGHT>([&](int i) {
      asm("tanh.approx.f32 %0, %1;"
          : "=f"(scores[i / 32][i % 32])
          : "f"(scores[i / 32][i % 32] * inner));
    });
  }

  // Adds the mask, and hides the scores that must not count.
  __device__ __forceinline__ void mask(Scores& scores, int step, Position at) const {
    if (has_mask) {
      wait_for_copies(0);
      __syncwarp();
      with_mask_part<typename Variant::T, KEY_ROWS>(args.mask, [&](auto part) {
        each<HEIGHT>([&](int n) { part.add(scores[n], factor, mask_part(n)); });
      });
      fetch_mask(step + 1);
    }
    if (seen_by_all.start <= at.row && at.row + HEIGHT * TILE <= seen_by_all.end) return;
    const bool has_holes = !KEY_ROWS && block.padding.has_holes;
    each<HEIGHT>([&](int n) {
      const int first = at.row + n * TILE;
      const u64 usable = has_holes ? usable_keys(first) : ~0ull;
      u64 visible[2];
      each<2>([&](int half) {
        visible[half] = (usable & first_columns(spans[half].end - first) &
                         ~first_columns(spans[half].start - first)) >>
                        Sums::column(0);
      });
      each([&](int i) {
        scores[n][i] = visible[Sums::half(i)] >> Sums::offset(i) & 1 ? scores[n][i] : -INFINITY;
      });
    });
  }

  // Calls `body(n, i, kept)` for element i of each tile n, with dropout's choice.
  template <class Body>
  __device__ __forceinline__ void each_choice(Position at, Body body) const {
    each<HEIGHT>([&](int n) {
      const int other = at.row + n * TILE;
      const int query = KEY_ROWS ? other : block.first;
      const int key = KEY_ROWS ? block.first : other;
      const u64 square = block.stats_tile(query_head(at), query) * tiles_of(args.visibility.keys) +
                         u32(key) / TILE;
      const u32 first = square_word(dropout_key, square) * dropout_factor;
      each([&](int i) {
        body(n, i, first * in_square(Sums::half(i) * 8, Sums::offset(i)) >= args.dropout.threshold);
      });
    });
  }

  // Zeroes what dropout drops. The rest is scaled later, by `kept_scale`.
  __device__ __forceinline__ void drop(Scores& values, Position at) const {
    if (has_dropout) {
      each_choice(at, [&](int n, int i, bool kept) { values[n][i] = kept ? values[n][i] : 0; });
    }
  }

 private:
  static __device__ __forceinline__ u32 in_square(int row, int column) {
    return KEY_ROWS ? square_factor(column, row) : square_factor(row, column);
  }
  __device__ __forceinline__ u32 query_head(Position at) const {
    return KEY_ROWS ? at.head : block.head;
  }
  __device__ __forceinline__ u32 mask_part(int n) const {
    return block.spare_memory() + (threadIdx.x / WARP * HEIGHT + n) * mask_part_bytes(args.mask);
  }

  // A bit for each key of the tile that starts at `first`, set if the key mask allows it.
  __device__ __forceinline__ u64 usable_keys(int first) const {
    const auto usable = [&](int key) {
      return key < args.visibility.keys && args.visibility.is_usable(block.batch, key);
    };
    return __ballot_sync(ALL_LANES, usable(first + lane())) |
           u64(__ballot_sync(ALL_LANES, usable(first + WARP + lane()))) << 32;
  }
};
