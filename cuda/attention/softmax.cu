// Softmax with attention's scale, soft cap, masks and dropout fused in, so that none of them needs
// a pass over the scores. Backward computes the probabilities again.
//
// blockDim.x threads share a row, and go through it three times: for its maximum, for its sums, and
// for the results. Each holds a run of columns in registers. A longer row takes several runs, which
// are read again for each pass.
#include "elementwise/random.cuh"
#include "reduce/reduce.cuh"
#include "attention/sinks.cuh"
#include "attention/spans.cuh"


struct SoftmaxArgs {
  u64 rows;
  u64 width;
  // The inputs, of `in_dtype`. dy is null in forward.
  const void* x;
  const void* dy;
  // The outputs, of `out_dtype`. Either may be null.
  void* y;
  void* dx;
  // The bias's gradient, in the shape of x. It may be null.
  float* dbias;
  // The rows come in matrices of `matrix_rows`. Each has some queries of `group` heads, with the
  // heads of one query together. `first_matrix` counts the heads of all batches.
  u32 first_matrix;
  u32 first_query;
  u32 first_key;
  u32 matrix_rows;
  u32 group;
  u32 heads;
  Sinks sinks;
  Visibility visibility;
  // What is added to the scores. It may be null.
  const float* bias;
  u64 bias_strides[4];
  Dropout dropout;
  u32 in_dtype;
  u32 out_dtype;
  // If this is 0, `visibility` is ignored and every column counts.
  u32 is_attention;
  float scale;
  // The soft cap, or 0 for none.
  float cap;
};

// Where a row of attention's scores lies. It is all zeros for an ordinary softmax.
struct Query {
  u32 matrix;
  u32 batch;
  u32 head;
  u32 time;
};

__device__ __forceinline__ Query query_of(const SoftmaxArgs& args, u32 row) {
  const u32 within = row % args.matrix_rows;
  const u32 matrix = args.first_matrix + row / args.matrix_rows * args.group + within % args.group;
  return {matrix, matrix / args.heads, matrix % args.heads, args.first_query + within / args.group};
}

// Without OPTIONS there is no code for a key mask, a bias, a cap and dropout. A thread loads and
// stores PACK neighbouring columns at once.
template <bool OPTIONS, bool IS_BACKWARD, int PACK>
struct Row {
  // The columns that a thread holds. The options leave registers for fewer.
  static constexpr int HELD = OPTIONS ? 8 : 16;

  const SoftmaxArgs& args;
  const u64 row = u64(blockIdx.x) * blockDim.y + threadIdx.y;
  const u64 start = row * args.width;
  // Threads past the last row stay for the barriers, as if their row were empty.
  const u32 width = row < args.rows ? args.width : 0;
  const bool is_attention = args.is_attention && width;
  const Query query = is_attention ? query_of(args, row) : Query{};
  const Span span =
      is_attention ? args.visibility.keys_of(query.batch, query.time) : Span{0, int(width)};
  const bool has_cap = OPTIONS && args.cap != 0;
  const u64 dropout_key = OPTIONS ? args.dropout.key() : 0;
  const u32 run_length = HELD * blockDim.x;
  const bool has_one_run = width <= run_length;

  // The first column of the run in registers. Its scores later become weights.
  u32 first = 0;
  float scores[HELD];
  float dweights[HELD];

  __device__ __forceinline__ explicit Row(const SoftmaxArgs& args) : args(args) {}

  __device__ __forceinline__ u32 column_of(int i) const {
    return first + (threadIdx.x + i / PACK * blockDim.x) * PACK + i % PACK;
  }

  __device__ __forceinline__ float tanh_of(float x) const {
    return tanhf(x * args.scale / args.cap);
  }

  __device__ __forceinline__ float score_of(u32 column, float x) const {
    const int key = args.first_key + column;
    if (column >= width || key < span.start || key >= span.end) return -INFINITY;
    if (OPTIONS && !args.visibility.is_usable(query.batch, key)) return -INFINITY;
    const u64* strides = args.bias_strides;
    const u64 of_query =
        query.batch * strides[0] + query.head * strides[1] + query.time * strides[2];
    const float bias = OPTIONS && args.bias ? args.bias[of_query + key * strides[3]] : 0;
    return has_cap ? fmaf(tanh_of(x), args.cap, bias) : fmaf(x, args.scale, bias);
  }

  // Dropout draws one random word for each square of scores, as the tensor-core kernels do.
  __device__ __forceinline__ float dropped(u32 column, float value) const {
    if (!OPTIONS || !args.dropout.threshold) return value;
    const auto squares_in = [](u64 length) { return (length + SQUARE - 1) / SQUARE; };
    const u32 key = args.first_key + column;
    const u64 down = query.matrix * squares_in(args.visibility.queries) + query.time / SQUARE;
    const u64 square = down * squares_in(args.visibility.keys) + key / SQUARE;
    const u32 bits = square_word(dropout_key, square) * square_factor(query.time, key);
    return bits >= args.dropout.threshold ? value * args.dropout.scale : 0;
  }

  __device__ __forceinline__ void load(const void* input, float (&values)[HELD]) const {
    with_type(args.in_dtype, [&](auto type) {
      using Values = Pack<decltype(type), PACK>;
#pragma unroll
      for (int i = 0; i < HELD; i += PACK) {
        const Values pack =
            column_of(i) < width ? Values::load(input, start + column_of(i)) : Values{};
#pragma unroll
        for (int n = 0; n < PACK; ++n) values[i + n] = pack[n];
      }
    });
  }

  // Writes `value_of(i)` for each of the run's columns.
  template <class ValueOf>
  __device__ __forceinline__ void store(void* output, u32 dtype, ValueOf value_of) const {
#pragma unroll
    for (int i = 0; i < HELD; i += PACK) {
      if (column_of(i) >= width) continue;
      float values[PACK];
#pragma unroll
      for (int n = 0; n < PACK; ++n) values[n] = value_of(i + n);
      with_type(dtype, [&](auto type) {
        Pack<decltype(type), PACK>::round(values).store(output, start + column_of(i));
      });
    }
  }

  __device__ __forceinline__ void load_run() {
    load(args.x, scores);
    if (IS_BACKWARD) load(args.dy, dweights);
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      scores[i] = score_of(column_of(i), scores[i]);
      if (IS_BACKWARD) dweights[i] = dropped(column_of(i), dweights[i]);
    }
  }

  __device__ __forceinline__ void exponentiate(float largest) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) scores[i] = expf(scores[i] - largest);
  }

  __device__ __forceinline__ void store_run(float inverse, float delta) const {
    const auto dscore = [&](int i) { return scores[i] * inverse * (dweights[i] - delta); };
    if (args.y) {
      store(args.y, args.out_dtype,
            [&](int i) { return dropped(column_of(i), scores[i] * inverse); });
    }
    if (!IS_BACKWARD) return;
    if (OPTIONS && args.dbias) store(args.dbias, F32, dscore);
    store(args.dx, args.out_dtype, [&](int i) {
      const float capped =
          has_cap ? tanh_of(load_any(args.x, args.in_dtype, start + column_of(i))) : 0;
      return dscore(i) * fmaf(-capped, capped, 1) * args.scale;
    });
  }

  __device__ __forceinline__ void run() {
    const bool has_sink = is_attention && args.sinks.scores;
    const float sink = has_sink ? args.sinks.scores[query.head] : -INFINITY;
    float largest = sink;
    for (first = 0; first < width; first += run_length) {
      load_run();
#pragma unroll
      for (int i = 0; i < HELD; ++i) largest = fmaxf(largest, scores[i]);
    }
    largest = block_max(largest, 0);
    if (largest == -INFINITY) largest = 0;

    // The sum of the weights, and in backward the sum of each weight times its gradient.
    float sums[2] = {0, 0};
    for (first = 0; first < width; first += run_length) {
      if (!has_one_run) load_run();
      exponentiate(largest);
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        sums[0] += scores[i];
        if (IS_BACKWARD) sums[1] = fmaf(scores[i], dweights[i], sums[1]);
      }
    }
    block_sum(sums, 1);
    const float sink_weight = expf(sink - largest);
    const float total = sums[0] + sink_weight;
    // A row with nothing to attend to gives zeros.
    const float inverse = total == 0 ? 0 : 1 / total;
    if (!IS_BACKWARD && has_sink && threadIdx.x == 0) {
      const u64 index = u64(query.matrix) * args.visibility.queries + query.time;
      args.sinks.shares[index] = sink_weight * inverse;
    }

    for (first = 0; first < width; first += run_length) {
      if (!has_one_run) {
        load_run();
        exponentiate(largest);
      }
      store_run(inverse, sums[1] * inverse);
    }
  }
};

KERNEL(forward, SoftmaxArgs, 1024) { Row<true, false, 1>(args).run(); }
KERNEL(backward, SoftmaxArgs, 1024) { Row<true, true, 1>(args).run(); }
// These take no options, and rows whose width is a multiple of 4.
KERNEL(forward_packed, SoftmaxArgs, 1024) { Row<false, false, 4>(args).run(); }
KERNEL(backward_packed, SoftmaxArgs, 1024) { Row<false, true, 4>(args).run(); }
