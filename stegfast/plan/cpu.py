"""Chooses each convolution's CPU kernel, or leaves it to oneDNN."""

from collections.abc import Sequence

from ..spec.front import IDENTITY, Bank
from ..spec.steps import Conv, Front, Program, Slot, Stencil
from .draft import Draft
from .runs import Mode, Plan, Run, alone
from .sweeps import FEW_INPUTS, Cutter

# Counted in inputs times outputs: past this, the Winograd form of the weights no longer stays in cache.
MAX_ROW_PRODUCT = 128 * 128
MAX_DIRECT_WEIGHTS = 128 * 1024  # likewise, for the weights as they are
MAX_GROUPED_PRODUCT = 64 * 64  # groups run as one dense convolution, with zeros between them
MAX_MULTIPLIER = 32
# Inference takes this many pixels a thread at a time, so that what lies between sweeps stays in cache.
GROUP_PIXELS = 2 * 256 * 256
SHORTS_FROM = 12  # products for each value that has to be rounded; 24 to 24 channels have that many


def plan(program: Program, mode: Mode) -> Plan:
    draft = Draft(program)
    draft.fold_dct()
    draft.unpack_banks()
    draft.merge_separable()
    draft.measure_batches()
    apart: dict[Slot, Run] = {}  # the steps that share no sweep, by their results
    for i, step in enumerate(draft.steps):
        if isinstance(step.op, Front) and (
            step.op.weight is not None or step.op.planes > 1 or mode.image_gradient
        ):
            apart[step.result] = alone("front", step)
        elif isinstance(step.op, Conv):
            conv = step.op._replace(method=_method(step.op))
            if conv.shorts is None:
                conv = conv._replace(shorts=mode.shorts and _repays_shorts(conv))
            draft.steps[i] = step = step._replace(op=conv)
            if not mode.forced and (reason := _obstacle(conv)):
                apart[step.result] = alone("torch", step, reason)
            elif conv.method == "wide":
                apart[step.result] = alone("sweep", step)
    runs = Cutter(draft, apart, mode, program.planar).runs()
    runs = runs if mode.forced else [_reconsider(run) for run in runs]
    in_groups = len(runs) > 1 and not (apart or mode.differentiated) and _keeps_images_apart(program)
    return Plan.of([*draft.preparations, *runs], draft.outputs)._replace(in_groups=in_groups)


def _keeps_images_apart(program: Program) -> bool:
    """Whether each image's results follow from that image alone, which is in the first input."""
    features = {slot for step in program.steps for slot in step.features()} & {*program.inputs}
    mixing = any(
        getattr(op, "batch", False) or getattr(op, "mask", None) is not None for op, *_ in program.steps
    )
    return features == {program.inputs[0]} and not mixing


def _reconsider(run: Run) -> Run:
    step, *others = run.program.steps
    if (
        run.kernel == "sweep"
        and not others
        and isinstance(op := step.op, Conv)
        and op.method == "direct"
        and op.inputs > FEW_INPUTS
    ):
        return alone("torch", step, "there is nothing beside it to fuse with, and oneDNN is as fast")
    return run


def bank_kernel(bank: Bank, weight: Sequence[int], forced: bool) -> str:
    """What runs a filter layer on its own, given its weight's shape: "front", "sweep" or "torch".

    The front end's kernel gathers every tap into a row, which pays only for an image's few planes.
    Without an activation to fuse, a direct convolution gains nothing on oneDNN.
    """
    filters, depth, rows, columns = weight
    bare = not forced and bank.activation == IDENTITY
    if depth <= FEW_INPUTS:
        return "torch" if bare and depth > 1 and filters > 8 else "front"
    method = _method(Conv(0, None, depth, filters, Stencil(rows, columns)))
    too_wide = not forced and filters * depth * rows * columns > MAX_DIRECT_WEIGHTS
    return "torch" if method == "direct" and (bare or too_wide) else "sweep"


def _method(conv: Conv) -> str:
    """On an image's raw pixels, Winograd's rounding would drown a change of ±1."""
    stencil = conv.stencil
    if 1 < conv.groups == conv.inputs and conv.outputs <= MAX_MULTIPLIER * conv.inputs:
        return "depthwise"
    square = stencil.rows == stencil.columns and stencil.rows in (3, 5)
    if square and stencil.stride == stencil.dilation == 1 and conv.inputs > FEW_INPUTS:
        return "winograd" if conv.inputs * conv.outputs <= MAX_ROW_PRODUCT else "wide"
    return "direct"


def _repays_shorts(conv: Conv) -> bool:
    products, values = conv.inputs * conv.outputs, conv.inputs + conv.outputs
    return conv.method == "winograd" and products >= SHORTS_FROM * values


def _obstacle(conv: Conv) -> str | None:
    product = conv.inputs * conv.outputs
    if conv.method != "depthwise" and conv.groups > 1 and product > MAX_GROUPED_PRODUCT:
        return "oneDNN is faster on a grouped convolution this wide"
    if conv.method == "direct" and product * conv.stencil.rows * conv.stencil.columns > MAX_DIRECT_WEIGHTS:
        return "oneDNN is faster on a convolution this wide, unless it is 3x3 or 5x5 at stride 1"
    return None
