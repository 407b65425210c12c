"""Examines files, and gives a finding for each."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from .. import failures
from ..files import StrPath, sha256
from ..models import Detector
from ..models.foreign import is_import_path
from ..models.storage import SHIPPED, checksum, for_scoring, locate
from .examination import examine
from .inputs import InputFile, find, read_all
from .limits import Limits, limits_of
from .results import OUTSIDE_DATA, Map
from .verdicts import Verdict, decide

NO_HEATMAP = "no heatmap"
ROW = "{:14}{:8}{:15}{:>8}{:>11}  {:14.12}{:14.12}{}"


@dataclass(frozen=True)
class Finding:
    """What `detect` says of one file. Scores are the model's, and run from 0, cover, to 1, stego."""

    path: str
    verdict: Verdict
    reason: str | None = None
    score: float | None = None
    plane_scores: list[float] | None = None  # where a model for gray images scores red, green and blue
    threshold: float | None = None  # the model calls "stego" only a score above it
    sha256: str | None = None
    model_sha256: str | None = None
    heatmap: str | None = None
    decided_by: str | None = None  # the name of one of the `tests`
    tests: list[dict[str, Any]] = field(default_factory=list, hash=False)  # each that applied, as a `Result`

    HEADING: ClassVar = ROW.format(
        "verdict", "score", "decided by", "value", "threshold", "file hash", "model hash", "path"
    )

    @property
    def cause(self) -> str:
        """The reason without this file's own figures, to count files by."""
        return re.split(r"[:;]| \(", self.reason or "every test that applies was passed")[0]

    def __str__(self) -> str:
        """A row under HEADING. Unprintable characters are escaped, so a file's name cannot forge a row."""
        decider = next((test for test in self.tests if test["test"] == self.decided_by), {})
        row = ROW.format(
            self.verdict,
            _figure(self.score),
            self.decided_by or "-",
            *(_figure(decider.get(key)) for key in ("value", "threshold")),
            *(digest or "-" for digest in (self.sha256, self.model_sha256)),
            self.path,
        )
        planes = self.plane_scores and "R {:.4f}, G {:.4f}, B {:.4f}".format(*self.plane_scores)
        return printable(row + "".join(f"  [{note}]" for note in (self.reason, planes) if note))


def _figure(value: float | None) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) <= 1 else f"{value:.1f}"
    return "-" if value is None else str(value)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def detect(
    paths: StrPath | Iterable[StrPath],
    model: nn.Module | StrPath | None = None,
    *,
    heatmaps: StrPath | None = None,
    device: str | None = None,
    progress: bool = False,
) -> Iterator[Finding]:
    """A finding for each file in `paths` or under them, as it is made. A bad file gets the verdict "error".

    Args:
        model: a module, a weights file or the name of shipped weights; by default, "default".
        heatmaps: a folder for pictures of where the evidence lies, apart from `paths`.
    """
    found = find(paths, heatmaps)
    model = SHIPPED["default"] if model is None else model
    network = for_scoring(model, device)
    if isinstance(model, nn.Module) or is_import_path(model):
        model_sha256 = checksum(network)
    else:
        network, model_sha256 = network.float(), sha256(locate(model))
    examiner = _Examiner(
        network, limits_of(network), model_sha256, None if heatmaps is None else Path(heatmaps)
    )
    if examiner.heatmaps is not None:
        examiner.heatmaps.mkdir(parents=True, exist_ok=True)
    return map(examiner.finding, read_all(found, "examining", progress))


@dataclass
class _Examiner:
    model: Detector
    limits: dict[str, Limits]
    model_sha256: str
    heatmaps: Path | None

    def finding(self, file: InputFile) -> Finding:
        failure = Finding(
            str(file.path), "error", file.error, sha256=file.sha256, model_sha256=self.model_sha256
        )
        if file.error:
            return failure
        try:
            results, scores, limits = examine(file, self.model, self.limits, mapped=self.heatmaps is not None)
        except Exception as error:  # such as too little memory, which the next file may not need
            return replace(failure, reason=failures.cause(error))
        verdict, decider = decide(results)
        unexamined = [r.reason for r in results if r.test == OUTSIDE_DATA and r is not decider]
        finding = replace(
            failure,
            verdict=verdict,
            reason=_joined(decider.reason, *unexamined),
            score=scores.score if scores else None,
            plane_scores=scores.plane_scores if scores else None,
            threshold=limits.threshold if limits else None,
            decided_by=decider.test,
            tests=[result.as_json() for result in results],
        )
        return self._drawn(finding, file, decider.map or (scores.map if scores else None))

    def _drawn(self, finding: Finding, file: InputFile, mapped: Callable[[], Map] | None) -> Finding:
        if self.heatmaps is None or file.planes is None or mapped is None:
            return finding
        # Namesakes from other folders, and other models' maps, get files of their own.
        name = printable(file.path.name)
        mark = hashlib.sha256(f"{name} {finding.sha256} {self.model_sha256}".encode()).hexdigest()[:12]
        path = self.heatmaps / f"{file.path.stem[:50].lstrip('.')}-{mark}.png"
        try:
            from .heatmaps import draw  # matplotlib is slow to import

            lines = (
                name,
                f"{finding.verdict}, by {finding.decided_by}: {finding.reason or finding.cause}",
                f"SHA-256 {finding.sha256}",
            )
            draw(file.planes, mapped(), lines, path)
        except Exception as error:  # the verdict stands
            return replace(finding, reason=_joined(finding.reason, f"{NO_HEATMAP}: {failures.cause(error)}"))
        return replace(finding, heatmap=str(path))


def _joined(*reasons: str | None) -> str | None:
    return "; ".join(filter(None, reasons)) or None
