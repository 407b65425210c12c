"""Launches the C++ kernels of csrc/, built for the best instruction set that this machine has."""

import ctypes
import importlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..spec import Bank, Link, Pointwise, check_choice
from . import allocate, as_taps, norm_gradients

# Output values that repay waking another thread, a few microseconds of work.
_GRAIN = 16_384
# Inference takes this many pixels a thread at a time, so what it stores between sweeps stays in cache.
_GROUP_PIXELS = 256 * 256

instruction_sets: list[str] = []  # those that this machine runs, best first
instruction_set: str | None = None  # None if the extension is missing
_native: Any = None


def use(name: str) -> None:
    """Switches every thread to one of `instruction_sets`."""
    global instruction_set, _native
    check_choice("the instruction set", name, instruction_sets)
    native = importlib.import_module(f"{__package__}._{name}")
    # A lookup through torch's own module also searches the libraries that it links.
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    native.use_thread_pool(ctypes.cast(parallel_for, ctypes.c_void_p).value)
    instruction_set, _native = name, native


try:
    instruction_sets = importlib.import_module(f"{__package__}._baseline").instruction_sets()
    use(os.environ.get("STEGFAST_ISA") or instruction_sets[0])
except ImportError as error:
    warnings.warn(
        f"stegfast's C++ extension is missing ({error}), so CPU tensors take the slower plain-torch "
        "reference. Reinstall the package to build it.",
        stacklevel=2,
    )


def _workers(values: int) -> int:
    return max(1, min(torch.get_num_threads(), values // _GRAIN))


def residuals(
    x: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    out = allocate(x, bank.output_shape(x, weight), dtype, channels_last)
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
    return x_grad, None if sums is None else sums.sum(0)


def links_shape(x: Tensor, front: Bank | None, links: Sequence[Link]) -> Sequence[int]:
    shape = x.shape if front is None else front.output_shape(x)
    for link in links:
        shape = link.output_shape(shape)
    return shape


def _dense(link: Link) -> Link:
    return link._replace(depthwise=as_taps(link.depthwise), weight=as_taps(link.weight))


def _sweep(
    x: Tensor, front: Bank | None, links: Sequence[Link], follower: Pointwise | None = None
) -> tuple[Tensor, Tensor | None]:
    out = allocate(x, links_shape(x, front, links), torch.float32)
    workers = _workers(out.numel() * 8)  # a convolution's value is the work of about eight residuals
    sums = None if follower is None else out.new_zeros(workers, 2, out.shape[1], dtype=torch.float64)
    if out.numel():
        _native.links_forward(x, front, [_dense(link) for link in links], out, follower, sums, workers)
    return out, sums


def chain(x: Tensor, front: Bank | None, links: Sequence[Link]) -> Tensor:
    """Runs links with nothing stored between them, up to each pooling.

    A sweep recomputes a margin around every window, and pooling would double that margin.
    """
    group = torch.get_num_threads() * max(1, _GROUP_PIXELS // (x.shape[2] * x.shape[3]))
    pooled = any(link.pointwise is not None and link.pointwise.pool for link in links[:-1])
    if len(x) > group and pooled and all(link.keep is None for link in links):
        out = allocate(x, links_shape(x, front, links), torch.float32)
        for images, part in zip(x.split(group), out.split(group), strict=True):
            part.copy_(chain(images, front, links))
        return out
    run: list[Link] = []
    for link in links:
        if link.pointwise is not None and link.pointwise.pool:
            x, _ = _sweep(x, front, [*run, link._replace(depthwise=None, weight=None, bias=None)])
            front, run, link = None, [], Link(depthwise=link.depthwise, weight=link.weight, bias=link.bias)
            if link.weight is None:
                continue
        run.append(link)
    return _sweep(x, front, run)[0] if run else x


def link_forward(
    x: Tensor, front: Bank | None, link: Link, follower: Pointwise | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The link's output, and the mean and biased variance that the `follower`'s BatchNorm will see."""
    out, sums = _sweep(x, front, [link], follower)
    if sums is None:
        return out, out.new_empty(0), out.new_empty(0)
    mean, square = sums.sum(0) / max(1, out.numel() // out.shape[1])
    return out, mean.float(), torch.addcmul(square, mean, mean, value=-1).clamp_min_(0).float()


def link_backward(
    grads: Sequence[Tensor],
    x: Tensor,
    front: Bank | None,
    link: Link,
    follower: Pointwise | None,
    out: Tensor | None,
    mean: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of `link_forward`'s results to those of `x` and each of the link's tensors."""
    grad, mean_grad, variance_grad = grads
    for_x, *for_norm, _, for_depthwise, for_weight, for_bias = wanted
    workers = _workers(grad.numel() * 8)

    def partial_sums(tensor: Tensor | None, needed: bool, dtype: torch.dtype) -> Tensor | None:
        return grad.new_zeros(workers, tensor.numel(), dtype=dtype) if needed and tensor is not None else None

    def total(sums: Tensor | None, tensor: Tensor | None) -> Tensor | None:
        return None if sums is None or tensor is None else sums.sum(0).float().view(tensor.shape)

    x_grad = allocate(x, x.shape, torch.float32) if for_x else None
    norm = None
    if link.pointwise is not None and (for_x or any(for_norm)):
        norm = grad.new_zeros(workers, 2, links_shape(x, front, [])[1], dtype=torch.float64)
    depthwise = partial_sums(link.depthwise, for_depthwise, torch.float32)
    weight = partial_sums(link.weight, for_weight, torch.float32)
    bias = partial_sums(link.bias, for_bias, torch.float64)
    if grad.numel():
        count = grad.numel() // grad.shape[1]
        statistics = (out, mean, mean_grad / count, variance_grad * (2 / count)) if follower else (None,) * 4
        sums = (x_grad, norm, depthwise, weight, bias)
        _native.link_backward(x, front, _dense(link), grad, follower, statistics, sums, workers)

    norm_grads: Sequence[Tensor | None] = (None,) * 4
    if norm is not None and link.pointwise is not None and link.variance is not None:
        norm_grads = norm_gradients(norm.sum(0), link.variance, link.norm_weight, link.pointwise.eps)
    convolution = total(depthwise, link.depthwise), total(weight, link.weight), total(bias, link.bias)
    return [x_grad, *norm_grads, None, *convolution]
