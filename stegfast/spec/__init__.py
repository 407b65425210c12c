"""What each op is asked to do, in the one form that the reference and every kernel read."""

from .block import Block, Pointwise
from .checks import autocast_dtype, check_choice, check_rank, check_threshold
from .front import (
    MAX_MARGIN,
    MAX_SUPPORT,
    TANH,
    TLU,
    Bank,
    Padding,
    apply_bank,
    check_output,
    dense_bank,
    joint_bank,
)
from .tape import Tape

__all__ = [
    "MAX_MARGIN",
    "MAX_SUPPORT",
    "TANH",
    "TLU",
    "Bank",
    "Block",
    "Padding",
    "Pointwise",
    "Tape",
    "apply_bank",
    "autocast_dtype",
    "check_choice",
    "check_output",
    "check_rank",
    "check_threshold",
    "dense_bank",
    "joint_bank",
]
