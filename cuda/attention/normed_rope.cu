// An RMSNorm of each head and then rope, for q and k in one launch, and its backward. blockDim.x
// threads of one warp share a head, and blockIdx.y chooses q or k.
#include "attention/rope.cuh"
#include "reduce/reduce.cuh"

constexpr u32 THREADS = 256;
// A thread has two packs of this many neighbouring elements.
constexpr int PACK = 8;

// q or k, as [tokens][heads][size].
struct Heads {
  const void* x;
  const void* weight;
  // Only backward reads it.
  const void* dy;
  // y in forward, and dx in backward.
  void* result;
  u32 heads;
  float eps;
};

struct NormedRopeArgs {
  Heads tensors[2];
  Angles angles;
  // Each block's sums for the weights' gradients, as [gridDim.x][2][size], or null.
  float* partials;
  u32 tokens;
  u32 size;
  // The first 2·half elements of a head are rotated.
  u32 half;
  u32 dtype;
  u32 weight_dtype;
};

using Values = float[2][PACK];

// Calls `body(pack, element)` for each of a thread's values.
template <class Body>
__device__ __forceinline__ void each_value(Body body) {
  each<2 * PACK>([&](int i) { body(i / PACK, i % PACK); });
}

// A thread's share of a head. In the rotated part, its two packs hold both elements of each pair.
struct Share {
  const NormedRopeArgs& args;
  const Heads& tensor = args.tensors[blockIdx.y];
  const u32 first_pair = threadIdx.x * PACK;
  const bool is_rotated = first_pair < args.half;
  // The threads of a head are a power of two, so the last ones may have nothing.
  const bool has_columns = 2 * first_pair < args.size;

  __device__ __forceinline__ u32 column(int pack) const {
    return is_rotated ? first_pair + pack * args.half : 2 * first_pair + pack * PACK;
  }

  __device__ __forceinline__ bool has(u32 head) const {
    return has_columns && head < args.tokens * tensor.heads;
  }

  template <class T>
  __device__ __forceinline__ void load(Values& values, const void* heads, u32 head) const {
    each<2>([&](int p) {
      Pack<T, PACK>::load(heads, u64(head) * args.size + column(p)).unpack(values[p]);
    });
  }

  template <class T>
  __device__ __forceinline__ void store(const Values& values, void* heads, u32 head) const {
    each<2>([&](int p) {
      Pack<T, PACK>::round(values[p]).store(heads, u64(head) * args.size + column(p));
    });
  }

  __device__ __forceinline__ void load_weight(Values& weight) const {
    with_type(args.weight_dtype, [&](auto type) { load<decltype(type)>(weight, tensor.weight, 0); });
  }

  // `direction` is −1 in backward.
  __device__ __forceinline__ void rotate(Values& values, u32 head, float direction) const {
    if (!is_rotated) return;
    const Angles& angles = args.angles;
    const u32 token = head / tensor.heads;
    const u64 row = u64(token / angles.times) * angles.batch_rows + token % angles.times;
    const auto cos = Pack<f32, PACK>::load(angles.cos, row * args.half + first_pair);
    const auto sin = Pack<f32, PACK>::load(angles.sin, row * args.half + first_pair);
    each<PACK>([&](int i) { rotate_pair(values[0][i], values[1][i], cos[i], sin[i] * direction); });
  }

  // The mean of a·b over the head. The whole warp must call it.
  __device__ __forceinline__ float mean_of_products(const Values& a, const Values& b) const {
    float sum[1] = {0};
    each_value([&](int p, int i) { sum[0] = fmaf(a[p][i], b[p][i], sum[0]); });
    warp_reduce(sum, blockDim.x, [](float x, float y) { return x + y; });
    return sum[0] / args.size;
  }

  // Divides the head by its root mean square, and returns the factor.
  __device__ __forceinline__ float normalize(Values& x) const {
    const float mean_square = mean_of_products(x, x);
    // Squares that overflow would otherwise give plausible zeros.
    const float factor = isinf(mean_square) ? NAN : rsqrtf(mean_square + tensor.eps);
    each_value([&](int p, int i) { x[p][i] *= factor; });
    return factor;
  }
};

template <class T>
__device__ __forceinline__ void forward(const NormedRopeArgs& args) {
  const Share share{args};
  const u32 head = blockIdx.x * blockDim.y + threadIdx.y;
  Values values = {};
  if (share.has(head)) share.load<T>(values, share.tensor.x, head);
  share.normalize(values);
  if (!share.has(head)) return;

  Values weight;
  share.load_weight(weight);
  each_value([&](int p, int i) { values[p][i] *= weight[p][i]; });
  // It is rounded, as the result of a separate norm is.
  each<2>([&](int p) { Pack<T, PACK>::round(values[p]).unpack(values[p]); });
  share.rotate(values, head, 1);
  share.store<T>(values, share.tensor.result, head);
}

// Adds up the block's shares of the weight's gradient, in a fixed order.
__device__ __forceinline__ void write_partials(const Share& share, const Values& dweight) {
  __shared__ alignas(16) float staged[THREADS * 2 * PACK];
  const u32 size = share.args.size;
  if (share.has_columns) share.store<f32>(dweight, staged, threadIdx.y);
  __syncthreads();
  for (u32 column = threadIdx.y * blockDim.x + threadIdx.x; column < size; column += THREADS) {
    float sum = 0;
    for (u32 y = 0; y < blockDim.y; ++y) sum += staged[y * size + column];
    share.args.partials[(blockIdx.x * 2 + blockIdx.y) * size + column] = sum;
  }
}

// It computes the norm's factor again, which costs less than reading it.
template <class T>
__device__ __forceinline__ void backward(const NormedRopeArgs& args, Values& dweight) {
  const Share share{args};
  const Heads& tensor = share.tensor;
  const u32 count = args.tokens * tensor.heads;
  for (u32 first = blockIdx.x * blockDim.y; first < count; first += gridDim.x * blockDim.y) {
    const u32 head = first + threadIdx.y;
    Values x = {};
    Values grad = {};
    Values weight = {};
    if (share.has(head)) {
      share.load<T>(x, tensor.x, head);
      share.load<T>(grad, tensor.dy, head);
      share.rotate(grad, head, -1);
      share.load_weight(weight);
    }
    const float factor = share.normalize(x);
    if (share.has(head)) {
      each_value([&](int p, int i) {
        dweight[p][i] = fmaf(grad[p][i], x[p][i], dweight[p][i]);
        grad[p][i] *= weight[p][i];
      });
    }
    const float along_x = share.mean_of_products(grad, x);
    each_value([&](int p, int i) { grad[p][i] = factor * (grad[p][i] - x[p][i] * along_x); });
    if (share.has(head)) share.store<T>(grad, tensor.result, head);
  }
}

KERNEL(normed_rope, NormedRopeArgs, THREADS, 4) {
  with_type(args.dtype, [&](auto type) { forward<decltype(type)>(args); });
}

KERNEL(normed_rope_backward, NormedRopeArgs, THREADS, 2) {
  Values dweight = {};
  with_type(args.dtype, [&](auto type) { backward<decltype(type)>(args, dweight); });
  if (args.partials) write_partials(Share{args}, dweight);
}
