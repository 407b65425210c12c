// Memory that a worker will want soon. Matrix products fetch it a few lines at a time while they
// compute, so that the wait for memory overlaps arithmetic. Prefetches cannot fault, so a request may
// lie past the end of a tensor.
#pragma once

#include <algorithm>

#include "simd.h"

namespace stegfast {

class PrefetchQueue {
 public:
  static PrefetchQueue& mine() {
    thread_local PrefetchQueue instance;
    return instance;
  }

  void add(const void* base, Index offset, Index bytes) {
    const std::uintptr_t begin = reinterpret_cast<std::uintptr_t>(base) + offset;
    if (last_ - first_ == kCapacity) ++first_;
    runs_[last_++ % kCapacity] = {begin, begin + bytes};
  }

  void clear() { first_ = last_; }

  ALWAYS_INLINE void fetch(Index lines) {
    if (first_ == last_) return;
    Run& run = runs_[first_ % kCapacity];
    const std::uintptr_t stop = std::min<std::uintptr_t>(run.end, run.next + 64 * lines);
    for (std::uintptr_t at = run.next; at < stop; at += 64) __builtin_prefetch(reinterpret_cast<void*>(at), 0, 2);
    run.next = stop, first_ += stop == run.end;
  }

  // Where the next `lines` begin, for a caller that fetches them itself; or else `idle`.
  ALWAYS_INLINE const char* take(Index lines, const void* idle) {
    if (first_ == last_) return static_cast<const char*>(idle);
    Run& run = runs_[first_ % kCapacity];
    const std::uintptr_t begin = std::exchange(run.next, run.next + 64 * lines);
    first_ += run.next >= run.end;
    return reinterpret_cast<const char*>(begin);
  }

 private:
  static constexpr unsigned kCapacity = 128;
  struct Run {
    std::uintptr_t next, end;
  } runs_[kCapacity];
  unsigned first_, last_;  // zero, as for any thread_local
};

}  // namespace stegfast
