// A sweep as the kernels see it. These records mirror those of stegfast/spec/steps.py.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "../front/bank.h"

namespace stegfast {

using Slot = Index;  // names a tensor of the program
constexpr Slot kNone = -1;

// Output (y, x) reads the inputs (y * stride - top + i * dilation, x * stride - left + j * dilation).
struct Stencil {
  Index rows, columns, stride, dilation, top, left;

  Index taps() const { return rows * columns; }
};

enum class Method { depthwise, direct, winograd, wide };

struct Conv {
  Slot weight, bias;
  Index groups;
  Stencil stencil;
  Method method;
  bool shorts;  // 16-bit products
};
struct Pool {
  Stencil stencil;
  bool count_padding;
};
struct Norm {
  Slot mean, variance, weight, bias;
  double eps;
};
struct Moments {
  Slot variance;  // the step's result is the mean
};
struct Activation {
  enum Kind { leaky, abs, clamp, hardtanh, tanh, elu } kind;
  float slope, low, high;

  // Whether the output alone gives the derivative.
  bool tells_derivative() const {
    return kind == hardtanh || kind == tanh || kind == elu || (kind == leaky && slope >= 0);
  }
};
struct Add {
  Slot other;
};
struct Scale {
  float factor;
  Slot mask;  // (N, C)
};

template <class... F>
struct Overloads : F... {
  using F::operator()...;
};
template <class... F>
Overloads(F...) -> Overloads<F...>;

struct Step {
  std::variant<BankSpec, Conv, Pool, Norm, Moments, Activation, Add, Scale> op;
  Slot source, result;
  std::vector<Slot> reads;  // the source, and every slot that the op names as an input
};

struct Shape {
  Index channels, height, width;

  Index pitch() const { return round_up(channels, kLanes); }
};

struct Tensors : std::map<Slot, Tensor> {
  // An empty tensor if there is none.
  const Tensor& operator()(Slot slot) const {
    static const Tensor none;
    const auto found = find(slot);
    return found == end() ? none : found->second;
  }
};

struct Program {
  std::vector<Step> steps;
  Index images;
  std::map<Slot, Shape> shapes;  // of the feature maps

  void check(Slot slot, const Tensor& t) const {
    const Shape& s = shapes.at(slot);
    require(t.size == std::array{images, s.channels, s.height, s.width}, "a tensor has the wrong shape");
  }
};

// A per-channel tensor, or `absent` for each channel, then zeros up to a whole vector.
inline Buffer per_channel(const Tensor& values, Index channels, float absent = 0) {
  require(!values || values.count() == channels, "a parameter does not match the number of channels");
  Buffer padded = Buffer::zeros(round_up(channels, kLanes));
  for (Index c = 0; c < channels; ++c) padded[c] = values ? *values.at(c) : absent;
  return padded;
}

}  // namespace stegfast
