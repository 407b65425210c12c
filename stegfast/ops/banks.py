"""Sends a bank of given filters to the kernel that suits its shape."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backends, reference
from ..plan.cpu import bank_kernel
from ..spec import Bank, Padding, Tape
from .programs import run
from .residuals import residuals


def filter_given(
    x: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    """`reference.residuals`, for filters that take all of the image's planes together."""
    assert weight is not None
    on_cpu = weight.shape[1] > 1 and backends.resolve(x, dtype) == "cpu"  # one plane needs no choice
    kernel = bank_kernel(bank, weight.shape, forced=backends.choice.name != "auto") if on_cpu else "front"
    if kernel != "sweep":
        return (residuals if kernel == "front" else reference.residuals)(
            x, bank, weight, bias, dtype, channels_last
        )
    if bank.reflect:
        x, bank = (
            F.pad(x, bank.margins.for_torch(), "reflect"),
            bank._replace(margins=Padding(), reflect=False),
        )
    tape = Tape(x)
    return tape.play(run, tape.front(bank, weight, bias, per_plane=False), not channels_last, dtype)
