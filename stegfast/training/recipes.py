"""How to train: each paper's own way, and a fast one. `progress` runs from 0 to 1 over the budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .. import backends, devices
from ..layers import ConvBlock, FilterBank, JointResiduals
from ..models import Network
from ..spec import check_choice
from .soap import Soap

# The stages below suit a CPU. A GPU would finish such a batch before Python had queued the next, so it
# gets one more for each 6 GB that it has: the larger GPUs are the faster ones.
BYTES_A_BATCH, MOST_BATCHES = 6 * 10**9, 16


def growth(device: torch.device) -> int:
    """How many times a batch grows on this device. Without the kernels it would take far more memory."""
    if not devices.is_cuda(device) or backends.obstacle(torch.empty(0, device=device), torch.float32):
        return 1
    return max(1, min(MOST_BATCHES, torch.cuda.mem_get_info(device)[1] // BYTES_A_BATCH))


class Stage(NamedTuple):
    start: float  # in progress
    side: int | None  # of the crops; None for whole images
    pairs: int  # in a batch


@dataclass(frozen=True)
class Recipe:
    name: str
    optimizers: Callable[[nn.Module], list[Optimizer]]
    stages: tuple[Stage, ...]
    start: Callable[[Any], None] = lambda model: None  # adjusts fresh weights
    rate: Callable[[float, int], float] = lambda progress, step: 1.0  # multiplies the learning rates
    boost: Callable[[float], float] = lambda progress: 1.0  # multiplies the change probabilities
    split: tuple[int, int, int] = (8, 1, 1)
    epochs: int | None = 100  # the budget if none is given
    dropout: bool = True
    freeze: float = math.inf  # the progress from which BatchNorm keeps its statistics, as in eval mode
    settle: bool = False  # fit the BatchNorm statistics afresh before each validation
    bfloat16: bool = False  # under autocast, where the device gains by it

    def batch(self, progress: float, fixed_size: int | None) -> tuple[int | None, int]:
        """The crops' side and the number of pairs. A model of fixed size gets about as many pixels."""
        _, side, pairs = [stage for stage in self.stages if stage.start <= progress][-1]
        if fixed_size is None or side is None:
            return side, pairs
        return fixed_size, max(2, pairs * side**2 // fixed_size**2)

    def grown(self, factor: int) -> "Recipe":
        """With about `factor` times the pixels in each batch of crops: twice the side first, then more pairs.

        The papers' batches, of whole images, stay as they are.
        """

        def grow(stage: Stage) -> Stage:
            if stage.side is None:
                return stage
            side = min(2 * stage.side, 256) if factor >= 4 else stage.side
            return Stage(stage.start, side, factor * stage.pairs * stage.side**2 // side**2)

        return replace(self, stages=tuple(map(grow, self.stages)))


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def _fast_optimizers(model: nn.Module) -> list[Optimizer]:
    """SOAP for the convolutions. Trainable filters learn slowly, or they would drift off high-pass."""
    convolutions = {m.weight for m in model.modules() if isinstance(m, nn.Conv2d)}
    filters = {m.weight for m in model.modules() if isinstance(m, FilterBank | JointResiduals)}
    wide = {m.weight for m in model.modules() if isinstance(m, nn.Linear) and m.in_features > 128}
    parameters = _trained(model)

    def adam(chosen: set, rate: float) -> list[Optimizer]:
        members = [p for p in parameters if p in chosen]
        return [torch.optim.AdamW(members, rate, (0.9, 0.99), fused=True)] if members else []

    rest = set(parameters) - convolutions - filters - wide
    return [
        Soap([p for p in parameters if p in convolutions], 7e-3),
        *adam(rest, 7e-3),
        *adam(wide, 3e-4),
        *adam(filters, 1e-5),
    ]


@torch.no_grad()
def _shallow_start(model: Network) -> None:
    """Starts Croix-Net as a shallow network, which learns far sooner than eleven random layers.

    Each convolution begins near the identity, and the head sees only the pyramid's global average.
    """
    if not model.name.startswith("croix"):
        return
    for block in model.features:
        if isinstance(block, ConvBlock):
            for conv in filter(None, (block.depthwise, block.conv)):
                outputs, inputs, side, _ = conv.weight.shape
                channels = torch.arange(outputs)
                signs = torch.where(channels < conv.in_channels, 1.0, -1.0)  # new channels see the other half
                conv.weight.mul_(0.5)[channels, channels % inputs, side // 2, side // 2] += signs
    first = next(model.head.parameters())  # (512, cells * channels), with the global cell last
    if finer := first.shape[1] - outputs:
        first.mul_(4)[:, :finer] = 0


# BatchNorm over a few pairs shows the network which image of each is the stego. That speeds up the
# start, but is gone in eval mode. So batches grow, and the statistics freeze for the last, large crops.
FAST = Recipe(
    "fast",
    _fast_optimizers,
    (Stage(0, 48, 28), Stage(0.3, 64, 32), Stage(0.6, 64, 64), Stage(0.88, 128, 12)),
    start=_shallow_start,
    freeze=0.88,
    rate=lambda progress, step: min((step + 1) / 50, 1, (1 - progress) / 0.7),
    boost=lambda progress: 4 ** max(0, 1 - progress / 0.2),
    epochs=None,
    dropout=False,
    settle=True,
    bfloat16=True,
)
# For an hour or more: the easy start is over early, and the crops grow to nearly whole images.
LONG = replace(
    FAST,
    name="long",
    stages=(
        Stage(0, 48, 28),
        Stage(0.03, 64, 32),
        Stage(0.1, 64, 56),
        Stage(0.5, 96, 36),
        Stage(0.8, 128, 18),
        Stage(0.92, 224, 8),
    ),
    freeze=0.8,
    rate=lambda progress, step: 0.7 * min((step + 1) / 50, 1, (1 - progress) / 0.9),
    boost=lambda progress: 4 ** max(0, 1 - progress / 0.05),
)
# For trained weights: they learn on gently, exactly as they will be used.
TUNE = replace(
    FAST,
    name="tune",
    stages=(Stage(0, 128, 16), Stage(0.7, 224, 8)),
    freeze=0,
    settle=False,
    rate=lambda progress, step: 0.15 * min((step + 1) / 50, (1 - progress) / 0.8, 1),
)
WANG = Recipe(
    "wang",
    lambda model: [torch.optim.Adadelta(_trained(model), 0.4, rho=0.95, eps=1e-8)],
    (Stage(0, None, 8),),
    rate=lambda progress, step: 0.95 ** (step // 2000),
)
CROIX = Recipe(
    "croix",
    lambda model: [torch.optim.SGD(_trained(model), 1e-3, momentum=0.95, weight_decay=2e-4)],
    (Stage(0, None, 32),),
    split=(4, 1, 5),
)


def find(name: str, model: str) -> Recipe:
    """For "paper": Croix-Net's for it and the two baselines that only its paper has, else Wang-Net's."""
    paper = CROIX if model.startswith(("croix", "zhu", "gbras")) else WANG
    named = {"fast": FAST, "long": LONG, "tune": TUNE, "paper": paper, "wang": WANG, "croix": CROIX}
    check_choice("recipe", name, tuple(named))
    return named[name]
