// A row of bf16 to INT8: each run of 64 values is multiplied by a Hadamard matrix, and the row gets one scale.
//
// Four lanes hold a run, in two pieces of eight each. The tensor cores do the transform over four of the six bits of
// a value's place, straight from the loaded bits, and each lane does the other two. It is cheap enough to do twice:
// once for the row's peak and once to round, when the row comes from the cache.
#pragma once

#include "mma.cuh"

struct Quantised {
  View<int8_t> values;  // a multiple of 64 wide; absent if no copy is wanted
  float* scales;
};

// The 16x16 Hadamard matrix as a right operand.
DEVICE Fragment hadamard() {
  auto entry = [](int k, int n) { return __popc(k & n) % 2 ? -1.f : 1.f; };
  Fragment h;
  UNROLL for (int i = 0; i < 4; ++i) {
    const int k = i % 2 * 8 + lane() % 4 * 2, n = i / 2 * 8 + lane() / 4;
    h.r[i] = pack(entry(k, n), entry(k + 1, n));
  }
  return h;
}

// Where a value lies in its row. Eight lanes move the same half of two runs, so in shared memory a row is `swizzled`:
// its odd runs have their halves exchanged, and fall in the other banks.
DEVICE int place_of(int col, bool swizzled) { return swizzled ? col ^ (col / 2 & 32) : col; }

// Calls `work(col, v)` with this lane's part of each transformed run: v[0..8] from `col` on, v[8..16] from col + 32.
template <int WARPS, class Work>
DEVICE void for_each_run(const bf16* row, int cols, bool swizzled, Work work) {
  constexpr int AT_ONCE = 2, STRIDE = WARPS * 8 * 64;
  const Fragment h = hadamard();
  for (int first = warp() % WARPS * 8 * 64; first < cols; first += AT_ONCE * STRIDE) {
    const int col = first + lane() / 4 * 64 + lane() % 4 * 8;
    uint4 bits[2 * AT_ONCE];
    UNROLL for (int i = 0; i < 2 * AT_ONCE; ++i) {
      const int at = col + i / 2 * STRIDE + i % 2 * 32;
      bits[i] = at < cols ? load_bits(row + place_of(at, swizzled)) : uint4{};
    }
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      if (first + n * STRIDE >= cols) break;
      float v[16] = {};
      UNROLL for (int i = 2 * n; i < 2 * n + 2; ++i)
          mma(v + i % 2 * 8, {bits[i].x, bits[i].y, bits[i].z, bits[i].w}, h);
      UNROLL for (int bit = 2; bit <= 8; bit *= 4) {
        UNROLL for (int i = 0; i < 16; ++i) {
          if (i & bit) continue;
          const float a = v[i], b = v[i + bit];
          v[i] = a + b, v[i + bit] = a - b;
        }
      }
      work(col + n * STRIDE, v);
    }
  }
}

// Four values times `factor`, rounded to bytes. Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
DEVICE uint32_t round_four(const float* v, float factor) {
  auto bits = [&](int i) { return __float_as_uint(fmaf(v[i], factor, 12582912.f)); };
  return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40), 0x5410);
}

// Writes row `index` of `to`. It takes one warp, or a whole block of WARPS.
template <int WARPS>
DEVICE void quantise_row(const Quantised& to, int index, const bf16* row, int cols, bool swizzled = false) {
  float peak = 0;
  for_each_run<WARPS>(row, cols, swizzled, [&](int, const float* v) {
    UNROLL for (int i = 0; i < 16; ++i) peak = max_or_nan(peak, fabsf(v[i]));
  });
  if constexpr (WARPS > 1) {
    __shared__ float of_thread[WARPS][32];
    of_thread[warp()][lane()] = peak;
    __syncthreads();
    UNROLL for (int i = 0; i < WARPS; ++i) peak = max_or_nan(peak, of_thread[i][lane()]);
  }
  peak = max_lanes(peak, 32);
  // The 8 makes the transform a rotation. A row that is not finite gets such a scale, and so does all that reads it.
  if (threadIdx.x % (32 * WARPS) == 0) to.scales[index] = peak / (8 * 127);
  const float factor = 127 / fmaxf(peak, 1e-30f);
  for_each_run<WARPS>(row, cols, swizzled, [&](int col, const float* v) {
    if (col >= to.values.cols) return;
    UNROLL for (int i = 0; i < 16; i += 8) {
      *reinterpret_cast<uint2*>(to.values.at(index, col + 4 * i)) = {round_four(v + i, factor),
                                                                     round_four(v + i + 4, factor)};
    }
  });
}
