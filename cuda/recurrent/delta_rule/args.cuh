// The arguments of the gated delta rule's kernels. src/kernels/recurrent/delta_rule/cuda.rs mirrors
// them.
#pragma once
#include "runtime/pack.cuh"

constexpr int CHUNK = 64;
// Keys are padded with zeros to this size, which is two tiles.
constexpr int KEY_SIZE = 128;

// The factors of a chunk's tokens.
struct alignas(16) Gates {
  // The running sum of the log-decays is `log_high + log_low`. One float would lose the digits of
  // small decays that follow a large one.
  float log_high[CHUNK];
  float log_low[CHUNK];
  float from_start[CHUNK];
  float to_end[CHUNK];
  float beta[CHUNK];

  // The decay from one token to a later one.
  __device__ __forceinline__ float decay(int later, int earlier) const {
    return fast_exp((log_high[later] - log_high[earlier]) + (log_low[later] - log_low[earlier]));
  }
  __device__ __forceinline__ float whole_decay() const { return from_start[CHUNK - 1]; }
};

// What `prepare` computes for one chunk of one head. The matrices are in the inputs' type.
struct Chunk {
  u16 transposed_inverse[CHUNK][CHUNK];
  u16 scores[CHUNK][CHUNK];
  Gates gates;
};

struct DeltaArgs {
  // [batch][time][key_heads][key_size]
  const void* q;
  const void* k;
  // [batch][time][heads][value_size]
  const void* v;
  const void* dout;
  void* out;
  void* dv;
  // [batch][time][heads][key_size]. The caller sums them over the heads that share a key head.
  void* dq;
  void* dk;
  // [batch][time][heads]
  const float* log_decay;
  const float* beta;
  float* dlog_decay;
  float* dbeta;
  // [batch][heads][key_size][value_size]. The inputs may be null for zeros, and `dfirst_state` if
  // it is not wanted.
  const float* first_state;
  float* last_state;
  const float* dlast_state;
  float* dfirst_state;
  // The rest have an entry for each chunk, [batch][heads][chunk_count].
  Chunk* chunks;
  // The transposes of the incoming state and of the outgoing state's gradient, as
  // [value_panels][64][KEY_SIZE].
  void* states;
  void* dstates;
  // U, and the gradient Z of what T multiplies to give U, as [value_panels][CHUNK][64].
  void* writes;
  void* dresiduals;
  int time;
  int heads;
  int key_heads;
  int key_size;
  int value_size;
  int chunk_count;
  // The number of tiles across a value.
  int value_panels;
  float scale;
  // The number of slots in a scan's ring.
  u32 slots;
};
