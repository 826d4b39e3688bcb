// Sorts the tokens' picks by expert, with a counting sort in four kernels. It is stable: an
// expert's rows keep the order of their picks.
#include "moe/args.cuh"
#include "reduce/reduce.cuh"

struct DispatchArgs {
  // The expert of each pick.
  const u32* picked;
  // [segments][experts]: how many picks of a segment an expert has, and later how many it has in
  // the segments before. One more row follows, with each expert's total.
  u32* counts;
  // The results. src/kernels/moe/dispatch/mod.rs describes them.
  u32* rows;
  u32* picks;
  u32* tokens;
  u32* experts;
  u32* offsets;
  u32* by_size;
  Band* bands;
  u32* band_count;
  u32 length;
  u32 segment_length;
  u32 segments;
  u32 expert_count;
  u32 picks_per_token;

  // A pick that is out of range goes to the last expert, so that nothing is written out of bounds.
  __device__ __forceinline__ u32 expert_of(u32 pick) const {
    return min(picked[pick], expert_count - 1);
  }
};

// A warp walks through a segment. For now, `rows` gets each pick's rank among the segment's picks
// of the same expert.
KERNEL(count, DispatchArgs, WARP) {
  extern __shared__ u32 counts[];
  for (u32 expert = threadIdx.x; expert < args.expert_count; expert += WARP) counts[expert] = 0;
  __syncwarp();
  const u32 start = blockIdx.x * args.segment_length;
  const u32 end = min(args.length, start + args.segment_length);
  const u32 earlier_lanes = (1u << threadIdx.x) - 1;
  for (u32 first = start; first < end; first += WARP) {
    const u32 pick = first + threadIdx.x;
    const u32 expert = pick < end ? args.expert_of(pick) : ~0u;
    const u32 alike = __match_any_sync(ALL_LANES, expert);
    if (pick < end) args.rows[pick] = counts[expert] + __popc(alike & earlier_lanes);
    __syncwarp();
    if (pick < end && (alike & earlier_lanes) == 0) counts[expert] += __popc(alike);
    __syncwarp();
  }
  for (u32 expert = threadIdx.x; expert < args.expert_count; expert += WARP) {
    args.counts[blockIdx.x * args.expert_count + expert] = counts[expert];
  }
}

// A warp replaces one expert's counts by the sums of those before them. Each lane takes a run of
// segments.
KERNEL(scan, DispatchArgs, WARP) {
  constexpr int MAX_SEGMENTS = 256;
  constexpr int OWN = MAX_SEGMENTS / WARP;
  const u32 expert = blockIdx.x;
  const u32 lane = threadIdx.x;
  u32 counts[OWN];
  u32 own_total = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const u32 segment = lane * OWN + i;
    counts[i] = segment < args.segments ? args.counts[segment * args.expert_count + expert] : 0;
    own_total += counts[i];
  }
  u32 before = warp_running_sum(own_total) - own_total;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const u32 segment = lane * OWN + i;
    if (segment < args.segments) args.counts[segment * args.expert_count + expert] = before;
    before += counts[i];
  }
  if (lane == WARP - 1) args.counts[args.segments * args.expert_count + expert] = before;
}

// A warp takes an expert. From the sizes of all, it finds the expert's first row, its first band
// and its rank by size.
KERNEL(lay_out, DispatchArgs, WARP) {
  const u32* sizes = args.counts + args.segments * args.expert_count;
  const u32 expert = blockIdx.x;
  const u32 size = sizes[expert];
  const auto bands_in = [](u32 rows) { return (rows + BAND_ROWS - 1) / BAND_ROWS; };
  u32 sums[3] = {};
  for (u32 other = threadIdx.x; other < args.expert_count; other += WARP) {
    const u32 other_size = sizes[other];
    if (other < expert) {
      sums[0] += other_size;
      sums[1] += bands_in(other_size);
    }
    sums[2] += other_size > size || (other_size == size && other < expert);
  }
  warp_reduce(sums, WARP, [](u32 a, u32 b) { return a + b; });
  const u32 first_row = sums[0];
  const u32 first_band = sums[1];
  const u32 rank = sums[2];

  for (u32 band = threadIdx.x; band < bands_in(size); band += WARP) {
    const int first = first_row + band * BAND_ROWS;
    args.bands[first_band + band] = {expert, first, min(first + BAND_ROWS, int(first_row + size))};
  }
  if (threadIdx.x != 0) return;
  args.offsets[expert] = first_row;
  args.by_size[rank] = expert;
  if (expert == args.expert_count - 1) {
    args.offsets[args.expert_count] = args.length;
    *args.band_count = first_band + bands_in(size);
  }
}

// A thread gives a pick its row.
KERNEL(place, DispatchArgs, 256) {
  const u32 pick = blockIdx.x * blockDim.x + threadIdx.x;
  if (pick >= args.length) return;
  const u32 expert = args.expert_of(pick);
  const u32 in_earlier_segments =
      args.counts[pick / args.segment_length * args.expert_count + expert];
  const u32 row = args.offsets[expert] + in_earlier_segments + args.rows[pick];
  args.rows[pick] = row;
  // The index that stands for a bad one makes the row's weight NaN.
  args.picks[row] = args.picked[pick] == expert ? pick : ~0u;
  args.tokens[row] = pick / args.picks_per_token;
  args.experts[row] = expert;
}
