"""Recipes, the training loop, metrics and reports."""

from .evaluation import evaluate
from .experiments import reproduce
from .recipes import Recipe, Stage
from .workflow import train

__all__ = ["Recipe", "Stage", "evaluate", "reproduce", "train"]
