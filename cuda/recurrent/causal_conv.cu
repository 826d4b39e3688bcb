// A causal convolution over time with a filter of four taps for each channel, and a SiLU after it.
//
// A thread takes four channels through a run of tokens, and keeps the last inputs in registers. The
// result is cut into up to three tensors along the channels, such as q, k and v.
#include "elementwise/activation.cuh"

constexpr u32 THREADS = 128;
constexpr int TAPS = 4;
constexpr int LAG = TAPS - 1;
constexpr int OWN = 4;
constexpr int MAX_PARTS = 3;
// A thread reads this many tokens, BATCH at a time so that their loads overlap. The first LAG only
// fill its window. In backward the last LAG only add to the gradients of those before them.
constexpr int READ = 40;
constexpr int BATCH = 8;

struct ConvArgs {
  // [batch][time][channels], as is `dx`.
  const void* x;
  void* dx;
  // [channels][TAPS]. The last tap is for the present token.
  const float* weight;
  // [batch · runs][channels][TAPS]: each run's share of the weight's gradient. It may be null.
  float* dweights;
  // [batch][time]: 1 where a token starts a new document. It may be null.
  const u8* starts;
  // The parts of the result, or in backward of its gradient, and the channel at which each ends.
  void* parts[MAX_PARTS];
  u32 part_ends[MAX_PARTS];
  u32 channels;
  int time;
  // The number of runs in a row.
  u32 runs;
  u32 dtype;
};

template <class T, bool IS_BACKWARD>
struct Run {
  static constexpr int LENGTH = READ - (IS_BACKWARD ? 2 : 1) * LAG;
  using Values = Pack<T, OWN>;

  const ConvArgs& args;
  const u32 channel = (blockIdx.y * THREADS + threadIdx.x) * OWN;
  const u64 first_token = u64(blockIdx.x / args.runs) * args.time;
  const int start = blockIdx.x % args.runs * LENGTH;
  const int end = min(start + LENGTH, args.time);
  // This thread's channels of its part, at the row's first token.
  T* part;
  u32 part_width;

  float weights[OWN][TAPS];
  // The inputs of the last TAPS tokens, with zeros for those of earlier documents.
  float window[TAPS][OWN] = {};
  // The number of tokens in the window that belong to the present token's document.
  int in_document = 0;
  // The gradients of the window's inputs so far, and of the weights.
  float dwindow[TAPS][OWN] = {};
  float dweights[OWN][TAPS] = {};

  __device__ __forceinline__ explicit Run(const ConvArgs& args) : args(args) {
    const int index = (channel >= args.part_ends[0]) + (channel >= args.part_ends[1]);
    const u32 part_start = index ? args.part_ends[index - 1] : 0;
    part_width = args.part_ends[index] - part_start;
    part = static_cast<T*>(args.parts[index]) + first_token * part_width + (channel - part_start);
#pragma unroll
    for (int c = 0; c < OWN; ++c)
      Pack<f32, TAPS>::load(args.weight, (channel + c) * TAPS).unpack(weights[c]);
  }

  __device__ __forceinline__ void shift_in(const Values& x, bool is_start) {
    in_document = is_start ? 1 : in_document + 1;
#pragma unroll
    for (int c = 0; c < OWN; ++c) {
#pragma unroll
      for (int tap = 0; tap < LAG; ++tap) {
        window[tap][c] = is_start ? 0 : window[tap + 1][c];
        dwindow[tap][c] = dwindow[tap + 1][c];
      }
      window[LAG][c] = x[c];
      dwindow[LAG][c] = 0;
    }
  }

  __device__ __forceinline__ float sum_of(int c) const {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) sum = fmaf(weights[c][tap], window[tap][c], sum);
    return sum;
  }

  __device__ __forceinline__ void store_result(int time) const {
    float results[OWN];
#pragma unroll
    for (int c = 0; c < OWN; ++c) results[c] = Activation{SILU, 0}.forward(sum_of(c));
    if (time >= start && time < end) Values::round(results).store(part, u64(time) * part_width);
  }

  // Hands the token's gradient back to the window, whose oldest input then has all of its own.
  __device__ __forceinline__ void store_gradient(int time, const Values& dy) {
#pragma unroll
    for (int c = 0; c < OWN; ++c) {
      const float dsum = Activation{SILU, 0}.backward(sum_of(c), dy[c]);
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        if (LAG - tap < in_document) dwindow[tap][c] = fmaf(dsum, weights[c][tap], dwindow[tap][c]);
        if (time < end) dweights[c][tap] = fmaf(dsum, window[tap][c], dweights[c][tap]);
      }
    }
    const int oldest = time - LAG;
    if (oldest >= start && oldest < end) {
      Values::round(dwindow[0]).store(args.dx, (first_token + oldest) * args.channels + channel);
    }
  }

  __device__ __forceinline__ void run() {
    const int last = IS_BACKWARD ? end + LAG : end;
    for (int first = start - LAG; first < last; first += BATCH) {
      Values xs[BATCH] = {};
      Values dys[BATCH] = {};
      bool are_starts[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int time = first + i;
        const bool exists = time >= 0 && time < args.time;
        if (exists) xs[i] = Values::load(args.x, (first_token + time) * args.channels + channel);
        if (exists && args.starts) are_starts[i] = args.starts[first_token + time];
        if (IS_BACKWARD && exists && time >= start)
          dys[i] = Values::load(part, u64(time) * part_width);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        shift_in(xs[i], are_starts[i]);
        if (IS_BACKWARD) {
          store_gradient(first + i, dys[i]);
        } else {
          store_result(first + i);
        }
      }
    }
    if (IS_BACKWARD && args.dweights) store_dweights();
  }

  __device__ __forceinline__ void store_dweights() const {
#pragma unroll
    for (int c = 0; c < OWN; ++c) {
      const u64 filter = u64(blockIdx.x) * args.channels + channel + c;
      Pack<f32, TAPS>::round(dweights[c]).store(args.dweights, filter * TAPS);
    }
  }
};

template <bool IS_BACKWARD>
__device__ __forceinline__ void convolve(const ConvArgs& args) {
  if ((blockIdx.y * THREADS + threadIdx.x) * OWN >= args.channels) return;
  with_type(args.dtype, [&](auto type) { Run<decltype(type), IS_BACKWARD>(args).run(); });
}

KERNEL(forward, ConvArgs, THREADS) { convolve<false>(args); }
KERNEL(backward, ConvArgs, THREADS) { convolve<true>(args); }
