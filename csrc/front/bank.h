// A bank of filters with its min/max maps and activation, applied to one chunk at a time.
#pragma once

#include "fixed_filters.h"
#include "../core/gemm.h"

namespace stegfast {

enum class Truncation { none, tlu, tanh };

// Mirrors stegfast.spec.Bank, with its tensors. Without a weight the filters are the fixed ones.
struct BankSpec {
  bool linear, dct, minmax, distinct, normalize;
  Index channels;  // per plane; those past the last filter are zero
  Truncation activation;
  double threshold;
  Geometry geometry;
  Tensor weight, bias;
};

// Each worker has its own. Scratch rows: the linear responses, the 10 extremes, and a row of zeros.
// An output channel is one of these rows times a sign.
class Bank {
 public:
  Bank(const BankSpec& spec, const Tensor& image)
      : spec_(spec),
        image_(image),
        taps_(spec.geometry.taps()),
        terms_(taps_ + bool(spec.bias)),
        linear_(spec.weight ? spec.weight.size[0] : kSrm + kDistinctDct),
        zero_row_(linear_ + 2 * kGroups),
        patches_((taps_ + 1) * kPitch),
        responses_((zero_row_ + 1) * kPitch),
        divisor_(zero_row_, 1.f) {
    std::fill_n(responses_ + zero_row_ * kPitch, kPitch, 0.f);
    spec.weight ? copy_weights() : set_divisors();
    list_channels();
  }

  // Computes the chunk's output channels; `channel` and `write_pixels` then read them.
  void forward(const Chunk& chunk) {
    respond(chunk);
    const Vec threshold = splat(spec_.threshold);
    auto each = [&](auto activate) {
      for (Index row : shown_) {
        float* values = responses_ + row * kPitch;
        const Vec scale = splat(1 / divisor_[row]);
#pragma GCC unroll 4
        for (Index p = 0; p < chunk.count; p += kLanes) store(values + p, activate(load(values + p) * scale));
      }
    };
    if (spec_.activation == Truncation::tlu) each([=](Vec v) { return clamp(v, threshold); });
    if (spec_.activation == Truncation::tanh) each([=](Vec v) { return threshold * tanh(v); });
    if (spec_.activation == Truncation::none && !spec_.weight) each([](Vec v) { return v; });
  }

  auto channel(Index k) const {
    return [values = responses_ + channels_[k].row * kPitch, sign = channels_[k].sign](Index p) {
      return sign * load(values + p);
    };
  }

  // Channels last, `pitch` floats a pixel. Writes whole vectors of pixels and of channels.
  void write_pixels(Index count, float* to, Index pitch) const {
    transpose(spec_.channels, count, to, pitch, [&](Index k, Index p) INLINED { return channel(k)(p); });
  }

  // Turns the gradient of the chunk's channels into that of its linear responses. read(k) gives
  // channel k's, readable in whole vectors.
  template <class Read>
  void backward(const Chunk& chunk, Read read) {
    if (!grads_) grads_ = Buffer((zero_row_ + 1) * kPitch), patch_grads_ = Buffer(taps_ * kPitch);
    const Index count = chunk.count;
    respond(chunk);
    std::vector<char> started(zero_row_ + 1);
    for (Index k = 0; k < spec_.channels; ++k) {
      const Channel& channel = channels_[k];
      if (channel.row != zero_row_) differentiate(channel, read(k), count, std::exchange(started[channel.row], true));
    }
    for (Index row = 0; row < zero_row_; ++row)
      if (!started[row] && (spec_.minmax || row < linear_)) std::fill_n(grads_ + row * kPitch, round_up(count, kLanes), 0.f);
    if (spec_.minmax)
      share_extremes(responses_, responses_ + linear_ * kPitch, grads_ + linear_ * kPitch, grads_, count);
  }

  // After `backward`: adds the chunk's part to the image's gradient.
  void add_image_grad(const Chunk& chunk, const Tensor& image_grad) {
    if (spec_.weight) {
      const Term term{weights_, grads_, linear_};
      multiply({&term, 1, 1, taps_ + 1, kPitch, patch_grads_, kPitch}, taps_, chunk.count);
    } else {
      spec_.dct ? apply_dct<true>(grads_ + kSrm * kPitch, patch_grads_, chunk.count) : patch_grads_.clear();
      if (spec_.linear || spec_.minmax) apply_srm<true>(grads_, patch_grads_, chunk.count);
    }
    scatter(patch_grads_, spec_.geometry, chunk, image_grad);
  }

  // After `backward`: adds the chunk's part to the weights' gradient, for `flush_weight_grad`.
  void add_weight_grad(const Chunk& chunk) {
    if (!lane_sums_) lane_sums_ = Buffer::zeros(linear_ * terms_ * kLanes);
    for (Index k = 0; k < linear_; ++k) store(grads_ + k * kPitch + chunk.count, Vec{});
    add_inner_products(grads_, linear_, patches_, terms_, kPitch, chunk.count, lane_sums_);
  }

  // Moves that gradient into sums of shape (filters, taps + 1), the bias last.
  void flush_weight_grad(double* sums) {
    if (!lane_sums_) return;
    const float* lanes = lane_sums_;
    for (Index k = 0; k < linear_; ++k)
      for (Index t = 0; t < terms_; ++t, lanes += kLanes) sums[k * (taps_ + 1) + t] += total(load(lanes));
    lane_sums_ = Buffer();
  }

 private:
  struct Channel {
    Index row;
    float sign;
  };

  // The bias is one more tap, over a patch row of ones.
  void copy_weights() {
    const Tensor& w = spec_.weight;
    require(linear_ >= kSrm || (spec_.linear && !spec_.minmax), "min/max maps need the 30 SRM filters");
    require(!spec_.bias || spec_.bias.count() == linear_, "the bias does not match the weight");
    weights_ = Buffer(linear_ * (taps_ + 1));
    for (Index k = 0; k < linear_; ++k) {
      std::copy_n(w.at(k), taps_, weights_ + k * (taps_ + 1));
      weights_[k * (taps_ + 1) + taps_] = spec_.bias ? *spec_.bias.at(k) : 0;
    }
    std::fill_n(patches_ + taps_ * kPitch, kPitch, 1.f);
  }

  // Dividing last keeps ties and the clamp's bound exact on integer pixels.
  void set_divisors() {
    std::fill_n(&divisor_[kSrm], kDistinctDct, kDctDivisor);
    for (int group = 0; spec_.normalize && group < kGroups; ++group) {
      std::fill(&divisor_[kGroupStart[group]], &divisor_[kGroupStart[group + 1]], kGroupDivisor[group]);
      std::fill_n(&divisor_[linear_ + 2 * group], 2, kGroupDivisor[group]);
    }
  }

  void list_channels() {
    auto show = [&](Index begin, Index end, bool as_channels) {
      for (Index row = begin; row < end; ++row) {
        shown_.push_back(row);
        if (as_channels) channels_.push_back({row, 1});
      }
    };
    if (spec_.weight) {
      show(!spec_.linear && spec_.minmax ? kSrm : 0, linear_, true);
    } else {
      if (spec_.linear) show(0, kSrm, true);
      if (spec_.dct) show(kSrm, linear_, spec_.distinct);
      // On five samples, frequency 5 is zero, 6 is minus 4, and 7 is minus 3.
      constexpr int alias[8] = {0, 1, 2, 3, 4, 0, 4, 3}, sign[8] = {1, 1, 1, 1, 1, 0, -1, -1};
      for (int k = 0; spec_.dct && !spec_.distinct && k < 64; ++k) {
        const float product = sign[k / 8] * sign[k % 8];
        channels_.push_back(product ? Channel{kSrm + 5 * alias[k / 8] + alias[k % 8], product} : Channel{zero_row_, 1});
      }
    }
    if (spec_.minmax) show(linear_, zero_row_, true);
    require(Index(channels_.size()) <= spec_.channels, "the bank has more filters than output channels");
    channels_.resize(round_up(spec_.channels, kLanes), {zero_row_, 1});
  }

  void respond(const Chunk& chunk) {
    gather(image_, spec_.geometry, chunk, patches_);
    if (spec_.weight) {
      const Term term{weights_, patches_, terms_};
      multiply({&term, 1, taps_ + 1, 1, kPitch, responses_, kPitch}, linear_, chunk.count);
    } else {
      if (spec_.linear || spec_.minmax) apply_srm<false>(patches_, responses_, chunk.count);
      if (spec_.dct) apply_dct<false>(patches_, responses_ + kSrm * kPitch, chunk.count);
    }
    if (spec_.minmax) find_extremes(responses_, responses_ + linear_ * kPitch, chunk.count);
  }

  // Takes a channel's gradient back through its sign, the activation and the division.
  void differentiate(const Channel& channel, const float* from, Index count, bool add) {
    const float* values = responses_ + channel.row * kPitch;
    float* to = grads_ + channel.row * kPitch;
    const float divisor = divisor_[channel.row];
    const Vec scale = splat(1 / divisor), gain = channel.sign * scale;
    const Vec threshold = splat(spec_.threshold), bound = splat(spec_.threshold * divisor);
    auto each = [&](auto through) {
#pragma GCC unroll 4
      for (Index p = 0; p < count; p += kLanes) {
        const Vec grad = through(load(values + p), load(from + p) * gain);
        store(to + p, add ? load(to + p) + grad : grad);
      }
    };
    if (spec_.activation == Truncation::none) each([](Vec, Vec g) { return g; });
    if (spec_.activation == Truncation::tlu) each([=](Vec v, Vec g) { return magnitude(v) <= bound ? g : Vec{}; });
    if (spec_.activation == Truncation::tanh) each([=](Vec v, Vec g) { return g * threshold * tanh_derivative(v * scale); });
  }

  const BankSpec& spec_;
  const Tensor& image_;
  const Index taps_, terms_, linear_, zero_row_;
  Buffer patches_, responses_, weights_, grads_, patch_grads_, lane_sums_;
  std::vector<float> divisor_;
  std::vector<Index> shown_;  // the rows that some channel reads
  std::vector<Channel> channels_;
};

}  // namespace stegfast
