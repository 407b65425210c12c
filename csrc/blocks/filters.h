// A convolution's weight, as the stages read it and as they hand over its gradient.
//
// The input gradient of a convolution is a convolution of the output gradient, with the weight's
// channel axes swapped. So every kind of stage serves both directions.
#pragma once

#include "stage.h"

namespace stegfast {

// Laid out once per call, and shared by the workers. Groups, unless depthwise, are filled with zeros.
struct Filters {
  // `from` and `to` are the channels before and after the convolution.
  Filters(const Conv& conv, const Tensor& weight, const Tensor& bias, Index from, Index to, bool backward)
      : conv(conv),
        backward(backward),
        taps(conv.stencil.taps()),
        inputs(conv.method == Method::depthwise ? 1
               : backward                       ? to
                                                : from),
        outputs(backward && conv.method != Method::depthwise ? from : to),
        pitch(round_up(outputs, kLanes)),
        bias(per_channel(backward ? Tensor() : bias, outputs)),
        weight_(weight) {
    require(weight.size == std::array{to, from / conv.groups, conv.stencil.rows, conv.stencil.columns} &&
                from % conv.groups == 0 && to % conv.groups == 0 &&
                (conv.method != Method::depthwise || conv.groups == from),
            "the weight does not match the convolution");
  }

  // to[i * taps + t] = tap t of input channel `first_input + i`, for a vector of outputs.
  void read(Index first_input, Index count, Index first_output, Vec* to) const {
    const float* from = weight_.at(0);
    for_each_block(first_input, count, first_output,
                   [&](const Lanes& lanes, Index offset, Index place, Index length) INLINED {
                     Vec block[kLanes];
                     unroll<kLanes>([&](auto lane) INLINED {
                       const Index at = lanes[lane] + offset;
                       block[lane] = lanes[lane] < 0         ? Vec{}
                                     : at + kLanes <= count_ ? load(from + at)
                                                             : load_some(from + at, count_ - at);
                       __builtin_prefetch(from + at + ahead_, 0, 2);
                     });
                     transpose(block);
                     unroll<kLanes>([&](auto i) INLINED {
                       if (i < length) to[place + i] = block[i];
                     });
                   });
  }

  // The adjoint of `read`: adds to a gradient of the weight's shape.
  void add(Index first_input, Index count, Index first_output, const Vec* from, float* gradient) const {
    for_each_block(first_input, count, first_output,
                   [&](const Lanes& lanes, Index offset, Index place, Index length) INLINED {
                     Vec block[kLanes];
                     unroll<kLanes>([&](auto i) INLINED { block[i] = i < length ? from[place + i] : Vec{}; });
                     transpose(block);
                     unroll<kLanes>([&](auto lane) INLINED {
                       float* to = gradient + lanes[lane] + offset;
                       if (lanes[lane] >= 0) store_some(to, load_some(to, length) + block[lane], length);
                     });
                   });
  }

  const Conv& conv;
  const bool backward;
  const Index taps, inputs, outputs, pitch;  // in this direction
  Buffer bias, packed;
  Buffer pairs, units;  // of a Winograd convolution with 16-bit products

 private:
  using Lanes = std::array<Index, kLanes>;

  // Where each lane's taps begin in the weight, or -1.
  ALWAYS_INLINE Lanes find(Index input, Index first_output) const {
    const Index depth = weight_.size[1];
    const bool swapped = backward && conv.method != Method::depthwise;
    const bool grouped = conv.groups > 1 && conv.method != Method::depthwise;
    Lanes lanes;
    for (Index lane = 0; lane < kLanes; ++lane) {
      const Index output = first_output + lane, filter = swapped ? input : output;
      const Index channel =
          (swapped ? output : input) - (grouped ? filter / (weight_.size[0] / conv.groups) * depth : 0);
      lanes[lane] = output < outputs && channel >= 0 && channel < depth ? (filter * depth + channel) * taps : -1;
    }
    return lanes;
  }

  // Calls f(lanes, offset from them, place among the vectors, length) for up to a vector of each
  // lane's floats. Where one input's taps follow another's, a block takes both.
  template <class F>
  ALWAYS_INLINE void for_each_block(Index first_input, Index count, Index first_output, F f) const {
    const Index run = !backward && conv.groups == 1 ? count : 1;
    for (Index input = 0; input < count; input += run) {
      const Lanes lanes = find(first_input + input, first_output);
      for (Index t = 0; t < run * taps; t += kLanes)
        f(lanes, t, input * taps + t, std::min<Index>(kLanes, run * taps - t));
    }
  }

  const Tensor& weight_;  // contiguous
  const Index count_ = weight_.count();
  const Index ahead_ = backward ? 4 * weight_.stride[0] : 64;  // floats to what is read soon
};

// Room for a number of vectors that is known only at run time.
struct Vectors : Buffer {
  explicit Vectors(Index count) : Buffer(count * kLanes) {}
  Vec* get() const { return reinterpret_cast<Vec*>(+*this); }
};

}  // namespace stegfast
