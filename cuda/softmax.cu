// Scaled, masked softmax with dropout, and its backward, which works the probabilities out again.
// blockDim.x threads share a row, and read it three times through the cache.
#include "random.cuh"
#include "reduce.cuh"

struct SoftmaxArgs {
  u64 rows, width;
  const void *x, *dy;  // Of `in_dtype`; dy is null in forward.
  void *y, *dx;        // Of `out_dtype`; either may be null.
  // The rows are `block_queries` from each of several matrices of `queries` by `keys` scores.
  u64 first_matrix, first_query, block_queries, heads, queries, keys;
  const unsigned char* key_mask;  // [batch][keys], or null.
  const float* bias;              // Or null.
  u64 bias_strides[4];
  Dropout dropout;
  u32 in_dtype, out_dtype, causal;
  float scale;
};

KERNEL(softmax, SoftmaxArgs, 1024) {
  const u64 row = u64(blockIdx.x) * blockDim.y + threadIdx.y, start = row * args.width;
  // Threads past the last row stay for the barriers, as if their row were empty.
  const u64 width = row < args.rows ? args.width : 0;
  const u64 matrix = args.first_matrix + row / args.block_queries, query = args.first_query + row % args.block_queries;
  const u64 batch = matrix / args.heads, key = args.dropout.key(), first_index = (matrix * args.queries + query) * args.keys;
  const u64 bias_start = batch * args.bias_strides[0] + matrix % args.heads * args.bias_strides[1] + query * args.bias_strides[2];
  const auto score = [&](u64 column) {
    if (args.causal && column + args.queries > query + args.keys) return -INFINITY;
    if (args.key_mask && !args.key_mask[batch * args.keys + column]) return -INFINITY;
    const float bias = args.bias ? args.bias[bias_start + column * args.bias_strides[3]] : 0;
    return fmaf(load_any(args.x, args.in_dtype, start + column), args.scale, bias);
  };
  const auto dropped = [&](u64 column, float value) {
    return args.dropout.threshold ? args.dropout.apply(key, first_index + column, value) : value;
  };
  const auto dweight = [&](u64 column) { return dropped(column, load_any(args.dy, args.in_dtype, start + column)); };

  float largest = -INFINITY;
  for (u64 column = threadIdx.x; column < width; column += blockDim.x) largest = fmaxf(largest, score(column));
  largest = block_max(largest, 0);
  if (largest == -INFINITY) largest = 0;
  float sums[2] = {0, 0};
  for (u64 column = threadIdx.x; column < width; column += blockDim.x) {
    const float weight = expf(score(column) - largest);
    sums[0] += weight;
    if (args.dy) sums[1] = fmaf(weight, dweight(column), sums[1]);
  }
  block_sum(sums, 1);
  // A row with nothing to attend to gives zeros.
  const float inverse = sums[0] == 0 ? 0 : 1 / sums[0], delta = sums[1] * inverse;
  for (u64 column = threadIdx.x; column < width; column += blockDim.x) {
    const float p = expf(score(column) - largest) * inverse;
    if (args.y) store_any(args.y, args.out_dtype, start + column, dropped(column, p));
    if (args.dx) store_any(args.dx, args.out_dtype, start + column, p * (dweight(column) - delta) * args.scale);
  }
}
