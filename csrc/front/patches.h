// The front end works on chunks: up to kChunk consecutive pixels of the flattened output plane.
// Gathering each tap's pixels into a row of its own leaves the filters with plain vector
// arithmetic, and no borders, strides or element types.
#pragma once

#include "../core/convert.h"

namespace stegfast {

constexpr Index kChunk = 256;
// Floats between scratch rows: room for a vector's overhang, and no two rows on the same cache sets.
constexpr Index kPitch = kChunk + 16;
constexpr int kMaxSupport = 5, kMaxPadding = 4;

struct Chunk {
  Index image, plane;  // plane: the first input channel
  Index begin, count;  // output pixels
};

// How output pixels map to input pixels.
struct Geometry {
  Index depth, rows, columns;  // the filters' input channels and support
  Index top, bottom, left, right;
  bool reflect;

  Index taps() const { return depth * rows * columns; }
  Index height(const Tensor& x) const { return x.size[2] + top + bottom - rows + 1; }
  Index width(const Tensor& x) const { return x.size[3] + left + right - columns + 1; }

  // The position that padded position i copies, or -1 for a zero.
  Index source(Index i, Index size) const {
    if (i >= 0 && i < size) return i;
    return !reflect ? -1 : i < 0 ? -i : 2 * size - 2 - i;
  }

  void check(const Tensor& x) const {
    require(std::max(rows, columns) <= kMaxSupport && std::min({depth, rows, columns}) > 0,
            "filters must be from 1x1 to 5x5");
    require(std::min({top, bottom, left, right}) >= 0 && std::max({top, bottom, left, right}) <= kMaxPadding,
            "padding must be from 0 to 4");
    require(height(x) > 0 && width(x) > 0 && x.size[1] % depth == 0, "the image does not fit the filters");
    require(!reflect || (std::max(top, bottom) < x.size[2] && std::max(left, right) < x.size[3]),
            "the image is too small to reflect");
  }
};

// Calls f(offset in the chunk, y, x, count) for each piece of an image row in the chunk.
template <class F>
ALWAYS_INLINE void for_each_segment(const Chunk& chunk, Index width, F f) {
  for (Index done = 0, y = chunk.begin / width, x = chunk.begin % width; done < chunk.count; ++y, x = 0) {
    const Index count = std::min(width - x, chunk.count - done);
    f(done, y, x, count);
    done += count;
  }
}

// The stretch of an input row that a segment reads: positions inside..outside-1 lie in the image.
struct Stretch {
  Index first, length, inside, outside;

  Stretch(const Geometry& g, Index x, Index count, Index width)
      : first(x - g.left),
        length(count + g.columns - 1),
        inside(std::clamp<Index>(-first, 0, length)),
        outside(std::clamp(width - first, inside, length)) {}

  template <class F>
  ALWAYS_INLINE void for_each_padded(F f) const {
    for (Index i = 0; i < inside; ++i) f(i);
    for (Index i = outside; i < length; ++i) f(i);
  }
};

constexpr Index kLine = kPitch + 16;

// patches[tap][i] = the pixel under that tap at the chunk's i-th position; zero up to a whole vector.
inline void gather(const Tensor& image, const Geometry& g, const Chunk& chunk, float* patches) {
  const Index height = image.size[2], width = image.size[3], columns = g.columns;
  for_each_segment(chunk, g.width(image), [&](Index offset, Index y, Index x, Index count) {
    const Stretch s(g, x, count, width);
    float* to = patches + offset;
    for (Index c = chunk.plane; c < chunk.plane + g.depth; ++c) {
      alignas(64) float lines[kMaxSupport][kLine];
      with_pixel_type(image.type, [&](auto type) {
        using T = decltype(type);
        for (Index dy = 0; dy < g.rows; ++dy) {
          float* line = lines[dy];
          const Index row = g.source(y + dy - g.top, height);
          if (row < 0) {
            std::fill_n(line, s.length, 0.f);
            continue;
          }
          const auto* from = image.at<typename T::Scalar>(chunk.image, c, row);
          const Index stride = image.stride[3];
          read_run<T>(from + (s.first + s.inside) * stride, stride, s.outside - s.inside, line + s.inside);
          s.for_each_padded([&](Index i) {
            float pixel[kLanes] = {};
            const Index column = g.source(s.first + i, width);
            if (column >= 0) read_run<T>(from + column * stride, 0, 1, pixel);
            line[i] = pixel[0];
          });
        }
      });
      for (Index dy = 0; dy < g.rows; ++dy) {
        for (Index dx = 0; dx < columns; ++dx, to += kPitch) {
#pragma GCC unroll 4
          for (Index i = 0; i < count; i += kLanes) store(to + i, load(lines[dy] + dx + i));
          store(to + count, Vec{});
        }
      }
    }
  });
}

// The adjoint of `gather`: adds each tap's gradient to its pixel of a contiguous float image.
inline void scatter(const float* patches, const Geometry& g, const Chunk& chunk, const Tensor& image) {
  for_each_segment(chunk, g.width(image), [&](Index offset, Index y, Index x, Index count) {
    const Stretch s(g, x, count, image.size[3]);
    for (Index tap_row = 0; tap_row < g.depth * g.rows; ++tap_row) {
      const Index row = g.source(y + tap_row % g.rows - g.top, image.size[2]);
      if (row < 0) continue;
      alignas(64) float line[kLine];
      std::fill_n(line, s.length, 0.f);
      for (Index dx = 0; dx < g.columns; ++dx) {
        const float* from = patches + (tap_row * g.columns + dx) * kPitch + offset;
        for (Index i = 0; i < count; ++i) line[dx + i] += from[i];
      }
      float* to = image.at(chunk.image, chunk.plane + tap_row / g.rows, row);
      for (Index i = s.inside; i < s.outside; ++i) to[s.first + i] += line[i];
      s.for_each_padded([&](Index i) {
        const Index column = g.source(s.first + i, image.size[3]);
        if (column >= 0) to[column] += line[i];
      });
    }
  });
}

}  // namespace stegfast
