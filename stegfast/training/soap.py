"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of the gradient's own covariance.

The front end's channels are strongly correlated, which slows a diagonal optimiser down. A
convolution's gradient is taken as (outputs, inputs, taps) with a small covariance for each axis.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import devices

# On a GPU a call costs more than its arithmetic, so weights of any shapes share a stack of up to this size.
STACK_VALUES = 2**22
DELAY = 2  # steps from asking a GPU for the covariances to using them, so that its queue never empties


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
        self._stacks: dict[int, tuple[list[int], list[_Stack]]] = {}  # by group, with their weights' ids

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stacks = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for number, group in enumerate(self.param_groups):
            weights = [weight for weight in group["params"] if weight.grad is not None]
            members, stacks = self._stacks.get(number, ([], []))
            if members != list(map(id, weights)):
                stacks = [_Stack(each, [self.state[w] for w in each]) for each in self._sorted(weights)]
                self._stacks[number] = list(map(id, weights)), stacks
            for stack in stacks:
                stack.step(group)

    def _sorted(self, weights: list[Tensor]) -> list[list[Tensor]]:
        """Into stacks."""
        stacks: dict[tuple[Any, ...], list[list[Tensor]]] = {}
        for weight in sorted(weights, key=Tensor.numel):
            shape = weight.shape if not devices.is_cuda(weight.device) else None
            alike = stacks.setdefault(
                (weight.device, weight.dtype, shape, self.state[weight].get("count")), []
            )
            if alike and (len(alike[-1]) + 1) * _sides([*alike[-1], weight]).max(0).prod() <= STACK_VALUES:
                alike[-1].append(weight)
            else:
                alike.append([weight])
        return [stack for alike in stacks.values() for stack in alike]


def _sides(weights: list[Tensor]) -> np.ndarray:
    return np.array([(*weight.shape[:2], weight.shape[2:].numel()) for weight in weights])


class _Stack:
    """Weights that take one update together, padded with zeros to (n, outputs, inputs, taps).

    Each weight's state becomes views of the stack's, so a checkpoint does not depend on the stacking.
    """

    def __init__(self, weights: list[Tensor], states: list[dict[str, Any]]) -> None:
        self.weights, self.states, self.sides = weights, states, _sides(weights)
        count, largest, like = len(weights), self.sides.max(0).tolist(), weights[0]
        self.work, self.mean, self.square = (like.new_zeros(count, *largest) for _ in range(3))
        self.covariances = [like.new_zeros(count, side, side) for side in largest]
        self.bases = [torch.diag_embed(like.new_ones(count, side)) for side in largest]
        self.parts: list[Tensor] = []  # each weight's own part of `work`
        self.fetched: dict[int, Callable[[], list[Tensor]]] = {}  # covariances, by the step that uses them
        for i, (weight, state, sides) in enumerate(zip(weights, states, self.sides.tolist(), strict=True)):
            own: Any = (i, *map(slice, sides))
            self.parts.append(self.work[own].view(weight.shape))
            state.setdefault("count", 0)
            for name in ("mean", "square"):
                state[name] = _holding(getattr(self, name)[own], state.get(name))
            for name in ("covariances", "bases"):
                axes = zip(getattr(self, name), sides, state.get(name, [None] * 3), strict=True)
                state[name] = [_holding(whole[i, :side, :side], old) for whole, side, old in axes]

    def step(self, group: dict[str, Any]) -> None:
        count, (first, second), grad = self.states[0]["count"] + 1, group["betas"], self.work
        for state in self.states:
            state["count"] = count
        torch._foreach_copy_(self.parts, [weight.grad for weight in self.weights])  # type: ignore[misc]
        for axis, covariance in enumerate(self.covariances, 1):
            rows = grad.movedim(axis, 1).flatten(2)
            covariance.baddbmm_(rows, rows.mT, beta=second, alpha=1 - second)
        self._refresh(count, group["refresh"])
        self.square.lerp_(_rotate(grad, self.bases).square_(), 1 - second)
        scale = self.square.sqrt().add_(1e-8 * (root := (1 - second**count) ** 0.5))
        step = _rotate(self.mean.lerp_(grad, 1 - first), self.bases).div_(scale)
        self.work.copy_(_rotate(step, [basis.mT for basis in self.bases]))
        torch._foreach_mul_(self.weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(self.weights, self.parts, alpha=group["lr"] * root / (1 - first**count))

    def _refresh(self, count: int, period: int) -> None:
        """The host decomposes, in float64. The delay is fixed, so that all processes keep equal weights."""
        if count % period == 0 or count.bit_count() == 1:  # often at first
            delay = DELAY if count > 1 and devices.is_cuda(self.work.device) else 0  # the first has no bases
            self.fetched[count + delay] = devices.fetch(self.covariances)
        if arrived := self.fetched.pop(count, None):
            for basis, covariances, sides in zip(self.bases, arrived(), self.sides.T, strict=True):
                basis.copy_(devices.send(_eigenvectors(covariances, sides), basis.device))


def _holding(view: Tensor, values: Tensor | None) -> Tensor:
    return view if values is None else view.copy_(values)


def _eigenvectors(covariances: Tensor, sides: np.ndarray) -> Tensor:
    """Of each matrix's corner of its own side, with zeros around them."""
    bases, exact = torch.zeros_like(covariances), covariances.double().nan_to_num()
    for side in set(sides.tolist()):
        corners = torch.from_numpy(sides == side), slice(side), slice(side)
        bases[corners] = torch.linalg.eigh(exact[corners])[1].to(bases.dtype)
    return bases


def _rotate(x: Tensor, bases: list[Tensor]) -> Tensor:
    """Multiplies along each axis in turn. Each product moves a weight's first axis to the end."""
    shape = x.shape
    for basis in bases:
        x = torch.bmm(x.view(*basis.shape[:2], -1).mT, basis)
    return x.view(shape)
