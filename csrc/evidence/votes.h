// Weighted-stego votes of one colour plane, summed by row, by column and by level in one pass.
// stegfast/detection/votes.py defines them.
#pragma once

#include "../core/runtime.h"

namespace stegfast::evidence {

constexpr int kBits = 4, kSums = 2 + kBits;  // the weights, the squared votes, and each bit's signed votes
constexpr int kCopies = 4;                   // of the level sums, so that a run of equal pixels does not stall

typedef double LevelSums __attribute__((vector_size(32)));  // pixels, weights, squared votes, votes

// One row of a plane, less the mean of the other two if there are three.
inline void load_signal(const Tensor& planes, Index plane, Index y, float* __restrict to) {
  const Index width = planes.size[2];
  const auto row = [&](Index p) { return planes.at<const std::uint8_t>(p % planes.size[0], y); };
  const std::uint8_t *own = row(plane), *a = row(plane + 1), *b = row(plane + 2);
  const float share = planes.size[0] == 3 ? 0.5f : 0.f;
  for (Index x = 0; x < width; ++x) to[x] = own[x] - share * (a[x] + b[x]);
}

// planes: uint8 (1 or 3, H, W), with dense rows. The outputs start as zeros:
// rows: float32 (kSums, H). columns: float32 (workers, kSums, W). levels: float64 (workers, 256, 4).
inline void tally(const Tensor& planes, Index plane, float calm, const Tensor& rows, const Tensor& columns,
                  const Tensor& levels) {
  const Index height = planes.size[1] - 2, width = planes.size[2] - 2, pitch = round_up(width + 2, kLanes) + kLanes;
  require(planes.type == Type::uint8 && planes.stride[2] == 1 && height > 0 && width > 0,
          "votes need uint8 planes of at least 3x3, with dense rows");

  in_parallel(columns.size[0], [&](Share share) {
    const Buffer scratch = Buffer::zeros((6 + kSums) * pitch);
    float *const pixels = scratch + 3 * pitch, *const weights = pixels + pitch, *const votes = weights + pitch;
    float* const column_sums = votes + pitch;
    const auto signal = [&](Index y) { return scratch + y % 3 * pitch; };
    std::vector<LevelSums> by_level(256 * kCopies);

    const Index first = share.begin(height);
    for (Index y = first; y < first + 2; ++y) load_signal(planes, plane, y, signal(y));
    for (Index y = first + 1; y <= share.end(height); ++y) {
      load_signal(planes, plane, y + 1, signal(y + 1));
      const std::uint8_t* own = planes.at<const std::uint8_t>(plane, y, 1);
      std::copy_n(own, width, pixels);
      const float *above = signal(y - 1), *middle = signal(y), *below = signal(y + 1);

      Vec row_sums[kSums] = {};
      for (Index x = 0; x < width; x += kLanes) {
        const Vec n = load(above + x + 1), s = load(below + x + 1), w = load(middle + x), e = load(middle + x + 2);
        const Vec nw = load(above + x), ne = load(above + x + 2), sw = load(below + x), se = load(below + x + 2);
        const Vec sides = n + s + w + e, corners = nw + ne + sw + se, mean = (sides + corners) / 8;
        const Vec squares = n * n + s * s + w * w + e * e + nw * nw + ne * ne + sw * sw + se * se;
        const Vec weight = lane_numbers() < int(width - x) ? 1 / (squares / 8 - mean * mean + calm) : Vec{};
        const Vec vote = weight * (load(middle + x + 1) - sides / 2 + corners / 4);
        store(weights + x, weight), store(votes + x, vote);

        const Words zeros = ~Words(__builtin_convertvector(load(pixels + x), Ints));
        Vec terms[kSums] = {weight, vote * vote};
        unroll<kBits>([&](auto bit) INLINED { terms[2 + bit] = Vec(Words(vote) ^ (zeros >> int(bit) << 31)); });
        unroll<kSums>([&](auto i) INLINED {
          row_sums[i] += terms[i];
          store(column_sums + i * pitch + x, load(column_sums + i * pitch + x) + terms[i]);
        });
      }
      for (int i = 0; i < kSums; ++i) *rows.at(i, y) = total(row_sums[i]);
      for (Index x = 0; x < width; ++x)
        by_level[own[x] * kCopies + x % kCopies] += LevelSums{1, weights[x], votes[x] * votes[x], votes[x]};
    }

    for (int i = 0; i < kSums; ++i) std::copy_n(column_sums + i * pitch, width, columns.at(share.worker, i, 1));
    for (int entry = 0; entry < 256 * kCopies; ++entry)
      for (int i = 0; i < 4; ++i) *levels.at<double>(share.worker, entry / kCopies, i) += by_level[entry][i];
  });
}

}  // namespace stegfast::evidence
