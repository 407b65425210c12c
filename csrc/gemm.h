// The one matrix product behind every dense kernel. Its operands are small and already in cache.
#pragma once

#include "simd.h"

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
void multiply_rows(const Product& p, Index row, Index column, Index columns) {
  for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes)
    multiply_block<Add, Rows, Vectors>(p, row, column);
  if constexpr (Vectors > 1)
    if (column < columns) multiply_rows<Add, Rows, Vectors / 2>(p, row, column, columns);
}

// `columns` is rounded up to whole vectors. Rows are shared evenly between blocks, because a block
// of one or two rows would wait on the latency of its own sums.
template <bool Add = false>
void multiply(const Product& p, Index rows, Index columns) {
  columns = round_up(columns, kLanes);
  for (int row = 0, blocks = ceil_div(rows, kBlockRows); blocks > 0; --blocks) {
    const int height = int(rows - row + blocks - 1) / blocks;
    unroll<kBlockRows>([&](auto i) INLINED {
      if (height == i + 1) multiply_rows<Add, i + 1>(p, row, 0, columns);
    });
    row += height;
  }
}

}  // namespace stegfast
