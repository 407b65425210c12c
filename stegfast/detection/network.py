"""What a detector finds in one image, before any threshold."""

from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from ..models import Detector
from ..models.detector import KINDS
from .pixels import mosaic, roughness
from .results import Map

FLAT = 0.05  # an image is flat if a smaller share of its pixels differ from their neighbours


class Unjudgeable(Exception):
    """An image that can have no score. The message says why."""


class Scores:
    """A detector's score of (P, H, W) `planes`. One for gray images scores each plane of a colour image.

    Attributes:
        kind: "gray", "colour" or "jpeg", each of which has limits of its own.
        pixels, reading: what the detector took and gave; by plane, those of green.
    """

    def __init__(self, model: Detector, planes: Tensor, mapped: bool = False) -> None:
        self.model, self.kind = model.for_planes(len(planes)), KINDS[len(planes)]
        parts = planes.split(1) if self.model.planes == 1 else (planes,)
        try:
            self.model.check_shape(*parts[0].shape)
        except ValueError as error:
            raise Unjudgeable(str(error)) from None
        if all(map(_is_flat, planes)):
            raise Unjudgeable("it is nearly flat, with none of a photograph's texture")
        readings = [self.model.scan(part, mapped) for part in parts]
        self.pixels, self.reading = parts[len(parts) // 2], readings[len(parts) // 2]
        maps = [reading.map for reading in readings if reading.map is not None]
        self.map = (lambda: Map(np.mean(maps, 0), "local log-odds of stego", 8.0)) if maps else None

        odds = np.array([reading.odds for reading in readings])
        log_stego, log_cover = -np.logaddexp(0, -odds), -np.logaddexp(0, odds)
        self.score = float(np.exp(log_stego).mean())
        self.plane_scores: list[float] | None = np.exp(log_stego).tolist() if len(parts) > 1 else None
        # The log-odds of `score`, which stay apart where scores round to 0 or 1.
        self.odds = float(np.logaddexp.reduce(log_stego) - np.logaddexp.reduce(log_cover))

    @classmethod
    def of_jpeg(cls, model: Detector, path: Path, steps: list[int], mapped: bool = False) -> Self:
        """A JPEG file's source is known by its quantisation table."""
        scores = cls(model, model.read_jpeg(path), mapped)
        scores.kind, scores.profile = "jpeg", np.array(steps, float)
        return scores

    @cached_property
    def profile(self) -> np.ndarray:
        """What tells sources apart: the detector's own profile, or else how large the residuals are."""
        if self.reading.profile is not None:
            return self.reading.profile
        sizes = roughness(mosaic(self.pixels.numpy(), 256))
        return np.sqrt(np.histogram(sizes, [0, 1, 2, 3, 5, 9, 17, 33, 511])[0] / sizes.size)


def _is_flat(plane: Tensor) -> bool:
    pixels = plane.numpy()
    pairs = (pixels[1:], pixels[:-1]), (pixels[:, 1:], pixels[:, :-1])
    return any(np.count_nonzero(a != b) < FLAT * a.size for a, b in pairs)
