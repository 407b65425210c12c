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
  m.def("draw_stegos", [](H covers, H chances, const std::vector<costs::Key>& keys, H out, Index workers) {
    without_gil(costs::draw_stegos, tensor(covers), floats(chances), keys, tensor(out), workers);
  });
}

}  // namespace stegfast
