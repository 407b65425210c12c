"""What a network finds in one image, before any threshold."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..embedding import embed_one
from ..models import Detector, Reading

FLAT = 0.05  # an image is flat if a smaller share of its pixels differ from their neighbours
TRIAL = "s-uniward", 0.4
SAMPLE, PATCHES = 512, 4  # a larger image is tried on a mosaic of this side, of 4x4 patches


class Unjudgeable(Exception):
    """An image that can have no score. The message says why."""


class Evidence:
    """Scores uint8 (P, H, W) `planes`: one for a gray image, three for colour.

    The profile and the trials are those of the middle plane, which is green in a colour image.
    """

    def __init__(self, model: Detector, planes: Tensor, mapped: bool = False) -> None:
        try:
            model.check_size(*planes.shape[1:])
        except ValueError as error:
            raise Unjudgeable(str(error)) from None
        if all(map(_is_flat, planes)):
            raise Unjudgeable("it is nearly flat, with none of a photograph's texture")
        self.model, self.kind = model, "gray" if len(planes) == 1 else "colour"
        self.planes = planes
        readings = [self.read(plane, mapped) for plane in planes]
        self.plane, self._reading = planes[len(planes) // 2], readings[len(planes) // 2]
        assert self._reading.profile is not None
        self.profile = self._reading.profile
        self.map = np.mean([np.asarray(reading.map) for reading in readings], 0) if mapped else None

        odds = np.array([reading.odds for reading in readings])
        log_stego, log_cover = -np.logaddexp(0, -odds), -np.logaddexp(0, odds)
        self.plane_scores: list[float] = np.exp(log_stego).tolist()
        self.score = float(np.mean(self.plane_scores))
        # The log-odds of `score`, which stay apart where scores round to 0 or 1.
        self.odds = float(np.logaddexp.reduce(log_stego) - np.logaddexp.reduce(log_cover))

    def read(self, plane: Tensor, mapped: bool = False) -> Reading:
        return self.model.scan(plane[None], mapped)

    @cached_property
    def sample(self) -> Tensor:
        """What trials are made on, so that their cost is bounded."""
        return self.plane if self.plane.numel() <= SAMPLE**2 else mosaic(self.plane, SAMPLE)

    @cached_property
    def trial(self) -> Reading:
        """Of the sample, with more embedded."""
        return self.read(embed_one(self.sample, *TRIAL, seed=0))

    @property
    def response(self) -> float:
        """How far the trial embedding raises the log-odds."""
        return self.trial.odds - (self._reading if self.sample is self.plane else self.read(self.sample)).odds


def _is_flat(plane: Tensor) -> bool:
    pixels = plane.numpy()
    pairs = (pixels[1:], pixels[:-1]), (pixels[:, 1:], pixels[:, :-1])
    return any(np.count_nonzero(a != b) < FLAT * a.size for a, b in pairs)


def mosaic(plane: Tensor, most: int) -> Tensor:
    """Patches from all over a plane, joined to at most `most` pixels a side."""
    patch = most // PATCHES
    for axis, side in enumerate(plane.shape):
        if side > most:
            starts = [(2 * i + 1) * side // (2 * PATCHES) - patch // 2 for i in range(PATCHES)]
            plane = torch.cat([plane.narrow(axis, start, patch) for start in starts], axis)
    return plane
