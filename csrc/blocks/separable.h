// The two halves of a depthwise-separable convolution, computed directly.
#pragma once

#include "convolution.h"

namespace stegfast {

// packed[tap][input][output]
template <int Size>
void pack_direct(Filters& f, Index input) {
  for (Index c = 0; c < f.pitch; c += kLanes) {
    Vec taps[Size][Size];
    f.read(input, c, taps);
    for (int t = 0; t < Size * Size; ++t) store(f.packed + (t * f.inputs + input) * f.pitch + c, taps[t / Size][t % Size]);
  }
}

class Depthwise final : public Convolution {
 public:
  using Convolution::Convolution;

  void open(const Window& window, Index depth) override {
    reserve(window, depth);
    input_->open(inside.grown(1), 3);
    if (gradient_.partner) gradient_.partner->open(inside, 1);
  }

  void finish() override {
    for (Index c = 0; c < shape.channels; ++c)
      for (int t = 0; t < 9; ++t) gradient_.weight[c * 9 + 8 - t] = totals_[t * pitch + c];
  }

 private:
  Index compute(Index y) override {
    const float* rows[3];
    for (int dy = 0; dy < 3; ++dy) rows[dy] = input_->at(y + dy - 1, inside.left - 1);
    if (!gradient_.sums_only) filter(rows, slot(y, inside.left));
    if (gradient_.partner) correlate(rows, gradient_.partner->at(y, inside.left));
    return 1;
  }

  // Each input column is loaded once, and moves three outputs a step closer to done.
  void filter(const float* const (&rows)[3], float* to) const {
    const float *above = rows[0], *level = rows[1], *below = rows[2];
    for_each_stretch(inside.width(), pitch, [&, step = pitch](Index c, Index begin, Index end) INLINED {
      Vec w[9];
      unroll<9>([&](auto t) INLINED { w[t] = load(filters_.packed + t * step + c); });
      Vec two_columns = {}, one_column = {};
      auto advance = [&](Index i) INLINED {
        const Vec a = load(above + i), b = load(level + i), d = load(below + i);
        const Vec done = two_columns + w[2] * a + w[5] * b + w[8] * d;
        two_columns = one_column + w[1] * a + w[4] * b + w[7] * d;
        one_column = w[0] * a + w[3] * b + w[6] * d;
        return done;
      };
      advance(begin), advance(begin + step);
      for (Index i = begin; i < end; i += step) store(to + i, advance(i + 2 * step));
    });
  }

  void correlate(const float* const (&rows)[3], const float* partner) {
    const float* from[3] = {rows[0], rows[1], rows[2]};
    Buffer row_sums = Buffer::zeros(9 * pitch);
    for_each_stretch(inside.width(), pitch, [&, step = pitch](Index c, Index begin, Index end) INLINED {
      Vec sum[9];
      unroll<9>([&](auto t) INLINED { sum[t] = load(row_sums + t * step + c); });
      for (Index i = begin; i < end; i += step) {
        const Vec v = load(partner + i);
        unroll<9>([&](auto t) INLINED { sum[t] += v * load(from[t / 3] + i + t % 3 * step); });
      }
      unroll<9>([&](auto t) INLINED { store(row_sums + t * step + c, sum[t]); });
    });
    for (Index i = 0; i < 9 * pitch; ++i) totals_[i] += row_sums[i];
  }

  std::vector<double> totals_ = std::vector<double>(9 * pitch);
};

class OneByOne final : public Convolution {
 public:
  using Convolution::Convolution;

  void open(const Window& window, Index depth) override {
    reserve(window, depth);
    input_->open(inside, 1);
    if (gradient_.partner) gradient_.partner->open(*gradient_.owned, 1);
    if (gradient_.partner && !sums_) sums_ = Buffer::zeros(filters_.inputs * pitch);
  }

  void finish() override {
    for (Index k = 0; sums_ && k < filters_.inputs; ++k)
      std::copy_n(sums_ + k * pitch, filters_.outputs, gradient_.weight + k * filters_.outputs);
  }

 private:
  Index compute(Index y) override {
    const Index step = input_->pitch;
    const float* from = input_->at(y, inside.left);
    if (!gradient_.sums_only) {
      multiply({from, step, 1, filters_.packed, pitch, slot(y, inside.left), pitch, filters_.inputs, filters_.bias},
               inside.width(), pitch);
    }
    add_bias_gradient(y);
    if (gradient_.partner && gradient_.owned->has_row(y)) {
      constexpr Index kStretch = 64;  // pixels whose two operands fit the L1 cache
      const Window& owned = *gradient_.owned;
      for (Index x = owned.left; x < owned.right; x += kStretch) {
        multiply<true>({input_->at(y, x), 1, step, gradient_.partner->at(y, x), pitch, sums_, pitch,
                        std::min(kStretch, owned.right - x)},
                       filters_.inputs, pitch);
      }
    }
    return 1;
  }

  Buffer sums_;
};

}  // namespace stegfast
