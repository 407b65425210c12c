"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of the gradient's own covariance.

The front end's channels are strongly correlated, which slows a diagonal optimiser down. A
convolution's gradient is taken as (outputs, inputs, taps) with a small covariance for each axis.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Soap(torch.optim.Optimizer):
    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.01,
        refresh: int = 32,
    ) -> None:
        """`refresh` is the number of steps between eigendecompositions."""
        super().__init__(
            weights, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "refresh": refresh}
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    direction = _direction(weight.grad.flatten(2), self.state[weight], group)
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(direction.view(weight.shape), alpha=group["lr"])


def _direction(grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    if not state:
        state.update(count=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
        state["covariances"] = [grad.new_zeros(side, side) for side in grad.shape]
    count = state["count"] = state["count"] + 1
    first, second = group["betas"]
    for axis, covariance in enumerate(state["covariances"]):
        rows = grad.movedim(axis, 0).flatten(1)
        covariance.addmm_(rows, rows.T, beta=second, alpha=1 - second)
    if count % group["refresh"] == 0 or count.bit_count() == 1:  # often at first
        state["bases"] = [
            torch.linalg.eigh(c.double().nan_to_num())[1].to(grad.dtype) for c in state["covariances"]
        ]
    bases = state["bases"]
    state["square"].lerp_(_rotate(grad, bases).square_(), 1 - second)
    scale = (state["square"] / (1 - second**count)).sqrt_().add_(1e-8).mul_(1 - first**count)
    step = _rotate(state["mean"].lerp_(grad, 1 - first), bases).div_(scale)
    return _rotate(step, [basis.T for basis in bases])


def _rotate(x: Tensor, bases: list[Tensor]) -> Tensor:
    """Multiplies along each axis in turn. Each product moves the first axis to the end."""
    shape = x.shape
    for basis in bases:
        x = x.reshape(len(basis), -1).T @ basis
    return x.view(shape)
