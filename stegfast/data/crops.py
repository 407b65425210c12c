"""Random crops, flips and quarter turns, as the places of their pixels."""

import numpy as np

JPEG_GRID = 8


def crops(
    shapes: np.ndarray, side: int | None, random: np.random.Generator, grid: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """For (n, 2) `shapes`: rows (n, h) and columns (n, w), whose numbers add up to a place in a plane.

    Crops are at most `side` square, and no larger than the smallest image. Their edges lie on
    multiples of `grid`, so flips keep a JPEG's blocks in place too.
    """
    steps = np.stack([shapes[:, 1], np.ones(len(shapes), int)], 1)
    tall = shapes[:, :1] > shapes[:, 1:]  # these lie on their side
    shapes, steps = (np.where(tall, each[:, ::-1], each) for each in (shapes, steps))
    sizes, draws = shapes.min(0).clip(max=side or 2**31) // grid * grid, random.random((len(shapes), 5))
    corners = (draws[:, :2] * ((shapes - sizes) // grid + 1)).astype(np.int64) * grid

    def line(axis: int) -> np.ndarray:
        along = np.arange(sizes[axis])
        along = np.where(draws[:, [2 + axis]] < 0.5, along, along[::-1])
        return (corners[:, [axis]] + along) * steps[:, [axis]]

    rows, columns = line(0), line(1)
    if sizes[0] != sizes[1]:  # then all turn, or none
        return (columns, rows) if random.random() < 0.5 else (rows, columns)
    turned = draws[:, [4]] < 0.5
    return np.where(turned, columns, rows), np.where(turned, rows, columns)
