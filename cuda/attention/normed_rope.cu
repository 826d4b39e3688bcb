// An RMSNorm of each head and then rope, for q and k in one launch. A warp takes one head.
#include "attention/rope.cuh"
#include "reduce/reduce.cuh"

constexpr u32 THREADS = 128;
// The neighbouring elements that a thread takes at a time.
constexpr int OWN = 4;

// q or k, as [tokens][heads][size].
struct Heads {
  const void* x;
  const void* weight;
  void* y;
  u32 heads;
  u32 weight_dtype;
  float eps;
};

struct NormedRopeArgs {
  Heads tensors[2];
  Angles angles;
  u32 tokens;
  u32 size;
  // The first 2·half elements of a head are rotated.
  u32 half;
  u32 dtype;
};

template <class T>
__device__ __forceinline__ void normalize_and_rotate(const NormedRopeArgs& args) {
  using Values = Pack<T, OWN>;
  const Heads& tensor = args.tensors[blockIdx.y];
  const u32 head = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
  const u32 token = head / tensor.heads;
  if (token >= args.tokens) return;
  const u64 start = u64(head) * args.size;
  const u32 first_column = threadIdx.x % WARP * OWN;

  float squares[1] = {0};
  for (u32 column = first_column; column < args.size; column += WARP * OWN) {
    const Values values = Values::load(tensor.x, start + column);
    each<OWN>([&](int i) { squares[0] += values[i] * values[i]; });
  }
  warp_reduce(squares, WARP, [](float a, float b) { return a + b; });
  // Squares that overflow would otherwise give plausible zeros.
  const float factor = isinf(squares[0]) ? NAN : rsqrtf(squares[0] / args.size + tensor.eps);

  // It is rounded, as the result of a separate norm is.
  const auto normalized = [&](u32 column) {
    const Values values = Values::load(tensor.x, start + column);
    float results[OWN];
    with_type(tensor.weight_dtype, [&](auto type) {
      Pack<decltype(type), OWN>::load(tensor.weight, column).unpack(results);
    });
    each<OWN>([&](int i) { results[i] *= values[i] * factor; });
    return Values::round(results);
  };
  const Angles& angles = args.angles;
  const u64 angle_row = u64(token / angles.times) * angles.batch_rows + token % angles.times;
  for (u32 column = first_column; column < args.size; column += WARP * OWN) {
    float results[OWN];
    normalized(column).unpack(results);
    if (column < 2 * args.half) {
      const bool is_first = column < args.half;
      const u32 pair = is_first ? column : column - args.half;
      const Values others = normalized(is_first ? column + args.half : pair);
      const auto cos = Pack<f32, OWN>::load(angles.cos, angle_row * args.half + pair);
      const auto sin = Pack<f32, OWN>::load(angles.sin, angle_row * args.half + pair);
      each<OWN>([&](int i) {
        float x = is_first ? results[i] : others[i];
        float y = is_first ? others[i] : results[i];
        rotate_pair(x, y, cos[i], sin[i]);
        results[i] = is_first ? x : y;
      });
    }
    Values::round(results).store(tensor.y, start + column);
  }
}

KERNEL(normed_rope, NormedRopeArgs, THREADS) {
  with_type(args.dtype, [&](auto type) { normalize_and_rotate<decltype(type)>(args); });
}
