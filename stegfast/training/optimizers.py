"""The default recipe's optimisers, for any network. A weight's kind is read from its shape and values."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..layers import FilterBank, JointResiduals
from .soap import Soap

RATE = 7e-3
UNNORMALIZED_RATE = 1e-3  # at RATE, most ReLUs of a network without normalisation die
WIDEST_SOAP = 256  # channels: beyond this, its rotations cost more than the step that they improve
_NORMS = nn.modules.batchnorm._NormBase | nn.GroupNorm | nn.LayerNorm


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def _is_high_pass(weight: Tensor) -> bool:
    """Whether this is a bank of filters on an image's planes, most of which ignore its brightness."""
    if weight.dim() != 4 or weight.shape[1] > 3 or weight[0, 0].numel() < 4 or weight.is_meta:
        return False
    drift = 0.02 if len(weight) > 3 else 1e-3  # a few random filters could pass by chance
    ignoring = weight.sum((1, 2, 3)).abs() < drift * weight.abs().sum((1, 2, 3))
    return bool(ignoring.float().mean() > 0.5)


def fast(model: nn.Module) -> list[Optimizer]:
    """SOAP for the convolutions. Trainable filters learn slowly, or they would drift off high-pass."""
    rate = RATE if any(isinstance(part, _NORMS) for part in model.modules()) else UNNORMALIZED_RATE
    banks = {part.weight for part in model.modules() if isinstance(part, FilterBank | JointResiduals)}
    rates = {"convolution": rate, "other": rate, "wide": 3e-4, "filters": 1e-5}
    groups: dict[str, list[Tensor]] = {kind: [] for kind in rates}
    for weight in trained(model):
        if weight in banks or _is_high_pass(weight):
            groups["filters"].append(weight)
        elif weight.dim() == 4:
            groups["convolution" if max(weight.shape) <= WIDEST_SOAP else "wide"].append(weight)
        else:
            groups["wide" if weight.dim() == 2 and weight.shape[1] > 128 else "other"].append(weight)
    return [
        Soap(weights, rate)
        if kind == "convolution"
        else torch.optim.AdamW(weights, rates[kind], (0.9, 0.99), fused=True)
        for kind, weights in groups.items()
        if weights
    ]
