// A program's forward pass as a graph of stages.
#pragma once

#include <set>

#include "call.h"

namespace stegfast {

// Builds what each feature map needs as it is asked for, starting from the call's stored tensors.
// Pointwise steps stay a formula until something needs their rows.
class Forward : public Graph {
 public:
  Forward(Call& call, Index worker) : call_(call), worker_(worker) {
    for (const Step& step : call.program.steps) makers_[step.result] = &step;
  }

  // Adds the sinks: a writer for each feature map among the outputs, and the sums behind each Moments.
  void produce(const Tensors& outputs) {
    std::map<Slot, int> uses;
    for (const auto& entry : outputs) ++uses[entry.first];
    for (const Step& step : call_.program.steps)
      for (Slot slot : step.reads) ++uses[slot];
    for (const auto& [slot, count] : uses)
      if (count == 1) read_once_.insert(slot);
    for (const Step& step : call_.program.steps) {
      if (std::holds_alternative<Moments>(step.op)) {
        Instruction measure{Code::measure};
        measure.totals = call_.sums(step, step.source, worker_);
        evaluate(step.source, followed(formula(step.source), measure));
      } else if (outputs(step.result)) {
        write(step.result, rows(step.result), outputs(step.result));
      } else if (uses[step.result] > 1) {
        rows(step.result);
      }
    }
  }

 protected:
  static Formula followed(Formula formula, const Instruction& next) { return formula.push_back(next), formula; }
  static bool is_plain(const Formula& formula) { return formula.size() == 1 && formula[0].code == Code::load; }

  const Shape& shape(Slot slot) const { return call_.program.shapes.at(slot); }
  bool at_hand(Slot slot) const { return stages_.count(slot) || call_.values(slot); }

  Stage* read(Slot slot, const Tensor& tensor) { return call_.program.check(slot, tensor), add<TensorRows>(tensor); }
  void write(Slot slot, Stage* stage, const Tensor& tensor) {
    call_.program.check(slot, tensor), add<Writer>(stage, call_.output(tensor));
  }
  Stage* evaluate(Slot like, const Formula& formula) {
    return is_plain(formula) ? formula[0].rows.get() : add<Pointwise>(shape(like), formula);
  }

  Stage* rows(Slot slot) {
    if (const auto found = stages_.find(slot); found != stages_.end()) return found->second;
    return stages_[slot] = call_.values(slot) ? read(slot, call_.values(slot)) : evaluate(slot, formula(slot));
  }

  Formula formula(Slot slot) {
    if (at_hand(slot)) return {{Code::load, rows(slot)}};
    const Step& step = *makers_.at(slot);
    auto made = [&](Stage* stage) { return Formula{{Code::load, stages_[slot] = stage}}; };
    auto then = [&](const Instruction& next) { return followed(formula(step.source), next); };
    auto fused = [&](const Instruction& next) {
      const Formula before = formula(step.source);
      auto* stage = is_plain(before) && read_once_.count(step.source)
                        ? dynamic_cast<winograd::Fusing*>(before[0].rows.get())
                        : nullptr;
      return stage ? (stage->tail.push_back(next), made(stage)) : followed(before, next);
    };
    return std::visit(
        Overloads{
            [&](const BankSpec& bank) {
              Stage* stage = add<ResidualRows>(bank, call_.values(step.source));
              require(stage->shape.channels == shape(slot).channels, "the front end has the wrong number of channels");
              return made(stage);
            },
            [&](const Conv& conv) {
              return made(convolve(step, conv.method == Method::depthwise ? repeated(step) : rows(step.source), false));
            },
            [&](const Pool& pool) {
              Stage* means = add<Depthwise>(shape(slot), rows(step.source), pool.stencil, false);
              return pool.count_padding ? made(means) : Formula{{Code::load, means}, rescale_edges(step)};
            },
            [&](const Norm&) { return fused(with_affine(Code::affine, call_.normalization(step))); },
            [&](const Activation& activation) { return fused({Code::activate, {}, 0, activation}); },
            [&](const Add& sum) { return then({Code::add, rows(sum.other)}); },
            [&](const Scale& scale) { return then(scaling(step, scale)); },
            [&](const Moments&) -> Formula { throw std::invalid_argument("statistics are not a feature map"); },
        },
        step.op);
  }

  // A depthwise convolution's input, with each channel as often as its multiplier says.
  Stage* repeated(const Step& step) { return regrouped(rows(step.source), call_.channels(step.result)); }
  Stage* regrouped(Stage* stage, Index channels) {
    return stage->shape.channels == channels ? stage : add<Regroup>(channels, stage);
  }

  Stage* convolve(const Step& step, Stage* input, bool backward, const winograd::Correlation& correlation = {},
                  bool read = true) {
    const Filters& f = call_.filters(step, backward, read);
    const Shape& like = shape(backward ? step.source : step.result);
    const Shape to{f.outputs, like.height, like.width};
    if (f.conv.method == Method::depthwise) return add<Depthwise>(to, input, f.conv.stencil, backward, &f);
    if (f.conv.method == Method::direct)
      return PlaneFilter::takes(input, f) ? add<PlaneFilter>(to, input, f) : add<Direct>(to, input, f);
    require(f.conv.method == Method::winograd, "a wide convolution is a sweep of its own");
    return with_size(f.conv, [&](auto size) {
      return f.conv.shorts ? add<winograd::Winograd<size, true>>(to, input, f, scratch_, correlation)
                           : add<winograd::Winograd<size, false>>(to, input, f, scratch_, correlation);
    });
  }

  static Instruction with_affine(Code code, const Affine& affine) { return {code, {}, 0, {}, &affine}; }

  // These two are their own adjoints.
  Instruction scaling(const Step& step, const Scale& scale) const {
    const Tensor& mask = call_.values(scale.mask);
    require(!mask || (mask.size[0] == call_.program.images && mask.size[1] == call_.channels(step.source)),
            "bad dropout mask");
    return {Code::scale, {}, 0, {}, nullptr, scale.factor, mask ? &mask : nullptr};
  }
  Instruction rescale_edges(const Step& step) const {
    return {Code::rescale_edges, {}, 0, {}, nullptr, 1, nullptr, &call_.edges(step)};
  }

  Call& call_;
  const Index worker_;

 private:
  std::map<Slot, const Step*> makers_;
  std::map<Slot, Stage*> stages_;
  std::set<Slot> read_once_;  // which a stage may overwrite with the next step's result
  winograd::Scratch scratch_;
};

}  // namespace stegfast
