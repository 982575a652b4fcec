// out = epilogue(sum of x_i w_i): what the two product kernels share.
//
// Terms     Up to four pairs x [M, K_i] and w, summed in one f32 accumulator. A LoRA term is just one more, with
//           x = the adapter's narrow activations, so `out` is written once.
// Layouts   Forward, w is [N, K_i]. Backward reads the same weights as [K_i, N].
// INT8      The first term may be INT8, with w [N, K] in either direction. It is summed in integers and scaled before
//           the others are added. Its operands move like bf16 ones of half the depth.
// Epilogue  The sum is rounded to bf16 and staged in shared memory, from where any warps can finish it row by row.
// Edges     Any M; N and K_i are multiples of 8. Loads fill with zeros and stores clip.
#pragma once

#include "activation.cuh"
#include "mma.cuh"

constexpr int MAX_TERMS = 4;

enum class Finish : int {
  LINEAR,           // out = scale * sum + bias + extra + carry; carry = what rounding that loses
  ROPE,             // out = rope(sum + bias)
  SWIGLU,           // extra = sum + bias, gate and up; out = silu(gate) * up, half as wide
  GELU,             // extra = sum + bias; out = gelu(extra)
  SWIGLU_GRADIENT,  // out, twice as wide = the gradient of gate and up, which are in extra
  GELU_GRADIENT,    // out = sum * gelu'(extra)
};

struct Epilogue {
  View<bf16> out, extra;  // `extra` is optional, except for the gradients; for LINEAR it may be `out`
  View<bf16> carry;       // optional
  Rope rope;
  const float* bias;                     // [N], optional
  const float *row_scales, *col_scales;  // [M] and [N], if the first term is INT8
  float scale;
  Finish finish;
  int rows, cols;  // M and N
  int band;        // see tile_at
};

// Which tile comes `index`th. Tiles go down bands of rows, so that what one wave of blocks reads stays in L2.
DEVICE int2 tile_at(int index, int band, int rows, int cols) {
  const int top = index / (band * cols) * band, height = min(band, rows - top), within = index % (band * cols);
  return {within / height, top + within % height};
}

// The scales of an INT8 term for one warp's STRIPS accumulators of 16 x COLS. The lanes share out the columns.
template <int STRIPS, int COLS>
struct Scales {
  float rows[STRIPS][2];
  float2 cols[COLS / 64];

  DEVICE Scales(const Epilogue& e, int top, int left) {
    UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
      rows[i / 2][i % 2] = e.row_scales[min(top + 8 * i + lane() / 4, e.rows - 1)];
    }
    UNROLL for (int i = 0; i < COLS / 64; ++i) {
      cols[i] = *reinterpret_cast<const float2*>(e.col_scales + min(left + 64 * i + 2 * lane(), e.cols - 2));
    }
  }

  // `sum` holds the bits of integers before, and floats after.
  DEVICE void apply(float (&sum)[STRIPS][COLS / 2]) const {
    UNROLL for (int j = 0; j < COLS / 8; ++j) {
      const int holder = j % 8 * 4 + lane() % 4;
      const float col[2] = {__shfl_sync(WHOLE_WARP, cols[j / 8].x, holder),
                            __shfl_sync(WHOLE_WARP, cols[j / 8].y, holder)};
      UNROLL for (int i = 0; i < 4 * STRIPS; ++i) {
        float& value = sum[i / 4][4 * j + i % 4];
        value = float(__float_as_int(value)) * rows[i / 4][i / 2 % 2] * col[i % 2];
      }
    }
  }
};

// What finishing eight columns reads from global memory.
struct Fetched {
  uint4 first, second;
};

template <Finish FINISH>
DEVICE Fetched fetch(const Epilogue& e, int row, int col) {
  if (FINISH == Finish::ROPE && col < e.rope.columns) {
    const float* angles = e.rope.angles(row, col);
    return {load_bits(angles), load_bits(angles + 4)};
  }
  if (FINISH == Finish::SWIGLU_GRADIENT) {
    const uint4* gate = reinterpret_cast<const uint4*>(e.extra.at(row, gate_column(col)));
    return {__ldcs(gate), __ldcs(gate + GATE_RUN / 8)};
  }
  if (FINISH == Finish::GELU_GRADIENT || (FINISH == Finish::LINEAR && e.extra.data)) {
    return {load_bits(e.extra.at(row, col)), e.carry.data ? load_bits(e.carry.at(row, col)) : uint4{}};
  }
  return {};
}

// The MLP's inner activations are larger than L2, and would only push the operands out of it.
DEVICE void store_past_cache(bf16* to, const Eight& v) { __stcs(reinterpret_cast<uint4*>(to), narrow(v)); }

// Finishes eight columns of the sum. For SWIGLU they are gate, and `up` holds their partners.
template <Finish FINISH>
DEVICE void finish_eight(const Epilogue& e, int row, int col, Eight v, const Eight& up, const Fetched& fetched) {
  if constexpr (FINISH == Finish::LINEAR) {
    add(v, widen(fetched.first));
    if (e.carry.data) {
      add(v, widen(fetched.second));
      Eight lost = widen(narrow(v));
      UNROLL for (int i = 0; i < 8; ++i) lost[i] = v[i] - lost[i];
      store(e.carry.at(row, col), lost);
    }
    return store(e.out.at(row, col), v);
  } else if constexpr (FINISH == Finish::ROPE) {
    if (col < e.rope.columns) rotate(v, as_floats(fetched.first, fetched.second));
    return store(e.out.at(row, col), v);
  } else if constexpr (FINISH == Finish::SWIGLU) {
    if (e.extra.data) store_past_cache(e.extra.at(row, col), v), store_past_cache(e.extra.at(row, col + GATE_RUN), up);
    UNROLL for (int i = 0; i < 8; ++i) v[i] = up[i] * (v[i] * sigmoid(v[i]));
    col = col / (2 * GATE_RUN) * GATE_RUN + col % GATE_RUN;
  } else if constexpr (FINISH == Finish::GELU) {
    if (e.extra.data) store_past_cache(e.extra.at(row, col), v);
    UNROLL for (int i = 0; i < 8; ++i) v[i] *= normal_cdf(v[i]);
  } else if constexpr (FINISH == Finish::SWIGLU_GRADIENT) {
    col = gate_column(col);
    store_past_cache(e.out.at(row, col + GATE_RUN), swiglu_backward(v, widen(fetched.first), widen(fetched.second)));
  } else {
    gelu_backward(v, widen(fetched.first));
  }
  store_past_cache(e.out.at(row, col), v);
}

// Each of WORKERS threads keeps to eight columns of the staged tile, and fetches for several rows at a time.
template <Finish FINISH, int WORKERS, int ROWS, int COLS>
DEVICE void finish_as(const Epilogue& e, Tile<ROWS, COLS> staged, int top, int left, int worker) {
  constexpr bool PAIRED = FINISH == Finish::SWIGLU;
  constexpr int ACROSS = COLS / (PAIRED ? 16 : 8), DOWN = WORKERS / ACROSS, AT_ONCE = 4;
  static_assert(WORKERS % ACROSS == 0);
  const int own = PAIRED ? gate_column(worker % ACROSS * 8) : worker % ACROSS * 8, col = left + own;
  const int rows = min(ROWS, e.rows - top);
  if (col >= e.cols) return;
  const Eight bias[2] = {e.bias ? load(e.bias + col) : Eight{},
                         e.bias && PAIRED ? load(e.bias + col + GATE_RUN) : Eight{}};
  // Gates fill half of the banks, so every other four threads read their ups first.
  const bool swapped = PAIRED && worker / 4 % 2;
  auto sum = [&](int row, int half) {
    const uint4 first = staged.bits(row, own + swapped * GATE_RUN);
    const uint4 second = PAIRED ? staged.bits(row, own + !swapped * GATE_RUN) : first;
    Eight v = widen(half == swapped ? first : second);
    UNROLL for (int i = 0; i < 8; ++i) {
      if (FINISH == Finish::LINEAR) v[i] *= e.scale;
      if (FINISH < Finish::SWIGLU_GRADIENT) v[i] += bias[half][i];
    }
    return v;
  };
  // Rows past the end fetch the last one again, which keeps branches from parting the loads.
  Fetched now[AT_ONCE], next[AT_ONCE];
  auto fetch_from = [&](int first) {
    UNROLL for (int i = 0; i < AT_ONCE; ++i) next[i] = fetch<FINISH>(e, top + min(first + i * DOWN, rows - 1), col);
  };
  if (worker / ACROSS < rows) fetch_from(worker / ACROSS);
#pragma unroll 1
  for (int first = worker / ACROSS; first < rows; first += AT_ONCE * DOWN) {
    UNROLL for (int i = 0; i < AT_ONCE; ++i) now[i] = next[i];
    if (first + AT_ONCE * DOWN < rows) fetch_from(first + AT_ONCE * DOWN);
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int row = first + i * DOWN;
      if (row < rows) finish_eight<FINISH>(e, top + row, col, sum(row, 0), PAIRED ? sum(row, 1) : Eight{}, now[i]);
    }
  }
}

template <bool BACKWARD, int WORKERS, int ROWS, int COLS>
DEVICE void finish(const Epilogue& e, Tile<ROWS, COLS> staged, int top, int left, int worker) {
#define FINISH_IF(possible, kind)                                                        \
  if constexpr (possible) {                                                              \
    if (e.finish == kind) return finish_as<kind, WORKERS>(e, staged, top, left, worker); \
  }
  FINISH_IF(true, Finish::LINEAR)
  FINISH_IF(!BACKWARD, Finish::ROPE)
  FINISH_IF(!BACKWARD, Finish::SWIGLU)
  FINISH_IF(!BACKWARD, Finish::GELU)
  FINISH_IF(BACKWARD, Finish::SWIGLU_GRADIENT)
  FINISH_IF(BACKWARD, Finish::GELU_GRADIENT)
#undef FINISH_IF
}

// Asks L2 for the part of `extra` that finishing a tile will read.
template <int WORKERS, int ROWS, int COLS>
DEVICE void prefetch_extra(const Epilogue& e, int top, int left, int worker) {
  if (e.finish == Finish::SWIGLU || e.finish == Finish::GELU || !e.extra.data) return;
  const int widening = e.finish == Finish::SWIGLU_GRADIENT ? 2 : 1;
  for (int i = worker; i < ROWS * COLS / 64; i += WORKERS) {
    const int row = top + i / (COLS / 64), col = (left + i % (COLS / 64) * 64) * widening;
    for (int line = 0; line < widening && e.extra.has(row, col + 64 * line); ++line) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(e.extra.at(row, col + 64 * line)));
    }
  }
}
