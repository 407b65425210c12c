"""What the built-in networks share."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from ..layers import ConvBlock, ConvStack, SpatialPyramidPool
from ..layers.hooks import is_intercepted
from ..spec import autocast_dtype, check_rank
from .detector import KINDS, Detector, Reading
from .tiling import tiled

MAP_SIDE = 96  # regions, at most


class Network(Detector):
    """`head(pool(features(x)))`.

    `init` draws the weights of convolutions and linear layers afresh, but for frozen ones.
    """

    min_size = 32
    suits_16_bits = True

    def __init__(
        self,
        features: ConvStack,
        head: nn.Module,
        pool: nn.Module | None = None,
        init: Callable[[Tensor], Tensor] = nn.init.xavier_uniform_,
        fixed_size: int | None = None,
        planes: int = 1,
    ) -> None:
        super().__init__()
        if planes not in KINDS:
            raise ValueError(f"planes must be 1, for gray, or 3, for colour; got {planes!r}")
        self.features, self.pool, self.head = features, pool or SpatialPyramidPool((1,)), head
        self.min_size, self.fixed_size, self.planes = fixed_size or self.min_size, fixed_size, planes
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear) and module.weight.requires_grad:
                init(module.weight)
                if module.bias is not None and module.bias.requires_grad:
                    nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> Tensor:
        batch = self.batch(x)
        logits = self.classify(self.features(batch), batch)
        return logits if x.dim() == 4 else logits[0]

    def is_plain(self) -> bool:
        """Whether its forward pass is the one above, so that its parts may be called in its place."""
        overridden = type(self).forward is not Network.forward or type(self.features) is not ConvStack
        return not (overridden or is_intercepted(self) or is_intercepted(self.features))

    def batch(self, x: Tensor) -> Tensor:
        """What `features` takes."""
        check_rank(x)
        if not torch.jit.is_tracing():
            self.check_shape(x.shape[-3], x.shape[-2], x.shape[-1])
        batch, dtype = x if x.dim() == 4 else x[None], self._dtype()
        if dtype == torch.float64 or (dtype != torch.float32 and batch.dtype == torch.uint8):
            return batch.to(dtype)  # exact: both 16-bit types hold 0..255
        return batch

    def _dtype(self) -> torch.dtype:
        return next(self.head.parameters()).dtype

    def averages(self, features: Tensor, images: Tensor | None) -> Tensor:
        """What `head` takes. There are no `images` if the features are those of single regions."""
        return self.pool(features)

    def classify(self, features: Tensor, images: Tensor | None) -> Tensor:
        if features.is_cpu and (lowered := autocast_dtype(features)):
            # The head is tiny, and a CPU without bfloat16 instructions would emulate them slowly.
            with torch.autocast("cpu", enabled=False):
                return self.head(self.averages(features.to(self._dtype()), images)).to(lowered)
        return self.head(self.averages(features, images))

    def read(self, features: Tensor, image: Tensor) -> Reading:
        """What the head finds in a batch of one."""
        return Reading(self.classify(features, image).diff().item())

    def _scan(self, pixels: Tensor, mapped: bool) -> Reading:
        """Only the layers up to the last pooling are tiled: the later ones' maps are small."""
        pooling = [i for i, layer in enumerate(self.features) if any(map(_pools, layer.modules()))]
        if not (pooling and self.is_plain()):
            return super()._scan(pixels, mapped)
        early, late = self.features[: pooling[-1] + 1], self.features[pooling[-1] + 1 :]
        self.check_shape(*pixels.shape)
        middle = tiled(early, pixels, self.device, self.batch)
        features, profile = late(middle), middle[0].float().mean((1, 2)).cpu().numpy()
        local = self._local_odds(features) if mapped and not self.fixed_size else None
        return self.read(features, pixels[None])._replace(profile=profile, map=local)

    def _local_odds(self, features: Tensor) -> np.ndarray:
        """The log-odds that each region would give if the whole image were like it."""
        step = max(1, max(features.shape[2:]) / MAP_SIDE)
        height, width = (max(1, round(side / step)) for side in features.shape[2:])
        regions = nn.functional.adaptive_avg_pool2d(features, (height, width))[0].flatten(1).T
        return self.classify(regions[..., None, None], None).diff().view(height, width).float().cpu().numpy()


def _pools(layer: nn.Module) -> bool:
    return isinstance(layer, nn.AvgPool2d) or (isinstance(layer, ConvBlock) and layer.pool)


@torch.no_grad()
def near_identity(layers: nn.Module, noise: float) -> None:
    """Makes each convolution pass its input on, plus this share of its present weights."""
    for conv in layers.modules():
        if isinstance(conv, nn.Conv2d):
            outputs, inputs, side, _ = conv.weight.shape
            channels, centre = torch.arange(outputs), side // 2
            signs = torch.where(channels < conv.in_channels, 1.0, -1.0)  # new channels see the other half
            conv.weight.mul_(noise)[channels, channels % inputs, centre, centre] += signs.to(conv.weight)


def perceptron(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    """Linear layers through these widths, with the activation between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])
