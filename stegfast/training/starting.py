"""The network that a run begins with."""

import contextlib
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from .. import features, models
from ..data.sources import Source
from ..files import StrPath
from ..models import Detector
from ..models.catalogue import COLOUR_NAMES
from ..models.detector import modes_kept
from ..models.ensemble import Ensemble
from ..models.foreign import is_import_path
from ..models.storage import SHIPPED, contents, digest, fill, is_stock, load, resolve
from ..spec import check_choice
from . import sketches

Model = nn.Module | StrPath


@dataclass
class Start:
    detector: Detector
    fresh: bool = False  # built here by name, so its weights and planes are still open
    given: bool = False  # the caller's own, which is trained in place
    is_trained: bool = True  # and not drawn at random, as a given module is taken to be unless it has a card

    def __post_init__(self) -> None:
        if isinstance(self.detector, Ensemble) and not self.fresh:
            raise ValueError(f"an ensemble cannot be trained further; give the name {self.detector.name}")

    @classmethod
    def of(cls, model: Model | None, init: Model | None, trainable_filters: bool, source: Source) -> "Start":
        """From `train`'s arguments."""
        if model in features.NAMES and init is None:
            embedding = (
                {"algorithm": source.algorithm, "payload": source.payload} if model == "maxsrm" else {}
            )
            return cls(
                models.create(model, **embedding | _options(model, trainable_filters)),
                fresh=True,
                is_trained=False,
            )
        if isinstance(model, nn.Module) or is_import_path(model):
            if trainable_filters:
                raise ValueError("trainable_filters is for a Wang-Net by name; a module trains as it is")
            assert model is not None
            start = cls(
                detector := resolve(model), given=True, is_trained=init is not None or bool(detector.card)
            )
            if isinstance(init, nn.Module):
                earlier = resolve(init)
                fill(start.detector, earlier.module.state_dict(), earlier.card)
            elif init is not None:
                with modes_kept(detector):
                    load(init, into=detector.module)
            return start
        if model is not None and model not in (names := models.NAMES + features.NAMES):
            if model not in SHIPPED and not _is_path(model):
                check_choice("the model", str(model), (*names, "package.module:callable"))
            if init is not None:
                raise ValueError(f"the model {model} has weights of its own; give no others to start from")
            model, init = None, model
        if init is None:
            name = model or "wang"
            return cls(models.create(name, **_options(name, trainable_filters)), fresh=True, is_trained=False)
        earlier = resolve(copy.deepcopy(init) if isinstance(init, nn.Module) else init)
        if model not in (None, earlier.name, earlier.for_planes(1).name):
            raise ValueError(f"the starting weights are of a {earlier.name} network, not {model}")
        if not (options := _options(earlier.name, trainable_filters)):
            return cls(earlier, given=not is_stock(earlier))
        network = models.create(earlier.name, **earlier.options | options)
        network.load_state_dict(earlier.state_dict(), strict=False)  # filters that were fixed have no state
        network.card = earlier.card
        return cls(network)

    def came_from(self, weights: Path) -> bool:
        """Whether it is a module that this very run has trained, and which is now given to it again."""
        if not (self.given and weights.exists()):
            return False
        card = contents(weights)[1]
        return all(self.detector.card.get(key) == card[key] for key in ("steps", "validation"))

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """Leaves a given module on its own device and in its own modes, however the run ends."""
        if not self.given:
            yield
            return
        device = self.detector.device
        try:
            with modes_kept(self.detector):
                yield
        finally:
            self.detector.to(device)

    def digest(self) -> str | None:
        """Stands for the weights, unless they were drawn at random: a script draws others on each run."""
        return digest(self.detector) if self.is_trained else None

    def design(self) -> str | None:
        return sketches.digest(self.detector.module) if self.given else None

    def result(self, weights: Path) -> nn.Module:
        """The run's model. A given module gets its weights."""
        if not self.given:
            return load(weights)
        load(weights, into=self.detector.for_planes(contents(weights)[1].get("planes", 1)).module)
        return self.detector.module

    def network(self, planes: int) -> Detector:
        """For images of so many planes."""
        detector = self.detector
        if self.fresh and planes != detector.planes:
            if detector.name not in COLOUR_NAMES:
                raise ValueError(
                    f"the pairs are in colour, and {detector.name} takes only gray images; "
                    f"these take colour: {', '.join(COLOUR_NAMES)}"
                )
            return models.create(detector.name, **detector.options, planes=planes)
        return detector.for_planes(planes)


def _is_path(model: StrPath) -> bool:
    return not isinstance(model, str) or re.search(r"[./\\]", model) is not None


def _options(name: str, trainable_filters: bool) -> dict[str, Any]:
    if trainable_filters and not name.startswith("wang"):
        raise ValueError(f"only the Wang-Nets have optionally trainable filters; got {name!r}")
    return {"trainable": True} if trainable_filters else {}
