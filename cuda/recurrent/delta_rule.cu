// The gated delta rule on the tensor cores, from sm_80 on, for heads of up to 128.
//
// The tokens go in chunks of 64. For one chunk of one head, let S be the incoming state, G the
// running sum of the log-decays, and D[i, j] = exp(G[i] − G[j]) the decay from token j to token i:
//
//   T  = (I + strictly_lower(beta · K·Kᵀ ∘ D))⁻¹        the inverse
//   P  = scale · lower(Q·Kᵀ ∘ D)                        the scores
//   U  = T · beta · (V − from_start · K·S)              the values that the tokens write
//   O  = scale · from_start · Q·S + P·U                 the result
//   S' = exp(G[63]) · S + Kᵀ · to_end · U               the outgoing state
//
// Here beta, from_start = exp(G) and to_end = exp(G[63] − G) scale each token's row. No decay is
// ever divided by, so a log-decay may be very negative.
//
// `prepare` computes T and P for all chunks at once, and `scan` takes the state through the chunks.
// Backward scans again for the states and their gradients, and `gradients` then takes all chunks at
// once. No sum depends on the order in which blocks run.
#include "recurrent/delta_rule/args.cuh"

#if __CUDA_ARCH__ >= 800
#include "recurrent/delta_rule/gradients.cuh"
#include "recurrent/delta_rule/prepare.cuh"
#include "recurrent/delta_rule/scan.cuh"

#define KERNELS(T)                                                                     \
  KERNEL(prepare_##T, DeltaArgs, WARPGROUP, 4) { prepare_chunk<T>(args); }             \
  KERNEL(scan_##T, DeltaArgs, 2 * WARPGROUP, 1) { Scan<T, RESULTS>{args}.run(); }      \
  /* Neither of backward's scans needs the other, so they share a launch. */           \
  KERNEL(scans_for_backward_##T, DeltaArgs, 2 * WARPGROUP, 1) {                        \
    if (blockIdx.y == 0) {                                                             \
      Scan<T, STATE_GRADS>{args}.run();                                                \
    } else {                                                                           \
      Scan<T, STATES>{args}.run();                                                     \
    }                                                                                  \
  }                                                                                    \
  KERNEL(gradients_##T, DeltaArgs, 3 * WARPGROUP, 1) { ChunkGradients<T>{args}.run(); }

KERNELS(f16)
KERNELS(bf16)
#endif
