// INT8 copies of activations and weights. quantise.cuh has the arithmetic.
#include "quantise.cuh"

constexpr int THREADS = 256, SIDE = 32;

// Short rows, a warp to each.
KERNEL(THREADS) quantise_short(Quantised to, View<const bf16> x) {
  follow_earlier_kernel();
  const int row = blockIdx.x * (THREADS / 32) + warp();
  if (row < x.rows) quantise_row<1>(to, row, x.at(row), x.cols);
}

// Long rows, a block to each, so that the rows in flight fit in the cache. The last come first: they are the ones
// that the product before has just written.
KERNEL(THREADS) quantise_long(Quantised to, View<const bf16> x) {
  follow_earlier_kernel();
  const int row = x.rows - 1 - blockIdx.x;
  quantise_row<THREADS / 32>(to, row, x.at(row), x.cols);
}

// Grid: (row tiles, column tiles) of 32x32. INT8 tensor cores cannot read weights transposed, as backward would.
KERNEL(THREADS) transpose(View<bf16> out, View<const bf16> x) {
  follow_earlier_kernel();
  __shared__ bf16 tile[SIDE][SIDE + 2];
  const int top = blockIdx.x * SIDE, left = blockIdx.y * SIDE;
  for (int i = warp(); i < SIDE; i += THREADS / 32) {
    if (x.has(top + i, left + lane())) tile[i][lane()] = *x.at(top + i, left + lane());
  }
  __syncthreads();
  for (int i = warp(); i < SIDE; i += THREADS / 32) {
    if (out.has(left + i, top + lane())) *out.at(left + i, top + lane()) = tile[lane()][i];
  }
}
