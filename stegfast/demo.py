"""A first look: the shipped detector, the kernels' speed, and training on the package's photographs."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from . import backend, embed, models
from .backends import choose_device
from .data.images import read_gray, write_gray
from .data.mixture import resized
from .detection import Finding, detect
from .layers import JointResiduals
from .training import evaluate, train
from .training.evaluation import Evaluation

PHOTOGRAPHS = Path(__file__).parent / "photographs"
SEEN, UNSEEN = ("astronaut", "brick", "cell", "coffee", "gravel"), ("camera", "clock_motion")
ALGORITHM, PAYLOAD, TILE = "lsb-matching", 1.0, 96
EXAMPLE, EXAMPLE_EMBEDDING = "brick", ("s-uniward", 0.4)


def tiles(name: str, side: int = TILE) -> Tensor:
    photograph = read_gray(PHOTOGRAPHS / f"{name}.png")
    return photograph.unfold(0, side, side).unfold(1, side, side).reshape(-1, 1, side, side)


def example() -> tuple[Tensor, Tensor]:
    """A 256x256 cover that the shipped weights have not seen, and its stego."""
    cover = resized(read_gray(PHOTOGRAPHS / f"{EXAMPLE}.png"), 256)
    return cover, embed(cover[None], *EXAMPLE_EMBEDDING, seed=0)[0]


def findings(folder: Path) -> Iterator[Finding]:
    """What the shipped weights say of the `example`."""
    for name, pixels in zip(("cover", "stego"), example(), strict=True):
        write_gray(pixels, folder / f"{name}.png")
    return (replace(finding, path=Path(finding.path).name) for finding in detect(folder))


@torch.no_grad()
def speeds() -> Iterator[tuple[str, float, float]]:
    """What ran on four 256x256 stegos, and its milliseconds on the kernels and in plain torch."""
    device = choose_device(None)
    images = embed(tiles("camera", 256), ALGORITHM, PAYLOAD).to(device)
    modules = {"104-channel front end": JointResiduals()}
    modules |= {f"{name} inference": models.create(name).eval() for name in ("wang", "croix")}  # type: ignore[misc]
    for title, module in modules.items():
        call = partial(module.to(device), images)
        with backend("reference"):
            plain = _milliseconds(call, device)
        yield title, _milliseconds(call, device), plain


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def accuracies(folder: Path, minutes: float) -> Iterator[tuple[str, Evaluation]]:
    """Trains each network on tiles of the SEEN photographs, and tests it on tiles of the UNSEEN.

    Five photographs have only five levels of noise, so training also gets them at lower contrasts.
    """
    for part, names, divisors in (("seen", SEEN, (1, 2, 3, 5)), ("unseen", UNSEEN, (1,))):
        for name, divisor in product(names, divisors):
            for i, tile in enumerate(tiles(name) // divisor + (128 - 128 // divisor)):
                write_gray(tile[0], folder / part / f"{name}-{divisor}-{i}.png")
    for name in ("wang", "croix"):
        model = train(
            folder / "seen",
            folder / name,
            name,
            algorithm=ALGORITHM,
            payload=PAYLOAD,
            minutes=minutes,
            split=(9, 1, 0),
        )
        yield name, evaluate(model, folder / "unseen", algorithm=ALGORITHM, payload=PAYLOAD)
