"""Image files, pairs of covers and stegos, and splits."""

from .dataset import PairDataset

__all__ = ["PairDataset"]
