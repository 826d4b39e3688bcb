// Adds up the gradients that attention's backward has written for the copies of each head of keys
// and values. A thread sums 8 elements, in a fixed order.
#include "attention/flash/args.cuh"

struct SumCopiesArgs {
  // [2][batches][kv_heads][copies][keys][size], for dk and then dv.
  const void* partials;
  View grads[2];
  u32 batches;
  u32 kv_heads;
  u32 copies;
  u32 keys;
  u32 size;
  u32 dtype;
};

template <class T>
__device__ __forceinline__ void sum_copies_of(const SumCopiesArgs& args) {
  const u32 head_len = args.keys * args.size;
  const u32 element = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
  if (element >= head_len) return;
  float sums[8] = {};
#pragma unroll 4
  for (u32 copy = 0; copy < args.copies; ++copy) {
    const u64 start = (u64(blockIdx.y) * args.copies + copy) * head_len;
    const auto terms = Pack<T, 8>::load(args.partials, start + element);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += terms[i];
  }
  const u32 head = blockIdx.y % args.kv_heads;
  const u32 batch = blockIdx.y / args.kv_heads % args.batches;
  const View& grad = args.grads[blockIdx.y / args.kv_heads / args.batches];
  Pack<T, 8>::round(sums).store(grad.at<T>(batch, head, element / args.size), element % args.size);
}

KERNEL(sum_copies, SumCopiesArgs, 256) {
  if (args.dtype == F16) {
    sum_copies_of<f16>(args);
  } else {
    sum_copies_of<bf16>(args);
  }
}
