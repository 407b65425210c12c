"""Examines files, and gives a finding for each."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from torch import nn

from .. import failures
from ..files import StrPath, sha256
from ..models import Detector
from ..models.foreign import is_import_path
from ..models.storage import SHIPPED, checksum, for_scoring, locate
from .evidence import Evidence, Unjudgeable
from .exhibits import Exhibit, find, read_all
from .verdicts import Limits, Verdict, limits_of


@dataclass(frozen=True)
class Finding:
    """What `detect` says of one file. Scores run from 0, cover, to 1, stego."""

    path: str
    verdict: Verdict
    reason: str | None = None  # for "inconclusive" and "error"
    score: float | None = None
    plane_scores: list[float] | None = None  # of a colour image's red, green and blue; `score` is their mean
    threshold: float | None = None  # "stego" needs a score above it
    sha256: str | None = None
    model_sha256: str | None = None
    heatmap: str | None = None

    HEADING: ClassVar = f"{'verdict':14}{'score':8}{'file hash':14}{'model hash':14}path"

    def __str__(self) -> str:
        """A row under HEADING. Unprintable characters are escaped, so a file's name cannot forge a row."""
        score = "-" if self.score is None else f"{self.score:.4f}"
        planes = self.plane_scores and "R {:.4f}, G {:.4f}, B {:.4f}".format(*self.plane_scores)
        hashes = "".join(f"{digest or '-':14.12}" for digest in (self.sha256, self.model_sha256))
        notes = "".join(f"  [{note}]" for note in (self.reason, planes) if note)
        row = f"{self.verdict:14}{score:8}{hashes}{self.path}{notes}"
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in row)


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
        if network.fixed_size:
            raise ValueError(f"{network.name} does not pool its features, so it gives no heatmaps")
        examiner.heatmaps.mkdir(parents=True, exist_ok=True)
    return map(examiner.examine, read_all(found, "examining", progress))


@dataclass
class _Examiner:
    model: Detector
    limits: dict[str, Limits]
    model_sha256: str
    heatmaps: Path | None

    def examine(self, exhibit: Exhibit) -> Finding:
        finding = Finding(
            str(exhibit.path), "inconclusive", sha256=exhibit.sha256, model_sha256=self.model_sha256
        )
        if exhibit.lossy:
            return replace(
                finding, reason=f"it is {exhibit.lossy}, and the model judges only lossless formats"
            )
        if exhibit.planes is None:
            return replace(finding, verdict="error", reason=exhibit.error)
        try:
            evidence = Evidence(self.model, exhibit.planes, mapped=self.heatmaps is not None)
            return self._drawn(self._judged(finding, evidence), evidence)
        except Unjudgeable as cause:
            return replace(finding, reason=str(cause))
        except Exception as error:  # such as too little memory, which the next file may not need
            return replace(finding, verdict="error", reason=failures.cause(error))

    def _judged(self, finding: Finding, evidence: Evidence) -> Finding:
        planes = evidence.plane_scores if evidence.kind == "colour" else None
        finding = replace(finding, score=evidence.score, plane_scores=planes)
        if (limits := self.limits.get(evidence.kind)) is None:
            reason = f"the model is not calibrated on {evidence.kind} images: see `stegfast calibrate`"
            return replace(finding, reason=reason)
        verdict, why = limits.judge(evidence)
        return replace(finding, verdict=verdict, reason=why, threshold=limits.threshold)

    def _drawn(self, finding: Finding, evidence: Evidence) -> Finding:
        if self.heatmaps is None:
            return finding
        # Namesakes from other folders, and other models' maps, get files of their own.
        mark = hashlib.sha256(f"{finding.sha256} {self.model_sha256}".encode()).hexdigest()[:12]
        path = self.heatmaps / f"{Path(finding.path).stem[:50].lstrip('.')}-{mark}.png"
        try:
            from .heatmaps import draw  # matplotlib is slow to import

            draw(evidence, path)
        except Exception as error:  # the verdict stands
            reasons = finding.reason, f"no heatmap: {failures.cause(error)}"
            return replace(finding, reason="; ".join(filter(None, reasons)))
        return replace(finding, heatmap=str(path))
