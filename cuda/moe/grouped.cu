// The products of a mixture's experts on the tensor cores, from sm_80 on. Each group of rows meets
// its own matrix, and the groups' sizes are read on the device.
//
// The kernels are persistent: a block computes one piece of the result after another. One warpgroup
// copies tiles into a ring, and gathers the tokens' rows as it does so. Two warpgroups multiply
// them, each for 64 of the piece's rows. The order of each sum is fixed, so the same input gives
// the same bits.
#include "moe/args.cuh"

#if __CUDA_ARCH__ >= 800
#include "elementwise/activation.cuh"
#include "runtime/copy_ring.cuh"

constexpr u32 MULTIPLYING_GROUPS = BAND_ROWS / TILE;

// A slot has a tile of the left operand for each warpgroup, and then the right operand's tiles.
constexpr u32 LEFT_BYTES = MULTIPLYING_GROUPS * TILE_BYTES;

// What a kernel makes of its sums.
enum Epilogue { PLAIN, SWIGLU, GEGLU };

// Takes `steps` slots from the ring, at least one, and sums their products.
template <class T, Major LEFT, Major RIGHT, int PANELS>
__device__ __forceinline__ void multiply(Sums (&sums)[PANELS], CopyRing& ring, u32 group,
                                         int steps) {
  prepare(sums);
  [[maybe_unused]] CopyRing::Slot earlier = {};
  int step = 0;
#pragma unroll 1
  do {
    const CopyRing::Slot slot = ring.take();
    as_one_product([&] {
      add_product<T, LEFT, RIGHT>(sums, slot.address + group * TILE_BYTES,
                                  slot.address + LEFT_BYTES, step);
    });
#ifdef HOPPER
    // This step's product is still running.
    await_products<1>();
    if (step > 0) ring.release(earlier);
    earlier = slot;
#else
    ring.release(slot);
#endif
  } while (++step < steps);
#ifdef HOPPER
  await_products<0>(sums);
  ring.release(earlier);
#endif
}

// Gives each warpgroup its role. `consume` gets the warpgroup's index and a free tile of its own.
template <int PANELS, class Feed, class Consume>
__device__ __forceinline__ void run_roles(u32 slots, Feed feed, Consume consume) {
  __shared__ CopyRing::Barriers barriers;
  CopyRing ring(barriers, slots, LEFT_BYTES + PANELS * TILE_BYTES,
                MULTIPLYING_GROUPS * WARPGROUP / WARP);
  const u32 group = uniform(threadIdx.x / WARPGROUP);
  if (group == MULTIPLYING_GROUPS) {
#ifdef HOPPER
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
#endif
    feed(ring);
    await_all_copies();
  } else {
#ifdef HOPPER
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
#endif
    consume(ring, group, ring.end() + group * TILE_BYTES);
  }
}

// The pieces of a product: each band of rows, cut into runs of columns.
template <class T, Major RIGHT, int PANELS, Epilogue EPILOGUE>
struct Product {
  // For a gated unit, half of a piece's panels are gate, and half are the same columns of up.
  static constexpr int PARTS = EPILOGUE == PLAIN ? 1 : 2;
  static constexpr int PART_PANELS = PANELS / PARTS;

  const ProductArgs& args;
  const int part_columns = args.columns / PARTS;

  // Blocks that run together take the same band, so that its rows are read from memory once.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(Body body) const {
    const u32 across = (part_columns + PART_PANELS * TILE - 1) / (PART_PANELS * TILE);
    const u32 count = *args.band_count * across;
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
      body(args.bands[index / across], int(index % across) * PART_PANELS * TILE);
    }
  }

  __device__ __forceinline__ void feed_term(CopyRing& ring, const Term& term, Band band,
                                            int column) const {
    const int depth = term.left.width;
    u32 left_rows[4 * MULTIPLYING_GROUPS];
    each<4 * MULTIPLYING_GROUPS>([&](int pass) {
      const int row = band.first + copied_row(pass);
      left_rows[pass] = row < band.end ? term.left.source_of(row) : NO_ROW;
    });
    const Source left{term.left.values, u32(depth), depth};
    const T* matrix = static_cast<const T*>(term.right) + u64(band.group) * args.columns * depth;
    const int right_width = RIGHT == K_MAJOR ? depth : args.columns;
    const Source right{matrix, u32(right_width), right_width};

    for (int at = 0; at < depth; at += TILE) {
      ring.fill([&](u32 slot) {
        each<MULTIPLYING_GROUPS>([&](int group) {
          gather_tile(slot + group * TILE_BYTES, left, at,
                      [&](int pass) { return left_rows[4 * group + pass]; });
        });
        each<PANELS>([&](int panel) {
          const u32 tile = slot + LEFT_BYTES + panel * TILE_BYTES;
          const int part_start = panel / PART_PANELS * part_columns;
          const int first = part_start + column + panel % PART_PANELS * TILE;
          if constexpr (RIGHT == K_MAJOR) {
            copy_tile(tile, right, at, first, part_start + part_columns);
          } else {
            copy_tile(tile, right, first, at, depth);
          }
        });
      });
    }
  }

  // `row` is the warpgroup's first, and `rows` the number of rows from there to the band's end.
  __device__ __forceinline__ void store(Sums (&sums)[PANELS], u32 staging, int row, int rows,
                                        int column) const {
    const auto write = [&](const Panel<T>& panel, void* matrix, int width, int start, int index) {
      const int within_part = column + index * TILE;
      T* first = static_cast<T*>(matrix) + u64(row) * width + start + within_part;
      store_panel(panel, staging, {first, width, rows, part_columns - within_part});
    };
    if constexpr (EPILOGUE == PLAIN) {
      each<PANELS>([&](int n) {
        each([&](int i) { sums[n][i] *= args.scale; });
        write(Panel<T>::round(sums[n].values), args.out, args.columns, 0, n);
      });
    } else {
      float weights[2];
      each<2>([&](int half) {
        const int own_row = Sums::row(2 * half);
        weights[half] = own_row < rows ? args.row_weights[row + own_row] : 0;
      });
      each<PART_PANELS>([&](int n) {
        // The value is computed from the rounded gate and up, because backward has only those.
        const auto gate = Panel<T>::round(sums[n].values);
        const auto up = Panel<T>::round(sums[PART_PANELS + n].values);
        if (args.out) {
          write(gate, args.out, args.columns, 0, n);
          write(up, args.out, args.columns, part_columns, n);
        }
        each([&](int i) {
          sums[n][i] = Glu<EPILOGUE == GEGLU>(gate[i], up[i]).value() * weights[Sums::half(i)];
        });
        write(Panel<T>::round(sums[n].values), args.hidden, part_columns, 0, n);
      });
    }
  }

  __device__ __forceinline__ void run() const {
    const auto feed = [&](CopyRing& ring) {
      for_each_piece([&](Band band, int column) {
#pragma unroll 1
        for (int term = 0; term < args.term_count; ++term) {
          feed_term(ring, args.terms[term], band, column);
        }
      });
    };
    const auto consume = [&](CopyRing& ring, u32 group, u32 staging) {
      int steps = 0;
      for (int term = 0; term < args.term_count; ++term) {
        steps += (args.terms[term].left.width + TILE - 1) / TILE;
      }
      Sums sums[PANELS] = {};
      for_each_piece([&](Band band, int column) {
        multiply<T, K_MAJOR, RIGHT>(sums, ring, group, steps);
        const int row = band.first + group * TILE;
        store(sums, staging, row, band.end - row, column);
      });
    };
    run_roles<PANELS>(args.slots, feed, consume);
  }
};

// The pieces of the groups' matrices of outer products. Their summed dimension is the group's rows.
template <class T, int PANELS>
struct OuterProducts {
  struct Piece {
    u32 group;
    // Its first row and column in the group's matrix.
    int row;
    int column;
    // The group's rows of the operands.
    int first;
    int end;

    // A group without rows takes one step of zeros.
    __device__ __forceinline__ int steps() const { return max(1, (end - first + TILE - 1) / TILE); }
  };

  const OuterArgs& args;

  // The largest groups come first, so that the blocks end at about the same time.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(Body body) const {
    const u32 down = (args.left.width + BAND_ROWS - 1) / BAND_ROWS;
    const u32 across = (args.right.width + PANELS * TILE - 1) / (PANELS * TILE);
    for (u32 index = blockIdx.x; index < args.groups * down * across; index += gridDim.x) {
      const u32 group = args.by_size[index / (down * across)];
      const int row = index / across % down * BAND_ROWS;
      const int column = index % across * PANELS * TILE;
      body(Piece{group, row, column, args.offsets[group], args.offsets[group + 1]});
    }
  }

  // The sources of the rows that this thread copies in a step.
  struct Rows {
    u32 left[4];
    u32 right[4];
  };

  __device__ __forceinline__ Rows rows_of(const Piece& piece, int step) const {
    Rows rows;
    each<4>([&](int pass) {
      const int row = piece.first + step * TILE + copied_row(pass);
      rows.left[pass] = row < piece.end ? args.left.source_of(row) : NO_ROW;
      rows.right[pass] = row < piece.end ? args.right.source_of(row) : NO_ROW;
    });
    return rows;
  }

  __device__ __forceinline__ void feed_piece(CopyRing& ring, const Piece& piece) const {
    const Source left{args.left.values, u32(args.left.width), args.left.width};
    const Source right{args.right.values, u32(args.right.width), args.right.width};
    Rows next_rows = rows_of(piece, 0);
    for (int step = 0; step < piece.steps(); ++step) {
      // The tokens are read a step ahead, so that no copy waits for them.
      const Rows rows = next_rows;
      next_rows = rows_of(piece, step + 1);
      ring.fill([&](u32 slot) {
        each<MULTIPLYING_GROUPS>([&](int group) {
          gather_tile(slot + group * TILE_BYTES, left, piece.row + group * TILE,
                      [&](int pass) { return rows.left[pass]; });
        });
        each<PANELS>([&](int panel) {
          gather_tile(slot + LEFT_BYTES + panel * TILE_BYTES, right, piece.column + panel * TILE,
                      [&](int pass) { return rows.right[pass]; });
        });
      });
    }
  }

  __device__ __forceinline__ void run() const {
    const auto feed = [&](CopyRing& ring) {
      for_each_piece([&](const Piece& piece) { feed_piece(ring, piece); });
    };
    const auto consume = [&](CopyRing& ring, u32 group, u32 staging) {
      const int rows = args.left.width;
      const int columns = args.right.width;
      Sums sums[PANELS] = {};
      for_each_piece([&](const Piece& piece) {
        multiply<T, MN_MAJOR, MN_MAJOR>(sums, ring, group, uniform(piece.steps()));
        const int row = piece.row + group * TILE;
        T* first = static_cast<T*>(args.out) + (u64(piece.group) * rows + row) * columns;
        each<PANELS>([&](int n) {
          const int column = piece.column + n * TILE;
          store_panel(Panel<T>::round(sums[n].values), staging,
                      {first + column, columns, rows - row, columns - column});
        });
      });
    };
    run_roles<PANELS>(args.slots, feed, consume);
  }
};

// The tiles across a piece. Without Hopper's way to move registers between warpgroups, fewer fit.
// The narrow kernels are for the thin factors of adapters.
#ifdef HOPPER
constexpr int WIDE = 4;
#else
constexpr int WIDE = 2;
#endif
constexpr int NARROW = 1;

#define GROUPED(name, T, Args, Work, ...)                             \
  KERNEL(name##_##T, Args, (MULTIPLYING_GROUPS + 1) * WARPGROUP, 1) { \
    Work<T, __VA_ARGS__>{args}.run();                                 \
  }
#define BOTH(name, ...)           \
  GROUPED(name, f16, __VA_ARGS__) \
  GROUPED(name, bf16, __VA_ARGS__)

BOTH(forward_wide, ProductArgs, Product, K_MAJOR, WIDE, PLAIN)
BOTH(forward_narrow, ProductArgs, Product, K_MAJOR, NARROW, PLAIN)
BOTH(backward_wide, ProductArgs, Product, MN_MAJOR, WIDE, PLAIN)
BOTH(backward_narrow, ProductArgs, Product, MN_MAJOR, NARROW, PLAIN)
BOTH(swiglu_wide, ProductArgs, Product, K_MAJOR, WIDE, SWIGLU)
BOTH(geglu_wide, ProductArgs, Product, K_MAJOR, WIDE, GEGLU)
BOTH(outer_wide, OuterArgs, OuterProducts, WIDE)
BOTH(outer_narrow, OuterArgs, OuterProducts, NARROW)
#endif
