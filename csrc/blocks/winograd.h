// The stage of a 3x3 or 5x5 convolution by Winograd's method, which transforms.h derives.
#pragma once

#include "pointwise.h"
#include "shorts.h"

namespace stegfast::winograd {

// What a backward pass needs to sum the weight's gradient too.
struct Correlation {
  Stage* input = nullptr;  // of the forward pass
  const Filters* filters = nullptr;
  float* gradient = nullptr;  // this worker's part
};

// The stages of one worker take turns with this, so that it stays in cache.
struct Scratch {
  float* take(Index count) {
    if (count > size) size = count, buffer = Buffer(count);
    return buffer;
  }

  Index size = 0;
  Buffer buffer;
};

// A stage that can run the pointwise steps after it while their values are still in registers.
struct Fusing : Stage {
  using Stage::Stage;
  Formula tail;  // affine maps and activations
};

// If Integer, its products are of 16-bit integers.
template <int R, bool Integer>
class Winograd final : public Fusing {
  static constexpr int M = 7 - R;
  // Tiles in one round of matrix products: enough to repay streaming the weights, few enough
  // that the operands stay in the L2 cache.
  static constexpr Index kBatch = 24;
  using Batch = Points<kBatch>;

 public:
  Winograd(const Shape& shape, Stage* input, const Filters& f, Scratch& scratch, const Correlation& correlation = {})
      : Fusing(shape),
        input_(input),
        forward_input_(correlation.input),
        f_(f),
        scratch_(scratch),
        correlation_(correlation) {
    is_sink = correlation.input;
  }

  void finish() override {
    if (memory_) points_to_gradient<R>(*correlation_.filters, 0, f_.outputs, sums_, correlation_.gradient);
  }

 private:
  // Tiles lie on the image's own grid, so no result depends on how the image is cut into pieces.
  Window open_inputs() override {
    tiled_ = inside.aligned(M), across_ = tiled_.width() / M;
    band_ = std::min(M * std::max<Index>(kBatch / across_, 1), tiled_.height());
    input_.open({tiled_.top - top_, tiled_.bottom - top_ + R - 1, tiled_.left - left_, tiled_.right - left_ + R - 1},
                band_ + R - 1);
    if (is_sink) forward_input_.open(counted_ = owned.aligned(M), band_);
    if (is_sink && !memory_) memory_ = Buffer::zeros(sums_.size()), sums_.data = memory_;
    return tiled_;
  }

  Index compute(Index first_row) override {
    const Index y = first_row / M * M, rows = std::min(band_, tiled_.bottom - y), tiles = rows / M * across_;
    // Upstream work comes first and in one go, since it may need the scratch.
    input_.at(std::min(y + rows - top_ + R - 1, input_->shape.height) - 1, tiled_.left - left_);
    if (const Index end = std::min(y + rows, owned.bottom); is_sink && end > owned.top)
      forward_input_.at(end - 1, owned.left);
    out_rows_.clear();
    for (Index i = 0; i < rows && is_read(); ++i) out_rows_.push_back(claim(y + i, tiled_.left));

    // Each point's products overwrite what was last read, which is still in the L1 cache: the forward
    // input's same point, or else the spread point before.
    const Index in_size = Batch::size(f_.inputs), out_size = Batch::size(f_.outputs);
    const Batch products{scratch_.take(is_sink ? in_size + out_size : std::max(in_size, out_size))};
    const Batch spread{is_sink ? products.data + out_size : products.at(1)};
    for (Index first = 0, batch = ceil_div(tiles, ceil_div(tiles, kBatch)); first < tiles; first += batch) {
      const Tiles part{y, first, std::min(batch, tiles - first)};
      to_points(part, spread, products);
      multiply(part.count, spread, products);
      if (is_read())
        for_each_run(part,
                     [&](Index top, Index x, Index tile, Index run) { combine(products, tile, run, top - y, x); });
    }
    return y + rows - first_row;
  }

  // A batch: some of the tiles of the band that starts at row y.
  struct Tiles {
    Index y, first, count;
  };

  // Calls f(y, x, index in the batch, count) for each run of tiles that lie side by side.
  template <class F>
  ALWAYS_INLINE void for_each_run(const Tiles& tiles, F f) const {
    for_each_segment({0, 0, tiles.first, tiles.count}, across_,
                     [&](Index tile, Index row, Index column, Index run)
                         INLINED { f(tiles.y + M * row, tiled_.left + M * column, tile, run); });
  }

  // Calls f(run, index in the batch, count) for the forward input's tiles that belong to this piece.
  template <class F>
  ALWAYS_INLINE void for_each_counted(const Tiles& tiles, F f) const {
    for_each_run(tiles, [&](Index y, Index x, Index tile, Index run) {
      const Index begin = std::max<Index>((counted_.left - x) / M, 0), end = std::min((counted_.right - x) / M, run);
      if (counted_.has_row(y) && begin < end)
        f(TileRun<Evaluate<M>, M>(forward_input_, y, x + M * begin), tile + begin, end - begin);
    });
  }

  void to_points(const Tiles& tiles, const Batch& spread, const Batch& evaluated) {
    for_each_run(tiles, [&](Index y, Index x, Index tile, Index count) {
      const TileRun<Spread, M> run(input_, y - top_, x - left_);
      Integer ? spread_to_shorts(run, count, spread.from(tile), units_ + tile)
              : to_floats(run, count, spread.from(tile));
    });
    if (!is_sink) return;
    Index counted = 0;
    float most = 0;  // of the forward input, each tile in the unit of its gradient
    for_each_counted(tiles, [&](const auto& run, Index tile, Index count) {
      counted += count;
      if (!Integer) return;
      Largest largest(run);
      for (Index t = 0; t < count; ++t) most = larger(most, largest.next() * units_[tile + t]);
    });
    for (int point = 0; point < kPoints && counted < tiles.count; ++point)  // tiles of other pieces count as zero
      for (Index c = 0; c < pitch; c += kLanes) std::fill_n(evaluated.at(point, 0, c), tiles.count * kLanes, 0.f);
    batch_unit_ = most / (kLargestSum / kLargestSpread / kBatch);
    for_each_counted(tiles, [&](const auto& run, Index tile, Index count) {
      Integer ? evaluate_to_shorts(run, count, evaluated.from(tile), units_ + tile, batch_unit_)
              : to_floats(run, count, evaluated.from(tile));
    });
  }

  // The forward input's points arrive in `products`.
  void multiply(Index tiles, const Batch& spread, const Batch& products) const {
    const Multiplier<kBatch, std::conditional_t<Integer, Ints, Vec>> multiplier(tiles);
    for (int point = 0; point < kPoints; ++point) {
      if (is_sink && Integer) {
        const float unit = batch_unit_ * Evaluate<M>::gain(point / 6) * Evaluate<M>::gain(point % 6);
        multiplier.template correlate<true>(pair_tiles(products, point, tiles, pitch),
                                            pair_tiles(spread, point, tiles, f_.inputs), sums_, point, unit);
      } else if (is_sink) {
        multiplier.template correlate<true>({products.at(point)}, {spread.at(point)}, sums_, point);
      }
      if (is_read())
        multiplier.convolve(point, spread, weights_, products, Integer ? f_.units + point * pitch : nullptr);
    }
  }

  __attribute__((noinline)) void combine(const Batch points, Index first, Index tiles, Index row, Index x) const {
    const Index step = pitch;
    const float* biases = f_.bias;
    const Instruction *begin = tail.data(), *end = begin + tail.size();
    float* rows[M];
    for (int i = 0; i < M; ++i) rows[i] = out_rows_[row + i] + (x - tiled_.left) * step;
    for (Index t = 0; t < tiles; ++t) {
      for (Index c = 0; c < step; c += kLanes) {
        const Vec bias = load(biases + c), unit = splat(units_[first + t]);
        Vec v[M * M];
        points_to_tile<M>(points, first + t, c, [&](int i, int j, Vec sum) INLINED {
          v[M * i + j] = Integer ? sum * unit + bias : sum + bias;
        });
        for (const Instruction* next = begin; next != end; ++next)
          next->code == Code::affine ? map(*next->affine, c, v) : activate(next->activation, v);
        unroll<M * M>([&](auto k) INLINED { store(rows[k / M] + (M * t + k % M) * step + c, v[k]); });
      }
    }
  }

  Reader input_, forward_input_;
  const Filters& f_;
  Scratch& scratch_;
  const Correlation correlation_;
  const Index top_ = top_padding(f_), left_ = left_padding(f_);
  const Panels weights_ = Integer ? pair_panels(f_) : panels(f_);
  float units_[kBatch] = {}, batch_unit_ = 0;  // what one step of a short is worth: see shorts.h
  Panels sums_{pitch, f_.inputs};
  Buffer memory_;  // of the sums
  std::vector<float*> out_rows_;
  Window tiled_{}, counted_{};
  Index across_ = 0, band_ = 0;  // tiles in a row; rows computed at once
};

}  // namespace stegfast::winograd
