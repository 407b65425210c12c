"""Replaces each stretch of matched nodes in a captured graph by a Region.

Three rules keep eager torch's behaviour. Nothing moves past a node that could have an effect. A
value that other code could view, overwrite or keep ends its region, and has the layout that eager
torch gives it. And an in-place op is fused only if nothing else can see the tensor that it overwrites.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from ..spec.steps import Conv, Norm
from .matching import Match, Unmatched, example, layout, match, plain_name
from .regions import Region

# Calls that give the same values for any layout, and neither keep, view nor overwrite their input.
# fmt: off
_INDIFFERENT = {
    "adaptive_avg_pool2d", "adaptive_max_pool2d", "max_pool2d", "mean", "sum", "amax", "amin", "var", "std",
    "cat", "concat", "add", "sub", "mul", "div", "truediv", "neg", "maximum", "minimum",
    "sigmoid", "silu", "gelu", "prelu", "softplus", "conv2d", "size", "dim",
}
# fmt: on


def rewrite(module: fx.GraphModule, inputs: Sequence[Any] = ()) -> Callable[..., Any]:
    """A Dynamo back end. Each node that it leaves to torch has the reason in `meta["unmatched"]`."""
    _Rewriter(module).rewrite()
    module.graph.lint()
    module.recompile()
    return module.forward


def _overwrites(node: Node) -> bool:
    """Whether a call writes to its first argument, or to `out`."""
    name, marked = plain_name(node)
    flagged = (
        name is not None
        and any(argument is True for argument in node.args[1:])
        and example(node) is example(node.args[0])
    )
    return marked or flagged or name == "setitem" or bool(node.kwargs.get("inplace")) or "out" in node.kwargs


def _storage(node: Any) -> int | None:
    value = example(node)
    return None if value is None or value.layout != torch.strided else value.untyped_storage()._cdata


def _snapshot(x: Tensor) -> Tensor:
    return x.clone() if torch.is_grad_enabled() else x


class _Rewriter:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.places = {node: place for place, node in enumerate(self.graph.nodes)}
        self.matches: dict[Node, Match] = {}

    def rewrite(self) -> None:
        for node in list(self.graph.nodes):
            if node.op in ("call_function", "call_method", "call_module"):
                self._match(node)
        # The last place at which each tensor's memory is overwritten by a node left to torch.
        self.overwritten = {
            _storage(node.kwargs.get("out", node.args[0] if node.args else None)): self.places[node]
            for node in self.graph.nodes
            if "unmatched" in node.meta and _overwrites(node)
        }
        regions = self._stretches()
        layouts = self._restore_layouts()
        stand_ins: dict[Node, Node] = {}
        for nodes in regions:
            self._replace(nodes, layouts, stand_ins)
        for node in reversed(self.matches):
            self.graph.erase_node(node)

    def _match(self, node: Node) -> None:
        try:
            found = match(node)
            if found.op is None:
                node.replace_all_uses_with(found.source)
                self.graph.erase_node(node)
                return
            if found.in_place:
                self._detach(node, found.source)
            self.matches[node] = found
        except Unmatched as reason:
            node.meta["unmatched"] = str(reason)

    def _detach(self, node: Node, source: Node) -> None:
        """Lets an in-place op count as one that makes a new tensor."""
        later = [user for user in source.users if self.places[user] > self.places[node]]
        earlier = [user for user in source.users if self.places[user] < self.places[node]]
        if not all(map(self._is_private, (source, *earlier))):
            raise Unmatched("it overwrites a tensor that other code can see")
        for user in later:
            user.replace_input_with(source, node)

    def _is_private(self, node: Node) -> bool:
        """Whether it makes a new tensor, and neither shares nor minds the memory of its inputs."""
        if node in self.matches:
            return True
        indifferent = (
            "unmatched" in node.meta and plain_name(node)[0] in _INDIFFERENT and not _overwrites(node)
        )
        return indifferent and (example(node) is None or layout(node) is not None)

    def _is_exposed(self, node: Node) -> bool:
        return not all(map(self._is_private, node.users))

    def _stretches(self) -> list[list[Node]]:
        stretches: list[list[Node]] = [[]]
        for node in self.graph.nodes:
            current = stretches[-1]
            if node in self.matches:
                if self._reads_moved_statistics(node, current) or self._reads_a_weight_from(node, current):
                    stretches.append(current := [])
                current.append(node)
                if self._is_exposed(node):
                    stretches.append([])
            elif not self._may_go_first(node, current):
                stretches.append([])
        return [nodes for nodes in stretches if nodes]

    def _reads_a_weight_from(self, node: Node, stretch: list[Node]) -> bool:
        """A weight may be computed by what looks like steps, but a region needs it before it starts."""
        op = self.matches[node].op
        return isinstance(op, Conv) and op.weight in stretch

    def _reads_moved_statistics(self, node: Node, stretch: list[Node]) -> bool:
        """A region moves running statistics at its end, so nothing in it may depend on them."""
        norms = [
            op for op in (self.matches[each].op for each in stretch) if isinstance(op, Norm) and op.batch
        ]
        op = self.matches[node].op
        moved = {_storage(each) for norm in norms for each in (norm.mean, norm.variance)} - {None}
        return not (isinstance(op, Norm) and op.batch) and any(
            _storage(each) in moved for each in node.all_input_nodes
        )

    def _may_go_first(self, node: Node, stretch: list[Node]) -> bool:
        """Whether it may run before the stretch, since a region runs where its last node stood."""
        if any(each in stretch for each in node.all_input_nodes):
            return False
        value = node.meta.get("example_value")
        counts_batch = (
            plain_name(node) == ("add", True) and isinstance(value, Tensor) and value.dtype == torch.int64
        )
        return (
            node.op in ("placeholder", "get_attr")
            or counts_batch
            or isinstance(value, torch.SymInt | torch.SymFloat)
        )

    def _restore_layouts(self) -> dict[Node, torch.memory_format | None]:
        """Channels last spreads through indifferent nodes, up to those whose values are exposed.

        Returns the layout that each exposed, matched node must have.
        """
        loose, layouts = set(), {}
        for node in list(self.graph.nodes):
            if node in self.matches or (
                self._is_private(node) and any(each in loose for each in node.all_input_nodes)
            ):
                if not self._is_exposed(node):
                    loose.add(node)
                elif node in self.matches:
                    layouts[node] = layout(node)
                elif example(node) is not None:
                    with self.graph.inserting_after(node):
                        restored = self.graph.call_method(
                            "contiguous", (node,), {"memory_format": layout(node)}
                        )
                    node.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
                    node.meta["restored"] = restored
        return layouts

    def _replace(
        self, nodes: list[Node], layouts: dict[Node, torch.memory_format | None], stand_ins: dict[Node, Node]
    ) -> None:
        outputs = [node for node in nodes if not node.users or any(user not in nodes for user in node.users)]
        region = Region(
            {node: self.matches[node] for node in nodes}, {node: layouts.get(node) for node in outputs}
        )
        with self.graph.inserting_before(nodes[-1]):
            arguments = []
            for node in region.inputs:
                argument = stand_ins.get(node) or node.meta.get("restored", node)
                # Our backward pass reads every input again, even where torch's would not.
                if (
                    node in region.features
                    and self.overwritten.get(_storage(node), -1) > self.places[nodes[-1]]
                ):
                    argument = self.graph.call_function(_snapshot, (argument,))
                arguments.append(argument)
            call = self.graph.call_function(region.as_function(), tuple(arguments))
            call.meta["region"] = region
            for i, node in enumerate(outputs):
                stand_ins[node] = self.graph.call_function(operator.getitem, (call, i))
                node.replace_all_uses_with(stand_ins[node], lambda user: user not in self.matches)
