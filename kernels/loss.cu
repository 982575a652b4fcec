// Softmax cross-entropy over cosine similarities, and its gradient.
//
// Shapes  B queries and C distinct documents, rows of width D in f32.
// Order   For each Matryoshka width, on views cut to it: `begin`; for each run of queries, `similarities` from
//         exact.cu, the loss and its `backward`; then `end`. They add that width's share to the outputs. Only one
//         run's scores are stored, so memory is linear in the batch.
// Tiles   A warp takes a row, except in `backward`, where a block takes 64x64 of a gradient. No sum needs atomics.
#include "exact.cuh"

struct Loss {
  View<const float> queries, documents;
  View<const uint32_t> excluded;  // [B, C/32] bits: documents that are not this query's negatives
  const int* targets;             // [B]: each query's positive
  const float* log_counts;        // [C]: a negative weighs as often as the batch holds it
  float* losses;                  // [B]
  float* units;                   // [B + C]: what brings each row to unit length
  float* alongs;                  // [B + C]: each row's dot product with its gradient from the widths before
  View<float> d_queries, d_documents;
  float scale;  // 1 / temperature
  float share;  // 1 / the number of widths

  // Rows count through the queries and then the documents.
  DEVICE int rows() const { return queries.rows + documents.rows; }
  DEVICE const float* row(int i) const { return i < queries.rows ? queries.at(i) : documents.at(i - queries.rows); }
  DEVICE float* gradient(int i) const { return i < queries.rows ? d_queries.at(i) : d_documents.at(i - queries.rows); }
};

DEVICE int warp_row() { return blockIdx.x * (THREADS / 32) + warp(); }

template <class Work>
DEVICE void for_each_col(int cols, Work work) {
#pragma unroll 8
  for (int col = lane(); col < cols; col += 32) work(col);
}

DEVICE float dot_rows(const float* a, const float* b, int cols) {
  float sum = 0;
  for_each_col(cols, [&](int col) { sum += a[col] * b[col]; });
  return sum_lanes(sum);
}

KERNEL(THREADS) contrastive_loss_begin(Loss loss) {
  follow_earlier_kernel();
  const int i = warp_row(), cols = loss.queries.cols;
  if (i >= loss.rows()) return;
  const float squares = dot_rows(loss.row(i), loss.row(i), cols), along = dot_rows(loss.row(i), loss.gradient(i), cols);
  if (lane() == 0) loss.units[i] = 1.f / fmaxf(sqrtf(squares), 1e-12f), loss.alongs[i] = along;
}

// `scores` has the dot products of the queries from `first` on, and gets the mean loss's gradient in their place.
KERNEL(THREADS) contrastive_loss(Loss loss, View<float> scores, int first) {
  follow_earlier_kernel();
  if (warp_row() >= scores.rows) return;
  const int query = first + warp_row(), target = loss.targets[query];
  const float own = loss.scale * loss.units[query], *units = loss.units + loss.queries.rows;
  float* row = scores.at(warp_row());
  float peak = -INFINITY, positive = 0, total = 0;
  for_each_col(scores.cols, [&](int document) {
    const bool excluded = *loss.excluded.at(query, document / 32) >> lane() & 1;
    const float logit = own * units[document] * row[document], weight = loss.log_counts[document];
    if (document == target) positive = logit;
    row[document] = document == target ? logit : excluded ? -INFINITY : logit + weight;
    peak = fmaxf(peak, row[document]);
  });
  peak = max_lanes(peak, 32);
  for_each_col(scores.cols, [&](int document) { total += expf(row[document] - peak); });
  const float log_sum = peak + logf(sum_lanes(total)), factor = own * loss.share / loss.queries.rows;
  for_each_col(scores.cols, [&](int document) {
    row[document] = (expf(row[document] - log_sum) - (document == target)) * units[document] * factor;
  });
  if (lane() == target % 32) loss.losses[query] += loss.share * (log_sum - positive);
}

// Grid: (the run's query tiles and then the document tiles, column tiles).
KERNEL(THREADS) contrastive_loss_backward(Loss loss, View<const float> d_scores, int first) {
  follow_earlier_kernel();
  const int query_tiles = ceil_div(d_scores.rows, SIDE), left = blockIdx.y * SIDE, cols = loss.queries.cols;
  auto add_to = [&](const View<float>& gradient, int top, Patch patch) {
    patch.for_each([&](int row, int col, float value) {
      if (gradient.has(top + row, left + col)) *gradient.at(top + row, left + col) += value;
    });
  };
  if (blockIdx.x < query_tiles) {
    const int top = blockIdx.x * SIDE;
    add_to(loss.d_queries.part(first, d_scores.rows, 0, cols), top,
           multiply_exactly<false, true>(d_scores, loss.documents, top, left));
  } else {
    const int top = (blockIdx.x - query_tiles) * SIDE;
    add_to(loss.d_documents, top,
           multiply_exactly<true, true>(d_scores, loss.queries.part(first, d_scores.rows, 0, cols), top, left));
  }
}

// A cosine does not change along its own row, so that part of this width's gradient is taken away.
KERNEL(THREADS) contrastive_loss_end(Loss loss) {
  follow_earlier_kernel();
  const int i = warp_row(), cols = loss.queries.cols;
  if (i >= loss.rows()) return;
  const float* row = loss.row(i);
  float* gradient = loss.gradient(i);
  const float along = (dot_rows(row, gradient, cols) - loss.alongs[i]) * loss.units[i] * loss.units[i];
  for_each_col(cols, [&](int col) { gradient[col] -= along * row[col]; });
}
