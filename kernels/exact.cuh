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

// Rows top..top+64 of x [M, K] times columns left..left+64 of w, which is [N, K] or, TRANSPOSED, [K, N].
template <bool W_TRANSPOSED>
DEVICE Patch multiply_exactly(const View<const float>& x, const View<const float>& w, int top, int left) {
  auto value = [](const View<const float>& of, int row, int col) { return of.has(row, col) ? *of.at(row, col) : 0.f; };
  // Each step's values are fetched while the step before is multiplied.
  constexpr int PASSES = SIDE * DEPTH / THREADS;
  float of_x[PASSES], of_w[PASSES];
  auto fetch = [&](int k) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int i = pass * THREADS + threadIdx.x;
      of_x[pass] = value(x, top + i / DEPTH, k + i % DEPTH);
      of_w[pass] = W_TRANSPOSED ? value(w, k + i / SIDE, left + i % SIDE) : value(w, left + i / DEPTH, k + i % DEPTH);
    }
  };
  Patch sum{};
  fetch(0);
  for (int k = 0; k < x.cols; k += DEPTH) {
    __syncthreads();
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int i = pass * THREADS + threadIdx.x;
      xs[i % DEPTH][i / DEPTH] = of_x[pass];
      (W_TRANSPOSED ? ws[i / SIDE][i % SIDE] : ws[i % DEPTH][i / DEPTH]) = of_w[pass];
    }
    if (k + DEPTH < x.cols) fetch(k + DEPTH);
    __syncthreads();
#pragma unroll 8
    for (int depth = 0; depth < DEPTH; ++depth) {
      const Eight v = as_floats(load_bits(&xs[depth][Patch::row(0)]), load_bits(&ws[depth][Patch::col(0)]));
      UNROLL for (int i = 0; i < 16; ++i) sum.at[i / 4][i % 4] += v[i / 4] * v[4 + i % 4];
    }
  }
  return sum;
}
