"""How to train: each paper's own way, and a fast one. `progress` runs from 0 to 1 over the budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import backends, devices
from ..models import Detector
from ..spec import check_choice
from . import optimizers, sketches
from .optimizers import trained

# The stages below suit a CPU. A GPU would finish such a batch before Python had queued the next, so it
# gets one more for each 6 GB that it has: the larger GPUs are the faster ones.
BYTES_A_BATCH, MOST_BATCHES = 6 * 10**9, 16
CROP_SIDES = 48, 64, 96, 128, 192  # to try on a network that refuses smaller ones


def growth(device: torch.device) -> int:
    """How many times a batch grows on this device. Without the kernels it would take far more memory."""
    if not devices.is_cuda(device) or backends.obstacle(torch.empty(0, device=device), torch.float32):
        return 1
    return max(1, min(MOST_BATCHES, torch.cuda.mem_get_info(device)[1] // BYTES_A_BATCH))


def _never(progress: float) -> float:
    return 0.0


class Stage(NamedTuple):
    start: float  # in progress
    side: int | None  # of the crops; None for whole images
    pairs: int  # in a batch


@dataclass(frozen=True)
class Recipe:
    """How to train. docs/training.md says what each field does."""

    name: str
    optimizers: Callable[[nn.Module], Optimizer | Sequence[Optimizer]]
    stages: Sequence[Stage] = (Stage(0, None, 16),)
    rate: Callable[[float, int], float] = lambda progress, step: 1.0  # multiplies the learning rates
    loss: Callable[[Any, Tensor], Tensor] | None = None  # of the outputs and labels, in place of the model's
    boost: Callable[[float], float] = lambda progress: 1.0  # multiplies the change probabilities
    guide: Callable[[float], float] = _never  # weighs the task of `guide.Guide`
    rank: Callable[[float], float] = _never  # weighs that each stego outscore its own cover
    split: tuple[int, int, int] = (8, 1, 1)
    epochs: int | None = 100  # the budget if none is given
    validations: int = 10  # at most
    quick_start: bool = False  # adjust a built-in network's fresh weights
    dropout: bool = True  # of the built-in networks
    freeze: float = math.inf  # the progress from which BatchNorm keeps its statistics, as in eval mode
    settle: bool = False  # fit the BatchNorm statistics afresh before each validation
    refit: bool = False  # end by fitting a built-in network's last layer to whole images
    bfloat16: bool = False  # under autocast, where the device gains by it and the network suits it

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "stages", tuple(sorted((Stage(*s) for s in self.stages), key=lambda s: s[0]))
        )
        sound = all(pairs > 0 and (side is None or side > 0) for _, side, pairs in self.stages)
        if not (self.stages and self.stages[0].start == 0 and sound):
            raise ValueError(f"stages start at 0, and have sides and pairs over zero; got {self.stages}")
        if self.validations < 1:
            raise ValueError(f"a recipe needs at least one validation; got {self.validations}")

    def stage(self, progress: float) -> Stage:
        return [stage for stage in self.stages if stage.start <= progress][-1]

    def steps(self, pairs: float) -> int:
        """How many it takes to draw so many pairs."""
        ends = [*(min(1, stage.start) for stage in self.stages[1:]), 1]
        mean = sum((end - min(1, s.start)) * s.pairs for s, end in zip(self.stages, ends, strict=True))
        return math.ceil(round(pairs / mean, 6))

    def built(self, module: nn.Module) -> list[Optimizer]:
        if not trained(module):
            raise ValueError(f"{type(module).__name__} has no parameter that needs a gradient")
        made = self.optimizers(module)
        return [made] if isinstance(made, Optimizer) else list(made)

    def mark(self, module: nn.Module) -> str:
        """Its name, and for a recipe of one's own a digest of what it does."""
        if self is NAMED.get(self.name):
            return self.name
        settings = [(type(o).__name__, o.state_dict()["param_groups"]) for o in self.built(module)]
        curves = [
            [
                float(value)
                for value in (self.rate(p, int(8000 * p**3)), self.boost(p), self.guide(p), self.rank(p))
            ]
            for p in (i / 20 for i in range(20))
        ]
        return f"{self.name} {sketches.digest(settings, curves, vars(self))[:8]}"

    def fitted(self, model: Detector, planes: int, height: int, width: int) -> "Recipe":
        """With crops that the model takes, from images of this shape, and about as many pixels a batch."""

        def takes(side: int) -> bool:
            try:
                model.check_shape(planes, min(side, height), min(side, width))
            except ValueError:
                return False
            return True

        def fit(stage: Stage) -> Stage:
            if stage.side is None or takes(stage.side):
                return stage
            side = next((s for s in CROP_SIDES if s > stage.side and takes(s)), None)
            pixels = height * width if side is None else side**2
            return Stage(stage.start, side, max(2, stage.pairs * stage.side**2 // pixels))

        return replace(self, stages=tuple(map(fit, self.stages)))

    def batched(self, pairs: int) -> "Recipe":
        return replace(self, stages=[stage._replace(pairs=pairs) for stage in self.stages])

    def on(self, device: torch.device) -> "Recipe":
        """On a GPU a step is bound by its number of calls, and the two aids would add to them."""
        if not devices.is_cuda(device):
            return self
        return replace(self.grown(growth(device)), guide=_never, rank=_never)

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


def fading(weight: float, start: float, end: float) -> Callable[[float], float]:
    """Level until `start`, and zero from `end`."""
    return lambda progress: weight * min(1, max(0, (end - progress) / (end - start)))


# BatchNorm over a few pairs shows the network which image of each is the stego. That speeds up the
# start, but is gone in eval mode. So batches grow, and the statistics freeze for the last, large crops.
FAST = Recipe(
    "fast",
    optimizers.fast,
    (Stage(0, 32, 32), Stage(0.1, 48, 32), Stage(0.4, 64, 32), Stage(0.65, 64, 56), Stage(0.85, 128, 12)),
    quick_start=True,
    freeze=0.85,
    guide=fading(200, 0.1, 0.5),
    rank=fading(1, 0.4, 0.7),
    rate=lambda progress, step: min((step + 1) / 50, 1, (1 - progress) / 0.7),
    boost=lambda progress: 4 ** max(0, 1 - progress / 0.15),
    epochs=None,
    dropout=False,
    settle=True,
    refit=True,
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
    guide=fading(200, 0.03, 0.3),
    rank=fading(1, 0.2, 0.5),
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
    guide=_never,
    rank=_never,
    rate=lambda progress, step: 0.15 * min((step + 1) / 50, (1 - progress) / 0.8, 1),
)
WANG = Recipe(
    "wang",
    lambda model: torch.optim.Adadelta(trained(model), 0.4, rho=0.95, eps=1e-8),
    (Stage(0, None, 8),),
    rate=lambda progress, step: 0.95 ** (step // 2000),
)
CROIX = Recipe(
    "croix",
    lambda model: torch.optim.SGD(trained(model), 1e-3, momentum=0.95, weight_decay=2e-4),
    (Stage(0, None, 32),),
    split=(4, 1, 5),
)
SRNET = Recipe(
    "srnet",
    lambda model: [  # only the convolutions' weights decay
        torch.optim.Adamax(weights, 1e-3, weight_decay=2e-4 * decays)
        for decays in (True, False)
        if (weights := [p for p in trained(model) if (p.dim() == 4) == decays])
    ],
    rate=lambda progress, step: 1 if progress < 0.8 else 0.1,
)
SIASTEGNET = Recipe(
    "siastegnet",
    lambda model: torch.optim.Adamax(trained(model), 1e-3, weight_decay=1e-4),
    rate=lambda progress, step: 0.1 ** ((progress >= 0.6) + (progress >= 0.8)),
)
NAMED = {recipe.name: recipe for recipe in (FAST, LONG, TUNE, WANG, CROIX, SRNET, SIASTEGNET)}
# Only the Croix paper compares with these two.
_PAPERS = NAMED | {"zhu": CROIX, "gbras": CROIX}


def find(recipe: str | Recipe, model: str) -> Recipe:
    """For "paper": that of the model's own paper if it is here, and otherwise Wang-Net's."""
    if isinstance(recipe, Recipe):
        return recipe
    check_choice("recipe", recipe, (*NAMED, "paper"))
    return NAMED.get(recipe) or _PAPERS.get(model.partition("-")[0], WANG)
