// The products on wgmma and TMA, for sm_90a. product.cuh has the operation and its edges.
//
// Tiles   128 rows by 256, 192, 128 or 64 columns, 64 deep, in as many stages as fit beside one staged tile. Blocks are
//         persistent.
// Roles   Two warpgroups multiply 64 rows each. In the third, one thread loads and three warps finish the tile before,
//         so the tensor cores never wait for an epilogue. All warps finish a block's last tile.
// Pairs   Two blocks, one above the other, form a cluster. Each loads half of their common w tile for both.
#include "hopper.cuh"
#include "product.cuh"

constexpr int ROWS = 128, DEPTH = 64, PAIR = 2, BUFFER_BYTES = 224 * 1024;
constexpr int MULTIPLIERS = 256, FINISHERS = 96, THREADS = MULTIPLIERS + FINISHERS + 32;

// x is loaded in one box of ROWS x 64, and w in boxes of 64 x 64.
constexpr int BOX = 64, BOX_BYTES = BOX * BOX * 2;

struct Terms {
  TensorMap x[MAX_TERMS], w[MAX_TERMS];
  int steps[MAX_TERMS];  // zero for an unused term
};

DEVICE Barrier barrier(int index) { return {dynamic_shared() + BUFFER_BYTES + 8 * index}; }
DEVICE Barrier tile_staged() { return barrier(0); }
DEVICE Barrier tile_finished() { return barrier(1); }

template <int COLS>
DEVICE Tile<ROWS, COLS> staged() {
  return {dynamic_shared() + BUFFER_BYTES - Tile<ROWS, COLS>::BYTES};
}

// A place in the ring of stages. The loader and the multipliers each walk it in the same order.
template <int COLS>
struct Ring {
  static constexpr int STAGE_BYTES = (ROWS + COLS) * DEPTH * 2;
  static constexpr int STAGES = (BUFFER_BYTES - Tile<ROWS, COLS>::BYTES) / STAGE_BYTES;
  uint32_t stage = 0, lap = 0;

  DEVICE uint32_t x() const { return dynamic_shared() + stage * STAGE_BYTES; }
  DEVICE uint32_t w() const { return x() + ROWS * DEPTH * 2; }
  DEVICE Barrier filled() const { return barrier(2 + 2 * stage); }
  DEVICE Barrier emptied() const { return barrier(3 + 2 * stage); }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
};

// The tiles of this block, in order.
template <int COLS>
struct Tiles {
  int down, across, count, band;

  DEVICE explicit Tiles(const Epilogue& e)
      : down(ceil_div(e.rows, PAIR * ROWS)),
        across(ceil_div(e.cols, COLS)),
        count(ceil_div(down * across - blockIdx.x / PAIR, gridDim.x / PAIR)),
        band(e.band) {}

  // The left column and the top row.
  DEVICE int2 operator[](int n) const {
    const int2 tile = tile_at((blockIdx.x + n * gridDim.x) / PAIR, band, down, across);
    return {tile.x * COLS, (tile.y * PAIR + int(blockIdx.x % PAIR)) * ROWS};
  }
};

template <int COLS, bool BACKWARD>
DEVICE void load_tiles(const Terms& terms, const Epilogue& e, const Tiles<COLS>& tiles) {
  Ring<COLS> ring;
  for (int n = 0; n < tiles.count; ++n) {
    const int2 tile = tiles[n];
    for (int term = 0; term < MAX_TERMS; ++term) {
      const bool transposed = BACKWARD && !(term == 0 && e.row_scales);
      for (int k = 0; k < terms.steps[term] * DEPTH; k += DEPTH, ring.advance()) {
        ring.emptied().wait(ring.lap ^ 1);
        ring.filled().arrive_expecting(ring.STAGE_BYTES);
        load_box(ring.x(), terms.x[term], tile.y, k, ring.filled());
        for (int box = blockIdx.x % PAIR; box < COLS / BOX; box += PAIR) {
          const int col = tile.x + box * BOX;
          multicast_box(ring.w() + box * BOX_BYTES, terms.w[term], transposed ? k : col, transposed ? col : k,
                        ring.filled(), (1 << PAIR) - 1);
        }
      }
    }
  }
}

// Takes `steps` stages from the ring and adds their products to `sum`, or starts it afresh.
template <class Element, bool TRANSPOSED, int COLS>
DEVICE void multiply_steps(float (&sum)[COLS / 2], Ring<COLS>& ring, int half, int steps, bool keep) {
  auto release = [&](Barrier emptied) {
    if (threadIdx.x % 128 < PAIR) emptied.arrive_in(threadIdx.x % 128);
  };
  if (steps <= 0) return;  // a loop that may not run makes CUDA 12 serialise the wgmmas
  Barrier previous{};
  pin(sum);
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.filled().wait(ring.lap);
    const Operand x(ring.x() + half * BOX_BYTES), w(ring.w(), TRANSPOSED ? BOX_BYTES : 0);
    begin_wgmmas();
    UNROLL for (int k = 0; k < DEPTH; k += 16) {
      wgmma<Element, COLS, TRANSPOSED>(sum, x.after(2 * k), w.after(TRANSPOSED ? 2 * BOX * k : 2 * k), keep + step + k);
    }
    commit_wgmmas();
    await_wgmmas<1>();
    if (step > 0) release(previous);
    previous = ring.emptied();
  }
  await_wgmmas<0>();
  pin(sum);
  release(previous);
}

template <int COLS, bool BACKWARD>
DEVICE void multiply_tiles(const Terms& terms, const Epilogue& e, const Tiles<COLS>& tiles, int half) {
  const bool integer = e.row_scales;
  int steps = integer ? 0 : terms.steps[0];
  UNROLL for (int term = 1; term < MAX_TERMS; ++term) steps += terms.steps[term];
  Ring<COLS> ring;
  float sum[1][COLS / 2] = {};  // left undefined, CUDA 12 serialises the wgmmas
  for (int n = 0; n < tiles.count; ++n) {
    if (integer) {
      const Scales<1, COLS> scales(e, tiles[n].y + 16 * warp(), tiles[n].x);
      multiply_steps<int8_t, false>(sum[0], ring, half, terms.steps[0], false);
      scales.apply(sum);
    }
    multiply_steps<bf16, BACKWARD>(sum[0], ring, half, steps, integer);
    if (n > 0) tile_finished().wait((n - 1) % 2);
    staged<COLS>().write(sum[0], 16 * warp(), 0);
    if (n + 1 < tiles.count) tile_staged().arrive();
  }
}

template <int COLS, bool BACKWARD>
DEVICE void finish_tiles(const Epilogue& e, const Tiles<COLS>& tiles, int worker) {
  for (int n = 0; n + 1 < tiles.count; ++n) {
    const int2 tile = tiles[n];
    tile_staged().wait(n % 2);
    finish<BACKWARD, FINISHERS>(e, staged<COLS>(), tile.y, tile.x, worker);
    tile_finished().arrive();
  }
  prefetch_extra<FINISHERS, ROWS, COLS>(e, tiles[tiles.count - 1].y, tiles[tiles.count - 1].x, worker);
}

template <int COLS, bool BACKWARD>
DEVICE void product(const Terms& terms, const Epilogue& e) {
  if (threadIdx.x < Ring<COLS>::STAGES) {
    const Ring<COLS> ring{threadIdx.x};
    ring.filled().init(1);
    ring.emptied().init(PAIR * MULTIPLIERS / 128);
  }
  if (threadIdx.x == 0) tile_staged().init(MULTIPLIERS), tile_finished().init(FINISHERS);
  sync_cluster();
  follow_earlier_kernel();
  const Tiles<COLS> tiles(e);
  // The shuffle tells the compiler that a warp's lanes agree, so descriptors can live in uniform registers.
  const int first_of_warp = __shfl_sync(WHOLE_WARP, threadIdx.x, 0);
  if (first_of_warp < MULTIPLIERS) {
    multiply_tiles<COLS, BACKWARD>(terms, e, tiles, first_of_warp / 128);
  } else if (first_of_warp < MULTIPLIERS + FINISHERS) {
    finish_tiles<COLS, BACKWARD>(e, tiles, threadIdx.x - MULTIPLIERS);
  } else if (lane() == 0) {
    load_tiles<COLS, BACKWARD>(terms, e, tiles);
  }
  __syncwarp();
  sync_cluster();  // the last tile is staged, and neither block will signal the other again
  finish<BACKWARD, THREADS>(e, staged<COLS>(), tiles[tiles.count - 1].y, tiles[tiles.count - 1].x, threadIdx.x);
}

#define PRODUCT(name, cols, backward)                                                                    \
  KERNEL(THREADS, 1)                                                                                     \
  __cluster_dims__(PAIR) name(const __grid_constant__ Terms terms, const __grid_constant__ Epilogue e) { \
    product<cols, backward>(terms, e);                                                                   \
  }
PRODUCT(hopper_256_forward, 256, false)
PRODUCT(hopper_256_backward, 256, true)
PRODUCT(hopper_192_forward, 192, false)
PRODUCT(hopper_192_backward, 192, true)
PRODUCT(hopper_128_forward, 128, false)
PRODUCT(hopper_128_backward, 128, true)
PRODUCT(hopper_64_forward, 64, false)
PRODUCT(hopper_64_backward, 64, true)
