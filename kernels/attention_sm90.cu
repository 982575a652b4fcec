// Attention on wgmma, for sm_90a: a block is one warpgroup. attention.cuh has the algorithm.
#include "attention.cuh"
#include "hopper.cuh"

struct Wgmma {
  static constexpr int QUERY_STEP = 64;

  template <int PENDING>
  static DEVICE void await_tiles() {
    await_own_copies<PENDING>();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  template <int N, int D>
  static DEVICE void scores(float (&sum)[N / 2], Tile<ROWS, D> x, Tile<N, D> y) {
    pin(sum);
    begin_wgmmas();
    UNROLL for (int k = 0; k < D; k += 16) {
      wgmma<bf16, N, false>(sum, Operand(x.base).after(x.offset(0, k)), Operand(y.base).after(y.offset(0, k)), k);
    }
    commit_wgmmas();
  }

  template <int N, int D>
  static DEVICE void weigh(float (&sum)[D / 2], const float (&weights)[N / 2], Tile<N, D> y) {
    Fragment a[N / 16];
    UNROLL for (int k = 0; k < N; k += 16) a[k / 16] = as_left_operand(weights + k / 2);
    pin(sum);
    begin_wgmmas();
    UNROLL for (int k = 0; k < N; k += 16)
        wgmma_from_registers<D>(sum, a[k / 16].r, Operand(y.base, y.PANEL_BYTES).after(y.offset(k, 0)));
    commit_wgmmas();
  }

  template <class... Sums>
  static DEVICE void await(Sums&... sums) {
    await_wgmmas<0>();
    (pin(sums), ...);
  }
};

ATTENTION(Wgmma, 64, 5, 4, 3)
ATTENTION(Wgmma, 128, 3, 3, 2)
