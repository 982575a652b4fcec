// What every kernel shares: matrix views, 16-byte loads and stores, and warp sums.
#pragma once

#include <cuda_bf16.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

using bf16 = __nv_bfloat16;

constexpr unsigned WHOLE_WARP = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;

// A row-major matrix in global memory; `data` is null for an absent one. Rows of bf16 start on 16 bytes and are a
// multiple of 8 wide. Offsets are 64-bit, so a matrix may have more than 2^31 elements.
template <class T>
struct View {
  T* data;
  int rows, cols, stride;

  DEVICE T* at(int row, int col = 0) const { return data + int64_t{row} * stride + col; }
  DEVICE bool has(int row, int col) const { return row < rows && col < cols; }
  DEVICE View part(int row, int height, int col, int width) const { return {at(row, col), height, width, stride}; }
};

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Every kernel calls this before it touches global memory. On sm_90 it may start while the one before still runs.
// No pointer may be __restrict__, which would let loads move above the wait.
DEVICE void follow_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Eight neighbouring values of a row: the unit in which bf16 moves to and from global memory.
struct Eight {
  float values[8];

  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
};

DEVICE uint32_t pack(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

DEVICE Eight widen(uint4 bits) {
  const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
  Eight v;
  UNROLL for (int i = 0; i < 8; ++i) v[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
  return v;
}

DEVICE Eight as_floats(uint4 low, uint4 high) {
  const uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  Eight v;
  UNROLL for (int i = 0; i < 8; ++i) v[i] = __uint_as_float(words[i]);
  return v;
}

DEVICE uint4 load_bits(const void* from) { return *static_cast<const uint4*>(from); }
DEVICE Eight load(const bf16* from) { return widen(load_bits(from)); }
DEVICE Eight load(const float* from) { return as_floats(load_bits(from), load_bits(from + 4)); }

DEVICE uint4 narrow(const Eight& v) { return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])}; }
DEVICE void store(bf16* to, const Eight& v) { *reinterpret_cast<uint4*>(to) = narrow(v); }

DEVICE void add(Eight& to, const Eight& v) { UNROLL for (int i = 0; i < 8; ++i) to[i] += v[i]; }

DEVICE float dot(const Eight& a, const Eight& b) {
  float sum = 0;
  UNROLL for (int i = 0; i < 8; ++i) sum += a[i] * b[i];
  return sum;
}

// Reduces over each aligned group of `width` lanes; every lane gets its group's result.
DEVICE float sum_lanes(float x, int width = 32) {
  UNROLL for (int step = 1; step < width; step *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}

DEVICE float max_lanes(float x, int width) {
  UNROLL for (int step = 1; step < width; step *= 2) x = max_or_nan(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  return x;
}

// Sums over a block of THREADS in a fixed order. Call it once per kernel.
template <int THREADS>
DEVICE float sum_block(float x) {
  __shared__ float of_warp[THREADS / 32];
  x = sum_lanes(x);
  if (lane() == 0) of_warp[warp()] = x;
  __syncthreads();
  return sum_lanes(lane() < THREADS / 32 ? of_warp[lane()] : 0.f);
}

// Rotary positions. The loader orders the rows of q and k so that partners are always neighbours, whichever layout
// the checkpoint has.
struct Rope {
  View<const float> table;  // [positions, head]: cosine and sine of each pair
  const int* positions;     // [tokens]
  int columns;              // the leading columns that turn: q and k, or none

  DEVICE const float* angles(int row, int col) const { return table.at(positions[row], col & (table.cols - 1)); }
};

DEVICE void turn(float& x, float& y, float cos, float sin) {
  const float old_x = x;
  x = x * cos - y * sin;
  y = y * cos + old_x * sin;
}

DEVICE void rotate(Eight& v, const Eight& angles) {
  UNROLL for (int i = 0; i < 8; i += 2) turn(v[i], v[i + 1], angles[i], angles[i + 1]);
}
