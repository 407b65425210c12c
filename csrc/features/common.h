// What the kernels of the rich models share: vectors of doubles, tiles of images, and scratch memory.
#pragma once

#include <atomic>

#include "../core/runtime.h"

namespace stegfast::features {

constexpr int kDoubles = kLanes / 2;

// A part of an image that is small enough for its counters not to overflow.
struct Tile {
  Index image, top, left, height, width;
};

// Covers `height` x `width` positions of each image with tiles of at most `rows` x `columns`.
inline std::vector<Tile> tiles(Index images, Index height, Index width, Index rows, Index columns) {
  std::vector<Tile> all;
  for (Index n = 0; n < images; ++n)
    for (Index y = 0; y < height; y += rows)
      for (Index x = 0; x < width; x += columns)
        all.push_back({n, y, x, std::min(rows, height - y), std::min(columns, width - x)});
  return all;
}

// Threads take jobs as they come free. Each makes one worker, which keeps its scratch memory from job to job.
template <class Job, class MakeWorker>
void share_out(const std::vector<Job>& jobs, Index workers, MakeWorker make_worker) {
  std::atomic<size_t> next{0};
  in_parallel(std::clamp<Index>(jobs.size(), 1, workers), [&](Share) {
    auto worker = make_worker();
    for (size_t i; (i = next++) < jobs.size();) worker.run(jobs[i]);
  });
}

// Uninitialised, aligned values of any plain type, from the pool of buffers.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : buffer_(ceil_div(count * sizeof(T), sizeof(float))) {}
  operator T*() const { return reinterpret_cast<T*>(static_cast<float*>(buffer_)); }

 private:
  Buffer buffer_;
};

}  // namespace stegfast::features
