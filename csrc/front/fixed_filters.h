// The SRM and DCT filters in factored form, and their adjoints. stegfast/filters.py specifies the
// taps; a test of impulse responses pins these to it. Rows are kPitch apart, as in patches.h.
#pragma once

#include "patches.h"

namespace stegfast {

constexpr int kTaps = 25, kSrm = 30, kDistinctDct = 25, kGroups = 5;
constexpr int kGroupStart[kGroups + 1] = {0, 8, 12, 20, 25, 30};
constexpr float kGroupDivisor[kGroups] = {1, 2, 3, 4, 12};

struct SrmTaps {
  int tap[kSrm][kTaps] = {};

  constexpr SrmTaps() {
    constexpr int step[8] = {-5, -4, 1, 6, 5, 4, -1, -6}, centre = 12;  // N, NE, .. NW in a flat 5x5
    for (int d = 0; d < 8; ++d) {
      auto along = [&](int k, int steps, int value) { tap[k][centre + steps * step[d]] = value; };
      along(d, 0, -1), along(d, 1, 1);
      if (d < 4) along(8 + d, -1, 1), along(8 + d, 0, -2), along(8 + d, 1, 1);
      along(12 + d, -1, 1), along(12 + d, 0, -3), along(12 + d, 1, 3), along(12 + d, 2, -1);
    }
    // The SQUARE filters, by distance from the centre along each axis.
    constexpr int square[2][3][3] = {{{-4, 2, 0}, {2, -1, 0}, {}}, {{-12, 8, -2}, {8, -6, 2}, {-2, 2, -1}}};
    for (int t = 0; t < kTaps; ++t) {
      const int y = t / 5 - 2, x = t % 5 - 2;
      const bool kept[5] = {true, y <= 0, x >= 0, y >= 0, x <= 0};  // whole, then the N, E, S, W edges
      for (int k = 0; k < 10; ++k) tap[20 + k][t] = kept[k % 5] * square[k / 5][y < 0 ? -y : y][x < 0 ? -x : x];
    }
  }
};
constexpr SrmTaps kSrmTaps;

// to[i] (+)= the sum over j of weight(i, j) * from[j], with the integer SRM matrix or its transpose.
template <bool Adjoint>
void apply_srm(const float* __restrict from, float* __restrict to, Index count) {
  for (Index p = 0; p < count; p += kLanes) {
    unroll<Adjoint ? kTaps : kSrm>([&](auto i) INLINED {
      Vec sum = Adjoint ? load(to + i * kPitch + p) : -Vec{};  // adding to -0 compiles to nothing
      unroll<Adjoint ? kSrm : kTaps>([&](auto j) INLINED {
        constexpr int I = decltype(i)::value, J = decltype(j)::value;
        constexpr float weight = kSrmTaps.tap[Adjoint ? J : I][Adjoint ? I : J];
        if constexpr (weight != 0) sum += weight * load(from + j * kPitch + p);
      });
      store(to + i * kPitch + p, sum);
    });
  }
}

// The five-point DCT, times sqrt(5): kCosN is sqrt(2) cos(N degrees).
constexpr float kCos18 = 1.34499702f, kCos36 = 1.14412281f, kCos54 = 0.831253876f, kCos72 = 0.437016024f;

// Differences come first, so on integer pixels the large mean cancels exactly.
ALWAYS_INLINE void dct5(Vec (&v)[5]) {
  const Vec outer = v[0] + v[4] - 2.f * v[2], inner = v[1] + v[3] - 2.f * v[2];
  const Vec wide = v[0] - v[4], narrow = v[1] - v[3];
  v[0] = outer + inner + 5.f * v[2];
  v[1] = kCos18 * wide + kCos54 * narrow;
  v[2] = kCos36 * outer - kCos72 * inner;
  v[3] = kCos54 * wide - kCos18 * narrow;
  v[4] = kCos72 * outer - kCos36 * inner;
}

ALWAYS_INLINE void dct5_adjoint(Vec (&v)[5]) {
  const Vec outer = kCos36 * v[2] + kCos72 * v[4], inner = -kCos72 * v[2] - kCos36 * v[4];
  const Vec wide = kCos18 * v[1] + kCos54 * v[3], narrow = kCos54 * v[1] - kCos18 * v[3];
  const Vec mean = v[0];
  v[0] = mean + outer + wide, v[4] = mean + outer - wide;
  v[1] = mean + inner + narrow, v[3] = mean + inner - narrow;
  v[2] = mean - 2.f * (outer + inner);
}

constexpr float kDctDivisor = 5;

// The 25 distinct DCT responses times kDctDivisor, or the adjoint of that map.
template <bool Adjoint>
void apply_dct(const float* __restrict from, float* __restrict to, Index count) {
  for (Index p = 0; p < count; p += kLanes) {
    Vec columns[5][5];
    unroll<5>([&](auto x) INLINED {
      unroll<5>([&](auto y) INLINED { columns[x][y] = load(from + (5 * y + x) * kPitch + p); });
      Adjoint ? dct5_adjoint(columns[x]) : dct5(columns[x]);
    });
    unroll<5>([&](auto y) INLINED {
      Vec row[5];
      unroll<5>([&](auto x) INLINED { row[x] = columns[x][y]; });
      Adjoint ? dct5_adjoint(row) : dct5(row);
      unroll<5>([&](auto x) INLINED { store(to + (5 * y + x) * kPitch + p, row[x]); });
    });
  }
}

// The least and greatest response of each SRM group; NaN if any member is.
inline void find_extremes(const float* __restrict srm, float* __restrict extremes, Index count) {
  for (Index p = 0; p < count; p += kLanes) {
    unroll<kGroups>([&](auto group) INLINED {
      constexpr int first = kGroupStart[group], members = kGroupStart[group + 1] - first;
      Vec low = load(srm + first * kPitch + p), high = low;
      Ints unordered = low != low;
      unroll<members - 1>([&](auto k) INLINED {
        const Vec v = load(srm + (first + 1 + k) * kPitch + p);
        low = lesser(low, v), high = greater(high, v), unordered |= v != v;
      });
      store(extremes + 2 * group * kPitch + p, Vec(Ints(low) | unordered));
      store(extremes + (2 * group + 1) * kPitch + p, Vec(Ints(high) | unordered));
    });
  }
}

// Shares each extreme's gradient equally among the members that attain it.
inline void share_extremes(const float* srm, const float* extremes, const float* extremes_grad,
                           float* srm_grad, Index count) {
  for (Index p = 0; p < count; p += kLanes) {
    unroll<kGroups>([&](auto group) INLINED {
      constexpr int first = kGroupStart[group], members = kGroupStart[group + 1] - first;
      const Index low_at = 2 * group * kPitch + p, high_at = low_at + kPitch;
      const Vec low = load(extremes + low_at), high = load(extremes + high_at);
      Ints lows = {}, highs = {};
      unroll<members>([&](auto k) INLINED {
        const Vec v = load(srm + (first + k) * kPitch + p);
        lows -= v == low, highs -= v == high;
      });
      const Vec low_share = load(extremes_grad + low_at) / __builtin_convertvector(lows, Vec);
      const Vec high_share = load(extremes_grad + high_at) / __builtin_convertvector(highs, Vec);
      unroll<members>([&](auto k) INLINED {
        const Index at = (first + k) * kPitch + p;
        const Vec v = load(srm + at);
        store(srm_grad + at, load(srm_grad + at) + (v == low ? low_share : Vec{}) + (v == high ? high_share : Vec{}));
      });
    });
  }
}

}  // namespace stegfast
