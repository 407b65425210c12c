// DCTR's counts: how many responses of each 8x8 DCT basis reach each of four thresholds, at each phase.
//
// No histogram is indexed. A lane keeps to one column of the 8x8 grid, and holds its four counts as the
// four shorts of one word. Responses are doubles, since thousands in an image lie 5e-6 from a threshold.
#pragma once

#include <limits>
#include <mutex>

#include "common.h"

namespace stegfast::features {

typedef std::uint64_t Tallies __attribute__((vector_size(8 * kDoubles)));

class ResponseCounter {
 public:
  static constexpr int kSide = 8, kPhases = 5, kThresholds = 4;
  static constexpr Index kTileRows = 64, kTileColumns = 512;  // whole blocks; the columns' sums fill the first cache

  ResponseCounter(const Tensor& x, const Tensor& basis, const Tensor& thresholds, const Tensor& out,
                  std::mutex& out_lock)
      : x_(x), thresholds_(thresholds), out_(out), out_lock_(out_lock) {
    for (int k = 0; k < kSide; ++k) std::copy_n(basis.at<double>(k), kSide / 2, basis_[k]);
  }

  void run(const Tile& tile) {
    Tallies tallies[kPhases][kSide][kSide / kDoubles][kSide] = {};  // row phase, k, vector of grid columns, l
    for (Index y = 0; y < tile.height; ++y) {
      transform_columns(x_.at<double>(tile.image, 0, tile.top + y, tile.left), tile.width + kSide - 1);
      for (int k = 0; k < kSide; ++k)
        for (int v = 0; v < kSide / kDoubles; ++v)
          tally(sums_ + k * kPitch + v * kDoubles, tile.width, thresholds_.at<double>(0), tallies[phase(y)][k][v]);
    }
    const std::lock_guard held(out_lock_);
    for (int a = 0; a < kPhases; ++a)
      for (int mode = 0; mode < kSide * kSide; ++mode)
        for (int column = 0; column < kSide; ++column) {
          const std::uint64_t word = tallies[a][mode / kSide][column / kDoubles][mode % kSide][column % kDoubles];
          double* counts = out_.at<double>(tile.image, mode, kPhases * a + phase(column));
          for (int t = 0; t < kThresholds; ++t) counts[t] += int(word >> 16 * t & 0xffff);
        }
  }

 private:
  static constexpr Index kPitch = kTileColumns + 3 * kSide;
  static_assert(kTileRows / 4 * kTileColumns / kSide <= 0xffff);

  static int phase(Index place) { return std::min(place % kSide, kSide - place % kSide); }

  // Calls use(k, response) for the eight bases, which are even and odd by turns.
  template <class Use>
  ALWAYS_INLINE void transform(const double* from, Index step, Use use) const {
    Doubles halves[2][kSide / 2];
    unroll<kSide / 2>([&](auto i) INLINED {
      const Doubles a = *reinterpret_cast<const LooseDoubles*>(from + i * step);
      const Doubles b = *reinterpret_cast<const LooseDoubles*>(from + (kSide - 1 - i) * step);
      halves[0][i] = a + b, halves[1][i] = a - b;
    });
    unroll<kSide>([&](auto k) INLINED {
      const Doubles* h = halves[k % 2];
      use(k, h[0] * basis_[k][0] + h[1] * basis_[k][1] + h[2] * basis_[k][2] + h[3] * basis_[k][3]);
    });
  }

  // Past the `width` columns comes NaN, so that a window which overhangs reaches no threshold.
  void transform_columns(const double* pixels, Index width) {
    double* const sums = sums_;
    for (Index next = 0; next < width; next += kDoubles) {
      const Index x = std::min(next, width - kDoubles);
      transform(pixels + x, x_.stride[2],
                [&](int k, Doubles sum) INLINED { *reinterpret_cast<LooseDoubles*>(sums + k * kPitch + x) = sum; });
    }
    for (int k = 0; k < kSide; ++k)
      std::fill_n(sums + k * kPitch + width, kSide, std::numeric_limits<double>::quiet_NaN());
  }

  void tally(const double* sums, Index width, const double* thresholds, Tallies (&tallies)[kSide]) const {
    Tallies held[kSide];
    unroll<kSide>([&](auto l) INLINED { held[l] = tallies[l]; });
    for (Index x = 0; x < width; x += kSide)
      transform(sums + x, 1, [&](int l, Doubles response) INLINED {
        const Doubles size = Doubles(Tallies(response) & ~0ull >> 1);
        unroll<kThresholds>([&](auto t) INLINED {
          constexpr std::uint64_t kOne = 1ull << 16 * t;
#if defined(__AVX512F__)  // one masked addition
          held[l] = size >= thresholds[t] ? held[l] + kOne : held[l];
#else
          held[l] += Tallies(size >= thresholds[t]) & kOne;
#endif
        });
      });
    unroll<kSide>([&](auto l) INLINED { tallies[l] = held[l]; });
  }

  const Tensor &x_, &thresholds_, &out_;
  std::mutex& out_lock_;
  double basis_[kSide][kSide / 2];
  Scratch<double> sums_{kSide * kPitch};
};

// For (N, 1, H, W) pixels, an (8, 8) basis and four thresholds, adds to (N, 64, 25, 4). All are dense float64.
inline void dct_counts(const Tensor& x, const Tensor& basis, const Tensor& thresholds, const Tensor& out,
                       Index workers) {
  using Counter = ResponseCounter;
  for (const Tensor& t : {x, basis, thresholds, out}) require(t.type == Type::float64, "DCTR takes float64");
  std::mutex out_lock;
  share_out(tiles(x.size[0], x.size[2] - 7, x.size[3] - 7, Counter::kTileRows, Counter::kTileColumns), workers,
            [&] { return Counter(x, basis, thresholds, out, out_lock); });
}

}  // namespace stegfast::features
