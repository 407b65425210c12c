"""Has Dynamo capture a module's forward pass."""

import itertools
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from .rewriting import rewrite

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# Dynamo's defaults give up after eight variants of a function, which two modes at a few sizes use up.
# They also miss a hook that is added after the first call, and draw NumPy's random numbers from torch.
SETTINGS: dict[str, Any] = {
    "recompile_limit": 1024,
    "accumulated_recompile_limit": 1024,
    "skip_nnmodule_hook_guards": False,
    "use_numpy_random_stream": True,
}
_numbers = itertools.count()


def accelerate[Module: nn.Module](model: Module) -> Module:
    """Makes `model` run its convolutions, BatchNorms, activations, pools and skips on the fused kernels.

    It changes the model in place and returns it, with the same parameters and `state_dict` keys. What
    has no kernel runs in torch as before; `explain` says which is which.

    >>> model = accelerate(nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()))
    >>> model(torch.rand(2, 1, 16, 16)).shape
    torch.Size([2, 8, 14, 14])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes an nn.Module; got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "a TorchScript module has no Python to capture; accelerate the module that it was made from"
        )
    inner = unwrapped(model)
    if not isinstance(inner.__dict__.get("forward"), Accelerated):
        inner.forward = forward = Accelerated(inner, inner.__dict__.get("forward"))
        inner.__dict__["_replicate_for_data_parallel"] = forward.replicate
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside data-parallel wrappers, whose own forward passes Dynamo cannot follow."""
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    return unwrapped(model.module) if isinstance(model, wrappers) else model


def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """`torch.compile`'s back end "stegfast". Nothing of ours runs around its calls, so SETTINGS stay on."""
    for name, value in SETTINGS.items():
        setattr(torch._dynamo.config, name, value)
    return rewrite(graph, inputs)


def _call(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return forward(*arguments, **keywords)


def captured(compiler: Backend) -> Callable[..., Any]:
    """A compiled copy of `_call`, since Dynamo keeps graphs and the sizes that it has seen with the code."""
    name = f"accelerated_{next(_numbers)}"
    call = types.FunctionType(_call.__code__.replace(co_name=name), _call.__globals__, name)
    compiled = torch.compile(call, backend=compiler)

    def with_settings(*arguments: Any, **keywords: Any) -> Any:
        with torch._dynamo.config.patch(SETTINGS | {"optimize_ddp": False}):
            return compiled(*arguments, **keywords)

    return with_settings


def original_forward(model: nn.Module) -> Callable[..., Any]:
    return model.forward.original if isinstance(model.forward, Accelerated) else model.forward


class Accelerated:
    """Stands in for a model's `forward`. It follows the model through copies and pickles."""

    def __init__(self, model: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self.model, self.replaced = model, replaced
        self._compiled: Callable[..., Any] | None = None

    @property
    def original(self) -> Callable[..., Any]:
        return self.replaced or types.MethodType(type(self.model).forward, self.model)

    def __getattr__(self, name: str) -> Any:
        """What `inspect` and torch's exporters ask of a method."""
        if name in ("__code__", "__name__", "__wrapped__"):
            return self.original if name == "__wrapped__" else getattr(self.original, name)
        raise AttributeError(name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or _is_traced(*arguments, *keywords.values()):
            forward = self.replaced or partial(
                type(self.model).forward, self.model
            )  # Dynamo cannot bind a method
            return forward(*arguments, **keywords)
        if self._compiled is None:
            self._compiled = captured(rewrite)
        return self._compiled(self.original, *arguments, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def replicate(self) -> nn.Module:
        """For `nn.DataParallel`, whose replicas would otherwise call the first device's model."""
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        self._compiled = self._compiled or captured(rewrite)
        replica.forward = forward = Accelerated(replica, self.replaced)
        forward._compiled = self._compiled
        return replica


def _is_traced(*arguments: Any) -> bool:
    """Other tracers and transforms get the model as it was written."""
    return (
        torch.jit.is_tracing()
        or any(isinstance(argument, fx.Proxy) for argument in arguments)
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
