"""Fused CPU and GPU kernels for CNN image steganalysis."""

__version__ = "0.1.0"

from . import features, filters, functional, models, reference
from .accelerate import accelerate, explain
from .backends import backend
from .embedding import change_probabilities, costs, embed
from .layers import TLU, ConvBlock, ConvStack, FilterBank, JointResiduals, SpatialPyramidPool, SRMResiduals
from .memory import reusing_memory
from .models.storage import load, save

__all__ = [
    "TLU",
    "ConvBlock",
    "ConvStack",
    "FilterBank",
    "JointResiduals",
    "SRMResiduals",
    "SpatialPyramidPool",
    "accelerate",
    "backend",
    "change_probabilities",
    "costs",
    "embed",
    "explain",
    "features",
    "filters",
    "functional",
    "load",
    "models",
    "reference",
    "reusing_memory",
    "save",
]
