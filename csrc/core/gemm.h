// The matrix products behind every dense kernel. Their operands are small and already in cache.
#pragma once

#include "prefetch.h"

namespace stegfast {

// The block of the result that stays in registers: 16 of AVX-512's 32, 24 of NEON's 32, 12 of 16.
#if defined(__aarch64__)
constexpr int kBlockRows = 6, kBlockVectors = 4;
#else
constexpr int kBlockRows = kLanes == 16 ? 8 : 6, kBlockVectors = 2;
#endif

// c (+)= a b. Elements of a are broadcast, so it may have any strides; rows of b and c are runs of
// whole vectors.
struct Product {
  const float* a;
  Index a_row, a_column;
  const float* b;
  Index b_row;
  float* c;
  Index c_row;
  Index depth;  // columns of a, rows of b
  const float* bias = nullptr;  // if given, added to each row
};

template <bool Add, int Rows, int Vectors>
ALWAYS_INLINE void multiply_block(const Product& p, Index row, Index column) {
  Vec sum[Rows][Vectors];
  unroll<Vectors>([&](auto j) INLINED {
    const Vec start = p.bias ? load(p.bias + column + j * kLanes) : Vec{};
    unroll<Rows>([&](auto i) INLINED { sum[i][j] = start; });
  });
  const float *a = p.a + row * p.a_row, *b = p.b + column;
  const Index a_row = p.a_row, a_column = p.a_column, b_row = p.b_row, c_row = p.c_row;
  for (Index left = p.depth; left > 0; --left) {
    Vec right[Vectors];
    unroll<Vectors>([&](auto j) INLINED { right[j] = load(b + j * kLanes); });
    unroll<Rows>([&](auto i) INLINED {
      const Vec factor = splat(a[i * a_row]);
      unroll<Vectors>([&](auto j) INLINED { sum[i][j] += factor * right[j]; });
    });
    a += a_column, b += b_row;
  }
  float* c = p.c + row * c_row + column;
  unroll<Rows * Vectors>([&](auto k) INLINED {
    float* to = c + k / Vectors * c_row + k % Vectors * kLanes;
    store(to, Add ? load(to) + sum[k / Vectors][k % Vectors] : sum[k / Vectors][k % Vectors]);
  });
}

template <bool Add, int Rows, int Vectors = kBlockVectors>
void multiply_rows(const Product& p, Index row, Index column, Index columns, PrefetchQueue& queue) {
  for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
    queue.fetch(std::min<Index>(p.depth * kLanes / 24, 32));  // about what memory delivers meanwhile
    multiply_block<Add, Rows, Vectors>(p, row, column);
  }
  if constexpr (Vectors > 1)
    if (column < columns) multiply_rows<Add, Rows, Vectors / 2>(p, row, column, columns, queue);
}

// `columns` is rounded up to whole vectors. Rows are shared evenly between blocks, because a block
// of one or two rows would wait on the latency of its own sums.
template <bool Add = false>
void multiply(const Product& p, Index rows, Index columns) {
  columns = round_up(columns, kLanes);
  PrefetchQueue& queue = PrefetchQueue::mine();
  for (int row = 0, blocks = ceil_div(rows, kBlockRows); blocks > 0; --blocks) {
    const int height = int(rows - row + blocks - 1) / blocks;
    unroll<kBlockRows>([&](auto i) INLINED {
      if (height == i + 1) multiply_rows<Add, i + 1>(p, row, 0, columns, queue);
    });
    row += height;
  }
}

// sums[i][j] += a[i] * b[j] lane by lane, summed along rows of `length` that are `pitch` apart.
// Adding up each sum's lanes would give a b^T, with neither operand transposed.
inline void add_inner_products(const float* a, Index a_rows, const float* b, Index b_rows, Index pitch,
                               Index length, float* sums) {
  constexpr int kA = kBlockRows * kBlockVectors > 12 ? 5 : 2, kB = 5;
  PrefetchQueue& queue = PrefetchQueue::mine();
  for (Index i = 0; i < a_rows; i += kA) {
    for (Index j = 0; j < b_rows; j += kB) {
      queue.fetch(16);
      const float *left[kA], *right[kB];  // a block past the last row repeats it
      unroll<kA>([&](auto m) INLINED { left[m] = a + std::min(i + m, a_rows - 1) * pitch; });
      unroll<kB>([&](auto n) INLINED { right[n] = b + std::min(j + n, b_rows - 1) * pitch; });
      Vec sum[kA * kB] = {};
      for (Index p = 0; p < length; p += kLanes) {
        Vec held[kA];
        unroll<kA>([&](auto m) INLINED { held[m] = load(left[m] + p); });
        unroll<kB>([&](auto n) INLINED {
          const Vec v = load(right[n] + p);
          unroll<kA>([&](auto m) INLINED { sum[m * kB + n] += held[m] * v; });
        });
      }
      unroll<kA * kB>([&](auto k) INLINED {
        if (i + k / kB >= a_rows || j + k % kB >= b_rows) return;
        float* to = sums + ((i + k / kB) * b_rows + j + k % kB) * kLanes;
        store(to, load(to) + sum[k]);
      });
    }
  }
}

}  // namespace stegfast
