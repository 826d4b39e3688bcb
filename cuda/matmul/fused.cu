// Hopper's kernels for the products that cuBLASLt has no call for: several weights on one input,
// sums of several products, and rope or an activation applied to the sums while they are in
// registers. Each saves a pass over memory.
//
// The kernel is persistent: blocks stay on their multiprocessors and compute one square of the
// result after another. One thread of a block loads tiles with TMA, and two warpgroups multiply
// them. The order of each sum is fixed, so the same input gives the same bits.
#include "matmul/fused/args.cuh"

#ifdef HOPPER
#include "matmul/fused/dropped.cuh"
#include "matmul/fused/epilogue.cuh"

// Starts the product of the kth 16 elements of a step's depth, for a warpgroup's 64 rows of a
// square. It overwrites the sums if `add` is 0.
template <class T, bool TRANSPOSED>
__device__ __forceinline__ void multiply(Sums (&sums)[PANELS], u32 left, u32 right, int k,
                                         int add) {
  const u64 rows = descriptor(left & WITHIN_BLOCK, k * 32);
  const u64 columns = descriptor(right & WITHIN_BLOCK, k * (TRANSPOSED ? 32 : 16 * 128));
#define ASM(TYPE)                                                                              \
  asm volatile(WGMMA("256", TYPE, "%130",                                                      \
                     "{" FIRST_32 "," NEXT_32 "," LAST_64 "}, %128, %129, add, 1, 1, 0, %131") \
               : ALL_SUMS(sums[0]), ALL_SUMS(sums[1]), ALL_SUMS(sums[2]), ALL_SUMS(sums[3])    \
               : "l"(rows), "l"(columns), "r"(add), "n"(int(!TRANSPOSED)))
  FOR_HALF_TYPE(T, ASM);
#undef ASM
}

// The work of a multiplying warpgroup: for each square, the products and then the epilogue. With
// DROPS, the last term goes through dropout.
template <class T, bool TRANSPOSED, Epilogue EPILOGUE, bool DROPS>
__device__ __forceinline__ void consume(Ring& ring, const Squares<EPILOGUE>& squares, u32 group) {
  const GemmArgs& args = squares.args;
  const u32 warp = uniform(threadIdx.x / WARP);
  Writer writer{args, ring.end() + warp * Writer::BYTES};
  // An adapter's term comes last and is seldom a whole step deep, so the last step multiplies only
  // the depth that exists.
  const int plain_terms = DROPS ? args.terms - 1 : args.terms;
  int whole_steps = -1;
  for (int term = 0; term < plain_terms; ++term) {
    whole_steps += (args.depths[term] + TILE - 1) / TILE;
  }
  const int last_depth = (args.depths[plain_terms - 1] - 1) % TILE + 1;

  Sums sums[PANELS] = {};
  squares.for_each([&](Square square) {
    pin(sums);
    for (int step = 0; step < whole_steps; ++step) {
      const u32 slot = ring.take();
      as_one_product([&] {
        each<4>([&](int k) {
          multiply<T, TRANSPOSED>(sums, slot + group * TILE_BYTES, slot + HALF_BYTES, k, step | k);
        });
      });
      await_products<1>();
      if (step > 0) ring.release(1);
    }
    const u32 slot = ring.take();
#pragma unroll 1
    for (int k = 0; k * 16 < last_depth; ++k) {
      as_one_product([&] {
        multiply<T, TRANSPOSED>(sums, slot + group * TILE_BYTES, slot + HALF_BYTES, k,
                                whole_steps | k);
      });
    }
    await_products<0>(sums);
    if (whole_steps > 0) ring.release(1);
    ring.release(0);
    const int first_row = square.row + blockIdx.x % CLUSTER * BLOCK_ROWS + warp * 16;
    if constexpr (DROPS) add_dropped_term<T>(sums, ring, args, group, first_row, square.column);
    run_epilogue<T, EPILOGUE>(sums, ring, writer, square, first_row, warp * 16);
  });
  writer.finish();
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A gated unit's epilogue writes three matrices. If all clusters reached it together, each would wait
// for memory, so in a long product they start at different times. The last clusters wait longest,
// since they may have one square fewer.
template <Epilogue EPILOGUE>
__device__ __forceinline__ void stagger(const Squares<EPILOGUE>& squares) {
  constexpr u32 MIN_WAVES = 12;
  constexpr u32 MAX_STEPS = 128;
  constexpr u32 CYCLES_IN_MOST_OF_A_STEP = 900;
  const u32 clusters = gridDim.x / CLUSTER;
  const bool is_gated = IS_GLU<EPILOGUE> || IS_GLU_BACKWARD<EPILOGUE>;
  if (!is_gated || squares.down * squares.across < MIN_WAVES * clusters) return;
  const u32 steps = min(squares.args.depths[0] / TILE, MAX_STEPS);
  const u32 cycles = steps * CYCLES_IN_MOST_OF_A_STEP * (blockIdx.x / CLUSTER) / clusters;
  const long long end = clock64() + cycles;
  while (clock64() < end) __nanosleep(100);
}

template <class T, bool TRANSPOSED, Epilogue EPILOGUE, bool DROPS = false>
__device__ __forceinline__ void gemm(const GemmArgs& args) {
  extern __shared__ uint4 shared[];
  __shared__ RingBarriers barriers;
  if (threadIdx.x < SLOTS) {
    barriers.full[threadIdx.x].init(1);
    barriers.empty[threadIdx.x].init(CLUSTER * READING_WARPS);
    fence_for_tma();
  }
  sync_cluster();
  Ring ring{barriers, (u32(__cvta_generic_to_shared(shared)) + 1023) & ~1023u};
  const Squares<EPILOGUE> squares{args};
  const u32 group = uniform(threadIdx.x / WARPGROUP);
  // The third warpgroup only loads, so it gives its registers to the two that multiply.
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (uniform(threadIdx.x / WARP) == READING_WARPS && is_elected()) {
      stagger(squares);
      squares.for_each([&](Square square) { feed<TRANSPOSED, EPILOGUE>(ring, args, square); });
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<T, TRANSPOSED, EPILOGUE, DROPS>(ring, squares, group);
  }
  // A block must not exit while the other may still arrive at its barriers.
  sync_cluster();
}

#define GEMM(name, T, ...)                                          \
  CLUSTER_KERNEL(name##_##T, GemmArgs, CLUSTER, 3 * WARPGROUP, 1) { \
    gemm<T, __VA_ARGS__>(args);                                     \
  }
#define BOTH(name, ...)        \
  GEMM(name, f16, __VA_ARGS__) \
  GEMM(name, bf16, __VA_ARGS__)

BOTH(linear, true, PLAIN)
BOTH(linear_backward, false, PLAIN)
BOTH(rope, true, ROPE)
BOTH(swiglu, true, SWIGLU)
BOTH(swiglu_backward, false, SWIGLU_BACKWARD)
BOTH(geglu, true, GEGLU)
BOTH(geglu_backward, false, GEGLU_BACKWARD)
BOTH(linear_backward_dropped, false, PLAIN, true)
BOTH(swiglu_backward_dropped, false, SWIGLU_BACKWARD, true)
BOTH(geglu_backward_dropped, false, GEGLU_BACKWARD, true)
BOTH(gelu_tanh, true, TANH_GELU)
BOTH(gelu_erf, true, ERF_GELU)
BOTH(times, false, TIMES)
#endif
