"""Training on several copies of each cover."""

from collections import Counter

import pytest
import torch

from stegfast.data.folders import prepare
from stegfast.data.images import read_gray, write_gray
from stegfast.data.mixture import Mixture, resized
from stegfast.data.sources import Source
from stegfast.embedding import fingerprint
from stegfast.training import evaluate, train

from .common import photographs

WOW = {"algorithm": "wow", "payload": 0.4}


def test_resizing_is_prepares_keeps_the_shape_and_never_enlarges(covers, tmp_path):
    prepare(covers, tmp_path / "small", 33)
    cover = read_gray(covers / "0.png")
    assert torch.equal(resized(cover, 33), read_gray(tmp_path / "small" / "0.png"))
    assert torch.equal(resized(cover, 100), cover)
    assert resized(photographs(1, 50, 75)[0, 0], 20).shape == (20, 30)


def test_a_repeated_size_samples_a_pixel_further_on():
    cover = photographs(1, 64, 64)[0, 0]
    inner = slice(3, -3), slice(3, -3)
    assert torch.equal(resized(cover, 32, 3)[inner], resized(cover[1:-1, 1:-1], 31)[inner])


def test_copies_are_dealt_in_the_stated_shares_and_repeatably(covers):
    source, mixture = Source(covers, **WOW), Mixture([40] * 21, [("hill", 0.2), ("hill", 0.3)], vary=0.25)
    copies = [mixture.copies(source, fingerprint(source.cover(name))) for name in source.paths]
    payloads = Counter(copy.payload for row in copies for copy in row)
    assert [payloads[p] / 420 for p in (0.4, 0.2, 0.3)] == pytest.approx([0.5, 0.25, 0.25], abs=0.06)
    assert sum(copy.key is not None for row in copies for copy in row) / 400 == pytest.approx(0.25, abs=0.06)
    assert all(row[0].key is None for row in copies)
    varied = [copy for row in copies for copy in row if copy.key is not None]
    assert all(torch.equal(copy.cover("0"), copy.cover("0")) for copy in varied)
    assert len({fingerprint(copy.cover("0")) for copy in varied}) > len(varied) / 2


def test_a_copy_too_flat_for_its_embedding_takes_the_main_one(tmp_path):
    cover = photographs(1, 64, 64)[0, 0].clone()
    cover[4:] = 100
    write_gray(cover, tmp_path / "flat.png")
    source = Source(tmp_path, None, "s-uniward", 0.4)
    copy = next(c for c in Mixture([64] * 9, [("hill", 1.0)]).copies(source, "1") if c.algorithm == "hill")
    assert torch.equal(copy.probabilities("flat", cover), source.probabilities("flat", cover))


def test_resized_covers_keep_their_part_of_the_split(covers, tmp_path):
    prepare(covers, small := tmp_path / "small", 40)
    options = {**WOW, "steps": 2, "split": (5, 1, 4), "device": "cpu"}
    model = train(
        covers, tmp_path / "run", **options, sizes=[40, 36], vary=0.5, mix=[("hill", 0.2)], extra=[small]
    )
    assert model.card["mixture"]["sizes"] == [40, 36]
    assert len(evaluate(model, covers, **WOW).names) == len(evaluate(model, small, **WOW).names) == 8

    first = train(small, tmp_path / "first", **options, sizes=[40], extra=[covers])
    assert len(evaluate(first, small, **WOW).names) == 8
    second = train(
        covers,
        tmp_path / "second",
        **options,
        sizes=[40],
        init=tmp_path / "first" / "model.safetensors",
        split_seed=3,
    )
    assert len(evaluate(second, covers, **WOW).names) == len(evaluate(second, small, **WOW).names) == 8
