// What lies between two convolutions: BatchNorm, the activation, pooling and dropout, with the
// batch statistics and all their gradients.
#pragma once

#include <cmath>

#include "stage.h"

namespace stegfast {

// clamp(leaky_relu(x, slope), -threshold, threshold), before or after the normalisation.
struct Rectifier {
  float slope = 1, threshold = INFINITY;
  bool first = false;

  ALWAYS_INLINE Vec leak(Vec x) const { return x > 0.f ? x : x * slope; }
  ALWAYS_INLINE Vec operator()(Vec x) const { return clamp(leak(x), splat(threshold)); }
  ALWAYS_INLINE Vec backward(Vec x, Vec grad) const {
    return magnitude(leak(x)) <= threshold ? (x > 0.f ? grad : grad * slope) : Vec{};
  }
};

template <class F>
ALWAYS_INLINE void with_flag(bool flag, F f) {
  flag ? f(std::true_type()) : f(std::false_type());
}

// Mirrors stegfast.spec.Pointwise, with its tensors. `keep` is dropout's (N, C) multiplier.
struct PointwiseSpec {
  Rectifier rectifier;
  double eps;
  bool pool;
  Tensor mean, variance, weight, bias, keep;
};

// Two sums for each channel: float along a row, double across rows.
class ChannelSums {
 public:
  ChannelSums(double* totals, const Shape& shape)
      : totals_(totals), channels_(shape.channels), pitch_(shape.pitch()), row_(Buffer::zeros(2 * pitch_)) {}

  ALWAYS_INLINE void add(Index c, Vec first, Vec second) {
    store(row_ + c, load(row_ + c) + first);
    store(row_ + pitch_ + c, load(row_ + pitch_ + c) + second);
  }

  // If the row's sums were of (u - pivot) and its square over `count` pixels, adds those of u and u^2.
  void end_row(const float* pivot = nullptr, Index count = 0) {
    for (Index c = 0; c < channels_; ++c) {
      const double first = row_[c], second = row_[pitch_ + c], p = pivot ? pivot[c] : 0;
      totals_[c] += first + count * p;
      totals_[channels_ + c] += pivot ? second + p * (2 * first + count * p) : second;
    }
    row_.clear();
  }

 private:
  double* totals_;
  Index channels_, pitch_;
  Buffer row_;
};

// Sums what BatchNorm will see, and its square. Measuring from the row's first pixel keeps the
// variance accurate when the mean is large.
class Moments {
 public:
  Moments(double* totals, const Shape& shape, Rectifier rectifier)
      : sums_(totals, shape), pitch_(shape.pitch()), pivots_(pitch_), rectifier_(rectifier) {}

  void add(const float* row, Index pixels) {
    with_flag(rectifier_.first, [&](auto first) {
      auto seen = [row, first, rectify = rectifier_](Index i) INLINED { return first ? rectify(load(row + i)) : load(row + i); };
      for (Index c = 0; c < pitch_; c += kLanes) store(pivots_ + c, seen(c));
      for_each_stretch(pixels, pitch_, [&, pitch = pitch_](Index c, Index begin, Index end) INLINED {
        const Vec pivot = load(pivots_ + c);
        Vec sum = {}, squares = {};
        for (Index i = begin; i < end; i += pitch) {
          const Vec u = seen(i) - pivot;
          sum += u, squares += u * u;
        }
        sums_.add(c, sum, squares);
      });
    });
    sums_.end_row(pivots_, pixels);
  }

 private:
  ChannelSums sums_;
  Index pitch_;
  Buffer pivots_;
  Rectifier rectifier_;
};

// The normalisation as a scale and shift, and the gain of pooling and dropout.
struct Coefficients {
  Coefficients(const PointwiseSpec& spec, Index channels)
      : spec(spec),
        channels(channels),
        mean(per_channel(spec.mean, channels)),
        scale(per_channel(spec.weight, channels, 1)),
        shift(per_channel(spec.bias, channels)),
        gain(per_channel({}, channels)) {
    const Buffer variance = per_channel(spec.variance, channels);
    for (Index c = 0; c < channels; ++c) {
      if (spec.variance) scale[c] /= std::sqrt(variance[c] + spec.eps);
      shift[c] -= mean[c] * scale[c];
    }
  }

  void open(Index image) {
    require(!spec.keep || (image < spec.keep.size[0] && spec.keep.size[1] == channels), "bad dropout mask");
    for (Index c = 0; c < channels; ++c) gain[c] = (spec.pool ? 0.25f : 1.f) * (spec.keep ? *spec.keep.at(image, c) : 1);
  }

  const PointwiseSpec& spec;
  const Index channels;
  Buffer mean, scale, shift, gain;
};

class Pointwise final : public Stage {
 public:
  Pointwise(StagePtr input, const PointwiseSpec& spec)
      : Stage({input->shape.channels, input->shape.height >> spec.pool, input->shape.width >> spec.pool}),
        input_(std::move(input)),
        k_(spec, shape.channels) {}

  void open(const Window& window, Index depth) override {
    reserve(window, depth);
    input_->open(inside.scaled(1 + k_.spec.pool), 1 + k_.spec.pool);
    k_.open(window.image);
  }

 private:
  Index compute(Index y) override {
    with_flag(k_.spec.rectifier.first, [&](auto first) {
      with_flag(k_.spec.pool, [&](auto pool) {
        constexpr bool First = decltype(first)::value, Pool = decltype(pool)::value;
        const Rectifier r = k_.spec.rectifier;
        // The usual activations take two instructions where the general one takes five.
        if (r.threshold == INFINITY && r.slope <= 1 && r.slope != 0)
          return fill<First, Pool>(y, [=](Vec x) INLINED { return greater(x * r.slope, x); });
        if (r.slope == 0)
          return fill<First, Pool>(y, [=](Vec x) INLINED { return lesser(splat(r.threshold), greater(Vec{}, x)); });
        fill<First, Pool>(y, r);
      });
    });
    return 1;
  }

  template <bool First, bool Pool, class Rectify>
  void fill(Index y, const Rectify rectify) {
    const float* upper = input_->at(y << Pool, inside.left << Pool);
    const float* lower = input_->at((y << Pool) + Pool, inside.left << Pool);
    float* to = slot(y, inside.left);
    for_each_stretch(inside.width(), pitch, [&, step = pitch](Index c, Index begin, Index end) INLINED {
      const Vec scale = load(k_.scale + c), shift = load(k_.shift + c), gain = load(k_.gain + c);
      auto f = [&](const float* from) INLINED {
        return First ? rectify(load(from)) * scale + shift : rectify(load(from) * scale + shift);
      };
      for (Index i = begin; i < end; i += step) {
        const Index j = 2 * i - c;
        const Vec v = Pool ? (f(upper + j) + f(upper + j + step)) + (f(lower + j) + f(lower + j + step)) : f(upper + i);
        store(to + i, v * gain);
      }
    });
  }

  StagePtr input_;
  Coefficients k_;
};

// The gradient of Pointwise's input. With g the gradient of the normalisation's output and u its
// input, also sums g and g (u - mean), from which the four BatchNorm gradients follow.
class PointwiseGradient final : public Stage {
 public:
  PointwiseGradient(StagePtr grad, StagePtr input, const PointwiseSpec& spec, double* totals)
      : Stage(input->shape), grad_(std::move(grad)), input_(std::move(input)), k_(spec, shape.channels), sums_(totals, shape) {}

  void open(const Window& window, Index depth) override {
    reserve(window, depth);
    const int pool = k_.spec.pool;
    pooled_ = {window.image, inside.top >> pool, inside.bottom >> pool, inside.left >> pool, inside.right >> pool};
    grad_->open(pooled_, 1);
    input_->open(inside, 1);
    k_.open(window.image);
  }

 private:
  Index compute(Index y) override {
    with_flag(k_.spec.rectifier.first, [&](auto first) {
      with_flag(k_.spec.pool, [&](auto pool) { fill<decltype(first)::value, decltype(pool)::value>(y); });
    });
    return 1;
  }

  template <bool First, bool Pool>
  void fill(Index y) {
    float* to = slot(y, inside.left);
    // Pooling drops an odd last row and column.
    const Index pixels = pooled_.has_row(y >> Pool) ? pooled_.width() << Pool : 0;
    std::fill(to + pixels * pitch, to + inside.width() * pitch, 0.f);
    if (pixels == 0) return;
    const float *grad = grad_->at(y >> Pool, pooled_.left), *from = input_->at(y, inside.left);
    const Rectifier rectify = k_.spec.rectifier;
    for_each_stretch(pooled_.width(), pitch, [&, step = pitch](Index c, Index begin, Index end) INLINED {
      const Vec scale = load(k_.scale + c), shift = load(k_.shift + c), gain = load(k_.gain + c), mean = load(k_.mean + c);
      Vec sum = {}, products = {};
      for (Index i = begin; i < end; i += step) {
        unroll<1 + Pool>([&](auto dx) INLINED {
          const Index j = Pool ? 2 * i - c + dx * step : i;
          const Vec z = load(from + j), outer = load(grad + i) * gain;
          const Vec g = First ? outer : rectify.backward(z * scale + shift, outer);
          sum += g, products += g * ((First ? rectify(z) : z) - mean);
          store(to + j, First ? rectify.backward(z, g * scale) : g * scale);
        });
      }
      sums_.add(c, sum, products);
    });
    sums_.end_row();
  }

  StagePtr grad_, input_;
  Coefficients k_;
  ChannelSums sums_;
  Window pooled_{};
};

// What reaches a convolution's output z through its batch statistics: with u what BatchNorm sees,
// the gradient of u is offset + factor (u - mean).
struct MomentsSpec {
  Rectifier rectifier;
  Tensor z, mean, offset, factor;
};

// The whole gradient of z: that of z itself plus that of its statistics.
class OutputGradient final : public Stage {
 public:
  OutputGradient(StagePtr grad, const MomentsSpec& spec)
      : Stage(grad->shape),
        grad_(std::move(grad)),
        z_(spec.z),
        rectifier_(spec.rectifier),
        mean_(per_channel(spec.mean, shape.channels)),
        offset_(per_channel(spec.offset, shape.channels)),
        factor_(per_channel(spec.factor, shape.channels)) {}

  void open(const Window& window, Index depth) override {
    reserve(window, depth);
    grad_->open(inside, 1);
    z_.open(inside, 1);
  }

 private:
  Index compute(Index y) override {
    const float *grad = grad_->at(y, inside.left), *from = z_.at(y, inside.left);
    float* to = slot(y, inside.left);
    with_flag(rectifier_.first, [&, rectify = rectifier_](auto first) {
      for_each_stretch(inside.width(), pitch, [&, step = pitch](Index c, Index begin, Index end) INLINED {
        const Vec mean = load(mean_ + c), offset = load(offset_ + c), factor = load(factor_ + c);
        for (Index i = begin; i < end; i += step) {
          const Vec z = load(from + i), g = offset + factor * ((first ? rectify(z) : z) - mean);
          store(to + i, load(grad + i) + (first ? rectify.backward(z, g) : g));
        }
      });
    });
    return 1;
  }

  StagePtr grad_;
  TensorRows z_;
  Rectifier rectifier_;
  Buffer mean_, offset_, factor_;
};

}  // namespace stegfast
