"""The Triton kernels. None uses atomics, and none is specialised on a batch or image size."""

from .front_end import residuals, residuals_backward
from .launch import try_launch
from .normalization import moments, pointwise, pointwise_backward

__all__ = ["moments", "pointwise", "pointwise_backward", "residuals", "residuals_backward", "try_launch"]
