// Ops whose results depend on one element of each input. A thread takes 16 bytes of each tensor.
#include "elementwise/activation.cuh"
#include "elementwise/random.cuh"

constexpr u32 THREADS = 256;

struct PointwiseArgs {
  u64 length;
  // The size of the last dimension.
  u64 columns;
  const void* inputs[3];
  void* outputs[2];
  Dropout dropout;
  Activation activation;
  u32 dtype;
};

// Loads N elements of each input, applies `op` to each, and stores N elements of each output.
template <class T, int N, int INPUTS, int OUTPUTS, class Op>
__device__ __forceinline__ void map_pack(const PointwiseArgs& args, u64 at, Op op) {
  Pack<T, N> packs[INPUTS];
  float results[OUTPUTS][N];
#pragma unroll
  for (int k = 0; k < INPUTS; ++k) packs[k] = Pack<T, N>::load(args.inputs[k], at);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float in[INPUTS];
    float out[OUTPUTS];
#pragma unroll
    for (int k = 0; k < INPUTS; ++k) in[k] = packs[k][i];
    op(at + i, in, out);
#pragma unroll
    for (int k = 0; k < OUTPUTS; ++k) results[k][i] = out[k];
  }
#pragma unroll
  for (int k = 0; k < OUTPUTS; ++k) Pack<T, N>::round(results[k]).store(args.outputs[k], at);
}

// Runs `op(index, in, out)` on this thread's elements. It fills the array `out` from `in`.
template <int INPUTS, int OUTPUTS, class Op>
__device__ __forceinline__ void map(const PointwiseArgs& args, Op op) {
  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    u64 at = (u64(blockIdx.x) * THREADS + threadIdx.x) * WIDEST<T>;
    if (at + WIDEST<T> <= args.length) return map_pack<T, WIDEST<T>, INPUTS, OUTPUTS>(args, at, op);
    // The tensor's last elements do not fill a pack.
#pragma unroll 1
    for (; at < args.length; ++at) map_pack<T, 1, INPUTS, OUTPUTS>(args, at, op);
  });
}

KERNEL(add, PointwiseArgs, THREADS) {
  map<2, 1>(args, [](u64, auto& in, auto& out) { out[0] = in[0] + in[1]; });
}

KERNEL(mul, PointwiseArgs, THREADS) {
  map<2, 1>(args, [](u64, auto& in, auto& out) { out[0] = in[0] * in[1]; });
}

template <Gelu KIND>
__device__ __forceinline__ void gelu(const PointwiseArgs& args) {
  map<1, 1>(args, [](u64, auto& in, auto& out) { out[0] = in[0] * gelu_gate(KIND, in[0]); });
}

// A backward kernel takes the forward one's inputs, and then the output's gradient.
template <Gelu KIND>
__device__ __forceinline__ void gelu_backward(const PointwiseArgs& args) {
  map<2, 1>(args, [](u64, auto& in, auto& out) { out[0] = in[1] * gelu_slope(KIND, in[0]); });
}

KERNEL(mul_backward, PointwiseArgs, THREADS) {
  map<3, 2>(args, [](u64, auto& in, auto& out) {
    out[0] = in[2] * in[1];
    out[1] = in[2] * in[0];
  });
}

KERNEL(gelu_tanh, PointwiseArgs, THREADS) { gelu<GELU_TANH>(args); }
KERNEL(gelu_tanh_backward, PointwiseArgs, THREADS) { gelu_backward<GELU_TANH>(args); }
KERNEL(gelu_erf, PointwiseArgs, THREADS) { gelu<GELU_ERF>(args); }
KERNEL(gelu_erf_backward, PointwiseArgs, THREADS) { gelu_backward<GELU_ERF>(args); }

template <class Gated>
__device__ __forceinline__ void glu(const PointwiseArgs& args) {
  map<2, 1>(args, [](u64, auto& in, auto& out) { out[0] = Gated(in[0], in[1]).value(); });
}

template <class Gated>
__device__ __forceinline__ void glu_backward(const PointwiseArgs& args) {
  map<3, 2>(args, [](u64, auto& in, auto& out) {
    const Gated gated(in[0], in[1]);
    out[0] = gated.dgate(in[2]);
    out[1] = gated.dup(in[2]);
  });
}

KERNEL(swiglu, PointwiseArgs, THREADS) { glu<Swiglu>(args); }
KERNEL(swiglu_backward, PointwiseArgs, THREADS) { glu_backward<Swiglu>(args); }
KERNEL(geglu, PointwiseArgs, THREADS) { glu<Geglu>(args); }
KERNEL(geglu_backward, PointwiseArgs, THREADS) { glu_backward<Geglu>(args); }

KERNEL(dropout, PointwiseArgs, THREADS) {
  const u64 key = args.dropout.key();
  map<1, 1>(args, [&](u64 index, auto& in, auto& out) {
    out[0] = args.dropout.apply(key, index, in[0]);
  });
}

// The dropout of an adapter's input, where the kernels of matmul/thin.cu do not apply.
KERNEL(dropout_by_squares, PointwiseArgs, THREADS) {
  const u64 key = args.dropout.key();
  map<1, 1>(args, [&](u64 index, auto& in, auto& out) {
    const u64 row = index / args.columns;
    const u64 column = index % args.columns;
    const u32 word = square_word(key, square_at(row, column, args.columns));
    const u32 bits = word * square_factor(row % SQUARE, column % SQUARE);
    out[0] = bits >= args.dropout.threshold ? in[0] * args.dropout.scale : 0;
  });
}

KERNEL(activate, PointwiseArgs, THREADS) {
  with_known_kind(args.activation, [&](Activation activation) {
    map<1, 1>(args, [=](u64, auto& in, auto& out) { out[0] = activation.forward(in[0]); });
  });
}

KERNEL(activate_backward, PointwiseArgs, THREADS) {
  with_known_kind(args.activation, [&](Activation activation) {
    map<2, 1>(args, [=](u64, auto& in, auto& out) { out[0] = activation.backward(in[0], in[1]); });
  });
}
