// A thread's share of a row, in packs of 16 bytes. blockDim.x threads share the row.
//
// A RAGGED row is not a whole number of packs. It is read as the aligned packs that cover it, of
// which the first and the last also hold elements of the neighbouring rows. A `place` counts
// elements from the start of the first pack.
#pragma once
#include "runtime/async_copy.cuh"

template <class T, int PACKS, bool RAGGED>
struct RowPacks {
  static constexpr int N = WIDEST<T>;
  using Values = Pack<T, N>;

  // The index of the first pack's first element, and how many of its elements precede the row.
  u64 start;
  u32 lead;
  // 0 for a thread that has no row.
  u32 width;
  // The length of the whole tensor.
  u64 length;

  __device__ __forceinline__ RowPacks(u64 row, u32 row_width, u64 rows, bool exists) {
    lead = RAGGED && exists ? row * row_width % N : 0;
    start = row * row_width - lead;
    width = exists ? row_width : 0;
    length = rows * row_width;
  }

  // Calls `body(p, place)` for each of the thread's packs.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      const u32 place = (p * blockDim.x + threadIdx.x) * N;
      if (place < lead + width) body(p, place);
    }
  }

  __device__ __forceinline__ bool has(u32 place) const { return !RAGGED || place - lead < width; }
  __device__ __forceinline__ bool has_pack(u32 place) const {
    return has(place) && has(place + N - 1);
  }

  // Bit i is set if the row has element i of the pack.
  __device__ __forceinline__ u32 own_bits(u32 place) const {
    if (!RAGGED) return ~0u;
    const u32 before_end = (1u << min(lead + width - place, u32(N))) - 1;
    return place == 0 ? before_end >> lead << lead : before_end;
  }

  __device__ __forceinline__ Values load(const void* tensor, u32 place) const {
    if (!overhangs(place)) return Values::load(tensor, start + place);
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = Pack<T, 1>::load(tensor, min(start + place + i, length - 1))[0];
    }
    return Values::round(values);
  }

  // Starts to copy a pack to shared memory.
  __device__ __forceinline__ void fetch(uint4* shared, const void* tensor, u32 place) const {
    if (overhangs(place)) {
      load(tensor, place).store(shared, 0);
    } else {
      copy_async(shared, static_cast<const T*>(tensor) + start + place);
    }
  }

  // The pack with zeros for the elements of other rows.
  __device__ __forceinline__ Values own_part(Values pack, u32 place) const {
    if (has_pack(place)) return pack;
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = has(place + i) ? pack[i] : 0;
    return Values::round(values);
  }

  __device__ __forceinline__ void store(Values pack, void* tensor, u32 place) const {
    if (has_pack(place)) return pack.store(tensor, start + place);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (has(place + i)) Pack<T, 1>::round({pack[i]}).store(tensor, start + place + i);
    }
  }

 private:
  // Whether a pack reaches past the tensor's end.
  __device__ __forceinline__ bool overhangs(u32 place) const {
    return RAGGED && start + place + N > length;
  }
};
