// The arguments of attention's kernels. src/kernels/attention/flash/cuda/args.rs mirrors them.
#pragma once
#include "runtime/barrier.cuh"
#include "elementwise/random.cuh"
#include "attention/rope.cuh"
#include "attention/sinks.cuh"
#include "attention/spans.cuh"

// A tensor as [batch, head, time, size], with strides in elements that are multiples of 8.
struct View {
  void* base;
  u64 batch_stride;
  u64 head_stride;
  u64 stride;
  template <class T>
  __device__ T* at(u32 batch, u32 head, u32 time) const {
    return static_cast<T*>(base) + batch * batch_stride + head * head_stride + time * stride;
  }
};

enum Operand { Q, K, V, DOUT };

// The statistics of a tile of queries that the keys' backward needs. They lie together so that one
// copy fetches them.
struct TileStats {
  float lse[TILE];
  float delta[TILE];
  float offsets[TILE];

  // A query's index in the arrays. The order lets a thread load four of its columns at once.
  static __device__ __forceinline__ int place(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }

  // The value for the column of element i of this thread's `Sums`.
  static __device__ __forceinline__ float of_column(const float* values, int i) {
    const float4 four = reinterpret_cast<const float4*>(values)[i / 8 * 4 + threadIdx.x % 4];
    return i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
  }
};

// A mask whose rows are whole 16-byte chunks. Its strides are in bytes, and 0 where it is
// broadcast.
struct Mask {
  View rows;
  // 0 for no mask, 1 for bytes of which 0 hides a score, 2 for the inputs' type, and 4 for f32.
  u32 element_bytes;
  // If this is 0, the mask is broadcast over the keys: its rows are one tile long, and serve every
  // tile.
  u32 has_keys;
};

struct AttentionArgs {
  // `maps` and `inputs` are indexed by `Operand`.
  TensorMap maps[4];
  View inputs[4];
  View out;
  View dq;
  View dk;
  View dv;
  // `lse` and `offsets` are [batch·heads][queries, padded to whole tiles].
  // `lse` is log2 of each softmax's denominator, and infinite for a query that sees no key.
  float* lse;
  // What is subtracted from a row's scores before they are scaled. See LARGE_SCORE.
  float* offsets;
  // The queries' backward kernel writes these for the keys' kernel.
  TileStats* row_stats;
  // If this is not null, the queries' backward kernel writes the scores' gradient here, in the
  // inputs' type. It is [batches][heads][queries][keys], with the last two padded to whole tiles.
  void* dscores;
  Sinks sinks;
  Visibility visibility;
  Mask mask;
  Dropout dropout;
  // The angles by which q and k were rotated, if dq and dk are to be rotated back.
  Angles angles;
  // The launch covers this many batches, from the first on.
  u32 batches;
  u32 first_batch;
  u32 heads;
  // The keys' kernels may take each head of keys several times, for a share of its query heads each.
  // Each such copy then counts in `kv_heads`, and has its own head in `dk` and `dv`.
  u32 kv_heads;
  u32 kv_copies;
  u32 size;
  float scale;
  // The soft cap, or 0 for none.
  float cap;
  // The number of slots in the ring.
  u32 slots;
  // The number of heads whose blocks run together.
  u32 section;
};

// The compile-time choices of a kernel. PANELS is the tiles across a head, and HEIGHT the tiles in
// a step. Without OPTIONS there is no code for masks, caps and dropout. block.cuh explains SOLO.
template <class Type, int PANELS_, int HEIGHT_, bool OPTIONS_>
struct Variant {
  using T = Type;
  static constexpr int PANELS = PANELS_;
  static constexpr int HEIGHT = HEIGHT_;
  static constexpr bool OPTIONS = OPTIONS_;
  static constexpr bool SOLO = PANELS == 1;
  // A warpgroup's own rows of an operand, which stay in shared memory.
  using Own = Tiles<T, PANELS>;
};

__device__ __forceinline__ int tiles_of(int length) { return u32(length + TILE - 1) / TILE; }
