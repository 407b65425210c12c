// Builds pipelines of stages for the forward and backward passes, and runs them over windows.
#pragma once

#include <deque>
#include <optional>

#include "pointwise.h"
#include "separable.h"
#include "winograd.h"

namespace stegfast {

// From one convolution's raw output to the next one's. Any part may be absent.
struct Link {
  std::optional<PointwiseSpec> pointwise;
  Tensor depthwise, weight, bias;
};

// A tensor of features, or an image with the front end that turns it into features.
struct Source {
  Tensor x;
  std::optional<BankSpec> bank;

  StagePtr rows() const {
    if (bank) return std::make_unique<ResidualRows>(*bank, x);
    return std::make_unique<TensorRows>(x);
  }
  Index channels() const { return bank ? bank->channels : x.size[1]; }
};

inline void pack_filters(std::deque<Filters>& all, Index workers) {
  for (Filters& f : all) {
    const bool direct = f.kind == Kind::depthwise || f.kind == Kind::one_by_one;
    f.packed = Buffer(direct ? f.size * f.size * f.inputs * f.pitch
                             : winograd::kPoints * winograd::point_pitch(f.inputs, f.pitch));
  }
  in_parallel(workers, [&](Share share) {
    constexpr void (*pack[])(Filters&, Index) = {pack_direct<3>, pack_direct<1>, winograd::pack<3>, winograd::pack<5>};
    for (Filters& f : all)
      for (Index input = share.begin(f.inputs); input < share.end(f.inputs); ++input) pack[int(f.kind)](f, input);
  });
}

inline std::unique_ptr<Convolution> convolve(StagePtr input, const Filters& f, WeightGradient gradient = {}) {
  if (f.kind == Kind::depthwise) return std::make_unique<Depthwise>(std::move(input), f, std::move(gradient));
  if (f.kind == Kind::one_by_one) return std::make_unique<OneByOne>(std::move(input), f, std::move(gradient));
  if (f.kind == Kind::winograd3) return std::make_unique<winograd::Winograd<3>>(std::move(input), f, std::move(gradient));
  return std::make_unique<winograd::Winograd<5>>(std::move(input), f, std::move(gradient));
}

// Cuts a batch into strips narrow enough for the cache, and deals their rows out evenly. Cuts fall
// on multiples of four, so that no tile belongs to two windows.
template <class F>
void for_each_window(Index images, const Shape& shape, Index max_width, Share share, F f) {
  const Index width = round_up(ceil_div(shape.width, ceil_div(shape.width, max_width)), 4);
  const Index strips = ceil_div(shape.width, width), bands = ceil_div(shape.height, 4), total = images * strips * bands;
  for (Index band = share.begin(total); band < share.end(total);) {
    const Index first = band % bands, count = std::min(bands - first, share.end(total) - band);
    const Index left = band / bands % strips * width;
    f(shape.clip({band / bands / strips, 4 * first, 4 * (first + count), left, left + width}));
    band += count;
  }
}

constexpr Index kStripWidth = 384;

inline void check_shape(const Tensor& t, Index images, const Shape& shape) {
  require(t.size == std::array{images, shape.channels, shape.height, shape.width}, "a tensor has the wrong shape");
}

// Runs the links in one sweep, into the channels-last `out`. If `moments` (float64, of shape
// (workers, 2, channels)) is given, adds to it the sums of what the next BatchNorm will see.
inline void links_forward(const Source& source, const std::vector<Link>& links, const Tensor& out,
                          Rectifier next, const Tensor& moments, Index workers) {
  if (source.bank) source.bank->geometry.check(source.x);
  std::deque<Filters> filters;
  Index channels = source.channels(), pools = 0;
  for (const Link& link : links) {
    pools += link.pointwise && link.pointwise->pool;
    if (link.depthwise) filters.emplace_back(link.depthwise, Tensor(), true, channels, false);
    if (link.weight) channels = filters.emplace_back(link.weight, link.bias, false, channels, false).outputs;
  }
  if (!filters.empty()) pack_filters(filters, workers);
  const RowWriter writer(out, prepare_output(out));

  in_parallel(workers, [&](Share share) {
    StagePtr rows = source.rows();
    auto filter = filters.begin();
    for (const Link& link : links) {
      if (link.pointwise) rows = std::make_unique<Pointwise>(std::move(rows), *link.pointwise);
      if (link.depthwise) rows = convolve(std::move(rows), *filter++);
      if (link.weight) rows = convolve(std::move(rows), *filter++);
    }
    check_shape(out, source.x.size[0], rows->shape);
    std::optional<Moments> sums;
    if (moments) sums.emplace(moments.at<double>(share.worker), rows->shape, next);
    for_each_window(out.size[0], rows->shape, std::max<Index>(kStripWidth >> pools, 4), share, [&](const Window& window) {
      rows->open(window, 1);
      for (Index y = window.top; y < window.bottom; ++y) {
        const float* row = rows->at(y, window.left);
        if (sums) sums->add(row, window.width());
        writer.write(row, window, y);
      }
    });
  });
}

// What a backward pass is asked for. All but x start at zero, and have a part for each worker.
struct LinkGradients {
  Tensor x;                  // channels last
  Tensor norm;               // float64 (workers, 2, channels): see PointwiseGradient
  Tensor depthwise, weight;  // float32 (workers, elements)
  Tensor bias;               // float64 (workers, channels)
};

// One sweep gives all of a link's gradients. What the forward pass fed the convolution is computed
// again from the source.
inline void link_backward(const Source& source, const Link& link, const Tensor& grad,
                          const std::optional<MomentsSpec>& moments, const LinkGradients& wanted, Index workers) {
  if (source.bank) source.bank->geometry.check(source.x);
  const bool past_convolution = wanted.x || wanted.norm, past_weight = past_convolution || wanted.depthwise;
  std::deque<Filters> filters;
  const Filters *weight = nullptr, *depthwise = nullptr, *depthwise_forward = nullptr;
  if (link.weight) weight = &filters.emplace_back(link.weight, Tensor(), false, grad.size[1], true);
  if (link.depthwise) {
    depthwise = &filters.emplace_back(link.depthwise, Tensor(), true, source.channels(), true);
    depthwise_forward = &filters.emplace_back(link.depthwise, Tensor(), true, source.channels(), false);
  }
  if (weight && (past_weight || depthwise)) pack_filters(filters, workers);
  const RowWriter writer(wanted.x, wanted.x && prepare_output(wanted.x));

  in_parallel(workers, [&](Share share) {
    auto features = [&]() -> StagePtr {
      return link.pointwise ? std::make_unique<Pointwise>(source.rows(), *link.pointwise) : source.rows();
    };
    const Shape shape = features()->shape;
    check_shape(grad, source.x.size[0], {weight ? link.weight.size[0] : shape.channels, shape.height, shape.width});
    require(!weight || weight->outputs == shape.channels, "the weight does not match the number of input channels");

    Window owned{};
    std::vector<Convolution*> summing;
    StagePtr rows = std::make_unique<TensorRows>(grad);
    auto back_through = [&](const Filters& f, StagePtr partner, const Tensor& sums, const Tensor& bias, bool further) {
      auto stage = convolve(std::move(rows), f,
                            {std::move(partner), sums ? sums.at(share.worker) : nullptr,
                             bias ? bias.at<double>(share.worker) : nullptr, &owned, !further});
      if (sums) summing.push_back(stage.get());
      rows = std::move(stage);
    };
    if (moments) {
      check_shape(moments->z, grad.size[0], rows->shape);
      rows = std::make_unique<OutputGradient>(std::move(rows), *moments);
    }
    if (weight) {
      StagePtr partner = wanted.weight ? features() : nullptr;
      if (partner && depthwise) partner = convolve(std::move(partner), *depthwise_forward);
      back_through(*weight, std::move(partner), wanted.weight, wanted.bias, past_weight);
    }
    if (depthwise && past_weight)
      back_through(*depthwise, wanted.depthwise ? features() : nullptr, wanted.depthwise, {}, past_convolution);
    const bool pooled = link.pointwise && past_convolution && link.pointwise->pool;
    if (link.pointwise && past_convolution)
      rows = std::make_unique<PointwiseGradient>(std::move(rows), source.rows(), *link.pointwise, wanted.norm.at<double>(share.worker));

    for_each_window(grad.size[0], shape, kStripWidth, share, [&](const Window& window) {
      owned = window;
      Window swept = window.scaled(1 + pooled);
      if (window.bottom == shape.height) swept.bottom = rows->shape.height;
      if (window.right == shape.width) swept.right = rows->shape.width;
      rows->open(swept, 1);
      for (Index y = swept.top; y < swept.bottom; ++y) {
        const float* row = rows->at(y, swept.left);
        if (wanted.x) writer.write(row, swept, y);
      }
    });
    for (Convolution* stage : summing) stage->finish();
  });
}

}  // namespace stegfast
