// Writes one token into each row of two caches. A block takes one row of one cache.
#include "runtime/pack.cuh"

constexpr u32 THREADS = 128;

struct Write {
  // [rows][capacity][width]
  void* cache;
  // [rows][width]
  const void* tokens;
  u64 capacity;
  u64 width;
  u32 dtype;
  u32 packed;
};

struct WriteArgs {
  Write writes[2];
  const u32* positions;
};

KERNEL(write_tokens, WriteArgs, THREADS) {
  const Write& write = args.writes[blockIdx.y];
  const u64 row = blockIdx.x;
  const u32 position = args.positions[row];
  // The check has marked such a position, and reports it.
  if (position >= write.capacity) return;
  with_pack(write.dtype, write.packed, [&](auto type, auto width) {
    using Values = Pack<decltype(type), width.value>;
    for (u64 column = threadIdx.x * width; column < write.width; column += THREADS * width) {
      const Values values = Values::load(write.tokens, row * write.width + column);
      values.store(write.cache, (row * write.capacity + position) * write.width + column);
    }
  });
}
