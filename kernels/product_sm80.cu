// The products on mma.sync and cp.async: all of them on sm_80 and on cards newer than sm_90, and the adapters'
// gradients on every card. product.cuh has the operation and its edges.
//
// Wide    128x256x32 tiles, eight warps of 64x64, four stages (96 KiB shared).
// Narrow  64x64x64 tiles, four warps of 16x64, four stages (64 KiB shared).
// Outer   Narrow tiles of an adapter's gradient, with up to 16 blocks sharing the tokens of each.
// The sum is staged where the stages were, and all warps finish it.
#include "product.cuh"

constexpr int STAGES = 4;

template <int ROWS_, int COLS_, int DEPTH_, int STRIPS_>
struct Shape {
  static constexpr int ROWS = ROWS_, COLS = COLS_, DEPTH = DEPTH_, STRIPS = STRIPS_;
  static constexpr int WARPS_ACROSS = COLS / 64, THREADS = 32 * WARPS_ACROSS * ROWS / (16 * STRIPS);

  static DEVICE int warp_top() { return warp() / WARPS_ACROSS * 16 * STRIPS; }
  static DEVICE int warp_left() { return warp() % WARPS_ACROSS * 64; }
};
using Wide = Shape<128, 256, 32, 4>;
using Narrow = Shape<64, 64, 64, 1>;

// One stage of the pipeline. An operand that is TRANSPOSED has its depth running down the rows.
template <class S, bool X_TRANSPOSED, bool W_TRANSPOSED>
struct Stage {
  Tile<X_TRANSPOSED ? S::DEPTH : S::ROWS, X_TRANSPOSED ? S::ROWS : S::DEPTH> x;
  Tile<W_TRANSPOSED ? S::DEPTH : S::COLS, W_TRANSPOSED ? S::COLS : S::DEPTH> w;

  DEVICE explicit Stage(uint32_t step)
      : x{dynamic_shared() + step % STAGES * (S::ROWS + S::COLS) * S::DEPTH * 2}, w{x.end()} {}

  DEVICE void fill(const View<const bf16>& xs, const View<const bf16>& ws, int top, int left, int k) const {
    x.template fill<S::THREADS>(xs, X_TRANSPOSED ? k : top, X_TRANSPOSED ? top : k);
    w.template fill<S::THREADS>(ws, W_TRANSPOSED ? k : left, W_TRANSPOSED ? left : k);
  }

  DEVICE void read(Fragment (&a)[S::STRIPS], Fragment (&b)[4], int k) const {
    UNROLL for (int i = 0; i < S::STRIPS; ++i) a[i] = x.template left<X_TRANSPOSED>(S::warp_top() + 16 * i, k);
    UNROLL for (int j = 0; j < 4; ++j) b[j] = w.template right<W_TRANSPOSED>(S::warp_left() + 16 * j, k);
  }
};

// Runs `steps` stages through the tensor cores, and leaves them free. `fill(stage)` starts the next one's copies, or
// zeros past the end, and `advance()` follows it. Only the latter may branch, so that copies issue between the mmas.
// Fragments are read one slice ahead, across the barrier too, so that mma never waits for ldmatrix.
template <class Element, class S, class StageType, class Fill, class Advance>
DEVICE void multiply(float (&sum)[S::STRIPS][32], int steps, Fill fill, Advance advance) {
  constexpr int SLICES = S::DEPTH / 16;
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) fill(StageType(step)), commit_copies(), advance();
  await_copies<STAGES - 2>();
  Fragment a[2][S::STRIPS], b[2][4];
  StageType(0).read(a[0], b[0], 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, advance()) {
    UNROLL for (int slice = 0; slice < SLICES; ++slice) {
      const int now = slice % 2, next = (slice + 1) % SLICES;
      if (next == 0) await_copies<STAGES - 2>();
      StageType(step + (next == 0)).read(a[1 - now], b[1 - now], 16 * next);
      if (slice == 0) fill(StageType(step + STAGES - 1)), commit_copies();
      UNROLL for (int i = 0; i < S::STRIPS; ++i) {
        UNROLL for (int j = 0; j < 4; ++j) mma<Element>(sum[i] + 8 * j, a[now][i], b[now][j]);
      }
    }
  }
  await_copies<0>();
}

struct Terms {
  View<const bf16> x[MAX_TERMS], w[MAX_TERMS];  // unused terms are empty
};

// Adds the terms from `term` up to `end`.
template <class Element, class S, bool TRANSPOSED>
DEVICE void multiply_terms(float (&sum)[S::STRIPS][32], const Terms& terms, int term, int end, int top, int left) {
  int steps = 0, k = 0;
  for (int i = term; i < end; ++i) steps += ceil_div(terms.x[i].cols, S::DEPTH);
  if (steps == 0) return;
  View<const bf16> x = terms.x[term], w = terms.w[term];
  auto advance = [&] {
    k += S::DEPTH;
    if (k >= x.cols && term + 1 < end) k = 0, ++term, x = terms.x[term], w = terms.w[term];
  };
  auto fill = [&](const auto& stage) { stage.fill(x, w, top, left, k); };
  multiply<Element, S, Stage<S, false, TRANSPOSED>>(sum, steps, fill, advance);
}

template <class S, bool BACKWARD>
DEVICE void product(const Terms& terms, const Epilogue& e) {
  follow_earlier_kernel();
  const int2 tile = tile_at(blockIdx.x, e.band, ceil_div(e.rows, S::ROWS), ceil_div(e.cols, S::COLS));
  const int top = tile.y * S::ROWS, left = tile.x * S::COLS;
  prefetch_extra<S::THREADS, S::ROWS, S::COLS>(e, top, left, threadIdx.x);
  float sum[S::STRIPS][32] = {};
  if (e.row_scales) {
    multiply_terms<int8_t, S, false>(sum, terms, 0, 1, top, left);
    Scales<S::STRIPS, 64>(e, top + S::warp_top(), left + S::warp_left()).apply(sum);
  }
  multiply_terms<bf16, S, BACKWARD>(sum, terms, e.row_scales ? 1 : 0, MAX_TERMS, top, left);
  const Tile<S::ROWS, S::COLS> staged{dynamic_shared()};
  UNROLL for (int i = 0; i < S::STRIPS; ++i) staged.write(sum[i], S::warp_top() + 16 * i, S::warp_left());
  __syncthreads();
  finish<BACKWARD, S::THREADS>(e, staged, top, left, threadIdx.x);
}

#define PRODUCT(name, S, backward)                                                                   \
  KERNEL(S::THREADS) name(const __grid_constant__ Terms terms, const __grid_constant__ Epilogue e) { \
    product<S, backward>(terms, e);                                                                  \
  }
PRODUCT(wide_forward, Wide, false)
PRODUCT(wide_backward, Wide, true)
PRODUCT(narrow_forward, Narrow, false)
PRODUCT(narrow_backward, Narrow, true)

// gradient [P, Q] += x' y, for x [T, P] and y [T, Q]: an adapter's gradient.
//
// The output is small and T is long, so gridDim.z blocks share the tokens of each tile. Each leaves its sum in
// `partials`; the last to arrive adds them up in a fixed order. `arrivals` is zero before and after.
KERNEL(Narrow::THREADS)
accumulate_outer(View<float> gradient, View<const bf16> x, View<const bf16> y, float* partials, unsigned* arrivals) {
  follow_earlier_kernel();
  const int top = blockIdx.y * Narrow::ROWS, left = blockIdx.x * Narrow::COLS, shares = gridDim.z;
  const int steps = ceil_div(ceil_div(x.rows, Narrow::DEPTH), shares);
  int k = blockIdx.z * steps * Narrow::DEPTH;
  float sum[1][32] = {};
  x.rows = y.rows = min(x.rows, k + steps * Narrow::DEPTH);
  auto fill = [&](const auto& stage) { stage.fill(x, y, top, left, k); };
  multiply<bf16, Narrow, Stage<Narrow, true, true>>(sum, steps, fill, [&] { k += Narrow::DEPTH; });

  if (shares > 1) {
    const int tile = blockIdx.y * gridDim.x + blockIdx.x;
    auto partial = [&](int share, int i) {
      return partials + ((tile * shares + share) * 32 + i) * Narrow::THREADS + threadIdx.x;
    };
    UNROLL for (int i = 0; i < 32; ++i) * partial(blockIdx.z, i) = sum[0][i], sum[0][i] = 0;
    __threadfence();
    __syncthreads();
    const bool last = threadIdx.x == 0 && atomicInc(arrivals + tile, shares - 1) == shares - 1;
    __threadfence();
    if (!__syncthreads_or(last)) return;
    for (int share = 0; share < shares; ++share) {
      UNROLL for (int i = 0; i < 32; ++i) sum[0][i] += __ldcg(partial(share, i));
    }
  }
  UNROLL for (int i = 0; i < 32; i += 2) {
    const int row = top + Narrow::warp_top() + row_of(i), col = left + col_of(i);
    if (!gradient.has(row, col)) continue;
    float2& pair = *reinterpret_cast<float2*>(gradient.at(row, col));
    pair = {pair.x + sum[0][i], pair.y + sum[0][i + 1]};
  }
}
