// The front end on whole tensors: chunks go to workers, and results to either memory layout.
#pragma once

#include "bank.h"

namespace stegfast {

inline void check_residuals(const BankSpec& spec, const Tensor& x, const Tensor& out) {
  const Geometry& g = spec.geometry;
  g.check(x);
  require(out.size == std::array{x.size[0], x.size[1] / g.depth * spec.channels, g.height(x), g.width(x)},
          "the residuals have the wrong shape for this image");
}

// `out` is contiguous or channels last.
inline void residuals_forward(const BankSpec& spec, const Tensor& x, const Tensor& out, Index workers) {
  check_residuals(spec, x, out);
  const Index channels = spec.channels, planes = out.size[1] / channels, pixels = out.size[2] * out.size[3];
  const Index chunks = ceil_div(pixels, kChunk), tasks = x.size[0] * chunks * planes;
  const bool streaming = prepare_output(out), channels_last = out.stride[1] == 1 && out.size[1] > 1;

  in_parallel(workers, [&](Share share) {
    Bank bank(spec, x);
    Buffer by_pixel(channels_last ? (kChunk + 2) * channels + 2 * kLanes : 0);
    for (Index task = share.begin(tasks); task < share.end(tasks); ++task) {
      const Index plane = task % planes, begin = task / planes % chunks * kChunk;
      const Chunk chunk{task / planes / chunks, plane * spec.geometry.depth, begin, std::min(kChunk, pixels - begin)};
      bank.forward(chunk);
      if (channels_last) bank.write_pixels(chunk.count, by_pixel, channels);
      with_float_type(out.type, [&](auto type) {
        using T = decltype(type);
        auto* to = out.at<typename T::Scalar>(chunk.image, plane * channels);
        if (!channels_last) {
          for (Index k = 0; k < channels; ++k)
            write_run<T>(to + k * pixels + begin, chunk.count, streaming, bank.channel(k));
          return;
        }
        // One plane's pixels are adjacent; with several planes, each pixel is a run of its own.
        const Index run = planes == 1 ? chunk.count : 1;
        for (Index p = 0; p < chunk.count; p += run) {
          write_run<T>(to + (begin + p) * out.size[1], run * channels, streaming && planes == 1,
                       [from = by_pixel + p * channels](Index i) { return load(from + i); });
        }
      });
    }
  });
}

// Reads one chunk of a gradient with any strides, a channel at a time.
class GradientReader {
 public:
  GradientReader(const Tensor& grad, Index channels)
      : grad_(grad),
        channels_(channels),
        channels_last_(grad.stride[1] == 1 && channels >= kLanes),
        in_place_(grad.type == Type::float32 && grad.stride[3] == 1 && grad.stride[2] == grad.size[3]),
        by_pixel_(channels_last_ ? kChunk * channels + 2 * kLanes : 0),
        rows_((channels_last_ ? round_up(channels, kLanes) : 1) * kPitch) {}

  void open(const Chunk& chunk) {
    chunk_ = chunk;
    prefetch();
    if (!channels_last_) return;
    with_float_type(grad_.type, [&](auto type) {
      using T = decltype(type);
      for_each_segment(chunk, grad_.size[3], [&](Index offset, Index y, Index x, Index count) {
        const Index run = grad_.stride[3] == channels_ ? count : 1;
        for (Index p = 0; p < count; p += run)
          read_run<T>(at<T>(0, y, x + p), 1, run * channels_, by_pixel_ + (offset + p) * channels_);
      });
    });
    transpose(chunk.count, channels_, rows_, kPitch,
              [from = +by_pixel_, pitch = channels_](Index p, Index k) INLINED { return load(from + p * pitch + k); });
  }

  const float* operator()(Index k) const {
    if (channels_last_) return rows_ + k * kPitch;
    PrefetchQueue::mine().fetch(kChunk);  // a channel further on, if no matrix product has fetched them all
    if (in_place_ && chunk_.count % kLanes == 0) return at<Float32>(k, 0, chunk_.begin);
    with_float_type(grad_.type, [&](auto type) {
      using T = decltype(type);
      for_each_segment(chunk_, grad_.size[3], [&](Index offset, Index y, Index x, Index count) {
        read_run<T>(at<T>(k, y, x), grad_.stride[3], count, rows_ + offset);
      });
    });
    return rows_;
  }

 private:
  // A hundred short streams are more than the hardware prefetcher follows. Channels last is read at
  // once, so it asks for the next chunk.
  void prefetch() const {
    PrefetchQueue& queue = PrefetchQueue::mine();
    queue.clear();
    with_float_type(grad_.type, [&](auto type) {
      using T = decltype(type);
      const Index width = grad_.size[3], bytes = chunk_.count * sizeof(typename T::Scalar);
      const auto first = [&](Index k) { return at<T>(k, chunk_.begin / width, chunk_.begin % width); };
      if (channels_last_) return queue.add(first(0), bytes * channels_, bytes * channels_);
      for (Index k = 0; k < channels_ && grad_.stride[3] == 1; ++k) queue.add(first(k), 0, bytes);
      for (int k = 0; k < 3; ++k) queue.fetch(kChunk);
    });
  }

  template <class T>
  const typename T::Scalar* at(Index k, Index y, Index x) const {
    return grad_.at<typename T::Scalar>(chunk_.image, chunk_.plane * channels_ + k, y, x);
  }

  const Tensor& grad_;
  const Index channels_;
  const bool channels_last_, in_place_;
  Buffer by_pixel_, rows_;
  Chunk chunk_{};
};

// Adds to whichever of these is given: x_grad (float32, contiguous) and weight_sums (float64, of
// shape (workers, filters, taps + 1)). Responses are computed again, which is cheaper than storing.
inline void residuals_backward(const BankSpec& spec, const Tensor& x, const Tensor& grad, const Tensor& x_grad,
                               const Tensor& weight_sums, Index workers) {
  check_residuals(spec, x, grad);
  const Index planes = grad.size[1] / spec.channels, height = grad.size[2], width = grad.size[3];
  constexpr Index kChunksInFloat = 64;  // then the weights' gradient moves on to float64
  // A band's taps reach into its neighbours' pixels of x_grad and no further, so even bands run first,
  // then odd ones: no locks, and the same sums at any thread count.
  const Index band = std::max<Index>(2 * (kMaxSupport + kMaxPadding), ceil_div(2 * kChunk, width));
  const Index rounds = x_grad ? 2 : 1;
  for (Index round = 0; round < rounds; ++round) {
    const Index bands = ceil_div(ceil_div(height, band) - round, rounds), tasks = x.size[0] * planes * bands;
    if (tasks == 0) continue;
    in_parallel(workers, [&](Share share) {
      Bank bank(spec, x);
      GradientReader reader(grad, spec.channels);
      double* sums = weight_sums ? weight_sums.at<double>(share.worker) : nullptr;
      Index chunks = 0;
      for (Index task = share.begin(tasks); task < share.end(tasks); ++task) {
        const Index top = (task % bands * rounds + round) * band, end = std::min(top + band, height) * width;
        for (Index begin = top * width; begin < end; begin += kChunk) {
          const Index plane = task / bands % planes;
          const Chunk chunk{task / bands / planes, plane * spec.geometry.depth, begin, std::min(kChunk, end - begin)};
          reader.open({chunk.image, plane, chunk.begin, chunk.count});
          bank.backward(chunk, std::cref(reader));
          if (x_grad) bank.add_image_grad(chunk, x_grad);
          if (weight_sums) bank.add_weight_grad(chunk);
          if (weight_sums && ++chunks % kChunksInFloat == 0) bank.flush_weight_grad(sums);
        }
      }
      bank.flush_weight_grad(sums);
    });
  }
}

}  // namespace stegfast
