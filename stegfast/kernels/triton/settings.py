"""An `Epilogue` as its kernels get it: facts that are compiled in, and numbers that are not."""

from dataclasses import dataclass

import numpy as np

from ...spec.epilogue import MAX_NUMBERED, NO_POOL, Epilogue, numbers
from .launch import cdiv

PARTS = "before", "between", "after"


@dataclass(frozen=True)
class Settings:
    """No NamedTuple, since Triton would take it apart, and it cannot hold strings in inner tuples."""

    chains: tuple[tuple[tuple[str, int], ...], ...]  # in each part, each activation's kind and argument
    eps: float
    channels: int
    z_width: int  # channels in memory, with the padding
    skip_width: int
    out_width: int
    span: int  # the channels of a tile
    pools: bool  # if not, each pixel is its own window, and needs no row or column
    rows: int
    columns: int
    stride: int
    top: int
    left: int
    count_padding: bool
    down: int  # the most windows over a pixel, along each axis
    across: int

    def length(self, part: str) -> int:
        return len(self.chains[PARTS.index(part)])

    def kind(self, part: str, i: int) -> str:
        return self.chains[PARTS.index(part)][i][0]

    def argument(self, part: str, i: int) -> int:
        return self.chains[PARTS.index(part)][i][1]


def split(epilogue: Epilogue, z_width: int, skip_width: int, span: int) -> tuple[Settings, list[int]]:
    """Also the arguments. Each is an int64 that holds the two float32 `numbers` of an activation."""
    arguments: list[int] = []

    def place(pair: tuple[float, float] | None) -> int:
        if pair is None:
            return 0
        arguments.append(np.array(pair, "<f4").view("<i8").item())
        return len(arguments) - 1

    rows, columns, stride, padding, _ = epilogue.pool.stencil
    settings = Settings(
        tuple(tuple((op.kind, place(numbers(op))) for op in getattr(epilogue, part)) for part in PARTS),
        *(float(epilogue.eps), epilogue.channels, z_width, skip_width, epilogue.width, span),
        *(epilogue.pool != NO_POOL, rows, columns, stride, padding.top, padding.left),
        *(epilogue.pool.count_padding, cdiv(rows, stride), cdiv(columns, stride)),
    )
    return settings, arguments + [0] * (MAX_NUMBERED - len(arguments))
