// A Fisher discriminant's weights: the scatter matrix of weighted samples, and its Cholesky solution.
//
// Nearly all the work of both is one product, M += Rᵀ R for a few rows R, over the upper triangle. Samples
// that were not drawn cost nothing, and one that was drawn several times is one row.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>

#include "common.h"

namespace stegfast::features {

// Copies some columns of (N, D) samples into dense float64 (N, d), less their values in the row `origin`.
// Nearly every value is on a cache line of its own, so each row fetches the next one's lines.
template <class T>
void take_columns(const Tensor& x, const std::vector<Index>& columns, Index origin, const Tensor& out, Index workers) {
  const Index count = x.size[0], width = columns.size(), step = x.stride[1];
  std::vector<double> first(width);
  for (Index j = 0; j < width; ++j) first[j] = *x.at<T>(origin, columns[j]);
  in_parallel(workers, [&](Share share) {
    for (Index n = share.begin(count); n < share.end(count); ++n) {
      const T *row = x.at<T>(n), *next = x.at<T>(std::min(n + 1, count - 1));
      double* __restrict to = out.at<double>(n);
      for (Index j = 0; j < width; ++j) {
        __builtin_prefetch(next + columns[j] * step, 0, 2);
        to[j] = row[columns[j] * step] - first[j];
      }
    }
  });
}

class ScatterMatrix {
 public:
  ScatterMatrix(Index features, Index workers)
      : features_(features), size_(round_up(features, kWidth)), pitch_(round_up(size_, 8) | 8), workers_(workers) {
    each_panel(0, [&](Index top) { std::fill_n(&at(top, 0), kWidth * pitch_, 0.); });
  }

  // Adds share (x - mean)ᵀ (x - mean) for each row x of `samples`.
  void add(const Tensor& samples, const double* shares, const double* mean) {
    std::vector<std::pair<const double*, double>> drawn;
    for (Index n = 0; n < samples.size[0]; ++n)
      if (shares[n] > 0) drawn.emplace_back(samples.at<double>(n), std::sqrt(shares[n]));
    const Index count = drawn.size(), blocks = ceil_div(count, kDepth);
    for (Index block = 0; block < blocks; ++block) {
      const Index first = count * block / blocks, depth = count * (block + 1) / blocks - first;
      each_panel(0, [&](Index left) {
        const Index width = std::min<Index>(kWidth, features_ - left);
        for (Index k = 0; k < depth; ++k) {
          const auto [sample, scale] = drawn[first + k];
          double* __restrict to = packed(k, left);
          for (Index j = 0; j < width; ++j) to[j] = (sample[left + j] - mean[left + j]) * scale;
          std::fill(to + width, to + kWidth, 0.);
        }
      });
      add_product(0, depth, 1);
    }
  }

  void add_ridge(double ridge, double growth) {
    for (Index i = 0; i < size_; ++i) at(i, i) += ridge + growth * at(i, i);
  }

  // Replaces the matrix by U, where it was Uᵀ U. Fails unless it is positive definite.
  bool factorise() {
    for (Index top = 0; top < size_; top += kPivots) {
      const Index depth = std::min(kPivots, size_ - top);
      for (Index left = top; left < top + depth; left += kWidth) eliminate(top, left + kWidth - top, left);
      for (Index i = top; i < top + depth; ++i)
        if (!(at(i, i) > 0)) return false;
      each_panel(top + depth, [&](Index left) { eliminate(top, depth, left); });
      add_product(top + depth, depth, -1);
    }
    return true;
  }

  // Solves Uᵀ U w = b in place.
  void solve(double* __restrict w) const {
    for (Index i = 0; i < features_; ++i) {
      const double known = w[i] /= at(i, i), *row = &at(i, 0);
      for (Index j = i + 1; j < features_; ++j) w[j] -= known * row[j];
    }
    for (Index i = features_; i--;)
      w[i] = (w[i] - std::transform_reduce(w + i + 1, w + features_, &at(i, i + 1), 0.)) / at(i, i);
  }

 private:
  // R lies in panels of kWidth columns. A block of kRows x kWidth sums stays in registers.
  static constexpr int kVectors = 3, kWidth = kVectors * kDoubles, kRows = kDoubles == 2 ? 3 : kDoubles;
  static constexpr Index kDepth = 192, kPivots = 96;

  double& at(Index row, Index column) const { return matrix_[row * pitch_ + column]; }
  double* packed(Index row, Index column) const {
    return panels_ + (column / kWidth * kDepth + row) * kWidth + column % kWidth;
  }
  static LooseDoubles* vectors(double* first) { return reinterpret_cast<LooseDoubles*>(first); }

  // The last panels have the most above the diagonal, so they go first.
  template <class Work>
  void each_panel(Index first, Work work) const {
    std::atomic<Index> next{size_};
    in_parallel(workers_, [&](Share) {
      for (Index left; (left = next -= kWidth) >= first;) work(left);
    });
  }

  // Adds sign Rᵀ R, from row and column `first` on.
  void add_product(Index first, Index depth, double sign) {
    each_panel(first, [&](Index left) {
      for (Index top = first; top < left + kWidth; top += kRows) {
        const double* a = packed(0, top);
        const LooseDoubles* b = vectors(packed(0, left));
        Doubles sums[kRows][kVectors] = {};
        unroll<kRows * kVectors>(
            [&](auto n) INLINED { __builtin_prefetch(&at(top + n / kVectors, left + n % kVectors * kDoubles)); });
        for (Index k = 0; k < depth; ++k, a += kWidth, b += kVectors)
          unroll<kRows * kVectors>(
              [&](auto n) INLINED { sums[n / kVectors][n % kVectors] += a[n / kVectors] * b[n % kVectors]; });
        unroll<kRows>([&](auto i) INLINED {
          LooseDoubles* to = vectors(&at(top + i, left));
          unroll<kVectors>([&](auto j) INLINED { to[j] += sign * sums[i][j]; });
        });
      }
    });
  }

  // Finishes `depth` rows of U from `top` on within one panel, and packs them. It needs their pivots' panels.
  void eliminate(Index top, Index depth, Index left) {
    for (Index i = 0; i < depth; ++i) {
      const double* factors = packed(0, top + i);
      LooseDoubles *row = vectors(&at(top + i, left)), *above = vectors(packed(0, left));
      Doubles sums[kVectors] = {};
      for (Index k = 0; k < i; ++k, above += kVectors)
        unroll<kVectors>([&](auto j) INLINED { sums[j] += factors[k * kWidth] * above[j]; });
      unroll<kVectors>([&](auto j) INLINED { row[j] -= sums[j]; });
      const double diagonal = at(top + i, top + i), scale = 1 / (top + i >= left ? std::sqrt(diagonal) : diagonal);
      unroll<kVectors>([&](auto j) INLINED { above[j] = row[j] *= scale; });
    }
  }

  Index features_, size_, pitch_, workers_;  // an odd number of cache lines apart, rows share no cache sets
  Scratch<double> matrix_{size_ * pitch_}, panels_{kDepth * size_};
};

// For (N, d) samples, each class's (2, N) shares of them and (2, d) means, solves (Σ₀ + Σ₁ + ridge) w = μ₁ - μ₀.
// The diagonal also grows by `growth` times itself. All are dense float64.
inline bool fisher_weights(const Tensor& x, const Tensor& shares, const Tensor& means, const Tensor& out, double ridge,
                           double growth, Index workers) {
  for (const Tensor& t : {x, shares, means, out}) require(t.type == Type::float64, "a discriminant takes float64");
  ScatterMatrix scatter(x.size[1], workers);
  for (int label : {0, 1}) scatter.add(x, shares.at<double>(label), means.at<double>(label));
  scatter.add_ridge(ridge, growth);
  if (!scatter.factorise()) return false;
  std::transform(means.at<double>(1), means.at<double>(1, x.size[1]), means.at<double>(0), out.at<double>(0),
                 std::minus());
  scatter.solve(out.at<double>(0));
  return true;
}

}  // namespace stegfast::features
