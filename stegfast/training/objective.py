"""What a training step minimises."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import Detector, Network
from ..models.detector import logits_of
from .guide import Guide
from .recipes import Recipe


class Objective(nn.Module):
    """The model's own loss or the recipe's, and the recipe's aids to a quick start."""

    def __init__(self, model: Detector, recipe: Recipe, guide: Guide | None) -> None:
        super().__init__()
        self.model, self.recipe, self.guide = model, recipe, guide

    def forward(self, images: Tensor, progress: float) -> tuple[Tensor, Tensor]:
        """For n covers and then their n stegos: the loss, and the same with the aids."""
        labels = torch.arange(len(images), device=images.device) // (len(images) // 2)
        aids = []
        if self.guide is not None and (weight := self.recipe.guide(progress)) > 0:
            assert isinstance(self.model, Network)
            outputs, ratios = self.guide.outputs(self.model, images)
            aids.append(weight * self.guide.loss(ratios, images))
        else:
            outputs = self.model.outputs(images)
        if (weight := self.recipe.rank(progress)) > 0:
            covers, stegos = logits_of(outputs).float().diff().chunk(2)
            aids.append(weight * F.softplus(covers - stegos).mean())
        loss = (self.recipe.loss or self.model.loss)(outputs, labels)
        return loss, sum(aids, loss)
