// SRM's co-occurrences: how often each run of four quantised residuals occurs.
//
// All is vector work but the increments, so each increment is made to count for several runs:
// - Residuals are quantised once, to the 7 to 13 levels that tell apart all the steps of their family.
//   One table of level runs then folds into a histogram for each step.
// - Where there are few levels, the table holds longer runs. A run of six, at every third row, stands
//   for three runs of four.
// Runs always go down the columns, a column to a lane. Runs along the rows are those of the transposed image.
#pragma once

#include <mutex>
#include <numeric>

#include "common.h"

namespace stegfast::features {

constexpr int kShorts = 2 * kLanes;
typedef std::int16_t Shorts __attribute__((vector_size(2 * kShorts)));
typedef Shorts LooseShorts __attribute__((aligned(2)));

constexpr int kRun = 4, kValues = 5, kPairs = kValues * kValues;
constexpr Index kMostBins = 1 << 15;  // of a table, whose indices are shorts

struct Tap {
  int y, x, weight;  // from the window's top left corner
};

// The residuals that one table pools, as sets. A set gives its minimum and its negated maximum, but for
// a set of one, which gives its residual.
struct Scan {
  std::vector<std::vector<int>> sets;
  std::vector<Index> histograms;  // where the counts go, for each step
};

// A family of residuals, for one direction of runs.
struct Family {
  bool transposed;
  int margin;
  std::vector<std::vector<Tap>> residuals;
  std::vector<int> thresholds;           // a level is the number of these that the residual reaches
  std::vector<std::vector<int>> values;  // for each step, each level's quantised value, from 0 to 4
  std::vector<Scan> scans;

  int levels() const { return thresholds.size() + 1; }
};

constexpr Index power(Index base, int exponent) { return exponent ? base * power(base, exponent - 1) : 1; }

// In flat or busy regions most runs keep to one level, and each increment of their bin would wait for the
// last. So after its bins a table has one for each level and lane, which such constant runs go to.
constexpr Index table_size(int levels, int length) {
  return round_up(power(levels, length) + levels * kShorts, kLanes);
}
constexpr Index run_of_ones(int levels, int length) { return (power(levels, length) - 1) / (levels - 1); }

template <class Count>
void gather_constant_runs(Count* table, int levels, int length) {
  const Count* by_lane = table + power(levels, length);
  for (int level = 0; level < levels; ++level, by_lane += kShorts)
    table[level * run_of_ones(levels, length)] = std::accumulate(by_lane, by_lane + kShorts, Count{});
}

// Adds each row of `from` to the row of `to` that `place` gives.
template <class Count, class Place>
void add_rows(const Count* __restrict from, Count* __restrict to, int rows, Index width, Place place) {
  for (int row = 0; row < rows; ++row, from += width)
    for (Index i = 0, first = place(row) * width; i < width; ++i) to[first + i] += from[i];
}

// Counts the runs that start in a tile. `Count` is an integer, or double if the runs have weights.
template <class Count>
class RunCounter {
  static constexpr bool kWeighted = std::is_floating_point_v<Count>;
  static constexpr int kStrip = 32;  // columns whose levels stay in the second cache while all scans read them
  static constexpr int kPitch = kStrip + 4, kMostResiduals = 8, kMostScans = 12;

 public:
  static constexpr Index kTileRows = 510, kTileColumns = 2048;  // whole runs of five and six

  struct Job {
    const Family* family;
    Tile tile;
  };

  RunCounter(const Tensor& x, const Tensor& weights, const Tensor& out, std::mutex& out_lock)
      : x_(x), weights_(weights), out_(out), out_lock_(out_lock) {
    // Whole vectors are computed, past a strip's edge too.
    std::fill_n(+pixels_, (kRows + 4) * kPitch, 0);
    std::fill_n(+run_weights_, kRows * kPitch, 0);
  }

  void run(const Job& job) {
    const Family& family = *job.family;
    require(family.residuals.size() <= kMostResiduals && family.scans.size() <= kMostScans && family.margin <= 2 &&
                table_size(family.levels(), kRun) <= kMostBins,
            "this family of residuals is too large for the CPU kernel");
    // Runs of four within a longer one would each have their own weight.
    if constexpr (!kWeighted) {
      auto fits = [levels = family.levels()](int length) {
        return table_size(levels, length) + table_size(levels, kRun) <= kMostBins;
      };
      if (fits(6)) return run<6>(family, job.tile);
      if (fits(5)) return run<5>(family, job.tile);
    }
    run<kRun>(family, job.tile);
  }

 private:
  static constexpr Index kRows = kTileRows + kRun - 1;

  template <int Length>
  void run(const Family& family, const Tile& tile) {
    constexpr int kStride = Length - kRun + 1;
    const int levels = family.levels();
    // A scan's table of long runs is followed by that of its runs of four, unless they are the same.
    const Index fours = Length > kRun ? table_size(levels, Length) : 0, size = fours + table_size(levels, kRun);
    const Index whole = tile.height / kStride * kStride;
    std::fill_n(+tables_, family.scans.size() * size, 0);

    for (Index left = 0; left < tile.width; left += kStrip) {
      const Tile strip{tile.image, tile.top, tile.left + left, tile.height, std::min<Index>(kStrip, tile.width - left)};
      quantise(family, strip);
      if constexpr (kWeighted) weigh(family, strip);
      Count* table = tables_;
      for (const Scan& scan : family.scans) {
        for (const auto& set : scan.sets)
          for (int column = 0; column < strip.width; column += kShorts) {
            const int lanes = std::min<Index>(kShorts, strip.width - column);
            count<Length>(set, levels, column, lanes, 0, whole, table);
            if (whole < tile.height) count<kRun>(set, levels, column, lanes, whole, tile.height, table + fours);
          }
        table += size;
      }
    }

    Count* table = tables_;
    for (const Scan& scan : family.scans) {
      gather_constant_runs(table + fours, levels, kRun);
      if (Length > kRun) {
        gather_constant_runs(table, levels, Length);
        shorten(table, levels, Length, table + fours);
      }
      for (size_t step = 0; step < family.values.size(); ++step)
        deliver(table + fours, family.values[step],
                out_.at<double>(tile.image, family.transposed, scan.histograms[step]));
      table += size;
    }
  }

  // Copies a part of the image, or of its transpose, into rows of kPitch.
  template <class From, class To>
  static void gather(const Tensor& image, bool transposed, const Tile& part, To* __restrict to) {
    const Index down = image.stride[transposed ? 3 : 2], along = image.stride[transposed ? 2 : 3];
    const From* __restrict from = image.at<From>(part.image) + part.top * down + part.left * along;
    for (Index y = 0; y < part.height; ++y, from += down, to += kPitch)
      for (Index x = 0; x < part.width; ++x) to[x] = from[x * along];
  }

  Shorts* plane(int residual, int column) const { return levels_ + (residual * kStrip + column) / kShorts * kRows; }

  void quantise(const Family& family, Tile strip) {
    const Index rows = strip.height + kRun - 1, columns = strip.width;
    strip.height = rows + 2 * family.margin, strip.width += 2 * family.margin;
    gather<std::uint8_t>(x_, family.transposed, strip, +pixels_);
    constexpr int kBlock = 9;  // rows that share each tap and threshold
    static_assert(kRows % kBlock == 0);
    for (size_t r = 0; r < family.residuals.size(); ++r)
      for (int column = 0; column < columns; column += kShorts)
        for (Index y = 0; y < rows; y += kBlock) {
          Shorts residual[kBlock] = {}, level[kBlock] = {};
          for (const Tap& tap : family.residuals[r]) {
            const std::int16_t* from = pixels_ + (y + tap.y) * kPitch + column + tap.x;
            unroll<kBlock>([&](auto i) INLINED {
              residual[i] += *reinterpret_cast<const LooseShorts*>(from + i * kPitch) * std::int16_t(tap.weight);
            });
          }
          for (const std::int16_t threshold : family.thresholds)
            unroll<kBlock>([&](auto i) INLINED { level[i] = residual[i] >= threshold ? level[i] + 1 : level[i]; });
          unroll<kBlock>([&](auto i) INLINED { plane(r, column)[y + i] = level[i]; });
        }
  }

  // A run weighs as much as the heaviest of its four centre pixels.
  void weigh(const Family& family, Tile strip) {
    const Index starts = strip.height;
    strip.top += family.margin, strip.left += family.margin, strip.height += kRun - 1;
    Count* w = run_weights_;
    gather<float>(weights_, family.transposed, strip, w);
    for (Index i = 0; i < starts * kPitch; ++i)
      w[i] = std::max(std::max(w[i], w[i + kPitch]), std::max(w[i + 2 * kPitch], w[i + 3 * kPitch]));
  }

  template <int Length>
  void count(const std::vector<int>& set, int levels, int column, int lanes, Index first, Index last, Count* table) {
    if (set.size() == 1)
      count<Length, 1>(set, levels, column, lanes, first, last, table);
    else
      count<Length, 2>(set, levels, column, lanes, first, last, table);
  }

  // Counts a set's runs that start in rows [first, last) of a vector of columns.
  template <int Length, int Extremes>
  void count(const std::vector<int>& set, std::int16_t levels, int column, int lanes, Index first, Index last,
             Count* __restrict table) {
    constexpr int kStride = Length - kRun + 1, kBatch = 8;
    const int members = set.size();
    const Shorts* planes[kMostResiduals];
    for (int m = 0; m < members; ++m) planes[m] = plane(set[m], column);

    const std::int16_t ones = run_of_ones(levels, Length);
    Shorts by_lane;
    unroll<kShorts>([&](auto lane) INLINED { by_lane[int(lane)] = lane; });
    by_lane += std::int16_t(power(levels, Length));

    Shorts window[Extremes][Length] = {};  // the last rows' minima and negated maxima
    auto advance = [&](Index y) INLINED {
      Shorts low = planes[0][y], high = low;
      for (int m = 1; m < members; ++m) {
        const Shorts level = planes[m][y];
        low = level < low ? level : low, high = level > high ? level : high;
      }
      unroll<Extremes>([&](auto e) INLINED {
        unroll<Length - 1>([&](auto i) INLINED { window[e][i] = window[e][i + 1]; });
        window[e][Length - 1] = e ? std::int16_t(levels - 1) - high : low;
      });
    };
    unroll<kRun - 1>([&](auto i) INLINED { advance(first + i); });

    alignas(Shorts) std::uint16_t bins[kBatch][Extremes][kShorts];
    for (Index y = first; y < last; y += kBatch * kStride) {
      const int runs = std::min<Index>(kBatch, (last - y) / kStride);
      for (int r = 0; r < runs; ++r) {
        unroll<kStride>([&](auto i) INLINED { advance(y + r * kStride + kRun - 1 + i); });
        unroll<Extremes>([&](auto e) INLINED {
          Shorts bin = window[e][0];
          unroll<Length - 1>([&](auto i) INLINED { bin = bin * levels + window[e][i + 1]; });
          bin = bin == window[e][0] * ones ? window[e][0] * kShorts + by_lane : bin;
          std::memcpy(bins[r][e], &bin, sizeof bin);
        });
      }
      for (int r = 0; r < runs; ++r) {
        auto add = [&](int lane) INLINED {
          const Count weight = kWeighted ? run_weights_[(y + r) * kPitch + column + lane] : 1;
          unroll<Extremes>([&](auto e) INLINED { table[bins[r][e][lane]] += weight; });
        };
        if (lanes == kShorts)
          unroll<kShorts>(add);
        else
          for (int lane = 0; lane < lanes; ++lane) add(lane);
      }
    }
  }

  // Adds to `fours` each run of four within the runs of `length`. It spoils `table`.
  static void shorten(Count* table, int levels, int length, Count* fours) {
    for (; length >= kRun; --length) {
      const Index tails = power(levels, length - kRun), rest = power(levels, length - 1);
      for (Index bin = 0, bins = power(levels, kRun); bin < bins; ++bin)
        fours[bin] = std::accumulate(table + bin * tails, table + (bin + 1) * tails, fours[bin]);
      add_rows(table + rest, table, levels - 1, rest, [](int) { return 0; });  // forgets the first level
    }
  }

  // Turns the first two places of each run from levels into values, and moves them to the end, so that the
  // sums are over long rows: (levels, levels, rest) to (rest, 25). It returns a part of `scratch`.
  static Count* fold_two(const Count* from, const std::vector<int>& values, Index rest, Count* scratch) {
    const int levels = values.size();
    Count *once = scratch, *twice = once + kValues * levels * rest, *turned = twice + kPairs * rest;
    std::fill(once, turned, 0);
    add_rows(from, once, levels, levels * rest, [&](int level) { return values[level]; });
    add_rows(once, twice, kValues * levels, rest,
             [&](int row) { return row / levels * kValues + values[row % levels]; });
    for (Index i = 0; i < rest; ++i)
      for (int pair = 0; pair < kPairs; ++pair) turned[i * kPairs + pair] = twice[pair * rest + i];
    return turned;
  }

  void deliver(const Count* fours, const std::vector<int>& values, double* histogram) {
    const Index rest = values.size() * values.size();
    const Count* half = fold_two(fours, values, rest, folded_);
    const Count* counts = fold_two(half, values, kPairs, folded_ + kMostBins);
    const std::lock_guard held(out_lock_);
    for (int bin = 0; bin < kPairs * kPairs; ++bin) histogram[bin] += counts[bin];
  }

  const Tensor &x_, &weights_, &out_;
  std::mutex& out_lock_;
  Scratch<std::int16_t> pixels_{(kRows + 4) * kPitch};
  Scratch<Shorts> levels_{kMostResiduals * kStrip / kShorts * kRows};
  Scratch<Count> run_weights_{kRows * kPitch}, tables_{kMostScans * kMostBins}, folded_{2 * kMostBins};
};

template <class Count>
void count_runs(const std::vector<Family>& families, const Tensor& x, const Tensor& weights, const Tensor& out,
                Index workers) {
  using Counter = RunCounter<Count>;
  std::vector<typename Counter::Job> jobs;
  for (const Family& family : families) {
    const Index height = x.size[family.transposed ? 3 : 2], width = x.size[family.transposed ? 2 : 3];
    for (const Tile& tile : tiles(x.size[0], height - 2 * family.margin - kRun + 1, width - 2 * family.margin,
                                  Counter::kTileRows, Counter::kTileColumns))
      jobs.push_back({&family, tile});
  }
  std::mutex out_lock;
  share_out(jobs, workers, [&] { return Counter(x, weights, out, out_lock); });
}

// Adds the runs of uint8 (N, 1, H, W) to float64 (N, 2, histograms, 625): those down columns, then those along rows.
inline void cooccurrences(const std::vector<Family>& families, const Tensor& x, const Tensor& weights,
                          const Tensor& out, Index workers) {
  require(x.type == Type::uint8 && out.type == Type::float64, "co-occurrences are float64 counts in uint8 images");
  (weights ? count_runs<double> : count_runs<std::uint32_t>)(families, x, weights, out, workers);
}

}  // namespace stegfast::features
