// Everything that works a pixel at a time, in either direction: BatchNorm and its statistics,
// activations, sums and dropout.
//
// Any run of these is a Formula: a list of instructions for one accumulator. The accumulator is a
// block of vectors that stays in registers, so choosing each instruction costs next to nothing, and
// a whole formula reads its operands once and writes once.
#pragma once

#include <cmath>

#include "tensors.h"

namespace stegfast {

// A per-channel `(x - mean) * scale + bias`, as `x * scale + shift`.
struct Affine {
  Buffer mean, scale, shift;
};

// What a pool divides by if it leaves the padding out, as a factor for each row and each column.
struct EdgeFactors {
  std::vector<float> rows, columns;
};

// `v` is the accumulator and `u` the operand. In the last three, v is a gradient.
enum class Code {
  clear,              // v = 0
  load,               // v = u
  add,                // v += u
  save,               // saved[place] = v
  affine,             // v = v * scale + shift
  activate,           // v = f(v)
  scale,              // by a factor and a mask
  rescale_edges,      // by a factor for each pixel
  measure,            // sums v and v^2
  sum,                // sums v
  activate_backward,  // u is the activation's input, or its output if that tells the derivative
  affine_backward,    // sums v and v (u - mean), and scales v
  measure_backward,   // adds the affine map of u through which the statistics' gradient comes
};

struct Instruction {
  Code code;
  Reader rows{};  // the operand, or else
  int place = 0;  // a saved block
  Activation activation{};
  const Affine* affine = nullptr;
  float factor = 1;
  const Tensor* mask = nullptr;
  const EdgeFactors* edges = nullptr;
  double* totals = nullptr;  // (2, channels), which the sums are added to
};

using Formula = std::vector<Instruction>;

inline bool has_sums(const Formula& formula) {
  return std::any_of(formula.begin(), formula.end(), [](const Instruction& i) { return i.totals; });
}

template <int N, class F>
ALWAYS_INLINE void each(Vec (&v)[N], F f) {
  unroll<N>([&](auto i) INLINED { v[i] = f(v[i], i); });
}

template <int N>
ALWAYS_INLINE void map(const Affine& a, Index c, Vec (&v)[N]) {
  const Vec scale = load(a.scale + c), shift = load(a.shift + c);
  each(v, [&](Vec x, int) INLINED { return x * scale + shift; });
}

// All of these pass a NaN on.
template <int N>
ALWAYS_INLINE void activate(const Activation& a, Vec (&v)[N]) {
  const Vec slope = splat(a.slope), low = splat(a.low), high = splat(a.high);
  switch (a.kind) {
    case Activation::leaky: return each(v, [&](Vec x, int) INLINED { return x > 0.f ? x : x * slope; });
    case Activation::abs: return each(v, [&](Vec x, int) INLINED { return magnitude(x); });
    case Activation::clamp:
    case Activation::hardtanh: return each(v, [&](Vec x, int) INLINED { return lesser(high, greater(low, x)); });
    case Activation::tanh: return each(v, [&](Vec x, int) INLINED { return tanh(x); });
    case Activation::elu: return each(v, [&](Vec x, int) INLINED { return x < 0.f ? slope * exp_negative(x, 1) : x; });
  }
}

// At a kink, each does as torch's function of that name.
template <int N, class Operand>
ALWAYS_INLINE void activate_backward(const Activation& a, Vec (&v)[N], Operand u) {
  const Vec slope = splat(a.slope), low = splat(a.low), high = splat(a.high), zero = {};
  switch (a.kind) {
    case Activation::leaky: return each(v, [&](Vec g, int i) INLINED { return u(i) > 0.f ? g : g * slope; });
    case Activation::abs: return each(v, [&](Vec g, int i) INLINED { return u(i) > 0.f ? g : u(i) < 0.f ? -g : zero; });
    case Activation::clamp:
      return each(v, [&](Vec g, int i) INLINED { return u(i) >= low ? (u(i) <= high ? g : zero) : zero; });
    case Activation::hardtanh:
      return each(v, [&](Vec g, int i) INLINED { return u(i) <= low ? zero : u(i) >= high ? zero : g; });
    case Activation::tanh: return each(v, [&](Vec g, int i) INLINED { return g * (1.f - u(i) * u(i)); });
    case Activation::elu: return each(v, [&](Vec g, int i) INLINED { return u(i) > 0.f ? g : g * (u(i) + slope); });
  }
}

class Pointwise final : public Stage {
 public:
  Pointwise(const Shape& shape, const Formula& formula) : Stage(shape) {
    is_sink = has_sums(formula);
    int places = 0;
    for (const Instruction& i : formula) places += i.code == Code::save;
    saved_ = Buffer(places * kBlock * kLanes);
    for (const Instruction& i : formula) {
      require(!i.rows || i.rows->shape.channels == shape.channels, "an operand has the wrong number of channels");
      tasks_.push_back(
          {i, saved_ + i.place * kBlock * kLanes, kLanes, i.totals || i.mask ? Buffer::zeros(3 * pitch) : Buffer()});
    }
  }

 private:
  static constexpr int kBlock = 8, kAhead = 16;  // pixels

  static bool is_lent(const Reader& rows) {
    const auto* tensor = dynamic_cast<const TensorRows*>(rows.get());
    return tensor && tensor->lends();
  }

  struct Task : Instruction {
    float* operand;
    Index step;
    Buffer lanes;                   // a mask; or a row's two sums, and the pivot that `measure` takes them from
    bool streamed = is_lent(rows);  // from memory, so worth asking for early
  };

  Window open_inputs() override {
    for (Task& task : tasks_) {
      if (task.rows) task.rows.open(inside), task.step = task.rows->pitch;
      for (Index c = 0; task.mask && c < shape.channels; ++c) task.lanes[c] = task.factor * *task.mask->at(image, c);
    }
    return inside;
  }

  Index compute(Index y) override {
    for (Task& task : tasks_)
      if (task.rows) task.operand = const_cast<float*>(task.rows.at(y, inside.left));
    float* to = is_read() ? claim(y, inside.left) : nullptr;
    if (!is_sink || !owned.has_row(y)) return run(y, inside.left, inside.right, false, to), 1;
    run(y, inside.left, owned.left, false, to);
    run(y, owned.left, owned.right, true, to);
    run(y, owned.right, inside.right, false, to);
    for (Task& task : tasks_)
      if (task.totals) end_row(task);
    return 1;
  }

  __attribute__((noinline)) void run(Index y, Index x, Index end, bool counted, float* to) {
    for (; x + kBlock <= end; x += kBlock) run<kBlock>(y, x, counted, to);
    for (; x + 4 <= end; x += 4) run<4>(y, x, counted, to);
    for (; x < end; ++x) run<1>(y, x, counted, to);
  }

  template <int N>
  ALWAYS_INLINE void run(Index y, Index x, bool counted, float* to) {
    const Index column = x - inside.left, out_step = pitch;
    for (Index c = 0; c < out_step; c += kLanes) {
      Vec v[N] = {};
      for (const Task& t : tasks_) {
        const Index step = t.step;
        float* const from = t.operand + (t.rows ? column * step + c : 0);
        auto u = [=](int i) INLINED { return load(from + i * step); };
        if (t.streamed) unroll<N>([&](auto i) INLINED { __builtin_prefetch(from + (kAhead + i) * step); });
        auto add_sums = [&](auto first, auto second) INLINED {
          Vec sums[2] = {load(t.lanes + c), load(t.lanes + out_step + c)};
          unroll<N>([&](auto i) INLINED { sums[0] += first(i), sums[1] += second(i); });
          store(t.lanes + c, sums[0]), store(t.lanes + out_step + c, sums[1]);
        };
        switch (t.code) {
          case Code::clear: each(v, [](Vec, int) INLINED { return Vec{}; }); break;
          case Code::load: each(v, [&](Vec, int i) INLINED { return u(i); }); break;
          case Code::add: each(v, [&](Vec a, int i) INLINED { return a + u(i); }); break;
          case Code::save: unroll<N>([&](auto i) INLINED { store(from + i * kLanes, v[i]); }); break;
          case Code::activate: activate(t.activation, v); break;
          case Code::activate_backward: activate_backward(t.activation, v, u); break;
          case Code::affine: map(*t.affine, c, v); break;
          case Code::scale: {
            const Vec factor = t.mask ? load(t.lanes + c) : splat(t.factor);
            each(v, [&](Vec a, int) INLINED { return a * factor; });
            break;
          }
          case Code::rescale_edges:
            each(v, [&](Vec a, int i) INLINED { return a * (t.edges->rows[y] * t.edges->columns[x + i]); });
            break;
          case Code::measure: {  // from the row's first pixel, which keeps the variance accurate beside a large mean
            if (!counted) break;
            if (x == owned.left) store(t.lanes + 2 * out_step + c, v[0]);
            const Vec pivot = load(t.lanes + 2 * out_step + c);
            add_sums([&](int i) INLINED { return v[i] - pivot; },
                     [&](int i) INLINED { return (v[i] - pivot) * (v[i] - pivot); });
            break;
          }
          case Code::sum:
            if (counted) add_sums([&](int i) INLINED { return v[i]; }, [](int) INLINED { return -Vec{}; });
            break;
          case Code::affine_backward: {
            const Vec mean = load(t.affine->mean + c), scale = load(t.affine->scale + c);
            if (counted && t.totals)
              add_sums([&](int i) INLINED { return v[i]; }, [&](int i) INLINED { return v[i] * (u(i) - mean); });
            each(v, [&](Vec g, int) INLINED { return g * scale; });
            break;
          }
          case Code::measure_backward: {
            const Vec mean = load(t.affine->mean + c), scale = load(t.affine->scale + c),
                      shift = load(t.affine->shift + c);
            each(v, [&](Vec g, int i) INLINED { return g + ((u(i) - mean) * scale + shift); });
            break;
          }
          default: __builtin_unreachable();
        }
      }
      if (to) unroll<N>([&](auto i) INLINED { store(to + (column + i) * out_step + c, v[i]); });
    }
  }

  // Sums are float along a row, and double across rows.
  void end_row(Task& task) const {
    const Index channels = shape.channels;
    const double count = owned.width();
    const float *firsts = task.lanes, *seconds = firsts + pitch, *pivots = seconds + pitch;
    double* totals = task.totals;
    for (Index c = 0; c < channels; ++c) {
      const double first = firsts[c], pivot = pivots[c];
      totals[c] += first + count * pivot;
      totals[channels + c] += seconds[c] + pivot * (2 * first + count * pivot);
    }
    std::fill_n(+task.lanes, 2 * pitch, 0.f);
  }

  std::vector<Task> tasks_;
  Buffer saved_;
};

}  // namespace stegfast
