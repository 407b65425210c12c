// What the workers of one call share: the parameters as the stages want them, and room for sums.
#pragma once

#include "direct.h"
#include "pointwise.h"
#include "tensors.h"
#include "winograd.h"

namespace stegfast {

// Calls f with the side of a Winograd convolution's kernel as a compile-time number.
template <class F>
auto with_size(const Conv& conv, F f) {
  const Stencil& s = conv.stencil;
  require(s.rows == s.columns && (s.rows == 3 || s.rows == 5) && s.stride == 1 && s.dilation == 1,
          "Winograd takes 3x3 and 5x5");
  return s.rows == 3 ? f(std::integral_constant<int, 3>()) : f(std::integral_constant<int, 5>());
}

// Each part is made when it is first asked for. `run` sees to it that this happens on one thread.
class Call {
 public:
  Call(const Program& program, const Tensors& values, Index workers)
      : program(program), values(values), workers(workers) {}

  const Filters& filters(const Step& step, bool backward, bool packed = true) {
    const Conv& conv = std::get<Conv>(step.op);
    Filters& f = filters_
                     .try_emplace({&step, backward}, conv, values(conv.weight), values(conv.bias),
                                  channels(step.source), channels(step.result), backward)
                     .first->second;
    if (packed && !f.packed)
      f.packed = Buffer(conv.method == Method::winograd ? winograd::panels(f).size() : f.taps * f.inputs * f.pitch);
    if (packed && conv.shorts && !f.pairs) {
      require(has_pair_products() && conv.method == Method::winograd,
              "there are no 16-bit products for this convolution");
      f.pairs = Buffer(winograd::pair_panels(f).size()), f.units = Buffer(winograd::kPoints * f.pitch),
      has_shorts_ = true;
    }
    return f;
  }

  const Affine& normalization(const Step& step) {
    const Norm& norm = std::get<Norm>(step.op);
    require(values(norm.variance) && values(norm.variance).count() == channels(step.source),
            "the variance does not match the number of channels");
    return affine(step, values(norm.mean), values(norm.weight), values(norm.bias), [&](Affine& a, Index c) {
      a.scale[c] *= inverse_deviation(norm, c);
      a.shift[c] -= a.mean[c] * a.scale[c];
    });
  }

  // With u what was measured, its gradient is `shift + scale * (u - mean)`.
  const Affine& moments_gradient(const Step& step, const Tensor& mean_grad, const Tensor& variance_grad) {
    return affine(step, values(step.result), variance_grad, mean_grad, [&](Affine& a, Index c) {
      a.scale[c] *= variance_grad ? 2 / pixels(step.source) : 0;
      a.shift[c] /= pixels(step.source);
    });
  }

  const EdgeFactors& edges(const Step& step) {
    const auto [found, fresh] = edges_.try_emplace(&step);
    const Stencil& s = std::get<Pool>(step.op).stencil;
    auto along = [&](Index outputs, Index inputs, Index size, Index padding) {
      std::vector<float> factors(outputs);
      for (Index i = 0, first = -padding; i < outputs; ++i, first += s.stride)
        factors[i] = float(size) / (std::min(first + size, inputs) - std::max<Index>(first, 0));
      return factors;
    };
    const Shape &from = program.shapes.at(step.source), &to = program.shapes.at(step.result);
    if (fresh)
      found->second = {along(to.height, from.height, s.rows, s.top), along(to.width, from.width, s.columns, s.left)};
    return found->second;
  }

  const Output& output(const Tensor& tensor) { return outputs_.try_emplace(&tensor, tensor).first->second; }

  // A worker's two sums for each channel of `slot`, on cache lines of their own.
  double* sums(const Step& step, Slot slot, Index worker) {
    const Index pitch = 2 * channels(slot) + 16;
    return sums_.try_emplace(&step, workers * pitch).first->second.data() + worker * pitch;
  }

  // Calls f(channel, first sum, second sum) with all the workers' sums, if any were taken.
  template <class F>
  void with_totals(const Step& step, Slot slot, F f) {
    if (!sums_.count(&step)) return;
    const Index count = channels(slot);
    double* totals = sums(step, slot, 0);
    for (Index worker = 1; worker < workers; ++worker)
      std::transform(totals, totals + 2 * count, sums(step, slot, worker), totals, std::plus());
    for (Index c = 0; c < count; ++c) f(c, totals[c], totals[count + c]);
  }

  // A worker's part of a weight's gradient. The first one's is the gradient itself.
  float* part(const Tensor& gradient, Index worker) {
    std::vector<Buffer>& parts = parts_.try_emplace(&gradient).first->second;
    while (Index(parts.size()) < workers - 1) parts.emplace_back(gradient.count());
    return worker ? +parts[worker - 1] : gradient.at(0);
  }

  // Runs the graph that build(worker) gives each worker, after a dry build that makes what they share.
  template <class Build>
  void run(Build build) {
    build(0);
    pack();
    in_parallel(workers, [&](Share share) {
      for (const auto& entry : parts_) std::fill_n(part(*entry.first, share.worker), entry.first->count(), 0.f);
      build(share.worker)->run(program.images, share);
    });
    if (parts_.empty() || workers == 1) return;
    in_parallel(workers, [&](Share share) {
      for (const auto& [gradient, parts] : parts_) {
        float* to = gradient->at(0);
        for (const float* from : parts)
          for (Index i = share.begin(gradient->count()), end = share.end(gradient->count()); i < end; ++i)
            to[i] += from[i];
      }
    });
  }

  Index channels(Slot slot) const { return program.shapes.at(slot).channels; }
  double pixels(Slot slot) const {
    return double(program.images) * program.shapes.at(slot).height * program.shapes.at(slot).width;
  }
  double inverse_deviation(const Norm& norm, Index c) const {
    return 1 / std::sqrt(*values(norm.variance).at(c) + norm.eps);
  }

  const Program& program;
  const Tensors& values;
  const Index workers;

 private:
  void pack() {
    if (filters_.empty()) return;
    in_parallel(workers, [&](Share share) {
      for (auto& entry : filters_) {
        Filters& f = entry.second;
        for (Index input = share.begin(f.inputs), end = share.end(f.inputs); f.packed && input < end; input += kLanes) {
          const Index count = std::min<Index>(kLanes, end - input);
          if (f.conv.method == Method::winograd) {
            with_size(f.conv,
                      [&](auto size) { winograd::filters_to_points<size>(f, input, count, 0, winograd::panels(f)); });
          } else {
            pack_direct(f, input, count);
          }
        }
      }
    });
    if (!has_shorts_) return;
    in_parallel(workers, [&](Share share) {
      for (auto& entry : filters_)
        for (Index point = share.begin(winograd::kPoints); entry.second.pairs && point < share.end(winograd::kPoints);
             ++point)
          winograd::weights_to_shorts(entry.second, point);
    });
  }

  template <class Adjust>
  const Affine& affine(const Step& step, const Tensor& mean, const Tensor& scale, const Tensor& shift, Adjust adjust) {
    const auto [found, fresh] = affines_.try_emplace(&step);
    if (!fresh) return found->second;
    const Index count = channels(step.source);
    found->second = {per_channel(mean, count), per_channel(scale, count, 1), per_channel(shift, count)};
    for (Index c = 0; c < count; ++c) adjust(found->second, c);
    return found->second;
  }

  bool has_shorts_ = false;
  std::map<std::pair<const Step*, bool>, Filters> filters_;
  std::map<const Step*, Affine> affines_;
  std::map<const Step*, EdgeFactors> edges_;
  std::map<const Tensor*, Output> outputs_;
  std::map<const Step*, std::vector<double>> sums_;
  std::map<const Tensor*, std::vector<Buffer>> parts_;
};

}  // namespace stegfast
