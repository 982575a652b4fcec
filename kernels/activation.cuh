// The MLP's activations and their gradients, for the products' epilogues and the row kernel of INT8.
#pragma once

#include "common.cuh"

// Gate and up columns alternate in runs of this many.
constexpr int GATE_RUN = 32;

// Where the gate of an output lies.
DEVICE int gate_column(int col) { return col / GATE_RUN * (2 * GATE_RUN) + col % GATE_RUN; }

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + exp2_fast(-LOG2_E * x)); }
DEVICE float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }

// Turns `d`, the gradient of silu(gate) * up, into that of gate, and returns that of up.
DEVICE Eight swiglu_backward(Eight& d, const Eight& gate, const Eight& up) {
  Eight d_up;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float s = sigmoid(gate[i]), silu = gate[i] * s;
    d_up[i] = d[i] * silu;
    d[i] *= up[i] * (s + silu * (1.f - s));
  }
  return d_up;
}

DEVICE void gelu_backward(Eight& d, const Eight& x) {
  UNROLL for (int i = 0; i < 8; ++i) d[i] *= normal_cdf(x[i]) + x[i] * 0.39894228f * __expf(-0.5f * x[i] * x[i]);
}
