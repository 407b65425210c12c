"""Recognises a photograph after resizing, re-encoding, embedding and central crops.

All of these keep the centre. So a signature describes rings about the centre, whose radii fall by equal
factors: resizing loses inner rings, and cropping loses outer ones. Two images show one photograph if their
signatures agree once one is shifted along the other. The exact hash serves where an image is too flat.
"""

import base64
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress, product

import numpy as np
import torch
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from ..embedding import fingerprint

# Cards store signatures, so these six are part of the weights format.
ANGLES = 32
RINGS = 3  # an octave
WIDTH = 0.13  # of a cell's Gaussian, in radians and in log radius
LEAST_RADIUS = 5  # in pixels
NOISE = 3.0  # in gray levels, at a radius of one pixel: a fainter response counts for less
PATCH = 64  # the side to which each octave is resampled

PHASES = 4  # an image at hand has this many rings for each stored one, so that any scale lines up
LEAST_RINGS = 4  # in common
# The least atanh(correlation) * sqrt(octaves in common) of a match, by the octaves between the two sizes.
# Two shots of one scene have one size, and agree better than a thumbnail does with its original.
AGREEMENT = {0: 1.75, 2: 1.25}
_ROWS = 2048  # signatures in one matrix product


@dataclass(frozen=True)
class Identity:
    hashes: tuple[str, ...]  # the first is that of its own pixels
    signatures: tuple[np.ndarray, ...] = ()  # int8 (rings * PHASES, ANGLES), outermost first; one a view

    def stored(self) -> set[str]:
        """Its signatures as a card holds them: the bits of the cells that are +1, then of those at -1."""
        cells = [_coarse(signature) for signature in self.signatures]
        return {base64.b64encode(np.packbits([each > 0, each < 0]).tobytes()).decode() for each in cells}


def _decode(text: str) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8))
    up, down = bits.view(np.int8).reshape(2, -1, ANGLES)
    return up - down


def _coarse(signature: np.ndarray) -> np.ndarray:
    return np.sign(signature[::PHASES]) * (abs(signature[::PHASES]) > 40)


def identify(planes: Tensor, others: Iterable[Tensor] = ()) -> Identity:
    """Of a uint8 image, (H, W) or (1 or 3, H, W). `others` are further gray forms of it, such as upright."""
    pixels = planes.squeeze(0) if planes.dim() == 3 else planes
    gray = pixels.numpy()
    if pixels.dim() == 3:
        gray = np.asarray(Image.merge("RGB", [Image.fromarray(plane) for plane in gray]).convert("L"))
    signatures = [each for form in (gray, *(other.numpy() for other in others)) for each in _views(form)]
    return Identity((fingerprint(pixels),), tuple(each for each in signatures if each.any()))


def _views(gray: np.ndarray) -> Iterator[np.ndarray]:
    (height, width), radius = gray.shape, min(gray.shape) / 2
    if radius < 3 * LEAST_RADIUS:
        return
    image = Image.fromarray(gray)
    yield _signature(image, width / 2, height / 2, radius)
    if max(height, width) > 2.02 * radius:  # as if resized to a square
        side = min(height, width, 512)
        yield _signature(image.resize((side, side), Image.Resampling.BICUBIC), *[side / 2] * 3)
    if height % 2 or width % 2:  # a crop of the other parity lies half a pixel off, which small rings feel
        for off in (-0.5, 0.5):
            x, y = (side / 2 + off * (side % 2) for side in (width, height))
            yield _signature(image, x, y, min(radius - 0.5, 64))


def _signature(image: Image.Image, x: float, y: float, radius: float) -> np.ndarray:
    rings = int(RINGS * PHASES * math.log2(radius / LEAST_RADIUS)) + 1
    levels, patches = image.convert("F"), []
    for octave in range(math.ceil(rings / (RINGS * PHASES))):
        reach = radius / 2**octave
        box = (x - reach, y - reach, x + reach, y + reach)
        patches.append(np.asarray(levels.resize((PATCH, PATCH), Image.Resampling.BICUBIC, box)).ravel())
    centred = torch.from_numpy(np.stack(patches))
    centred -= centred.mean(1, keepdim=True)
    cells = (centred @ _filters()).view(-1, ANGLES)[:rings]
    if cells.abs().max() < 1e-3:  # rounding alone
        return np.zeros(cells.shape, np.int8)
    # Cells count nearly alike, or one strong edge would match any other edge in its place.
    noise = NOISE / radius * 2 ** (torch.arange(rings)[:, None] / (RINGS * PHASES))
    cells /= (cells.square() + cells.abs().median(1, keepdim=True).values.square() / 2 + noise**2).sqrt()
    return (cells * (127 / cells.abs().max())).round().to(torch.int8).numpy()


@cache
def _filters() -> Tensor:
    """(PATCH², an octave's cells): Gaussian derivatives along both the radius and the angle.

    They ignore what many photographs share: a gradient, vignetting, and a horizon through the centre.
    """
    y, x = (np.mgrid[:PATCH, :PATCH].reshape(2, -1) + 0.5) / (PATCH / 2) - 1
    log_radius, planar = np.log(np.hypot(x, y)), np.stack([np.ones_like(x), x, y])
    filters = []
    for ring, angle in product(range(RINGS * PHASES), range(ANGLES)):
        along = (log_radius + ring * math.log(2) / (RINGS * PHASES)) / WIDTH + 2.5
        across = ((np.arctan2(y, x) - 2 * np.pi * angle / ANGLES + np.pi) % (2 * np.pi) - np.pi) / WIDTH
        window = np.exp(-(along**2 + across**2) / 2 - 2 * log_radius)
        taps, fit = along * across * window, window * planar
        filters.append((taps - np.linalg.solve(planar @ fit.T, planar @ taps) @ fit) / window.sum())
    return torch.from_numpy(np.stack(filters, 1).astype(np.float32))


def _batches(signatures: Iterable[tuple[int, np.ndarray]]) -> list[tuple[np.ndarray, Tensor]]:
    """Signatures of one length, stacked, with the numbers of their owners."""
    by_length = defaultdict(list)
    for owner, signature in signatures:
        by_length[len(signature)].append((owner, signature))
    parts = [same[i : i + _ROWS] for same in by_length.values() for i in range(0, len(same), _ROWS)]
    stacked = [map(np.stack, zip(*part, strict=True)) for part in parts]
    return [(owners, torch.from_numpy(cells)) for owners, cells in stacked]


def _matches(
    identities: Sequence[Identity], stored: Iterable[tuple[int, np.ndarray]], either_way: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places in `identities`, and the owners of the `stored` signatures that they match.

    A stored one may be a crop of the one at hand; `either_way`, the one at hand may also be the crop.
    """
    at_hand = _batches((i, each) for i, identity in enumerate(identities) for each in identity.signatures)
    for (rows, fine), (columns, coarse) in product(at_hand, _batches(stored)):
        octaves_apart = abs(math.ceil(fine.shape[1] / PHASES) - coarse.shape[1]) / RINGS
        agreement = np.interp(octaves_apart, list(AGREEMENT), list(AGREEMENT.values()))
        for shift in range(-PHASES * coarse.shape[1] if either_way else 0, fine.shape[1]):
            a, b = fine[:, max(shift, shift % PHASES) :: PHASES], coarse[:, max(0, -(shift // PHASES)) :]
            if (rings := min(a.shape[1], b.shape[1])) >= LEAST_RINGS:
                a, b = (normalize(each[:, :rings].flatten(1).float()) for each in (a, b))
                correlations, least = a @ b.T, math.tanh(agreement / math.sqrt(rings / RINGS))
                some = (correlations.amax(1) > least).numpy()  # far faster than searching every row
                if some.any():
                    i, j = np.nonzero(correlations.numpy()[some] > least)
                    yield rows[some][i], columns[j]


def photographs(identities: Sequence[Identity]) -> list[str]:
    """For each image, a label that all the copies of its photograph share: the least of their hashes."""
    first_with: dict[str, int] = {}
    links = [
        [i, first_with.setdefault(h, i)] for i, identity in enumerate(identities) for h in identity.hashes
    ]
    stored = [(i, _coarse(each)) for i, identity in enumerate(identities) for each in identity.signatures]
    found = [np.reshape(links, (-1, 2)).T, *map(np.stack, _matches(identities, stored, either_way=False))]
    edges = np.concatenate(found, 1).astype(np.int32)
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), (len(identities),) * 2)
    groups, labels = connected_components(graph, directed=False)[1], dict[int, str]()
    for group, identity in zip(groups, identities, strict=True):
        labels[group] = min(labels.get(group, identity.hashes[0]), identity.hashes[0])
    return [labels[group] for group in groups]


def recognised(
    identities: Sequence[Identity], hashes: Collection[str], signatures: Iterable[str]
) -> np.ndarray:
    """Whether each image shows a photograph that has one of these hashes or stored signatures.

    An image that is recognised also gives away its copies among the others, even if only by its hash.
    """
    hashes = set(hashes)
    found = fresh = np.array([not hashes.isdisjoint(identity.hashes) for identity in identities], bool)
    known, tried = set(signatures), set[str]()
    while known := known.union(*(each.stored() for each in compress(identities, fresh))) - tried:
        rest, fresh = np.flatnonzero(~found), np.zeros_like(found)
        for rows, _ in _matches(
            list(compress(identities, ~found)), enumerate(map(_decode, known)), either_way=True
        ):
            fresh[rest[rows]] = True
        found, tried = found | fresh, tried | known
    return found
