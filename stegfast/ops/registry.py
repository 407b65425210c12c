"""What every op's registration shares."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

# torch.library.custom_op would be shorter, but its first call spends over a second importing dynamo.
_library = torch.library.Library("stegfast", "DEF")


def _no_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError(
        "stegfast's kernels have first derivatives only, and none in a graph exported under no_grad. "
        'For others, run the forward pass under stegfast.backend("reference").'
    )


def register(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = _no_derivative,
    setup_context: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """Defines an op, and returns a function that calls it, or goes round the dispatcher when it may."""
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stegfast::{name}", fake, lib=_library)
    torch.library.register_autograd(f"stegfast::{name}", backward, setup_context=setup_context, lib=_library)
    op = getattr(torch.ops.stegfast, name).default

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        if setup_context is not None:
            setup_context(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    direct: Any = type(f"stegfast_{name}_", (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        if not is_plain_call(arguments[0]):
            return op(*arguments)
        if not torch.is_grad_enabled():
            return run(*arguments)
        return (op if setup_context is None else direct.apply)(*arguments)

    return call


def needs_grad(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_plain_call(x: Tensor) -> bool:
    """Whether nothing watches this call, so that it may skip the dispatcher's tens of microseconds."""
    return (
        not torch.compiler.is_compiling() and type(x) is Tensor and not torch._C._len_torch_dispatch_stack()
    )


def wanted_only(grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor]:
    """An op cannot return None, so a backward op returns only the gradients that were asked for."""
    return [grad for grad, want in zip(grads, wanted, strict=True) if want and grad is not None]


def in_places(grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The inverse of `wanted_only`."""
    remaining = iter(grads)
    return [next(remaining) if want else None for want in wanted]


def fake_grads(tensors: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in wanted_only(tensors, wanted)]
