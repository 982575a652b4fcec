// Attention on mma.sync: for every card but sm_90, and there for heads of 32. attention.cuh has the algorithm.
#include "attention.cuh"

struct Mma {
  static constexpr int QUERY_STEP = 32;

  template <int PENDING>
  static DEVICE void await_tiles() {
    await_copies<PENDING>();
  }

  template <int N, int D>
  static DEVICE void scores(float (&sum)[N / 2], Tile<ROWS, D> x, Tile<N, D> y) {
    UNROLL for (int k = 0; k < D; k += 16) {
      const Fragment a = x.template left<false>(16 * warp(), k);
      UNROLL for (int n = 0; n < N; n += 16) mma(sum + n / 2, a, y.template right<false>(n, k));
    }
  }

  template <int N, int D>
  static DEVICE void weigh(float (&sum)[D / 2], const float (&weights)[N / 2], Tile<N, D> y) {
    UNROLL for (int k = 0; k < N; k += 16) {
      const Fragment a = as_left_operand(weights + k / 2);
      UNROLL for (int n = 0; n < D; n += 16) mma(sum + n / 2, a, y.template right<true>(n, k));
    }
  }

  template <class... Sums>
  static DEVICE void await(Sums&...) {}
};

ATTENTION(Mma, 32, 4, 3, 3)
ATTENTION(Mma, 64, 3, 2, 3)
ATTENTION(Mma, 128, 2, 2, 2)
