"""A user's own module as a detector."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .. import failures
from ..accelerate.capture import captured, unwrapped
from ..accelerate.rewriting import rewrite
from .detector import KINDS, Detector, logits_of, scoring

# Capturing a network takes seconds, which the kernels win back over about this many pixels.
WORTH_CAPTURING = 2**22
LARGEST_TRIAL = 2**20  # pixels


def is_import_path(model: object) -> bool:
    return isinstance(model, str) and re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", model) is not None


def build(path: str) -> nn.Module:
    """What "package.module:callable" or "file.py:callable" gives. The working folder is searched too."""
    if not is_import_path(path):
        raise ValueError(f"a network of your own is named like package.module:callable; got {path!r}")
    place, _, name = path.rpartition(":")
    folder, place = os.path.split(place.removesuffix(".py"))
    sys.path[:0] = [new for new in map(os.path.abspath, dict.fromkeys((folder, ""))) if new not in sys.path]
    try:
        found = pkgutil.resolve_name(f"{place}:{name}")
        module = found if isinstance(found, nn.Module) else found()
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot build {path}: {error}") from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"{path} must give an nn.Module; it gave {type(module).__name__}")
    return module


def bare(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper and the data-parallel ones."""
    inner = unwrapped(getattr(model, "_orig_mod", model))
    return model if inner is model else bare(inner)


def as_detector(model: nn.Module) -> Detector:
    if not isinstance(model, nn.Module):
        called = ": call it to make one" if callable(model) else ""
        raise TypeError(f"a model is a name, a path or an nn.Module; got {type(model).__name__}{called}")
    return module if isinstance(module := bare(model), Detector) else Foreign(module)


class Foreign(Detector):
    """Feeds a module floats from 0 to 255, on the kernels once that pays. The module gains only a `card`.

    Nothing is assumed of its layers. What it takes is found by trying.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner, self.name = module, getattr(module, "original_name", type(module).__name__)
        if not isinstance(getattr(module, "card", self.card), dict):
            raise TypeError(f"{self.name} has an attribute `card`, a name that stegfast needs; rename it")
        self.card = vars(module).setdefault("card", self.card)
        self.training = module.training
        self._accepted: list[tuple[int, int, int]] = []
        self._pixels = 0

    @property
    def module(self) -> nn.Module:
        return self.inner

    @cached_property
    def planes(self) -> int:  # type: ignore[override]
        return self.card.get("planes") or next((p for p in KINDS if not self._refusal(p, 256, 256)), 1)

    @cached_property
    def _accelerated(self) -> Callable[..., Any]:
        return captured(rewrite)

    def check_shape(self, planes: int, height: int, width: int) -> None:
        if self.card.get("planes", planes) != planes:
            super().check_shape(planes, height, width)
        known = [(h, w) for p, h, w in self._accepted if p == planes]
        over_one = any(h <= height and w <= width for h, w in known)
        under_one = any(h >= height and w >= width for h, w in known)
        if not (over_one and under_one) and height * width <= LARGEST_TRIAL:
            if refusal := self._refusal(planes, height, width):
                raise refusal
            self._accepted.append((planes, height, width))

    def _refusal(self, *shape: int) -> ValueError | None:
        noise = torch.randint(120, 124, (2, *shape), generator=torch.Generator().manual_seed(0))
        try:
            with scoring(self):
                logits = logits_of(self._call(noise.to(self.device), accelerated=False)).float()
        except ValueError as error:
            return error
        if (logits >= 0).all() and torch.allclose(logits.sum(1).cpu(), torch.ones(2)):
            return ValueError(f"{self.name} gives probabilities; leave its last softmax out, to give logits")
        return None

    def outputs(self, images: Tensor) -> Any:
        self._pixels += WORTH_CAPTURING if torch.is_grad_enabled() else images.numel()  # training always pays
        return self._call(
            images, self._pixels >= WORTH_CAPTURING and not isinstance(self.inner, torch.jit.ScriptModule)
        )

    def _call(self, images: Tensor, accelerated: bool) -> Any:
        dtype = next((p.dtype for p in self.parameters() if p.is_floating_point()), torch.float32)
        x = images.to(dtype, memory_format=torch.contiguous_format)
        if accelerated:  # or each first change of a size would have it captured again
            x = x.view_as(x)
            torch._dynamo.maybe_mark_dynamic(x, [0, 2, 3])
        try:
            outputs = self._accelerated(self.inner, x) if accelerated else self.inner(x)
        except Exception as error:
            if failures.out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ValueError(f"{self.name} fails on images of shape {tuple(x.shape)}: {cause}") from error
        if len(x) == 1 and isinstance(outputs, Tensor) and outputs.shape == (2,):  # after a `squeeze`
            outputs = outputs[None]
        logits = logits_of(outputs)
        if not isinstance(logits, Tensor) or logits.shape != (len(x), 2):
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(
                f"{self.name} must give two logits for each image, ({len(x)}, 2) for shape "
                f"{tuple(x.shape)}; it gave {found}"
            )
        return outputs

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.outputs(images))
