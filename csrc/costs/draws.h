// Draws changes, from the numbers that NumPy's PCG64 would give as float32.
#pragma once

#include "../core/runtime.h"

namespace stegfast::costs {

using Uint128 = unsigned __int128;

// The generator's state moves by an affine map, so any number of its steps is one such map.
struct Leap {
  Uint128 factor, term;
  Uint128 operator()(Uint128 state) const { return factor * state + term; }
  Leap then(Leap next) const { return {factor * next.factor, next(term)}; }
  Leap times(Index count) const {
    Leap all{1, 0};
    for (Leap power = *this; count; count /= 2, power = power.then(power))
      if (count % 2) all = all.then(power);
    return all;
  }
};

// Some successive states. Each `next` writes their outputs, as two words each, and moves them all on.
#if defined(__AVX512F__)
struct States {
  static constexpr int kCount = 8;
  typedef std::uint64_t Longs __attribute__((vector_size(64)));
  Longs high, low;

  void set(int i, Uint128 state) { high[i] = state >> 64, low[i] = state; }
  ALWAYS_INLINE void next(Leap leap, std::uint32_t* to) {
    _mm512_storeu_si512(to, _mm512_rorv_epi64(__m512i(high ^ low), __m512i(high >> 58)));
    const auto halves = [](Longs a, Longs b) INLINED { return Longs(_mm512_mul_epu32(__m512i(a), __m512i(b))); };
    const Longs factor = Longs{} + std::uint64_t(leap.factor), term = Longs{} + std::uint64_t(leap.term);
    const Longs a = halves(low >> 32, factor) + (halves(low, factor) >> 32);
    const Longs b = halves(low, factor >> 32) + (a & 0xffffffff);
    const Longs overflow = halves(low >> 32, factor >> 32) + (a >> 32) + (b >> 32);  // of low * factor
    high = high * factor + low * std::uint64_t(leap.factor >> 64) + overflow + std::uint64_t(leap.term >> 64);
    low = low * factor + term;
    high -= Longs(low < term);  // the carry
  }
};
#else  // narrower vectors have no 64-bit products
struct States {
  static constexpr int kCount = 2;
  Uint128 states[kCount];

  void set(int i, Uint128 state) { states[i] = state; }
  ALWAYS_INLINE void next(Leap leap, std::uint32_t* to) {
    for (Uint128& state : states) {
      const std::uint64_t high = state >> 64, folded = high ^ std::uint64_t(state), turn = high >> 58;
      const std::uint64_t bits = folded >> turn | folded << (-turn & 63);
      *to++ = bits, *to++ = bits >> 32, state = leap(state);
    }
  }
};
#endif

using Key = std::array<std::uint64_t, 4>;  // what a SeedSequence generates

// `count` words from the `first` on, which is even. It may write on to the next multiple of 16.
inline void random_words(Key key, Index first, Index count, std::uint32_t* to) {
  const auto wide = [](std::uint64_t high, std::uint64_t low) { return Uint128(high) << 64 | low; };
  const Leap step{wide(0x2360ed051fc65da4, 0x4385df649fccf645), 2 * wide(key[2], key[3]) + 1};
  Uint128 state = step.times(first / 2 + 1)(step.term + wide(key[0], key[1]));
  States states;
  for (int i = 0; i < States::kCount; ++i) states.set(i, state = step(state));
  const Leap leap = step.times(States::kCount);
  for (Index i = 0; i < count; i += 2 * States::kCount) states.next(leap, to + i);
}

inline void change(const std::uint8_t* pixels, const float* plus, const float* minus, const std::uint32_t* words,
                   Index count, std::uint8_t* __restrict to) {
  for (Index i = 0; i < count; ++i) {
    const float draw = std::int32_t(words[i] >> 8) * 0x1p-24f;
    const int pixel = pixels[i], moved = pixel + (draw < plus[i]) - (1 - draw <= minus[i]);
    to[i] = std::min(std::abs(moved), 510 - moved);  // -1 becomes 1, and 256 becomes 254
  }
}

// `chances` is (2, N, samples), and each image of the others is dense.
inline void draw_stegos(const Tensor& covers, const Tensor& chances, const std::vector<Key>& keys, const Tensor& out,
                        Index workers) {
  constexpr Index kRun = 4096;
  const Index size = chances.size[2], runs = ceil_div(size, kRun), all = keys.size() * runs;
  in_parallel(workers, [&](Share share) {
    std::uint32_t words[kRun];
    for (Index run = share.begin(all); run < share.end(all); ++run) {
      const Index n = run / runs, first = run % runs * kRun, count = std::min(kRun, size - first);
      random_words(keys[n], first, count, words);
      change(covers.at<std::uint8_t>(n) + first, chances.at(0, n, first), chances.at(1, n, first), words, count,
             out.at<std::uint8_t>(n) + first);
    }
  });
}

}  // namespace stegfast::costs
