"""Prints the verdict table of docs/detection.md: `python -m benchmarks.errors MODEL FOLDER...`."""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

import stegfast
from stegfast.data.embedding import ALGORITHMS, embed_one
from stegfast.data.images import list_images, read_gray
from stegfast.data.mixture import varied
from stegfast.detection.evidence import Evidence, Unjudgeable
from stegfast.detection.tiling import Scanner
from stegfast.detection.verdicts import limits_of

from .measure import table

EMBEDDINGS = [(algorithm, payload) for algorithm in ALGORITHMS for payload in (0.2, 0.4)]


def shares(model, images):
    """The percentage of the images that gets each verdict."""
    limits, scanner, counts = limits_of(model)["gray"], Scanner(model), Counter()
    for image in images:
        try:
            counts[limits.judge(Evidence(scanner, image[None]))[0]] += 1
        except Unjudgeable:
            counts["inconclusive"] += 1
    return {v: round(100 * counts[v] / counts.total(), 1) for v in ("stego", "inconclusive", "cover")}


def stegos(covers, algorithm, payload):
    """Less the covers that cannot hold the payload."""
    for cover in covers:
        try:
            yield embed_one(cover, algorithm, payload, seed=1)
        except ValueError:
            continue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="+", type=Path, help="clean images that nothing was fitted to")
    parser.add_argument("--edited", type=Path, help="covers to measure after --vary's edits, at 256")
    parser.add_argument("--brief", action="store_true", help="S-UNIWARD at 0.4 bpp only")
    parser.add_argument("--credit", help="write this and the figures into the model's card")
    arguments = parser.parse_args()

    def read(folder):
        return [read_gray(path) for path in list_images(folder).values()]

    sources = {folder.name: read(folder) for folder in arguments.folders}
    if arguments.edited:
        random = np.random.default_rng(0)
        sources["edited"] = [varied(cover, 256, random) for cover in read(arguments.edited)]
    model, measured = stegfast.load(arguments.model), {}
    for name, covers in sources.items():
        measured[name] = {"covers": len(covers), "clean": shares(model, covers)}
        for algorithm, payload in [("s-uniward", 0.4)] if arguments.brief else EMBEDDINGS:
            measured[name][f"{algorithm} {payload}"] = shares(model, stegos(covers, algorithm, payload))

    def cell(figure):
        return str(figure) if isinstance(figure, int) else "{stego:.0f} / {inconclusive:.0f}".format(**figure)

    lines = next(iter(measured.values()))
    print(
        table(
            [
                {"stego / inconclusive, %": line} | {n: cell(m[line]) for n, m in measured.items()}
                for line in lines
            ]
        )
    )
    if arguments.credit:
        model.card |= {"credit": arguments.credit, "measured": measured}
        stegfast.save(model, arguments.model)


if __name__ == "__main__":
    main()
