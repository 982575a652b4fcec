// Flash attention over packed texts, forward and backward, on mma.sync.
//
// Shapes  qkv [T, (heads + 2 kv_heads) D] holds q, then k, then v; out [T, heads D]; D is 32, 64 or 128.
//         log_sums and deltas are [heads, T].
// Tiles   A block takes 64 rows of one text and one head, 16 to a warp. Tiles count from their text's first token,
//         so a text's result does not depend on what it is packed with.
// Order   Backward is two kernels, one that owns queries and one that owns keys, so no sum needs atomics.
#include "mma.cuh"

constexpr int ROWS = 64, THREADS = 128;

struct Attention {
  View<const bf16> qkv;
  View<const int> spans;  // a row per block: the text's first token, its length, and the tile's first row within it
  View<float> log_sums;
  int heads, kv_heads;
  int behind, ahead;  // query q sees keys q - behind to q + ahead
  float scale;
};

// The text that this block works on.
template <int D>
struct Text {
  const Attention& a;
  int start, length, top;

  DEVICE explicit Text(const Attention& a)
      : a(a), start(*a.spans.at(blockIdx.x, 0)), length(*a.spans.at(blockIdx.x, 1)), top(*a.spans.at(blockIdx.x, 2)) {}

  template <class T>
  DEVICE View<T> head(const View<T>& of, int index) const {
    return of.part(start, length, index * D, D);
  }
  DEVICE int key_head(int kv) const { return a.heads + kv; }
  DEVICE int value_head(int kv) const { return a.heads + a.kv_heads + kv; }
  DEVICE int group() const { return a.heads / a.kv_heads; }

  DEVICE int warp_top() const { return top + 16 * warp(); }
  DEVICE bool sees(int q, int k) const { return max(q, k) < length && k >= q - a.behind && k <= q + a.ahead; }
  DEVICE int first_key() const { return max(0, top - a.behind) / ROWS * ROWS; }
  DEVICE int key_end() const { return min(length, top + ROWS + a.ahead); }

  // Stores this warp's 16 x D accumulator in head `index` of `to`, turning it back where RoPE turned it.
  DEVICE void write(const View<bf16>& to, int index, const float (&sum)[D / 2], const Rope& rope) const {
    UNROLL for (int i = 0; i < D / 2; i += 16) {
      UNROLL for (int h = 0; h < 2; ++h) {
        Eight v = regroup(sum + i, h);
        const int row = warp_top() + row_of(2 * h), col = index * D + 2 * i + lane() % 4 * 8;
        if (row >= length) continue;
        if (col < rope.columns) rotate(v, load(rope.angles(start + row, col)), -1.f);
        store(to.at(start + row, col), v);
      }
    }
  }
};

// sum [16, N] += this warp's rows of x times the transpose of y.
template <int N, int D>
DEVICE void multiply_transposed(float (&sum)[N / 2], Tile<ROWS, D> x, Tile<N, D> y) {
  UNROLL for (int k = 0; k < D; k += 16) {
    const Fragment a = x.template left<false>(16 * warp(), k);
    UNROLL for (int n = 0; n < N; n += 16) mma(sum + n / 2, a, y.template right<false>(n, k));
  }
}

// sum [16, D] += weights [16, N] times y. An accumulator already has the order of a left operand.
template <int N, int D>
DEVICE void multiply_weights(float (&sum)[D / 2], const float (&weights)[N / 2], Tile<N, D> y) {
  UNROLL for (int k = 0; k < N; k += 16) {
    Fragment a;
    UNROLL for (int i = 0; i < 4; ++i) a.r[i] = pack(weights[k / 2 + 2 * i], weights[k / 2 + 2 * i + 1]);
    UNROLL for (int n = 0; n < D; n += 16) mma(sum + n / 2, a, y.template right<true>(n, k));
  }
}

// Grid: (spans, heads). Values load while the scores are computed, and the next keys while the values are used.
template <int D>
DEVICE void forward(const Attention& a, const View<bf16>& out) {
  follow_earlier_kernel();
  const Text<D> text(a);
  const int head = blockIdx.y, kv = head / text.group();
  const bool active = text.warp_top() < text.length;
  const Tile<ROWS, D> q{dynamic_shared()}, k{q.end()}, v{k.end()};
  q.template fill<THREADS>(text.head(a.qkv, head), text.top, 0);
  k.template fill<THREADS>(text.head(a.qkv, text.key_head(kv)), text.first_key(), 0);
  commit_copies();

  // `peak` starts finite, so that a row which sees nothing in its first tile gets weights of zero and not NaN.
  float sum[D / 2] = {}, peak[2] = {-1e30f, -1e30f}, total[2] = {};
  for (int key = text.first_key(); key < text.key_end(); key += ROWS) {
    await_copies<0>();
    v.template fill<THREADS>(text.head(a.qkv, text.value_head(kv)), key, 0);
    commit_copies();
    float p[ROWS / 2] = {};
    if (active) multiply_transposed(p, q, k);
    await_copies<0>();
    if (key + ROWS < text.key_end()) k.template fill<THREADS>(text.head(a.qkv, text.key_head(kv)), key + ROWS, 0);
    commit_copies();
    if (!active) continue;

    float next[2] = {peak[0], peak[1]}, shrink[2];
    UNROLL for (int i = 0; i < ROWS / 2; ++i) {
      p[i] = text.sees(text.warp_top() + row_of(i), key + col_of(i)) ? p[i] * (a.scale * LOG2_E) : -INFINITY;
      next[i / 2 % 2] = fmaxf(next[i / 2 % 2], p[i]);
    }
    UNROLL for (int h = 0; h < 2; ++h) {
      next[h] = max_lanes(next[h], 4);
      shrink[h] = exp2f(peak[h] - next[h]);
      peak[h] = next[h];
      total[h] *= shrink[h];
    }
    UNROLL for (int i = 0; i < ROWS / 2; ++i) total[i / 2 % 2] += p[i] = exp2f(p[i] - peak[i / 2 % 2]);
    UNROLL for (int i = 0; i < D / 2; ++i) sum[i] *= shrink[i / 2 % 2];
    multiply_weights(sum, p, v);
  }

  UNROLL for (int h = 0; h < 2; ++h) {
    const int row = text.warp_top() + row_of(2 * h);
    total[h] = sum_lanes(total[h], 4);
    if (row < text.length && lane() % 4 == 0) {
      *a.log_sums.at(head, text.start + row) = (peak[h] + log2f(total[h])) / LOG2_E;
    }
    total[h] = 1.f / total[h];
  }
  UNROLL for (int i = 0; i < D / 2; ++i) sum[i] *= total[i / 2 % 2];
  text.write(out, head, sum, {});
}

struct Gradients {
  View<bf16> d_qkv;
  View<const bf16> out, d_out;
  View<float> deltas;  // out . d_out, which the query kernel leaves for the key kernel
  Rope rope;
};

// Grid: (spans, heads). Overwrites the q columns of d_qkv.
template <int D>
DEVICE void backward_queries(const Attention& a, const Gradients& g) {
  follow_earlier_kernel();
  const Text<D> text(a);
  const int head = blockIdx.y, kv = head / text.group();
  const Tile<ROWS, D> q{dynamic_shared()}, d_out{q.end()}, k{d_out.end()}, v{k.end()};
  auto fill_keys = [&](int key) {
    k.template fill<THREADS>(text.head(a.qkv, text.key_head(kv)), key, 0);
    v.template fill<THREADS>(text.head(a.qkv, text.value_head(kv)), key, 0);
    commit_copies();
  };
  q.template fill<THREADS>(text.head(a.qkv, head), text.top, 0);
  d_out.template fill<THREADS>(text.head(g.d_out, head), text.top, 0);
  fill_keys(text.first_key());

  float log_sum[2], delta[2] = {};
  UNROLL for (int h = 0; h < 2; ++h) {
    const int row = text.warp_top() + row_of(2 * h), token = text.start + min(row, text.length - 1);
    UNROLL for (int i = 0; i < D; i += 32) {
      const int col = head * D + i + lane() % 4 * 8;
      delta[h] += dot(load(g.out.at(token, col)), load(g.d_out.at(token, col)));
    }
    delta[h] = sum_lanes(delta[h], 4);
    log_sum[h] = *a.log_sums.at(head, token);
    if (row < text.length && lane() % 4 == 0) *g.deltas.at(head, token) = delta[h];
  }

  float d_q[D / 2] = {};
  for (int key = text.first_key(); key < text.key_end(); key += ROWS) {
    await_copies<0>();
    if (text.warp_top() < text.length) {
      float s[ROWS / 2] = {}, d_p[ROWS / 2] = {};
      multiply_transposed(s, q, k);
      multiply_transposed(d_p, d_out, v);
      UNROLL for (int i = 0; i < ROWS / 2; ++i) {
        const bool seen = text.sees(text.warp_top() + row_of(i), key + col_of(i));
        const float p = seen ? __expf(s[i] * a.scale - log_sum[i / 2 % 2]) : 0.f;
        s[i] = p * (d_p[i] - delta[i / 2 % 2]) * a.scale;
      }
      multiply_weights(d_q, s, k);
    }
    __syncthreads();
    if (key + ROWS < text.key_end()) fill_keys(key + ROWS);
  }
  text.write(g.d_qkv, head, d_q, g.rope);
}

// Grid: (spans, kv_heads). Overwrites the k and v columns of d_qkv. Scores are transposed here: a row is a key.
// The queries of all heads in the group stream past, 32 at a time, through two buffers.
template <int D>
DEVICE void backward_keys(const Attention& a, const Gradients& g) {
  follow_earlier_kernel();
  constexpr int STEP = 32;
  using Queries = Tile<STEP, D>;
  const Text<D> text(a);
  const int kv = blockIdx.y, first = max(0, text.top - a.ahead), end = min(text.length, text.top + ROWS + a.behind);
  const int last_head = (kv + 1) * text.group() - 1;
  const Tile<ROWS, D> k{dynamic_shared()}, v{k.end()};
  auto buffer = [&](int which) { return Queries{v.end() + which * 2 * Queries::BYTES}; };
  auto fill_queries = [&](int which, int head, int query) {
    const Queries q = buffer(which), d_out{q.end()};
    q.template fill<THREADS>(text.head(a.qkv, head), query, 0);
    d_out.template fill<THREADS>(text.head(g.d_out, head), query, 0);
    commit_copies();
  };
  int next_head = kv * text.group(), next_query = first;
  k.template fill<THREADS>(text.head(a.qkv, text.key_head(kv)), text.top, 0);
  v.template fill<THREADS>(text.head(a.qkv, text.value_head(kv)), text.top, 0);
  fill_queries(0, next_head, next_query);

  float d_k[D / 2] = {}, d_v[D / 2] = {};
  for (int which = 0; next_head <= last_head; which ^= 1) {
    const int head = next_head, query = next_query;
    next_query += STEP;
    if (next_query >= end) next_query = first, ++next_head;
    await_copies<0>();
    if (next_head <= last_head) fill_queries(which ^ 1, next_head, next_query);
    if (text.warp_top() >= min(text.length, query + STEP + a.ahead)) continue;
    // Each lane loads the statistics of one query, and hands them round when they are needed.
    const int token = text.start + min(query + lane(), text.length - 1);
    const float log_sum = *a.log_sums.at(head, token), delta = *g.deltas.at(head, token);
    const Queries q = buffer(which), d_out{q.end()};
    float p[STEP / 2] = {}, d_s[STEP / 2] = {};
    multiply_transposed(p, k, q);
    UNROLL for (int i = 0; i < STEP / 2; ++i) {
      const float exponent = p[i] * a.scale - __shfl_sync(WHOLE_WARP, log_sum, col_of(i));
      p[i] = text.sees(query + col_of(i), text.warp_top() + row_of(i)) ? __expf(exponent) : 0.f;
    }
    multiply_weights(d_v, p, d_out);
    multiply_transposed(d_s, v, d_out);
    UNROLL for (int i = 0; i < STEP / 2; ++i) {
      d_s[i] = p[i] * (d_s[i] - __shfl_sync(WHOLE_WARP, delta, col_of(i))) * a.scale;
    }
    multiply_weights(d_k, d_s, q);
  }
  text.write(g.d_qkv, text.key_head(kv), d_k, g.rope);
  text.write(g.d_qkv, text.value_head(kv), d_v, {});
}

#define ATTENTION(D)                                                                             \
  KERNEL(THREADS) attention_##D(Attention a, View<bf16> out) { forward<D>(a, out); }             \
  KERNEL(THREADS) attention_queries_##D(Attention a, Gradients g) { backward_queries<D>(a, g); } \
  KERNEL(THREADS) attention_keys_##D(Attention a, Gradients g) { backward_keys<D>(a, g); }
ATTENTION(32)
ATTENTION(64)
ATTENTION(128)
