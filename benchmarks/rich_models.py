"""Prints the tables of rich models in docs/benchmarks.md: `python -m benchmarks.rich_models SUITE`."""

import argparse
import statistics
import tempfile
import time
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
    """Seconds for a call that follows another, so that the threads are awake."""
    torch.set_num_threads(count)
    call()
    return seconds(call)


def cases(folder):
    """Our call and sealwatch's, by name."""
    x, small = photographs(1, 512, 512), photographs(16, 64, 64)
    Image.fromarray(image := x[0, 0].numpy()).save(path := folder / "photograph.jpg", quality=75)
    pixels, chances = read_jpeg(path).pixels, stegfast.change_probabilities(x, "s-uniward", 0.4)
    return {
        "SRM": (partial(features.srm, x), partial(sealwatch.srm.extract, image)),
        "SRMQ1": (partial(features.srmq1, x), partial(sealwatch.srmq1.extract, image)),
        "maxSRM": (partial(features.maxsrm, x, chances), None),
        "DCTR": (
            partial(features.dctr, pixels[None, None]),
            partial(sealwatch.dctr.extract, pixels.numpy(), 4),
        ),
        "DCTR of a file": (partial(features.dctr, path), partial(sealwatch.dctr.extract_from_file, path, 75)),
        "DCTR of 8 files": (partial(features.dctr, [path] * 8), None),
        "SRM, 16 of 64x64": (partial(features.srm, small), None),
    }


def extraction(folder):
    """The peers take seconds, so each runs once, with our calls before, between and after them."""
    for name, (ours, peer) in cases(folder).items():
        times, peers = [on_threads(1, ours) for _ in range(3)], {}
        for who, call in {"sealwatch": peer, "NumPy": stegfast.backend("reference")(ours)}.items():
            if call:
                peers[who] = seconds(call)
                times += [on_threads(1, ours) for _ in range(3)]
        mine = statistics.median(times)
        row = {"case (ms)": name} | {who: figure(1e3 * t) for who, t in ({"stegfast": mine} | peers).items()}
        yield row | {f"speed-up, {who}": f"{float(f'{t / mine:.2g}'):g}x" for who, t in peers.items()}


def threads(folder, rounds=9):
    """By the best rounds, since a virtual machine does not always get both cores."""
    for name, (ours, _) in cases(folder).items():
        one, two = np.min([(on_threads(1, ours), on_threads(2, ours)) for _ in range(rounds)], 0)
        yield {"case": name, "two threads against one": f"{one / two:.1f}x"}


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
                start = time.perf_counter()
                found.append(fit(size, seed))
                times[fit].append(time.perf_counter() - start)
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
    suites.add_parser("features").set_defaults(run=extraction)
    suites.add_parser("threads").set_defaults(run=threads)
    suites.add_parser("ensemble").add_argument("covers")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1, "blas"), tempfile.TemporaryDirectory() as scratch:
        rows = ensemble(arguments.covers) if arguments.suite == "ensemble" else arguments.run(Path(scratch))
        print(table(list(rows)))
