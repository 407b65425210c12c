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

struct Key {
  Uint128 state, increment;

  // `count` words from the `first` on, which is even. It writes up to three more.
  void words(Index first, Index count, std::uint32_t* to) const {
    const Leap step{Uint128(0x2360ed051fc65da4) << 64 | 0x4385df649fccf645, increment}, two = step.then(step);
    const auto emit = [](Uint128 state, std::uint32_t* to) INLINED {
      const std::uint64_t high = state >> 64, folded = high ^ std::uint64_t(state), turn = high >> 58;
      const std::uint64_t bits = folded >> turn | folded << (-turn & 63);
      to[0] = bits, to[1] = bits >> 32;
    };
    Uint128 even = step.times(first / 2 + 1)(state), odd = step(even);  // two chains hide each other's latency
    for (Index i = 0; i < count; i += 4, even = two(even), odd = two(odd)) emit(even, to + i), emit(odd, to + i + 2);
  }
};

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
      keys[n].words(first, count, words);
      change(covers.at<std::uint8_t>(n) + first, chances.at(0, n, first), chances.at(1, n, first), words, count,
             out.at<std::uint8_t>(n) + first);
    }
  });
}

}  // namespace stegfast::costs
