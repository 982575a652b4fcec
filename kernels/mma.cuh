// Tensor-core building blocks for sm_80 and newer: swizzled shared tiles filled by cp.async, and mma.sync on them.
//
// An accumulator covers 16 rows of a warp. Its value 4j + 2h + e is row lane/4 + 8h, column 8j + 2(lane%4) + e.
// wgmma uses the same order.
#pragma once

#include "common.cuh"

DEVICE uint32_t dynamic_shared() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING groups of this thread's copies are unfinished.
template <int PENDING>
DEVICE void await_own_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

template <int PENDING>
DEVICE void await_copies() {
  await_own_copies<PENDING>();
  __syncthreads();
}

// Four registers: a 16x16 left operand, or two 16x8 right operands.
struct Fragment {
  uint32_t r[4];
};

// ROWS x COLS of bf16 in shared memory, in panels of 64 columns. The 16-byte pieces of a panel's row are permuted, so
// that the eight rows which ldmatrix reads together fall in different banks. This is the layout that wgmma reads too.
template <int ROWS, int COLS>
struct Tile {
  static constexpr int BYTES = ROWS * COLS * 2, PIECES = COLS / 8;
  static constexpr int ROW_BYTES = PIECES == 4 ? 64 : 128, PANEL_BYTES = ROWS * ROW_BYTES;
  static_assert(PIECES == 4 || PIECES % 8 == 0);
  uint32_t base;

  DEVICE uint32_t end() const { return base + BYTES; }

  DEVICE uint32_t at(uint32_t row, uint32_t col) const { return base + offset(row, col); }

  static DEVICE uint32_t offset(uint32_t row, uint32_t col) {
    return col / 64 * PANEL_BYTES + row * ROW_BYTES + (col / 8 % 8 ^ (PIECES == 4 ? row / 2 % 4 : row % 8)) * 16;
  }

  // Starts copying the part of `from` that begins at (top, left). What lies outside `from` is not read, and becomes
  // zero.
  template <int THREADS, class From>
  DEVICE void fill(const From& from, int top, int left) const {
    constexpr int ROWS_AT_ONCE = THREADS / PIECES;
    static_assert(ROWS % ROWS_AT_ONCE == 0 && ROWS_AT_ONCE % 8 == 0);
    const int row = threadIdx.x / PIECES, col = threadIdx.x % PIECES * 8;
    UNROLL for (int down = 0; down < ROWS; down += ROWS_AT_ONCE) {
      asm volatile(
          "{\n.reg .pred outside;\nsetp.eq.s32 outside, %2, 0;\n"
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, outside;\n}" ::"r"(at(row, col) + down * ROW_BYTES),
          "l"(from.at(top + row + down, left + col)), "r"(int{from.has(top + row + down, left + col)})
          : "memory");
    }
  }

  // Rows m..m+16 and depths k..k+16 of a left operand, stored as [m, k] or, TRANSPOSED, as [k, m].
  template <bool TRANSPOSED>
  DEVICE Fragment left(int m, int k) const {
    return read<TRANSPOSED>(TRANSPOSED ? across_first(k, m) : down_first(m, k));
  }

  // Columns n..n+16 and depths k..k+16 of a right operand, stored as [n, k] or, TRANSPOSED, as [k, n].
  template <bool TRANSPOSED>
  DEVICE Fragment right(int n, int k) const {
    return read<TRANSPOSED>(TRANSPOSED ? down_first(k, n) : across_first(n, k));
  }

  // Rounds a warp's accumulator into the rows from `top` on and the columns from `left` on.
  template <int COUNT>
  DEVICE void write(const float (&sum)[COUNT], int top, int left) const {
    UNROLL for (int i = 0; i < COUNT; i += 2) {
      const uint32_t address = within(top + i / 2 % 2 * 8, left + i / 4 * 8, lane() / 4, 0) + lane() % 4 * 4;
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(pack(sum[i], sum[i + 1])) : "memory");
    }
  }

  DEVICE uint4 bits(int row, int col) const { return load_bits(__cvta_shared_to_generic(at(row, col))); }

 private:
  // The two orders in which the 8x8 quarters of a 16x16 square can go to the four registers.
  DEVICE uint32_t down_first(int row, int col) const { return within(row, col, lane() % 16, lane() / 16); }
  DEVICE uint32_t across_first(int row, int col) const {
    return within(row, col, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
  }

  // The permutation repeats every 8 rows and 64 columns. Leaving those steps out of it lets them fold into the
  // instruction, so a whole tile needs only four address registers.
  DEVICE uint32_t within(uint32_t top, uint32_t left, uint32_t row, uint32_t piece) const {
    return at(row, left % 64 + piece * 8) + top * ROW_BYTES + left / 64 * PANEL_BYTES;
  }

  template <bool TRANSPOSED>
  static DEVICE Fragment read(uint32_t address) {
    Fragment f;
#define LDMATRIX(mode)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(f.r[0]), "=r"(f.r[1]), "=r"(f.r[2]), "=r"(f.r[3])                \
               : "r"(address)                                                          \
               : "memory")
    if constexpr (TRANSPOSED) {
      LDMATRIX(".trans");
    } else {
      LDMATRIX("");
    }
#undef LDMATRIX
    return f;
  }
};

// Adds a 16x16x16 product to eight values of an accumulator. For int8_t it is 32 deep, and the sums are integers.
template <class Element = bf16>
DEVICE void mma(float* sum, const Fragment& a, const Fragment& b) {
#define MMA(kind, type, d)                                                                 \
  asm("mma.sync.aligned." kind " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"    \
      : type((d)[4 * j]), type((d)[4 * j + 1]), type((d)[4 * j + 2]), type((d)[4 * j + 3]) \
      : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b.r[2 * j]), "r"(b.r[2 * j + 1]))
  UNROLL for (int j = 0; j < 2; ++j) {
    if constexpr (sizeof(Element) == 1) {
      MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", reinterpret_cast<int*>(sum));
    } else {
      MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", sum);
    }
  }
#undef MMA
}

// Where value `i` of this thread's accumulator lies.
DEVICE int row_of(int i) { return lane() / 4 + i / 2 % 2 * 8; }
DEVICE int col_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
