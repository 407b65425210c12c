// Python bindings. stegfast/kernels/cpu.py allocates every tensor; the kernels only fill them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "blocks/blocks.h"
#include "front/residuals.h"

namespace py = pybind11;

namespace stegfast {
namespace {

std::array<PyObject*, 5> dtypes;  // torch's, in the order of Type

// Reads a torch tensor through its Python interface, so that nothing here depends on libtorch.
Tensor tensor(py::handle object) {
  if (object.is_none()) return {};
  Tensor t{reinterpret_cast<void*>(object.attr("data_ptr")().cast<std::uintptr_t>()), {}, {1, 1, 1, 1}, {}};
  const auto type = std::find(dtypes.begin(), dtypes.end(), object.attr("dtype").ptr());
  const py::tuple size = object.attr("shape"), stride = object.attr("stride")();
  require(t.data && type != dtypes.end() && size.size() <= 4 && object.attr("is_cpu").cast<bool>(),
          "the CPU kernels cannot take this tensor");
  t.type = Type(type - dtypes.begin());
  for (size_t i = 0; i < size.size(); ++i) t.size[i] = size[i].cast<Index>(), t.stride[i] = stride[i].cast<Index>();
  return t;
}

Tensor floats(py::handle object) {
  const Tensor t = tensor(object);
  require(t.type == Type::float32, "the CPU kernels take float32 parameters");
  return t;
}

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

BankSpec bank_spec(py::handle spec, py::handle weight, py::handle bias) {
  const Tensor w = floats(weight);
  return {field<bool>(spec, "srm"),
          field<bool>(spec, "dct"),
          field<bool>(spec, "minmax"),
          field<bool>(spec, "distinct"),
          field<bool>(spec, "normalize"),
          field<Index>(spec, "channels"),
          Activation(field<int>(spec, "activation")),
          field<double>(spec, "threshold"),
          {w ? w.size[1] : 1, w ? w.size[2] : 5, w ? w.size[3] : 5, field<Index>(spec, "top"), field<Index>(spec, "bottom"),
           field<Index>(spec, "left"), field<Index>(spec, "right"), field<bool>(spec, "reflect")},
          w,
          floats(bias)};
}

Source source(py::handle x, py::handle bank) {
  if (bank.is_none()) return {tensor(x), {}};
  return {tensor(x), bank_spec(bank, py::none(), py::none())};
}

Rectifier rectifier(py::handle spec) {
  if (spec.is_none()) return {};
  return {field<float>(spec, "slope"), field<float>(spec, "threshold"), field<bool>(spec, "activation_first")};
}

// From a stegfast.spec.Link.
Link link(py::handle object) {
  auto part = [&](const char* name) { return floats(object.attr(name)); };
  Link result{{}, part("depthwise"), part("weight"), part("bias")};
  if (const py::object spec = object.attr("pointwise"); !spec.is_none()) {
    result.pointwise = {rectifier(spec),  field<double>(spec, "eps"), field<bool>(spec, "pool"), part("mean"),
                        part("variance"), part("norm_weight"),        part("norm_bias"),         part("keep")};
  }
  return result;
}

template <class F, class... Arguments>
void without_gil(F f, const Arguments&... arguments) {
  py::gil_scoped_release released;
  f(arguments...);
}

// Best first. Only the baseline build may be asked: the others could fault while loading.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    sets.push_back("avx512");
  if (avx2) sets.push_back("avx2");
#endif
  sets.push_back("baseline");
  return sets;
}

}  // namespace
}  // namespace stegfast

PYBIND11_MODULE(STEGFAST_MODULE, m) {
  using namespace stegfast;
  using H = py::handle;
  const py::module_ torch = py::module_::import("torch");
  int type = 0;
  for (const char* name : {"uint8", "float16", "bfloat16", "float32", "float64"}) dtypes[type++] = torch.attr(name).ptr();

  m.def("instruction_sets", instruction_sets);
  m.def("use_thread_pool", [](std::uintptr_t address) { parallel_for = reinterpret_cast<ParallelFor>(address); });

  m.def("residuals_forward", [](H spec, H x, H weight, H bias, H out, Index workers) {
    without_gil(residuals_forward, bank_spec(spec, weight, bias), tensor(x), tensor(out), workers);
  });
  m.def("residuals_backward", [](H spec, H x, H weight, H bias, H grad, H x_grad, H weight_sums, Index workers) {
    without_gil(residuals_backward, bank_spec(spec, weight, bias), tensor(x), tensor(grad), floats(x_grad),
                tensor(weight_sums), workers);
  });
  m.def("links_forward", [](H x, H bank, const py::list& objects, H out, H next, H moments, Index workers) {
    std::vector<Link> links;
    for (H object : objects) links.push_back(link(object));
    without_gil(links_forward, source(x, bank), links, floats(out), rectifier(next), tensor(moments), workers);
  });
  m.def("link_backward", [](H x, H bank, H object, H grad, H next, const std::array<H, 4>& statistics,
                            const std::array<H, 5>& wanted, Index workers) {
    std::optional<MomentsSpec> moments;
    if (!next.is_none())
      moments = {rectifier(next), floats(statistics[0]), floats(statistics[1]), floats(statistics[2]), floats(statistics[3])};
    const LinkGradients gradients{floats(wanted[0]), tensor(wanted[1]), floats(wanted[2]), floats(wanted[3]), tensor(wanted[4])};
    without_gil(link_backward, source(x, bank), link(object), floats(grad), moments, gradients, workers);
  });
}
