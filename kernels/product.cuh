// out = epilogue(sum of x_i w_i): what the two product kernels share.
//
// Terms     Up to four pairs x [M, K_i] and w, summed in one f32 accumulator. A LoRA term is just one more, with
//           x = the adapter's narrow activations, so `out` is written once.
// Layouts   Forward, w is [N, K_i]. Backward reads the same weights as [K_i, N].
// Edges     Any M; N and K_i are multiples of 8. Loads fill with zeros and stores clip.
#pragma once

#include "mma.cuh"

constexpr int MAX_TERMS = 4;

// Gate and up columns alternate in runs of this many, which gives both halves of a pair to one thread.
constexpr int GATE_RUN = 32;

enum class Finish : int {
  LINEAR,           // out = scale * sum + bias + extra
  ROPE,             // out = rope(sum + bias)
  SWIGLU,           // extra = sum + bias, gate and up; out = silu(gate) * up, half as wide
  GELU,             // extra = sum + bias; out = gelu(extra)
  SWIGLU_GRADIENT,  // out, twice as wide = the gradient of gate and up, which are in extra
  GELU_GRADIENT,    // out = sum * gelu'(extra)
};

struct Epilogue {
  View<bf16> out, extra;  // `extra` is optional, except for the gradients
  Rope rope;
  const float* bias;  // [N], optional
  float scale;
  Finish finish;
  int rows, cols;  // M and N
};

// Which tile comes `index`th. Tiles go down bands of BAND rows, so that what one wave of blocks reads stays in L2.
template <int BAND>
DEVICE int2 tile_at(int index, int rows, int cols) {
  const int top = index / (BAND * cols) * BAND, height = min(BAND, rows - top), within = index % (BAND * cols);
  return {within / height, top + within % height};
}

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
DEVICE float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
DEVICE int gate_column(int col) { return col / GATE_RUN * (2 * GATE_RUN) + col % GATE_RUN; }

// What finishing eight columns reads from global memory.
struct Fetched {
  uint4 first, second;
};

template <Finish FINISH>
DEVICE Fetched fetch(const Epilogue& e, int row, int col) {
  if (row >= e.rows || col >= e.cols) return {};
  if (FINISH == Finish::ROPE && col < e.rope.columns) {
    const float* angles = e.rope.angles(row, col);
    return {load_bits(angles), load_bits(angles + 4)};
  }
  if (FINISH == Finish::SWIGLU_GRADIENT) {
    const bf16* gate = e.extra.at(row, gate_column(col));
    return {load_bits(gate), load_bits(gate + GATE_RUN)};
  }
  if (FINISH == Finish::GELU_GRADIENT || (FINISH == Finish::LINEAR && e.extra.data)) {
    return {load_bits(e.extra.at(row, col))};
  }
  return {};
}

// Finishes eight columns. For SWIGLU, `gate` is the run before, if this one holds up.
template <Finish FINISH>
DEVICE void finish_eight(const Epilogue& e, int row, int col, Eight v, const Eight& gate, const Fetched& fetched) {
  if constexpr (FINISH == Finish::SWIGLU || FINISH == Finish::GELU) {
    if (e.extra.data) store(e.extra.at(row, col), v);
  }
  if constexpr (FINISH == Finish::LINEAR) {
    add(v, widen(fetched.first));
  } else if constexpr (FINISH == Finish::ROPE) {
    if (col < e.rope.columns) rotate(v, as_floats(fetched.first, fetched.second), 1.f);
  } else if constexpr (FINISH == Finish::SWIGLU) {
    if (!(col & GATE_RUN)) return;
    UNROLL for (int i = 0; i < 8; ++i) v[i] *= gate[i] * sigmoid(gate[i]);
    col = col / (2 * GATE_RUN) * GATE_RUN + col % GATE_RUN;
  } else if constexpr (FINISH == Finish::GELU) {
    UNROLL for (int i = 0; i < 8; ++i) v[i] *= normal_cdf(v[i]);
  } else if constexpr (FINISH == Finish::SWIGLU_GRADIENT) {
    const Eight g = widen(fetched.first), up = widen(fetched.second);
    Eight d_up;
    UNROLL for (int i = 0; i < 8; ++i) {
      const float s = sigmoid(g[i]);
      d_up[i] = v[i] * g[i] * s;
      v[i] *= up[i] * s * (1.f + g[i] * (1.f - s));
    }
    col = gate_column(col);
    store(e.out.at(row, col + GATE_RUN), d_up);
  } else {
    const Eight x = widen(fetched.first);
    UNROLL for (int i = 0; i < 8; ++i) v[i] *= normal_cdf(x[i]) + x[i] * 0.39894228f * __expf(-0.5f * x[i] * x[i]);
  }
  store(e.out.at(row, col), v);
}

// Finishes one warp's 16 x COLS accumulator, 64 columns at a time: all their loads first, so that they overlap.
template <Finish FINISH, int COLS>
DEVICE void finish_as(const Epilogue& e, const float* sum, int top, int left) {
  UNROLL for (int slab = 0; slab < COLS; slab += 64) {
    const int row = top + lane() / 4, col = left + slab + lane() % 4 * 8;
    Fetched fetched[2][2];
    UNROLL for (int h = 0; h < 2; ++h) {
      UNROLL for (int run = 0; run < 2; ++run) fetched[h][run] = fetch<FINISH>(e, row + 8 * h, col + 32 * run);
    }
    UNROLL for (int h = 0; h < 2; ++h) {
      Eight v[2] = {regroup(sum + slab / 2, h), regroup(sum + slab / 2 + 16, h)};
      UNROLL for (int run = 0; run < 2; ++run) {
        if (row + 8 * h >= e.rows || col + 32 * run >= e.cols) continue;
        if (FINISH == Finish::LINEAR) {
          UNROLL for (int i = 0; i < 8; ++i) v[run][i] *= e.scale;
        }
        if (e.bias) add(v[run], load(e.bias + col + 32 * run));
        finish_eight<FINISH>(e, row + 8 * h, col + 32 * run, v[run], v[0], fetched[h][run]);
      }
    }
  }
}

// Finishes a warp's STRIPS accumulators of 16 x COLS, which lie one below the other.
template <bool BACKWARD, int STRIPS, int COLS>
DEVICE void finish(const Epilogue& e, const float (&sum)[STRIPS][COLS / 2], int top, int left) {
#define FINISH_IF(possible, kind)                                       \
  if constexpr (possible) {                                             \
    if (e.finish == kind) {                                             \
      UNROLL for (int strip = 0; strip < STRIPS; ++strip)               \
          finish_as<kind, COLS>(e, sum[strip], top + 16 * strip, left); \
      return;                                                           \
    }                                                                   \
  }
  FINISH_IF(true, Finish::LINEAR)
  FINISH_IF(!BACKWARD, Finish::ROPE)
  FINISH_IF(!BACKWARD, Finish::SWIGLU)
  FINISH_IF(!BACKWARD, Finish::GELU)
  FINISH_IF(BACKWARD, Finish::SWIGLU_GRADIENT)
  FINISH_IF(BACKWARD, Finish::GELU_GRADIENT)
#undef FINISH_IF
}

// Asks L2 for the part of `extra` that finishing one row of a tile will read, while the products still run.
template <int COLS>
DEVICE void prefetch_extra(const Epilogue& e, int row, int left) {
  if (e.finish == Finish::SWIGLU || e.finish == Finish::GELU || !e.extra.data) return;
  const int widening = e.finish == Finish::SWIGLU_GRADIENT ? 2 : 1;
  for (int col = left * widening; col < (left + COLS) * widening && e.extra.has(row, col); col += 64) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(e.extra.at(row, col)));
  }
}
