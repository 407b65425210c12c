"""Which parts of a network are in training mode, and the statistics of its BatchNorms."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from ..models import Detector


class Modes:
    """A part that the user has frozen stays in eval mode: one that they put there while the whole was
    training, and a BatchNorm none of whose parameters learn. A user's network keeps its dropout."""

    def __init__(self, model: Detector, dropout: bool) -> None:
        self.model, self.frozen = model, False
        self.dropout = dropout or model.module is not model
        parts = list(model.module.modules())
        named = dict(model.module.named_modules())
        if model.module.training:
            self.marked = [name for name, part in named.items() if not part.training]
        else:  # as training returns it, with the marks in its card
            self.marked = [name for name in model.card.get("frozen", ()) if name in named]
        self._resting = [
            part
            for part in parts
            if any(part is named[name] for name in self.marked)
            or (isinstance(part, _BatchNorm) and _is_frozen(part))
            or (isinstance(part, _DropoutNd) and not self.dropout)
        ]
        norms = [part for part in parts if isinstance(part, _BatchNorm) and part.track_running_stats]
        self._norms = [norm for norm in norms if norm not in self._resting]

    def train(self, frozen: bool) -> None:
        """If `frozen`, every BatchNorm keeps its statistics."""
        self.model.train()
        self.frozen = frozen
        for part in (*self._resting, *(self._norms if frozen else ())):
            part.training = False

    def settle(self, batches: Iterable[Tensor]) -> None:
        """Sets the statistics to their means over these batches. One momentum serves all of them, since
        each new one would have a user's network captured again."""
        if not self._norms:
            return
        momenta = {norm: norm.momentum for norm in self._norms}
        statistics = [t for norm in self._norms for t in norm.buffers(False) if t.is_floating_point()]
        means = [torch.zeros_like(each) for each in statistics]
        try:
            for norm in momenta:
                norm.momentum = 1.0
            for count, images in enumerate(batches, 1):
                self.model(images)
                torch._foreach_lerp_(means, statistics, 1 / count)
            torch._foreach_copy_(statistics, means)
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum


def _is_frozen(part: nn.Module) -> bool:
    learning = [weight.requires_grad for weight in part.parameters()]
    return bool(learning) and not any(learning)
