// The stages at the ends of a sweep, which read and write whole tensors.
#pragma once

#include "stage.h"

namespace stegfast {

inline Shape shape_of(const Tensor& t) { return {t.size[1], t.size[2], t.size[3]}; }

// Whether each row is one run of pixels, each with all its channels.
inline bool has_packed_rows(const Tensor& t) {
  return (t.size[1] == 1 || t.stride[1] == 1) && (t.size[3] == 1 || t.stride[3] == t.size[1]);
}

// Asks for the row of a channels-last tensor that comes one band of Winograd tiles after this one.
template <class Scalar>
void prefetch_row(const Scalar* row, const Tensor& t, Index pixels) {
  const Index ahead = std::max<Index>(4, 384 / pixels);
  PrefetchQueue::mine().add(row, ahead * t.stride[2] * sizeof *row, pixels * t.size[1] * sizeof *row);
}

// The rows of a tensor with any strides and type. Channels-last rows of floats are read where they lie.
class TensorRows final : public Stage {
 public:
  explicit TensorRows(const Tensor& x)
      : Stage(shape_of(x), has_packed_rows(x) ? x.size[1] : shape_of(x).pitch()), x_(x) {}

  bool lends() const { return x_.type == Type::float32 && has_packed_rows(x_); }

 private:
  Window open_inputs() override { return inside; }

  Index compute(Index y) override {
    with_pixel_type(x_.type, [&](auto type) { fill<decltype(type)>(y); });
    return 1;
  }

  template <class T>
  void fill(Index y) {
    using Scalar = typename T::Scalar;
    const Scalar* from = x_.at<Scalar>(image, 0, y, inside.left);
    const Index channels = shape.channels, count = inside.width(), step = pitch;
    const Index next_channel = x_.stride[1], next_pixel = x_.stride[3];
    const Index room = x_.at<Scalar>(x_.size[0] - 1, channels - 1, shape.height - 1, shape.width - 1) - from;
    if (has_packed_rows(x_)) {
      prefetch_row(from, x_, count);
      if (lends() && !has_margins() && room >= count * step + kOverhang)
        return borrow(y, reinterpret_cast<const float*>(from));
      return read_run<T>(from, 1, count * step, claim(y, inside.left));
    }
    float* to = claim(y, inside.left);
    if (next_pixel == 1 && room >= (channels - 1) * next_channel + round_up(count, kLanes)) {
      transpose(step, count, to, step,
                [=](Index c, Index x) INLINED { return c < channels ? read<T>(from + c * next_channel + x) : Vec{}; });
    } else {
      for (Index x = 0; x < count; ++x) read_run<T>(from + x * next_pixel, next_channel, channels, to + x * step);
    }
  }

  const Tensor& x_;
};

// The front end's rows, computed from a one-plane image as they are needed.
class ResidualRows final : public Stage {
 public:
  ResidualRows(const BankSpec& spec, const Tensor& image)
      : Stage({spec.channels, spec.geometry.height(image), spec.geometry.width(image)}), bank_(spec, image) {
    spec.geometry.check(image);
  }

 private:
  Window open_inputs() override { return inside; }

  Index compute(Index y) override {
    const Index step = round_up(ceil_div(inside.width(), ceil_div(inside.width(), kChunk)), kLanes);
    float* to = claim(y, inside.left);
    for (Index x = inside.left; x < inside.right; x += step, to += step * pitch) {
      const Chunk chunk{image, 0, y * shape.width + x, std::min(step, inside.right - x)};
      bank_.forward(chunk);
      bank_.write_pixels(chunk.count, to, pitch);
    }
    return 1;
  }

  Bank bank_;
};

// A dense output, either channels last or contiguous.
struct Output {
  explicit Output(const Tensor& tensor) : tensor(tensor), streaming(prepare_output(tensor)) {}

  const Tensor& tensor;
  const bool streaming;
};

class Writer final : public Stage {
 public:
  Writer(Stage* input, const Output& out)
      : Stage(input->shape), input_(input), out_(out.tensor), streaming_(out.streaming) {
    is_sink = true;
  }

 private:
  Window open_inputs() override {
    input_.open(inside);
    line_ = round_up(inside.width(), kLanes) + kLanes;
    if (line_ * pitch > room_) room_ = line_ * pitch, scratch_ = Buffer(room_);
    return inside;
  }

  Index compute(Index y) override {
    with_float_type(out_.type, [&](auto type) { write<decltype(type)>(y); });
    return 1;
  }

  template <class T>
  void write(Index y) {
    const Index channels = shape.channels, count = inside.width(), step = input_->pitch;
    const float* row = input_.at(y, inside.left);
    auto* to = out_.at<typename T::Scalar>(image, 0, y, inside.left);
    float* scratch = scratch_;
    auto copy = [&](const float* from, Index offset, Index length) {
      write_run<T>(to + offset, length, streaming_, [=](Index i) { return load(from + i); });
    };
    if (!has_packed_rows(out_)) {
      transpose(count, channels, scratch, line_,
                [=](Index x, Index c) INLINED { return x < count ? load(row + x * step + c) : Vec{}; });
      for (Index c = 0; c < channels; ++c) copy(scratch + c * line_, c * out_.stride[1], count);
      return;
    }
    if (!streaming_) prefetch_row(to, out_, count);
    if (step == channels) return copy(row, 0, count * channels);
    // A stretch at a time stays in the L1 cache, and keeps its place within a cache line.
    for (Index first = 0; first < count; first += 64) {
      const Index pixels = std::min<Index>(64, count - first);
      for (Index x = 0; x < pixels; ++x)
        for (Index c = 0; c < channels; c += kLanes)
          store(scratch + x * channels + c, load(row + (first + x) * step + c));
      copy(scratch, first * channels, pixels * channels);
    }
  }

  Reader input_;
  const Tensor& out_;
  const bool streaming_;
  Index line_ = 0, room_ = 0;
  Buffer scratch_;
};

}  // namespace stegfast
