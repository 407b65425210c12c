// One pass over a batch, forward or backward.
#pragma once

#include "backward.h"
#include "wide.h"

namespace stegfast {

// The program's only step, if that is a wide convolution.
inline const Conv* wide_convolution(const Program& program) {
  const Conv* conv = program.steps.size() == 1 ? std::get_if<Conv>(&program.steps[0].op) : nullptr;
  return conv && conv->method == Method::wide ? conv : nullptr;
}

inline void sweep_forward(const Program& program, const Tensors& inputs, const Tensors& outputs, Index workers) {
  Call call(program, inputs, workers);
  if (const Conv* conv = wide_convolution(program)) {
    const Step& step = program.steps[0];
    program.check(step.source, inputs(step.source)), program.check(step.result, outputs(step.result));
    return with_size(*conv, [&](auto size) {
      winograd::Wide<size>(inputs(step.source), call.filters(step, false, false), program.shapes.at(step.result),
                           outputs(step.result))
          .run(workers);
    });
  }
  call.run([&](Index worker) {
    auto graph = std::make_unique<Forward>(call, worker);
    return graph->produce(outputs), std::move(graph);
  });
  for (const Step& step : program.steps) {
    if (const Moments* moments = std::get_if<Moments>(&step.op)) {
      const double count = call.pixels(step.source);
      call.with_totals(step, step.source, [&](Index c, double sum, double squares) {
        const double mean = sum / count, variance = squares / count - mean * mean;
        *outputs(step.result).at(c) = mean, *outputs(moments->variance).at(c) = variance < 0 ? 0 : variance;
      });
    }
  }
}

// `values` holds the inputs and the outputs that were kept. Fills `wanted`, whose parameters are contiguous.
inline void sweep_backward(const Program& program, const Tensors& values, const Tensors& grads, const Tensors& wanted,
                           Index workers) {
  Call call(program, values, workers);
  for (const auto& [slot, gradient] : wanted)
    if (!program.shapes.count(slot)) std::fill_n(gradient.at(0), gradient.count(), 0.f);
  if (const Conv* conv = wide_convolution(program)) {
    const Step& step = program.steps[0];
    program.check(step.source, values(step.source)), program.check(step.result, grads(step.result));
    with_size(*conv, [&](auto size) {
      winograd::Wide<size>(grads(step.result), call.filters(step, true, false), program.shapes.at(step.source),
                           wanted(step.source), values(step.source), &call.filters(step, false, false),
                           wanted(conv->weight).at(0))
          .run(workers);
    });
    if (Tensors bias; wanted(conv->bias)) {
      bias[conv->bias] = wanted(conv->bias);
      call.run([&](Index worker) { return std::make_unique<Backward>(call, worker, grads, bias); });
    }
  } else {
    call.run([&](Index worker) { return std::make_unique<Backward>(call, worker, grads, wanted); });
  }

  auto add = [&](Slot slot, Index c, double value) {
    if (wanted(slot)) *wanted(slot).at(c) += value;
  };
  for (const Step& step : program.steps) {
    if (const Conv* conv = std::get_if<Conv>(&step.op))
      call.with_totals(step, step.result, [&](Index c, double sum, double) { add(conv->bias, c, sum); });
    if (const Norm* norm = std::get_if<Norm>(&step.op)) {
      call.with_totals(step, step.source, [&](Index c, double sum, double centred) {
        const double inverse = call.inverse_deviation(*norm, c), scale = call.normalization(step).scale[c];
        add(norm->bias, c, sum), add(norm->weight, c, centred * inverse);
        add(norm->mean, c, -sum * scale), add(norm->variance, c, -centred * scale * inverse * inverse / 2);
      });
    }
  }
}

}  // namespace stegfast
