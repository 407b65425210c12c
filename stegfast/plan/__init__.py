"""All fusion policy. A plan is data: runs of steps that share a kernel, and the rest, with reasons.

It depends on the steps and the mode alone, never on a batch or image size.
"""

from functools import lru_cache

from ..spec.steps import Program
from . import cpu, gpu
from .runs import Mode, Plan, Run

__all__ = ["Mode", "Plan", "Run", "plan"]


@lru_cache(maxsize=512)
def plan(program: Program, mode: Mode) -> Plan:
    return (gpu if mode.backend == "triton" else cpu).plan(program, mode)
