"""Thin modules over `stegfast.functional`."""

from .blocks import ConvBlock
from .plain import TLU, SpatialPyramidPool
from .residuals import FilterBank, JointResiduals, SRMResiduals
from .stack import ConvStack

__all__ = [
    "TLU",
    "ConvBlock",
    "ConvStack",
    "FilterBank",
    "JointResiduals",
    "SRMResiduals",
    "SpatialPyramidPool",
]
