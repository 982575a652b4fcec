// A 64x64 product in plain f32, for what must not be rounded to bf16: scores, the loss and the merge.
//
// Each of 256 threads has a 4x4 patch. Sums run along the depth in order, so a score does not depend on its place.
#pragma once

#include "common.cuh"

constexpr int SIDE = 64, DEPTH = 32, THREADS = 256;

__shared__ __align__(16) float xs[DEPTH][SIDE + 4], ws[DEPTH][SIDE + 4];

struct Patch {
  float at[4][4];

  static DEVICE int row(int i) { return threadIdx.x / 16 * 4 + i; }
  static DEVICE int col(int j) { return threadIdx.x % 16 * 4 + j; }

  // Calls `work(row, col, value)` for each value, with its place in the tile.
  template <class Work>
  DEVICE void for_each(Work work) {
    UNROLL for (int i = 0; i < 4; ++i) { UNROLL for (int j = 0; j < 4; ++j) work(row(i), col(j), at[i][j]); }
  }
};

// One operand's values for a step: SIDE from `first` on, by DEPTH from `k` on. A TRANSPOSED one has its depth running
// down the rows. Else a warp reads four rows by eight, which are whole sectors and land in different banks.
template <bool TRANSPOSED>
struct Slab {
  static constexpr int PASSES = SIDE * DEPTH / THREADS;
  float values[PASSES];

  static DEVICE int2 place(int pass) {
    const int i = pass * THREADS + threadIdx.x;
    return TRANSPOSED ? int2{i % SIDE, i / SIDE} : int2{i / 128 * 4 + i / 8 % 4, i / 32 % 4 * 8 + i % 8};
  }

  DEVICE void fetch(const View<const float>& from, int first, int k) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int side = first + place(pass).x, depth = k + place(pass).y;
      const int row = TRANSPOSED ? depth : side, col = TRANSPOSED ? side : depth;
      values[pass] = from.has(row, col) ? *from.at(row, col) : 0.f;
    }
  }

  DEVICE void share(float (&to)[DEPTH][SIDE + 4]) const {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) to[place(pass).y][place(pass).x] = values[pass];
  }
};

// Rows top..top+64 of x [M, K] times columns left..left+64 of w [N, K]. Transposed, they are [K, M] and [K, N].
// Each step's values are fetched while the step before is multiplied.
template <bool X_TRANSPOSED, bool W_TRANSPOSED>
DEVICE Patch multiply_exactly(const View<const float>& x, const View<const float>& w, int top, int left) {
  const int end = X_TRANSPOSED ? x.rows : x.cols;
  Slab<X_TRANSPOSED> of_x;
  Slab<W_TRANSPOSED> of_w;
  auto fetch = [&](int k) { of_x.fetch(x, top, k), of_w.fetch(w, left, k); };
  Patch sum{};
  fetch(0);
  for (int k = 0; k < end; k += DEPTH) {
    __syncthreads();
    of_x.share(xs), of_w.share(ws);
    if (k + DEPTH < end) fetch(k + DEPTH);
    __syncthreads();
#pragma unroll 8
    for (int depth = 0; depth < DEPTH; ++depth) {
      const Eight v = as_floats(load_bits(&xs[depth][Patch::row(0)]), load_bits(&ws[depth][Patch::col(0)]));
      UNROLL for (int i = 0; i < 16; ++i) sum.at[i / 4][i % 4] += v[i / 4] * v[4 + i % 4];
    }
  }
  return sum;
}
