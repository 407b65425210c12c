#pragma once

#include "../core/bindings.h"
#include "residuals.h"

namespace stegfast {

inline BankSpec bank_spec(py::handle bank, py::handle weight, py::handle bias) {
  const Tensor w = floats(weight);
  const py::object margins = bank.attr(NAME("margins"));
  return {FIELD(bool, bank, linear),
          FIELD(bool, bank, dct),
          FIELD(bool, bank, minmax),
          FIELD(bool, bank, distinct),
          FIELD(bool, bank, normalize),
          FIELD(Index, bank, channels),
          Truncation(FIELD(int, bank, activation)),
          FIELD(double, bank, threshold),
          {w ? w.size[1] : 1, w ? w.size[2] : 5, w ? w.size[3] : 5, FIELD(Index, margins, top),
           FIELD(Index, margins, bottom), FIELD(Index, margins, left), FIELD(Index, margins, right),
           FIELD(bool, bank, reflect)},
          w,
          floats(bias)};
}

inline void bind_front(py::module_& m) {
  using H = py::handle;
  m.def("residuals_forward", [](H bank, H x, H weight, H bias, H out, Index workers) {
    without_gil(residuals_forward, bank_spec(bank, weight, bias), tensor(x), tensor(out), workers);
  });
  m.def("residuals_backward", [](H bank, H x, H weight, H bias, H grad, H x_grad, H weight_sums, Index workers) {
    without_gil(residuals_backward, bank_spec(bank, weight, bias), tensor(x), tensor(grad), floats(x_grad),
                tensor(weight_sums), workers);
  });
}

}  // namespace stegfast
