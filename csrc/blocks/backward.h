// A program's backward pass as a graph of stages: reverse-mode differentiation, a row at a time.
// Forward values that were not stored are computed again, by the stages of the forward pass.
#pragma once

#include "forward.h"

namespace stegfast {

class Backward : public Forward {
 public:
  // From the `grads` of the outputs to the `wanted` ones of the inputs.
  Backward(Call& call, Index worker, const Tensors& grads, const Tensors& wanted)
      : Forward(call, worker), grads_(grads), wanted_(wanted) {
    const std::vector<Step>& steps = call.program.steps;
    for (const auto& entry : wanted) needed_.insert(entry.first);
    for (const Step& step : steps)
      if (std::any_of(step.reads.begin(), step.reads.end(), [&](Slot slot) { return needed_.count(slot); }))
        needed_.insert(step.result);
    for (auto step = steps.rbegin(); step != steps.rend(); ++step)
      if (needed_.count(step->result)) std::visit([&](const auto& op) { differentiate(*step, op); }, step->op);
    for (const auto& [slot, tensor] : wanted)
      if (call.program.shapes.count(slot)) write(slot, evaluate(slot, gather(slot)), tensor);
  }

 private:
  // A gradient that is still a formula. Its `operands` run first, and save the forward values that it needs.
  struct Gradient {
    Formula body, operands{};
    int places = 0;
  };

  static Gradient plain(Stage* stage) { return {{{Code::load, stage}}}; }

  Stage* evaluate(Slot slot, Gradient g) {
    g.operands.insert(g.operands.end(), g.body.begin(), g.body.end());
    return Forward::evaluate(slot, g.operands);
  }

  // Appends an instruction whose operand is the forward value of `slot`.
  void append(Gradient& g, Instruction next, Slot slot) {
    const Formula value = formula(slot);
    if (is_plain(value)) {
      next.rows = value[0].rows;
    } else {
      g.operands.insert(g.operands.end(), value.begin(), value.end());
      g.operands.push_back({Code::save, {}, next.place = g.places++});
    }
    g.body.push_back(next);
  }

  // The sum of all that reaches a feature map. The longest part stays a formula.
  Gradient gather(Slot slot) {
    std::vector<Gradient> parts = std::move(parts_[slot]);
    if (grads_(slot)) parts.push_back(plain(read(slot, grads_(slot))));
    std::stable_sort(parts.begin(), parts.end(),
                     [](const Gradient& a, const Gradient& b) { return a.body.size() > b.body.size(); });
    Gradient g = parts.empty() ? Gradient{{{Code::clear}}} : parts[0];
    for (size_t i = 1; i < parts.size(); ++i) g.body.push_back({Code::add, evaluate(slot, parts[i])});
    for (const Affine* term : through_statistics_[slot]) append(g, with_affine(Code::measure_backward, *term), slot);
    return g;
  }

  void pass(Slot slot, const Gradient& g) {
    if (needed_.count(slot)) {
      parts_[slot].push_back(g);
    } else if (has_sums(g.body)) {
      evaluate(slot, g);
    }
  }

  void differentiate(const Step&, const BankSpec&) {
    throw std::invalid_argument("a fused front end gives no gradient");
  }

  void differentiate(const Step& step, const Conv& conv) {
    Gradient g = gather(step.result);
    if (wanted_(conv.bias))
      g.body.push_back({Code::sum}), g.body.back().totals = call_.sums(step, step.result, worker_);
    Stage* grad = evaluate(step.result, g);
    const bool further = needed_.count(step.source);
    winograd::Correlation correlation;
    if (const Tensor& gradient = wanted_(conv.weight)) {
      Stage* input = conv.method == Method::depthwise ? repeated(step) : rows(step.source);
      correlation = {input, &call_.filters(step, false, false), call_.part(gradient, worker_)};
      if (conv.method != Method::winograd) add<WeightGradient>(grad, input, *correlation.filters, correlation.gradient);
    }
    if (further || (correlation.input && conv.method == Method::winograd))
      pass(step.source,
           plain(regrouped(convolve(step, grad, true, correlation, further), call_.channels(step.source))));
  }

  void differentiate(const Step& step, const Pool& pool) {
    Gradient g = gather(step.result);
    if (!pool.count_padding) g.body.push_back(rescale_edges(step));
    pass(step.source, plain(add<Depthwise>(shape(step.source), evaluate(step.result, g), pool.stencil, true)));
  }

  void differentiate(const Step& step, const Norm& norm) {
    Gradient g = gather(step.result);
    Instruction next = with_affine(Code::affine_backward, call_.normalization(step));
    if (wanted_(norm.mean) || wanted_(norm.variance) || wanted_(norm.weight) || wanted_(norm.bias)) {
      next.totals = call_.sums(step, step.source, worker_);
      append(g, next, step.source);
    } else {
      g.body.push_back(next);
    }
    pass(step.source, g);
  }

  void differentiate(const Step& step, const Moments& moments) {
    through_statistics_[step.source].push_back(
        &call_.moments_gradient(step, grads_(step.result), grads_(moments.variance)));
  }

  void differentiate(const Step& step, const Activation& activation) {
    Gradient g = gather(step.result);
    const bool smooth = activation.kind == Activation::tanh || activation.kind == Activation::elu;
    const bool from_output = smooth || (activation.tells_derivative() && at_hand(step.result));
    append(g, {Code::activate_backward, {}, 0, activation}, from_output ? step.result : step.source);
    pass(step.source, g);
  }

  void differentiate(const Step& step, const Add& sum) {
    Gradient g = gather(step.result);
    if (needed_.count(step.source) && needed_.count(sum.other)) g = plain(evaluate(step.result, g));
    for (Slot slot : {step.source, sum.other})
      if (needed_.count(slot)) pass(slot, g);
  }

  void differentiate(const Step& step, const Scale& scale) {
    Gradient g = gather(step.result);
    g.body.push_back(scaling(step, scale));
    pass(step.source, g);
  }

  const Tensors &grads_, &wanted_;
  std::set<Slot> needed_;  // those that lead to a wanted gradient
  std::map<Slot, std::vector<Gradient>> parts_;
  std::map<Slot, std::vector<const Affine*>> through_statistics_;
};

}  // namespace stegfast
