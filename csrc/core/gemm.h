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

struct Term {
  const float *a, *b;
  Index depth;  // columns of a, rows of b
};

// c (+)= the sum of a b over the terms. Elements of a are broadcast, so it may have any strides;
// rows of b and c are runs of whole vectors.
struct Product {
  const Term* terms;
  Index count;
  Index a_row, a_column, b_row;
  float* c;
  Index c_row;
  const float* bias = nullptr;  // if given, added to each row
};

template <bool Add, int Rows, int Vectors>
ALWAYS_INLINE void multiply_block(const Product& p, Index row, Index column) {
  Vec sum[Rows][Vectors];
  unroll<Vectors>([&](auto j) INLINED {
    const Vec start = p.bias ? load(p.bias + column + j * kLanes) : Vec{};
    unroll<Rows>([&](auto i) INLINED { sum[i][j] = start; });
  });
  const Index a_row = p.a_row, a_column = p.a_column, b_row = p.b_row, c_row = p.c_row;
  for (const Term *term = p.terms, *end = term + p.count; term != end; ++term) {
    const float *a = term->a + row * a_row, *b = term->b + column;
    Index left = term->depth;
    do {
      Vec right[Vectors];
      unroll<Vectors>([&](auto j) INLINED { right[j] = load(b + j * kLanes); });
      unroll<Rows>([&](auto i) INLINED {
        const Vec factor = splat(a[i * a_row]);
        unroll<Vectors>([&](auto j) INLINED { sum[i][j] += factor * right[j]; });
      });
      a += a_column, b += b_row;
    } while (--left);
  }
  float* c = p.c + row * c_row + column;
  unroll<Rows * Vectors>([&](auto k) INLINED {
    float* to = c + k / Vectors * c_row + k % Vectors * kLanes;
    store(to, Add ? load(to) + sum[k / Vectors][k % Vectors] : sum[k / Vectors][k % Vectors]);
  });
}

template <bool Add, int Rows, int Vectors = kBlockVectors>
__attribute__((noinline)) void multiply_rows(const Product product, Index first, Index end, Index column,
                                             Index columns) {
  PrefetchQueue& queue = PrefetchQueue::mine();
  // About what memory delivers while a block is computed.
  const Index lines =
      product.count ? std::min<Index>(product.count * product.terms->depth * kLanes * Vectors / 48, 32) : 0;
  for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes)
    for (Index row = first; row < end; row += Rows)
      queue.fetch(lines), multiply_block<Add, Rows, Vectors>(product, row, column);
  if constexpr (Vectors > 1)
    if (column < columns) multiply_rows<Add, Rows, Vectors / 2>(product, first, end, column, columns);
}

// `columns` is rounded up to whole vectors. Rows are shared evenly between blocks, because a block
// of one or two rows would wait on the latency of its own sums.
template <bool Add = false>
void multiply(const Product& p, Index rows, Index columns) {
  columns = round_up(columns, kLanes);
  const int blocks = ceil_div(rows, kBlockRows), height = int(rows) / blocks,
            taller = int(rows) % blocks * (height + 1);
  unroll<kBlockRows>([&](auto i) INLINED {
    if (height == i && taller) multiply_rows<Add, i + 1>(p, 0, taller, 0, columns);
    if (height == i + 1) multiply_rows<Add, i + 1>(p, taller, rows, 0, columns);
  });
}

// sums[i][j] += a[i] * b[j] lane by lane, summed along rows of `length` that are `pitch` apart.
// Adding up each sum's lanes would give a b^T, with neither operand transposed.
inline void add_inner_products(const float* a, Index a_rows, const float* b, Index b_rows, Index pitch, Index length,
                               float* sums) {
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
