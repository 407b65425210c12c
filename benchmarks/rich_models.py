"""Prints the tables of rich models in docs/benchmarks.md: `python -m benchmarks.rich_models SUITE`."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import sealwatch
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

import stegfast
from stegfast import features
from stegfast.data.images import list_images, read_gray
from stegfast.features.jpeg_domain import read_jpeg

from .cases import photographs
from .measure import figure, seconds, table


def on_threads(count, call):
    torch.set_num_threads(count)
    return seconds(call)


def extraction_row(name, ours, peer):
    """The peers take seconds, so each runs once. Our calls are spread before, between and after them."""
    times, peers = {1: [], 2: []}, {}

    def ours_in_turn():
        for _ in range(5):
            for count, found in times.items():
                found.append(on_threads(count, ours))

    ours(), ours_in_turn()
    for who, call in {"sealwatch": peer, "NumPy": stegfast.backend("reference")(ours)}.items():
        if call:
            peers[who] = on_threads(1, call)
            ours_in_turn()
    one, two = map(statistics.median, times.values())
    row = {"case (ms)": name} | {who: figure(1e3 * t) for who, t in ({"stegfast": one} | peers).items()}
    row |= {f"speed-up, {who}": f"{float(f'{t / one:.2g}'):g}x" for who, t in peers.items()}
    return row | {"speed-up, two threads": f"{one / two:.1f}x"}


def extraction(folder):
    x, small = photographs(1, 512, 512), photographs(16, 64, 64)
    Image.fromarray(image := x[0, 0].numpy()).save(path := folder / "photograph.jpg", quality=75)
    pixels, chances = read_jpeg(path).pixels, stegfast.change_probabilities(x, "s-uniward", 0.4)
    cases = {
        "SRM": (partial(features.srm, x), partial(sealwatch.srm.extract, image)),
        "SRMQ1": (partial(features.srmq1, x), partial(sealwatch.srmq1.extract, image)),
        "maxSRM": (partial(features.maxsrm, x, chances), None),
        "DCTR": (
            partial(features.dctr, pixels[None, None]),
            partial(sealwatch.dctr.extract, pixels.numpy(), 4),
        ),
        "DCTR of a file": (partial(features.dctr, path), partial(sealwatch.dctr.extract_from_file, path, 75)),
        "SRM, 16 of 64x64": (partial(features.srm, small), None),
    }
    for name, calls in cases.items():
        yield extraction_row(name, *calls)


def ensemble(covers, seeds=3):
    """On the SRMQ1 features of these covers and their stegos."""
    images = [read_gray(path)[None, None] for path in list_images(covers).values()]
    images += [stegfast.embed(cover, "s-uniward", 0.4, seed=0) for cover in images]
    x, y = torch.cat([features.srmq1(image) for image in images]).numpy(), np.repeat([0, 1], len(images) // 2)

    def ours(size, seed):
        return features.FLDEnsemble(size and 50, size, random_state=seed).fit(x, y).oob_error_

    def peer(size, seed):
        sizes = {"L": 50, "d_sub": size} if size else {}
        trainer = sealwatch.ensemble_classifier.FldEnsembleTrainer(*np.split(x, 2), seed, verbose=0, **sizes)
        return min(record["oob_error"] for record in trainer.train()[1])

    ours(1, 0)  # imports scikit-learn
    for size in (200, 1000, None):
        times, errors = {ours: [], peer: []}, {ours: [], peer: []}
        for seed in range(seeds if size else 1):
            for fit, found in errors.items():
                times[fit].append(on_threads(1, lambda: found.append(fit(size, seed))))  # noqa: B023
        mine, theirs = (statistics.mean(times[fit]) for fit in (ours, peer))
        yield {
            "case (s)": f"50 learners of {size}" if size else "the whole search",
            "stegfast": figure(mine),
            "sealwatch": figure(theirs),
            "error, stegfast": f"{np.mean(errors[ours]):.1%}",
            "error, sealwatch": f"{np.mean(errors[peer]):.1%}",
            "speed-up": f"{theirs / mine:.1f}x",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    suites = parser.add_subparsers(dest="suite", required=True)
    suites.add_parser("features")
    suites.add_parser("ensemble").add_argument("covers")
    arguments = parser.parse_args()
    with threadpool_limits(1, "blas"), tempfile.TemporaryDirectory() as scratch:
        rows = extraction(Path(scratch)) if arguments.suite == "features" else ensemble(arguments.covers)
        print(table(list(rows)))
