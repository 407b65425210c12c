"""Digests of what a user hands over as code, so that a run knows it again in another process."""

import hashlib
import re
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..models.storage import tensor_bytes

_PLAIN = bool | int | float | str | None


def digest(*things: Any) -> str:
    return hashlib.sha256(repr(_sketch(things)).encode()).hexdigest()[:16]


def _sketch(thing: Any) -> Any:
    if isinstance(thing, _PLAIN):
        return thing
    if isinstance(thing, Tensor):  # a weight that learns is drawn afresh by each script
        return tuple(thing.shape) if thing.requires_grad else hashlib.sha256(tensor_bytes(thing)).hexdigest()
    if isinstance(thing, dict):
        return _sketch(list(thing.items()))
    if isinstance(thing, list | tuple):
        return [_sketch(each) for each in thing]
    if isinstance(thing, partial):
        return _sketch((thing.func, thing.args, thing.keywords))
    if isinstance(thing, nn.Module):
        return _of_module(thing)
    if code := getattr(thing, "__code__", None):
        if (thing.__module__ or "").startswith(("torch.", "stegfast.")):  # their code changes with releases
            return thing.__name__
        return code.co_names, [each for each in code.co_consts if isinstance(each, int | float)]
    return re.sub(r"0x\w+", "", repr(thing))


def _of_module(module: nn.Module) -> Any:
    """Its settings, its frozen tensors and its `forward`, and the same for its parts."""
    settings = {
        key: value
        for key, value in vars(module).items()
        if key[0] != "_" and key != "training" and isinstance(value, _PLAIN | tuple | Tensor)
    }
    buffers = {} if hasattr(module, "running_mean") else module._buffers
    parts = type(module).__name__, type(module).forward, settings, module._parameters, buffers
    return _sketch((*parts, list(module.children())))
