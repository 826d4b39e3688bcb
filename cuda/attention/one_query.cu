// Attention for one query in each row, as in generation, from sm_80 on. It does little but read the
// keys and values, so they go from global memory straight to the tensor cores, and hidden ones are
// not read.
//
// A block takes up to eight query heads that share a head of keys, and one split of those keys. Its
// warps take tiles of 16 keys in turn, each with a softmax of its own, and merge them at the end.
// If there are several splits, a second kernel merges those in the same way.
#include <cfloat>

#include "runtime/pack.cuh"

struct OneQueryArgs {
  // [batch][heads][size], as is `out`.
  const void* q;
  void* out;
  // The keys and the values, with the strides of the batch, the head and the time.
  const void* tensors[2];
  u64 strides[2][3];
  // [batch][keys], in which 0 hides a key. It may be null.
  const u8* key_mask;
  // [heads]. It may be null.
  const float* sinks;
  // A `Partial` for each block, if there are several splits.
  void* partials;
  u32 heads;
  u32 kv_heads;
  u32 size;
  u32 keys;
  // The keys in a split, a multiple of 16.
  u32 split_keys;
  u32 splits;
  float scale;
  // The soft cap, or 0 for none.
  float cap;
};

#if __CUDA_ARCH__ >= 800
#include "runtime/tile.cuh"

constexpr u32 WARPS = 4;
constexpr u32 THREADS = WARPS * WARP;
constexpr u32 BLOCK_HEADS = 8;
constexpr u32 TILE_KEYS = 16;

// The softmax of each of a block's heads over some keys.
template <int SIZE>
struct Partial {
  float largest[BLOCK_HEADS];
  // The sum of exp(score − largest), and of that times the values.
  float total[BLOCK_HEADS];
  float values[BLOCK_HEADS][SIZE];
};

// The heads of one block, or of one row of blocks with a block for each split.
struct Heads {
  u32 batch;
  u32 kv_head;
  u32 first;
  u32 count;

  __device__ __forceinline__ explicit Heads(const OneQueryArgs& args) {
    const u32 group = args.heads / args.kv_heads;
    const u32 slices = (group + BLOCK_HEADS - 1) / BLOCK_HEADS;
    const u32 within_group = blockIdx.x % slices * BLOCK_HEADS;
    batch = blockIdx.x / slices / args.kv_heads;
    kv_head = blockIdx.x / slices % args.kv_heads;
    first = kv_head * group + within_group;
    count = min(BLOCK_HEADS, group - within_group);
  }

  // The index of a head's first element in q and in the result.
  __device__ __forceinline__ u64 start_of(const OneQueryArgs& args, u32 head) const {
    return (u64(batch) * args.heads + first + head) * args.size;
  }
};

// The whole block merges `count` partial softmaxes: into `merged`, or if that is null into the
// result.
template <class T, int SIZE>
__device__ __forceinline__ void merge(const OneQueryArgs& args, const Heads& heads,
                                      const Partial<SIZE>* partials, u32 count,
                                      Partial<SIZE>* merged) {
  for (u32 index = threadIdx.x; index < heads.count * SIZE; index += blockDim.x) {
    const u32 head = index / SIZE;
    const u32 element = index % SIZE;
    const float sink = args.sinks && !merged ? args.sinks[heads.first + head] : -INFINITY;
    float largest = sink;
    for (u32 i = 0; i < count; ++i) largest = fmaxf(largest, partials[i].largest[head]);
    float total = fast_exp(sink - largest);
    float value = 0;
    for (u32 i = 0; i < count; ++i) {
      const float factor = fast_exp(partials[i].largest[head] - largest);
      total = fmaf(factor, partials[i].total[head], total);
      value = fmaf(factor, partials[i].values[head][element], value);
    }
    if (merged) {
      merged->values[head][element] = value;
      if (element == 0) merged->largest[head] = largest;
      if (element == 0) merged->total[head] = total;
    } else if (element < args.size) {
      // A query that sees no key gives zeros.
      const auto result = Pack<T, 1>::round({total == 0 ? 0 : value / total});
      result.store(args.out, heads.start_of(args, head) + element);
    }
  }
}

// One warp's softmax. It computes the transposes, so the heads are the columns of all sums, and a
// lane has two of them.
template <class T, int SIZE>
struct WarpSoftmax {
  using Eight = Pack<T, 8>;

  const OneQueryArgs& args;
  const Heads& heads;
  const u32 row = lane() / 4;
  const u32 pair = lane() % 4;
  Eight queries[SIZE / 32] = {};
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  // This lane's share of the totals.
  float totals[2] = {0, 0};
  // The sums i / 4 of the 64 elements from 64 · (i / 4) on. Its rows are the elements 8 · row +
  // 2 · (i % 4) and the next one.
  float values[SIZE / 16][4] = {};

  __device__ __forceinline__ void load_queries() {
    each<SIZE / 32>([&](int i) {
      const u32 element = 32 * i + 8 * pair;
      if (row < heads.count && element < args.size) {
        queries[i] = Eight::load(args.q, heads.start_of(args, row) + element);
      }
    });
  }

  // Loads eight elements of a tile's key or value. One that is hidden gives zeros.
  __device__ __forceinline__ Eight load(int tensor, u32 first_key, u32 visible, u32 key,
                                        u32 element) const {
    const u64* strides = args.strides[tensor];
    const u64 start = heads.batch * strides[0] + heads.kv_head * strides[1];
    if (!(visible >> key & 1) || element >= args.size) return {};
    return Eight::load(args.tensors[tensor], start + (first_key + key) * strides[2] + element);
  }

  // Turns a tile's scores into weights, and rescales the sums of the earlier tiles.
  __device__ __forceinline__ void weigh(float (&scores)[4], u32 visible) {
    each<4>([&](int i) {
      float score = scores[i] * args.scale;
      if (args.cap != 0) score = args.cap * tanhf(score / args.cap);
      scores[i] = visible >> (row + i / 2 * 8) & 1 ? score : -INFINITY;
    });
    each<2>([&](int head) {
      float new_largest = fmaxf(largest[head], fmaxf(scores[head], scores[2 + head]));
      for (u32 distance = 4; distance < WARP; distance *= 2) {
        new_largest = fmaxf(new_largest, __shfl_xor_sync(ALL_LANES, new_largest, distance));
      }
      const float shrink = fast_exp(largest[head] - new_largest);
      largest[head] = new_largest;
      scores[head] = fast_exp(scores[head] - new_largest);
      scores[2 + head] = fast_exp(scores[2 + head] - new_largest);
      totals[head] = fmaf(totals[head], shrink, scores[head] + scores[2 + head]);
      each<SIZE / 8>([&](int i) { values[i / 2][i % 2 * 2 + head] *= shrink; });
    });
  }

  // `visible` has a bit for each of the tile's keys.
  __device__ __forceinline__ void add_tile(u32 first_key, u32 visible) {
    // All loads come first, so that they overlap.
    Eight keys[SIZE / 32][2];
    Eight tile_values[SIZE / 64][4];
    each<SIZE / 16>([&](int i) {
      keys[i / 2][i % 2] = load(0, first_key, visible, row + i % 2 * 8, i / 2 * 32 + 8 * pair);
    });
    each<SIZE / 16>([&](int i) {
      const u32 key = 2 * pair + i % 2 + i % 4 / 2 * 8;
      tile_values[i / 4][i % 4] = load(1, first_key, visible, key, i / 4 * 64 + 8 * row);
    });

    float scores[4] = {};
    each<SIZE / 32>([&](int i) { mma_packs<T>(scores, keys[i][0], keys[i][1], queries[i]); });
    weigh(scores, visible);
    const auto rounded = Pack<T, 4>::round(scores);
    const u32 weights[2] = {transposed(rounded.words[0]), transposed(rounded.words[1])};
    each<SIZE / 16>([&](int i) {
      // A word of the left operand has one element of two neighbouring keys' values.
      constexpr u32 LOW_HALVES = 0x5410;
      constexpr u32 HIGH_HALVES = 0x7632;
      u32 left[4];
      each<4>([&](int k) {
        const Eight* two_keys = &tile_values[i / 4][k / 2 * 2];
        left[k] = __byte_perm(two_keys[0].words[i % 4], two_keys[1].words[i % 4],
                              k % 2 ? HIGH_HALVES : LOW_HALVES);
      });
      mma_fragment<T>(values[i], left, weights);
    });
  }

  // A bit for each key of a tile that the query sees.
  __device__ __forceinline__ u32 visible_keys(u32 first_key, u32 end) const {
    const u8* mask = args.key_mask + u64(heads.batch) * args.keys + first_key;
    u32 visible = 0;
    each<TILE_KEYS>([&](int key) {
      if (first_key + key < end) visible |= u32(!args.key_mask || mask[key] != 0) << key;
    });
    return visible;
  }

  __device__ __forceinline__ void run(Partial<SIZE>& result) {
    constexpr u32 TILE_GAP = WARPS * TILE_KEYS;
    const u32 start = blockIdx.y * args.split_keys + threadIdx.x / WARP * TILE_KEYS;
    const u32 end = min(args.keys, (blockIdx.y + 1) * args.split_keys);
    load_queries();
    // Each lane reads the mask of one of the warp's next 32 tiles.
    for (u32 first_key = start; first_key < end; first_key += WARP * TILE_GAP) {
      const u32 of_own_tile = visible_keys(first_key + lane() * TILE_GAP, end);
      for (u32 tiles = __ballot_sync(ALL_LANES, of_own_tile); tiles; tiles &= tiles - 1) {
        const u32 tile = __ffs(tiles) - 1;
        add_tile(first_key + tile * TILE_GAP, __shfl_sync(ALL_LANES, of_own_tile, tile));
      }
    }

    each<2>([&](int i) {
      const u32 head = 2 * pair + i;
      for (u32 distance = 4; distance < WARP; distance *= 2) {
        totals[i] += __shfl_xor_sync(ALL_LANES, totals[i], distance);
      }
      if (head >= heads.count) return;
      if (row == 0) result.largest[head] = largest[i];
      if (row == 0) result.total[head] = totals[i];
      each<SIZE / 8>([&](int n) {
        result.values[head][n / 8 * 64 + 8 * row + n % 8] = values[n / 2][n % 2 * 2 + i];
      });
    });
  }
};

template <class T, int SIZE>
__device__ __forceinline__ void attend(const OneQueryArgs& args) {
  __shared__ Partial<SIZE> of_warps[WARPS];
  const Heads heads(args);
  WarpSoftmax<T, SIZE>{args, heads}.run(of_warps[threadIdx.x / WARP]);
  __syncthreads();
  auto* own = static_cast<Partial<SIZE>*>(args.partials) + blockIdx.x * args.splits + blockIdx.y;
  merge<T, SIZE>(args, heads, of_warps, WARPS, args.splits > 1 ? own : nullptr);
}

template <class T, int SIZE>
__device__ __forceinline__ void merge_splits(const OneQueryArgs& args) {
  const auto* partials = static_cast<Partial<SIZE>*>(args.partials) + blockIdx.x * args.splits;
  merge<T, SIZE>(args, Heads(args), partials, args.splits, nullptr);
}

#define KERNELS(T, SIZE, BLOCKS)                                                      \
  KERNEL(attend_##T##_##SIZE, OneQueryArgs, THREADS, BLOCKS) { attend<T, SIZE>(args); } \
  KERNEL(merge_##T##_##SIZE, OneQueryArgs, 1024) { merge_splits<T, SIZE>(args); }
#define BOTH(...)           \
  KERNELS(f16, __VA_ARGS__) \
  KERNELS(bf16, __VA_ARGS__)

BOTH(64, 4)
BOTH(128, 4)
BOTH(256, 2)
#endif
