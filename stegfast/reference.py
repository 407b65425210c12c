"""What each op computes, in plain torch. `stegfast.functional` documents the same signatures."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import filters, spec
from .spec import Bank, Block, steps
from .spec.steps import Program, Slot, Step

with torch.inference_mode(False):
    _SRM = filters.srm(normalize=False, dtype=torch.float64)
    _DIVISORS = torch.tensor(filters.SRM_DIVISORS, dtype=torch.float64, device="cpu").view(-1, 1, 1)
    _DCT, _DISTINCT_DCT = filters.dct(torch.float64), filters.dct(torch.float64, distinct=True)


def joint_residuals(
    x: Tensor,
    srm: bool = True,
    dct: bool = True,
    minmax: bool = True,
    activation: str | None = "tlu",
    threshold: float = 3.0,
    padding: str = "zeros",
    normalize: bool = True,
    weight: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    bank = spec.joint_bank(srm, dct, minmax, activation, threshold, padding, normalize, weight)
    return spec.apply_bank(residuals, x, bank, weight, None, out_dtype, memory_format)


def srm_residuals(
    x: Tensor,
    activation: str | None = "tlu",
    threshold: float = 3.0,
    padding: str = "zeros",
    normalize: bool = True,
    weight: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    return joint_residuals(
        x, True, False, False, activation, threshold, padding, normalize, weight, out_dtype, memory_format
    )


def filter_bank(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = "tlu",
    threshold: float = 3.0,
    padding: str = "zeros",
    margins: Sequence[int] | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    bank = spec.dense_bank(weight, bias, activation, threshold, padding, margins)
    return spec.apply_bank(residuals, x, bank, weight, bias, out_dtype, memory_format, per_plane=False)


def residuals(
    x: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    """Any front end, on a checked batch."""
    shape = bank.output_shape(x.shape, weight)
    # cuDNN rounds float32 taps to TF32 by default, which would drown a change of ±1.
    exact = torch.float64 if x.dtype == torch.float64 or x.is_cuda else torch.float32
    depth = 1 if weight is None else weight.shape[1]
    planes = x.to(exact).reshape(x.shape[0] * (x.shape[1] // depth), depth, x.shape[2], x.shape[3])
    if bank.reflect:
        planes = F.pad(planes, bank.margins.for_torch(), "reflect")
    planes, padding = _padded(planes, spec.Padding() if bank.reflect else bank.margins)
    with torch.autocast(x.device.type, enabled=False) if spec.autocast_dtype(x) else contextlib.nullcontext():
        linear = _responses(planes, padding, bank, weight, bias)

    maps = [linear if bank.linear or not bank.minmax else linear[:, filters.SRM_CHANNELS :]]
    if bank.minmax:
        for group in linear[:, : filters.SRM_CHANNELS].split(filters.GROUP_SIZES, 1):
            maps += [group.amin(1, keepdim=True), group.amax(1, keepdim=True)]
    out = torch.cat(maps, 1) if bank.minmax else linear
    if bank.activation == spec.TLU:
        out = clamp(out, -bank.threshold, bank.threshold)
    if bank.activation == spec.TANH:
        out = bank.threshold * out.tanh()
    if out.shape[1] < bank.channels:
        out = F.pad(out, (0, 0, 0, 0, 0, bank.channels - out.shape[1]))
    out = out.reshape(shape).to(dtype)
    # vmap refuses memory formats, but not permutations.
    return out.movedim(1, 3).contiguous().movedim(3, 1) if channels_last else out.contiguous()


def _responses(
    planes: Tensor, padding: tuple[int, int], bank: Bank, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    if weight is not None:
        return F.conv2d(
            planes, weight.to(planes.dtype), None if bias is None else bias.to(planes.dtype), padding=padding
        )
    parts = []
    if bank.linear or bank.minmax:
        # Integer taps first, so that on integer pixels ties and the clamp's bound are exact.
        integer = F.conv2d(planes, _SRM.to(planes), padding=padding)
        parts.append(integer / _DIVISORS.to(planes) if bank.normalize else integer)
    if bank.dct:
        parts.append(F.conv2d(planes, (_DISTINCT_DCT if bank.distinct else _DCT).to(planes), padding=padding))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def conv_block(x: Tensor, block: Block) -> Tensor:
    tape = spec.Tape(x)
    return tape.play(run, tape.block(tape.start, block))


def run(program: Program, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """A program's outputs, from its inputs. A front end gives `dtype`."""
    values = dict(zip(program.inputs, tensors, strict=True))
    last_use = {slot: step.result for step in program.steps for slot in step.reads()}
    for step in program.steps:
        values[step.result] = apply(step, values, dtype)
        for slot in step.reads():
            if last_use[slot] == step.result and slot not in program.outputs:
                values.pop(slot, None)
    return [values[slot].contiguous() if slot in program.planar else values[slot] for slot in program.outputs]


def apply(step: Step, values: Mapping[Slot, Tensor], dtype: torch.dtype) -> Tensor:
    op, x = step.op, values[step.source]

    def optional(slot: Slot | None) -> Tensor | None:
        return None if slot is None else values[slot]

    if isinstance(op, steps.Front):
        return residuals(x, op.bank, optional(op.weight), optional(op.bias), dtype, False)
    if isinstance(op, steps.Conv):
        x, padding = _padded(x, op.stencil.padding)
        return F.conv2d(
            x,
            values[op.weight],
            optional(op.bias),
            op.stencil.stride,
            padding,
            op.stencil.dilation,
            op.groups,
        )
    if isinstance(op, steps.Pool):
        return average(x, op)
    if isinstance(op, steps.Norm):
        tensors = [optional(slot) for slot in (op.mean, op.variance, op.weight, op.bias)]
        return F.batch_norm(x, *tensors, op.batch, op.momentum, op.eps)  # type: ignore[arg-type, call-arg]
    if isinstance(op, steps.Activation):
        return activate(x, op)
    if isinstance(op, steps.Add):
        return x + values[op.other]
    if isinstance(op, steps.Scale):
        return x * op.factor if op.mask is None else x * (values[op.mask] * op.factor).to(x.dtype)
    if isinstance(op, steps.Fold):
        by_plane = x.reshape(len(x) * op.planes, -1, *x.shape[2:])
        return filters.fold(by_plane, op.first).reshape(len(x), -1, *x.shape[2:])
    if isinstance(op, steps.Widen):
        return F.pad(x, (0, 0, 0, 0, 0, op.inputs, 0, op.outputs)[-2 * x.dim() :])
    assert isinstance(op, steps.Merge)
    return _merge(x, values[op.mixing], optional(op.offset), op.groups)


def _padded(x: Tensor, padding: spec.Padding) -> tuple[Tensor, tuple[int, int]]:
    """torch's own `padding` arguments pad both ends of an axis alike."""
    if (padding.top, padding.left) == (padding.bottom, padding.right):
        return x, (padding.top, padding.left)
    return F.pad(x, padding.for_torch()), (0, 0)


def average(x: Tensor, pool: steps.Pool) -> Tensor:
    """CUDA's `avg_pool2d` has a wrong gradient if it pads channels-last input, so it never gets that case."""
    stencil = pool.stencil
    size = stencil.rows, stencil.columns
    if pool.count_padding:
        x = F.pad(x, stencil.padding.for_torch()) if any(stencil.padding) else x
        return x if (*size, stencil.stride) == (1, 1, 1) else F.avg_pool2d(x, size, stencil.stride)
    counted = pool._replace(count_padding=True)
    return average(x, counted) / average(x.new_ones(1, *x.shape[-2:]), counted)


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Its gradient passes on the bounds, whichever torch is installed."""
    if steps.TORCH_CLAMP == "clamp":
        return x.clamp(low, high)
    return torch.where((x < low) | (x > high), x.clamp(low, high), x)


def activate(x: Tensor, op: steps.Activation) -> Tensor:
    if op.kind == "leaky_relu":
        return F.leaky_relu(x, op.slope)
    if op.kind == "elu":
        return F.elu(x, op.slope)
    if op.kind == "clamp":
        return clamp(x, op.low, op.high)
    if op.kind == "hardtanh":
        return F.hardtanh(x, op.low, op.high)
    return getattr(torch, op.kind)(x)


def _merge(depthwise: Tensor, mixing: Tensor, offset: Tensor | None, groups: int) -> Tensor:
    """Elementwise, so that autocast leaves it alone."""
    if depthwise.dim() == 1:
        bias = (mixing.flatten(1) * depthwise).sum(1)
        return bias if offset is None else bias + offset
    return (mixing * depthwise[:, 0]).unflatten(1, (groups, -1)).sum(2)
