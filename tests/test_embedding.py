"""Costs and embedding, against conseal and the definitions."""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import stegfast
from stegfast.data.pairs import Pairs
from stegfast.data.sources import Source
from stegfast.embedding import ALGORITHMS, chance_map, distortion, embed_one, interface, simulation
from stegfast.kernels import cpu
from stegfast.progress import in_threads

from .common import photographs, pixels, threads

GIBBS = ["wow", "s-uniward", "hill"]
ADAPTIVE = [*GIBBS, "mipod"]
FLAT = torch.full((1, 1, 32, 32), 90, dtype=torch.uint8)


def saturated(height, width):
    cover = photographs(1, height, width)
    cover[..., 5:9, 5:9], cover[..., 20:23, 11:14] = 255, 0
    return cover


@pytest.fixture(params=["reference", *cpu.instruction_sets[:1]])
def either(request):
    """The reference, then the kernels."""
    with stegfast.backend("reference" if request.param == "reference" else "cpu"):
        yield


def bits(plus, minus):
    """Each image's entropy, in bits a sample."""
    chances = torch.stack([plus, minus, 1 - plus.double() - minus]).clamp_min(0)
    return (torch.special.entr(chances).sum(0).mean((1, 2, 3)) / np.log(2)).tolist()


@pytest.mark.parametrize("algorithm", GIBBS)
@pytest.mark.parametrize("size", [(64, 64), (45, 71)])
def test_costs_match_conseal(either, algorithm, size):
    oracle, cover = getattr(pytest.importorskip("conseal"), algorithm.replace("-", "")), saturated(*size)
    for found, expected in zip(
        stegfast.costs(cover, algorithm), oracle.compute_cost_adjusted(cover[0, 0].numpy()), strict=True
    ):
        found, usable = found[0, 0].numpy(), expected < 100
        np.testing.assert_allclose(found[usable], expected[usable], rtol=1e-3)
        assert usable.mean() > 0.8 and (found[~usable] > 99).all()


@pytest.mark.parametrize(("size", "payload"), [((64, 64), 0.4), ((45, 71), 0.1)])
def test_mipod_matches_conseal(either, size, payload):
    oracle, cover = pytest.importorskip("conseal").mipod, saturated(*size)
    expected, _ = oracle.probability(cover[0, 0].numpy(), payload)
    found = torch.cat(stegfast.change_probabilities(cover, "mipod", payload))[:, 0]
    np.testing.assert_allclose(found, expected, rtol=0.01)


@pytest.mark.parametrize(
    ("algorithm", "digest"),
    [("wow", "17bb23bb"), ("s-uniward", "062998a3"), ("hill", "ff7701a9"), ("lsb-matching", "dd94a1d3")],
)
def test_a_seed_gives_the_released_stego(either, algorithm, digest):
    stego = stegfast.embed(saturated(61, 83), algorithm, 0.4, seed=5)
    assert hashlib.sha256(stego.numpy()).hexdigest()[:8] == digest


@pytest.mark.parametrize("algorithm", GIBBS)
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
def test_the_entropy_is_each_images_payload(either, algorithm):
    payloads, covers = [0.001, 0.1, 0.4, 1.0, 1.5], saturated(61, 83).expand(5, -1, -1, -1)
    assert bits(*stegfast.change_probabilities(covers, algorithm, payloads)) == pytest.approx(
        payloads, rel=1e-3
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_changes_come_at_their_probabilities(algorithm):
    cover = saturated(200, 201)
    changes = stegfast.embed(cover, algorithm, 0.8, 1).int() - cover
    for step, chances in zip((1, -1), stegfast.change_probabilities(cover, algorithm, 0.8), strict=True):
        for part in (likely := chances > chances.mean(), ~likely):
            expected = chances[part].sum()
            assert ((changes == step)[part].sum() - expected).abs() <= 4 * expected.sqrt()


def test_lsb_replacement_touches_only_the_last_bit(covers, tmp_path):
    cover = saturated(200, 201)
    flips = stegfast.embed(cover, "lsb-replacement", 0.6, 1) ^ cover
    assert flips.max() == 1 and flips.float().mean() == pytest.approx(0.3, abs=0.01)
    pairs = Pairs(
        [(Source(covers, None, f"lsb-{kind}", 0.6), "0") for kind in ("matching", "replacement")], tmp_path
    )
    crops, stegos = pairs.batch([1, 0] * 10, None, np.random.default_rng(0)).chunk(2)
    assert (crops ^ stegos)[::2].max() == 1 < (crops ^ stegos)[1::2].max()
    assert (crops != stegos)[::2].float().mean() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("algorithm", GIBBS)
def test_planes_share_the_payload_but_not_their_draws(either, algorithm):
    gray = photographs(1, 32, 32)
    cover = torch.cat([gray, gray, FLAT * 0], 1)
    assert torch.equal(stegfast.costs(cover, algorithm)[0][:, 1:2], stegfast.costs(gray, algorithm)[0])
    plus, minus = stegfast.change_probabilities(cover, algorithm, 0.4)
    assert bits(plus, minus) == pytest.approx([0.4], rel=1e-3)
    assert torch.equal(plus[0, 0], plus[0, 1]) and plus[0, 2].mean() < plus[0, 0].mean() / 2
    stego = stegfast.embed(cover, algorithm, 0.4, 1)[0]
    assert not torch.equal(stego[0], stego[1]) and torch.equal(stego, embed_one(cover[0], algorithm, 0.4, 1))


def test_one_plane_is_a_gray_image():
    cover = photographs(1, 40, 50)[0]
    assert torch.equal(embed_one(cover, "wow", 0.4, 1)[0], embed_one(cover[0], "wow", 0.4, 1))
    assert torch.equal(chance_map(cover, "wow", 0.4)[0], chance_map(cover[0], "wow", 0.4))


def test_costs_of_ones_own(either):
    covers = torch.cat([saturated(61, 83), photographs(2, 61, 83)])
    plus, minus = stegfast.costs(covers, "hill")
    assert torch.equal(stegfast.embed(covers, (plus, minus), 0.4, 1), stegfast.embed(covers, "hill", 0.4, 1))
    up, down = stegfast.change_probabilities(covers, (plus, 3 * minus), 0.4)
    inner, stay = covers + 1 > 1, 1 - up - down
    torch.testing.assert_close((down / stay)[inner], (up / stay)[inner] ** 3)
    assert bits(up, down) == pytest.approx([0.4] * 3, rel=1e-3)
    cover = covers[2].clamp(1, 254)
    found = stegfast.change_probabilities(cover, stegfast.costs(cover, "mipod", 0.2), 0.2)
    torch.testing.assert_close(found, stegfast.change_probabilities(cover, "mipod", 0.2), rtol=0.01, atol=0)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e8])
@pytest.mark.parametrize("payload", [0.01, 0.7])
def test_own_costs_may_be_zero_or_infinite_and_of_any_scale(either, scale, payload):
    cover, cost = saturated(61, 83), torch.rand(1, 1, 61, 83, dtype=torch.float64) * scale
    cost[..., :10, :], cost[..., 50:, :] = 0, torch.inf
    plus, minus = stegfast.change_probabilities(cover, cost, payload)
    assert bits(plus, minus) == pytest.approx([payload], rel=1e-3)
    assert not (plus[..., 50:, :].any() or plus[cover == 255].any() or minus[cover == 0].any())


def test_a_cover_without_room_can_be_filled(either):
    covers = torch.cat([photographs(1, 32, 32), FLAT, FLAT * 0])
    assert bits(*stegfast.change_probabilities(covers, "hill", 0.4, strict=False)) == pytest.approx(
        [0.4, 0, 0], rel=1e-3
    )
    found = bits(*stegfast.change_probabilities(covers, "s-uniward", 1.2, strict=False))
    assert found == pytest.approx([1.2, 1.2, 1], rel=1e-3)
    with pytest.raises(ValueError, match="image 1: it is too flat"):
        stegfast.change_probabilities(covers, "hill", 0.4)


@pytest.mark.slow
def test_probabilities_stay_in_a_compiled_graph():
    def channel(x):
        return torch.add(*stegfast.change_probabilities(x.byte(), "hill", 0.4, strict=False))

    compiled = torch.compile(channel, backend="aot_eager", fullgraph=True)
    for x in photographs(2, 40, 50).float(), photographs(3, 48, 48).float():
        assert torch.equal(compiled(x), channel(x))


def test_batching_changes_nothing(monkeypatch):
    covers, payloads = photographs(5, 32, 32), torch.linspace(0.1, 0.9, 5)
    alone = torch.stack([stegfast.embed(c, "wow", p, 1) for c, p in zip(covers, payloads, strict=True)])
    monkeypatch.setattr(interface, "_GROUP", 2 * 32 * 32)
    assert torch.equal(stegfast.embed(covers, "wow", payloads, 1), alone)
    with pytest.raises(ValueError, match="image 5: it is too flat"):
        stegfast.embed(torch.cat([covers, FLAT]), "wow", 0.4)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_changes_are_balanced_steps_that_never_wrap(algorithm):
    cover = torch.tensor([0, 1, 127, 128, 254, 255], dtype=torch.uint8)[torch.randint(6, (1, 1, 200, 201))]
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


def test_strided_tiny_and_empty_covers(either):
    covers = photographs(2, 40, 50).mT
    assert torch.equal(
        stegfast.embed(covers, "wow", 0.4, 1), stegfast.embed(covers.contiguous(), "wow", 0.4, 1)
    )
    assert stegfast.costs(covers[..., :1, :3], "hill")[0].shape == (2, 1, 1, 3)
    assert stegfast.embed(covers[:0], "wow", 0.4).shape == (0, 1, 50, 40)


@pytest.mark.parametrize(
    ("covers", "algorithm", "payload", "error", "message"),
    [
        (FLAT.float(), "wow", 0.4, TypeError, "torch.float32"),
        (FLAT.expand(1, 4, 32, 32), "wow", 0.4, ValueError, r"\(1, 4, 32, 32\)"),
        (FLAT, "wow", [0.1, 0.2], ValueError, r"1 images.*\(2,\)"),
        (FLAT, "wow", "0.4", ValueError, "'0.4'"),
        (FLAT, FLAT.numpy(), 0.4, TypeError, "ndarray"),
        (FLAT, FLAT[0], 0.4, ValueError, r"costs are \(1, 32, 32\)"),
        (FLAT, FLAT * -1.0, 0.4, ValueError, "-90"),
        (FLAT, (FLAT, FLAT * torch.nan), 0.4, ValueError, "nan"),
        (FLAT, FLAT * torch.inf, 0.4, ValueError, "too many changes are forbidden"),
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
def test_bad_input(either, covers, algorithm, payload, error, message):
    with pytest.raises(error, match=message):
        stegfast.embed(covers, algorithm, payload, 0)


@pytest.mark.parametrize("algorithm", ADAPTIVE)
@pytest.mark.parametrize("size", [(97, 150), (1, 300), (200, 3)])
def test_tiles_give_the_costs_of_one_pass(monkeypatch, algorithm, size):
    cover = photographs(1, *size)
    whole = distortion.cost_map(cover[0, 0], algorithm)
    monkeypatch.setattr(distortion, "_TILE", 48)
    torch.testing.assert_close(distortion.cost_map(cover[0, 0], algorithm), whole, rtol=1e-6, atol=0)


def awkward_covers():
    """Odd sizes, several tiles each way, colour, and tiny, thin, flat and saturated planes."""
    yield from (saturated(131, 263), pixels(3, 3, 17, 33), pixels(1, 1, 1, 300), pixels(1, 1, 150, 2))
    yield from (pixels(2, 1, 1, 1), torch.cat([FLAT, FLAT * 0, FLAT | 255, saturated(32, 32)]))


@pytest.mark.parametrize("algorithm", [*ADAPTIVE, "own"])
def test_kernels_match_the_reference(instruction_set, monkeypatch, algorithm):
    monkeypatch.setattr(cpu, "_native", native := Mock(wraps=cpu._native))
    for covers in awkward_covers():
        method = list(torch.rand(2, *covers.shape)) if algorithm == "own" else algorithm
        found, expected = (
            stegfast.backend(name)(stegfast.change_probabilities)(covers, method, 0.4, strict=False)
            for name in ("cpu", "reference")
        )
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-7)
        if algorithm != "own":
            cpu.fill_costs(covers, algorithm, found := torch.full(covers.shape, torch.nan))
            distortion.fill_costs.__wrapped__(covers, algorithm, expected := torch.empty(covers.shape))
            torch.testing.assert_close(found, expected, rtol=1e-5 if algorithm == "mipod" else 1e-6, atol=0)
    assert native.costs_to_chances.call_count == 6


@pytest.mark.parametrize("shape", [(2, 3, 61, 83), (3, 1, 1, 37)])
def test_the_kernel_draws_numpys_numbers(instruction_set, shape):
    covers, chances = pixels(*shape), torch.rand(2, *shape) / 2
    covers[..., :4], covers[..., 4:8] = 0, 255
    found, expected = torch.empty_like(covers), torch.empty_like(covers)
    for draw, out in (cpu.draw_stegos, found), (simulation.draw_stegos.__wrapped__, expected):
        draw(covers, chances, [simulation.key_of(cover, -1) for cover in covers], out)
    assert torch.equal(found, expected) and (found.int() - covers).abs().max() == 1


@pytest.mark.parametrize("algorithm", ADAPTIVE)
def test_threads_change_no_bit(algorithm):
    covers, results = photographs(4, 201, 271), []
    for count in 1, 3:
        with threads(count):
            chances = stegfast.change_probabilities(covers, algorithm, 0.4)
            results.append((*chances, stegfast.embed(covers, algorithm, 0.4, 1)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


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
