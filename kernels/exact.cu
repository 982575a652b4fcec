// The two plain f32 products: search scores and the merge. Grid: (column tiles, row tiles) of 64x64.
#include "exact.cuh"

// scores [Q, D] = queries [Q, K] times the transpose of documents [D, K].
KERNEL(THREADS) similarities(View<float> scores, View<const float> queries, View<const float> documents) {
  follow_earlier_kernel();
  const int top = blockIdx.y * SIDE, left = blockIdx.x * SIDE;
  multiply_exactly<false, false>(queries, documents, top, left).for_each([&](int row, int col, float score) {
    if (scores.has(top + row, left + col)) *scores.at(top + row, left + col) = score;
  });
}

// merged [N, K] = weight + b [N, R] a [R, K], rounded once.
KERNEL(THREADS) merge(View<bf16> merged, View<const float> weight, View<const float> b, View<const float> a) {
  follow_earlier_kernel();
  const int top = blockIdx.y * SIDE, left = blockIdx.x * SIDE;
  multiply_exactly<false, true>(b, a, top, left).for_each([&](int row, int col, float change) {
    if (!merged.has(top + row, left + col)) return;
    *merged.at(top + row, left + col) = __float2bfloat16(*weight.at(top + row, left + col) + change);
  });
}
