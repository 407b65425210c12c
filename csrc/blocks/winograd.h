// 3x3 and 5x5 convolutions by Winograd's minimal filtering, on 6x6 tiles of the input.
//
// In one dimension, the product of polynomials with M and R coefficients, M + R - 1 = 6, is fixed
// by its values at six points, here 0, a, -a, b, -b and infinity. Transposing that fact gives M
// outputs of an R-tap correlation from six inputs d with six multiplications:
//
//     y = combine<M>( evaluate<R>(taps) / N  *  spread(d) )
//
// `evaluate` gives a polynomial's values at the points, `combine` is its transpose, and
// spread(d) / N is the transpose of Lagrange interpolation. Applied along both axes, a tile of 4x4
// outputs (R = 3) or 2x2 outputs (R = 5) takes 36 multiplications in place of 144 or 100. Over
// channels, each of the 36 is a matrix product.
//
// The formula is symmetric in the taps and the output gradient, so the weight gradient is
//
//     combine<R>( the sum over tiles of evaluate<M>(partner) * spread(d) / N )
//
// and shares spread(d) with the input gradient.
#pragma once

#include "convolution.h"

namespace stegfast::winograd {

// Exact in binary, and closer to the unit circle than the usual 1 and 2, which lowers rounding error.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kNorm[6] = {aa * bb, 2 * aa * (aa - bb), 2 * aa * (aa - bb), 2 * bb * (bb - aa), 2 * bb * (bb - aa), 1};
constexpr int kPoints = 36;

constexpr float power(float x, int n) { return n == 0 ? 1 : x * power(x, n - 1); }

struct Spread {
  static constexpr int in = 6, out = 6;
  static ALWAYS_INLINE void apply(const Vec (&d)[6], Vec (&v)[6]) {
    const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    v[0] = d[4] - (aa + bb) * d[2] + aa * bb * d[0];
    v[1] = even_a + a * odd_a, v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b, v[4] = even_b - b * odd_b;
    v[5] = d[5] - (aa + bb) * d[3] + aa * bb * d[1];
  }
};

template <int N>
struct Evaluate {
  static constexpr int in = N, out = 6;
  static ALWAYS_INLINE void apply(const Vec (&c)[N], Vec (&v)[6]) {
    v[0] = c[0], v[5] = c[N - 1];
    unroll<2>([&](auto pair) INLINED {
      constexpr float x = pair ? b : a;
      Vec parts[2] = {c[0], c[1]};  // the even terms, and the odd ones over x
      unroll<N - 2>([&](auto k) INLINED { parts[k % 2] += power(x, k / 2 * 2 + 2) * c[k + 2]; });
      v[1 + 2 * pair] = parts[0] + x * parts[1], v[2 + 2 * pair] = parts[0] - x * parts[1];
    });
  }
};

template <int N>
struct Combine {
  static constexpr int in = 6, out = N;
  static ALWAYS_INLINE void apply(const Vec (&v)[6], Vec (&c)[N]) {
    const Vec at_a[2] = {v[1] + v[2], v[1] - v[2]}, at_b[2] = {v[3] + v[4], v[3] - v[4]};
    unroll<N>([&](auto k) INLINED {
      const Vec end = k == 0 ? v[0] : k == N - 1 ? v[5] : -Vec{};
      c[k] = end + power(a, k) * at_a[k % 2] + power(b, k) * at_b[k % 2];
    });
  }
};

// Applies a transform along both axes of a tile, given as read(y, x) and taken by write(y, x, value).
template <class T, class Read, class Write>
ALWAYS_INLINE void transform(Read read, Write write) {
  Vec half[T::in][T::out];
  unroll<T::in>([&](auto x) INLINED {
    Vec column[T::in];
    unroll<T::in>([&](auto y) INLINED { column[y] = read(y, x); });
    T::apply(column, half[x]);
  });
  unroll<T::out>([&](auto y) INLINED {
    Vec row[T::in], result[T::out];
    unroll<T::in>([&](auto x) INLINED { row[x] = half[x][y]; });
    T::apply(row, result);
    unroll<T::out>([&](auto x) INLINED { write(y, x, result[x]); });
  });
}

// Floats between the matrices of two points: one line spare, so that all 36 use different cache sets.
constexpr Index point_pitch(Index rows, Index pitch) { return round_up(rows * pitch, 32) + 16; }

// packed[point][input][output]
template <int R>
void pack(Filters& f, Index input) {
  const Index stride = point_pitch(f.inputs, f.pitch);
  for (Index c = 0; c < f.pitch; c += kLanes) {
    Vec taps[R][R];
    f.read(input, c, taps);
    float* to = f.packed + input * f.pitch + c;
    transform<Evaluate<R>>([&](int y, int x) INLINED { return taps[y][x]; },
                           [&](int y, int x, Vec v) INLINED { store(to + (6 * y + x) * stride, v * (1 / (kNorm[y] * kNorm[x]))); });
  }
}

template <int R>
class Winograd final : public Convolution {
  static constexpr int M = 7 - R;
  // Tiles in one round of matrix products: enough to repay streaming the weights, few enough
  // that the operands stay in the L2 cache.
  static constexpr Index kBatch = 24;

 public:
  using Convolution::Convolution;

  // Tiles lie on the image's own grid, so no result depends on how the image is cut into windows.
  void open(const Window& window, Index depth) override {
    tiled_ = shape.clip(window).aligned(M);
    across_ = tiled_.width() / M;
    band_ = std::min(M * std::max<Index>(kBatch / across_, 1), tiled_.bottom - tiled_.top);
    reserve(tiled_, band_ + depth - 1);
    input_->open(tiled_.grown(R / 2), band_ + R - 1);
    if (gradient_.partner) gradient_.partner->open(tiled_, band_);
    if (gradient_.partner && !sums_) sums_ = Buffer::zeros(kPoints * sums_pitch_);
  }

  void finish() override {
    for (Index out = 0; sums_ && out < filters_.outputs; ++out) {
      for (Index c = 0; c < filters_.inputs; c += kLanes) {
        const float* from = sums_ + out * in_pitch_ + c;
        Vec taps[R * R];
        transform<Combine<R>>(
            [&](int y, int x) INLINED { return load(from + (6 * y + x) * sums_pitch_) * (1 / (kNorm[y] * kNorm[x])); },
            [&](int y, int x, Vec v) INLINED { taps[R * R - 1 - (R * y + x)] = v; });
        for (Index lane = 0; lane < std::min<Index>(kLanes, filters_.inputs - c); ++lane)
          for (int t = 0; t < R * R; ++t) gradient_.weight[((c + lane) * filters_.outputs + out) * R * R + t] = taps[t][lane];
      }
    }
  }

 private:
  Index compute(Index y) override {
    const Index rows = std::min(band_, tiled_.bottom - y), tiles = rows / M * across_;
    const Index batch = ceil_div(tiles, ceil_div(tiles, kBatch));
    input_->at(std::min(y + rows + R / 2, shape.height) - 1, tiled_.left);  // upstream work, in one go
    for (Index row = y; row < y + rows; ++row) add_bias_gradient(row);
    for (Index first = 0; first < tiles; first += batch) {
      const Index count = std::min(batch, tiles - first);
      to_points<Spread>(*input_, R / 2, y, first, count, spread_);
      if (gradient_.partner) to_points<Evaluate<M>>(*gradient_.partner, 0, y, first, count, products_);
      multiply_points(count);
      if (!gradient_.sums_only) from_points(y, first, count);
    }
    return rows;
  }

  // Calls f(y, x, index in the batch, count) for each run of a batch's tiles that lie side by side.
  template <class F>
  ALWAYS_INLINE void for_each_run(Index y, Index first, Index count, F f) const {
    for_each_segment({0, 0, first, count}, across_, [&](Index tile, Index row, Index column, Index run) INLINED {
      f(y + M * row, tiled_.left + M * column, tile, run);
    });
  }

  // points[point][tile][channel]
  template <class T>
  void to_points(Stage& source, Index halo, Index top, Index first, Index count, float* points) const {
    const Index step = source.pitch, stride = point_pitch(kBatch, step);
    for_each_run(top, first, count, [&](Index y, Index x, Index tile, Index run) {
      const float* rows[T::in];
      for (int i = 0; i < T::in; ++i) rows[i] = source.at(y + i - halo, x - halo);
      for (Index t = 0; t < run; ++t) {
        for (Index c = 0; c < step; c += kLanes) {
          float* to = points + (tile + t) * step + c;
          transform<T>([&](int i, int j) INLINED { return load(rows[i] + (M * t + j) * step + c); },
                       [&](int, int, Vec v) INLINED { store(to, v), to += stride; });
        }
      }
    });
  }

  // The partner's points arrive in products_, and each is used up just before it is overwritten.
  void multiply_points(Index tiles) {
    for (int point = 0; point < kPoints; ++point) {
      const float* spread = spread_ + point * point_pitch(kBatch, in_pitch_);
      float* product = products_ + point * point_pitch(kBatch, pitch);
      if (gradient_.partner) {
        multiply<true>({product, 1, pitch, spread, in_pitch_, sums_ + point * sums_pitch_, in_pitch_, tiles},
                       filters_.outputs, in_pitch_);
      }
      if (!gradient_.sums_only) {
        const float* weights = filters_.packed + point * point_pitch(filters_.inputs, pitch);
        multiply({spread, in_pitch_, 1, weights, pitch, product, pitch, filters_.inputs}, tiles, pitch);
      }
    }
  }

  void from_points(Index top, Index first, Index count) {
    const Index step = pitch, stride = point_pitch(kBatch, step);
    for_each_run(top, first, count, [&](Index y, Index x, Index tile, Index run) {
      float* rows[M];
      for (int i = 0; i < M; ++i) rows[i] = slot(y + i, x);
      for (Index t = 0; t < run; ++t) {
        for (Index c = 0; c < step; c += kLanes) {
          const float* from = products_ + (tile + t) * step + c;
          const Vec bias = load(filters_.bias + c);
          transform<Combine<M>>([&](int i, int j) INLINED { return load(from + (6 * i + j) * stride); },
                                [&](int i, int j, Vec v) INLINED { store(rows[i] + (M * t + j) * step + c, v + bias); });
        }
      }
    });
  }

  const Index in_pitch_ = input_->pitch, sums_pitch_ = point_pitch(filters_.outputs, in_pitch_);
  Buffer spread_{kPoints * point_pitch(kBatch, in_pitch_)}, products_{kPoints * point_pitch(kBatch, pitch)}, sums_;
  Window tiled_{};
  Index across_ = 0, band_ = 0;  // tiles in a row; rows computed at once
};

}  // namespace stegfast::winograd
