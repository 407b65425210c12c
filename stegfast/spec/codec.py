"""The one way that settings cross a torch op, which takes only flat arguments.

The structure goes as JSON, with every field's name. The numbers go apart, because a graph that is
being compiled may hold them as symbols, which have no text.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

_RECORDS: dict[str, type] = {}


def record[Record: type](kind: Record) -> Record:
    """Lets a NamedTuple cross an op."""
    _RECORDS[kind.__name__] = kind
    return kind


def flatten(settings: Any) -> tuple[str, list[float]]:
    """Takes records, tuples, numbers, strings, dtypes and None.

    >>> flatten((2, "relu", 0.5))
    ('["int","=relu","float"]', [2.0, 0.5])
    """
    numbers: list[float] = []
    return _structure(settings, numbers), numbers


def _structure(value: Any, numbers: list[float]) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, str):
        return f'"={value}"'
    if isinstance(value, torch.dtype):
        return f'"{value}"'
    if not isinstance(value, tuple):
        numbers.append(float(value))
        return '"int"' if isinstance(value, int) else '"float"'
    if not hasattr(value, "_fields"):
        return "[" + ",".join([_structure(item, numbers) for item in value]) + "]"
    fields = [f'"{name}":{_structure(getattr(value, name), numbers)}' for name in value._fields]
    return f'{{"{type(value).__name__}":{{{",".join(fields)}}}}}'


@lru_cache(maxsize=1024)
def unflatten(structure: str, numbers: tuple[float, ...]) -> Any:
    return _rebuild(json.loads(structure), iter(numbers))


def _rebuild(node: Any, numbers: Iterator[float]) -> Any:
    if isinstance(node, dict):
        ((kind, fields),) = node.items()
        return _RECORDS[kind](**{name: _rebuild(field, numbers) for name, field in fields.items()})
    if isinstance(node, list):
        return tuple(_rebuild(item, numbers) for item in node)
    if node in ("int", "float"):
        return int(next(numbers)) if node == "int" else next(numbers)
    if isinstance(node, str):
        return node[1:] if node.startswith("=") else getattr(torch, node.removeprefix("torch."))
    return node
