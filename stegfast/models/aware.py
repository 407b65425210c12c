"""The package's own network: a deeper Wang-Net that knows where an adaptive embedding would hide."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..embedding import change_probabilities
from ..layers import ConvBlock, ConvStack, JointResiduals
from ..layers.stack import Residual
from .network import Network, perceptron

EMBEDDING = "s-uniward", 0.4  # other adaptive algorithms choose much the same places
POWERS = 0, 0.5, 1  # of the change probabilities, each of which weighs one average of the last maps
WIDTH = 64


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
        super().__init__(features, perceptron(len(POWERS) * WIDTH, WIDTH, 2), planes=planes)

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
            return self.pool(features).repeat(1, len(POWERS))
        green = images.detach()[:, self.planes // 2, None]
        pixels = green if green.dtype == torch.uint8 else green.round().clamp_(0, 255).byte()
        plus, minus = change_probabilities(pixels, *EMBEDDING, strict=False)
        cells = F.avg_pool2d(plus.add_(minus), 8).to(features) + 1e-6
        weights = torch.cat([cells**power for power in POWERS], 1).flatten(2)
        return (F.normalize(weights, 1, 2) @ features.flatten(2).mT).flatten(1)
