#pragma once

#include "../core/bindings.h"
#include "votes.h"

namespace stegfast {

inline void bind_evidence(py::module_& m) {
  using H = py::handle;
  m.def("tally_votes", [](H planes, Index plane, float calm, H rows, H columns, H levels) {
    without_gil(evidence::tally, tensor(planes), plane, calm, floats(rows), floats(columns), tensor(levels));
  });
}

}  // namespace stegfast
