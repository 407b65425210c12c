// The vector type that every kernel is written over. setup.py compiles the kernels once per
// instruction set, with STEGFAST_LANES floats in a vector.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for lambdas

namespace stegfast {

using Index = std::int64_t;

constexpr int kLanes = STEGFAST_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));

constexpr Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return ceil_div(n, step) * step; }

// Calls f(0) .. f(N - 1) with compile-time indices, so that arrays stay in registers and zero
// taps cost nothing.
template <class F, int... I>
ALWAYS_INLINE void unroll(F&& f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>()), ...);
}
template <int N, class F>
ALWAYS_INLINE void unroll(F&& f) {
  unroll(f, std::make_integer_sequence<int, N>());
}

// Unaligned, and known to touch floats only: after a memcpy the compiler reloads every member.
typedef Vec LooseVec __attribute__((aligned(4)));
typedef Doubles LooseDoubles __attribute__((aligned(8)));
ALWAYS_INLINE Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
ALWAYS_INLINE void store(float* to, Vec v) { *reinterpret_cast<LooseVec*>(to) = v; }
ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

ALWAYS_INLINE Ints lane_numbers() {
  Ints numbers;
  unroll<kLanes>([&](auto i) INLINED { numbers[int(i)] = i; });
  return numbers;
}

// These touch only the first `count` floats, which is at most a vector. The other lanes load as zero.
#if defined(__AVX512F__)
ALWAYS_INLINE Vec load_some(const float* from, Index count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
ALWAYS_INLINE void store_some(float* to, Vec v, Index count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, v); }
#else
ALWAYS_INLINE Vec load_some(const float* from, Index count) {
  if (count == kLanes) return load(from);
  Vec v = {};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}
ALWAYS_INLINE void store_some(float* to, Vec v, Index count) {
  if (count == kLanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}
#endif

// These return b if either operand is NaN.
ALWAYS_INLINE Vec lesser(Vec a, Vec b) { return a < b ? a : b; }
ALWAYS_INLINE Vec greater(Vec a, Vec b) { return a > b ? a : b; }

ALWAYS_INLINE Vec clamp(Vec x, Vec bound) { return lesser(bound, greater(-bound, x)); }
ALWAYS_INLINE Vec magnitude(Vec x) { return Vec(Words(x) & 0x7fffffffu); }

// A minimax rational fit on 0..8.5, past which tanh rounds to 1. Its own error is 1.3e-8.
ALWAYS_INLINE Vec tanh(Vec x) {
  x = clamp(x, splat(8.5f));
  const Vec s = x * x;
  const Vec p = (((1.4333028e-8f * s + 2.12993877e-5f) * s + 3.53707878e-3f) * s + 0.134158597f) * s + 1.f;
  const Vec q = (((8.17188996e-7f * s + 3.35377274e-4f) * s + 2.6034492e-2f) * s + 0.467491859f) * s + 1.f;
  return x * p / q;
}

// exp(x) - less, for x <= 0. With x = n log 2 + r, it is 2^n (exp(r) - 1) + (2^n - less), which keeps
// exp(x) - 1 accurate near zero. Adding 1.5 * 2^23 rounds n, and leaves it in the low bits.
ALWAYS_INLINE Vec exp_negative(Vec x, float less = 0) {
  x = greater(splat(-60.f), x);  // far from subnormal results, which are slow
  const Vec shifted = x * 1.44269504f + (0x1.8p23f + 127), n = shifted - (0x1.8p23f + 127);
  const Vec r = x - n * 0.693147181f, power = Vec(Words(shifted) << 23);
  const Vec series = ((((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
  return power * (series * r * r + r) + (power - less);
}

// 1 - tanh^2 would cancel to rounding error where tanh saturates.
ALWAYS_INLINE Vec tanh_derivative(Vec x) {
  const Vec decay = exp_negative(-2.f * magnitude(x));
  return 4.f * decay / ((1.f + decay) * (1.f + decay));
}

// Each lane of a and b holds two shorts, whose two products are added to that lane of `sum`.
ALWAYS_INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
#if defined(__AVX512F__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // as text, since the build must not assume VNNI elsewhere
  return sum;
#elif defined(__AVX2__)
  return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return sum + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return sum + (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Whether that runs here, and is faster than two products of floats.
inline bool has_pair_products() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__SSE2__)
  return true;
#else
  return false;
#endif
}

// Lane i of the result is v[lanes[i]].
ALWAYS_INLINE Vec permute(Vec v, Ints lanes) {
#if defined(__clang__)
  Vec result;
  unroll<kLanes>([&](auto i) INLINED { result[int(i)] = v[lanes[int(i)]]; });
  return result;
#else
  return __builtin_shuffle(v, lanes);
#endif
}

// Lane i of the result is lane Pattern::at(i) of a and b laid end to end.
template <class Pattern, int... I>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::at(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::at(I)...});
#endif
}
template <class Pattern>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Interleaves the low or high halves of each group of four lanes.
template <int High>
struct Zip {
  static constexpr int at(int i) { return i / 4 * 4 + 2 * High + i % 4 / 2 + i % 2 * kLanes; }
};

// Alternates the even or odd runs of Run lanes of a with those of b.
template <int Run, int Odd>
struct Weave {
  static constexpr int at(int i) { return (i & Run ? kLanes + i - Run : i) + Odd * Run; }
};

// Folds the lanes into one, by f(Vec, Vec).
template <int Run = kLanes / 2, class F>
ALWAYS_INLINE float across_lanes(Vec v, F f) {
  if constexpr (Run == 0) return v[0];
  else return across_lanes<Run / 2>(f(v, shuffle<Weave<Run, 1>>(v, v)), f);
}
ALWAYS_INLINE float total(Vec v) { return across_lanes(v, [](Vec a, Vec b) INLINED { return a + b; }); }

// Transposes each 4x4 block, then swaps blocks across the diagonal at each larger scale.
template <int Run = 4>
ALWAYS_INLINE void transpose(Vec (&v)[kLanes]) {
  if constexpr (Run == 4) {
    unroll<kLanes / 4>([&](auto block) INLINED {
      Vec* q = v + 4 * block;
      const Vec a = shuffle<Zip<0>>(q[0], q[2]), b = shuffle<Zip<0>>(q[1], q[3]);
      const Vec c = shuffle<Zip<1>>(q[0], q[2]), d = shuffle<Zip<1>>(q[1], q[3]);
      q[0] = shuffle<Zip<0>>(a, b), q[1] = shuffle<Zip<1>>(a, b);
      q[2] = shuffle<Zip<0>>(c, d), q[3] = shuffle<Zip<1>>(c, d);
    });
  }
  if constexpr (Run < kLanes) {
    unroll<kLanes / 2>([&](auto pair) INLINED {
      const int i = pair / Run * 2 * Run + pair % Run;
      const Vec a = v[i], b = v[i + Run];
      v[i] = shuffle<Weave<Run, 0>>(a, b), v[i + Run] = shuffle<Weave<Run, 1>>(a, b);
    });
    transpose<2 * Run>(v);
  }
}

// Writes 16 bytes or a whole vector to an aligned address without reading it into the cache.
template <class V>
ALWAYS_INLINE void stream(void* to, V v) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(v));
#endif
#if defined(__AVX__)
  if constexpr (sizeof(V) == 32) return _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(v));
#endif
#if defined(__SSE2__)
  if constexpr (sizeof(V) == 16) return _mm_stream_si128(static_cast<__m128i*>(to), __m128i(v));
#endif
  std::memcpy(to, &v, sizeof v);
}

// Makes streamed writes visible to other threads.
inline void finish_streams() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

}  // namespace stegfast
