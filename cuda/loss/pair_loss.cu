// Losses whose terms each have one input and its target.
#include "elementwise/activation.cuh"
#include "index/indices.cuh"

constexpr u32 THREADS = 256;

// The codes of `kind_code` in src/kernels/loss/pair_loss/cuda.rs.
enum Kind : u32 { MSE, HUBER, LOGISTIC, NLL, L1, KL };

struct PairLossArgs {
  u64 length;
  u64 classes;
  const void *input, *target;  // For NLL the target is a checked index for each row.
  float* partials;             // Forward: each block's part of the mean.
  float* terms;
  const float* upstream;  // The gradient of the mean, or of each term.
  void* grads[2];  // Either may be null.
  float factor;
  float delta;
  u32 kind;
  u32 input_dtype;
  u32 target_dtype;
  u32 is_mean;
};

// One term of the mean, and its derivatives.
struct Term {
  float value;
  float by_input;
  float by_target;
};

__device__ __forceinline__ Term term(const PairLossArgs& args, u64 at) {
  const float x = load_any(args.input, args.input_dtype, at);
  if (args.kind == NLL) {
    const u32 target = static_cast<const u32*>(args.target)[at / args.classes];
    // Only the input at the row's class counts. A class that is out of range gives NaN.
    return target == OUT_OF_RANGE        ? Term{NAN, NAN, 0}
           : target == at % args.classes ? Term{-x, -1, 0}
                                         : Term{};
  }
  const float y = load_any(args.target, args.target_dtype, at);
  const float error = x - y;
  if (args.kind == MSE) return {error * error, 2 * error, -2 * error};
  if (args.kind == L1) {
    const float sign = error > 0 ? 1 : error < 0 ? -1 : error;
    return {fabsf(error), sign, -sign};
  }
  if (args.kind == KL) return y == 0 ? Term{} : Term{y * (logf(y) - x), -y, logf(y) - x + 1};
  if (args.kind == HUBER) {
    const float clipped = error > args.delta    ? args.delta
                          : error < -args.delta ? -args.delta
                                                : error;
    return {clipped * (error - clipped / 2), clipped, -clipped};
  }
  // Binary cross-entropy of a logit. The exponential of -|x| cannot overflow.
  const float small = expf(-fabsf(x));
  const float tail = small / (1 + small);
  return {log1pf(small) + (x > 0 ? x * (1 - y) : -x * y), x > 0 ? (1 - y) - tail : tail - y, -x};
}

KERNEL(forward, PairLossArgs, THREADS) {
  double sum[1] = {0};
#pragma unroll 4
  for (u64 at = u64(blockIdx.x) * THREADS + threadIdx.x; at < args.length;
       at += gridDim.x * THREADS)
    sum[0] += term(args, at).value;
  block_sum(sum, 0);
  if (threadIdx.x == 0) args.partials[blockIdx.x] = sum[0] * args.factor;
}

KERNEL(terms, PairLossArgs, THREADS) {
  for (u64 at = u64(blockIdx.x) * THREADS + threadIdx.x; at < args.length;
       at += gridDim.x * THREADS) {
    args.terms[at] = term(args, at).value;
  }
}

KERNEL(backward, PairLossArgs, THREADS) {
  for (u64 at = u64(blockIdx.x) * THREADS + threadIdx.x; at < args.length;
       at += gridDim.x * THREADS) {
    const float factor = args.upstream[args.is_mean ? 0 : at] * args.factor;
    const Term own = term(args, at);
    if (args.grads[0]) store_any(args.grads[0], args.input_dtype, at, own.by_input * factor);
    if (args.grads[1]) store_any(args.grads[1], args.target_dtype, at, own.by_target * factor);
  }
}
