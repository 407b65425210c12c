"""The spatial rich model of Fridrich and Kodovský, and its variants."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..kernels import cpu
from . import reference, table
from .batches import Images, as_bytes, as_tensor, check_images, in_parts, on_kernels

MIN_SIZE = 8  # one run of four 5x5 residuals


def srm(x: Images) -> Tensor:
    """float32 (N, 34671): the SRM features of uint8 (N, 1, H, W) images, in the authors' order.

    >>> srm(torch.randint(256, (2, 1, 40, 50), dtype=torch.uint8)).shape
    torch.Size([2, 34671])
    """
    return _extract("srm", as_tensor(x), None, all_steps=True)


def srmq1(x: Images) -> Tensor:
    """float32 (N, 12753): SRM's submodels with the finest quantisation step."""
    return _extract("srmq1", as_tensor(x), None, all_steps=False)


def maxsrm(x: Images, probabilities: Images | Sequence[Images]) -> Tensor:
    """float32 (N, 34671): SRM, where each run counts as much as its likeliest pixel is likely to change.

    `probabilities` has the shape of `x`, or is the pair that `stegfast.change_probabilities` gives.
    """
    parts = probabilities if isinstance(probabilities, tuple | list) else [probabilities]
    x, maps = as_tensor(x), [as_tensor(part) for part in parts]  # type: ignore[arg-type]
    for each in maps:
        if each.shape != x.shape:
            raise ValueError(
                f"the probabilities are {tuple(each.shape)}, but the images are {tuple(x.shape)}"
            )
    weights = sum(maps[1:], maps[0]).to("cpu", torch.float32)
    if weights.numel() and not (weights.min() >= 0 and weights.max() < torch.inf):
        raise ValueError(
            f"probabilities must be finite and not negative; got {weights.min()} to {weights.max()}"
        )
    return _extract("maxsrm", x, weights, all_steps=True)


@cache
def slices(all_steps: bool) -> dict[str, slice]:
    submodels = table.submodels(all_steps)
    ends = list(accumulate((sum(h.size for h in parts) for parts in submodels.values()), initial=0))
    return dict(zip(submodels, map(slice, ends, ends[1:]), strict=True))


@cache
def _merging(all_steps: bool) -> tuple[Tensor, Tensor]:
    """The feature that each bin of each histogram adds to; and each histogram's sum in one direction."""
    histograms = table.histograms(all_steps)
    firsts = accumulate((h.size for h in histograms), initial=0)
    places = np.concatenate([first + h.merged for h, first in zip(histograms, firsts, strict=False)])
    return torch.from_numpy(places), torch.tensor([[1.0 if h.is_spam else 2.0] for h in histograms])


def _extract(name: str, x: Tensor, weights: Tensor | None, all_steps: bool) -> Tensor:
    check_images(x, name, MIN_SIZE)
    places, sums = _merging(all_steps)
    width = sum(h.size for h in table.histograms(all_steps))

    def extract(part: slice) -> Tensor:
        pixels, maps = (
            as_bytes(x[part].cpu(), name),
            None if weights is None else _never_all_zero(weights[part]),
        )
        if on_kernels():
            counts = cpu.cooccurrences(pixels, maps, table.passes(all_steps), len(sums))
        else:
            counts = reference.cooccurrences(pixels, maps, all_steps)
        bins = counts.mul_(sums / counts.sum(3, keepdim=True)).sum(1).flatten(1)
        return bins.new_zeros(len(bins), width).scatter_add_(1, places.expand_as(bins), bins)

    return in_parts(extract, len(x), width).to(x.device)


def _never_all_zero(weights: Tensor) -> Tensor:
    """Where no run would count, as in a flat image, all count alike."""
    empty = weights[..., 2:-2, 2:-2].amax((2, 3), keepdim=True) == 0
    return weights.masked_fill(empty, 1) if empty.any() else weights
