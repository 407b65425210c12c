"""Prints the verdict table of docs/detection.md: `python -m benchmarks.errors MODEL FOLDER...`."""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

import stegfast
from stegfast.data.images import list_images, read_gray
from stegfast.data.mixture import grainier, through_jpeg
from stegfast.detection.evidence import Evidence, Unjudgeable
from stegfast.detection.verdicts import limits_of
from stegfast.embedding import ALGORITHMS, embed_one

from .measure import table

EMBEDDINGS = [(algorithm, payload) for algorithm in ALGORITHMS for payload in (0.2, 0.4)]


def through_pillow(edit):
    return lambda cover: torch.from_numpy(np.array(edit(Image.fromarray(cover.numpy()))))


EDITS = {
    "contrast stretched": through_pillow(partial(ImageOps.autocontrast, cutoff=1)),
    "sharpened": through_pillow(lambda image: image.filter(ImageFilter.UnsharpMask(1, 60, 0))),
    **{
        f"once a JPEG of quality {q}": through_pillow(partial(through_jpeg, quality=q))
        for q in (90, 95, 98, 100)
    },
    **{
        f"noise of deviation {d}": partial(grainier, deviation=d, random=np.random.default_rng(0))
        for d in (0.3, 0.5, 1.5)
    },
}


def replaced(cover, planes):
    noise = np.random.default_rng([planes, int(cover.sum())]).integers(2**planes, size=cover.shape)
    return cover ^ torch.from_numpy(noise.astype(np.uint8))


def shares(model, images):
    """The percentage of the images that gets each verdict."""
    limits, counts = limits_of(model)["gray"], Counter()
    for image in images:
        try:
            counts[limits.judge(Evidence(model, image[None]))[0]] += 1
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
    parser.add_argument("--credit", help="write this and the figures into the model's card")
    arguments = parser.parse_args()

    model, measured = stegfast.load(arguments.model), {}
    for folder in arguments.folders:
        covers = [read_gray(path) for path in list_images(folder).values()]
        column = {"covers": len(covers), "clean": shares(model, covers)}
        for algorithm, payload in EMBEDDINGS:
            column[f"{algorithm} {payload}"] = shares(model, stegos(covers, algorithm, payload))
        column["1 to 8 planes replaced"] = shares(
            model, (replaced(c, n) for c in covers for n in range(1, 9))
        )
        if not measured:  # the first folder
            column |= {f"clean, {name}": shares(model, map(edit, covers)) for name, edit in EDITS.items()}
        measured[folder.name] = column

    def row(line):
        figures = {name: column[line] for name, column in measured.items() if line in column}
        form = "{}" if line == "covers" else "{0[stego]:.0f} / {0[inconclusive]:.0f}"
        return {"stego / inconclusive, %": line} | {name: form.format(f) for name, f in figures.items()}

    print(table([row(line) for line in next(iter(measured.values()))]))
    if arguments.credit:
        model.card |= {"credit": arguments.credit, "measured": measured}
        stegfast.save(model, arguments.model)


if __name__ == "__main__":
    main()
