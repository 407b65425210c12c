"""The detectors, by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .. import features
from ..spec import check_choice
from . import baselines
from .aware import AwareNet
from .croix import croix
from .detector import Detector
from .ensemble import Ensemble
from .panel import Panel
from .siastegnet import SiaStegNet
from .srnet import SRNet
from .wang import wang

_BUILDERS: dict[str, Callable[..., Detector]] = {
    "wang": wang,
    "wang-linear": partial(wang, dct=False, minmax=False),
    "wang-nonlinear": partial(wang, srm=False, dct=False),
    "wang-all-kernel": partial(wang, dct=False),
    "croix": croix,
    "croix-plain-conv": partial(croix, separable=False),
    "croix-relu": partial(croix, negative_slope=0.0),
    "croix-global-pool": partial(croix, levels=(1,)),
    "ye": baselines.ye,
    "xu": baselines.xu,
    "yedroudj": baselines.yedroudj,
    "zhu": baselines.zhu,
    "gbras": baselines.gbras,
    "srnet": SRNet,
    "siastegnet": SiaStegNet,
    "aware": AwareNet,
}
NAMES = tuple(_BUILDERS)
COLOUR_NAMES = tuple(name for name in NAMES if name.startswith(("wang", "croix", "aware", "srnet")))
BOTH = "+colour"  # after one of those: a gray and a colour network, as one model


def create(name: str, **options: Any) -> Detector:
    """A freshly initialised network.

    The Wang-Nets take `trainable=True`, to train their filters too. Those of COLOUR_NAMES take `planes=3`.

    >>> import torch
    >>> create("wang")(torch.zeros(3, 1, 32, 40, dtype=torch.uint8)).shape
    torch.Size([3, 2])
    """
    if name in features.NAMES:
        return Ensemble(name, **options)
    if (member := name.removesuffix(BOTH)) != name and member in COLOUR_NAMES:
        model: Detector = Panel(create(member, **options), create(member, **options, planes=3))
    else:
        check_choice("the model", name, NAMES)
        model = _BUILDERS[name](**options)
    model.name, model.options = name, options
    return model
