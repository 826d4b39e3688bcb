// A block's part of attention, and the ring buffer through which it reads its operands.
//
// Each warpgroup owns 64 rows: queries, or with KEY_ROWS keys. The "other side" is then the keys,
// or the queries. The block walks over the span of the other side that any of its rows sees, a step
// at a time. A step loads two items, the operands FIRST and SECOND, each into a slot of the ring.
// The warpgroups share the items, which saves L2 bandwidth, but wait for each other only when the
// ring is empty. So one warpgroup's softmax overlaps another's products.
//
// Heads of up to 64 have too little work in a step to pay for that. Their blocks are SOLO: they
// have one warpgroup and a ring of two steps. A step's items arrive together, and one barrier of
// the block frees the items of the step before.
#pragma once
#include "attention/flash/copies.cuh"

constexpr int MAX_SLOTS = 8;
constexpr int MAX_WARPGROUPS = 4;

struct Barriers {
  Barrier own;
  Barrier full[MAX_SLOTS];
  Barrier empty[MAX_SLOTS];
  // The number of warps that are done with each slot.
  u32 finished[MAX_SLOTS];
};

// An item's number, the slot of the ring that holds it, and the phase of that slot's barriers.
struct Slot {
  int item;
  u32 index;
  u32 parity;
};

// Where a step is on the other side: its head and its first row.
struct Position {
  u32 head;
  int row;
};

// OWNED is the number of operands of which a warpgroup keeps its own rows in shared memory.
template <class Variant, bool KEY_ROWS, int OWNED, Operand FIRST, Operand SECOND>
struct Block {
  using T = typename Variant::T;
  static constexpr int PANELS = Variant::PANELS;
  static constexpr int HEIGHT = Variant::HEIGHT;
  static constexpr int STEP = HEIGHT * TILE;
  static constexpr bool SOLO = Variant::SOLO;
  // With KEY_ROWS each lane reads a slot's statistics itself, so each must report that it is done.
  // Otherwise only a warp's products read the slot, and one lane reports for the warp.
  static constexpr bool ALL_ARRIVE = KEY_ROWS;
  static constexpr u32 OWN_BYTES = PANELS * TILE_BYTES;
  static constexpr u32 SLOT_BYTES = HEIGHT * OWN_BYTES;
  static constexpr u32 STATS_BYTES = KEY_ROWS ? sizeof(TileStats) : 0;

  const AttentionArgs& args;
  Barriers& barriers;
  const u32 groups = SOLO ? 1 : blockDim.x / WARPGROUP;
  const u32 group = SOLO ? 0 : uniform(threadIdx.x / WARPGROUP);
  const u32 slots = SOLO ? 4 : args.slots;
  const int rows = KEY_ROWS ? args.visibility.keys : args.visibility.queries;
  // The heads that the block walks at each position. Keys walk all query heads that they serve, and
  // queries walk their one head of keys.
  const u32 served = KEY_ROWS ? args.heads / args.kv_heads : 1;
  u32 batch;
  u32 head;
  u32 first_other_head;
  // The first row of this warpgroup.
  int first;
  Padding padding;
  // The first position of the block's walk, and its number of steps.
  int start;
  int steps;
  // The positions that any row of this warpgroup sees.
  Span seen;
  // The address of shared memory. It holds the warpgroups' own tiles, the slots, their statistics,
  // and then each warp's part of a mask.
  u32 memory;
  Slot cursor = {};

  __device__ __forceinline__ Block(const AttentionArgs& args, Barriers& barriers)
      : args(args), barriers(barriers) {
    extern __shared__ uint4 shared[];
    memory = (u32(__cvta_generic_to_shared(shared)) + 1023) & ~1023u;
    if (threadIdx.x == 0) init_barriers();
    const int block_first = locate();
    first = block_first + group * TILE;
    __syncthreads();
    if (Copies::takes_part()) load_own(block_first);

    padding = args.visibility.padding_of(batch);
    const Span walked = span_of_rows(block_first, groups * TILE);
    seen = SOLO ? walked : span_of_rows(first, TILE);
    start = walked.start / TILE * TILE;
    steps = (walked.end - start + STEP - 1) / STEP * served;
    if (SOLO) {
      load_step(0);
    } else if (Copies::takes_part()) {
      for (int item = 0; item < min(2 * steps, int(slots)); ++item) load(item, item);
    }
    __syncwarp();
  }

  // The address of the warpgroup's first or second own operand: q and dout, or k and v. They have
  // arrived once `await_own` returns.
  __device__ __forceinline__ u32 own_tile(int which) const {
    return memory + (group * OWNED + which) * OWN_BYTES;
  }
  __device__ __forceinline__ u32 tile(u32 slot) const {
    return memory + groups * OWNED * OWN_BYTES + slot * SLOT_BYTES;
  }
  __device__ __forceinline__ u32 stats(u32 slot) const { return tile(slots) + slot * STATS_BYTES; }
  __device__ __forceinline__ u32 spare_memory() const { return stats(slots); }
  __device__ __forceinline__ void await_own() const { barriers.own.await(0); }

  // The index of a query's tile among the statistics of all queries.
  __device__ __forceinline__ u64 stats_tile(u32 head, int query) const {
    return u64(batch * args.heads + head) * tiles_of(args.visibility.queries) + u32(query) / TILE;
  }

  __device__ __forceinline__ Position position(u32 step) const {
    return {first_other_head + step % served, start + int(step / served) * STEP};
  }

  __device__ __forceinline__ bool sees(Position at) const {
    return SOLO || (at.row < seen.end && at.row + STEP > seen.start);
  }

  // The other side's positions that a row sees. This ignores the key mask's holes and, with
  // KEY_ROWS, its padding.
  __device__ __forceinline__ Span span_of(int row) const {
    return KEY_ROWS ? args.visibility.queries_of(batch, row)
                    : args.visibility.keys_of(batch, row).within(padding.usable);
  }

  // These wait for the first and the second item of the next step.
  __device__ __forceinline__ Slot take_first() { return take(true); }
  __device__ __forceinline__ Slot take_second() { return take(!SOLO); }

  // Every warp calls this for every item, once it has read it. The last warp to do so starts to
  // refill the slot.
  __device__ __forceinline__ void release(Slot slot) const {
    const int next = slot.item + slots;
    if (SOLO || next >= 2 * steps) return;
#ifdef HOPPER
    const u32 others = blockDim.x / WARP - 1;
    bool is_last = false;
    if (ALL_ARRIVE) barriers.empty[slot.index].arrive();
    __syncwarp();
    if (is_elected()) {
      if (!ALL_ARRIVE) barriers.empty[slot.index].arrive();
      is_last = atomicInc(&barriers.finished[slot.index], others) == others;
    }
    // A wait inside a branch that only one lane takes would cost the whole loop its uniform
    // registers.
    if (!__any_sync(ALL_LANES, is_last)) return;
    // The count only says which warp refills. The barrier orders the other warps' reads before the
    // copy.
    barriers.empty[slot.index].await(slot.parity);
    if (is_elected()) load(next, slot.index);
#else
    __syncthreads();
    load(next, slot.index);
#endif
  }

  // Releases the item before `slot`. A step's second item is released only in the next step, where
  // a running product hides the time that this takes.
  __device__ __forceinline__ void release_before(Slot slot) const {
    if (SOLO) {
      __syncthreads();
      load_step(slot.item / 2 + 1);
      return;
    }
    const bool wraps = slot.index == 0;
    if (slot.item > 0) {
      release({slot.item - 1, (wraps ? slots : slot.index) - 1, slot.parity ^ wraps});
    }
  }

  // Takes and releases the items of a step that only other warpgroups need.
  __device__ __forceinline__ void pass_over() {
    const Slot slot = take_first();
    release_before(slot);
    release(slot);
    take_second();
  }

  // Writes the warpgroup's rows of a result, staged through its own tile `which`.
  __device__ __forceinline__ void store(Sums (&sums)[PANELS], const float (&factors)[2], int which,
                                        const View& view) const {
    // A barrier whose number is not a constant would claim all sixteen, and fewer blocks would fit.
    each<MAX_WARPGROUPS>([&](int i) {
      if (group == i) asm volatile("bar.sync %0, %1;" : : "r"(1 + i), "n"(WARPGROUP) : "memory");
    });
    store_tiles(sums, factors, own_tile(which), view.at<T>(batch, head, first), view.stride,
                rows - first, args.size);
  }

 private:
  __device__ __forceinline__ Slot take(bool waits) {
    const Slot slot = cursor;
    if (waits) barriers.full[slot.index].await(slot.parity);
    const u32 item = slot.item + 1;
    const bool wraps = slot.index + 1 == slots;
    cursor = SOLO ? Slot{int(item), item % 4, item / 4 % 2}
                  : Slot{int(item), wraps ? 0 : slot.index + 1, slot.parity ^ wraps};
    return slot;
  }

  __device__ __forceinline__ void init_barriers() {
    barriers.own.init(Copies::THREADS);
    for (u32 slot = 0; slot < slots; ++slot) {
      barriers.full[slot].init(Copies::THREADS);
      if (!SOLO) {
        barriers.empty[slot].init(ALL_ARRIVE ? blockDim.x : blockDim.x / WARP);
        barriers.finished[slot] = 0;
      }
    }
#ifdef HOPPER
    fence_for_tma();
#endif
  }

  // Finds the block's batch and head, and returns its first row. Heads go in sections, so that the
  // heads in progress stay in L2. Within a section, the rows that have the most work under causal
  // attention start first.
  __device__ __forceinline__ int locate() {
    const u32 heads = KEY_ROWS ? args.kv_heads : args.heads;
    const u32 blocks = (tiles_of(rows) + groups - 1) / groups;
    const u32 earlier = blockIdx.x / blocks / args.section * args.section;
    const u32 within = blockIdx.x - earlier * blocks;
    const u32 members = min(args.section, args.batches * heads - earlier);
    const u32 matrix = earlier + within % members;
    const u32 rank = within / members;
    batch = uniform(args.first_batch + matrix / heads);
    head = uniform(matrix % heads);
    first_other_head = uniform(KEY_ROWS ? head * served : head / (args.heads / args.kv_heads));
    return uniform((KEY_ROWS ? rank : blocks - 1 - rank) * groups * TILE);
  }

  // The span of the other side that any of these rows sees, or {0, 0} if they see nothing.
  __device__ __forceinline__ Span span_of_rows(int first, int count) const {
    const Span own = Span{first, first + count}.within(KEY_ROWS ? padding.usable : Span{0, rows});
    Span span = {};
    if (own.start < own.end) span = {span_of(own.start).start, span_of(own.end - 1).end};
    if (span.start >= span.end) span = {};
    return {uniform(span.start), uniform(span.end)};
  }

  __device__ __forceinline__ void load_own(int block_first) const {
    const Copies copies(barriers.own, groups * OWNED * OWN_BYTES);
    const u32 input_head = KEY_ROWS ? head / args.kv_copies : head;
    for (u32 group = 0; group < groups; ++group) {
      each<OWNED * PANELS>([&](int i) {
        const Operand operand = i < PANELS ? (KEY_ROWS ? K : Q) : (KEY_ROWS ? V : DOUT);
        copies.tile<T>(memory + (group * OWNED * PANELS + i) * TILE_BYTES, args, operand, batch,
                       input_head, block_first + group * TILE, i % PANELS * TILE);
      });
    }
  }

  __device__ __forceinline__ void load(int item, u32 slot) const {
    const Operand operand = item % 2 ? SECOND : FIRST;
    copy_item(Copies(barriers.full[slot], SLOT_BYTES + (operand == Q ? STATS_BYTES : 0)), operand,
              position(u32(item) / 2), slot);
  }

  __device__ __forceinline__ void load_step(u32 step) const {
    if (int(step) >= steps || !Copies::takes_part()) return;
    const u32 slot = step % 2 * 2;
    const Copies copies(barriers.full[slot], 2 * SLOT_BYTES + STATS_BYTES);
    copy_item(copies, FIRST, position(step), slot);
    copy_item(copies, SECOND, position(step), slot + 1);
  }

  // Starts the copies of one item. A tile of queries comes with its statistics.
  __device__ __forceinline__ void copy_item(const Copies& copies, Operand operand, Position at,
                                            u32 slot) const {
    each<PANELS * HEIGHT>([&](int i) {
      copies.tile<T>(tile(slot) + i * TILE_BYTES, args, operand, batch, at.head,
                     at.row + i % HEIGHT * TILE, i / HEIGHT * TILE);
    });
    if (KEY_ROWS && operand == Q) {
      copies.bytes(stats(slot), args.row_stats + stats_tile(at.head, at.row), STATS_BYTES);
    }
  }
};
