"""A stretch of a captured graph that runs as one program."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import reference
from ..ops.programs import run
from ..spec.steps import Conv, Norm, Pool, Program, Scale, Slot, Step
from ..spec.tape import dropout_mask
from .matching import Match, example


class Region:
    """Takes the values of `inputs`, and gives those of `outputs`, each in its layout if it is given one."""

    def __init__(
        self, matches: Mapping[Node, Match], outputs: Mapping[Node, torch.memory_format | None]
    ) -> None:
        slots: dict[Any, Slot] = {}  # by a feature map's node, or by a node and the role of another tensor

        def slot(key: Any) -> Slot:
            return slots.setdefault(key, len(slots))

        steps: list[Step] = []
        self.dropouts: list[tuple[Slot, float]] = []  # what each drops from, and its chance
        self.settings: list[
            tuple[int, str, Node]
        ] = []  # a step's place, its op's field, and the number for it
        for node, found in matches.items():
            op: Any = found.op
            source = slot(found.source)
            for name, field in op._asdict().items():
                if example(field) is not None:
                    op = op._replace(**{name: slot(field if name == "other" else (field, "parameter"))})
                elif isinstance(field, Node):
                    self.settings.append((len(steps), name, field))
            if found.dropout:
                op = Scale(mask=slot((node, "mask")))
                self.dropouts.append((source, found.dropout))
            steps.append(Step(op, source, slot(node)))
        features = [key for key in slots if isinstance(key, Node) and key not in matches]
        parameters, masks = (
            [key for key in slots if isinstance(key, tuple) and key[1] == role]
            for role in ("parameter", "mask")
        )
        self.features = set(features)
        self.inputs = [*(node for *_, node in self.settings), *features, *(node for node, _ in parameters)]
        self.program = Program(
            inputs=tuple(slots[key] for key in (*features, *parameters, *masks)),
            steps=tuple(steps),
            outputs=tuple(slots[node] for node in outputs),
            planar=tuple(
                slots[node] for node, wanted in outputs.items() if wanted == torch.contiguous_format
            ),
        )
        self.results = [(node.meta["example_value"].dtype, wanted) for node, wanted in outputs.items()]
        self.dtype = reduce(torch.promote_types, (dtype for dtype, _ in self.results))
        # Activations and sums alone are one pass over memory in torch too.
        self.fused = any(isinstance(step.op, Conv | Norm | Pool) for step in steps)

    def bind(self, *values: Any) -> tuple[Program, list[Tensor]]:
        """The program for this call, and its tensors, with dropout's masks freshly drawn."""
        program, tensors = self.program, list(values[len(self.settings) :])
        if self.settings:
            steps: list[Any] = list(program.steps)
            for (place, name, _), number in zip(self.settings, values, strict=False):
                steps[place] = steps[place]._replace(op=steps[place].op._replace(**{name: number}))
            program = program._replace(steps=tuple(steps))
        if self.dropouts:
            shapes = program.shapes([t.shape for t in tensors] + [()] * len(self.dropouts))
            tensors += [dropout_mask(tensors[0], *shapes[slot][:2], chance) for slot, chance in self.dropouts]
        return program, tensors

    def as_function(self) -> Callable[..., list[Tensor]]:
        """A graph's code can call only what has a name."""

        def region(*values: Any) -> list[Tensor]:
            outputs = (run if self.fused else reference.run)(*self.bind(*values), self.dtype)
            return [
                out.to(dtype) if wanted is None else out.to(dtype).contiguous(memory_format=wanted)
                for out, (dtype, wanted) in zip(outputs, self.results, strict=True)
            ]

        return region
