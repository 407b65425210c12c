"""The feature sets by name, for the commands and for trained ensembles."""

from dataclasses import dataclass

from torch import Tensor

from ..data.images import read_picture
from ..data.sources import naming
from ..embedding import change_probabilities, check_payload
from ..files import StrPath
from ..spec import check_choice
from . import jpeg_domain, spatial
from .batches import as_bytes

NAMES = ("srm", "srmq1", "maxsrm", "dctr")


def submodels(name: str) -> dict[str, slice]:
    """Where each submodel lies among the features, in the authors' order. DCTR has one for each DCT basis.

    >>> submodels("srm")["s1_minmax34h_q1"]
    slice(325, 650, None)
    """
    check_choice("the features", name, NAMES)
    return dict(jpeg_domain.SLICES if name == "dctr" else spatial.slices(all_steps=name != "srmq1"))


@dataclass(frozen=True)
class Extractor:
    """A feature set with its settings: an `algorithm` and `payload` for maxSRM, a JPEG `quality` for DCTR."""

    name: str
    algorithm: str | None = None
    payload: float | None = None
    quality: float | None = None

    def __post_init__(self) -> None:
        check_choice("the features", self.name, NAMES)
        if self.name == "maxsrm":
            if self.algorithm is None or self.payload is None:
                raise ValueError(
                    "maxsrm weighs pixels by their chance of change: give an algorithm and a payload"
                )
            check_payload(self.algorithm, self.payload)
        elif (self.algorithm, self.payload) != (None, None):
            raise ValueError(f"only maxsrm takes an algorithm and a payload; got {self.name}")
        if self.name != "dctr" and self.quality is not None:
            raise ValueError(f"only dctr takes a quality; got {self.name}")
        jpeg_domain.check_quality(self.quality)

    @property
    def width(self) -> int:
        return max(span.stop for span in submodels(self.name).values())

    @property
    def min_size(self) -> int:
        return (jpeg_domain if self.name == "dctr" else spatial).MIN_SIZE

    def __call__(self, x: Tensor) -> Tensor:
        """From (N, 1, H, W) images on the 0..255 scale to float32 (N, width)."""
        if self.name == "dctr":
            return jpeg_domain.dctr(x.double() - 128, self.quality)
        if self.algorithm is not None and self.payload is not None:
            x = as_bytes(x, self.name)
            return spatial.maxsrm(x, change_probabilities(x, self.algorithm, self.payload, strict=False))
        return spatial.srm(x) if self.name == "srm" else spatial.srmq1(x)

    def of_file(self, path: StrPath) -> Tensor:
        """(1, width). DCTR takes a lossless file only if it has a quality."""
        if self.name == "dctr" and self.quality is None:
            return jpeg_domain.dctr(path)
        picture = read_picture(path)
        if self.name == "dctr" and picture.jpeg:
            return jpeg_domain.dctr(path, self.quality)
        with naming(path):
            if picture.pixels.dim() == 3:
                raise ValueError(f"it is a colour image, and {self.name} takes gray ones")
            return self(picture.pixels[None, None])
