// What the three kinds of convolution share.
//
// A convolution's input gradient is the same convolution, run on the output gradient with the
// weights flipped and their channel axes swapped. So each kind has one stage for both directions.
// Run backward, it can also be given the forward input as a partner, and then sums the weight
// gradient from the rows that it holds anyway.
#pragma once

#include "stage.h"

namespace stegfast {

enum class Kind { depthwise, one_by_one, winograd3, winograd5 };

// A convolution's weights, laid out once per call and shared by the workers.
struct Filters {
  Filters(const Tensor& weight, const Tensor& bias, bool depthwise, Index channels, bool backward)
      : weight(weight),
        size(weight.size[2]),
        kind(depthwise ? Kind::depthwise : size == 1 ? Kind::one_by_one : size == 3 ? Kind::winograd3 : Kind::winograd5),
        backward(backward),
        inputs(depthwise ? 1 : weight.size[backward ? 0 : 1]),
        outputs(weight.size[backward && !depthwise ? 1 : 0]),
        pitch(round_up(outputs, kLanes)),
        bias(per_channel(backward ? Tensor() : bias, outputs)) {
    require(weight.size[3] == size && (size == 3 || (!depthwise && (size == 1 || size == 5))), "unsupported kernel size");
    require(channels == (depthwise ? outputs : inputs) && (!depthwise || weight.size[1] == 1),
            "the weight does not match the number of input channels");
  }

  // One input channel's taps for a vector of outputs, in this direction.
  template <int Size>
  void read(Index input, Index first_output, Vec (&taps)[Size][Size]) const {
    float lanes[Size * Size][kLanes] = {};
    const bool swap = backward && kind != Kind::depthwise;
    for (Index lane = 0; lane < std::min<Index>(kLanes, outputs - first_output); ++lane) {
      const float* from = swap ? weight.at(input, first_output + lane) : weight.at(first_output + lane, input);
      for (int t = 0; t < Size * Size; ++t) lanes[t][lane] = from[backward ? Size * Size - 1 - t : t];
    }
    std::memcpy(taps, lanes, sizeof lanes);
  }

  Tensor weight;  // contiguous
  Index size;
  Kind kind;
  bool backward;
  Index inputs, outputs, pitch;
  Buffer bias, packed;
};

// A backward stage's extra work. Sums cover `owned` alone, since windows overlap at their edges.
struct WeightGradient {
  StagePtr partner;        // null if the weight needs no gradient
  float* weight = nullptr;  // this worker's part, in the weight's shape
  double* bias = nullptr;
  const Window* owned = nullptr;
  bool sums_only = false;  // nobody reads the stage's rows
};

class Convolution : public Stage {
 public:
  Convolution(StagePtr input, const Filters& filters, WeightGradient gradient)
      : Stage({filters.outputs, input->shape.height, input->shape.width}),
        input_(std::move(input)),
        filters_(filters),
        gradient_(std::move(gradient)) {}

  // Writes the summed weight gradient, after the last window.
  virtual void finish() = 0;

 protected:
  void add_bias_gradient(Index y) {
    if (!gradient_.bias || !gradient_.owned->has_row(y)) return;
    const float* row = input_->at(y, gradient_.owned->left);
    const Index step = input_->pitch;
    Buffer sums = Buffer::zeros(step);
    for_each_stretch(gradient_.owned->width(), step, [&](Index c, Index begin, Index end) INLINED {
      Vec sum = {};
      for (Index i = begin; i < end; i += step) sum += load(row + i);
      store(sums + c, load(sums + c) + sum);
    });
    for (Index c = 0; c < input_->shape.channels; ++c) gradient_.bias[c] += sums[c];
  }

  StagePtr input_;
  const Filters& filters_;
  WeightGradient gradient_;
};

}  // namespace stegfast
