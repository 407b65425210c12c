"""What is fused, what is left to torch, and why."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .. import backends
from ..ops.programs import Call
from ..ops.registry import decode
from ..spec.steps import Conv, Fold, Front, Merge, Moments, Pool, Step, Widen
from .capture import captured, original_forward, unwrapped
from .matching import example, name_of, plain_name
from .rewriting import rewrite


class Part(NamedTuple):
    """One call of a kernel, or one op that torch runs."""

    kernel: str  # "sweep" on a CPU, "epilogue" in Triton, "front" for a filter layer, or "torch"
    ops: tuple[str, ...]
    reason: str | None = None  # why torch runs it


@dataclass
class Explanation:
    parts: list[Part] = field(default_factory=list)  # in the order in which they run

    @property
    def fused(self) -> list[Part]:
        return [part for part in self.parts if part.kernel != "torch"]

    @property
    def unfused(self) -> list[Part]:
        return [part for part in self.parts if part.kernel == "torch"]

    def __str__(self) -> str:
        lines = [
            f"{'torch' if reason else 'fused':7}{', '.join(ops)}{f': {reason}' if reason else ''}"
            for _, ops, reason in self.parts
        ]
        return "\n".join([*lines, f"{len(self.fused)} fused passes; {len(self.unfused)} left to torch"])

    __repr__ = __str__


def explain(model: nn.Module, *inputs: Any, **keywords: Any) -> Explanation:
    """How `accelerate(model)` runs on these inputs, in the model's present mode. Print it.

    It calls the model once, and then puts back its state and the random generators.

    >>> model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2))
    >>> print(explain(model, torch.rand(2, 1, 16, 16)))
    fused  conv 3x3 1>8 [0], relu
    torch  max_pool2d: it has no kernel
    1 fused passes; 1 left to torch
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain takes an nn.Module; got {type(model).__name__}")
    model = unwrapped(getattr(model, "_orig_mod", model))
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    watcher = _Watcher({id(tensor): name.removesuffix(".weight") for name, tensor in state.items()})
    before = {
        name: tensor.detach().clone() for name, tensor in state.items() if not nn.parameter.is_lazy(tensor)
    }
    inputs, keywords = torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, (inputs, keywords))
    try:
        with torch.random.fork_rng({tensor.device for tensor in state.values() if tensor.is_cuda}):
            captured(watcher.compile)(original_forward(model), *inputs, **keywords)
    finally:
        for name, tensor in before.items():
            state[name].data.copy_(tensor)
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d) and not any(id(p) in watcher.seen for p in module.parameters()):
            reason = "it was not called, or Dynamo could not capture the code that calls it"
            watcher.parts.append(Part("torch", (f"conv2d [{name}]",), reason))
    return Explanation(watcher.parts)


class _Watcher:
    """A Dynamo back end that notes what each graph does as it runs."""

    def __init__(self, names: dict[int, str]) -> None:
        self.names = names
        self.parts: list[Part] = []
        self.seen: set[int] = set()  # the tensors that entered a graph

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        rewrite(module)
        watcher, ending = self, getattr(module, "compile_subgraph_reason", None)

        class Interpreter(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                watcher.parts += watcher.describe(node, self.fetch_args_kwargs_from_env(node)[0])
                return super().run_node(node)

        def run(*arguments: Any) -> Any:
            self.seen.update(map(id, arguments))
            result = Interpreter(module).run(*arguments)
            if ending is not None and ending.graph_break:
                self.parts.append(Part("torch", ("graph break",), ending.reason.strip().splitlines()[0]))
            return result

        return run

    def describe(self, node: fx.Node, arguments: Sequence[Any]) -> Iterator[Part]:
        if region := node.meta.get("region"):
            program, tensors = region.bind(*arguments)
            reason = None if region.fused else "there is nothing beside it to fuse with"
            yield from self._program(Call.of(program, tensors, region.dtype), tensors, reason)
        elif node.target is torch.ops.stegfast.program.default:
            yield from self._program(*decode(*arguments))
        elif node.target is torch.ops.stegfast.residuals.default:
            yield Part("front", ("filters",))
        elif "unmatched" in node.meta and _is_work(node):
            yield Part("torch", (name_of(node),), node.meta["unmatched"])

    def _program(self, call: Call, tensors: Sequence[Tensor], reason: str | None = None) -> Iterator[Part]:
        names = {slot: self.names.get(id(t)) for slot, t in zip(call.program.inputs, tensors, strict=True)}

        def label(step: Step) -> str:
            name = names.get(step.op.weight) if isinstance(step.op, Conv) else None
            return f"{_title(step)} [{name}]" if name else _title(step)

        if reason := reason or backends.obstacle(tensors[0], call.dtype):
            yield from (Part("torch", (label(step),), reason) for step in call.program.steps)
            return
        for run in call.plan(tensors).runs:
            first = run.program.steps[0]
            if isinstance(first.op, Fold | Merge | Widen):
                names[first.result] = names.get(first.source)
            else:
                yield Part(run.kernel, tuple(map(label, run.program.steps)), run.reason)


def _is_work(node: fx.Node) -> bool:
    """Whether it computes on feature maps or weights, and is not a view, a size or a counter."""
    value, (name, in_place) = example(node), plain_name(node)
    return (
        value is not None
        and value.is_floating_point()
        and name != "getitem"
        and (in_place or not value._is_view())
    )


def _title(step: Step) -> str:
    op = step.op
    if isinstance(op, Conv | Pool):
        stencil = op.stencil
        size = f"{stencil.rows}x{stencil.columns}" + (f"/{stencil.stride}" if stencil.stride > 1 else "")
        if isinstance(op, Pool):
            return "pad" if size == "1x1" else f"pool {size}"
        return (
            f"conv {size} {op.inputs}>{op.outputs}"
            + (f" in {op.groups} groups" if op.groups > 1 else "")
            + (" in 16 bits" if op.shorts else "")
        )
    return "filters" if isinstance(op, Front) else "statistics" if isinstance(op, Moments) else op.kind
