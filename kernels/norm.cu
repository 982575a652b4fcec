// RMSNorm and LayerNorm, forward and backward, over whole rows or over each head of q and k.
//
// A warp takes a row and passes over it two or three times; only the first reaches beyond L1. Backward works the
// mean and variance out again, so forward saves nothing. The weights are frozen and get no gradient.
// Where an INT8 product reads the output next, the same warp quantises it.
#include "quantise.cuh"

constexpr int THREADS = 128;

struct Norm {
  const float *weight, *bias;  // the bias is optional
  float epsilon;
  int centred;  // LayerNorm subtracts the mean; RMSNorm does not
};

DEVICE int warp_row() { return blockIdx.x * (THREADS / 32) + warp(); }

template <class Work>
DEVICE void for_each_eight(int cols, Work work) {
#pragma unroll 4
  for (int col = lane() * 8; col < cols; col += 32 * 8) work(col);
}

DEVICE float mean_of(const bf16* row, int cols, const Norm& norm) {
  if (!norm.centred) return 0;
  float sum = 0;
  for_each_eight(cols, [&](int col) {
    const Eight v = load(row + col);
    UNROLL for (int i = 0; i < 8; ++i) sum += v[i];
  });
  return sum_lanes(sum) / cols;
}

DEVICE Eight minus(Eight v, float mean) {
  UNROLL for (int i = 0; i < 8; ++i) v[i] -= mean;
  return v;
}

DEVICE Eight times(Eight v, const Eight& weight) {
  UNROLL for (int i = 0; i < 8; ++i) v[i] *= weight[i];
  return v;
}

DEVICE void quantise_own_row(const Quantised& copy, const View<bf16>& of) {
  __syncwarp();
  if (copy.values.data) quantise_row<1>(copy, warp_row(), of.at(warp_row()), of.cols);
}

KERNEL(THREADS) normalise(View<bf16> y, View<const bf16> x, Norm norm, Quantised copy) {
  follow_earlier_kernel();
  const int row = warp_row();
  if (row >= x.rows) return;
  const float mean = mean_of(x.at(row), x.cols, norm);
  float squares = 0;
  for_each_eight(x.cols, [&](int col) {
    const Eight v = minus(load(x.at(row, col)), mean);
    squares += dot(v, v);
  });
  const float scale = rsqrtf(sum_lanes(squares) / x.cols + norm.epsilon);
  for_each_eight(x.cols, [&](int col) {
    Eight v = times(minus(load(x.at(row, col)), mean), load(norm.weight + col));
    UNROLL for (int i = 0; i < 8; ++i) v[i] *= scale;
    if (norm.bias) add(v, load(norm.bias + col));
    store(y.at(row, col), v);
  });
  quantise_own_row(copy, y);
}

// With c = x - mean and g = weight d_y: d_x = scale (g - mean(g) - c scale^2 mean(g c)) + residual, which is optional.
KERNEL(THREADS)
normalise_backward(View<bf16> d_x, View<const bf16> d_y, View<const bf16> x, View<const bf16> residual, Norm norm,
                   Quantised copy) {
  follow_earlier_kernel();
  const int row = warp_row();
  if (row >= x.rows) return;
  const float mean = mean_of(x.at(row), x.cols, norm);
  auto centred = [&](int col) { return minus(load(x.at(row, col)), mean); };
  auto weighted = [&](int col) { return times(load(d_y.at(row, col)), load(norm.weight + col)); };
  float squares = 0, along = 0, shift = 0;
  for_each_eight(x.cols, [&](int col) {
    const Eight c = centred(col), g = weighted(col);
    squares += dot(c, c);
    along += dot(g, c);
    UNROLL for (int i = 0; i < 8; ++i) shift += g[i];
  });
  const float scale = rsqrtf(sum_lanes(squares) / x.cols + norm.epsilon);
  along = sum_lanes(along) / x.cols * scale * scale;
  shift = norm.centred ? sum_lanes(shift) / x.cols : 0.f;
  for_each_eight(x.cols, [&](int col) {
    const Eight c = centred(col);
    Eight g = weighted(col);
    UNROLL for (int i = 0; i < 8; ++i) g[i] = scale * (g[i] - shift - c[i] * along);
    if (residual.data) add(g, load(residual.at(row, col)));
    store(d_x.at(row, col), g);
  });
  quantise_own_row(copy, d_x);
}

// The two kernels below give each head of q and k to head/8 neighbouring lanes; norm.weight has a value for each of
// their columns. The loops run to a multiple of the warp's width, because all lanes take part in the sums.

// y = x with each head of q and k put through RMSNorm and RoPE; v is copied.
KERNEL(THREADS) normalise_heads(View<bf16> y, View<const bf16> x, Norm norm, Rope rope) {
  follow_earlier_kernel();
  const int row = warp_row(), head = rope.table.cols;
  if (row >= x.rows) return;
  for (int col = lane() * 8; col - lane() * 8 < x.cols; col += 32 * 8) {
    Eight v = col < x.cols ? load(x.at(row, col)) : Eight{};
    const float scale = rsqrtf(sum_lanes(dot(v, v), head / 8) / head + norm.epsilon);
    if (col < rope.columns) {
      v = times(v, load(norm.weight + col));
      UNROLL for (int i = 0; i < 8; ++i) v[i] *= scale;
      rotate(v, load(rope.angles(row, col)));
    }
    if (col < x.cols) store(y.at(row, col), v);
  }
}

// In place on the q and k columns of `gradient`, which attention's backward pass has already turned back.
KERNEL(THREADS) normalise_heads_backward(View<bf16> gradient, View<const bf16> x, Norm norm, Rope rope) {
  follow_earlier_kernel();
  const int row = warp_row(), head = rope.table.cols;
  if (row >= x.rows) return;
  for (int col = lane() * 8; col - lane() * 8 < rope.columns; col += 32 * 8) {
    Eight v{}, g{};
    if (col < rope.columns) v = load(x.at(row, col)), g = times(load(gradient.at(row, col)), load(norm.weight + col));
    const float scale = rsqrtf(sum_lanes(dot(v, v), head / 8) / head + norm.epsilon);
    const float along = sum_lanes(dot(g, v), head / 8) / head * scale * scale;
    UNROLL for (int i = 0; i < 8; ++i) g[i] = scale * (g[i] - v[i] * along);
    if (col < rope.columns) store(gradient.at(row, col), g);
  }
}
