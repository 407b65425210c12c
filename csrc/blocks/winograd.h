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
//     combine<R>( the sum over tiles of evaluate<M>(forward input) * spread(d) / N )
//
// and shares spread(d) with the input gradient.
#pragma once

#include "filters.h"
#include "points.h"

namespace stegfast::winograd {

// Exact in binary, and closer to the unit circle than the usual 1 and 2, which lowers rounding error.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kNorm[6] = {aa * bb, 2 * aa * (aa - bb), 2 * aa * (aa - bb), 2 * bb * (bb - aa), 2 * bb * (bb - aa), 1};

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

constexpr float point_scale(int y, int x) { return 1 / (kNorm[y] * kNorm[x]); }

// Fills `count` rows of `to` from `first_input` on, for the outputs from `first_output` on. Backward, the taps are flipped.
template <int R>
void filters_to_points(const Filters& f, Index first_input, Index count, Index first_output, const Panels& to) {
  Vec taps[kLanes][R * R];
  for (Index c = 0; c < to.columns; c += kLanes) {
    f.read(first_input, count, first_output + c, taps[0]);
    for (Index i = 0; i < count; ++i) {
      if (f.backward) std::reverse(taps[i], taps[i] + R * R);
      transform<Evaluate<R>>([&](int y, int x) INLINED { return taps[i][R * y + x]; },
                             [point = to.at(0, first_input + i, c), stride = to.stride](int y, int x, Vec v) mutable INLINED {
                               store(point, v * point_scale(y, x)), point += stride;
                             });
    }
  }
}

// The adjoint, from a backward pass's `sums` for `count` inputs. `f` is the forward direction.
template <int R>
void points_to_gradient(const Filters& f, Index first_input, Index count, const Panels& sums, float* gradient) {
  Vec taps[kLanes][R * R];
  for (Index c = 0; c < f.outputs; c += kLanes) {
    for (Index row = 0; row < count; row += kLanes) {
      const Index rows = std::min<Index>(kLanes, count - row);
      for (Index i = 0; i < rows; ++i) {
        const float* from = sums.at(0, row + i, c);
        transform<Combine<R>>([&](int y, int x) INLINED { return load(from + (6 * y + x) * sums.stride) * point_scale(y, x); },
                              [&](int y, int x, Vec v) INLINED { taps[i][R * R - 1 - (R * y + x)] = v; });
      }
      f.add(first_input + row, rows, c, taps[0], gradient);
    }
  }
}

inline Panels panels(const Filters& f) { return {f.inputs, f.outputs, f.packed}; }

// Transforms a run of tiles that lie side by side, M pixels apart, from (y, x) on.
template <class T, int M, int Tiles>
void tiles_to_points(const Reader& source, Index y, Index x, Index tiles, const Points<Tiles> points) {
  const Index step = source->pitch, channels = source->shape.channels;
  const float* rows[T::in];
  for (int i = 0; i < T::in; ++i) rows[i] = source.at(y + i, x);
  for (Index t = 0; t < tiles; ++t) {
    for (Index c = 0; c < channels; c += kLanes) {
      float* to = points.at(0, t, c);
      transform<T>([&](int i, int j) INLINED { return load(rows[i] + (M * t + j) * step + c); },
                   [&](int i, int j, Vec v) INLINED { store(to + (6 * i + j) * points.kPoint, v); });
    }
  }
}

// One tile's outputs for a vector of channels, which go to write(y, x, value).
template <int M, int Tiles, class Write>
ALWAYS_INLINE void points_to_tile(const Points<Tiles>& points, Index tile, Index channel, Vec bias, Write write) {
  const float* from = points.at(0, tile, channel);
  transform<Combine<M>>([&](int i, int j) INLINED { return load(from + (6 * i + j) * points.kPoint); },
                        [&](int i, int j, Vec v) INLINED { write(i, j, v + bias); });
}

// The zeros before the first row and column that a convolution reads, in its direction.
inline Index top_padding(const Filters& f) { return f.backward ? f.conv.stencil.rows - 1 - f.conv.stencil.top : f.conv.stencil.top; }
inline Index left_padding(const Filters& f) { return f.backward ? f.conv.stencil.columns - 1 - f.conv.stencil.left : f.conv.stencil.left; }

// What a backward pass needs to sum the weight's gradient too.
struct Correlation {
  Stage* input = nullptr;  // of the forward pass
  const Filters* filters = nullptr;
  float* gradient = nullptr;  // this worker's part
};

// The stages of one worker take turns with this, so that it stays in cache.
struct Scratch {
  float* take(Index count) {
    if (count > size) size = count, buffer = Buffer(count);
    return buffer;
  }

  Index size = 0;
  Buffer buffer;
};

template <int R>
class Winograd final : public Stage {
  static constexpr int M = 7 - R;
  // Tiles in one round of matrix products: enough to repay streaming the weights, few enough
  // that the operands stay in the L2 cache.
  static constexpr Index kBatch = 24;
  using Batch = Points<kBatch>;

 public:
  Winograd(const Shape& shape, Stage* input, const Filters& f, Scratch& scratch, const Correlation& correlation = {})
      : Stage(shape), input_(input), forward_input_(correlation.input), f_(f), scratch_(scratch), correlation_(correlation) {
    is_sink = correlation.input;
  }

  void finish() override {
    if (memory_) points_to_gradient<R>(*correlation_.filters, 0, f_.outputs, sums_, correlation_.gradient);
  }

 private:
  // Tiles lie on the image's own grid, so no result depends on how the image is cut into pieces.
  Window open_inputs() override {
    tiled_ = inside.aligned(M), across_ = tiled_.width() / M;
    band_ = std::min(M * std::max<Index>(kBatch / across_, 1), tiled_.height());
    input_.open({tiled_.top - top_, tiled_.bottom - top_ + R - 1, tiled_.left - left_, tiled_.right - left_ + R - 1}, band_ + R - 1);
    if (is_sink) forward_input_.open(counted_ = owned.aligned(M), band_);
    if (is_sink && !memory_) memory_ = Buffer::zeros(sums_.size()), sums_.data = memory_;
    return tiled_;
  }

  Index compute(Index first_row) override {
    const Index y = first_row / M * M, rows = std::min(band_, tiled_.bottom - y), tiles = rows / M * across_;
    // Upstream work comes first and in one go, since it may need the scratch.
    input_.at(std::min(y + rows - top_ + R - 1, input_->shape.height) - 1, tiled_.left - left_);
    if (const Index end = std::min(y + rows, owned.bottom); is_sink && end > owned.top) forward_input_.at(end - 1, owned.left);
    out_rows_.clear();
    for (Index i = 0; i < rows && is_read(); ++i) out_rows_.push_back(claim(y + i, tiled_.left));

    // Each point's products overwrite what was last read, which is still in the L1 cache: the forward
    // input's same point, or else the spread point before.
    const Index in_size = Batch::size(f_.inputs), out_size = Batch::size(f_.outputs);
    const Batch products{scratch_.take(is_sink ? in_size + out_size : std::max(in_size, out_size))};
    const Batch spread{is_sink ? products.data + out_size : products.at(1)};
    for (Index first = 0, batch = ceil_div(tiles, ceil_div(tiles, kBatch)); first < tiles; first += batch) {
      const Index count = std::min(batch, tiles - first);
      // Calls f(row in the band, column, index in the batch, count) for each run of tiles that lie side by side.
      auto for_each_run = [&](auto f) INLINED {
        for_each_segment({0, 0, first, count}, across_, [&](Index tile, Index row, Index column, Index run) INLINED {
          f(M * row, tiled_.left + M * column, tile, run);
        });
      };
      for_each_run([&](Index row, Index x, Index tile, Index run) {
        tiles_to_points<Spread, M>(input_, y + row - top_, x - left_, run, spread.from(tile));
        if (is_sink) evaluate_forward_input(y + row, x, run, products.from(tile));
      });
      const Multiplier<kBatch> multiplier(count);
      for (int point = 0; point < kPoints; ++point) {
        if (is_sink) multiplier.template correlate<true>(point, products, spread, sums_);
        if (is_read()) multiplier.convolve(point, spread, weights_, products);
      }
      if (is_read()) for_each_run([&](Index row, Index x, Index tile, Index run) { combine(products.from(tile), row, x, run); });
    }
    return y + rows - first_row;
  }

  // Tiles of other pieces count as zero.
  void evaluate_forward_input(Index y, Index x, Index tiles, const Batch& points) const {
    const Index begin = std::clamp<Index>((counted_.left - x) / M, 0, tiles);
    const Index end = counted_.has_row(y) ? std::clamp<Index>((counted_.right - x) / M, begin, tiles) : begin;
    if (begin < end) tiles_to_points<Evaluate<M>, M>(forward_input_, y, x + M * begin, end - begin, points.from(begin));
    for (int point = 0; point < kPoints && end - begin < tiles; ++point) {
      for (Index c = 0; c < pitch; c += kLanes) {
        std::fill(points.at(point, 0, c), points.at(point, begin, c), 0.f);
        std::fill(points.at(point, end, c), points.at(point, tiles, c), 0.f);
      }
    }
  }

  __attribute__((noinline)) void combine(const Batch points, Index row, Index x, Index tiles) const {
    const Index step = pitch;
    const float* biases = f_.bias;
    float* rows[M];
    for (int i = 0; i < M; ++i) rows[i] = out_rows_[row + i] + (x - tiled_.left) * step;
    for (Index t = 0; t < tiles; ++t)
      for (Index c = 0; c < step; c += kLanes)
        points_to_tile<M>(points, t, c, load(biases + c), [&](int i, int j, Vec v) INLINED { store(rows[i] + (M * t + j) * step + c, v); });
  }

  Reader input_, forward_input_;
  const Filters& f_;
  Scratch& scratch_;
  const Correlation correlation_;
  const Index top_ = top_padding(f_), left_ = left_padding(f_);
  const Panels weights_ = panels(f_);
  Panels sums_{pitch, f_.inputs};
  Buffer memory_;  // of the sums
  std::vector<float*> out_rows_;
  Window tiled_{}, counted_{};
  Index across_ = 0, band_ = 0;  // tiles in a row; rows computed at once
};

}  // namespace stegfast::winograd
