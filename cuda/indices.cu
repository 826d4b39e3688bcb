// Checks tokens or targets and makes them u32, so that no later kernel can be led out of bounds.
#include "indices.cuh"

using i64 = long long;

struct CheckArgs {
  u64 length, limit;
  i64 ignored;
  const void* indices;
  u32* checked;
  float* counted;       // Those not ignored, and at least 1.
  volatile i64* fault;  // Host memory: the position plus 1 and the value of the first bad index. Else left alone.
  u32 bytes, is_signed, ignores;
};

__device__ __forceinline__ i64 load_index(const CheckArgs& args, u64 at) {
  if (args.bytes == 1) return static_cast<const unsigned char*>(args.indices)[at];
  if (args.bytes == 2) return static_cast<const short*>(args.indices)[at];
  if (args.bytes == 8) return static_cast<const i64*>(args.indices)[at];
  const u32 word = static_cast<const u32*>(args.indices)[at];
  return args.is_signed ? i64(int(word)) : i64(word);
}

// One block.
KERNEL(check_indices, CheckArgs, 1024) {
  u64 count[1] = {0}, last_bad[1] = {0};  // Counted from the end, so that the largest is the first.
#pragma unroll 4
  for (u64 at = threadIdx.x; at < args.length; at += blockDim.x) {
    const i64 index = load_index(args, at);
    const bool ignored = args.ignores && index == args.ignored, bad = !ignored && u64(index) >= args.limit;
    args.checked[at] = ignored ? IGNORED : bad ? OUT_OF_RANGE : u32(index);
    count[0] += !ignored;
    if (bad) last_bad[0] = max(last_bad[0], args.length - at);
  }
  block_sum(count, 0);
  block_reduce(last_bad, 1, u64(0), [](u64 a, u64 b) { return max(a, b); });
  if (threadIdx.x != 0) return;
  *args.counted = max(count[0], u64(1));
  if (last_bad[0] != 0) {
    args.fault[1] = load_index(args, args.length - last_bad[0]);
    __threadfence_system();
    args.fault[0] = args.length - last_bad[0] + 1;
  }
}
