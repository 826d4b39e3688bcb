// Copies a few arrays to one after the other. A thread copies one pack of 16 bytes.
#include "runtime/pack.cuh"

constexpr int MAX_PARTS = 6;

// Both counts are in packs.
struct Part {
  const uint4* source;
  u32 start;
  u32 length;
};

struct JoinArgs {
  Part parts[MAX_PARTS];
  uint4* target;
};

KERNEL(join, JoinArgs, 256) {
  const Part& part = args.parts[blockIdx.y];
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < part.length) args.target[part.start + index] = part.source[index];
}
