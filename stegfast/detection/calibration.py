"""Fits a detector's verdicts to a user's own clean images."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from ..backends import choose_device
from ..data.embedding import fingerprint
from ..data.mixture import resized
from ..data.sources import some
from ..files import StrPath, check_writable
from ..models import Network
from ..models.storage import load, save
from ..progress import console
from .evidence import Evidence, Unjudgeable
from .exhibits import find, read_all
from .tiling import Scanner
from .verdicts import LEAST_COVERS, Limits, Sample, limits_of


def calibrate(
    model: StrPath,
    covers: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    sizes: Sequence[int] = (),
    same_source: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> Network:
    """Writes `model` to `out` with its threshold set for 1% false alarms on clean `covers`, and returns it.

    Gray and colour images get limits of their own, and a kind with too few keeps those that it had.
    Images that the model trained on, copies, and files that it cannot judge are left out, with a message.

    Args:
        sizes: use each cover at each of these shorter sides, in place of its own.
        same_source: the images to examine will come from the covers' source, so any score over
            the threshold is "stego".
    """
    check_writable(out, overwrite)
    if Path(out).exists():
        try:
            load(out)
        except ValueError:
            raise FileExistsError(f"{out} is not a weights file, so it is not overwritten") from None
    found = find(covers, out)
    network = load(model).to(choose_device(device), torch.float32)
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
    return network


def _study(
    network: Network, covers: Sequence[tuple[Path, bool]], sizes: Sequence[int]
) -> tuple[dict[str, dict[Path, list[Sample]]], dict[str, list[Path]]]:
    """Each usable cover's samples, by kind and path; and the other files, by the cause."""
    samples: dict[str, dict[Path, list[Sample]]] = defaultdict(dict)
    left_out = defaultdict(list)
    scanner = Scanner(network)
    known = dict.fromkeys(network.card.get("trained_on", ()), "the model was trained on it")
    for exhibit in read_all(covers, "calibrating", progress=True):
        try:
            if exhibit.planes is None:
                raise Unjudgeable(exhibit.error or f"it is {exhibit.lossy}")
            if (print_ := fingerprint(exhibit.planes.squeeze(0))) in known:
                raise Unjudgeable(known[print_])
            known[print_] = "it is a copy of another"
            distinct = sorted({min(size, *exhibit.planes.shape[1:]) for size in sizes})
            copies = [torch.stack([resized(plane, size) for plane in exhibit.planes]) for size in distinct]
            found = [Evidence(scanner, planes) for planes in copies or [exhibit.planes]]
            samples[found[0].kind][exhibit.path] = [Sample.of(evidence) for evidence in found]
        except Unjudgeable as cause:
            left_out[str(cause)].append(exhibit.path)
    return samples, left_out
