// What the kernels need from their surroundings: tensors, scratch memory and threads.
#pragma once

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "prefetch.h"

namespace stegfast {

inline void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

enum class Type { uint8, float16, bfloat16, float32, float64 };

// A borrowed torch tensor, or None. Missing trailing dimensions have size 1.
struct Tensor {
  void* data = nullptr;
  Type type = Type::float32;
  std::array<Index, 4> size{}, stride{};

  explicit operator bool() const { return data != nullptr; }
  Index count() const { return size[0] * size[1] * size[2] * size[3]; }

  template <class T = float>
  T* at(Index n, Index c = 0, Index y = 0, Index x = 0) const {
    return static_cast<T*>(data) + n * stride[0] + c * stride[1] + y * stride[2] + x * stride[3];
  }
};

// Readies a dense, freshly allocated output, and says whether it is too large to stay in cache.
// Faulting it in by 4 KB pages would take several times longer than computing it.
inline bool prepare_output(const Tensor& out) {
  constexpr std::uintptr_t kHugePage = 2 << 20, kCache = 24 << 20;
  const std::uintptr_t bytes = out.count() * (out.type == Type::float32 ? 4 : 2);
#if defined(MADV_HUGEPAGE)
  const auto start = reinterpret_cast<std::uintptr_t>(out.data);
  const std::uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  return bytes > kCache;
}

// Uninitialised, aligned scratch floats. Freed buffers wait in a bounded per-thread pool, because
// malloc would hand them back to the system and the next call would fault them in again.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index count) : count_(count), data_(pool().take(count)) {}
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(count_, other.count_);
    std::swap(data_, other.data_);
    return *this;
  }
  ~Buffer() {
    if (data_) pool().give(count_, std::move(data_));
  }

  static Buffer zeros(Index count) {
    Buffer buffer(count);
    buffer.clear();
    return buffer;
  }
  void clear() { std::fill_n(data_.get(), count_, 0.f); }
  operator float*() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* data) const { operator delete(data, kAlignment); }
  };
  using Floats = std::unique_ptr<float, Free>;

  struct Pool {
    static constexpr Index kLimit = 8 << 20;  // floats; a training step of either network fits
    std::unordered_multimap<Index, Floats> idle;
    Index held = 0;

    Floats take(Index count) {
      auto found = idle.extract(count);
      if (!found) return Floats(static_cast<float*>(operator new(count * sizeof(float), kAlignment)));
      held -= count;
      return std::move(found.mapped());
    }
    void give(Index count, Floats data) {
      if (count > kLimit) return;
      if (held + count > kLimit) idle.clear(), held = 0;
      held += count;
      idle.emplace(count, std::move(data));
    }
  };
  static Pool& pool() {
    thread_local Pool instance;
    return instance;
  }

  Index count_ = 0;
  Floats data_;
};

// torch's `torch_parallel_for`, handed over by address: the kernels run on torch's own threads
// without linking libtorch or a second OpenMP runtime.
using ParallelFor = std::int32_t (*)(Index, Index, Index, void (*)(Index, Index, void*), void*);
inline ParallelFor parallel_for = nullptr;

// One worker's part of a job. It depends on the number of workers alone, so results repeat.
struct Share {
  Index worker, workers;
  Index begin(Index total) const { return total * worker / workers; }
  Index end(Index total) const { return total * (worker + 1) / workers; }
};

template <class Work>
void in_parallel(Index workers, Work work) {
  std::vector<std::exception_ptr> faults(workers);
  auto run = [&](Index begin, Index end) {
    for (Index worker = begin; worker < end; ++worker) {
      try {
        PrefetchQueue::mine().clear();
        work(Share{worker, workers});
      } catch (...) {
        faults[worker] = std::current_exception();
      }
    }
    finish_streams();
  };
  auto call = [](Index begin, Index end, void* f) { (*static_cast<decltype(run)*>(f))(begin, end); };
  if (workers == 1) {
    run(0, 1);
  } else if (parallel_for(0, workers, 1, call, &run) != 0) {
    throw std::runtime_error("torch's thread pool failed");
  }
  for (const auto& fault : faults)
    if (fault) std::rethrow_exception(fault);
}

}  // namespace stegfast
