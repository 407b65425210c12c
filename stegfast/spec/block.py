"""The arguments of `functional.conv_block`."""

import math
from typing import NamedTuple

from torch import Tensor

from .codec import record
from .steps import Activation


@record
class Pointwise(NamedTuple):
    """What follows a convolution: BatchNorm, `clamp(leaky_relu(x, slope), ±threshold)`, a 2x2 average."""

    slope: float = 1.0
    threshold: float = math.inf
    activation_first: bool = False  # before the BatchNorm
    pool: bool = False
    eps: float = 1e-5

    def activations(self) -> list[Activation]:
        ops = [] if self.slope == 1 else [Activation("leaky_relu" if self.slope else "relu", self.slope)]
        return (
            [*ops, Activation("clamp", low=-self.threshold, high=self.threshold)]
            if self.threshold < math.inf
            else ops
        )


class Block(NamedTuple):
    """Dropout, a size-keeping convolution and its Pointwise. Parts that are None are left out."""

    weight: Tensor | None
    bias: Tensor | None = None
    depthwise: Tensor | None = None  # (C, 1, k, k), before a 1x1 `weight`
    pointwise: Pointwise = Pointwise()
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batch_statistics: bool = False  # normalise by the batch, and update the running statistics
    momentum: float = 0.1
    dropout: float = 0.0  # of whole channels
