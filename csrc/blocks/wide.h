// Winograd's method for convolutions whose transformed weights would not fit the cache: at 512 by 512
// channels they are 38 MB. Such layers have small maps, so the roles change. Tiles of the whole batch
// are transformed first, and each worker then takes a few output channels at a time, and transforms
// their weights only as it needs them.
#pragma once

#include "tensors.h"
#include "transforms.h"

namespace stegfast::winograd {

// Convolves `x` into the channels-last `out`, if there is one. Backward, given the `forward_input`
// and `forward` filters, it also adds to the weight's `gradient`.
template <int R>
class Wide {
  static constexpr int M = 7 - R;
  static constexpr Index kBatch = 128;  // tiles: enough to repay transforming the weights again

 public:
  Wide(const Tensor& x, const Filters& f, const Shape& shape, const Tensor& out, const Tensor& forward_input = {},
       const Filters* forward = nullptr, float* gradient = nullptr)
      : x_(x), out_(out), forward_input_(forward_input), f_(f), forward_(forward), gradient_(gradient), shape_(shape) {
    require(!out || (has_packed_rows(out) && out.type == Type::float32),
            "a wide convolution writes channels-last float32");
  }

  void run(Index workers) const {
    if (out_) prepare_output(out_);
    const Index tiles = x_.size[0] * down_ * across_, batch = ceil_div(tiles, ceil_div(tiles, kBatch));
    const Buffer memory(Batch::size(f_.inputs) + (gradient_ ? Batch::size(f_.outputs) : 0));
    const Batch spread{memory}, evaluated{memory + Batch::size(f_.inputs)};
    for (Index first = 0; first < tiles; first += batch) {
      const Index count = std::min(batch, tiles - first);
      in_parallel(workers, [&](Share share) {
        const Chunk mine{0, 0, first + share.begin(count), share.end(count) - share.begin(count)};
        to_points<Spread>(x_, top_padding(f_), left_padding(f_), mine, spread.from(mine.begin - first));
        if (gradient_) to_points<Evaluate<M>>(forward_input_, 0, 0, mine, evaluated.from(mine.begin - first));
      });
      in_parallel(workers, [&](Share share) {
        const Index panels = ceil_div(f_.outputs, kPanel);
        const Buffer matrices(Panels(round_up(f_.inputs, kLanes), kPanel).size()), products(Batch::size(kPanel));
        for (Index c = share.begin(panels) * kPanel; c < share.end(panels) * kPanel; c += kPanel) {
          const Index width = std::min<Index>(kPanel, f_.outputs - c);
          if (gradient_) correlate(spread, {evaluated.at(0, 0, c)}, count, c, width, matrices);
          if (out_) convolve(spread, {0, 0, first, count}, c, width, matrices, {products});
        }
      });
    }
  }

 private:
  using Batch = Points<kBatch>;

  // Calls f(image, y, x, index among `tiles`, count) for each run of tiles that lie side by side.
  template <class F>
  void for_each_run(const Chunk& tiles, F f) const {
    for_each_segment(tiles, across_, [&](Index tile, Index row, Index column, Index run) {
      f(row / down_, M * (row % down_), M * column, tile, run);
    });
  }

  template <class T>
  void to_points(const Tensor& tensor, Index top, Index left, const Chunk& tiles, const Batch& points) const {
    TensorRows rows(tensor);
    Reader reader(&rows);
    for_each_run(tiles, [&](Index image, Index y, Index x, Index tile, Index run) {
      reader.open({y - top, y - top + T::in, x - left, x - left + M * (run - 1) + T::in}, T::in);
      rows.open({image, 0, 1, 1, 0, 1});
      to_floats(TileRun<T, M>(reader, y - top, x - left), run, points.from(tile));
    });
  }

  // Asks for the next point's operands, which lie in the last level of cache.
  void prefetch(int point, const Batch& spread, Index tiles, const Panels& panels) const {
    PrefetchQueue& queue = PrefetchQueue::mine();
    queue.clear();
    queue.add(panels.at(point % kPoints), 0, panels.stride * sizeof(float));
    for (Index c = 0; c < f_.inputs; c += kLanes) queue.add(spread.at(point % kPoints, 0, c), 0, tiles * sizeof(Vec));
  }

  void correlate(const Batch& spread, const Batch& evaluated, Index tiles, Index first, Index width,
                 float* memory) const {
    const Panels sums(round_up(width, kLanes), f_.inputs, memory);
    const Multiplier<kBatch, Vec> multiplier(tiles);
    for (int point = 0; point < kPoints; ++point)
      prefetch(point + 1, spread, tiles, sums),
          multiplier.template correlate<false>({evaluated.at(point)}, {spread.at(point)}, sums, point);
    points_to_gradient<R>(*forward_, first, width, sums, gradient_);
  }

  void convolve(const Batch& spread, const Chunk& tiles, Index first, Index width, float* memory,
                const Batch& products) const {
    const Panels weights(f_.inputs, width, memory);
    for (Index input = 0; input < f_.inputs; input += kLanes)
      filters_to_points<R>(f_, input, std::min<Index>(kLanes, f_.inputs - input), first, weights);
    const Multiplier<kBatch, Vec> multiplier(tiles.count);
    for (int point = 0; point < kPoints; ++point)
      prefetch(point + 1, spread, tiles.count, weights), multiplier.convolve(point, spread, weights, products);
    for_each_run(tiles, [&](Index image, Index y, Index x, Index tile, Index run) {
      for (; run > 0; --run, ++tile, x += M) {
        for (Index c = 0; c < width; c += kLanes) {
          const Vec bias = load(f_.bias + first + c);
          points_to_tile<M>(products, tile, c, [&](int i, int j, Vec v) INLINED {
            if (y + i < shape_.height && x + j < shape_.width)
              store_some(out_.at(image, first + c, y + i, x + j), v + bias, std::min<Index>(kLanes, width - c));
          });
        }
      }
    });
  }

  const Tensor x_, out_, forward_input_;
  const Filters &f_, *forward_;
  float* gradient_;
  const Shape shape_;  // of the output
  const Index down_ = ceil_div(shape_.height, M), across_ = ceil_div(shape_.width, M);
};

}  // namespace stegfast::winograd
