// How every kernel is declared: `KERNEL(name, ArgsType, max threads[, min blocks]) { ... args ... }`.
//
// From sm_90 on a kernel is launched while the one before it still runs, which hides the gap between
// them. It must then wait for that one before it touches memory, and this macro sees to it.
#pragma once

__device__ __forceinline__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#define KERNEL(name, Args, ...)                                                                      \
  __device__ __forceinline__ void name##_body(const Args& args);                                     \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Args args) { \
    follow_previous_kernel();                                                                        \
    name##_body(args);                                                                               \
  }                                                                                                  \
  __device__ __forceinline__ void name##_body(const Args& args)
