"""What a front end is asked to do."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import filters
from .checks import autocast_dtype, check_choice, check_rank, check_threshold
from .codec import record

ACTIVATIONS = (None, "tlu", "tanh")
IDENTITY, TLU, TANH = range(3)
PADDINGS = ("zeros", "reflect", "valid")
MAX_SUPPORT, MAX_MARGIN = 5, 4
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Shape = tuple[int, int, int, int]  # images, channels, height, width


@record
class Padding(NamedTuple):
    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def around(self, height: int, width: int) -> tuple[int, int]:
        return height + self.top + self.bottom, width + self.left + self.right

    def for_torch(self) -> tuple[int, int, int, int]:
        """In the order that `F.pad` takes."""
        return self.left, self.right, self.top, self.bottom


@record
class Bank(NamedTuple):
    """A front end. Given a weight, its rows are the filters: the 30 SRM ones first, if it has them."""

    channels: int  # for each plane; those past the last filter are zero
    activation: int
    threshold: float
    margins: Padding
    reflect: bool
    linear: bool = True  # the responses to the SRM filters, or to a weight's first rows, are channels
    dct: bool = False
    minmax: bool = False
    distinct: bool = False  # the 25 distinct DCT channels in place of the 64
    normalize: bool = False

    def output_shape(self, shape: Sequence[int], weight: Tensor | None = None) -> Shape:
        depth, rows, columns = (1, 5, 5) if weight is None else weight.shape[1:]
        images, planes, height, width = shape
        height, width = self.margins.around(height, width)
        return images, planes // depth * self.channels, height - rows + 1, width - columns + 1


def check_output(out_dtype: torch.dtype | None, memory_format: torch.memory_format) -> None:
    check_choice("out_dtype", out_dtype, (None, *FLOATS))
    check_choice("memory_format", memory_format, (torch.contiguous_format, torch.channels_last))


def _bank(channels: int, activation: str | None, threshold: float, padding: str, margins: Padding) -> Bank:
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("padding", padding, PADDINGS)
    check_threshold(threshold)
    margins = Padding() if padding == "valid" else margins
    return Bank(channels, ACTIVATIONS.index(activation), threshold, margins, reflect=padding == "reflect")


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
    bank = _bank(channels, activation, threshold, padding, Padding(2, 2, 2, 2))
    return bank._replace(linear=srm, dct=dct, minmax=minmax, normalize=bool(normalize))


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
    return _bank(count, activation, threshold, padding, Padding(*margins))


def check_images(x: Tensor, bank: Bank, weight: Tensor | None, per_plane: bool) -> None:
    """The planes of `x` are filtered each on its own, or else together."""
    if x.dtype != torch.uint8 and x.dtype not in FLOATS:
        raise TypeError(f"images must be uint8 or floating point; got {x.dtype}")
    _, rows, columns = (1, 5, 5) if weight is None else weight.shape[1:]
    pad = bank.margins
    least_height = max(1, rows - pad.top - pad.bottom, bank.reflect * (max(pad.top, pad.bottom) + 1))
    least_width = max(1, columns - pad.left - pad.right, bank.reflect * (max(pad.left, pad.right) + 1))
    planes, height, width = x.shape[-3:]
    if height < least_height or width < least_width or planes == 0:
        raise ValueError(
            f"with this padding, images need a channel and at least {least_height}x{least_width} pixels; "
            f"got {height}x{width}, in shape {tuple(x.shape)}"
        )
    if weight is not None and not per_plane and planes != weight.shape[1]:
        raise ValueError(f"the filters take {weight.shape[1]} channel(s); got shape {tuple(x.shape)}")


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
    check_images(x, bank, weight, per_plane)
    dtype = out_dtype or autocast_dtype(x) or (torch.float32 if x.dtype == torch.uint8 else x.dtype)
    out = run(batch, bank, weight, bias, dtype, memory_format == torch.channels_last)
    return out if x.dim() == 4 else out[0]
