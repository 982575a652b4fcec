// Gradient clipping and AdamW over all adapter values as one flat array, in two launches of the same grid.
//
// Tiles  Up to 1,024 blocks stride through the array, a value to a thread. The first launch leaves each block's sum of
//        squares, and every block of the second adds those up in the same order.
#include "common.cuh"

constexpr int THREADS = 256;

struct AdamW {
  float *values, *gradients, *means, *squares;
  bf16* rounded;           // the copy of `values` that the products read
  const uint8_t* live;     // 0 where a fused adapter has padding, which must stay zero
  float *partials, *norm;  // a sum of squares per block; the gradient's norm before clipping
  int64_t count;
  float rate, decay, epsilon, clip;
  float mean_rate, square_rate;              // 1 - beta
  float mean_correction, square_correction;  // 1 / (1 - beta^step)
};

template <class Work>
DEVICE void for_each_value(const AdamW& a, Work work) {
#pragma unroll 4
  for (int64_t i = blockIdx.x * THREADS + threadIdx.x; i < a.count; i += gridDim.x * THREADS) work(i);
}

KERNEL(THREADS) gradient_squares(AdamW a) {
  follow_earlier_kernel();
  float sum = 0;
  for_each_value(a, [&](int64_t i) {
    const float gradient = a.gradients[i];
    sum += a.live[i] ? gradient * gradient : 0.f;
  });
  sum = sum_block<THREADS>(sum);
  if (threadIdx.x == 0) a.partials[blockIdx.x] = sum;
}

// Zeroes the gradients. If their norm is not finite, nothing else changes.
KERNEL(THREADS) adamw(AdamW a) {
  follow_earlier_kernel();
  float sum = 0;
  for (int block = threadIdx.x; block < gridDim.x; block += THREADS) sum += a.partials[block];
  const float norm = sqrtf(sum_block<THREADS>(sum)), shrink = fminf(1.f, a.clip / (norm + 1e-6f));
  if (blockIdx.x == 0 && threadIdx.x == 0) *a.norm = norm;
  for_each_value(a, [&](int64_t i) {
    // Everything is read before anything is written, so that the loads overlap.
    const float gradient = a.gradients[i] * shrink, old_mean = a.means[i], old_square = a.squares[i], old = a.values[i];
    const bool moves = a.live[i] && isfinite(norm);
    const float mean = old_mean + a.mean_rate * (gradient - old_mean);
    const float square = old_square + a.square_rate * (gradient * gradient - old_square);
    const float step = __fdividef(mean * a.mean_correction, sqrtf(square * a.square_correction) + a.epsilon);
    const float value = moves ? old - a.rate * (step + a.decay * old) : old;
    a.means[i] = moves ? mean : old_mean;
    a.squares[i] = moves ? square : old_square;
    a.values[i] = value;
    a.rounded[i] = __float2bfloat16(value);
    a.gradients[i] = 0;
  });
}
