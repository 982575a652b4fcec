// Softmax cross-entropy over cosine similarities, and its gradient, without ever storing the scores.
//
// Shapes  B queries and C distinct documents, rows of width D in f32.
// Widths  The three kernels run once for each Matryoshka width, on views cut to it, and add their share to the outputs.
// Tiles   A block owns 64 queries or 64 documents, and walks the other side in tiles of 64. The gradient kernel
//         works each tile's scores out again, so memory is linear in the batch and no sum needs atomics.
#include "exact.cuh"

struct Loss {
  View<const float> queries, documents;
  View<const uint32_t> excluded;  // [B, C/32] bits: documents that are not this query's negatives
  const int* targets;             // [B]: each query's positive
  const float* log_counts;        // [C]: a negative weighs as often as the batch holds it
  float *losses, *log_sums;       // [B]
  float* units;                   // [B + C]: what brings each row to unit length
  View<float> d_queries, d_documents;
  float scale;  // 1 / temperature
  float share;  // 1 / the number of widths

  DEVICE float unit(int query, int document) const {
    return query < queries.rows && document < documents.rows ? units[query] * units[queries.rows + document] : 0.f;
  }

  DEVICE float logit(int query, int document, float cosine) const {
    if (query >= queries.rows || document >= documents.rows) return -INFINITY;
    if (document == targets[query]) return scale * cosine;
    return *excluded.at(query, document / 32) >> document % 32 & 1 ? -INFINITY : scale * cosine + log_counts[document];
  }
};

// Grid: queries, then documents.
KERNEL(THREADS) contrastive_loss_units(Loss loss) {
  follow_earlier_kernel();
  const int index = blockIdx.x, queries = loss.queries.rows;
  const float* row = index < queries ? loss.queries.at(index) : loss.documents.at(index - queries);
  float squares = 0;
  for (int col = threadIdx.x; col < loss.queries.cols; col += THREADS) squares += row[col] * row[col];
  squares = sum_block<THREADS>(squares);
  if (threadIdx.x == 0) loss.units[index] = 1.f / fmaxf(sqrtf(squares), 1e-12f);
}

// Grid: query tiles. Adds to losses and writes log_sums.
KERNEL(THREADS, 1) contrastive_loss(Loss loss) {
  follow_earlier_kernel();
  const int top = blockIdx.x * SIDE;
  float peak[4] = {-1e30f, -1e30f, -1e30f, -1e30f}, total[4] = {}, positive[4] = {};
  for (int left = 0; left < loss.documents.rows; left += SIDE) {
    const Patch dots = multiply_exactly<false>(loss.queries, loss.documents, top, left);
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const int query = top + Patch::row(i), document = left + Patch::col(j);
        const float logit = loss.logit(query, document, dots.at[i][j] * loss.unit(query, document));
        const float next = fmaxf(peak[i], logit);
        total[i] = total[i] * expf(peak[i] - next) + expf(logit - next);
        peak[i] = next;
        if (query < loss.queries.rows && document == loss.targets[query]) positive[i] = logit;
      }
    }
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const int query = top + Patch::row(i);
    const float highest = max_lanes(peak[i], 16);
    const float log_sum = highest + logf(sum_lanes(total[i] * expf(peak[i] - highest), 16));
    const float target = sum_lanes(positive[i], 16);
    if (query >= loss.queries.rows || Patch::col(0) != 0) continue;
    loss.log_sums[query] = log_sum;
    loss.losses[query] += loss.share * (log_sum - target);
  }
}

// Grid: query tiles, then document tiles. Adds to the gradients of the mean loss.
KERNEL(THREADS) contrastive_loss_backward(Loss loss) {
  follow_earlier_kernel();
  __shared__ float d_dots[SIDE * SIDE];
  const int query_tiles = ceil_div(loss.queries.rows, SIDE);
  const bool owns_queries = blockIdx.x < query_tiles;
  const View<const float> own = owns_queries ? loss.queries : loss.documents;
  const View<const float> other = owns_queries ? loss.documents : loss.queries;
  const View<float> gradient = owns_queries ? loss.d_queries : loss.d_documents;
  const int top = (owns_queries ? blockIdx.x : blockIdx.x - query_tiles) * SIDE;

  for (int first = 0; first < other.rows; first += SIDE) {
    // A cosine does not change along its own row, so that part of the gradient is taken away.
    float along[4] = {};
    multiply_exactly<false>(own, other, top, first).for_each([&](int row, int col, float dot) {
      const int query = owns_queries ? top + row : first + col, document = owns_queries ? first + col : top + row;
      const float unit = loss.unit(query, document);
      float d_logit = 0;
      if (query < loss.queries.rows) {
        d_logit = expf(loss.logit(query, document, dot * unit) - loss.log_sums[query]);
        d_logit -= document == loss.targets[query];
      }
      const float d_dot = d_logit * unit * (loss.scale * loss.share / loss.queries.rows);
      d_dots[row * SIDE + col] = d_dot;
      along[row % 4] += d_dot * dot;
    });
    UNROLL for (int i = 0; i < 4; ++i) {
      const float unit = loss.units[(owns_queries ? 0 : loss.queries.rows) + min(top + Patch::row(i), own.rows - 1)];
      along[i] = sum_lanes(along[i], 16) * unit * unit;
    }
    __syncthreads();
    const View<const float> weights{d_dots, SIDE, SIDE, SIDE};
    const View<const float> others = other.part(first, other.rows - first, 0, other.cols);
    for (int left = 0; left < own.cols; left += SIDE) {
      multiply_exactly<true>(weights, others, 0, left).for_each([&](int row, int col, float share) {
        if (!own.has(top + row, left + col)) return;
        *gradient.at(top + row, left + col) += share - along[row % 4] * *own.at(top + row, left + col);
      });
    }
  }
}
