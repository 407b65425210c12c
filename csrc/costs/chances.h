// From costs to change probabilities, by the steps of stegfast/embedding/probabilities.py.
#pragma once

#include <cmath>

#include "../core/convert.h"
#include "distortion.h"

namespace stegfast::costs {

// log(1 + x), for x >= 0. With 1 + x = 2^n (1 + f), it is n log 2 + 2 atanh(f / (2 + f)).
ALWAYS_INLINE Vec log1p(Vec x) {
  const Ints n = (Ints(x + 1) - Ints(splat(0.70710678f))) >> 23;
  const Vec f = n == 0 ? x : Vec(Ints(x + 1) - (n << 23)) - 1, s = f / (2 + f), q = s * s;
  const Vec series = (((q * (2.f / 9) + 2.f / 7) * q + 2.f / 5) * q + 2.f / 3) * q + 2;
  return __builtin_convertvector(n, Vec) * 0.693147181f + s * series;
}

// Both changes cost the same, or each has its own cost, or they share MiPOD's Fisher information.
enum class Rule { shared, separate, mipod };

struct Both {
  Vec up, down;
};

// The samples that are summed in floats: few enough that the product of their partitions fits one.
// Each step is a loop of its own, since as one long chain they would leave most of the pipes idle.
template <Rule kRule>
class Run {
 public:
  static constexpr Index kVectors = 64, kSize = kVectors * kLanes;

  Run(const std::uint8_t* pixels, const float* up, const float* down, Index size)
      : pixels_(pixels), costs_{up, down}, size_(size) {}

  // Calls f(vector's number, its samples).
  template <class F>
  ALWAYS_INLINE void each(F f) const {
    const Index size = size_;
    for (Index k = 0; k < size / kLanes; ++k) f(k, kLanes);
    if (size % kLanes) f(size / kLanes, size % kLanes);
  }

  // Lanes past the end allow no change.
  ALWAYS_INLINE Vec cost(int side, Index k, Index count) const {
    const float* from = costs_[side % kSides] + k * kLanes;
    return count == kLanes ? load(from) : lane_numbers() < int(count) ? load_some(from, count) : splat(INFINITY);
  }

  // Each of `values`, or zero where that change is forbidden.
  ALWAYS_INLINE Both allowed(Both values, Index k, Index count) const {
    Uint8::Packed bytes{};
    std::memcpy(&bytes, pixels_ + k * kLanes, count);
    const Vec pixel = kRule == Rule::mipod ? splat(1) : Uint8::widen(bytes);  // MiPOD forbids nothing
    const Vec up = cost(0, k, count) < kWet / 2 ? values.up : 0, down = cost(1, k, count) < kWet / 2 ? values.down : 0;
    return {pixel == 255 ? 0 : up, pixel == 0 ? 0 : down};
  }

  // Calls f(energies, weights, k, count). No change has energy 0 and weight 1.
  template <class F>
  ALWAYS_INLINE void weigh(float lambda, F f) const {
    Vec energy[kSides][kVectors], weight[kSides][kVectors];
    unroll<kSides>([&](auto side) INLINED {
      const auto scaled = [&](Index k, Index count) INLINED {
        return lesser(lambda * cost(side, k, count), splat(kRule == Rule::mipod ? 9.4154e18f : 40));  // energy 40
      };
      if constexpr (kRule == Rule::mipod) solve_mipod(scaled, energy[side], weight[side]);
      each([&](Index k, Index count) INLINED {
        if (kRule != Rule::mipod) energy[side][k] = scaled(k, count);
        weight[side][k] = exp_negative(-energy[side][k]);
      });
    });
    each([&](Index k, Index count) INLINED {
      f(Both{energy[0][k], energy[kSides - 1][k]}, allowed({weight[0][k], weight[kSides - 1][k]}, k, count), k, count);
    });
  }

 private:
  static constexpr int kSides = kRule == Rule::separate ? 2 : 1;

  // The u at which u (2 + exp(u)) is `scaled`: a rational fit that is within 1e-5, then a step of Newton's.
  template <class Scaled>
  ALWAYS_INLINE void solve_mipod(Scaled scaled, Vec* u, Vec* weight) const {
    each([&](Index k, Index count) INLINED { u[k] = log1p(scaled(k, count) * (1.f / 3)); });
    each([&](Index k, Index) INLINED {
      const Vec l = u[k];
      const Vec p = (((7.7922905e-4f * l + 0.010053745f) * l + 0.015339497f) * l + 0.3490971f) * l + 0.36921681f;
      const Vec q = (((7.8584014e-4f * l + 0.012662804f) * l + 0.011396165f) * l + 0.42285307f) * l + 0.20289695f;
      u[k] = l * (p * l + 1) / (q * l + 1);
    });
    each([&](Index k, Index) INLINED { weight[k] = exp_negative(-u[k]); });
    each([&](Index k, Index count) INLINED {
      const Vec partition = 1 + 2 * weight[k];
      u[k] -= (u[k] * partition - scaled(k, count) * weight[k]) / (u[k] + partition);
    });
  }

  const std::uint8_t* pixels_;
  std::array<const float*, 2> costs_;
  Index size_;
};

// All the planes of one image. `up` and `down` hold costs, and in the end chances.
template <Rule kRule>
class Image {
 public:
  Image(const std::uint8_t* pixels, float* up, float* down, Index size, Index workers)
      : pixels_(pixels), up_(up), down_(down), size_(size), workers_(workers), sums_(ceil_div(size, kRun)) {}

  // Returns the capacity. Both it and the payload are in bits a sample.
  double find_chances(double payload) {
    const auto [inverse_cost, any_way, both_ways] = survey();
    const double capacity = any_way + both_ways * (std::log2(3.) - 1);
    write(payload > capacity * (1 + 1e-6) ? 0 : search(payload * std::log(2.), std::log(2.5 * inverse_cost)));
    return capacity;
  }

 private:
  static constexpr Index kRun = Run<kRule>::kSize;
  using Three = std::array<Vec, 3>;

  // Calls f(run, its first sample).
  template <class F>
  void each_run(F f) const {
    in_parallel(workers_, [&](Share share) {
      for (Index i = share.begin(sums_.size()) * kRun; i < share.end(sums_.size()) * kRun; i += kRun)
        f(Run<kRule>(pixels_ + i, up_ + i, down_ + i, std::min(kRun, size_ - i)), i);
    });
  }

  // Adds up the runs in order, so that the means do not depend on the threads.
  template <class F>
  std::array<double, 3> means(F sums_of) {
    each_run([&](Run<kRule> run, Index first) {
      const Three sums = sums_of(run);
      sums_[first / kRun] = {total(sums[0]), total(sums[1]), total(sums[2])};
    });
    std::array<double, 3> all{};
    for (const auto& run : sums_)
      for (int i = 0; i < 3; ++i) all[i] += run[i];
    return {all[0] / size_, all[1] / size_, all[2] / size_};
  }

  std::array<double, 3> survey() {
    return means([](Run<kRule> run) {
      Vec inverse_cost{}, any_way{}, both_ways{};
      run.each([&](Index k, Index count) INLINED {
        const auto [up, down] = run.allowed({splat(1), splat(1)}, k, count);
        inverse_cost += 1 / lesser(run.cost(0, k, count), run.cost(1, k, count));
        any_way += greater(up, down), both_ways += up * down;
      });
      return Three{inverse_cost, any_way, both_ways};
    });
  }

  // The mean log partition and energy, which add up to the entropy, and -d entropy / d log λ.
  // The partitions are multiplied, so a run needs one logarithm; their product is kept less 1, for precision.
  std::array<double, 3> measure(float lambda) {
    return means([=](Run<kRule> run) {
      Vec product{}, energies{}, slope{};
      run.weigh(lambda, [&](Both energy, Both weight, Index, Index) INLINED {
        const Vec changing = weight.up + weight.down, partition = 1 + changing, inverse = 1 / partition;
        product = product * partition + changing;
        if constexpr (kRule == Rule::separate) {
          const Vec up = weight.up * energy.up, down = weight.down * energy.down, mean = (up + down) * inverse;
          energies += mean, slope += (up * energy.up + down * energy.down) * inverse - mean * mean;
        } else {
          const Vec share = energy.up * inverse, mean = changing * share;
          energies += mean, slope += mean * (kRule == Rule::mipod ? energy.up / (energy.up + partition) : share);
        }
      });
      return Three{log1p(product), energies, slope};
    });
  }

  float search(double entropy, double log_lambda) {
    double low = -50, high = 60;
    for (int tries = 0; tries < 100; ++tries) {
      const auto [log_partition, energy, slope] = measure(std::exp(log_lambda));
      const double found = std::max(log_partition + energy, 1e-30), error = std::log(found / entropy);
      if (std::abs(error) < 1e-4) break;
      (error > 0 ? low : high) = log_lambda;
      const double step = log_lambda + std::clamp(error / (slope / found + 1e-30), -3., 3.);
      // The error left is about the square of these, so measuring it would only end the search.
      if (std::abs(error) < 0.01 && std::abs(step - log_lambda) < 0.01) return std::exp(step);
      log_lambda = low < step && step < high ? step : (low + high) / 2;
    }
    return std::exp(log_lambda);
  }

  void write(float lambda) {
    each_run([&](Run<kRule> run, Index first) {
      run.weigh(lambda, [up = up_ + first, down = down_ + first](Both, Both weight, Index k, Index count) INLINED {
        const Vec inverse = 1 / (1 + (weight.up + weight.down));
        store_some(up + k * kLanes, weight.up * inverse, count);
        store_some(down + k * kLanes, weight.down * inverse, count);
      });
    });
  }

  const std::uint8_t* pixels_;
  float *up_, *down_;
  Index size_, workers_;
  std::vector<std::array<float, 3>> sums_;
};

// Threads take whole images, and then share each of those that are left over.
template <Rule kRule>
std::vector<double> find_with(const Tensor& covers, const std::vector<double>& payloads, const Tensor& maps,
                              Index workers) {
  const Index count = payloads.size(), whole = count / workers * workers;
  std::vector<double> capacities(count);
  prepare_output(maps);
  const auto find = [&](Index n, Index sharing) {
    Image<kRule> image(covers.at<std::uint8_t>(n), maps.at(0, n), maps.at(1, n), maps.size[2], sharing);
    capacities[n] = image.find_chances(payloads[n]);
  };
  in_parallel(workers, [&](Share share) {
    for (Index n = share.begin(whole); n < share.end(whole); ++n) find(n, 1);
  });
  for (Index n = whole; n < count; ++n) find(n, std::clamp<Index>(maps.size[2] / 16384, 1, workers));
  return capacities;
}

}  // namespace stegfast::costs
