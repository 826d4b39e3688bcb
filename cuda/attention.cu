// Attention that never stores its scores, for halves and head sizes up to 128, from sm_80 on.
//
// A block owns 64 queries or 64 keys and walks the other side a tile at a time, loading the next
// while it works. Backward is two kernels, one for each side. That takes seven products where five
// would do, but needs no atomics, so the same input gives the same bits.
#include "tile.cuh"

// A tensor as [batch, head, time, size], with strides in elements that are multiples of 8.
struct View {
  void* base;
  u64 batch_stride, head_stride, stride;
  template <class T>
  __device__ T* at(u32 batch, u32 head, u32 time) const {
    return static_cast<T*>(base) + batch * batch_stride + head * head_stride + time * stride;
  }
};

// What the keys' backward needs of a tile of queries, in one piece for one copy.
struct TileStats {
  float2 pairs[TILE];  // `lse`, and the sum of dout·out.
  float offsets[TILE];
};

struct AttentionArgs {
  View q, k, v, out, dout, dq, dk, dv;
  // Both are [batch·heads][queries, padded to whole tiles].
  float* lse;      // log2 of each softmax's denominator; infinite for a query that sees no key.
  float* offsets;  // What is taken from a row's scores before they are scaled. See LARGE_SCORE.
  TileStats* row_stats;  // The queries' backward writes them for the keys'.
  const unsigned char* key_mask;  // [batch][keys], or null.
  u32 batches, heads, kv_heads, size;
  int queries, keys;
  int lead;  // Query i sees the keys up to i + lead.
  float scale;
};

#if __CUDA_ARCH__ >= 800

constexpr float LOG2_E = 1.4426950409f;

// A weight is exp2(score·scale − shift) in one fused operation, which is off by the rounding of the shift. From this
// scaled score on that would show, so such a row first takes its largest score from the others, which is exact.
constexpr float LARGE_SCORE = 128;

__device__ __forceinline__ int tiles_of(int length) { return (length + TILE - 1) / TILE; }

// This block's head and its rank among that head's tiles. Blocks of rank 0 start first, and callers
// give them the most work. Heads go in sections, so that those at work stay in L2.
struct BlockIndex {
  u32 batch, head, rank;
  __device__ BlockIndex(u32 batches, u32 heads, u32 tiles) {
    constexpr u32 SECTION = 128;
    const u32 first = blockIdx.x / tiles / SECTION * SECTION, within = blockIdx.x - first * tiles;
    const u32 members = min(SECTION, batches * heads - first), matrix = first + within % members;
    batch = matrix / heads, head = matrix % heads, rank = within / members;
  }
};

__device__ __forceinline__ u32 shared_tiles() {
  extern __shared__ uint4 shared[];
  return (u32(__cvta_generic_to_shared(shared)) + 1023) & ~1023u;
}

// A bit for each key of the tile that exists and is not padding.
__device__ __forceinline__ u64 usable_keys(const AttentionArgs& args, u32 batch, int first) {
  const auto usable = [&](int key) { return key < args.keys && (!args.key_mask || args.key_mask[u64(batch) * args.keys + key]); };
  const int key = first + threadIdx.x % WARP;
  return __ballot_sync(ALL_LANES, usable(key)) | u64(__ballot_sync(ALL_LANES, usable(key + WARP))) << 32;
}

// Hides the scores that must not count. Their rows are queries, or with KEY_ROWS keys.
template <bool KEY_ROWS>
__device__ __forceinline__ void mask(Sums& scores, const AttentionArgs& args, u32 batch, int first_query, int first_key) {
  const int lead = args.lead + first_query - first_key;
  if (lead < int(TILE) - 1) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = Sums::row(i), column = Sums::column(i);
      if ((KEY_ROWS ? row - column : column - row) > lead) scores[i] = -INFINITY;
    }
  }
  if (args.key_mask || first_key + int(TILE) > args.keys) {
    const u64 usable = usable_keys(args, batch, first_key) >> (KEY_ROWS ? Sums::row(0) : Sums::column(0));
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (!(usable >> (KEY_ROWS ? i % 4 / 2 * 8 : i / 4 * 8 + i % 2) & 1)) scores[i] = -INFINITY;
    }
  }
}

// Over the four threads that share a row.
template <class Op>
__device__ __forceinline__ float across_row(float value, Op op) {
  value = op(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return op(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// Writes factors[row's half] · sums to a tile's rows of a tensor.
template <class T, int PANELS>
__device__ __forceinline__ void store_rows(Sums (&sums)[PANELS], const float (&factors)[2], u32 tile, T* matrix, u64 stride, int rows, int size) {
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[panel][i] *= factors[i % 4 / 2];
    store_tile(sums[panel], tile + panel * TILE_BYTES, matrix + panel * TILE, stride, rows, size - panel * int(TILE));
  }
}

template <int PANELS>
__device__ __forceinline__ void pin(Sums (&sums)[PANELS]) {
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) pin(sums[panel]);
}

// What the two kernels that own queries share. Shared memory holds two stages of k and v, then their own tiles.
template <class T, int PANELS>
struct QueryBlock : BlockIndex {
  static constexpr u32 BYTES = PANELS * TILE_BYTES;
  const AttentionArgs& args;
  int first, key_tiles;
  u32 stages, own;
  u64 first_stat;
  const T *k, *v;

  __device__ __forceinline__ explicit QueryBlock(const AttentionArgs& args)
      : BlockIndex(args.batches, args.heads, tiles_of(args.queries)), args(args), stages(shared_tiles()), own(stages + 4 * BYTES) {
    first = (tiles_of(args.queries) - 1 - rank) * TILE;
    key_tiles = tiles_of(max(0, min(args.keys, first + int(TILE) + args.lead)));
    first_stat = u64(batch * args.heads + head) * tiles_of(args.queries) * TILE + first;
    const u32 kv_head = head / (args.heads / args.kv_heads);
    k = args.k.at<T>(batch, kv_head, 0), v = args.v.at<T>(batch, kv_head, 0);
  }

  __device__ __forceinline__ T* rows_of(const View& view) const { return view.at<T>(batch, head, first); }
  __device__ __forceinline__ u32 k_tile(int tile) const { return stages + tile % 2 * 2 * BYTES; }
  __device__ __forceinline__ u32 v_tile(int tile) const { return k_tile(tile) + BYTES; }

  __device__ __forceinline__ void load_own(u32 tile, const View& view) const {
    load_tiles<PANELS>(tile, rows_of(view), view.stride, args.queries - first, args.size);
  }

  __device__ __forceinline__ void load_keys(int tile) const {
    if (tile >= key_tiles) return;
    load_tiles<PANELS>(k_tile(tile), k + tile * TILE * args.k.stride, args.k.stride, args.keys - tile * TILE, args.size);
    load_tiles<PANELS>(v_tile(tile), v + tile * TILE * args.v.stride, args.v.stride, args.keys - tile * TILE, args.size);
  }

  __device__ __forceinline__ void store(Sums (&sums)[PANELS], const float (&factors)[2], const View& view) const {
    await_tiles();
    store_rows(sums, factors, own, rows_of(view), view.stride, args.queries - first, args.size);
  }
};

template <class T, int PANELS>
__device__ __forceinline__ void forward(const AttentionArgs& args) {
  const QueryBlock<T, PANELS> block(args);
  block.load_own(block.own, args.q);
  block.load_keys(0);
  const float scale = args.scale * LOG2_E;
  Sums out[PANELS] = {};
  // For this thread's two rows: the largest score so far, and its share of the denominator.
  float largest[2] = {-INFINITY, -INFINITY}, sums[2] = {0, 0};
  for (int tile = 0; tile < block.key_tiles; ++tile) {
    await_tiles();
    Sums scores;
    multiply_transposed<T, PANELS>(scores, block.own, block.k_tile(tile));
    block.load_keys(tile + 1);
    await_products<0>();
    pin(scores);
    mask<false>(scores, args, block.batch, block.first, tile * TILE);

    float shift[2] = {-INFINITY, -INFINITY}, shrink[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) shift[i % 4 / 2] = fmaxf(shift[i % 4 / 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float now = fmaxf(largest[row], across_row(shift[row], fmaxf));
      shift[row] = now == -INFINITY ? 0 : now;
      shrink[row] = fast_exp2((largest[row] - shift[row]) * scale);
      largest[row] = now, sums[row] *= shrink[row];
    }
    if (__any_sync(ALL_LANES, fmaxf(fabsf(shift[0]), fabsf(shift[1])) * scale > LARGE_SCORE)) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] -= shift[i % 4 / 2];
      shift[0] = shift[1] = 0;
    }
    shift[0] *= scale, shift[1] *= scale;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      sums[i % 4 / 2] += scores[i] = fast_exp2(fmaf(scores[i], scale, -shift[i % 4 / 2]));
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) out[panel][i] *= shrink[i % 4 / 2];
    }
    Halves<T> weights(scores);
    multiply_add(out, weights, block.v_tile(tile));
    await_products<0>();
    pin(out);
  }

  float inverse[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float sum = across_row(sums[row], [](float a, float b) { return a + b; });
    const bool empty = sum == 0 || block.first + int(Sums::row(2 * row)) >= args.queries;
    inverse[row] = empty ? 0 : 1 / sum;
    const float offset = !empty && fabsf(largest[row]) * scale > LARGE_SCORE ? largest[row] : 0;
    if (threadIdx.x % 4 != 0) continue;
    args.lse[block.first_stat + Sums::row(2 * row)] = empty ? INFINITY : fmaf(largest[row] - offset, scale, log2f(sum));
    args.offsets[block.first_stat + Sums::row(2 * row)] = offset;
  }
  block.store(out, inverse, args.out);
}

template <class T, int PANELS>
__device__ __forceinline__ void backward_queries(const AttentionArgs& args) {
  const QueryBlock<T, PANELS> block(args);
  const u32 q_tile = block.own, dout_tile = block.own + block.BYTES;
  block.load_own(q_tile, args.q);
  block.load_own(dout_tile, args.dout);
  block.load_keys(0);

  const auto offset = [&](int half) { return args.offsets[block.first_stat + Sums::row(2 * half)]; };
  float2 row_stats[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 row = Sums::row(2 * half);
    float dot = 0;
#pragma unroll
    for (u32 column = threadIdx.x % 4 * 8, pass = 0; pass < 2 * PANELS; ++pass, column += 32) {
      if (column >= args.size || block.first + int(row) >= args.queries) continue;
      const auto out = Pack<T, 8>::load(block.rows_of(args.out), row * args.out.stride + column);
      const auto dout = Pack<T, 8>::load(block.rows_of(args.dout), row * args.dout.stride + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) dot = fmaf(out[i], dout[i], dot);
    }
    row_stats[half] = {args.lse[block.first_stat + row], across_row(dot, [](float a, float b) { return a + b; })};
    TileStats& stats = args.row_stats[block.first_stat / TILE];
    if (threadIdx.x % 4 == 0) stats.pairs[row] = row_stats[half], stats.offsets[row] = offset(half);
  }

  const float scale = args.scale * LOG2_E;
  const bool has_offsets = __any_sync(ALL_LANES, offset(0) != 0 || offset(1) != 0);
  Sums dq[PANELS] = {};
  for (int tile = 0; tile < block.key_tiles; ++tile) {
    await_tiles();
    Sums scores, dweights;
    multiply_transposed<T, PANELS>(scores, q_tile, block.k_tile(tile));
    multiply_transposed<T, PANELS>(dweights, dout_tile, block.v_tile(tile));
    block.load_keys(tile + 1);
    // The exponentials are worked out while the second product runs.
    await_products<1>();
    pin(scores);
    mask<false>(scores, args, block.batch, block.first, tile * TILE);
    if (has_offsets) {
      const float offsets[2] = {offset(0), offset(1)};
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] -= offsets[i % 4 / 2];
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = fast_exp2(fmaf(scores[i], scale, -row_stats[i % 4 / 2].x));
    pin(scores);
    await_products<0>();
    pin(dweights);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] *= dweights[i] - row_stats[i % 4 / 2].y;
    Halves<T> dscores(scores);
    multiply_add(dq, dscores, block.k_tile(tile));
    await_products<0>();
    pin(dq);
  }
  block.store(dq, {args.scale, args.scale}, args.dq);
}

// Works on transposed scores, so that they come out as left operands. It walks all heads of its group.
template <class T, int PANELS>
__device__ __forceinline__ void backward_keys(const AttentionArgs& args) {
  constexpr u32 BYTES = PANELS * TILE_BYTES, STATS_BYTES = sizeof(TileStats);
  const BlockIndex index(args.batches, args.kv_heads, tiles_of(args.keys));
  const u32 stages = shared_tiles(), k_tile = stages + 4 * BYTES, v_tile = k_tile + BYTES, row_stats = v_tile + BYTES;
  const int first = index.rank * TILE, query_tiles = tiles_of(args.queries), first_tile = max(0, first - args.lead) / TILE;
  const u32 group = args.heads / args.kv_heads, last_head = (index.head + 1) * group;
  const auto own = [&](const View& view) { return view.at<T>(index.batch, index.head, first); };
  const auto load_queries = [&](u32 stage, u32 head, int tile) {
    const int rows = args.queries - tile * TILE;
    load_tiles<PANELS>(stages + stage * 2 * BYTES, args.q.at<T>(index.batch, head, tile * TILE), args.q.stride, rows, args.size);
    load_tiles<PANELS>(stages + (stage * 2 + 1) * BYTES, args.dout.at<T>(index.batch, head, tile * TILE), args.dout.stride, rows, args.size);
    const auto* source = reinterpret_cast<const uint4*>(args.row_stats + u64(index.batch * args.heads + head) * query_tiles + tile);
    if (threadIdx.x < STATS_BYTES / 16) copy_async_or_zero(row_stats + stage * STATS_BYTES + threadIdx.x * 16, source + threadIdx.x, true);
  };
  load_tiles<PANELS>(k_tile, own(args.k), args.k.stride, args.keys - first, args.size);
  load_tiles<PANELS>(v_tile, own(args.v), args.v.stride, args.keys - first, args.size);
  load_queries(0, index.head * group, first_tile);

  const float scale = args.scale * LOG2_E;
  Sums dk[PANELS] = {}, dv[PANELS] = {};
  for (u32 stage = 0, head = index.head * group, tile = first_tile; head < last_head; stage ^= 1) {
    const u32 q_tile = stages + stage * 2 * BYTES, dout_tile = q_tile + BYTES, first_query = tile * TILE;
    await_tiles();
    Sums scores, dweights;
    multiply_transposed<T, PANELS>(scores, k_tile, q_tile);
    multiply_transposed<T, PANELS>(dweights, v_tile, dout_tile);
    if (int(++tile) == query_tiles) tile = first_tile, ++head;
    if (head < last_head) load_queries(stage ^ 1, head, tile);
    await_products<0>();
    pin(scores), pin(dweights);
    mask<true>(scores, args, index.batch, first_query, first);
    const auto* stats = static_cast<const TileStats*>(__cvta_shared_to_generic(row_stats + stage * STATS_BYTES));
    const float2 two = reinterpret_cast<const float2*>(stats->offsets)[threadIdx.x % WARP];
    const bool has_offsets = __any_sync(ALL_LANES, two.x != 0 || two.y != 0);
    if (has_offsets) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] -= stats->offsets[Sums::column(i)];
    }

    const auto* pairs = reinterpret_cast<const float4*>(stats->pairs);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float4 pair = pairs[Sums::column(i) / 2];
      scores[i] = fast_exp2(fmaf(scores[i], scale, i % 2 ? -pair.z : -pair.x));
      dweights[i] = scores[i] * (dweights[i] - (i % 2 ? pair.w : pair.y));
    }
    Halves<T> weights(scores), dscores(dweights);
    multiply_add(dv, weights, dout_tile);
    multiply_add(dk, dscores, q_tile);
    await_products<0>();
    pin(dv), pin(dk);
  }
  __syncthreads();
  store_rows(dk, {args.scale, args.scale}, k_tile, own(args.dk), args.dk.stride, args.keys - first, args.size);
  store_rows(dv, {1.0f, 1.0f}, v_tile, own(args.dv), args.dv.stride, args.keys - first, args.size);
}

// Hopper's products read their operands from shared memory, which leaves registers for one more block.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int FORWARD_BLOCKS = 5;
#else
constexpr int FORWARD_BLOCKS = 4;
#endif

#define PASS(name, T, PANELS, BLOCKS) \
  KERNEL(name##_##T##_##PANELS, AttentionArgs, TILE_THREADS, BLOCKS) { name<T, PANELS>(args); }
#define PASSES(T)                                                                                 \
  PASS(forward, T, 1, FORWARD_BLOCKS) PASS(backward_queries, T, 1, 4) PASS(backward_keys, T, 1, 3) \
  PASS(forward, T, 2, 2) PASS(backward_queries, T, 2, 2) PASS(backward_keys, T, 2, 2)
PASSES(f16)
PASSES(bf16)

#endif

// Tells the host, by the version of its code, whether the others exist.
KERNEL(probe, AttentionArgs, 1) {}
