"""Recipes, the training loop, metrics and reports."""

from .evaluation import evaluate
from .experiments import reproduce
from .workflow import train

__all__ = ["evaluate", "reproduce", "train"]
