"""Which implementation serves a call."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import failures
from .kernels import cpu
from .spec import check_choice

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


choice = _Choice()  # torch.compile guards on its name, so compiled code follows it too


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces "reference", "cpu" or "triton" on this thread; "auto" follows the tensor again.

    A call that the forced back end cannot run raises. Its backward pass uses the same back end.
    """
    check_choice("backend", name, ("auto", "reference", "cpu", "triton"))
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def _obstacle(name: str, x: Tensor, dtype: torch.dtype) -> str | None:
    if x.dtype == torch.float64 or dtype == torch.float64:
        return "it has no torch.float64 kernels"
    if name == "cpu" and cpu.instruction_set is None:
        return "the C++ extension is missing"
    if not (x.is_cpu if name == "cpu" else x.is_cuda or (x.is_cpu and INTERPRETING)):
        return f"the tensor is on {x.device}"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func transforms and forward-mode derivatives need the reference"
    return _triton_failure(x.device) if name == "triton" else None


_triton_failures: dict[torch.device, str | None] = {}


def _triton_failure(device: torch.device) -> str | None:
    """Why Triton cannot run on this device, if it cannot. The first call tries it, and warns."""
    if device not in _triton_failures:
        cause = None if HAS_TRITON else "Triton is not installed"
        try:
            if HAS_TRITON:
                importlib.import_module("stegfast.kernels.triton").try_launch(device)
        except Exception as error:  # no C compiler, no Python headers, too old a GPU: each has its own
            cause = f"Triton cannot start ({failures.cause(error)})"
        if cause and not any(_triton_failures.values()):
            warnings.warn(f"{cause}, so stegfast runs plain torch on the GPU, which is slower", stacklevel=2)
        _triton_failures[device] = cause
    return _triton_failures[device]


# What `torch.compiler.assume_constant_result` does, without its second of importing Dynamo.
_triton_failure._dynamo_marked_constant = True  # type: ignore[attr-defined]


def resolve(x: Tensor, dtype: torch.dtype) -> str:
    """The back end for a call from `x` to an output of type `dtype`."""
    forced = choice.name
    if forced == "reference" or _exporting_plain_torch():
        return "reference"
    name = following(forced, x)
    cause = _obstacle(name, x, dtype)
    if cause is None:
        return name
    if forced == "auto":
        return "reference"
    raise RuntimeError(f"the {name!r} back end cannot run this call: {cause}")


def obstacle(x: Tensor, dtype: torch.dtype) -> str | None:
    """Why `resolve` gives the reference, if it does."""
    if resolve(x, dtype) != "reference":
        return None
    return (
        _obstacle(following(choice.name, x), x, dtype) if choice.name == "auto" else "the reference is forced"
    )


def following(name: str, x: Tensor) -> str:
    """The back end of that name, or under "auto" the one for the device of `x`."""
    return name if name != "auto" else "triton" if x.is_cuda else "cpu"


def _exporting_plain_torch() -> bool:
    return torch.jit.is_tracing() or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())


def kernels(name: str, x: Tensor) -> ModuleType:
    """The launchers, from inside an op. `name` is "auto" in a graph that may have changed device."""
    if following(name, x) == "triton":
        return importlib.import_module("stegfast.kernels.triton")
    if cpu.instruction_set is None:
        raise RuntimeError("this graph holds stegfast's ops, and its C++ extension is missing")
    return cpu


def has_cpu_kernel[**Arguments, Result](
    reference: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Marks the reference of the launcher of the same name, for work that is always done on the CPU."""

    @functools.wraps(reference)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        plain = choice.name == "reference" or cpu.instruction_set is None
        return (reference if plain else getattr(cpu, reference.__name__))(*arguments, **keywords)

    return call


def choose_device(device: str | torch.device | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=chosen).cpu()
    except Exception as error:  # each kind of device fails with an error of its own
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"the device {device!r} cannot be used: {cause}") from error
    return chosen
