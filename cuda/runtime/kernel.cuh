// How every kernel is declared:
//
//   KERNEL(name, ArgsType, max threads[, min blocks]) { ... args ... }
//
// From sm_90 on, a kernel is launched while the previous one still runs, which hides the gap
// between them (a programmatic dependent launch). It must then wait for the previous kernel before
// it touches memory, and the macro begins with that wait.
//
// Never read a tensor with `__ldg` or through a `const __restrict__` pointer. Those loads assume
// that nothing writes the memory while the kernel lives, so they may be moved above the wait.
#pragma once

// Waits until the previous kernel has ended, and then lets the next one start.
__device__ __forceinline__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#define KERNEL_WITH(attributes, name, Args, BEFORE_WAIT)                          \
  __device__ __forceinline__ void name##_body(const Args& args);                  \
  extern "C" __global__ void attributes name(const __grid_constant__ Args args) { \
    BEFORE_WAIT;                                                                  \
    follow_previous_kernel();                                                     \
    name##_body(args);                                                            \
  }                                                                               \
  __device__ __forceinline__ void name##_body(const Args& args)

#define KERNEL(name, Args, ...) KERNEL_WITH(__launch_bounds__(__VA_ARGS__), name, Args, )

// Declares a kernel that calls `prefetch(args)` ahead of the wait. That may only fetch to L2.
#define PREFETCHING_KERNEL(name, Args, prefetch, ...) \
  KERNEL_WITH(__launch_bounds__(__VA_ARGS__), name, Args, prefetch(args))

// Declares a kernel that runs in clusters of `blocks` blocks.
#define CLUSTER_KERNEL(name, Args, blocks, ...) \
  KERNEL_WITH(__cluster_dims__(blocks) __launch_bounds__(__VA_ARGS__), name, Args, )
