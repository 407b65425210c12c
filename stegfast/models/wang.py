"""Wang-Net (Wang et al., 2020)."""

from functools import partial

from torch import nn

from ..layers import ConvBlock, ConvStack, JointResiduals
from .network import Network, near_identity


class WangNet(Network):
    def quick_start(self) -> None:
        """Starts it as a shallow network: each convolution after the first begins near the identity."""
        near_identity(self.features[2:], 0.4)


def wang(
    srm: bool = True, dct: bool = True, minmax: bool = True, trainable: bool = False, planes: int = 1
) -> Network:
    front = JointResiduals(srm, dct, minmax, padding="reflect", trainable=trainable)
    block = partial(ConvBlock, threshold=3.0)  # BatchNorm, ReLU, TLU
    features = ConvStack(
        front,
        block(planes * front.out_channels, 32, 3),
        block(32, 32, 3),
        block(32, 32, 3, pool=True),
        block(32, 32, 5, pool=True),
        block(32, 32, 5, pool=True),
        block(32, 32, 5),
        block(32, 16, 3),
        block(16, 16, 3),
    )
    return WangNet(features, nn.Linear(16, 2), planes=planes)
