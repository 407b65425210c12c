// Separable filtering of a small tile, in float or double scratch that stays in cache.
#pragma once

#include "../core/runtime.h"

namespace stegfast::costs {

using stegfast::load, stegfast::store, stegfast::magnitude;
ALWAYS_INLINE Doubles load(const double* from) { return *reinterpret_cast<const LooseDoubles*>(from); }
ALWAYS_INLINE void store(double* to, Doubles v) { *reinterpret_cast<LooseDoubles*>(to) = v; }
ALWAYS_INLINE Doubles magnitude(Doubles x) {
  using Bits = decltype(x < x);
  return Doubles(Bits(x) & INT64_MAX);
}

constexpr int kBlock = 8;  // vectors of sums in flight

// Rows of values, `pitch` apart. Filters run on past its sides into slack, whose results nothing reads.
template <class T>
struct Sheet {
  static constexpr int kVector = sizeof(Vec) / sizeof(T);
  T* data;
  Index height, width, pitch;

  static Index pitch_for(Index width) { return round_up(width, kVector); }
  static Index room_for(Index height, Index width) {
    return (height + kBlock) * pitch_for(width) + (kBlock + 1) * kVector;
  }
};

// What a filter stores, given its sum and the value that was there.
constexpr auto kSum = [](auto sum, auto) INLINED { return sum; };

// kBlock vectors of a correlation, kApart steps from one another. Each load serves all the sums that
// need it, and all come before any store, so `to` may be `from`.
template <int kApart, class T, size_t kTaps, class Finish>
ALWAYS_INLINE void correlate(const T* from, Index step, const std::array<T, kTaps>& taps, T* to, Finish finish) {
  decltype(load(from)) sums[kBlock] = {};
  unroll<std::min<int>(kApart, kTaps)>([&](auto phase) INLINED {
    constexpr int kPhase = phase, kReach = ceil_div(kTaps - kPhase, kApart);
    unroll<kBlock + kReach - 1>([&](auto place) INLINED {
      auto values = load(from + (place * kApart + kPhase) * step);
#if defined(__AVX__)
      asm("" : "+v"(values));  // or GCC loads it again for each product
#endif
      unroll<kBlock>([&](auto i) INLINED {
        if (place >= i && place - i < kReach) sums[i] += taps[(place - i) * kApart + kPhase] * values;
      });
    });
  });
  unroll<kBlock>([&](auto i) INLINED {
    T* const at = to + i * kApart * step;
    store(at, finish(sums[i], load(at)));
  });
}

// Correlates the rows, taken end to end as one.
template <class T, size_t kTaps, class Finish = decltype(kSum)>
Sheet<T> across(Sheet<T> from, std::array<T, kTaps> taps, T* to, Finish finish = kSum) {
  for (Index i = 0; i < from.height * from.pitch; i += kBlock * from.kVector)
    correlate<Sheet<T>::kVector>(from.data + i, 1, taps, to + i, finish);
  return {to, from.height, from.width - Index(kTaps - 1), from.pitch};
}

// Correlates the columns.
template <class T, size_t kTaps, class Finish = decltype(kSum)>
Sheet<T> down(Sheet<T> from, std::array<T, kTaps> taps, T* to, Finish finish = kSum) {
  const Index height = from.height - (kTaps - 1);
  for (Index row = 0; row < height * from.pitch; row += kBlock * from.pitch)
    for (Index i = row; i < row + from.width; i += from.kVector)
      correlate<1>(from.data + i, from.pitch, taps, to + i, finish);
  return {to, height, from.width, from.pitch};
}

// Both, in place.
template <class T, size_t kTaps, class Finish = decltype(kSum)>
Sheet<T> separable(Sheet<T> x, const std::array<T, kTaps>& taps, Finish finish = kSum) {
  return down(across(x, taps, x.data), taps, x.data, finish);
}

}  // namespace stegfast::costs
