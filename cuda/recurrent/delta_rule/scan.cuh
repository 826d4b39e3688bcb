// Takes a state, or its gradient, through the chunks of a row.
//
// The columns of a state do not depend on one another, so a block takes 64 of one head's values. It
// works on the transposes of the formulas: the values are the rows of all sums, and the tokens or
// the keys are their columns. Each result is then the left operand of the next product, and stays
// in registers. One warpgroup computes, while another copies the next chunks into a ring.
#pragma once
#include "recurrent/delta_rule/head.cuh"

// What a scan writes for each chunk.
enum ScanKind {
  // The result O.
  RESULTS,
  // The incoming state S, and the writes U.
  STATES,
  // The outgoing state's gradient, and Z. It goes from the last chunk to the first.
  STATE_GRADS,
};

template <class T, ScanKind KIND>
struct Scan {
  // The parts of a slot. VALUES has the result's gradient in a scan of STATE_GRADS.
  static constexpr u32 KEYS = 0;
  static constexpr u32 QUERIES = KEYS + KEY_PANELS * TILE_BYTES;
  static constexpr u32 VALUES = QUERIES + KEY_PANELS * TILE_BYTES;
  static constexpr u32 INVERSE = VALUES + TILE_BYTES;
  static constexpr u32 SCORES = INVERSE + TILE_BYTES;
  static constexpr u32 GATES = SCORES + TILE_BYTES;
  static constexpr u32 SLOT_BYTES = GATES + 2048;

  using State = Sums[KEY_PANELS];

  const DeltaArgs& args;
  const Head<T> head{args, blockIdx.x / args.value_panels};
  const int panel = blockIdx.x % args.value_panels;

  __device__ __forceinline__ int chunk_of(int step) const {
    return KIND == STATE_GRADS ? args.chunk_count - 1 - step : step;
  }

  __device__ __forceinline__ void feed(CopyRing& ring) const {
    const Source keys = head.keys(args.k);
    const Source queries = head.keys(args.q);
    const Source values = head.values(KIND == STATE_GRADS ? args.dout : args.v);
    for (int step = 0; step < args.chunk_count; ++step) {
      const int chunk = chunk_of(step);
      const Chunk& prepared = args.chunks[head.of_chunk(chunk)];
      ring.fill([&](u32 slot) {
        head.copy_keys(slot + KEYS, keys, chunk);
        copy_tile(slot + VALUES, values, panel * TILE, chunk * CHUNK, args.time);
        copy_dense<1>(slot + INVERSE, prepared.transposed_inverse);
        copy_gates(slot + GATES, prepared.gates);
        if (KIND == STATES) return;
        head.copy_keys(slot + QUERIES, queries, chunk);
        copy_dense<1>(slot + SCORES, prepared.scores);
      });
    }
    await_all_copies();
  }

  // Calls `body(sum, element)` for each of the thread's sums that exists in the f32 `states`.
  template <class Float, class Body>
  __device__ __forceinline__ void for_each_in(Float* states, State& state, Body body) const {
    if (!states) return;
    Float* own = states + u64(head.index) * args.key_size * args.value_size;
    each<32 * KEY_PANELS>([&](int i) {
      const int key = i / 32 * TILE + Sums::column(i % 32);
      const int value = panel * TILE + Sums::row(i % 32);
      Float* element = own + (key * args.value_size + value);
      if (key < args.key_size && value < args.value_size) body(state[i / 32][i % 32], *element);
    });
  }

  // A state, rounded to be a left operand.
  struct Rounded {
    Panel<T> panels[KEY_PANELS];

    __device__ __forceinline__ explicit Rounded(const State& state) {
      each<KEY_PANELS>([&](int n) {
        panels[n] = Panel<T>::round(state[n].values);
        prepare(panels[n]);
      });
    }

    // Starts to add its product with each token's query or key.
    __device__ __forceinline__ void read_into(Sums (&sums)[1], u32 tiles) const {
      each<KEY_PANELS>(
          [&](int n) { add_product<T, K_MAJOR>(sums, panels[n], tiles + n * TILE_BYTES); });
    }

    __device__ __forceinline__ void store(T* first, u32 staging) const {
      each<KEY_PANELS>([&](int n) {
        store_panel(panels[n], staging, {first + n * TILE, KEY_SIZE, TILE, TILE});
      });
    }
  };

  // The factor of the token that element i belongs to.
  static __device__ __forceinline__ float of_token(const float* factors, int i) {
    return Pack<f32, 2>::load(factors, Sums::column(i / 2 * 2))[i % 2];
  }

  static __device__ __forceinline__ void decay(State& state, const Gates& gates) {
    const float factor = gates.whole_decay();
    each<32 * KEY_PANELS>([&](int i) { state[i / 32][i % 32] *= factor; });
  }

  // Saves U or Z. `staging` is two free tiles, of which transposed stores take the second.
  __device__ __forceinline__ void save(const Panel<T>& values, void* tensor, int chunk,
                                       u32 staging) const {
    store_transposed(values, staging + TILE_BYTES,
                     {head.saved(tensor, TILE, chunk, panel), TILE, CHUNK, TILE});
  }

  // `out` is scratch, except in a scan of RESULTS.
  __device__ __forceinline__ void step_forward(State& state, Sums (&out)[1], u32 slot, int chunk,
                                               u32 staging) const {
    const Gates& gates = *in_shared<Gates>(slot + GATES);
    const Rounded rounded(state);
    Sums residuals[1] = {};
    prepare(residuals, out);
    as_one_product([&] {
      rounded.read_into(residuals, slot + KEYS);
      if (KIND == RESULTS) rounded.read_into(out, slot + QUERIES);
    });
    if (KIND == STATES) rounded.store(head.saved(args.states, KEY_SIZE, chunk, panel), staging);
    const Panel<T> values = load_panel<T, MN_MAJOR>(slot + VALUES);
    decay(state, gates);
    await_products<0>(residuals, out);
    each([&](int i) {
      const float error = values[i] - of_token(gates.from_start, i) * residuals[0][i];
      residuals[0][i] = of_token(gates.beta, i) * error;
    });

    Panel<T> rounded_residuals = Panel<T>::round(residuals[0].values);
    Sums writes[1] = {};
    prepare(rounded_residuals, writes);
    as_one_product([&] { add_product<T, MN_MAJOR>(writes, rounded_residuals, slot + INVERSE); });
    await_products<0>(writes);

    Panel<T> rounded_writes = Panel<T>::round(writes[0].values);
    each([&](int i) { writes[0][i] *= of_token(gates.to_end, i); });
    Panel<T> lasting_writes = Panel<T>::round(writes[0].values);
    prepare(lasting_writes, state);
    as_one_product([&] { add_product<T, MN_MAJOR>(state, lasting_writes, slot + KEYS); });
    if constexpr (KIND == RESULTS) {
      each([&](int i) { out[0][i] *= of_token(gates.from_start, i) * args.scale; });
      prepare(rounded_writes, out);
      as_one_product([&] { add_product<T, K_MAJOR>(out, rounded_writes, slot + SCORES); });
    } else {
      save(rounded_writes, args.writes, chunk, staging);
    }
    await_products<0>(state, out);
  }

  // With dS for the outgoing state's gradient, and dO for the result's:
  //
  //   Z = Tᵀ · (Pᵀ·dO + to_end · K·dS)
  //   dS ← exp(G[63]) · dS + Qᵀ · scale · from_start · dO − Kᵀ · from_start · beta · Z
  __device__ __forceinline__ void step_backward(State& dstate, u32 slot, int chunk,
                                                u32 staging) const {
    const Gates& gates = *in_shared<Gates>(slot + GATES);
    const Rounded rounded(dstate);
    Sums dwrites[1] = {};
    prepare(dwrites);
    as_one_product([&] { rounded.read_into(dwrites, slot + KEYS); });
    rounded.store(head.saved(args.dstates, KEY_SIZE, chunk, panel), staging);
    Panel<T> dout = load_panel<T, MN_MAJOR>(slot + VALUES);
    await_products<0>(dwrites);

    each([&](int i) { dwrites[0][i] *= of_token(gates.to_end, i); });
    prepare(dout, dwrites);
    as_one_product([&] { add_product<T, MN_MAJOR>(dwrites, dout, slot + SCORES); });
    decay(dstate, gates);
    float dreads[32];
    each([&](int i) { dreads[i] = dout[i] * of_token(gates.from_start, i) * args.scale; });
    Panel<T> rounded_dreads = Panel<T>::round(dreads);
    await_products<0>(dwrites);

    Panel<T> rounded_dwrites = Panel<T>::round(dwrites[0].values);
    Sums dresiduals[1] = {};
    prepare(rounded_dwrites, rounded_dreads, dresiduals, dstate);
    as_one_product([&] {
      add_product<T, K_MAJOR>(dresiduals, rounded_dwrites, slot + INVERSE);
      add_product<T, MN_MAJOR>(dstate, rounded_dreads, slot + QUERIES);
    });
    await_products<0>(dresiduals, dstate);

    const Panel<T> rounded_dresiduals = Panel<T>::round(dresiduals[0].values);
    each([&](int i) {
      dresiduals[0][i] *= -of_token(gates.from_start, i) * of_token(gates.beta, i);
    });
    Panel<T> dkey_reads = Panel<T>::round(dresiduals[0].values);
    prepare(dkey_reads);
    as_one_product([&] { add_product<T, MN_MAJOR>(dstate, dkey_reads, slot + KEYS); });
    save(rounded_dresiduals, args.dresiduals, chunk, staging);
    await_products<0>(dstate);
  }

  __device__ __forceinline__ void compute(CopyRing& ring) const {
    const float* start = KIND == STATE_GRADS ? args.dlast_state : args.first_state;
    State state = {};
    for_each_in(start, state, [](float& sum, const float& element) { sum = element; });

    const u32 staging = ring.end();
    int step = 0;
#pragma unroll 1
    do {
      const CopyRing::Slot slot = ring.take();
      const int chunk = chunk_of(step);
      Sums out[1] = {};
      if constexpr (KIND == STATE_GRADS) {
        step_backward(state, slot.address, chunk, staging);
      } else {
        step_forward(state, out, slot.address, chunk, staging);
      }
      ring.release(slot);
      if constexpr (KIND == RESULTS) {
        store_transposed(Panel<T>::round(out[0].values), staging,
                         head.target(args.out, args.value_size, chunk, panel));
      }
    } while (++step < args.chunk_count);

    float* end = KIND == STATE_GRADS ? args.dfirst_state : args.last_state;
    for_each_in(end, state, [](float& sum, float& element) { element = sum; });
  }

  __device__ __forceinline__ void run() const {
    __shared__ CopyRing::Barriers barriers;
    CopyRing ring(barriers, args.slots, SLOT_BYTES, WARPGROUP / WARP);
    if (uniform(threadIdx.x / WARPGROUP) == 0) {
      compute(ring);
    } else {
      feed(ring);
    }
  }
};
