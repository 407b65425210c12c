"""What every op's registration shares. An op takes a record of settings and tensors, and gives tensors."""

from collections.abc import Callable, Iterable, Sequence, Set
from itertools import compress
from operator import not_
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..spec.codec import flatten, record, unflatten

Kernel = Callable[..., Sequence[Tensor]]  # (settings, *tensors)
Tensors = Sequence[Tensor | None]
_PLAIN = Tensor, torch.nn.Parameter

# torch.library.custom_op would be shorter, but its first call spends over a second importing dynamo.
_library = torch.library.Library("stegfast", "DEF")


@record
class Wanted(NamedTuple):
    """A backward op's settings. An op cannot return None, so it returns only the wanted gradients."""

    settings: Any
    inputs: tuple[bool, ...]

    def among(self, tensors: Tensors) -> list[Tensor]:
        return [t for t, wanted in zip(tensors, self.inputs, strict=True) if wanted and t is not None]


class Derivative(NamedTuple):
    """`run` and `fake` take a `Wanted`, the outputs' gradients, the inputs, and the outputs to `keep`.

    An op with several outputs says which inputs each one `depends` on, so that what eager torch would
    leave without a gradient gets None here too, and not zeros.
    """

    run: Kernel
    fake: Kernel
    keep: Callable[[Any, Sequence[Tensor]], Sequence[Tensor]] = lambda settings, outputs: ()
    depends: Callable[[Any], Sequence[Set[int]]] | None = None


def _define(name: str) -> Any:
    _library.define(f"{name}(Tensor[] tensors, str structure, float[] numbers) -> Tensor[]")
    return getattr(torch.ops.stegfast, name).default


def _encode(settings: Any, tensors: Tensors) -> tuple[list[Tensor], str, list[float]]:
    """Autograd overlooks a list that holds a None, so the settings say where the Nones were."""
    present = tuple([t is not None for t in tensors])
    return [t for t in tensors if t is not None], *flatten((settings, present))


def decode(tensors: Sequence[Tensor], structure: str, numbers: list[float]) -> tuple[Any, list[Any]]:
    (settings, present), given = unflatten(structure, tuple(numbers)), iter(tensors)
    return settings, [next(given) if here else None for here in present]


def _decoding(kernel: Kernel) -> Callable[..., list[Tensor]]:
    def run(*arguments: Any) -> list[Tensor]:
        settings, tensors = decode(*arguments)
        return list(kernel(settings, *tensors))

    return run


def _no_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError(
        "stegfast's kernels have first derivatives only. "
        'For others, run the forward pass under stegfast.backend("reference").'
    )


def register(name: str, run: Kernel, fake: Kernel, derivative: Derivative | None = None) -> Kernel:
    """Defines an op, and returns a function that calls it, or goes round the dispatcher when it may."""
    op = _define(name)
    _library.impl(name, _decoding(run), "CompositeExplicitAutograd")
    torch.library.register_fake(op, _decoding(fake), lib=_library)
    if derivative is None:
        torch.library.register_autograd(op, _no_derivative, lib=_library)
        direct = None
    else:
        direct = _differentiable(name, op, run, derivative)

    def call(settings: Any, *tensors: Tensor | None) -> Sequence[Tensor]:
        if is_plain_call(tensors):
            if not needs_grad(tensors):
                return run(settings, *tensors)
            if direct is not None:
                return direct.apply(settings, *tensors)
        return op(*_encode(settings, tensors))

    return call


def _differentiable(name: str, op: Any, run: Kernel, derivative: Derivative) -> Any:
    """Registers the op's derivative, and returns the same as an autograd Function."""
    backward_op = register(f"{name}_backward", derivative.run, derivative.fake)

    def save(ctx: Any, settings: Any, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
        ctx.wanted = Wanted(settings, tuple([t is not None and t.requires_grad for t in tensors]))
        ctx.save_for_backward(*tensors, *derivative.keep(settings, outputs))
        if derivative.depends:
            ctx.sources = [{i for i in each if ctx.wanted.inputs[i]} for each in derivative.depends(settings)]
            ctx.mark_non_differentiable(*compress(outputs, map(not_, ctx.sources)))
            ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grads: Tensors) -> list[Tensor | None]:
        wanted = ctx.wanted
        if derivative.depends:
            reached = set().union(*compress(ctx.sources, (grad is not None for grad in grads)))
            wanted = wanted._replace(inputs=tuple(i in reached for i in range(len(wanted.inputs))))
        found = iter(backward_op(wanted, *grads, *ctx.saved_tensors) if any(wanted.inputs) else ())
        return [next(found) if needed else None for needed in wanted.inputs]

    def forward(ctx: Any, settings: Any, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        outputs = tuple(run(settings, *tensors))
        save(ctx, settings, tensors, outputs)
        return outputs

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        settings, tensors = decode(*inputs)
        ctx.present = [t is not None for t in tensors]
        save(ctx, settings, tensors, output)

    def backward(ctx: Any, grads: Sequence[Tensor]) -> tuple[list[Tensor | None], None, None]:
        return list(compress(differentiate(ctx, grads), ctx.present)), None, None

    torch.library.register_autograd(op, backward, setup_context=setup, lib=_library)
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(lambda ctx, *grads: (None, *differentiate(ctx, grads))),
    }
    return type(f"stegfast_{name}_", (torch.autograd.Function,), methods)


def register_composite(name: str, run: Kernel) -> Kernel:
    """An op that is made of others. Dynamo sees one call, and does not trace the Python behind it."""
    op = _define(name)
    _library.impl(name, _decoding(run), "CompositeImplicitAutograd")

    def call(settings: Any, *tensors: Tensor | None) -> Sequence[Tensor]:
        return op(*_encode(settings, tensors)) if torch.compiler.is_compiling() else run(settings, *tensors)

    return call


def needs_grad(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_plain_call(tensors: Tensors) -> bool:
    """Whether nothing watches this call, so that it may skip the dispatcher's tens of microseconds.

    The dispatcher is also what resolves a lazily negated view.
    """
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for t in tensors:  # noqa: SIM110 (a generator would cost as much as the test)
        if t is not None and (type(t) not in _PLAIN or t.is_neg()):
            return False
    return True
