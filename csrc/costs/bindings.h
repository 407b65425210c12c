#pragma once

#include "../core/bindings.h"
#include "chances.h"
#include "distortion.h"
#include "draws.h"

namespace stegfast {

inline void bind_costs(py::module_& m) {
  using H = py::handle;
  using costs::Rule;
  m.def("fill_costs", [](H covers, const std::string& algorithm, H out, Index workers) {
    without_gil(costs::fill_costs, tensor(covers), algorithm, floats(out), workers);
  });
  m.def("costs_to_chances",
        [](H covers, const std::string& rule, const std::vector<double>& payloads, H maps, Index workers) {
          const auto find = rule == "mipod"      ? costs::find_with<Rule::mipod>
                            : rule == "separate" ? costs::find_with<Rule::separate>
                                                 : costs::find_with<Rule::shared>;
          const Tensor pixels = tensor(covers), values = floats(maps);
          py::gil_scoped_release released;
          return find(pixels, payloads, values, workers);
        });
  m.def("draw_stegos", [](H covers, H chances, const std::vector<py::dict>& states, H out, Index workers) {
    const auto wide = [](py::object n) {
      return costs::Uint128((n >> py::int_(64)).cast<std::uint64_t>()) << 64 | PyLong_AsUnsignedLongLongMask(n.ptr());
    };
    std::vector<costs::Key> keys;
    for (const py::dict& state : states) keys.push_back({wide(state["state"]), wide(state["inc"])});
    without_gil(costs::draw_stegos, tensor(covers), floats(chances), keys, tensor(out), workers);
  });
}

}  // namespace stegfast
