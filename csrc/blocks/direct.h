// Convolutions of any size, stride and padding, computed tap by tap: dense ones as matrix products,
// and depthwise ones and pools lane by lane.
#pragma once

#include "filters.h"

namespace stegfast {

// packed[tap][input][output]
inline void pack_direct(Filters& f, Index first, Index count) {
  const Vectors taps(count * f.taps);
  for (Index c = 0; c < f.pitch; c += kLanes) {
    f.read(first, count, c, taps.get());
    for (Index i = 0; i < count; ++i)
      for (Index t = 0; t < f.taps; ++t)
        store(f.packed + (t * f.inputs + first + i) * f.pitch + c, taps.get()[i * f.taps + t]);
  }
}

// Slides a stencil over a stage's rows, or its transpose over a gradient's.
class Slider {
 public:
  struct Tap {
    const float* pixel;  // under the run's first output
    Index index, span;   // the first of `span` taps
  };
  struct Column {
    Index x, tap, span;
  };
  // Outputs x, x + spacing, .. that have the same taps, which move `step` floats for each.
  struct Run {
    Index x, count, spacing, step;
    std::vector<Tap> taps;
    std::vector<Column> columns;  // the same for every row
  };

  // If `joined`, a row of taps on neighbouring pixels counts as one. Transposed, its weights run backwards.
  Slider(Stage* input, const Stencil& stencil, bool transposed, bool joined)
      : input_(input), s_(stencil), transposed_(transposed), joined_(joined && stencil.dilation == 1) {}

  void open(const Window& w) {
    const Index height = (s_.rows - 1) * s_.dilation, width = (s_.columns - 1) * s_.dilation, stride = s_.stride;
    auto up = [&](Index n) { return n > 0 ? ceil_div(n, stride) : n / stride; };
    reach_ = transposed_ ? Window{up(w.top + s_.top - height), up(w.bottom + s_.top), up(w.left + s_.left - width),
                                  up(w.right + s_.left)}
                         : Window{w.top * stride - s_.top, (w.bottom - 1) * stride - s_.top + height + 1,
                                  w.left * stride - s_.left, (w.right - 1) * stride - s_.left + width + 1};
    input_.open(reach_, (transposed_ ? height / stride : height) + 1);
    const Index spacing = transposed_ ? stride : 1;
    runs_.resize(std::min(spacing, w.width()));
    for (Index phase = 0; phase < Index(runs_.size()); ++phase) {
      Run& run = runs_[phase];
      run.x = w.left + phase, run.count = ceil_div(w.right - run.x, spacing), run.spacing = spacing;
      run.step = stride / spacing * input_->pitch;
      run.columns.clear();
      const Index span = joined_ ? s_.columns : 1;
      for (Index j = transposed_ ? span - 1 : 0; j < s_.columns; j += span)
        if (const auto x = source(run.x, j, s_.left)) run.columns.push_back({*x, j, span});
    }
  }

  // Rows outside the image give no taps.
  const std::vector<Run>& runs(Index y) {
    for (Run& run : runs_) run.taps.clear();
    for (Index i = 0; i < s_.rows && !reach_.empty(); ++i) {
      const auto from = source(y, i, s_.top);
      if (!from || *from < 0 || *from >= input_->shape.height) continue;
      const float* row = input_.at(*from, reach_.left);
      for (Run& run : runs_)
        for (const auto& [x, j, span] : run.columns)
          run.taps.push_back({row + (x - reach_.left) * input_->pitch, i * s_.columns + j, span});
    }
    return runs_;
  }

 private:
  std::optional<Index> source(Index at, Index tap, Index padding) const {
    if (!transposed_) return at * s_.stride - padding + tap * s_.dilation;
    const Index spread = at + padding - tap * s_.dilation;
    return spread % s_.stride ? std::nullopt : std::optional(spread / s_.stride);
  }

  Reader input_;
  const Stencil s_;
  const bool transposed_, joined_;
  Window reach_{};
  std::vector<Run> runs_;
};

// Whether neighbouring pixels' channels lie end to end, and so make one term of a matrix product.
inline bool is_packed(const Stage* stage) { return stage->pitch == stage->shape.channels; }

class Direct final : public Stage {
 public:
  Direct(const Shape& shape, Stage* input, const Filters& f)
      : Stage(shape), slider_(input, f.conv.stencil, f.backward, !f.backward && is_packed(input)), f_(f) {}

 private:
  Window open_inputs() override { return slider_.open(inside), inside; }

  Index compute(Index y) override {
    const auto& runs = slider_.runs(y);
    float* to = claim(y, inside.left);
    for (const Slider::Run& run : runs) {
      terms_.clear();
      for (const Slider::Tap& tap : run.taps)
        terms_.push_back({tap.pixel, f_.packed + tap.index * f_.inputs * pitch, tap.span * f_.inputs});
      multiply({terms_.data(), Index(terms_.size()), run.step, 1, pitch, to + (run.x - inside.left) * pitch,
                run.spacing * pitch, f_.bias},
               run.count, pitch);
    }
    return 1;
  }

  Slider slider_;
  const Filters& f_;
  std::vector<Term> terms_;
};

// One filter on one plane, with pixels in the lanes in place of channels.
class PlaneFilter final : public Stage {
 public:
  PlaneFilter(const Shape& shape, Stage* input, const Filters& f)
      : Stage(shape, 1), slider_(input, f.conv.stencil, f.backward, false), f_(f) {}

  static bool takes(const Stage* input, const Filters& f) {
    return input->pitch == 1 && f.outputs == 1 && f.conv.stencil.stride == 1;
  }

 private:
  Window open_inputs() override { return slider_.open(inside), inside; }

  Index compute(Index y) override {
    const Slider::Run& run = slider_.runs(y)[0];
    float* to = claim(y, inside.left);
    for (Index x = 0; x < run.count; x += 4 * kLanes) {
      Vec sum[4];
      unroll<4>([&](auto i) INLINED { sum[i] = splat(f_.bias[0]); });
      for (const Slider::Tap& tap : run.taps)
        unroll<4>([&](auto i) INLINED { sum[i] += f_.packed[tap.index * kLanes] * load(tap.pixel + x + i * kLanes); });
      unroll<4>([&](auto i) INLINED { store(to + x + i * kLanes, sum[i]); });
    }
    return 1;
  }

  Slider slider_;
  const Filters& f_;
};

// Each channel on its own. Without filters, it takes the mean of the taps.
class Depthwise final : public Stage {
 public:
  Depthwise(const Shape& shape, Stage* input, const Stencil& s, bool transposed, const Filters* f = nullptr)
      : Stage(shape),
        span_(s.dilation == 1 && ((s.columns == 3 && s.stride == 1) ||
                                  (!transposed && s.stride == 2 && (s.columns == 3 || s.columns == 5)))
                  ? s.columns
                  : 1),
        stride_(s.stride),
        direction_(transposed ? -1 : 1),
        slider_(input, s, transposed, span_ > 1),
        f_(f),
        share_(1.f / s.taps()) {
    require(input->shape.channels == shape.channels,
            "a pool or depthwise convolution has the wrong number of channels");
  }

 private:
  Window open_inputs() override { return slider_.open(inside), inside; }

  // The usual stencils load each pixel of a row once, for all the taps that lie on it.
  Index compute(Index y) override {
    const auto& runs = slider_.runs(y);
    float* row = claim(y, inside.left);
    for (const Slider::Run& run : runs) {
      float* to = row + (run.x - inside.left) * pitch;
      span_ == 1     ? filter<1, 1>(run, to)
      : stride_ == 1 ? filter<3, 1>(run, to)
      : span_ == 3   ? filter<3, 2>(run, to)
                     : filter<5, 2>(run, to);
    }
    return 1;
  }

  template <int Span, int Stride>
  __attribute__((noinline)) void filter(const Slider::Run& run, float* to) const {
    Index i = 0;
    for (; i + 8 <= run.count; i += 8) filter<Span, Stride, 8>(run, i, to);
    for (; i + 2 <= run.count; i += 2) filter<Span, Stride, 2>(run, i, to);
    if (i < run.count) filter<Span, Stride, 1>(run, i, to);
  }

  template <int Span, int Stride, int N>
  ALWAYS_INLINE void filter(const Slider::Run& run, Index first, float* to) const {
    const Index step = run.step / Stride, out_step = run.spacing * pitch, channels = pitch;
    const float* weights = f_ ? +f_->packed : nullptr;
    for (Index c = 0; c < channels; c += kLanes) {
      Vec sum[N];
      const Vec bias = f_ ? load(f_->bias + c) : Vec{}, share = splat(share_);
      unroll<N>([&](auto i) INLINED { sum[i] = bias; });
      for (const Slider::Tap& tap : run.taps) {
        Vec weight[Span];
        unroll<Span>([&](auto j) INLINED {
          weight[j] = weights ? load(weights + (tap.index + direction_ * j) * channels + c) : share;
        });
        const float* from = tap.pixel + first * run.step + c;
        unroll<(N - 1) * Stride + Span>([&](auto x) INLINED {
          const Vec pixel = load(from);
          from += step;
          unroll<N>([&](auto i) INLINED {
            const int j = x - i * Stride, nearest = std::clamp(j, 0, Span - 1);
            if (j == nearest) sum[i] += weight[nearest] * pixel;
          });
        });
      }
      unroll<N>([&](auto i) INLINED { store(to + (first + i) * out_step + c, sum[i]); });
    }
  }

  const Index span_, stride_, direction_;
  Slider slider_;
  const Filters* f_;
  const float share_;
};

// Sums the gradient of a direct or depthwise convolution's weight.
class WeightGradient final : public Stage {
 public:
  WeightGradient(Stage* grad, Stage* input, const Filters& f, float* gradient)
      : Stage(grad->shape),
        grad_(grad),
        slider_(input, f.conv.stencil, false, f.conv.method == Method::direct && is_packed(input)),
        f_(f),
        gradient_(gradient) {
    is_sink = true;
  }

  void finish() override {
    const Vectors taps(kLanes * f_.taps);
    for (Index first = 0; sums_ && first < f_.inputs; first += kLanes) {
      const Index count = std::min<Index>(kLanes, f_.inputs - first);
      for (Index c = 0; c < pitch; c += kLanes) {
        for (Index i = 0; i < count; ++i) {
          for (Index t = 0; t < f_.taps; ++t) {
            const Index at = (t * f_.inputs + first + i) * pitch + c;
            taps.get()[i * f_.taps + t] = load(totals_ + at) + load(sums_ + at);
          }
        }
        f_.add(first, count, c, taps.get(), gradient_);
      }
    }
  }

 private:
  static constexpr Index kStretch = 64;   // pixels whose two operands fit the L1 cache
  static constexpr Index kSettle = 8192;  // pixels; summing in two levels keeps the rounding small

  Window open_inputs() override {
    grad_.open(inside), slider_.open(inside);
    if (!sums_) sums_ = Buffer::zeros(size_), totals_ = Buffer::zeros(size_);
    return inside;
  }

  Index compute(Index y) override {
    const Slider::Run& run = slider_.runs(y)[0];
    const float* grad = grad_.at(y, inside.left);
    for (Index x = 0; x < run.count; x += kStretch) {
      const Index count = std::min(kStretch, run.count - x);
      const float* from = grad + x * grad_->pitch;
      if (f_.conv.method == Method::depthwise) {
        for (Index first = 0, taps = run.taps.size(); first < taps; first += 9)
          unroll<9>([&](auto n) INLINED {
            if (std::min<Index>(9, taps - first) == n + 1) correlate<n + 1>(&run.taps[first], x, run.step, from, count);
          });
      } else {
        for (const Slider::Tap& tap : run.taps) {
          const Term term{tap.pixel + x * run.step, from, count};
          multiply<true>({&term, 1, 1, run.step, grad_->pitch, sums_ + tap.index * f_.inputs * pitch, pitch},
                         tap.span * f_.inputs, pitch);
        }
      }
    }
    if ((unsettled_ += run.count) >= kSettle) {
      for (Index i = 0; i < size_; i += kLanes) store(totals_ + i, load(totals_ + i) + load(sums_ + i));
      sums_.clear(), unsettled_ = 0;
    }
    return 1;
  }

  template <int N>
  void correlate(const Slider::Tap* taps, Index first, Index step, const float* grad, Index count) const {
    const Index grad_step = grad_->pitch;
    for (Index c = 0; c < pitch; c += kLanes) {
      Vec sum[N] = {};
      for (Index x = 0; x < count; ++x) {
        const Vec g = load(grad + x * grad_step + c);
        unroll<N>([&](auto t) INLINED { sum[t] += g * load(taps[t].pixel + (first + x) * step + c); });
      }
      unroll<N>([&](auto t) INLINED {
        float* to = sums_ + taps[t].index * pitch + c;
        store(to, load(to) + sum[t]);
      });
    }
  }

  Reader grad_;
  Slider slider_;
  const Filters& f_;  // forward
  float* gradient_;
  const Index size_ = f_.taps * f_.inputs * pitch;
  Buffer sums_, totals_;
  Index unsettled_ = 0;
};

// A depthwise convolution's multiplier: each channel is repeated, or in the backward pass each run
// of channels is summed.
class Regroup final : public Stage {
 public:
  Regroup(Index channels, Stage* input)
      : Stage({channels, input->shape.height, input->shape.width}),
        input_(input),
        repeats_(channels > input->shape.channels),
        times_(repeats_ ? channels / input->shape.channels : input->shape.channels / channels) {
    require(times_ + kLanes <= kOverhang, "the depthwise multiplier is too large");
  }

 private:
  Window open_inputs() override { return input_.open(inside), inside; }

  Index compute(Index y) override {
    constexpr Index kStretch = 32;
    const float* row = input_.at(y, inside.left);
    float* out = claim(y, inside.left);
    const Index step = input_->pitch, out_step = pitch, times = times_;
    for (Index first = 0; first < inside.width(); first += kStretch) {
      const Index count = std::min(kStretch, inside.width() - first);
      const float* from = row + first * step;
      float* to = out + first * out_step;
      for (Index c = 0; c < out_step; c += kLanes) {
        const Ints channel = lane_numbers() + int(c);
        if (repeats_) {
          const Ints lanes =
              __builtin_convertvector((__builtin_convertvector(channel, Vec) + 0.5f) / float(times), Ints) -
              int(c / times);
          for (Index x = 0; x < count; ++x)
            store(to + x * out_step + c, permute(load(from + x * step + c / times), lanes));
          continue;
        }
        for (Index at = c * times; at < std::min((c + kLanes) * times, input_->shape.channels); at += kLanes) {
          const Ints lanes = channel * int(times) - int(at);
          for (Index x = 0; x < count; ++x) {
            Vec sum = load(from + x * step + at);
            for (Index j = 1; j < times; ++j) sum += load(from + x * step + at + j);
            store(to + x * out_step + c, lanes >= 0 ? permute(sum, lanes & (kLanes - 1)) : load(to + x * out_step + c));
          }
        }
      }
    }
    return 1;
  }

  Reader input_;
  const bool repeats_;
  const Index times_;
};

}  // namespace stegfast
