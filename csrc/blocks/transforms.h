// 3x3 and 5x5 convolutions by Winograd's minimal filtering, on 6x6 tiles of the input.
//
// In one dimension, the product of polynomials with M and R coefficients, M + R - 1 = 6, is fixed
// by its values at six points, here 0, a, -a, b, -b and infinity. Transposing that fact gives M
// outputs of an R-tap correlation from six inputs d with six multiplications:
//
//     y = combine<M>( evaluate<R>(taps) / N  *  spread(d) )
//
// `evaluate` gives a polynomial's values at the points, `combine` is its transpose, and
// spread(d) / N is the transpose of Lagrange interpolation. Applied along both axes, a tile of 4x4
// outputs (R = 3) or 2x2 outputs (R = 5) takes 36 multiplications in place of 144 or 100. Over
// channels, each of the 36 is a matrix product.
//
// The formula is symmetric in the taps and the output gradient, so the weight gradient is
//
//     combine<R>( the sum over tiles of evaluate<M>(forward input) * spread(d) / N )
//
// and shares spread(d) with the input gradient.
#pragma once

#include "filters.h"
#include "points.h"

namespace stegfast::winograd {

// Exact in binary, and closer to the unit circle than the usual 1 and 2, which lowers rounding error.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kNorm[6] = {aa * bb, 2 * aa * (aa - bb), 2 * aa * (aa - bb), 2 * bb * (bb - aa), 2 * bb * (bb - aa), 1};

constexpr float power(float x, int n) { return n == 0 ? 1 : x * power(x, n - 1); }

struct Spread {
  static constexpr int in = 6, out = 6;
  // How many times its largest input a point can be. All six are near the largest.
  static constexpr float gain(int) { return (1 + bb) * (1 + a); }
  static ALWAYS_INLINE void apply(const Vec (&d)[6], Vec (&v)[6]) {
    const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    v[0] = d[4] - (aa + bb) * d[2] + aa * bb * d[0];
    v[1] = even_a + a * odd_a, v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b, v[4] = even_b - b * odd_b;
    v[5] = d[5] - (aa + bb) * d[3] + aa * bb * d[1];
  }
};

template <int N>
struct Evaluate {
  static constexpr int in = N, out = 6;
  static constexpr float gain(int i) {
    return i == 0 || i == 5 ? 1 : (power(i < 3 ? a : b, N) - 1) / ((i < 3 ? a : b) - 1);
  }
  static ALWAYS_INLINE void apply(const Vec (&c)[N], Vec (&v)[6]) {
    v[0] = c[0], v[5] = c[N - 1];
    unroll<2>([&](auto pair) INLINED {
      constexpr float x = pair ? b : a;
      Vec parts[2] = {c[0], c[1]};  // the even terms, and the odd ones over x
      unroll<N - 2>([&](auto k) INLINED { parts[k % 2] += power(x, k / 2 * 2 + 2) * c[k + 2]; });
      v[1 + 2 * pair] = parts[0] + x * parts[1], v[2 + 2 * pair] = parts[0] - x * parts[1];
    });
  }
};

template <int N>
struct Combine {
  static constexpr int in = 6, out = N;
  static ALWAYS_INLINE void apply(const Vec (&v)[6], Vec (&c)[N]) {
    const Vec at_a[2] = {v[1] + v[2], v[1] - v[2]}, at_b[2] = {v[3] + v[4], v[3] - v[4]};
    unroll<N>([&](auto k) INLINED {
      const Vec end = k == 0 ? v[0] : k == N - 1 ? v[5] : -Vec{};
      c[k] = end + power(a, k) * at_a[k % 2] + power(b, k) * at_b[k % 2];
    });
  }
};

// Applies a transform along both axes of a tile, given as read(y, x) and taken by write(y, x, value).
template <class T, class Read, class Write>
ALWAYS_INLINE void transform(Read read, Write write) {
  Vec half[T::in][T::out];
  unroll<T::in>([&](auto x) INLINED {
    Vec column[T::in];
    unroll<T::in>([&](auto y) INLINED { column[y] = read(y, x); });
    T::apply(column, half[x]);
  });
  unroll<T::out>([&](auto y) INLINED {
    Vec row[T::in], result[T::out];
    unroll<T::in>([&](auto x) INLINED { row[x] = half[x][y]; });
    T::apply(row, result);
    unroll<T::out>([&](auto x) INLINED { write(y, x, result[x]); });
  });
}

constexpr float point_scale(int y, int x) { return 1 / (kNorm[y] * kNorm[x]); }

// Fills `count` rows of `to` from `first_input` on, for the outputs from `first_output` on. Backward, the taps are
// flipped.
template <int R>
void filters_to_points(const Filters& f, Index first_input, Index count, Index first_output, const Panels& to) {
  Vec taps[kLanes][R * R];
  for (Index c = 0; c < to.columns; c += kLanes) {
    f.read(first_input, count, first_output + c, taps[0]);
    for (Index i = 0; i < count; ++i) {
      if (f.backward) std::reverse(taps[i], taps[i] + R * R);
      float* point = to.at(0, first_input + i, c);
      transform<Evaluate<R>>([&](int y, int x) INLINED { return taps[i][R * y + x]; },
                             [&, stride = to.stride](int y, int x, Vec v)
                                 INLINED { store(point, v * point_scale(y, x)), point += stride; });
    }
  }
}

// The adjoint, from a backward pass's `sums` for `count` inputs. `f` is the forward direction.
template <int R>
void points_to_gradient(const Filters& f, Index first_input, Index count, const Panels& sums, float* gradient) {
  Vec taps[kLanes][R * R];
  for (Index c = 0; c < f.outputs; c += kLanes) {
    for (Index row = 0; row < count; row += kLanes) {
      const Index rows = std::min<Index>(kLanes, count - row);
      for (Index i = 0; i < rows; ++i) {
        const float* from = sums.at(0, row + i, c);
        transform<Combine<R>>([&](int y, int x)
                                  INLINED { return load(from + (6 * y + x) * sums.stride) * point_scale(y, x); },
                              [&](int y, int x, Vec v) INLINED { taps[i][R * R - 1 - (R * y + x)] = v; });
      }
      f.add(first_input + row, rows, c, taps[0], gradient);
    }
  }
}

inline Panels panels(const Filters& f) { return {f.inputs, f.outputs, f.packed}; }

// Tiles that lie side by side, M pixels apart, from (y, x) on, and their transform T.
template <class T, int M>
struct TileRun {
  TileRun(const Reader& source, Index y, Index x) : step(source->pitch), channels(source->shape.channels) {
    for (int i = 0; i < T::in; ++i) rows[i] = source.at(y + i, x);
  }

  // Where a column of the tile lies in each row. Left to itself, the compiler would keep all 36
  // addresses of a tile on the stack.
  ALWAYS_INLINE Index column(Index tile, Index c, int j) const {
    Index offset = (M * tile + j) * step + c;
    asm("" : "+r"(offset));
    return offset;
  }

  // Calls write(i, j, value) for each point of a vector of channels.
  template <class Write>
  ALWAYS_INLINE void points(Index tile, Index c, Write write) const {
    transform<T>([&](int i, int j) INLINED { return load(rows[i] + column(tile, c, j)); }, write);
  }

  const Index step, channels;
  const float* rows[T::in];
};

template <class T, int M, int Tiles>
void to_floats(const TileRun<T, M> run, Index tiles, const Points<Tiles> points) {
  for (Index t = 0; t < tiles; ++t) {
    for (Index c = 0; c < run.channels; c += kLanes) {
      float* to = points.at(0, t, c);
      run.points(t, c, [&](int i, int j, Vec v) INLINED { store(to + (6 * i + j) * points.kPoint, v); });
    }
  }
}

// One tile's outputs for a vector of channels, which go to write(y, x, value).
template <int M, int Tiles, class Write>
ALWAYS_INLINE void points_to_tile(const Points<Tiles>& points, Index tile, Index channel, Write write) {
  const float* from = points.at(0, tile, channel);
  transform<Combine<M>>([&](int i, int j) INLINED { return load(from + (6 * i + j) * points.kPoint); }, write);
}

// The zeros before the first row and column that a convolution reads, in its direction.
inline Index top_padding(const Filters& f) {
  return f.backward ? f.conv.stencil.rows - 1 - f.conv.stencil.top : f.conv.stencil.top;
}
inline Index left_padding(const Filters& f) {
  return f.backward ? f.conv.stencil.columns - 1 - f.conv.stencil.left : f.conv.stencil.left;
}

}  // namespace stegfast::winograd
