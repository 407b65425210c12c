"""Fits a detector's verdicts to a user's own clean images."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data.identity import Identity, identify, photographs
from ..data.mixture import grainier, resized, varied
from ..data.seen import seen
from ..data.sources import some
from ..embedding import embed_one
from ..files import StrPath, check_writable
from ..models import Detector
from ..models.detector import KINDS
from ..models.storage import for_scoring, is_weights, save
from ..progress import console
from . import excuses, jpeg_history
from .examination import score
from .inputs import InputFile, find, read_all
from .limits import Limits, Sample, Study, limits_of
from .network import Scores, Unjudgeable
from .pixels import mosaic

LEAST_COVERS = 20
TRIAL, TRIAL_SIDE = "s-uniward", 512  # a larger cover is tried on a mosaic
PAYLOADS, DEVIATIONS = (0.3, 0.5), (0.2, 0.5)  # the ranges that trials draw from
COPY = "it is a copy of another"


def calibrate(
    model: nn.Module | StrPath,
    covers: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    sizes: Sequence[int] = (),
    edits: int = 0,
    same_source: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> nn.Module:
    """Writes `model` to `out` with its threshold set for 1% false alarms on clean `covers`, and returns it.

    Gray and colour images get limits of their own, and a kind with too few keeps those that it had.
    A model that was trained on JPEG files is calibrated on JPEG files.
    Images that the model trained on, copies, and files that it cannot judge are left out, with a message.

    Args:
        sizes: use each cover at each of these shorter sides, in place of its own.
        edits: also use this many edited copies of each, such as sharpened, resized or once a JPEG.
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
    if edits < 0:
        raise ValueError(f"edits is a number of copies, from 0; got {edits}")
    if network.judges_jpeg and (sizes or edits):
        raise ValueError("the model judges JPEG files, which cannot be resized or edited")
    for size in sizes:
        network.check_size(size, size)
    studies, left_out = _study_all(network, found, sizes, edits)
    fitted = {}
    for kind, by_path in studies.items():
        if len(by_path) >= LEAST_COVERS:
            fitted[kind] = Limits.fit(list(by_path.values()), same_source)
        else:
            left_out[f"there are too few {kind} images"] += by_path
    notes = [
        f"left out {len(paths)}, as {cause}: {some(repr(path.name) for path in paths)}"
        for cause, paths in left_out.items()
    ]
    if not fitted:
        wanted = "JPEG files" if network.judges_jpeg else "gray or colour images"
        raise ValueError("\n".join([f"calibration needs {LEAST_COVERS} usable {wanted}", *notes]))
    for note in notes:
        console.print(note)
    network.card["calibration"] = {kind: asdict(limits) for kind, limits in (earlier | fitted).items()}
    network.card.pop("measured", None)  # under the old limits
    save(network, out)
    return model if isinstance(model, nn.Module) else network.module


def _study_all(
    network: Detector, covers: Sequence[tuple[Path, bool]], sizes: Sequence[int], edits: int
) -> tuple[dict[str, dict[Path, Study]], dict[str, list[Path]]]:
    """Each usable cover's study, by kind and path; and the other files, by the cause."""
    studies: dict[str, dict[Path, Study]] = defaultdict(dict)
    left_out: dict[str, list[Path]] = defaultdict(list)
    candidates = _candidates(network, covers, left_out)
    rivals = defaultdict(list)
    for file in read_all([(path, False) for path in candidates], "calibrating", progress=True):
        if file.error:
            raise ValueError(f"{file.path}: {file.error}")
        try:
            kind, study = _study(network, file, sizes, edits)
        except Unjudgeable as cause:
            left_out[str(cause)].append(file.path)
        else:
            rivals[kind, candidates[file.path]].append((file.path, study))
    for (kind, _), forms in rivals.items():
        # If one copy is a stego of another, it is the one with the higher score.
        (path, kept), *rest = sorted(forms, key=lambda form: form[1].plain[-1].odds)
        studies[kind][path] = kept
        for path, _ in rest:
            left_out[COPY].append(path)
    return studies, left_out


def _study(network: Detector, file: InputFile, sizes: Sequence[int], edits: int) -> tuple[str, Study]:
    """The cover's kind, and its study. A JPEG file is only scored, since nothing can be tried on it."""
    if file.lossy or file.planes is None or network.judges_jpeg:
        scores = score(file, network)
        only = Sample(scores.odds, scores.pixels.numel(), excused=False, probe=None)
        return scores.kind, Study([only], profiles=[scores.profile])
    study, cover = Study(), file.planes.squeeze(0)
    random = np.random.default_rng(int(file.sha256 or "0", 16))

    def read(pixels: Tensor) -> Scores:
        scores = Scores(network, pixels.view(-1, *pixels.shape[-2:]))
        study.profiles.append(scores.profile)
        return scores

    def sample(pixels: Tensor) -> Sample:
        scores, planes = read(pixels), pixels.view(-1, *pixels.shape[-2:]).numpy()
        excused = jpeg_history.examine(planes) or excuses.examine_levels(planes).outcome == "unsure"
        probe = excuses.probe(scores) if scores.odds > 0 and not excused else None
        return Sample(scores.odds, planes[0].size, bool(excused), probe)

    for size in sorted({min(size, *cover.shape[-2:]) for size in sizes}) or [None]:
        study.plain.append(sample(pixels := resized(cover, size) if size else cover))
        part = pixels if network.fixed_size else torch.from_numpy(mosaic(pixels.numpy(), TRIAL_SIDE))
        with contextlib.suppress(Unjudgeable, ValueError):  # too flat to hold the payload
            stego = read(embed_one(part, TRIAL, random.uniform(*PAYLOADS), seed=0))
            noisy = read(grainier(part, random.uniform(*DEVIATIONS), random))
            study.trials.append((excuses.probe(stego), excuses.probe(noisy)))
        for _ in range(edits):
            with contextlib.suppress(Unjudgeable):
                study.edited.append(sample(varied(cover, size, random)))
    return KINDS[len(file.planes)], study


def _candidates(
    network: Detector, covers: Sequence[tuple[Path, bool]], left_out: dict[str, list[Path]]
) -> dict[Path, str]:
    """The largest copies of the photographs that did not train the model, with their photographs' labels."""
    identities: dict[Path, Identity] = {}
    shapes = {}
    for file in read_all(covers, "reading covers", progress=True):
        if file.planes is None or (file.lossy and not network.judges_jpeg):
            left_out[file.error or f"it is {file.lossy}"].append(file.path)
        else:
            identities[file.path] = identify(file.planes)
            shapes[file.path] = len(file.planes), file.planes[0].numel()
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
