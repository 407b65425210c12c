"""Two networks in one weights file: one for gray images, and one for colour."""

from torch import Tensor

from ..spec import check_rank
from .detector import Detector, Reading


class Panel(Detector):
    """Gives each image to the member that takes its planes. The members share its card."""

    def __init__(self, gray: Detector, colour: Detector) -> None:
        super().__init__()
        self.gray, self.colour, self.min_size = gray, colour, gray.min_size

    def for_planes(self, planes: int) -> Detector:
        member = self.colour if planes == 3 else self.gray
        member.card = self.card
        return member

    def check_shape(self, planes: int, height: int, width: int) -> None:
        self.for_planes(planes).check_shape(planes, height, width)

    def forward(self, x: Tensor) -> Tensor:
        check_rank(x)
        return self.colour(x) if x.shape[-3] == 3 else self.gray(x)

    def _scan(self, pixels: Tensor, mapped: bool) -> Reading:
        return self.for_planes(len(pixels)).scan(pixels, mapped)
