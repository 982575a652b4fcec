// The wide products on wgmma and TMA, for sm_90a. product.cuh has the operation and its edges.
//
// Tiles   128x256x64 in four stages, or 128x128x64 in six (192 KiB shared). Blocks are persistent.
// Roles   One thread of the first warpgroup loads; each of the other two multiplies and finishes 64 rows. The loader
//         runs ahead into the next tile while they finish.
// Pairs   Two blocks, one above the other, form a cluster. Each loads half of their common w tile for both.
#include "hopper.cuh"
#include "product.cuh"

constexpr int ROWS = 128, DEPTH = 64, PAIR = 2, CONSUMERS = 2, PIPELINE_BYTES = 192 * 1024;

// Every operand is loaded in boxes of 64 x 64.
constexpr int BOX = 64, BOX_BYTES = BOX * BOX * 2;

struct Terms {
  TensorMap x[MAX_TERMS], w[MAX_TERMS];
  int steps[MAX_TERMS];  // zero for an unused term
};

// A place in the ring of stages. The loader and the consumers each walk it in the same order.
template <int COLS>
struct Ring {
  static constexpr int STAGE_BYTES = (ROWS + COLS) * DEPTH * 2, STAGES = PIPELINE_BYTES / STAGE_BYTES;
  uint32_t stage = 0, lap = 0;

  DEVICE uint32_t x() const { return dynamic_shared() + stage * STAGE_BYTES; }
  DEVICE uint32_t w() const { return x() + ROWS * DEPTH * 2; }
  DEVICE Barrier filled() const { return {dynamic_shared() + PIPELINE_BYTES + 16 * stage}; }
  DEVICE Barrier emptied() const { return {filled().address + 8}; }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
};

// Calls `work(top, left)` for each tile of this block.
template <int COLS, class Work>
DEVICE void for_each_tile(const Epilogue& e, Work work) {
  const int rows = ceil_div(e.rows, PAIR * ROWS), cols = ceil_div(e.cols, COLS);
  for (int index = blockIdx.x / PAIR; index < rows * cols; index += gridDim.x / PAIR) {
    const int2 tile = tile_at<8>(index, rows, cols);
    work((tile.y * PAIR + blockIdx.x % PAIR) * ROWS, tile.x * COLS);
  }
}

template <int COLS, bool BACKWARD>
DEVICE void load_tiles(const Terms& terms, const Epilogue& e) {
  Ring<COLS> ring;
  for_each_tile<COLS>(e, [&](int top, int left) {
    for (int term = 0; term < MAX_TERMS; ++term) {
      for (int k = 0; k < terms.steps[term] * DEPTH; k += DEPTH, ring.advance()) {
        ring.emptied().wait(ring.lap ^ 1);
        ring.filled().arrive_expecting(ring.STAGE_BYTES);
        UNROLL for (int box = 0; box < ROWS / BOX; ++box) {
          load_box(ring.x() + box * BOX_BYTES, terms.x[term], top + box * BOX, k, ring.filled());
        }
        UNROLL for (int i = 0; i < COLS / BOX / PAIR; ++i) {
          const int box = i * PAIR + blockIdx.x % PAIR, n = left + box * BOX;
          multicast_box(ring.w() + box * BOX_BYTES, terms.w[term], BACKWARD ? k : n, BACKWARD ? n : k, ring.filled(),
                        (1 << PAIR) - 1);
        }
      }
    }
  });
}

template <int COLS, bool BACKWARD>
DEVICE void multiply_tiles(const Terms& terms, const Epilogue& e, int consumer) {
  const int thread = threadIdx.x % 128;
  int steps = 0;
  UNROLL for (int term = 0; term < MAX_TERMS; ++term) steps += terms.steps[term];
  auto release = [&](Barrier emptied) {
    if (thread < PAIR) emptied.arrive_in(thread);
  };
  Ring<COLS> ring;
  float sum[1][COLS / 2] = {};  // left undefined, CUDA 12 serialises the wgmmas
  for_each_tile<COLS>(e, [&](int top, int left) {
    top += consumer * BOX;
    prefetch_extra<COLS / 2>(e, top + thread / 2, left + thread % 2 * (COLS / 2));
    Barrier previous{};
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.filled().wait(ring.lap);
      begin_wgmmas();
      UNROLL for (int k = 0; k < DEPTH; k += 16) {
        const uint64_t w = BACKWARD ? describe(ring.w() + k * BOX * 2, BOX_BYTES) : describe(ring.w() + k * 2);
        wgmma<COLS, BACKWARD>(sum[0], describe(ring.x() + consumer * BOX_BYTES + k * 2), w, step + k);
      }
      commit_wgmmas();
      await_wgmmas<1>();
      if (step > 0) release(previous);
      previous = ring.emptied();
    }
    await_wgmmas<0>();
    pin(sum[0]);
    release(previous);
    finish<BACKWARD, 1, COLS>(e, sum, top + thread / 32 * 16, left);
  });
}

template <int COLS, bool BACKWARD>
DEVICE void product(const Terms& terms, const Epilogue& e) {
  if (threadIdx.x < Ring<COLS>::STAGES) {
    const Ring<COLS> ring{threadIdx.x};
    ring.filled().init(1);
    ring.emptied().init(PAIR * CONSUMERS);
  }
  sync_cluster();
  // The shuffle tells the compiler that a warp's lanes agree, so descriptors can live in uniform registers.
  const int warpgroup = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) load_tiles<COLS, BACKWARD>(terms, e);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_tiles<COLS, BACKWARD>(terms, e, warpgroup - 1);
  }
  sync_cluster();  // neither block may leave while the other can still signal its barriers
}

#define PRODUCT(name, cols, backward)                                                                    \
  KERNEL(128 * (1 + CONSUMERS), 1)                                                                       \
  __cluster_dims__(PAIR) name(const __grid_constant__ Terms terms, const __grid_constant__ Epilogue e) { \
    product<cols, backward>(terms, e);                                                                   \
  }
PRODUCT(hopper_256_forward, 256, false)
PRODUCT(hopper_256_backward, 256, true)
PRODUCT(hopper_128_forward, 128, false)
PRODUCT(hopper_128_backward, 128, true)
