// INT8 copies of activations and weights. quantise.cuh has the arithmetic.
//
// Tiles  A scale needs its whole row, so a warp takes a short row and a block a long one. The transpose goes by 32x32.
#include "activation.cuh"
#include "quantise.cuh"

constexpr int THREADS = 256, SIDE = 32;

// Short rows, a warp to each.
KERNEL(THREADS, 4) quantise_short(Quantised to, View<const bf16> x) {
  follow_earlier_kernel();
  const int row = blockIdx.x * (THREADS / 32) + warp();
  if (row < x.rows) quantise_row<1>(to, row, x.at(row), x.cols);
}

// Long rows, a block to each, so that the rows in flight fit in the cache. The last come first: they are the ones
// that the product before has just written.
KERNEL(THREADS, 4) quantise_long(Quantised to, View<const bf16> x) {
  follow_earlier_kernel();
  const int row = x.rows - 1 - blockIdx.x;
  quantise_row<THREADS / 32>(to, row, x.at(row), x.cols);
}

// Quantises the gradient of an activation's `input`, from that of its output. A block takes a row, which goes through
// `d_input` if that is wanted too, and else only through shared memory. As an epilogue, it would cross memory twice
// more.
KERNEL(THREADS, 4)
quantise_gradient(Quantised to, View<bf16> d_input, View<const bf16> input, View<const bf16> d_output) {
  constexpr int AT_ONCE = 3;
  follow_earlier_kernel();
  const int row = input.rows - 1 - blockIdx.x;
  const bool gated = input.cols > d_output.cols, is_shared = !d_input.data;
  bf16* gradient = is_shared ? static_cast<bf16*>(__cvta_shared_to_generic(dynamic_shared())) : d_input.at(row);
  auto keep = [&](int col, const Eight& v) { store(gradient + place_of(col, is_shared), v); };
  auto once = [](const bf16* from) { return __ldcs(reinterpret_cast<const uint4*>(from)); };
  for (int first = threadIdx.x * 8; first < d_output.cols; first += AT_ONCE * THREADS * 8) {
    uint4 above[AT_ONCE], x[AT_ONCE], up[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int col = first + i * THREADS * 8;
      if (col >= d_output.cols) break;
      above[i] = once(d_output.at(row, col));
      x[i] = once(input.at(row, gated ? gate_column(col) : col));
      if (gated) up[i] = once(input.at(row, gate_column(col) + GATE_RUN));
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int col = first + i * THREADS * 8;
      if (col >= d_output.cols) break;
      Eight d = widen(above[i]);
      if (gated) {
        keep(gate_column(col) + GATE_RUN, swiglu_backward(d, widen(x[i]), widen(up[i])));
      } else {
        gelu_backward(d, widen(x[i]));
      }
      keep(gated ? gate_column(col) : col, d);
    }
  }
  __syncthreads();
  quantise_row<THREADS / 32>(to, row, gradient, input.cols, is_shared);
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
