// Moves runs of values between tensors of any element type and float scratch.
#pragma once

#include "runtime.h"

namespace stegfast {

typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

// GCC 12 makes several instructions of the portable forms.
#if defined(__AVX512F__)
ALWAYS_INLINE Words to_words(Shorts v) { return Words(_mm512_cvtepu16_epi32(__m256i(v))); }
ALWAYS_INLINE Shorts low_halves(Words v) { return Shorts(_mm512_cvtepi32_epi16(__m512i(v))); }
#elif defined(__AVX2__)
ALWAYS_INLINE Words to_words(Shorts v) { return Words(_mm256_cvtepu16_epi32(__m128i(v))); }
ALWAYS_INLINE Shorts low_halves(Words v) {
  const __m256i packed = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi64x(0x0d0c090805040100));
  return Shorts(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
}
#else
ALWAYS_INLINE Words to_words(Shorts v) { return __builtin_convertvector(v, Words); }
ALWAYS_INLINE Shorts low_halves(Words v) { return __builtin_convertvector(v, Shorts); }
#endif

// An element type gives its scalar, a vector of those, and conversions (to nearest even).
struct Float32 {
  using Scalar = float;
  using Packed = Vec;
  static Vec widen(Vec v) { return v; }
  static Vec narrow(Vec v) { return v; }
};

struct Uint8 {
  using Scalar = std::uint8_t;
  struct Packed {
    Scalar lane[kLanes];
  };
  static Vec widen(const Packed& bytes) {
    Ints wide;
    unroll<kLanes>([&](auto i) INLINED { wide[int(i)] = bytes.lane[i]; });
    return __builtin_convertvector(wide, Vec);
  }
};

struct BFloat16 {
  using Scalar = std::uint16_t;
  using Packed = Shorts;
  static Vec widen(Shorts v) { return Vec(to_words(v) << 16); }
  static Shorts narrow(Vec v) {
    const Words bits = Words(v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return low_halves(v == v ? rounded : Words{} + 0x7fc0);
  }
};

struct Float16 {
  using Scalar = std::uint16_t;
  using Packed = Shorts;
#if defined(__AVX512F__)
  static Vec widen(Shorts v) { return _mm512_cvtph_ps(__m256i(v)); }
  static Shorts narrow(Vec v) { return Shorts(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__F16C__) && STEGFAST_LANES == 8
  static Vec widen(Shorts v) { return _mm256_cvtph_ps(__m128i(v)); }
  static Shorts narrow(Vec v) { return Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#else
  // The two formats' exponent biases differ by 112, and their fractions by 13 bits. Halves under
  // 2^-14 are subnormal: they count steps of 2^-24, which is also the spacing of floats above 0.5.
  static Vec widen(Shorts v) {
    const Words half = __builtin_convertvector(v, Words), size = half & 0x7fff;
    const Words normal = (size << 13) + (size >= 0x7c00 ? Words{} + (224 << 23) : Words{} + (112 << 23));
    const Words subnormal = Words(Vec(Words(splat(0.5f)) + size) - 0.5f);
    return Vec((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
  }
  static Shorts narrow(Vec v) {
    const Vec size = magnitude(v);
    const Words bits = Words(size), normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    Words half = size < 0x1p-14f ? Words(size + 0.5f) - Words(splat(0.5f)) : normal;
    half = size >= 65520.f ? Words{} + 0x7c00 : half;
    half = v == v ? half : Words{} + 0x7e00;
    return __builtin_convertvector(half | (Words(v) >> 16 & 0x8000), Shorts);
  }
#endif
};

template <class F>
void with_float_type(Type type, F f) {
  if (type == Type::float32) return f(Float32());
  if (type == Type::bfloat16) return f(BFloat16());
  require(type == Type::float16, "the kernels take float32, bfloat16 or float16 here");
  f(Float16());
}

template <class F>
void with_pixel_type(Type type, F f) {
  type == Type::uint8 ? f(Uint8()) : with_float_type(type, f);
}

template <class T>
ALWAYS_INLINE Vec read(const typename T::Scalar* from) {
  typename T::Packed packed;
  std::memcpy(&packed, from, sizeof packed);
  return T::widen(packed);
}

// Reads exactly `count` elements, `stride` apart. May write up to a vector past `count`.
template <class T>
ALWAYS_INLINE void read_run(const typename T::Scalar* from, Index stride, Index count, float* to) {
  if (stride == 1 && count >= kLanes) {
    for (Index i = 0; i < count - kLanes; i += kLanes) store(to + i, read<T>(from + i));
    return store(to + count - kLanes, read<T>(from + count - kLanes));
  }
  typename T::Packed packed{};
  for (Index i = 0; i < count; i += kLanes) {
    if (i == 0 || stride != 0) {
      typename T::Scalar lanes[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = from[std::min(i + lane, count - 1) * stride];
      std::memcpy(&packed, lanes, sizeof packed);
    }
    store(to + i, T::widen(packed));
  }
}

// Writes exactly `count` elements; value(i) gives a vector of them from the i-th on. If
// `streaming`, whole cache lines bypass the cache.
template <class T, class Value>
ALWAYS_INLINE void write_run(typename T::Scalar* to, Index count, bool streaming, Value value) {
  constexpr Index kSize = sizeof *to, kLine = 64 / kSize;
  auto cached = [&](Index begin, Index end) INLINED {
    for (; begin + kLanes <= end; begin += kLanes) {
      const auto packed = T::narrow(value(begin));
      std::memcpy(to + begin, &packed, sizeof packed);
    }
    if (begin < end) {
      const auto packed = T::narrow(value(begin));
      std::memcpy(to + begin, &packed, (end - begin) * kSize);
    }
  };
  if (!streaming || count < 4 * kLine) return cached(0, count);
  const Index head = -reinterpret_cast<std::uintptr_t>(to) % 64 / kSize;
  const Index tail = head + (count - head) / kLine * kLine;
  cached(0, head);
  for (Index i = head; i < tail; i += kLanes) stream(to + i, T::narrow(value(i)));
  cached(tail, count);
}

// Turns `rows` vectors-wide runs into columns: to[j * to_pitch + i] = read(i, j) for a block of
// whole vectors both ways. With to_pitch < rows the overhang is overwritten by later columns.
template <class Read>
ALWAYS_INLINE void transpose(Index rows, Index columns, float* to, Index to_pitch, Read read) {
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index i = round_up(rows, kLanes) - kLanes; i >= 0; i -= kLanes) {
      Vec block[kLanes];
      unroll<kLanes>([&](auto k) INLINED { block[k] = read(i + k, j); });
      transpose(block);
      unroll<kLanes>([&](auto k) INLINED { store(to + (j + k) * to_pitch + i, block[k]); });
    }
  }
}

}  // namespace stegfast
