"""Runs the tests that apply to a file."""

from typing import NamedTuple

from ..models import Detector
from . import bitplanes, container, excuses, jpeg_history, planes, replacement
from .inputs import InputFile
from .limits import Limits
from .network import Scores, Unjudgeable
from .results import NETWORK, Result


class Examination(NamedTuple):
    results: list[Result]  # of two with the same say, the earlier decides
    scores: Scores | None
    limits: Limits | None  # for its kind


def score(file: InputFile, model: Detector, mapped: bool = False) -> Scores:
    """Raises `Unjudgeable` if the model cannot score such a file."""
    if model.judges_jpeg:
        if file.jpeg_steps is None:
            raise Unjudgeable("it is not a JPEG file, and the model judges only those")
        return Scores.of_jpeg(model, file.path, file.jpeg_steps, mapped)
    if file.lossy or file.planes is None:
        raise Unjudgeable(f"it is {file.lossy}, and the model judges only lossless formats")
    return Scores(model, file.planes, mapped)


def examine(
    file: InputFile, model: Detector, calibration: dict[str, Limits], mapped: bool = False
) -> Examination:
    scores = limits = None
    try:
        scores = score(file, model, mapped)
        if (limits := calibration.get(scores.kind)) is None:
            raise Unjudgeable(
                f"the model is not calibrated on {scores.kind} images: see `stegfast calibrate`"
            )
        network = limits.examine(scores)
    except Unjudgeable as cause:
        network = Result(NETWORK, "unsure", str(cause))
    outside = file.outside and container.examine(file.outside)
    if file.lossy or file.planes is None:
        return Examination([network, *filter(None, [outside])], scores, limits)

    pixels, trusted = file.planes.numpy(), limits is not None and limits.same_source
    history = jpeg_history.examine(pixels)
    if history and history.outcome == "unsure" and trusted:
        history = None  # the covers were edited alike
    results = [replacement.examine(pixels, file.alpha), planes.examine_colours(pixels), history]
    if not history or history.outcome != "passed":  # which leaves nothing for a statistic to find
        results = [network, *results, bitplanes.examine(pixels)]
        if network.outcome == "failed" and scores and limits and not trusted:
            rule = excuses.NoiseRule(*limits.noise)
            results += [excuses.examine_levels(pixels), rule.examine(excuses.probe(scores))]
    results += [outside, planes.examine_alpha(file.alpha)]
    return Examination(list(filter(None, results)), scores, limits)
