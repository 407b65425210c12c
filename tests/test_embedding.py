"""Costs and embedding, against conseal and the definitions."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import stegfast
from stegfast.embedding import ALGORITHMS, change_probabilities, distortion
from stegfast.progress import in_threads

from .common import photographs

ADAPTIVE = ["wow", "s-uniward", "hill"]


def saturated(height, width):
    cover = photographs(1, height, width)
    cover[..., 5:9, 5:9], cover[..., 20:23, 11:14] = 255, 0
    return cover


@pytest.mark.parametrize("algorithm", ADAPTIVE)
@pytest.mark.parametrize("size", [(64, 64), (45, 71)])
def test_costs_match_conseal(algorithm, size):
    oracle, cover = getattr(pytest.importorskip("conseal"), algorithm.replace("-", "")), saturated(*size)
    for found, expected in zip(
        stegfast.costs(cover, algorithm), oracle.compute_cost_adjusted(cover[0, 0].numpy()), strict=True
    ):
        found, usable = found[0, 0].numpy(), expected < 100
        np.testing.assert_allclose(found[usable], expected[usable], rtol=1e-3)
        assert usable.mean() > 0.8 and (found[~usable] > 99).all()


@pytest.mark.parametrize("algorithm", ADAPTIVE)
def test_change_rates_match_conseal(algorithm):
    oracle, cover = (
        getattr(pytest.importorskip("conseal"), algorithm.replace("-", "")),
        photographs(1, 256, 256),
    )
    expected = (
        oracle.simulate_single_channel(cover[0, 0].numpy(), alpha=0.4, seed=1) != cover[0, 0].numpy()
    ).mean()
    assert (stegfast.embed(cover, algorithm, 0.4, 1) != cover).float().mean() == pytest.approx(
        expected, rel=0.05
    )


@pytest.mark.parametrize("algorithm", ADAPTIVE)
@pytest.mark.parametrize("payload", [0.001, 0.1, 0.4, 1.0, 1.5])
def test_the_entropy_is_the_payload(algorithm, payload):
    cover = saturated(61, 83)[0, 0]
    each = change_probabilities(cover, algorithm, payload).double()
    up, down = each * (cover < 255), each * (cover > 0)
    bits = torch.special.entr(torch.stack([up, down, 1 - up - down])).sum(0).mean() / np.log(2)
    assert bits.item() == pytest.approx(payload, rel=1e-3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_changes_are_balanced_steps_that_never_wrap(algorithm):
    cover = torch.tensor([0, 1, 128, 254, 255], dtype=torch.uint8)[torch.randint(5, (1, 1, 200, 201))]
    changes = stegfast.embed(cover, algorithm, 0.8, 1).int() - cover
    assert changes.unique().tolist() == [-1, 0, 1] and changes.float().mean().abs() < 0.01
    if algorithm == "lsb-matching":
        assert changes.abs().float().mean() == pytest.approx(0.4, abs=0.01)


def test_keys_follow_the_seed_and_the_pixels():
    covers = photographs(3, 64, 64)
    stegos = stegfast.embed(covers, "lsb-matching", 0.4, seed=7)
    assert torch.equal(stegos[1], stegfast.embed(covers[1], "lsb-matching", 0.4, seed=7))
    assert not torch.equal(stegos, stegfast.embed(covers, "lsb-matching", 0.4, seed=8))
    assert not torch.equal(*(stegfast.embed(covers, "lsb-matching", 0.4) for _ in range(2)))
    assert (torch.corrcoef((stegos.float() - covers).flatten(1)) - torch.eye(3)).abs().max() < 0.08


def test_strided_tiny_and_empty_covers():
    covers = photographs(2, 40, 50).mT
    assert torch.equal(
        stegfast.embed(covers, "wow", 0.4, 1), stegfast.embed(covers.contiguous(), "wow", 0.4, 1)
    )
    assert stegfast.costs(covers[..., :1, :3], "hill")[0].shape == (2, 1, 1, 3)
    assert stegfast.embed(covers[:0], "wow", 0.4).shape == (0, 1, 50, 40)


FLAT = torch.full((1, 1, 32, 32), 90, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("covers", "algorithm", "payload", "error", "message"),
    [
        (FLAT.float(), "wow", 0.4, TypeError, "torch.float32"),
        (FLAT.expand(1, 3, 32, 32), "wow", 0.4, ValueError, r"\(1, 3, 32, 32\)"),
        (FLAT, "hugo", 0.4, ValueError, "'hugo'"),
        (FLAT, "wow", 40, ValueError, "at most 1.585.*40"),
        (FLAT, "lsb-matching", 1.2, ValueError, "at most 1 "),
        (FLAT, "wow", float("nan"), ValueError, "nan"),
        (torch.cat([photographs(1, 32, 32), FLAT]), "wow", 0.4, ValueError, "image 1: it is too flat"),
        (FLAT, "hill", 0.4, ValueError, "too flat"),
        (FLAT * 0, "s-uniward", 1.2, ValueError, "saturated"),
        (FLAT, "lsb-matching", 1e-9, ValueError, "changed none"),
    ],
)
def test_bad_input(covers, algorithm, payload, error, message):
    with pytest.raises(error, match=message):
        stegfast.embed(covers, algorithm, payload, 0)


@pytest.mark.parametrize("algorithm", ADAPTIVE)
@pytest.mark.parametrize("size", [(97, 150), (1, 300), (200, 3)])
def test_tiles_give_the_costs_of_one_pass(monkeypatch, algorithm, size):
    cover = photographs(1, *size)
    whole = stegfast.costs(cover, algorithm)
    monkeypatch.setattr(distortion, "_TILE", 48)
    torch.testing.assert_close(stegfast.costs(cover, algorithm), whole, rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_follows_the_pixel_count_whatever_the_shape():
    code = """
import stegfast, torch
for shape in (1000, 1000), (1, 10**6), (10**6, 1):
    stegfast.embed(torch.randint(256, (1, *shape), dtype=torch.uint8), "s-uniward", 0.4)
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    square, *thin = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert max(thin) < square + 50_000  # kB


@pytest.mark.parametrize(("items", "each"), [(20, 1), (2, 2), (1, 4)])
def test_workers_share_the_threads_out(items, each):
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert set(in_threads(lambda _: torch.get_num_threads(), range(items), "counting")) == {each}
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 4
    finally:
        torch.set_num_threads(before)
