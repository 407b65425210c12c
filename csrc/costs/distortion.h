// The cost maps of stegfast/embedding/distortion.py. A tile is read once, and written once.
#pragma once

#include <cmath>
#include <string>

#include "sheets.h"

namespace stegfast::costs {

constexpr float kWet = 1e10f;  // the cost of a forbidden change

struct Plane {
  const std::uint8_t* pixels;
  Index height, width;
};

template <class T, size_t kTaps, class Tap>
constexpr std::array<T, kTaps> taps_of(Tap tap) {
  std::array<T, kTaps> taps{};
  for (size_t i = 0; i < kTaps; ++i) taps[i] = tap(i);
  return taps;
}

template <size_t kTaps>
constexpr auto kMean = taps_of<float, kTaps>([](int) { return 1. / kTaps; });

// An algorithm is made for one plane. `read` gives part of a row of what it filters, and `cost` turns a
// sheet of that, with kMargin on each side, into costs. It may use two spare sheets.
template <class T>
struct OnPixels {
  using Value = T;
  Plane plane;
  void read(Index y, Index begin, Index end, T* to) const {
    std::copy(plane.pixels + y * plane.width + begin, plane.pixels + y * plane.width + end, to);
  }
};

// Its residual is exact in floats, and the rest are sums of positive terms.
struct Hill : OnPixels<float> {
  static constexpr Index kMargin = 9;
  static Sheet<float> cost(Sheet<float> x, float*, float*) {
    x = separable(x, std::array{0.5f, -1.f, 0.5f}, [](Vec r, Vec) INLINED { return magnitude(r); });
    x = separable(x, kMean<3>, [](Vec r, Vec) INLINED { return 1 / (r + 1 / kWet); });
    return separable(x, kMean<15>);
  }
};

struct Wavelet {
  using Taps = std::array<double, 16>;
  Taps analysis, spread;  // the taps reversed, and their magnitudes
  constexpr explicit Wavelet(Taps taps)
      : analysis(taps_of<double, 16>([&](int i) { return taps[15 - i]; })),
        spread(taps_of<double, 16>([&](int i) { return std::max(taps[i], -taps[i]); })) {}
};

// Daubechies 8, less its mean, so that flat regions respond with zero.
constexpr Wavelet::Taps kHighTaps = [] {
  Wavelet::Taps taps = {-0.0544158422, 0.3128715909,  -0.6756307363, 0.5853546837,  0.0158291053,  -0.2840155430,
                        -0.0004724846, 0.1287474266,  0.0173693010,  -0.0440882539, -0.0139810279, 0.0087460940,
                        0.0048703530,  -0.0003917404, -0.0006754494, -0.0001174768};
  double mean = 0;
  for (double tap : taps) mean += tap / 16;
  for (double& tap : taps) tap -= mean;
  return taps;
}();
constexpr Wavelet kHigh(kHighTaps),
    kLow(taps_of<double, 16>([](int i) { return kHighTaps[15 - i] * (i % 2 ? -1 : 1); }));

// Over the three detail bands R, WOW sums 1 / spread(|R|), and S-UNIWARD spread(1 / (|R| + 1)).
// They need doubles, since an R near zero is what remains of pixels as large as 255.
template <bool kWow>
struct Wavelets : OnPixels<double> {
  static constexpr Index kMargin = 15;
  static Sheet<double> cost(Sheet<double> x, double* total, double* spare) {
    const auto weigh = [](Doubles r, Doubles) INLINED { return kWow ? magnitude(r) : 1 / (magnitude(r) + 1); };
    const auto first = [](Doubles spread, Doubles) INLINED { return kWow ? 1 / spread : spread; };
    const auto added = [=](Doubles spread, Doubles sum) INLINED { return sum + first(spread, sum); };
    const auto band = [&](Sheet<double> rows, const Wavelet& vertical, double* to) {
      return down(down(rows, vertical.analysis, to, weigh), vertical.spread, to);
    };
    across(band(across(x, kLow.analysis, total), kHigh, total), kLow.spread, total, first);
    x = across(x, kHigh.analysis, x.data);
    across(band(x, kLow, spare), kHigh.spread, total, added);
    return across(band(x, kHigh, x.data), kHigh.spread, total, added);
  }
};

// MiPOD's Fisher information, of what a 2x2 Wiener filter takes for noise.
struct Fisher {
  using Value = float;
  static constexpr Index kMargin = 7;
  Plane plane;
  float noise;  // 16 times the mean local variance

  Fisher(Plane plane) : plane(plane) {
    std::int64_t sum = 0;
    for (Index y = 0; y < plane.height; ++y)
      windows(y, 0, plane.width, [&](Index, int, int variance) INLINED { sum += variance; });
    noise = std::max(double(sum) / (plane.height * plane.width), 1e-20);  // 0 in a black image
  }

  // Calls f(x, 4 (pixel - mean), 16 variance) for the 2x2 windows of a row, with zeros outside the plane.
  template <class F>
  ALWAYS_INLINE void windows(Index y, Index begin, Index end, F f) const {
    const int inside = y + 1 < plane.height;
    const std::uint8_t *row = plane.pixels + y * plane.width, *next = row + inside * plane.width;
    const auto window = [&](Index x, int right, int diagonal) INLINED {
      const int here = row[x], sum = here + right + inside * (next[x] + diagonal);
      const int squares = here * here + right * right + inside * (next[x] * next[x] + diagonal * diagonal);
      f(x, 4 * here - sum, 4 * squares - sum * sum);
    };
    for (Index x = begin, last = std::min(end, plane.width - 1); x < last; ++x) window(x, row[x + 1], next[x + 1]);
    if (end == plane.width) window(end - 1, 0, 0);
  }

  void read(Index y, Index begin, Index end, float* to) const {
    windows(y, begin, end, [=, noise = noise](Index x, int deviation, int variance) INLINED {
      to[x - begin] = deviation * (noise / 4) / std::max<float>(variance, noise);
    });
  }

  static Sheet<float> cost(Sheet<float> x, float* energy, float* spare) {
    static const auto cosines = taps_of<std::array<float, 9>, 9>([](int k) {
      return taps_of<float, 9>([&](int i) { return std::sqrt(2. / 9) * std::cos(k * (i + 0.5) * M_PI / 9); });
    });
    std::fill_n(energy, x.room_for(x.height, x.width), 0.f);
    Sheet<float> sums{};
    for (int k = 1; k < 9; ++k) {
      const Sheet<float> rows = across(x, cosines[k], spare);
      for (int l = 9 - k; l < 9; ++l)
        sums = down(rows, cosines[l], energy, [](Vec c, Vec sum) INLINED { return sum + c * c; });
    }
    const auto information = [](Vec variance, Vec) INLINED { return 1 / greater(variance * variance, splat(1e-4f)); };
    return separable(across(sums, std::array{1.f / 36}, energy, information), kMean<7>);
  }
};

// Mirrors a place into 0..size, with the edge repeated.
inline Index reflect(Index i, Index size) {
  while (i < 0 || i >= size) i = (i < 0 ? -1 : 2 * size - 1) - i;
  return i;
}

// Fills a sheet whose corner lies at (top, left) in the plane. Columns outside mirror some that it holds.
template <class Algorithm, class T>
void read_mirrored(const Algorithm& algorithm, Index top, Index left, Sheet<T> to) {
  const Index width = algorithm.plane.width, begin = std::max<Index>(left, 0), end = std::min(left + to.width, width);
  std::array<Index, 2 * Algorithm::kMargin> outside, mirror;
  Index count = 0;
  for (Index x = left; x < left + to.width; ++x)
    if (x < 0 || x >= width) outside[count] = x - left, mirror[count++] = reflect(x, width) - left;
  for (Index y = 0; y < to.height; ++y) {
    T* const row = to.data + y * to.pitch;
    algorithm.read(reflect(top + y, algorithm.plane.height), begin, end, row + begin - left);
    for (Index i = 0; i < count; ++i) row[outside[i]] = row[mirror[i]];
  }
}

// A cost's sums have the same order in any tile, so neither tiles nor threads change a bit of it.
template <class Algorithm>
void fill_with(const Tensor& covers, const Tensor& out, Index workers) {
  using T = typename Algorithm::Value;
  constexpr Index kTall = 128, kWide = 256, kMargin = Algorithm::kMargin;  // three such sheets about fill L2
  const Index planes = covers.size[0] * covers.size[1], height = covers.size[2], width = covers.size[3];
  const Index rows = ceil_div(height, kTall), columns = ceil_div(width, kWide), tiles = planes * rows * columns;
  const Index room = Sheet<T>::room_for(ceil_div(height, rows) + 2 * kMargin, ceil_div(width, columns) + 2 * kMargin);

  in_parallel(std::min(workers, tiles), [&](Share share) {
    const Buffer buffer = Buffer::zeros(3 * room * sizeof(T) / sizeof(float));  // stale slack could be subnormal
    T* const scratch = reinterpret_cast<T*>(static_cast<float*>(buffer));
    std::optional<Algorithm> algorithm;
    for (Index tile = share.begin(tiles); tile < share.end(tiles); ++tile) {
      const Index start = tile / (rows * columns) * height * width;
      const Plane plane{covers.at<std::uint8_t>(0) + start, height, width};
      if (!algorithm || algorithm->plane.pixels != plane.pixels) algorithm = Algorithm{plane};

      const Share row{tile / columns % rows, rows}, column{tile % columns, columns};
      const Index top = row.begin(height), left = column.begin(width), wide = column.end(width) - left + 2 * kMargin;
      const Sheet<T> x{scratch, row.end(height) - top + 2 * kMargin, wide, Sheet<T>::pitch_for(wide)};
      read_mirrored(*algorithm, top - kMargin, left - kMargin, x);
      const Sheet<T> cost = Algorithm::cost(x, scratch + room, scratch + 2 * room);
      for (Index y = 0; y < cost.height; ++y)
        std::transform(cost.data + y * cost.pitch, cost.data + y * cost.pitch + cost.width,
                       out.at(0) + start + (top + y) * width + left, [](T value) { return std::min<T>(value, kWet); });
    }
  });
}

// Both tensors are dense (N, C, H, W).
inline void fill_costs(const Tensor& covers, const std::string& algorithm, const Tensor& out, Index workers) {
  prepare_output(out);
  if (algorithm == "wow") return fill_with<Wavelets<true>>(covers, out, workers);
  if (algorithm == "s-uniward") return fill_with<Wavelets<false>>(covers, out, workers);
  if (algorithm == "hill") return fill_with<Hill>(covers, out, workers);
  require(algorithm == "mipod", "there is no kernel for these costs");
  fill_with<Fisher>(covers, out, workers);
}

}  // namespace stegfast::costs
