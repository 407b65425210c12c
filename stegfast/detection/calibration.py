"""Fits a detector's verdicts to a user's own clean images."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import compress
from pathlib import Path

import torch
from torch import nn

from ..data.identity import Identity, identify, photographs
from ..data.mixture import resized
from ..data.seen import seen
from ..data.sources import some
from ..files import StrPath, check_writable
from ..models import Detector
from ..models.storage import for_scoring, is_weights, save
from ..progress import console
from .evidence import Evidence, Unjudgeable
from .exhibits import find, read_all
from .verdicts import LEAST_COVERS, Limits, Sample, limits_of

COPY = "it is a copy of another"


def calibrate(
    model: nn.Module | StrPath,
    covers: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    sizes: Sequence[int] = (),
    same_source: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> nn.Module:
    """Writes `model` to `out` with its threshold set for 1% false alarms on clean `covers`, and returns it.

    Gray and colour images get limits of their own, and a kind with too few keeps those that it had.
    Images that the model trained on, copies, and files that it cannot judge are left out, with a message.

    Args:
        sizes: use each cover at each of these shorter sides, in place of its own.
        same_source: the images to examine will come from the covers' source, so any score over
            the threshold is "stego".
    """
    check_writable(out, overwrite)
    if Path(out).exists() and not is_weights(out):
        raise FileExistsError(f"{out} is not a weights file, so it is not overwritten")
    found = find(covers, out)
    network = for_scoring(model, device)
    if not isinstance(model, nn.Module):
        network.float()
    earlier = limits_of(network)
    for size in sizes:
        network.check_size(size, size)
    samples, left_out = _study(network, found, sizes)
    fitted = {}
    for kind, by_path in samples.items():
        if len(by_path) >= LEAST_COVERS:
            fitted[kind] = Limits.fit(list(by_path.values()), same_source)
        else:
            left_out[f"there are too few {kind} images"] += by_path
    notes = [
        f"left out {len(paths)}, as {cause}: {some(repr(path.name) for path in paths)}"
        for cause, paths in left_out.items()
    ]
    if not fitted:
        raise ValueError(
            "\n".join([f"calibration needs {LEAST_COVERS} usable gray or colour images", *notes])
        )
    for note in notes:
        console.print(note)
    network.card["calibration"] = {kind: asdict(limits) for kind, limits in (earlier | fitted).items()}
    network.card.pop("measured", None)  # under the old limits
    save(network, out)
    return model if isinstance(model, nn.Module) else network.module


def _study(
    network: Detector, covers: Sequence[tuple[Path, bool]], sizes: Sequence[int]
) -> tuple[dict[str, dict[Path, list[Sample]]], dict[str, list[Path]]]:
    """Each usable cover's samples, by kind and path; and the other files, by the cause."""
    samples: dict[str, dict[Path, list[Sample]]] = defaultdict(dict)
    left_out: dict[str, list[Path]] = defaultdict(list)
    candidates = _candidates(network, covers, left_out)
    rivals = defaultdict(list)
    for exhibit in read_all([(path, False) for path in candidates], "calibrating", progress=True):
        if exhibit.planes is None:
            raise ValueError(f"{exhibit.path}: {exhibit.error}")
        distinct = sorted({min(size, *exhibit.planes.shape[1:]) for size in sizes})
        copies = [torch.stack([resized(plane, size) for plane in exhibit.planes]) for size in distinct]
        try:
            found = [Evidence(network, planes) for planes in copies or [exhibit.planes]]
        except Unjudgeable as cause:
            left_out[str(cause)].append(exhibit.path)
            continue
        rivals[found[0].kind, candidates[exhibit.path]].append((exhibit.path, list(map(Sample.of, found))))
    for (kind, _), forms in rivals.items():
        # If one copy is a stego of another, it is the one with the higher score.
        (path, kept), *rest = sorted(forms, key=lambda form: form[1][-1].odds)
        samples[kind][path] = kept
        for path, _ in rest:
            left_out[COPY].append(path)
    return samples, left_out


def _candidates(
    network: Detector, covers: Sequence[tuple[Path, bool]], left_out: dict[str, list[Path]]
) -> dict[Path, str]:
    """The largest copies of the photographs that did not train the model, with their photographs' labels."""
    identities: dict[Path, Identity] = {}
    shapes = {}
    for exhibit in read_all(covers, "reading covers", progress=True):
        if exhibit.planes is None:
            left_out[exhibit.error or f"it is {exhibit.lossy}"].append(exhibit.path)
        else:
            identities[exhibit.path] = identify(exhibit.planes)
            shapes[exhibit.path] = len(exhibit.planes), exhibit.planes[0].numel()
    for path in list(compress(identities, seen(network.card, list(identities.values()), "trained_on"))):
        left_out["the model was trained on it"].append(path)
        del identities[path]
    labels = dict(zip(identities, photographs(list(identities.values())), strict=True))
    largest: dict[tuple[str, int], int] = {}  # pixels, by photograph and number of planes
    for path in sorted(labels, key=shapes.__getitem__, reverse=True):
        planes, pixels = shapes[path]
        if pixels < largest.setdefault((labels[path], planes), pixels):
            left_out[COPY].append(path)
            del labels[path]
    return labels
