// Moving whole rows: the embedding look-up, picking each text's pooled token, and pooling. A block takes a row.
#include "common.cuh"

constexpr int THREADS = 128;

// out[i] = table[index[i]], added to what is there if `accumulate`.
KERNEL(THREADS) gather(View<bf16> out, View<const bf16> table, const int* index, int accumulate) {
  follow_earlier_kernel();
  for (int col = threadIdx.x * 8; col < out.cols; col += THREADS * 8) {
    Eight v = load(table.at(index[blockIdx.x], col));
    if (accumulate) add(v, load(out.at(blockIdx.x, col)));
    store(out.at(blockIdx.x, col), v);
  }
}

// out[index[i]] = rows[i]: the backward pass of gather, for distinct indices and a zeroed `out`.
KERNEL(THREADS) scatter(View<bf16> out, View<const bf16> rows, const int* index) {
  follow_earlier_kernel();
  for (int col = threadIdx.x * 8; col < out.cols; col += THREADS * 8) {
    store(out.at(index[blockIdx.x], col), load(rows.at(blockIdx.x, col)));
  }
}

// vectors[i] = the sum of rows starts[i] to starts[i + 1] of x, scaled to unit length by scales[i].
KERNEL(THREADS) pool(View<float> vectors, float* scales, View<const bf16> x, const int* starts) {
  follow_earlier_kernel();
  const int text = blockIdx.x;
  float squares = 0;
  for (int col = threadIdx.x; col < x.cols; col += THREADS) {
    float sum = 0;
    for (int row = starts[text]; row < starts[text + 1]; ++row) sum += __bfloat162float(*x.at(row, col));
    *vectors.at(text, col) = sum;
    squares += sum * sum;
  }
  const float scale = 1.f / fmaxf(sqrtf(sum_block<THREADS>(squares)), 1e-12f);
  for (int col = threadIdx.x; col < x.cols; col += THREADS) *vectors.at(text, col) *= scale;
  if (threadIdx.x == 0) scales[text] = scale;
}

// Every pooled row gets the part of d_vectors that lies across its vector.
KERNEL(THREADS)
pool_backward(View<bf16> d_x, View<const float> d_vectors, View<const float> vectors, const float* scales,
              const int* starts) {
  follow_earlier_kernel();
  const int text = blockIdx.x;
  float along = 0;
  for (int col = threadIdx.x; col < d_x.cols; col += THREADS)
    along += *vectors.at(text, col) * *d_vectors.at(text, col);
  along = sum_block<THREADS>(along);
  for (int col = threadIdx.x; col < d_x.cols; col += THREADS) {
    const bf16 gradient = __float2bfloat16((*d_vectors.at(text, col) - *vectors.at(text, col) * along) * scales[text]);
    for (int row = starts[text]; row < starts[text + 1]; ++row) *d_x.at(row, col) = gradient;
  }
}
