#pragma once

#include "../core/bindings.h"
#include "dctr.h"
#include "fisher.h"
#include "srm.h"

namespace stegfast {
namespace features {

// Families of residuals as the kernel holds them, read once from Python's records.
struct Families {
  std::vector<Family> all;

  explicit Families(py::iterable records) {
    using Lists = std::vector<std::vector<int>>;
    for (py::handle record : records) {
      Family& family = all.emplace_back();
      family.transposed = FIELD(bool, record, transposed), family.margin = FIELD(int, record, margin);
      family.thresholds = FIELD(std::vector<int>, record, thresholds), family.values = FIELD(Lists, record, values);
      for (py::handle taps : record.attr("residuals")) {
        auto& residual = family.residuals.emplace_back();
        for (const auto& [y, x, weight] : taps.cast<std::vector<std::array<int, 3>>>())
          residual.push_back({y, x, weight});
      }
      for (py::handle scan : record.attr("scans"))
        family.scans.push_back({FIELD(Lists, scan, sets), FIELD(std::vector<Index>, scan, histograms)});
    }
  }
};

}  // namespace features

inline void bind_features(py::module_& m) {
  using H = py::handle;
  py::class_<features::Families>(m, "Families", py::module_local()).def(py::init<py::iterable>());
  m.def("cooccurrences", [](const features::Families& families, H x, H weights, H out, Index workers) {
    without_gil(features::cooccurrences, families.all, tensor(x), floats(weights), tensor(out), workers);
  });
  m.def("dct_counts", [](H x, H basis, H thresholds, H out, Index workers) {
    without_gil(features::dct_counts, tensor(x), tensor(basis), tensor(thresholds), tensor(out), workers);
  });
  m.def("take_columns", [](H x, const std::vector<Index>& columns, Index origin, H out, Index workers) {
    const Tensor samples = tensor(x);
    require(samples.type == Type::float32 || samples.type == Type::float64, "samples are float32 or float64");
    without_gil(samples.type == Type::float32 ? features::take_columns<float> : features::take_columns<double>, samples,
                columns, origin, tensor(out), workers);
  });
  m.def("fisher_weights", [](H x, H shares, H means, double ridge, double growth, H out, Index workers) {
    bool solved;
    without_gil([&](auto... tensors) { solved = features::fisher_weights(tensors..., ridge, growth, workers); },
                tensor(x), tensor(shares), tensor(means), tensor(out));
    return solved;
  });
}

}  // namespace stegfast
