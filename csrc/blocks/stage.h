// Convolution blocks run as a pipeline of stages that pull rows of pixels from one another. Each
// keeps only its last few rows, so what passes between stages never leaves the cache. A pixel is
// `pitch` floats: its channels, then finite filler up to a whole vector.
#pragma once

#include "../front/bank.h"

namespace stegfast {

// A rectangle of one image. It may reach past the image, where pixels are zero.
struct Window {
  Index image, top, bottom, left, right;

  Index width() const { return right - left; }
  bool has_row(Index y) const { return y >= top && y < bottom; }
  Window grown(Index by) const { return {image, top - by, bottom + by, left - by, right + by}; }
  Window scaled(Index by) const { return {image, top * by, bottom * by, left * by, right * by}; }
  Window aligned(Index to) const {
    return {image, top / to * to, round_up(bottom, to), left / to * to, round_up(right, to)};
  }
};

struct Shape {
  Index channels, height, width;

  Index pitch() const { return round_up(channels, kLanes); }
  Window clip(const Window& w) const {
    return {w.image, std::max<Index>(w.top, 0), std::min(w.bottom, height), std::max<Index>(w.left, 0),
            std::min(w.right, width)};
  }
};

class Stage {
 public:
  explicit Stage(Shape shape) : shape(shape), pitch(shape.pitch()) {}
  virtual ~Stage() = default;

  // Starts on a window. The reader goes down it, and looks back fewer than `depth` rows.
  virtual void open(const Window& window, Index depth) = 0;

  // The pixel at (y, x), and after it the rest of the window's row.
  const float* at(Index y, Index x) {
    if (y < 0 || y >= shape.height) return zeros_ + (x - stored_.left) * pitch;
    while (next_ <= y) next_ += compute(next_);
    return slot(y, x);
  }

  const Shape shape;
  const Index pitch;

 protected:
  // Fills `inside`'s part of one or more rows from y on, and returns how many.
  virtual Index compute(Index y) = 0;

  void reserve(const Window& window, Index depth) {
    stored_ = window, inside = shape.clip(window), next_ = inside.top, depth_ = depth;
    // A vector of pixels spare, and rows that start on different cache sets.
    row_pitch_ = (window.width() + kLanes) * pitch + 16;
    rows_ = Buffer(), rows_ = Buffer((depth + 1) * row_pitch_);
    zeros_ = rows_ + depth * row_pitch_;
    if (window.top < 0 || window.bottom > shape.height) std::fill_n(zeros_, row_pitch_, 0.f);
    for (Index y = 0; y < depth; ++y) clear_margins(y);
  }

  void clear_margins(Index y) {
    std::fill(slot(y, stored_.left), slot(y, inside.left), 0.f);
    std::fill(slot(y, inside.right), slot(y, stored_.right), 0.f);
  }

  float* slot(Index y, Index x) const { return rows_ + y % depth_ * row_pitch_ + (x - stored_.left) * pitch; }

  Window inside{};  // the open window's part of the image

 private:
  Window stored_{};
  Index next_ = 0, depth_ = 1, row_pitch_ = 0;
  Buffer rows_;
  float* zeros_ = nullptr;
};

using StagePtr = std::unique_ptr<Stage>;

// Calls f(channel, begin, end) so that offsets begin, begin + pitch, .. < end walk one vector of
// channels along a stretch of the row that fits the L1 cache. Per-channel values stay in registers.
template <class F>
ALWAYS_INLINE void for_each_stretch(Index pixels, Index pitch, F f) {
  constexpr Index kStretch = 32;
  for (Index x = 0; x < pixels; x += kStretch)
    for (Index c = 0; c < pitch; c += kLanes) f(c, x * pitch + c, std::min(x + kStretch, pixels) * pitch);
}

// A per-channel tensor, or `absent` for each channel, then zeros up to a whole vector.
inline Buffer per_channel(const Tensor& values, Index channels, float absent = 0) {
  require(!values || values.count() == channels, "a parameter does not match the number of channels");
  Buffer padded = Buffer::zeros(round_up(channels, kLanes));
  for (Index c = 0; c < channels; ++c) padded[c] = values ? *values.at(c) : absent;
  return padded;
}

// Asks for the row of a channels-last tensor that comes one band of Winograd tiles after this one.
inline void prefetch_row(const float* row, const Tensor& t, Index pixels) {
  const Index ahead = std::max<Index>(4, 384 / pixels);
  PrefetchQueue::mine().add(row, ahead * t.stride[2] * sizeof *row, pixels * t.size[1] * sizeof *row);
}

// The rows of a float32 tensor with any strides.
class TensorRows final : public Stage {
 public:
  explicit TensorRows(const Tensor& x) : Stage({x.size[1], x.size[2], x.size[3]}), x_(x) {
    require(x.type == Type::float32, "the convolution kernels take float32");
  }
  void open(const Window& window, Index depth) override { reserve(window, depth); }

 private:
  Index compute(Index y) override {
    const float* from = x_.at(inside.image, 0, y, inside.left);
    float* to = slot(y, inside.left);
    const Index channels = shape.channels, count = inside.width(), step = pitch;
    const Index next_channel = x_.stride[1], next_pixel = x_.stride[3];
    if (next_channel == 1) prefetch_row(from, x_, count);
    Index done = 0;
    if (next_channel == 1 && next_pixel == channels && channels == step) {
      read_run<Float32>(from, 1, count * step, to);
      done = count;
    } else if (next_channel == 1 && next_pixel == channels && channels > kLanes) {
      // A pixel's last vector runs into the next pixel, so the row's last pixel is left over.
      Ints real;
      for (int i = 0; i < kLanes; ++i) real[i] = step - kLanes + i < channels ? -1 : 0;
      for (; done < count - 1; ++done) {
        Index c = 0;
        for (; c < step - kLanes; c += kLanes) store(to + done * step + c, load(from + done * channels + c));
        store(to + done * step + c, Vec(Ints(load(from + done * channels + c)) & real));
      }
    } else if (next_pixel == 1) {
      done = count / kLanes * kLanes;
      transpose(step, done, to, step,
                [=](Index c, Index x) INLINED { return c < channels ? load(from + c * next_channel + x) : Vec{}; });
    }
    for (; done < count; ++done)
      for (Index c = 0; c < step; ++c) to[done * step + c] = c < channels ? from[c * next_channel + done * next_pixel] : 0;
    return 1;
  }

  const Tensor& x_;
};

// The front end's rows, computed from a one-plane image as they are needed.
class ResidualRows final : public Stage {
 public:
  ResidualRows(const BankSpec& spec, const Tensor& image)
      : Stage({spec.channels, spec.geometry.height(image), spec.geometry.width(image)}), bank_(spec, image) {}
  void open(const Window& window, Index depth) override { reserve(window, depth); }

 private:
  Index compute(Index y) override {
    const Index step = round_up(ceil_div(inside.width(), ceil_div(inside.width(), kChunk)), kLanes);
    for (Index x = inside.left; x < inside.right; x += step) {
      const Chunk chunk{inside.image, 0, y * shape.width + x, std::min(step, inside.right - x)};
      bank_.forward(chunk);
      bank_.write_pixels(chunk.count, slot(y, x), pitch);
    }
    clear_margins(y);
    return 1;
  }

  Bank bank_;
};

// Writes rows to a channels-last float32 tensor.
class RowWriter {
 public:
  RowWriter(const Tensor& out, bool streaming) : out_(out), streaming_(streaming) {}

  void write(const float* row, const Window& window, Index y) const {
    const Index channels = out_.size[1], pitch = round_up(channels, kLanes), count = window.width();
    Buffer packed(pitch == channels ? 0 : count * channels + kLanes);
    if (pitch != channels) {
      float* to = packed;
      for (Index x = 0; x < count; ++x)
        for (Index c = 0; c < pitch; c += kLanes) store(to + x * channels + c, load(row + x * pitch + c));
      row = to;
    }
    float* to = out_.at(window.image, 0, y, window.left);
    if (!streaming_) prefetch_row(to, out_, count);
    write_run<Float32>(to, count * channels, streaming_, [=](Index i) { return load(row + i); });
  }

 private:
  const Tensor& out_;
  const bool streaming_;
};

}  // namespace stegfast
