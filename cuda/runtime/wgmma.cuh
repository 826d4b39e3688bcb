// The products that tile.cuh describes, for Hopper. They use `wgmma`, which runs asynchronously and
// reads its operands straight from shared memory.
#pragma once

// Describes an operand in shared memory to wgmma. Addresses and strides count in units of 16 bytes.
__device__ __forceinline__ u64 descriptor(u32 tile, u32 offset, u32 panel_bytes = TILE_BYTES) {
  // The upper word chooses the 128-byte swizzle, and says that groups of eight rows are 1,024 bytes
  // apart.
  constexpr u32 SWIZZLE_128 = 1 << 30;
  constexpr u32 GROUP_STRIDE = 1024 >> 4;
  const u32 start = (tile >> 4) + (offset >> 4);
  const u32 panel_stride = panel_bytes >> 4;
  return (u64(SWIZZLE_128 | GROUP_STRIDE) << 32) | (start + (panel_stride << 16));
}

// wgmma names each accumulator as an operand of its own. These macros list the 32 of a `Sums`, and
// their placeholders.
#define EIGHT_SUMS(s, i)                                                                      \
  "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]), \
      "+f"(s[i + 6]), "+f"(s[i + 7])
#define ALL_SUMS(s) EIGHT_SUMS(s, 0), EIGHT_SUMS(s, 8), EIGHT_SUMS(s, 16), EIGHT_SUMS(s, 24)
#define FIRST_32                                           \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_32                                                      \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LAST_64                                                                  \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"             \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"             \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// The instruction for 64 rows, COLUMNS columns and 16 terms. It adds to the sums unless ADD is 0.
#define WGMMA(COLUMNS, TYPE, ADD, OPERANDS)         \
  "{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; " \
  "wgmma.mma_async.sync.aligned.m64n" COLUMNS "k16.f32." TYPE "." TYPE " " OPERANDS "; }"

// Starts 16 terms of left · rightᵀ for N tiles of sums, with both operands in shared memory. They
// replace the sums if `add` is 0.
template <class T, int N>
__device__ __forceinline__ void wgmma(Sums* sums, u64 left, u64 right, int add) {
#define ONE_TILE(TYPE)                                                               \
  asm volatile(WGMMA("64", TYPE, "%34", "{" FIRST_32 "}, %32, %33, add, 1, 1, 0, 0") \
               : ALL_SUMS(sums[0])                                                   \
               : "l"(left), "l"(right), "r"(add))
#define TWO_TILES(TYPE)                                                                           \
  asm volatile(WGMMA("128", TYPE, "%66", "{" FIRST_32 "," NEXT_32 "}, %64, %65, add, 1, 1, 0, 0") \
               : ALL_SUMS(sums[0]), ALL_SUMS(sums[1])                                             \
               : "l"(left), "l"(right), "r"(add))
  if constexpr (N == 1) {
    FOR_HALF_TYPE(T, ONE_TILE);
  } else {
    FOR_HALF_TYPE(T, TWO_TILES);
  }
#undef ONE_TILE
#undef TWO_TILES
}

// Starts to add 16 terms of left · right to N tiles of sums, with the left operand in registers.
// With BY_ROWS each term is a row of `right`, and otherwise a column.
template <class T, int N, bool BY_ROWS = true>
__device__ __forceinline__ void wgmma(Sums* sums, const u32* left, u64 right) {
#define INPUTS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int(BY_ROWS))
#define ONE_TILE(TYPE)                                                                        \
  asm volatile(WGMMA("64", TYPE, "1", "{" FIRST_32 "}, {%32,%33,%34,%35}, %36, add, 1, 1, %37") \
               : ALL_SUMS(sums[0])                                                            \
               : INPUTS)
#define TWO_TILES(TYPE)                                                                           \
  asm volatile(                                                                                   \
      WGMMA("128", TYPE, "1", "{" FIRST_32 "," NEXT_32 "}, {%64,%65,%66,%67}, %68, add, 1, 1, %69") \
      : ALL_SUMS(sums[0]), ALL_SUMS(sums[1])                                                      \
      : INPUTS)
  if constexpr (N == 1) {
    FOR_HALF_TYPE(T, ONE_TILE);
  } else {
    FOR_HALF_TYPE(T, TWO_TILES);
  }
#undef INPUTS
#undef ONE_TILE
#undef TWO_TILES
}

// Keeps the compiler from moving its own uses of the registers across this point.
template <int N>
__device__ __forceinline__ void pin(Sums (&sums)[N]) {
  each<N>([&](int n) { asm volatile("" : ALL_SUMS(sums[n])::"memory"); });
}

// Makes the instructions that `start` issues one group, which `await_products` counts as one
// product.
template <class Start>
__device__ __forceinline__ void as_one_product(Start start) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <class T, int PANELS, int HEIGHT>
__device__ __forceinline__ void multiply_transposed(Sums (&sums)[HEIGHT],
                                                    const Tiles<T, PANELS>& left, u32 right) {
  as_one_product([&] {
    each<4 * PANELS>([&](int k) {
      const u32 panel = k / 4 * TILE_BYTES;
      const u32 column = k % 4 * 32;
      // The first step replaces the sums, and the later steps add to them.
      wgmma<T, HEIGHT>(sums, descriptor(left.tile, panel + column),
                       descriptor(right, panel * HEIGHT + column), k);
    });
  });
}

template <class T, int PANELS, int HEIGHT>
__device__ __forceinline__ void multiply_add(Sums (&sums)[PANELS], Halves<T, HEIGHT>& left,
                                             u32 right) {
  constexpr int AT_ONCE = PANELS % 2 ? 1 : 2;
  constexpr int PANEL_BYTES = HEIGHT * TILE_BYTES;
  // All writes to the operands' registers must come before the fence that begins the product.
  each<16 * HEIGHT>([&](int i) { asm volatile("" : "+r"(left.words[i])::"memory"); });
  pin(sums);
  as_one_product([&] {
    each<4 * HEIGHT>([&](int k) {
      each<PANELS / AT_ONCE>([&](int part) {
        const u64 rows =
            descriptor(right, part * AT_ONCE * PANEL_BYTES + k * 16 * 128, PANEL_BYTES);
        wgmma<T, AT_ONCE>(&sums[part * AT_ONCE], &left.words[4 * k], rows);
      });
    });
  });
}

template <int PENDING, class... Results>
__device__ __forceinline__ void await_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(results), ...);
}
