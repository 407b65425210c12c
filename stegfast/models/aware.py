"""The package's own network: a deeper Wang-Net that knows where an adaptive embedding would hide."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..embedding import change_probabilities
from ..layers import ConvBlock, ConvStack, JointResiduals
from ..layers.stack import Residual
from .detector import Reading
from .network import Network

EMBEDDING = "s-uniward", 0.4  # other adaptive algorithms choose much the same places
POWERS = 0, 0.5, 1  # of the change probabilities, each of which weighs one average of the last maps
WIDTH = 64
# More pixels are more evidence, until what is peculiar to the image outweighs chance.
USUAL_CELLS, MOST_CELLS, GROWTH = 32**2, 64**2, 0.4  # of 8x8 pixels; and the power of their number


class Head(nn.Module):
    """From the averages, and last a factor for the image's size, to the logits and `Reading.adaptive`."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.last = nn.Linear(len(POWERS) * WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.hidden(x[:, :-1]).relu() * x[:, -1:])


class AwareNet(Network):
    """Where changes go depends on the whole image, which no convolution sees. So the last maps are averaged
    by the change probabilities, as well as evenly, and a small perceptron reads those averages."""

    def __init__(self, planes: int = 1) -> None:
        front = JointResiduals(dct=planes == 1, padding="reflect")
        block = partial(ConvBlock, threshold=3.0)

        def residual() -> nn.Module:
            closing = ConvBlock(32, 32, negative_slope=1.0)
            nn.init.zeros_(closing.get_parameter("norm.weight"))
            return Residual(block(32, 32), closing)

        features = ConvStack(
            *(front, block(planes * front.out_channels, 32), block(32, 32), residual()),
            *(block(32, 32, pool=True), residual(), block(32, 32, 5, pool=True), residual()),
            *(block(32, 32, 5, pool=True), block(32, 32, 5), block(32, WIDTH)),
        )
        super().__init__(features, Head(), planes=planes)

    def batch(self, x: Tensor) -> Tensor:
        """Red and blue become their differences from green, in which little of the content is left."""
        batch = super().batch(x)
        if self.planes == 1:
            return batch
        batch = batch.to(self._dtype(), copy=True)
        batch[:, ::2] -= batch[:, 1:2]
        return batch

    def averages(self, features: Tensor, images: Tensor | None) -> Tensor:
        if images is None:
            return F.pad(self.pool(features).repeat(1, len(POWERS)), (0, 1), value=1.0)
        green = images.detach()[:, self.planes // 2, None]
        pixels = green if green.dtype == torch.uint8 else green.round().clamp_(0, 255).byte()
        plus, minus = change_probabilities(pixels, *EMBEDDING, strict=False)
        cells = F.avg_pool2d(plus.add_(minus), 8).to(features) + 1e-6
        weights = torch.cat([cells**power for power in POWERS], 1).flatten(2)
        averages = (F.normalize(weights, 1, 2) @ features.flatten(2).mT).flatten(1)
        return F.pad(averages, (0, 1), value=(min(weights.shape[2], MOST_CELLS) / USUAL_CELLS) ** GROWTH)

    def classify(self, features: Tensor, images: Tensor | None) -> Tensor:
        return super().classify(features, images)[:, :2]

    def read(self, features: Tensor, image: Tensor) -> Reading:
        (answers,) = super().classify(features, image)
        return Reading(answers[:2].diff().item(), adaptive=answers[2].item())
