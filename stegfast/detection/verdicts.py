"""From the tests' results to a verdict."""

from collections.abc import Sequence
from typing import Literal

from .results import JPEG_HISTORY, NETWORK, UNIFORM_NOISE, UNUSED_LEVELS, Result

Verdict = Literal["cover", "stego", "inconclusive", "error"]

# If one of these tests cannot tell, the network's failure has an innocent explanation.
EXCUSES = JPEG_HISTORY, UNUSED_LEVELS, UNIFORM_NOISE


def decide(results: Sequence[Result]) -> tuple[Verdict, Result]:
    """The verdict, and the result that decided it.

    `results` are those of all the tests that apply, which include the network unless the image is exactly
    a decoded JPEG.
    """
    failed, unsure = ([r for r in results if r.outcome == outcome] for outcome in ("failed", "unsure"))
    excuses = [result for result in unsure if result.test in EXCUSES]
    ladder: list[tuple[Verdict, list[Result]]] = [
        ("stego", [result for result in failed if result.test != NETWORK]),
        ("inconclusive", excuses),
        ("stego", failed),
        ("inconclusive", unsure),
        ("cover", [result for result in results if result.test in (JPEG_HISTORY, NETWORK)]),
    ]
    return next((verdict, found[0]) for verdict, found in ladder if found)
