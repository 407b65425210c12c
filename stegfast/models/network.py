"""What all the detectors share."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import ConvStack, SpatialPyramidPool
from ..spec import autocast_dtype, check_rank


class Network(nn.Module):
    """`head(pool(features(x)))`: gray images on the 0..255 scale to (N, 2) logits, where 1 is stego.

    `init` draws the weights of convolutions and linear layers afresh, but for frozen ones.

    Attributes:
        name, options: the arguments of `create`.
        card: facts about the weights, which `save` and `load` carry along.
        min_size: the shortest side that it takes.
        fixed_size: if set, the only side that it takes.
    """

    def __init__(
        self,
        features: ConvStack,
        head: nn.Module,
        pool: nn.Module | None = None,
        init: Callable[[Tensor], Tensor] = nn.init.xavier_uniform_,
        fixed_size: int | None = None,
    ) -> None:
        super().__init__()
        self.features, self.pool, self.head = features, pool or SpatialPyramidPool((1,)), head
        self.min_size, self.fixed_size = fixed_size or 32, fixed_size
        self.name = ""
        self.options: dict[str, Any] = {}
        self.card: dict[str, Any] = {}
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear) and module.weight.requires_grad:
                init(module.weight)
                if module.bias is not None and module.bias.requires_grad:
                    nn.init.zeros_(module.bias)

    def check_size(self, height: int, width: int) -> None:
        side = self.min_size
        if self.fixed_size is not None and (height != side or width != side):
            raise ValueError(f"{self.name} takes only {side}x{side} images; got {height}x{width}")
        if height < side or width < side:
            raise ValueError(f"{self.name} takes images of at least {side}x{side}; got {height}x{width}")

    def forward(self, x: Tensor) -> Tensor:
        check_rank(x)
        if not torch.jit.is_tracing():
            if x.shape[-3] != 1:
                raise ValueError(f"{self.name} takes gray images, (N, 1, H, W); got shape {tuple(x.shape)}")
            self.check_size(x.shape[-2], x.shape[-1])
        batch = x if x.dim() == 4 else x[None]
        dtype = next(self.head.parameters()).dtype
        if dtype == torch.float64 or (dtype != torch.float32 and batch.dtype == torch.uint8):
            batch = batch.to(dtype)  # exact: both 16-bit types hold 0..255
        features = self.features(batch)
        if batch.is_cpu and (lowered := autocast_dtype(batch)):
            # The head is tiny, and a CPU without bfloat16 instructions would emulate them slowly.
            with torch.autocast("cpu", enabled=False):
                logits = self.head(self.pool(features.to(dtype))).to(lowered)
        else:
            logits = self.head(self.pool(features))
        return logits if x.dim() == 4 else logits[0]


def perceptron(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    """Linear layers through these widths, with the activation between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])
