#pragma once

#include "../front/bindings.h"
#include "sweep.h"

namespace stegfast {

template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "the kernels do not know this setting");
  return Enum(found - names.begin());
}

inline Stencil stencil(py::handle op) {
  const py::object s = op.attr(NAME("stencil")), padding = s.attr(NAME("padding"));
  return {FIELD(Index, s, rows),     FIELD(Index, s, columns),   FIELD(Index, s, stride),
          FIELD(Index, s, dilation), FIELD(Index, padding, top), FIELD(Index, padding, left)};
}

inline Step step(py::handle record) {
  Step s{{}, FIELD(Slot, record, source), FIELD(Slot, record, result), {}};
  s.reads.push_back(s.source);
  const py::object op = record.attr(NAME("op"));
  auto input = [&](const char* name) {
    const py::object slot = op.attr(name);
    return slot.is_none() ? kNone : s.reads.emplace_back(slot.cast<Slot>());
  };
  const auto kind = FIELD(std::string, op, kind);
  if (kind == "front") {
    s.op = bank_spec(op.attr("bank"), py::none(), py::none());
  } else if (kind == "conv") {
    s.op = Conv{input("weight"),
                input("bias"),
                FIELD(Index, op, groups),
                stencil(op),
                named<Method>(FIELD(std::string, op, method), {"depthwise", "direct", "winograd", "wide"}),
                FIELD(bool, op, shorts)};
  } else if (kind == "pool") {
    s.op = Pool{stencil(op), FIELD(bool, op, count_padding)};
  } else if (kind == "norm") {
    s.op = Norm{input("mean"), input("variance"), input("weight"), input("bias"), FIELD(double, op, eps)};
  } else if (kind == "moments") {
    s.op = Moments{FIELD(Slot, op, variance)};
  } else if (kind == "add") {
    s.op = Add{input("other")};
  } else if (kind == "scale") {
    s.op = Scale{FIELD(float, op, factor), input("mask")};
  } else if (kind == "relu") {
    s.op = Activation{Activation::hardtanh, 0, 0, INFINITY};
  } else {
    s.op = Activation{named<Activation::Kind>(kind, {"leaky_relu", "abs", "clamp", "hardtanh", "tanh", "elu"}),
                      FIELD(float, op, slope), FIELD(float, op, low), FIELD(float, op, high)};
  }
  return s;
}

// A sweep's steps, read once.
struct Steps {
  std::vector<Step> steps;
};

inline Program program(const Steps& steps, const py::dict& shapes) {
  Program p{steps.steps, 0, {}};
  for (const auto [slot, sizes] : shapes) {
    const auto [images, channels, height, width] = sizes.cast<std::array<Index, 4>>();
    p.images = images, p.shapes[slot.cast<Slot>()] = {channels, height, width};
  }
  return p;
}

// Feature maps may have any type that the stages convert.
inline Tensors tensors(const Program& p, const py::dict& objects) {
  Tensors found;
  for (const auto [key, object] : objects)
    found[key.cast<Slot>()] = p.shapes.count(key.cast<Slot>()) ? tensor(object) : floats(object);
  return found;
}

inline void bind_blocks(py::module_& m) {
  py::class_<Steps>(m, "Steps", py::module_local()).def(py::init([](const py::tuple& records) {
    Steps steps;
    for (py::handle record : records) steps.steps.push_back(step(record));
    return steps;
  }));
  using D = const py::dict&;
  m.def("sweep_forward", [](const Steps& steps, D shapes, D inputs, D outputs, Index workers) {
    const Program p = program(steps, shapes);
    without_gil(sweep_forward, p, tensors(p, inputs), tensors(p, outputs), workers);
  });
  m.def("sweep_backward", [](const Steps& steps, D shapes, D values, D grads, D wanted, Index workers) {
    const Program p = program(steps, shapes);
    without_gil(sweep_backward, p, tensors(p, values), tensors(p, grads), tensors(p, wanted), workers);
  });
}

}  // namespace stegfast
