"""What training, evaluation and detection need of a model."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.images import read_picture
from ..devices import without_tf32
from ..files import StrPath

KINDS = {1: "gray", 3: "colour"}  # of images, by their planes


class Reading(NamedTuple):
    """What a detector finds in one image. Not every detector can give more than the first."""

    odds: float  # log-odds of stego
    profile: np.ndarray | None = None  # the early layers' mean outputs, which tell sources apart
    map: np.ndarray | None = None  # each region's log-odds
    adaptive: float = 0.0  # log-odds that any changes are adaptive embedding, and not uniform noise


class Detector(nn.Module):
    """From (N, planes, H, W) images on the 0..255 scale to (N, 2) logits, where 1 is stego.

    Attributes:
        name, options: the arguments of `create`.
        card: facts about the weights, which `save` and `load` carry along.
        planes: 1 for gray images, or 3 for RGB.
        min_size: the shortest side that it takes.
        fixed_size: if set, the only side that it takes.
        suits_16_bits: whether it filters the content away before anything is rounded. If not, rounding
            to 16 bits would outweigh a change of ±1.
    """

    planes = 1
    min_size = 1
    fixed_size: int | None = None
    suits_16_bits = False

    def __init__(self) -> None:
        super().__init__()
        self.name = ""
        self.options: dict[str, Any] = {}
        self.card: dict[str, Any] = {}

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers(), [torch.empty(0)])).device

    @property
    def module(self) -> nn.Module:
        """What its user holds, and what a weights file stores."""
        return self

    def for_planes(self, planes: int) -> "Detector":
        """The part of it that serves such images."""
        return self

    def check_shape(self, planes: int, height: int, width: int) -> None:
        if planes != self.planes:
            raise ValueError(
                f"{self.name} takes {KINDS[self.planes]} images, (N, {self.planes}, H, W); "
                f"got {KINDS.get(planes, 'other')} ones, (N, {planes}, {height}, {width})"
            )
        side = self.fixed_size or self.min_size
        if self.fixed_size is not None and (height != side or width != side):
            raise ValueError(f"{self.name} takes only {side}x{side} images; got {height}x{width}")
        if height < side or width < side:
            raise ValueError(f"{self.name} takes images of at least {side}x{side}; got {height}x{width}")

    def check_size(self, height: int, width: int) -> None:
        self.check_shape(self.planes, height, width)

    @property
    def judges_jpeg(self) -> bool:
        return bool(self.card.get("jpeg"))

    def read_jpeg(self, path: StrPath) -> Tensor:
        """(1, H, W): what it takes of a JPEG file."""
        return read_picture(path).pixels[None]

    def scan(self, pixels: Tensor, mapped: bool = False) -> Reading:
        """Of one whole (planes, H, W) image, in eval mode. A map is made only if `mapped`."""
        with scoring(self):
            reading = self._scan(pixels, mapped)
        if not np.isfinite(reading.odds):
            raise ValueError("the model's score is not finite, so its weights are unusable")
        return reading

    def _scan(self, pixels: Tensor, mapped: bool) -> Reading:
        return Reading(self(pixels[None].to(self.device)).float().diff().item())

    def quick_start(self) -> None:
        """Adjusts fresh weights so that they learn in minutes, for the default recipe."""

    def outputs(self, images: Tensor) -> Any:
        """All that a loss may need."""
        return self(images)

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits_of(outputs), labels)


def logits_of(outputs: Any) -> Any:
    """A module may give more after its logits, and may leave them as 1x1 maps."""
    first = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
    return first.flatten(1) if isinstance(first, Tensor) and first.shape[2:] == (1, 1) else first


@contextlib.contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Puts each part back into its own mode, training or eval."""
    modes = {part: part.training for part in model.modules()}
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextlib.contextmanager
def scoring(model: nn.Module) -> Iterator[None]:
    """Eval mode, so that no score depends on another; no gradients; and float32 unrounded."""
    with modes_kept(model), torch.no_grad(), without_tf32:
        model.eval()
        yield
