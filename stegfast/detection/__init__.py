"""Whole-image scores and verdicts."""

from .calibration import calibrate
from .findings import Finding, detect

__all__ = ["Finding", "calibrate", "detect"]
