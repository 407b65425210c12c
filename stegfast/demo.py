"""A first look: the shipped detector, the kernels' speed, and training on the package's photographs."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import accelerate, embed, filters
from .backends import choose_device
from .data.images import as_image, as_pixels, read_gray, write_gray
from .data.mixture import through_jpeg
from .detection import Finding, detect
from .layers import JointResiduals
from .training import evaluate, train
from .training.evaluation import Evaluation

PHOTOGRAPHS = Path(__file__).parent / "photographs"
SEEN, UNSEEN = ("astronaut", "brick", "cell", "coffee", "gravel"), ("camera", "clock_motion")
ALGORITHM, PAYLOAD, TILE = "lsb-matching", 1.0, 96


def tiles(name: str, side: int = TILE) -> Tensor:
    photograph = read_gray(PHOTOGRAPHS / f"{name}.png")
    return photograph.unfold(0, side, side).unfold(1, side, side).reshape(-1, 1, side, side)


def _adaptive(cover: Tensor, payload: float) -> Tensor:
    return embed(cover[None], "s-uniward", payload, seed=0)[0]


def _first_rows_replaced(cover: Tensor) -> Tensor:
    stego, rows = cover.clone(), len(cover) // 5
    stego[:rows] = embed(cover[None, :rows], "lsb-replacement", 1.0, seed=0)[0]
    return stego


def _once_jpeg(cover: Tensor) -> Tensor:
    return as_pixels(through_jpeg(as_image(cover), 85))


FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "clean": lambda cover: cover,
    "clean, once a JPEG": _once_jpeg,
    "a fifth of the rows replaced": _first_rows_replaced,
    "S-UNIWARD 0.4": lambda cover: _adaptive(cover, 0.4),
    "once a JPEG, S-UNIWARD 0.2": lambda cover: _adaptive(_once_jpeg(cover), 0.2),
}


def findings(folder: Path) -> dict[str, list[Finding]]:
    """What the shipped weights say of each photograph, at its own size, in each of the FORMS."""
    photographs = sorted(PHOTOGRAPHS.glob("*.png"))
    for (i, edit), path in product(enumerate(FORMS.values()), photographs):
        write_gray(edit(read_gray(path)), folder / str(i) / path.name)
    found = [replace(finding, path=Path(finding.path).stem) for finding in detect(folder)]
    return {form: found[i * len(photographs) :][: len(photographs)] for i, form in enumerate(FORMS)}


def plain_network() -> nn.Module:
    """A network in plain torch, after Yedroudj-Net."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.AvgPool2d(3, 2),
        ]

    front = nn.Conv2d(1, 30, 5, padding=2), nn.Hardtanh(-3, 3)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 2)
    return nn.Sequential(*front, *block(30, 32), *block(32, 64), *block(64, 128), *head)


def speeds() -> Iterator[tuple[str, float, float]]:
    """What ran on four 256x256 images, and its milliseconds with stegfast and in float32 torch."""
    device = choose_device(None)
    images = tiles("camera", 256).to(device, torch.float32)
    network = plain_network().to(device)
    networks = accelerate(copy.deepcopy(network)), network.to(memory_format=torch.channels_last)
    taps = torch.cat([filters.srm(), filters.dct()]).to(device)
    fronts = JointResiduals(minmax=False), lambda x: torch.conv2d(x, taps, padding=2).clamp_(-3, 3)

    def infer(model: nn.Module) -> None:
        with torch.no_grad():
            model.eval()(images)

    def learn(model: nn.Module) -> None:
        model.train()(images).sum().backward()

    rows: dict[str, Any] = {
        "accelerate, inference": (infer, networks),
        "accelerate, training": (learn, networks),
        "94 fixed filters": (lambda front: front(images), fronts),
    }
    for title, (call, contenders) in rows.items():
        ours, plain = (_milliseconds(partial(call, each), device) for each in contenders)
        yield title, ours, plain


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
