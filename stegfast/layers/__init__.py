"""Thin modules over `stegfast.functional`."""

from .blocks import ConvBlock, ConvStack
from .plain import TLU, SpatialPyramidPool
from .residuals import FilterBank, JointResiduals, SRMResiduals

__all__ = [
    "TLU",
    "ConvBlock",
    "ConvStack",
    "FilterBank",
    "JointResiduals",
    "SRMResiduals",
    "SpatialPyramidPool",
]
