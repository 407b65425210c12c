"""How kernels are declared and started."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Tile(NamedTuple):
    size: int  # pixels in a program; values, for the kernels of normalization.py
    warps: int


# `make gpu-sweep` times the alternatives. The fixed filters take one pixel a thread, which is what
# fits the registers; the dense backward pass holds three tiles, and would spill with larger ones.
TILES = {
    "fixed": Tile(128, 4),
    "dense": Tile(64, 4),
    "dense backward": Tile(32, 8),
    "gather": Tile(256, 4),
    "normalization": Tile(2048, 4),
}

# Sums are split between this many programs at most, each with its own partial result.
MAX_PARTS = 1024


def cdiv(size: int, step: int) -> int:
    """For the host, where `triton.cdiv` takes microseconds."""
    return -(-size // step)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, without a variant for each size that is 1 or a multiple of 16, or each image address."""
    parameters = inspect.signature(function).parameters.values()
    sizes = [p.name for p in parameters if p.annotation in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=sizes, do_not_specialize_on_alignment=["image"])


def launch(function: Any, grid: tuple[int, ...], tile: Tile, *arguments: Any, **constants: Any) -> None:
    """Runs on the device of the first argument, in that device's current stream."""
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            function[grid](*arguments, **constants, BLOCK=tile.size, num_warps=tile.warps, **_options())


@cache
def _options() -> dict[str, int]:
    """Unless it is given a limit, NVIDIA's assembler spills a few registers to reach a round number."""
    if triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().backend != "cuda":
        return {}
    return {"maxnreg": 255}


def try_launch(device: torch.device) -> None:
    """Raises if Triton cannot build or start a kernel there."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        _nothing[(1,)](0)


@kernel
def _nothing(unused: tl.int32):
    pass
