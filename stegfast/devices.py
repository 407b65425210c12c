"""What a GPU needs of the host: copies that do not wait for it, few calls, and float32 unrounded."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, since any other copy waits for all that the GPU has queued."""
    if tensor.is_cpu and is_cuda(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fetch(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Queues copies to the host. The function that it returns gives them, and waits for no later work."""
    device = tensors[0].device
    copies = [tensor.to("cpu", non_blocking=is_cuda(device), copy=True) for tensor in tensors]
    event = torch.cuda.current_stream(device).record_event() if is_cuda(device) else None

    def arrived() -> list[Tensor]:
        if event is not None:
            event.synchronize()
        return copies

    return arrived


def each(method: str, tensors: Sequence[Tensor], *operands: Sequence[Any]) -> None:
    """Updates each tensor in place with its own operands: on a GPU in one launch, unless one repeats."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not traced and tensors and is_cuda(tensors[0].device) and len(set(tensors)) == len(tensors):
        getattr(torch, f"_foreach_{method}")(tensors, *operands)
    else:
        for tensor, *own in zip(tensors, *operands, strict=True):
            getattr(tensor, method)(*own)


class _WithoutTF32(contextlib.ContextDecorator):
    """Turns TF32 off for the whole process, until the last thread has left."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, list[Callable[[], None]]()

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._inside == 1:
                self._undo, changes = [], []
                for read, write, exact in _precision_switches():
                    with contextlib.suppress(
                        RuntimeError
                    ):  # an older switch, once a newer one contradicts it
                        self._undo.append(partial(write, read()))
                        changes.append(partial(write, exact))
                for change in changes:
                    change()

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            for undo in () if self._inside else self._undo:
                undo()


def _precision_switches() -> Iterator[tuple[Callable[[], Any], Callable[[Any], None], Any]]:
    """How to read and write each, and its exact setting. The older two come first: they write the others."""
    cudnn, cuda, mkldnn = torch.backends.cudnn, torch.backends.cuda, torch.backends.mkldnn
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    yield partial(getattr, cudnn, "allow_tf32"), partial(setattr, cudnn, "allow_tf32"), False
    for owner in (cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul):  # type: ignore[attr-defined]
        yield partial(getattr, owner, "fp32_precision"), partial(setattr, owner, "fp32_precision"), "ieee"


# cuDNN rounds float32 to ten bits by default, which can move a score by 0.035.
without_tf32 = _WithoutTF32()
