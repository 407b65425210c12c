// Reads torch's tensors and Python's records through their Python interfaces, so that nothing here
// depends on libtorch. Python allocates every tensor; the kernels only fill them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "runtime.h"

namespace stegfast {

namespace py = pybind11;

inline std::array<PyObject*, 5> dtypes;  // torch's, in the order of Type

// An attribute's name, made once.
#define NAME(text)                                                  \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return py::handle(name);                                        \
  }())
#define FIELD(type, record, name) (record.attr(NAME(#name)).template cast<type>())

inline Tensor tensor(py::handle object) {
  if (object.is_none()) return {};
  Tensor t{reinterpret_cast<void*>(object.attr(NAME("data_ptr"))().cast<std::uintptr_t>()), {}, {1, 1, 1, 1}, {}};
  const auto type = std::find(dtypes.begin(), dtypes.end(), object.attr(NAME("dtype")).ptr());
  const py::tuple size = object.attr(NAME("shape")), stride = object.attr(NAME("stride"))();
  require(t.data && type != dtypes.end() && size.size() <= 4 && FIELD(bool, object, is_cpu) &&
              !object.attr(NAME("is_neg"))().cast<bool>(),
          "the CPU kernels cannot take this tensor");
  t.type = Type(type - dtypes.begin());
  for (size_t i = 0; i < size.size(); ++i) t.size[i] = size[i].cast<Index>(), t.stride[i] = stride[i].cast<Index>();
  return t;
}

inline Tensor floats(py::handle object) {
  const Tensor t = tensor(object);
  require(t.type == Type::float32, "the CPU kernels take float32 parameters");
  return t;
}

template <class F, class... Arguments>
void without_gil(F f, const Arguments&... arguments) {
  py::gil_scoped_release released;
  f(arguments...);
}

// Best first. Only the baseline build may be asked: the others could fault while loading.
inline std::vector<std::string> instruction_sets() {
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

inline void bind_core(py::module_& m) {
  const py::module_ torch = py::module_::import("torch");
  int type = 0;
  for (const char* name : {"uint8", "float16", "bfloat16", "float32", "float64"})
    dtypes[type++] = torch.attr(name).ptr();
  m.def("instruction_sets", instruction_sets);
  m.def("has_pair_products", has_pair_products);
  m.def("use_thread_pool", [](std::uintptr_t address) { parallel_for = reinterpret_cast<ParallelFor>(address); });
}

}  // namespace stegfast
