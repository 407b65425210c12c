"""What each op is asked to do, in the one form that the reference and every kernel read."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import filters

ACTIVATIONS = (None, "tlu", "tanh")
IDENTITY, TLU, TANH = range(3)
PADDINGS = ("zeros", "reflect", "valid")
MAX_SUPPORT, MAX_MARGIN = 5, 4
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Bank(NamedTuple):
    """A front end. Given a weight, its rows are the filters: the 30 SRM ones first, if it has them."""

    srm: bool
    dct: bool
    minmax: bool
    distinct: bool  # the 25 distinct DCT channels in place of the 64
    normalize: bool
    channels: int  # for each plane; those past the last filter are zero
    activation: int
    threshold: float
    top: int
    bottom: int
    left: int
    right: int
    reflect: bool

    def output_shape(self, x: Tensor, weight: Tensor | None = None) -> tuple[int, int, int, int]:
        depth, rows, columns = (1, 5, 5) if weight is None else weight.shape[1:]
        images, planes, height, width = x.shape
        return (
            images,
            planes // depth * self.channels,
            height + self.top + self.bottom - rows + 1,
            width + self.left + self.right - columns + 1,
        )


class Pointwise(NamedTuple):
    """What follows a convolution: BatchNorm, `clamp(leaky_relu(x, slope), ±threshold)`, a 2x2 average."""

    slope: float = 1.0
    threshold: float = math.inf
    activation_first: bool = False  # before the BatchNorm
    pool: bool = False
    eps: float = 1e-5


class Block(NamedTuple):
    """Dropout, a size-keeping convolution and its Pointwise. Parts that are None are left out."""

    weight: Tensor | None
    bias: Tensor | None = None
    depthwise: Tensor | None = None  # (C, 1, 3, 3), before a 1x1 `weight`
    pointwise: Pointwise = Pointwise()
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batch_statistics: bool = False  # normalise by the batch, and update the running statistics
    momentum: float = 0.1
    dropout: float = 0.0  # of whole channels

    def tensors(self) -> list[Tensor]:
        return [t for t in (*self[:3], *self[4:8]) if t is not None]


class Link(NamedTuple):
    """One block's Pointwise and the next block's dropout and convolution.

    Kernels cut a network here, so that only raw convolution outputs are ever stored.
    """

    pointwise: Pointwise | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    keep: Tensor | None = None  # (N, C): dropout's multiplier
    depthwise: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None

    def output_shape(self, shape: Sequence[int]) -> tuple[int, int, int, int]:
        images, channels, height, width = shape
        if self.pointwise is not None and self.pointwise.pool:
            height, width = height // 2, width // 2
        return images, channels if self.weight is None else self.weight.shape[0], height, width


Settings = TypeVar("Settings", Bank, Pointwise)


def encode(settings: Bank | Pointwise | None) -> list[float]:
    """Settings as a torch op takes them."""
    return [] if settings is None else [float(value) for value in settings]


def decode(kind: type[Settings], numbers: Sequence[float]) -> Settings:
    return kind._make(map(operator.call, kind.__annotations__.values(), numbers))


def decode_optional(kind: type[Settings], numbers: Sequence[float]) -> Settings | None:
    return decode(kind, numbers) if numbers else None


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_threshold(threshold: float) -> None:
    if not (isinstance(threshold, int | float) and 0 < threshold < math.inf):
        raise ValueError(f"threshold must be a positive, finite number; got {threshold!r}")


def check_output(out_dtype: torch.dtype | None, memory_format: torch.memory_format) -> None:
    check_choice("out_dtype", out_dtype, (None, *FLOATS))
    check_choice("memory_format", memory_format, (torch.contiguous_format, torch.channels_last))


def _treatment(
    activation: str | None, threshold: float, padding: str, margins: Sequence[int]
) -> tuple[int, float, int, int, int, int, bool]:
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("padding", padding, PADDINGS)
    check_threshold(threshold)
    top, bottom, left, right = (0, 0, 0, 0) if padding == "valid" else margins
    return ACTIVATIONS.index(activation), threshold, top, bottom, left, right, padding == "reflect"


def joint_bank(
    srm: bool,
    dct: bool,
    minmax: bool,
    activation: str | None,
    threshold: float,
    padding: str,
    normalize: bool,
    weight: Tensor | None = None,
) -> Bank:
    srm, dct, minmax = bool(srm), bool(dct), bool(minmax)
    channels = filters.SRM_CHANNELS * srm + filters.DCT_CHANNELS * dct + filters.MINMAX_CHANNELS * minmax
    if not channels:
        raise ValueError("no channel is selected: srm=False, dct=False, minmax=False")
    if weight is not None:
        expected = (filters.SRM_CHANNELS * (srm or minmax) + filters.DCT_CHANNELS * dct, 1, 5, 5)
        if weight.shape != expected:
            raise ValueError(f"weight must have shape {expected}; got {tuple(weight.shape)}")
    treatment = _treatment(activation, threshold, padding, (2, 2, 2, 2))
    return Bank(srm, dct, minmax, False, bool(normalize), channels, *treatment)


def dense_bank(
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    threshold: float,
    padding: str,
    margins: Sequence[int] | None,
) -> Bank:
    shape = weight.shape
    if len(shape) != 4 or 0 in shape or shape[2] > MAX_SUPPORT or shape[3] > MAX_SUPPORT:
        raise ValueError(f"weight must be (K, C, h, w) with h and w from 1 to 5; got {tuple(shape)}")
    if weight.dtype not in FLOATS:
        raise TypeError(f"weight must be floating point; got {weight.dtype}")
    count, _, rows, columns = shape
    if bias is not None and bias.shape != (count,):
        raise ValueError(f"bias must have shape ({count},); got {tuple(bias.shape)}")
    if margins is None:
        margins = ((rows - 1) // 2, rows // 2, (columns - 1) // 2, columns // 2)
    elif len(margins) != 4 or min(margins) < 0 or max(margins) > MAX_MARGIN:
        raise ValueError(f"margins must be (top, bottom, left, right), each from 0 to 4; got {margins!r}")
    return Bank(True, False, False, False, False, count, *_treatment(activation, threshold, padding, margins))


def check_rank(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor; got {type(x).__name__}")
    if x.dim() not in (3, 4):
        raise ValueError(f"expected (N, C, H, W) or (C, H, W); got shape {tuple(x.shape)}")


def check_images(x: Tensor, bank: Bank, weight: Tensor | None = None) -> None:
    """`x` is (N, C, H, W)."""
    if x.dtype != torch.uint8 and x.dtype not in FLOATS:
        raise TypeError(f"images must be uint8 or floating point; got {x.dtype}")
    _, rows, columns = (1, 5, 5) if weight is None else weight.shape[1:]
    least_height = max(1, rows - bank.top - bank.bottom, bank.reflect * (max(bank.top, bank.bottom) + 1))
    least_width = max(1, columns - bank.left - bank.right, bank.reflect * (max(bank.left, bank.right) + 1))
    _, planes, height, width = x.shape
    if height < least_height or width < least_width or planes == 0:
        raise ValueError(
            f"with this padding, images need a channel and at least {least_height}x{least_width} pixels; "
            f"got {height}x{width}, in shape {tuple(x.shape)}"
        )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Like torch's own ops, these leave float64 alone."""
    device = "cpu" if x.is_cpu else x.device.type
    if device == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def apply_bank(
    run: Callable[[Tensor, Bank, Tensor | None, Tensor | None, torch.dtype, bool], Tensor],
    x: Tensor,
    bank: Bank,
    weight: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    memory_format: torch.memory_format,
    per_plane: bool = True,
) -> Tensor:
    """Checks a call and settles its output type, then hands a batch to `run`."""
    check_rank(x)
    check_output(out_dtype, memory_format)
    batch = x if x.dim() == 4 else x[None]
    check_images(batch, bank, weight)
    if weight is not None and not per_plane and batch.shape[1] != weight.shape[1]:
        raise ValueError(f"the filters take {weight.shape[1]} channel(s); got shape {tuple(x.shape)}")
    dtype = out_dtype or autocast_dtype(x) or (torch.float32 if x.dtype == torch.uint8 else x.dtype)
    out = run(batch, bank, weight, bias, dtype, memory_format == torch.channels_last)
    return out if x.dim() == 4 else out[0]
