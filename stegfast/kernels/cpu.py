"""Launches the C++ kernels of csrc/, built for the best instruction set that this machine has."""

import ctypes
import importlib
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..spec import Bank, check_choice
from ..spec.front import Shape
from ..spec.steps import Program, Slot
from . import allocate, as_taps

# Residuals that repay waking another thread, a few microseconds of work. A sweep's value counts as eight.
_GRAIN = 16_384

instruction_sets: list[str] = []  # those that this machine runs, best first
instruction_set: str | None = None  # None if the extension is missing
has_pair_products = False  # whether 16-bit products are faster than float32 ones
_native: Any = None


def use(name: str) -> None:
    """Switches every thread to one of `instruction_sets`."""
    global instruction_set, has_pair_products, _native
    check_choice("the instruction set", name, instruction_sets)
    native = importlib.import_module(f"{__package__}._{name}")
    # A lookup through torch's own module also searches the libraries that it links.
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    native.use_thread_pool(ctypes.cast(parallel_for, ctypes.c_void_p).value)
    instruction_set, has_pair_products, _native = name, native.has_pair_products(), native


def _start() -> None:
    """Nothing here may raise: every instruction set gives right results, and so does the reference."""
    try:
        instruction_sets.extend(importlib.import_module(f"{__package__}._baseline").instruction_sets())
        wanted = os.environ.get("STEGFAST_ISA", "").strip().lower() or instruction_sets[0]
        if wanted not in instruction_sets:
            choices = ", ".join(instruction_sets)
            warnings.warn(
                f"STEGFAST_ISA is {wanted!r}, but this machine has {choices}; using the first", stacklevel=3
            )
        use(wanted if wanted in instruction_sets else instruction_sets[0])
    except ImportError as error:
        warnings.warn(
            f"stegfast's C++ extension is missing ({error}), so CPU tensors take the slower plain-torch "
            "reference. To build it, reinstall the package with GCC or Clang at hand.",
            stacklevel=3,
        )


_start()


def _workers(values: int) -> int:
    return max(1, min(torch.get_num_threads(), values // _GRAIN))


@lru_cache
def _families(native: Any, passes: tuple) -> Any:
    return native.Families(passes)


def cooccurrences(x: Tensor, weights: Tensor | None, passes: tuple, histograms: int) -> Tensor:
    out = torch.zeros(len(x), 2, histograms, 625, dtype=torch.float64)
    _native.cooccurrences(_families(_native, passes), x, weights, out, torch.get_num_threads())
    return out


def dct_counts(x: Tensor, basis: Tensor, thresholds: Tensor) -> Tensor:
    out = x.new_zeros(len(x), 64, 25, 4)
    _native.dct_counts(x.contiguous(), basis, thresholds, out, torch.get_num_threads())
    return out


def take_columns(x: Tensor, columns: list[int], origin: int, out: Tensor) -> None:
    _native.take_columns(x, columns, origin, out, _workers(out.numel()))


def fisher_weights(x: Tensor, shares: Tensor, means: Tensor, ridge: float, growth: float) -> Tensor | None:
    out = x.new_empty(x.shape[1])
    solved = _native.fisher_weights(x.contiguous(), shares, means, ridge, growth, out, _workers(x.numel()))
    return out if solved else None


def residuals(
    x: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    out = allocate(x, bank.output_shape(x.shape, weight), dtype, channels_last)
    if values := out.numel():
        work = values * (1 if weight is None else weight.shape[1])
        _native.residuals_forward(bank, x, as_taps(weight), as_taps(bias), out, _workers(work))
    return out


def residuals_backward(
    grad: Tensor,
    x: Tensor,
    bank: Bank,
    weight: Tensor | None,
    bias: Tensor | None,
    for_x: bool,
    for_taps: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradient of `x`, and that of the taps as (K, taps + 1) with the bias last."""
    workers = _workers(grad.numel())
    x_grad = x.new_zeros(x.shape, dtype=torch.float32) if for_x else None
    sums = None
    if for_taps and weight is not None:
        sums = x.new_zeros(workers, weight.shape[0], weight.shape[1:].numel() + 1, dtype=torch.float64)
    if grad.numel():
        _native.residuals_backward(bank, x, as_taps(weight), as_taps(bias), grad, x_grad, sums, workers)
    return x_grad, None if sums is None else sums[0] if workers == 1 else sums.sum(0)


@lru_cache(maxsize=1024)
def _prepared(
    native: Any, program: Program, sizes: tuple[Sequence[int], ...]
) -> tuple[Any, dict[Slot, Shape], int]:
    """The steps as the extension holds them, each feature map's shape, and the values in the largest."""
    shapes = program.shapes(sizes)
    return native.Steps(program.steps), shapes, max(map(math.prod, shapes.values()))


def _dense(values: Mapping[Slot, Tensor], shapes: Mapping[Slot, Shape]) -> dict[Slot, Tensor]:
    """Feature maps may have any strides, but parameters may not."""
    return {slot: t if slot in shapes else t.contiguous() for slot, t in values.items()}


def sweep_outputs(
    program: Program, inputs: Sequence[Tensor], shapes: Mapping[Slot, Shape], dtype: torch.dtype
) -> list[Tensor]:
    sources = {
        slot: step.source for step in program.steps if step.op.kind == "moments" for slot in step.writes()
    }
    return [
        inputs[0].new_empty(shapes[sources[slot]][1], dtype=torch.float32)
        if slot in sources
        else allocate(inputs[0], shapes[slot], dtype, slot not in program.planar)
        for slot in program.outputs
    ]


def sweep(program: Program, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    steps, shapes, size = _prepared(_native, program, tuple(t.shape for t in inputs))
    outputs = sweep_outputs(program, inputs, shapes, dtype)
    if not size:
        return [t.zero_() for t in outputs]
    values = _dense(dict(zip(program.inputs, inputs, strict=True)), shapes)
    _native.sweep_forward(
        steps, shapes, values, dict(zip(program.outputs, outputs, strict=True)), _workers(8 * size)
    )
    return outputs


def sweep_gradients(program: Program, values: Mapping[Slot, Tensor], wanted: Sequence[Slot]) -> list[Tensor]:
    """A feature map's gradient is channels last, unless the map itself is contiguous."""
    features = {slot for step in program.steps for slot in step.features()}
    wide = getattr(program.steps[0].op, "method", None) == "wide"
    return [
        allocate(t, t.shape, t.dtype, wide or not t.is_contiguous())
        if slot in features
        else t.new_empty(t.shape)
        for slot, t in ((slot, values[slot]) for slot in wanted)
    ]


def sweep_backward(
    program: Program, grads: Mapping[Slot, Tensor], values: Mapping[Slot, Tensor], wanted: Sequence[Slot]
) -> list[Tensor]:
    """`values` are the inputs, and the outputs that were kept."""
    steps, shapes, size = _prepared(_native, program, tuple(values[slot].shape for slot in program.inputs))
    results = sweep_gradients(program, values, wanted)
    if not size:
        return [t.zero_() for t in results]
    places = dict(zip(wanted, results, strict=True))
    _native.sweep_backward(steps, shapes, _dense(values, shapes), grads, places, _workers(8 * size))
    return results


def fill_costs(covers: Tensor, algorithm: str, out: Tensor) -> None:
    if samples := covers.numel():
        _native.fill_costs(covers, algorithm, out, _workers(8 * samples))


def costs_to_chances(covers: Tensor, rule: str, payloads: Sequence[float], maps: Tensor) -> list[float]:
    if samples := covers.numel():
        return _native.costs_to_chances(covers, rule, payloads, maps.flatten(2), _workers(samples))
    return []


def draw_stegos(covers: Tensor, chances: Tensor, keys: Sequence[np.random.SeedSequence], out: Tensor) -> None:
    states = [key.generate_state(4, np.uint64).tolist() for key in keys]
    _native.draw_stegos(covers, chances.flatten(2), states, out, _workers(covers.numel()))


def tally_votes(planes: Tensor, plane: int, bits: int, calm: float) -> tuple[Tensor, Tensor, Tensor]:
    """Sums by row; and each worker's by column and by level. See `stegfast.detection.votes`."""
    _, height, width = planes.shape
    workers = _workers(height * width // 4)
    rows = torch.zeros(2 + bits, height, dtype=torch.float32)
    columns = rows.new_zeros(workers, 2 + bits, width)
    levels = rows.new_zeros(workers, 256, 4, dtype=torch.float64)
    _native.tally_votes(planes, plane, calm, rows, columns, levels)
    return rows, columns, levels
