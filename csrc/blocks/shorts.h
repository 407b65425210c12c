// Winograd's products in 16-bit integers, which run at twice the rate of floats. bfloat16 would too,
// but its eight bits do not survive the output transform.
//
// Each tile has a unit of its own, from its largest value, so no result depends on another tile or
// image, and a NaN or an infinity passes through the unit. The other operand is then scaled so that
// no sum can overflow, whatever the data.
#pragma once

#include <cfloat>

#include "transforms.h"

namespace stegfast::winograd {

constexpr float kLargestSpread = 16383, kLargestShort = 32767;
constexpr float kLargestSum = 0.98f * 0x1p31f;  // less what rounding each operand may add

// Rounds to the nearest integer, which ends up in the low half of each word.
ALWAYS_INLINE Words rounded(Vec v, Vec scale) { return Words(v * scale + 0x1.8p23f); }
ALWAYS_INLINE Vec paired(Words low, Words high) { return Vec((low & 0xffff) | high << 16); }

// A NaN wins.
ALWAYS_INLINE float larger(float a, float b) { return b > a || b != b ? b : a; }

// The largest magnitude in each tile of a run. As integers, magnitudes keep their order and a NaN comes last.
template <class T, int M>
class Largest {
 public:
  explicit Largest(const TileRun<T, M>& run) : run_(run) {
    unroll<kShared>([&](auto k) INLINED { pairs_[k + M / 2] = in_columns(0, 2 * k); });
  }

  // Of tile 0, then of tile 1, and so on.
  ALWAYS_INLINE float next() {
    unroll<T::in / 2>([&](auto k) INLINED {
      if constexpr (decltype(k)::value < kShared)
        pairs_[k] = pairs_[k + M / 2];
      else
        pairs_[k] = in_columns(tile_, 2 * k);
    });
    Ints most = pairs_[0];
    unroll<T::in / 2 - 1>([&](auto k) INLINED { most = higher(most, pairs_[k + 1]); });
    return ++tile_, across_lanes(Vec(most), [](Vec a, Vec b) INLINED { return Vec(higher(Ints(a), Ints(b))); });
  }

 private:
  static constexpr int kShared = (T::in - M) / 2;  // pairs of columns that a tile has in common with the last
  static ALWAYS_INLINE Ints higher(Ints a, Ints b) { return a > b ? a : b; }

  ALWAYS_INLINE Ints in_columns(Index tile, int first) const {
    Ints most[2] = {};
    for (Index c = 0; c < run_.channels; c += kLanes) {
      const Ints bits = (lane_numbers() < int(run_.channels - c)) & 0x7fffffff;
      unroll<2 * T::in>([&](auto k) INLINED {
        most[k % 2] = higher(most[k % 2], Ints(load(run_.rows[k / 2] + run_.column(tile, c, first + k % 2))) & bits);
      });
    }
    return higher(most[0], most[1]);
  }

  const TileRun<T, M>& run_;
  Ints pairs_[T::in / 2];
  Index tile_ = 0;
};

// Two vectors of channels share one vector of words.
template <int Tiles>
ALWAYS_INLINE float* shorts_at(const Points<Tiles>& points, Index point, Index tile, Index c) {
  return points.at(point, tile, c / 2) + c / 2 % kLanes;
}

// Writes a tile's points times `scale`, each over the transform's gain there.
template <class T, int M, int Tiles>
ALWAYS_INLINE void to_shorts(const TileRun<T, M>& run, Index tile, float scale, const Points<Tiles>& points) {
  typedef Shorts AnyShorts __attribute__((may_alias));
  for (Index c = 0; c < run.channels; c += kLanes) {
    float* to = shorts_at(points, 0, tile, c);
    run.points(tile, c, [&](int i, int j, Vec v) INLINED {
      const Words words = rounded(v, splat(scale * (1 / (T::gain(i) * T::gain(j)))));
      *reinterpret_cast<AnyShorts*>(to + (6 * i + j) * points.kPoint) = low_halves(words);
    });
  }
}

// Also gives each tile's unit.
template <int M, int Tiles>
void spread_to_shorts(const TileRun<Spread, M> run, Index tiles, const Points<Tiles> points, float* units) {
  constexpr float kGain = Spread::gain(0) * Spread::gain(0);
  Largest largest(run);
  float next = largest.next();
  for (Index t = 0; t < tiles; ++t) {
    const float most = std::max(next, 1e-30f);
    if (t + 1 < tiles) next = largest.next();  // a tile early, so that the transform hides its latency
    units[t] = most * (kGain / kLargestSpread);
    to_shorts(run, t, kLargestSpread / most, points);
  }
}

// A weight's gradient is a sum over tiles, which needs one unit for all of them. So each tile of the
// forward input takes on the unit of its gradient's, and is then rounded in the `batch_unit`.
template <int M, int Tiles>
void evaluate_to_shorts(const TileRun<Evaluate<M>, M> run, Index tiles, const Points<Tiles> points, const float* units,
                        float batch_unit) {
  for (Index t = 0; t < tiles; ++t)
    to_shorts(run, t, std::min(units[t] / std::max(batch_unit, FLT_MIN), 1e30f), points);
}

// One point's shorts with two tiles in each word, in place of two channels. They go to the spare point.
template <int Tiles>
Points<Tiles> pair_tiles(const Points<Tiles> points, int point, Index tiles, Index channels) {
  const Points<Tiles> pairs{points.at(kPoints)};
  for (Index c = 0; c < channels; c += kLanes) {
    const float* from = shorts_at(points, point, 0, c);
    float* to = pairs.at(0, 0, c);
    auto words = [&](Index tile) INLINED {
      Shorts shorts;
      std::memcpy(&shorts, from + tile * kLanes, sizeof shorts);
      return to_words(shorts);
    };
    for (Index t = 0; t + 1 < tiles; t += 2) store(to + t / 2 * kLanes, Vec(words(t) | words(t + 1) << 16));
    if (tiles % 2) store(to + tiles / 2 * kLanes, Vec(words(tiles - 1)));
  }
  return pairs;
}

inline Panels pair_panels(const Filters& f) { return {ceil_div(f.inputs, 2), f.outputs, f.pairs}; }

// Rounds one point of the packed weights, each output's in a unit of its own.
inline void weights_to_shorts(Filters& f, int point) {
  const Panels from = panels(f), to = pair_panels(f);
  for (Index c = 0; c < f.pitch; c += kLanes) {
    Vec most = {}, total = {};
    for (Index row = 0; row < f.inputs; ++row) {
      const Vec size = magnitude(load(from.at(point, row, c)));
      most = greater(most, size), total += size;
    }
    // Rounding adds up to a half for each input.
    const Vec unit =
        greater(greater(most / kLargestShort, splat(1e-30f)), total / (kLargestSum / kLargestSpread - f.inputs / 2));
    const Vec scale = 1.f / unit;
    store(f.units + point * f.pitch + c, unit);
    auto weights = [&](Index row)
                       INLINED { return row < f.inputs ? rounded(load(from.at(point, row, c)), scale) : Words{}; };
    for (Index row = 0; row < f.inputs; row += 2)
      store(to.at(point, row / 2, c), paired(weights(row), weights(row + 1)));
  }
}

}  // namespace stegfast::winograd
