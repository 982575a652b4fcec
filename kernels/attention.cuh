// Flash attention over packed texts, forward and backward, for either matrix core.
//
// Shapes  qkv [T, (heads + 2 kv_heads) D] holds q, then k, then v; out [T, heads D]; D is 32, 64 or 128.
//         log_sums and deltas are [heads, T].
// Queries The heads that share keys count as one list of queries, token by token. A tile of them then covers few
//         tokens, so little of it is lost to the causal mask or past the end of a short text.
// Tiles   A block takes 64 queries or keys of one text, 16 to a warp. Tiles count from their text's first token, so
//         a text's result does not depend on what it is packed with.
// Order   Backward is two kernels, one that owns queries and one that owns keys, so no sum needs atomics.
// Core    Has `await_tiles`; `scores`, for sum += x y'; `weigh`, for sum += weights y; `await`, after which their sums
//         may be read; and QUERY_STEP.
#pragma once

#include "mma.cuh"

constexpr int ROWS = 64, THREADS = 128;

struct Attention {
  View<const bf16> qkv;
  View<const int> spans;  // a row per 64 tokens: their text's first token, its length, and their place within it
  View<float> log_sums;
  int heads, kv_heads;
  int behind, ahead;  // token q sees keys q - behind to q + ahead
  float scale;
};

struct Gradients {
  View<bf16> d_qkv;
  View<const bf16> out, d_out;
  View<float> deltas;  // out . d_out, which the query kernel leaves for the key kernel
  Rope rope;
};

// The columns from `first` up to `end`, seen from this thread's place in an accumulator that starts at `left`.
struct Seen {
  uint32_t skipped, count;

  DEVICE Seen(int first, int end, int left) : skipped(first - left - col_of(0)), count(max(0, end - first)) {}
  DEVICE bool has(int i) const { return uint32_t(col_of(i) - col_of(0)) - skipped < count; }
};

// The text and the key-value head that this block works on. Each span has `parts` blocks for each such head.
template <int D>
struct Text {
  const Attention& a;
  int group, start, length, top, kv;
  uint32_t inverse;

  DEVICE Text(const Attention& a, int parts) : a(a), group(a.heads / a.kv_heads), inverse(0x7fffffffu / group + 1) {
    const int* span = a.spans.at(blockIdx.x / (parts * a.kv_heads));
    start = span[0], length = span[1], top = span[2] * parts + blockIdx.x % parts * ROWS;
    kv = blockIdx.x / parts % a.kv_heads;
  }

  DEVICE int queries() const { return length * group; }
  DEVICE int token(int query) const { return __umulhi(2 * query, inverse); }  // query / group
  DEVICE int head(int query) const { return kv * group + query - token(query) * group; }
  DEVICE int own_row(int h) const { return top + 16 * warp() + row_of(2 * h); }

  // The queries' rows of a matrix that starts with a column block for each head.
  template <class T>
  struct Queries {
    const Text& text;
    const View<T>& of;

    DEVICE bool has(int query, int) const { return query < text.queries(); }
    DEVICE T* at(int query, int col) const { return of.at(text.start + text.token(query), text.head(query) * D + col); }
  };

  template <class T>
  DEVICE Queries<T> queries(const View<T>& of) const {
    return {*this, of};
  }
  template <class T>
  DEVICE View<T> keys(const View<T>& of) const {
    return of.part(start, length, (a.heads + kv) * D, D);
  }
  template <class T>
  DEVICE View<T> values(const View<T>& of) const {
    return of.part(start, length, (a.heads + a.kv_heads + kv) * D, D);
  }
  DEVICE float& statistic(const View<float>& of, int query) const {
    query = min(query, queries() - 1);
    return *of.at(head(query), start + token(query));
  }

  // What a block of queries sees, and what one of its rows does.
  DEVICE int first_key() const { return max(0, token(top) - a.behind) / ROWS * ROWS; }
  DEVICE int key_end() const { return min(length, token(top + ROWS - 1) + a.ahead + 1); }
  DEVICE Seen keys_seen(int h, int left) const {
    return {token(own_row(h)) - a.behind, min(length, token(own_row(h)) + a.ahead + 1), left};
  }

  // The queries that see a key.
  DEVICE int first_query(int key) const { return max(0, key - a.ahead) * group; }
  DEVICE int query_end(int key) const { return min(length, key + a.behind + 1) * group; }

  DEVICE int position(const Rope& rope, int token) const {
    return rope.columns ? rope.positions[start + min(token, length - 1)] : 0;
  }

  // Stores the block's accumulators through `room`, so that whole rows leave together.
  template <class To>
  DEVICE void write(const To& to, const float (&sum)[D / 2], Tile<ROWS, D> room) const {
    constexpr int PIECES = D / 8;
    __syncthreads();
    room.write(sum, 16 * warp(), 0);
    __syncwarp();
    const int first = 16 * warp() + lane() / PIECES, col = lane() % PIECES * 8;
    uint4 bits[PIECES / 2];
    UNROLL for (int i = 0; i < PIECES / 2; ++i) bits[i] = room.bits(first + i * (32 / PIECES), col);
    UNROLL for (int i = 0; i < PIECES / 2; ++i) {
      const int row = top + first + i * (32 / PIECES);
      if (to.has(row, col)) *reinterpret_cast<uint4*>(to.at(row, col)) = bits[i];
    }
  }
};

// Undoes RoPE on the gradient of q or k.
template <int COUNT>
DEVICE void turn_back(float (&sum)[COUNT], const Rope& rope, const int (&positions)[2]) {
  if (!rope.columns) return;
  UNROLL for (int i = 0; i < COUNT; i += 2) {
    const float2 angle = *reinterpret_cast<const float2*>(rope.table.at(positions[i / 2 % 2], col_of(i)));
    turn(sum[i], sum[i + 1], angle.x, -angle.y);
  }
}

// An accumulator already has the order of a left operand.
DEVICE Fragment as_left_operand(const float* sum) {
  return {pack(sum[0], sum[1]), pack(sum[2], sum[3]), pack(sum[4], sum[5]), pack(sum[6], sum[7])};
}

// Grid: spans x heads. The values and the next keys load while the softmax is worked out.
template <class Core, int D>
DEVICE void forward(const Attention& a, const View<bf16>& out) {
  follow_earlier_kernel();
  const Text<D> text(a, a.heads / a.kv_heads);
  if (text.top >= text.queries()) return;
  const Tile<ROWS, D> q{dynamic_shared()}, k{q.end()}, v{k.end()};
  const int end = text.key_end();
  auto fill = [&](Tile<ROWS, D> tile, const View<const bf16>& from, int key) {
    if (key < end) tile.template fill<THREADS>(from, key, 0);
    commit_copies();
  };
  q.template fill<THREADS>(text.queries(a.qkv), text.top, 0);
  fill(k, text.keys(a.qkv), text.first_key());

  // `peak` starts finite, so that a row which sees nothing in its first tile gets weights of zero and not NaN.
  float sum[D / 2] = {}, peak[2] = {-1e30f, -1e30f}, total[2] = {};
  const float scale = a.scale * LOG2_E;
  for (int key = text.first_key(); key < end; key += ROWS) {
    if (key > text.first_key()) __syncthreads();
    fill(v, text.values(a.qkv), key);
    Core::template await_tiles<1>();
    float p[ROWS / 2] = {};
    Core::scores(p, q, k);
    Core::await(p);
    __syncthreads();
    fill(k, text.keys(a.qkv), key + ROWS);

    const Seen seen[2] = {text.keys_seen(0, key), text.keys_seen(1, key)};
    float next[2] = {-INFINITY, -INFINITY}, shrink[2];
    UNROLL for (int i = 0; i < ROWS / 2; ++i) {
      if (!seen[i / 2 % 2].has(i)) p[i] = -INFINITY;
      next[i / 2 % 2] = fmaxf(next[i / 2 % 2], p[i]);
    }
    UNROLL for (int h = 0; h < 2; ++h) {
      next[h] = fmaxf(peak[h], max_lanes(next[h], 4) * scale);
      shrink[h] = exp2_fast(peak[h] - next[h]);
      peak[h] = next[h];
      total[h] *= shrink[h];
    }
    UNROLL for (int i = 0; i < ROWS / 2; ++i) total[i / 2 % 2] += p[i] = exp2_fast(p[i] * scale - peak[i / 2 % 2]);
    UNROLL for (int i = 0; i < D / 2; ++i) sum[i] *= shrink[i / 2 % 2];
    Core::template await_tiles<1>();
    Core::weigh(sum, p, v);
    Core::await(sum);
  }

  UNROLL for (int h = 0; h < 2; ++h) {
    total[h] = sum_lanes(total[h], 4);
    if (text.own_row(h) < text.queries() && lane() % 4 == 0) {
      text.statistic(a.log_sums, text.own_row(h)) = (peak[h] + log2f(total[h])) / LOG2_E;
    }
    total[h] = __fdividef(1.f, total[h]);
  }
  UNROLL for (int i = 0; i < D / 2; ++i) sum[i] *= total[i / 2 % 2];
  text.write(text.queries(out), sum, q);
}

// Grid: spans x heads. Overwrites the q columns of d_qkv.
template <class Core, int D>
DEVICE void backward_queries(const Attention& a, const Gradients& g) {
  follow_earlier_kernel();
  const Text<D> text(a, a.heads / a.kv_heads);
  if (text.top >= text.queries()) return;
  const Tile<ROWS, D> q{dynamic_shared()}, d_out{q.end()}, k{d_out.end()}, v{k.end()};
  auto fill_keys = [&](int key) {
    k.template fill<THREADS>(text.keys(a.qkv), key, 0);
    v.template fill<THREADS>(text.values(a.qkv), key, 0);
    commit_copies();
  };
  d_out.template fill<THREADS>(text.queries(g.d_out), text.top, 0);
  commit_copies();
  q.template fill<THREADS>(text.queries(a.qkv), text.top, 0);
  fill_keys(text.first_key());

  float log_sum[2], delta[2] = {};
  int positions[2];
  uint4 out[2][D / 32];
  UNROLL for (int h = 0; h < 2; ++h) {
    const bf16* row = text.queries(g.out).at(min(text.own_row(h), text.queries() - 1), lane() % 4 * 8);
    UNROLL for (int i = 0; i < D / 32; ++i) out[h][i] = load_bits(row + 32 * i);
    log_sum[h] = text.statistic(a.log_sums, text.own_row(h)) * LOG2_E;
    positions[h] = text.position(g.rope, text.token(text.own_row(h)));
  }
  await_copies<1>();
  UNROLL for (int h = 0; h < 2; ++h) {
    UNROLL for (int i = 0; i < D / 32; ++i) {
      delta[h] += dot(widen(out[h][i]), widen(d_out.bits(text.own_row(h) - text.top, 32 * i + lane() % 4 * 8)));
    }
    delta[h] = sum_lanes(delta[h], 4);
    if (text.own_row(h) < text.queries() && lane() % 4 == 0) text.statistic(g.deltas, text.own_row(h)) = delta[h];
    delta[h] *= a.scale;
  }

  float d_q[D / 2] = {};
  for (int key = text.first_key();;) {
    Core::template await_tiles<0>();
    float s[ROWS / 2] = {}, d_p[ROWS / 2] = {};
    Core::scores(s, q, k);
    Core::scores(d_p, d_out, v);
    Core::await(s, d_p);
    const Seen seen[2] = {text.keys_seen(0, key), text.keys_seen(1, key)};
    UNROLL for (int i = 0; i < ROWS / 2; ++i) {
      const int h = i / 2 % 2;
      const float p = exp2_fast(seen[h].has(i) ? s[i] * (a.scale * LOG2_E) - log_sum[h] : -INFINITY);
      s[i] = p * (d_p[i] * a.scale - delta[h]);
    }
    Core::weigh(d_q, s, k);
    Core::await(d_q);
    if ((key += ROWS) >= text.key_end()) break;
    __syncthreads();
    fill_keys(key);
  }
  turn_back(d_q, g.rope, positions);
  text.write(text.queries(g.d_qkv), d_q, q);
}

// Grid: spans x kv_heads. Overwrites the k and v columns of d_qkv. Scores are transposed here: a row is a key.
// The queries stream past through two buffers.
template <class Core, int D>
DEVICE void backward_keys(const Attention& a, const Gradients& g) {
  constexpr int STEP = Core::QUERY_STEP;
  using Queries = Tile<STEP, D>;
  __shared__ __align__(8) float statistics[2][2 * STEP];  // by buffer: the log sums, then the deltas
  follow_earlier_kernel();
  const Text<D> text(a, 1);
  const int end = text.query_end(text.top + ROWS - 1);
  const Tile<ROWS, D> k{dynamic_shared()}, v{k.end()};
  auto buffer = [&](int which) { return Queries{v.end() + which * 2 * Queries::BYTES}; };
  const bool has_delta = threadIdx.x / STEP % 2;
  float statistic;
  auto fill_queries = [&](int which, int query) {
    const Queries q = buffer(which), d_out{q.end()};
    q.template fill<THREADS>(text.queries(a.qkv), query, 0);
    d_out.template fill<THREADS>(text.queries(g.d_out), query, 0);
    commit_copies();
    const View<float> of = has_delta ? g.deltas : a.log_sums;
    statistic = text.statistic(of, query + threadIdx.x % STEP);
  };
  k.template fill<THREADS>(text.keys(a.qkv), text.top, 0);
  v.template fill<THREADS>(text.values(a.qkv), text.top, 0);
  fill_queries(0, text.first_query(text.top));

  float d_k[D / 2] = {}, d_v[D / 2] = {};
  for (int which = 0, query = text.first_query(text.top); query < end; which ^= 1, query += STEP) {
    if (threadIdx.x < 2 * STEP) statistics[which][threadIdx.x] = statistic * (has_delta ? a.scale : LOG2_E);
    Core::template await_tiles<0>();
    const Queries q = buffer(which), d_out{q.end()};
    float p[STEP / 2] = {}, d_s[STEP / 2] = {};
    Core::scores(p, k, q);
    Core::scores(d_s, v, d_out);
    if (query + STEP < end) fill_queries(which ^ 1, query + STEP);
    Core::await(p, d_s);
    auto seen_by = [&](int key) { return Seen(text.first_query(key), text.query_end(key), query); };
    const Seen seen[2] = {seen_by(text.own_row(0)), seen_by(text.own_row(1))};
    UNROLL for (int i = 0; i < STEP / 2; ++i) {
      const float log_sum = statistics[which][col_of(i)], delta = statistics[which][STEP + col_of(i)];
      p[i] = exp2_fast(seen[i / 2 % 2].has(i) ? p[i] * (a.scale * LOG2_E) - log_sum : -INFINITY);
      d_s[i] = p[i] * (d_s[i] * a.scale - delta);
    }
    Core::weigh(d_v, p, d_out);
    Core::weigh(d_k, d_s, q);
    Core::await(d_v, d_k);
  }
  const int positions[2] = {text.position(g.rope, text.own_row(0)), text.position(g.rope, text.own_row(1))};
  text.write(text.values(g.d_qkv), d_v, v);
  turn_back(d_k, g.rope, positions);
  text.write(text.keys(g.d_qkv), d_k, k);
}

// The last three arguments are the blocks of each kernel that a multiprocessor should have registers for.
#define ATTENTION(Core, D, of_forward, of_queries, of_keys)                                                        \
  KERNEL(THREADS, of_forward) attention_##D(Attention a, View<bf16> out) { forward<Core, D>(a, out); }             \
  KERNEL(THREADS, of_queries) attention_queries_##D(Attention a, Gradients g) { backward_queries<Core, D>(a, g); } \
  KERNEL(THREADS, of_keys) attention_keys_##D(Attention a, Gradients g) { backward_keys<Core, D>(a, g); }
