// The 36 matrix products of Winograd's method. They are small, so their operands are laid out to
// make every stride a constant: a block's set-up would otherwise cost as much as its arithmetic.
#pragma once

#include <array>

#include "../core/gemm.h"

namespace stegfast::winograd {

constexpr int kPoints = 36;
// The block of a product that stays in registers has up to this many sums, and this many vectors a row.
constexpr int kSums = kLanes == 16 ? 24 : kBlockRows * kBlockVectors, kVectors = kBlockVectors,
              kPanel = kVectors * kLanes;

// Transformed tiles: [vector of channels][point][tile][lane], with room for one point before the
// first. The spare floats put neighbouring points, and vectors, on different cache sets.
template <int Tiles>
struct Points {
  static constexpr Index kPoint = Tiles * kLanes + 16, kVector = (kPoints + 1) * kPoint / 1024 * 1024 + 1024 + 23 * 16;
  static Index size(Index channels) { return ceil_div(channels, kLanes) * kVector; }

  float* at(Index point, Index tile = 0, Index channel = 0) const {
    return data + channel / kLanes * kVector + point * kPoint + tile * kLanes;
  }
  Points from(Index tile) const { return {at(0, tile)}; }

  float* data;
};

// Transformed weights, or the sums of their gradient: [point][panel of columns][row][column].
struct Panels {
  Panels(Index rows, Index columns, float* data = nullptr)
      : rows(rows), columns(round_up(columns, kLanes)), stride(round_up(rows * this->columns, 32) + 16), data(data) {}

  Index size() const { return kPoints * stride; }
  float* at(Index point, Index row = 0, Index column = 0) const {
    const Index first = column / kPanel * kPanel;
    return data + point * stride + first * rows + row * std::min<Index>(kPanel, columns - first) + column - first;
  }

  Index rows, columns, stride;
  float* data;
};

// Calls f(Vectors, column) for each panel, with its width in vectors as a compile-time number.
template <class F>
ALWAYS_INLINE void for_each_panel(Index columns, F f) {
  Index column = 0;
  for (; column + kPanel <= columns; column += kPanel) f(std::integral_constant<int, kVectors>(), column);
  unroll<kVectors - 1>([&](auto v) INLINED {
    if (columns - column == (v + 1) * kLanes) f(std::integral_constant<int, v + 1>(), column);
  });
}

// A product's sums are floats, or else integers, for which each word of an operand holds two shorts.
ALWAYS_INLINE Vec multiply_add(Vec sum, const float* a, Vec b) { return sum + splat(*a) * b; }
ALWAYS_INLINE Ints multiply_add(Ints sum, const float* a, Vec b) {
  std::int32_t pair;
  std::memcpy(&pair, a, sizeof pair);
  return add_pair_products(sum, Ints{} + pair, Ints(b));
}
ALWAYS_INLINE Vec scaled(Vec sum, Vec) { return sum; }
ALWAYS_INLINE Vec scaled(Ints sum, Vec unit) { return __builtin_convertvector(sum, Vec) * unit; }

// One step of a product: sum[i][j] += a[i * ARow] * b[j * BVector]. Each also fetches a line of `ahead`.
template <Index ARow, Index BVector, class Sum, int Rows, int Vectors>
ALWAYS_INLINE void accumulate(Sum (&sum)[Rows][Vectors], const float* a, const float* b, const char*& ahead) {
  __builtin_prefetch(ahead, 0, 2), ahead += 4 * kLanes;
  Vec right[Vectors];
  unroll<Vectors>([&](auto j) INLINED { right[j] = load(b + j * BVector); });
  unroll<Rows * Vectors>([&](auto k) INLINED {
    constexpr int i = k / Vectors, j = k % Vectors;
    sum[i][j] = multiply_add(sum[i][j], a + i * ARow, right[j]);
  });
}

template <int Tiles, class Sum, int Rows, int Vectors>
__attribute__((noinline)) void convolve_block(const float* a, const float* b, float* c, Index depth, const float* units,
                                              const char* ahead) {
  Sum sum[Rows][Vectors] = {};
  do {
    const float *lane = a, *end = a + std::min<Index>(depth, kLanes);
    do accumulate<kLanes, kLanes>(sum, lane, b, ahead), b += Vectors * kLanes;
    while (++lane != end);
    a += Points<Tiles>::kVector;
  } while ((depth -= kLanes) > 0);
  unroll<Vectors>([&](auto j) INLINED {
    const Vec unit = std::is_same_v<Sum, Ints> ? load(units + j * kLanes) : Vec{};
    unroll<Rows>([&](auto i) INLINED { store(c + j * Points<Tiles>::kVector + i * kLanes, scaled(sum[i][j], unit)); });
  });
}

template <int Tiles, class Sum, int Rows, int Vectors, bool Add>
__attribute__((noinline)) void correlate_block(const float* a, const float* b, float* c, Index depth, float unit,
                                               const char* ahead) {
  Sum sum[Rows][Vectors] = {};
  const float* end = a + depth * kLanes;
  do accumulate<1, Points<Tiles>::kVector>(sum, a, b, ahead), b += kLanes;
  while ((a += kLanes) != end);
  unroll<Rows * Vectors>([&](auto k) INLINED {
    const Vec v = scaled(sum[k / Vectors][k % Vectors], splat(unit));
    store(c + k * kLanes, Add ? load(c + k * kLanes) + v : v);
  });
}

// Multiplies each point of a batch of tiles. Tiles are shared evenly between blocks, because a
// block of one or two rows would wait on the latency of its own sums.
template <int Tiles, class Sum>
class Multiplier {
 public:
  explicit Multiplier(Index tiles) : tiles_(tiles) {
    unroll<kVectors>([&](auto v) INLINED {
      const Index blocks = ceil_div(tiles, kSums / (v + 1));
      splits_[v] = {blocks, tiles / blocks, tiles % blocks};
    });
  }

  // out[tile][column] = the sum over rows of in[tile][row] * weights[row][column].
  // Integer sums are multiplied by their columns' `units`.
  void convolve(int point, const Points<Tiles>& in, const Panels& weights, const Points<Tiles>& out,
                const float* units = nullptr) const {
    const float* panel = weights.at(point);
    for_each_panel(weights.columns, [&](auto vectors, Index column) INLINED {
      static constexpr auto kernels = convolvers<vectors>(std::make_integer_sequence<int, kSums / vectors>());
      const auto [blocks, height, taller] = splits_[vectors - 1];
      for (Index block = 0, tile = 0; block < blocks; ++block) {
        const Index rows = height + (block < taller);
        kernels[rows - 1](in.at(point, tile), panel, out.at(point, tile, column), weights.rows,
                          units ? units + column : units, queue_.take(weights.rows * kLanes / 16, panel));
        tile += rows;
      }
      panel += weights.rows * vectors * kLanes;
    });
  }

  // One point's sums[row][column] (+)= the sum over tiles of left[tile][row] * right[tile][column], for
  // whole vectors of rows. The operands are at their point 0.
  template <bool Add>
  void correlate(const Points<Tiles>& left, const Points<Tiles>& right, const Panels& sums, int point,
                 float unit = 1) const {
    const Index depth = std::is_same_v<Sum, Ints> ? ceil_div(tiles_, 2) : tiles_;
    float* to = sums.at(point);
    for_each_panel(sums.columns, [&](auto vectors, Index column) INLINED {
      constexpr int rows = kLanes * vectors <= kSums ? kLanes : kLanes / 2;
      for (Index row = 0; row < sums.rows; row += rows, to += rows * vectors * kLanes) {
        correlate_block<Tiles, Sum, rows, vectors, Add>(left.at(0, 0, row) + row % kLanes, right.at(0, 0, column), to,
                                                        depth, unit, queue_.take(depth * kLanes / 16, to));
      }
    });
  }

 private:
  template <int Vectors, int... I>
  static constexpr auto convolvers(std::integer_sequence<int, I...>) {
    return std::array{convolve_block<Tiles, Sum, I + 1, Vectors>...};
  }

  const Index tiles_;
  std::array<Index, 3>
      splits_[kVectors];  // by a panel's width: the blocks, their least rows, and how many have one more
  PrefetchQueue& queue_ = PrefetchQueue::mine();
};

}  // namespace stegfast::winograd
