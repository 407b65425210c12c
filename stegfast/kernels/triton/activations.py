"""Chains of `steps.Activation`, unrolled at compile time. Each has torch's gradient at its kinks.

S is a `Settings`, and PART names one of its chains. `numbers` holds the arguments of `settings.split`.
"""

import triton
import triton.language as tl


@triton.jit
def chain(x, numbers, S: tl.constexpr, PART: tl.constexpr):
    for i in tl.static_range(S.length(PART)):
        x = _activate(x, numbers[S.argument(PART, i)], S.kind(PART, i))
    return x


@triton.jit
def chain_backward(grad, x, numbers, S: tl.constexpr, PART: tl.constexpr):
    """Slopes commute, so they are applied in the forward order, and no input has to be kept."""
    for i in tl.static_range(S.length(PART)):
        grad = _activate_backward(grad, x, numbers[S.argument(PART, i)], S.kind(PART, i))
        x = _activate(x, numbers[S.argument(PART, i)], S.kind(PART, i))
    return grad


@triton.jit
def _unpack(pair):
    """An activation's slope, or its two bounds."""
    low, high = pair.to(tl.int32), (pair.to(tl.int64) >> 32).to(tl.int32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def _activate(x, pair, KIND: tl.constexpr):
    first, second = _unpack(pair)
    if KIND == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif KIND == "leaky_relu":
        x = tl.where(x > 0, x, x * first)
    elif KIND == "abs":
        x = tl.abs(x)
    elif KIND == "tanh":
        grown = _expm1(2.0 * clamp(x, -10.0, 10.0))
        x = grown / (grown + 2.0)
    elif KIND == "elu":
        x = tl.where(x > 0, x, _expm1(tl.minimum(x, 0.0, tl.PropagateNan.ALL)) * first)
    elif KIND == "scale":
        x *= first
    else:
        tl.static_assert(KIND == "clamp" or KIND == "hardtanh")
        x = clamp(x, first, second)
    return x


@triton.jit
def _activate_backward(grad, x, pair, KIND: tl.constexpr):
    first, second = _unpack(pair)
    if KIND == "relu":
        grad = tl.where(x <= 0, 0.0, grad)
    elif KIND == "leaky_relu":
        grad = tl.where(x > 0, grad, grad * first)
    elif KIND == "abs":
        grad *= tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))
    elif KIND == "tanh":
        grad *= tanh_slope(x)
    elif KIND == "elu":
        grad = tl.where(x <= 0, grad * first * tl.exp(-tl.abs(x)), grad)
    elif KIND == "scale":
        grad *= first
    elif KIND == "clamp":
        grad = tl.where((x >= first) & (x <= second), grad, 0.0)
    else:
        grad = tl.where((x <= first) | (x >= second), 0.0, grad)
    return grad


@triton.jit
def clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def tanh_slope(x):
    decay = tl.exp(-2.0 * tl.abs(x))  # 1 - tanh² would cancel where it saturates
    return 4.0 * decay / ((1.0 + decay) * (1.0 + decay))


@triton.jit
def _expm1(x):
    """Near zero exp(x) - 1 cancels, and a BatchNorm would magnify the error. There it is a series."""
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1.0)
