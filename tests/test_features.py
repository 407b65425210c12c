"""SRM and DCTR: each kernel against its reference, and that against an oracle written another way."""

import sys
from collections import Counter
from itertools import product

import numpy as np
import pytest
import scipy.fft
import scipy.io
import torch
from PIL import Image

import stegfast
from stegfast import features
from stegfast.features import jpeg_domain, reference, table
from stegfast.kernels import cpu

from .common import photographs, pixels, threads


def plain(extract, *arguments):
    with stegfast.backend("reference"):
        return extract(*arguments)


def mixed(height, width):
    """Gentle noise with spikes, a photograph, a flat image, and only extreme values."""
    shape = 1, 1, height, width
    flat, extreme = torch.full(shape, 255), 255 * torch.randint(2, shape)
    return torch.cat([pixels(*shape), photographs(1, height, width), flat, extreme]).byte()


@pytest.mark.parametrize("size", [(8, 8), (9, 13), (41, 70), (523, 10)])
@pytest.mark.parametrize(("all_steps", "weighted"), [(True, False), (False, False), (True, True)])
def test_the_kernel_counts_the_references_runs(size, all_steps, weighted):
    x = mixed(*size)[: 1 if size[0] > 500 else 4]
    weights = torch.randint(1, 1000, x.shape).float() if weighted else None  # so that sums are exact
    expected, best = reference.cooccurrences(x, weights, all_steps), cpu.instruction_set
    try:
        for name in cpu.instruction_sets:
            cpu.use(name)
            with threads(3):
                found = cpu.cooccurrences(x, weights, table.passes(all_steps), expected.shape[2])
            assert torch.equal(found, expected), name
    finally:
        cpu.use(best)


def test_no_run_of_a_wide_flat_image_is_lost(instruction_set):
    """It spans several tiles each way, and one bin takes more runs than a short holds."""
    height, width, histograms = 520, 2060, table.histograms(False)
    x = torch.zeros(1, 1, 1, 1, dtype=torch.uint8).expand(1, 1, height, width)
    counts = cpu.cooccurrences(x, None, table.passes(False), len(histograms))[0]
    for h, found in zip(histograms, counts.unbind(1), strict=True):
        rows, columns = height - 2 * h.family.margin, width - 2 * h.family.margin
        planes = len(h.sets[0]) * (1 if h.is_spam else 2)
        expected = [planes * (rows - 3) * columns, planes * rows * (columns - 3)]
        assert found[:, 312].tolist() == found.sum(1).tolist() == expected


def oracle(image, weights, residuals, margin, step, along, down):
    """One minmax submodel, pixel by pixel. `along` and `down` are lists of sets of keys of `residuals`."""
    height, width = image.shape

    def value(key, y, x):
        r = sum(tap * int(image[y + dy, x + dx]) for (dy, dx), tap in residuals[key].items())
        return int(np.clip(np.sign(r) * np.floor(abs(r) / step + 0.5), -2, 2))

    found = Counter()
    for (dy, dx), sets in (((0, 1), along), ((1, 0), down)):
        counts = Counter()
        for y, x in product(range(margin, height - margin - 3 * dy), range(margin, width - margin - 3 * dx)):
            places = [(y + i * dy, x + i * dx) for i in range(4)]
            for members, sign in product(sets, (1, -1)):
                run = tuple(min(sign * value(key, *place) for key in members) for place in places)
                counts[min(run, run[::-1])] += max(weights[place] for place in places)
        found.update({run: 2 * count / counts.total() for run, count in counts.items()})
    return [found[run] for run in product(range(-2, 3), repeat=4) if run <= run[::-1]]


STEPS = {"N": (-1, 0), "E": (0, 1), "S": (1, 0), "W": (0, -1)}
THIRD = {k: {(-y, -x): 1, (0, 0): -3, (y, x): 3, (2 * y, 2 * x): -1} for k, (y, x) in STEPS.items()}
EDGES = {
    k: {(a * y + b * x, a * x + b * y): (-4, 2, -1)[a + abs(b)] for a in (0, 1) for b in (-1, 0, 1)}
    for k, (y, x) in STEPS.items()
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("s3_minmax34h_q15", (THIRD, 2, 4.5, ["WNE", "WSE"], ["NES", "NWS"])),
        ("s3_minmax22v_q2", (THIRD, 2, 6, ["NS"], ["EW"])),
        ("s3x3_minmax22h_q1", (EDGES, 1, 4, ["NS"], ["EW"])),
    ],
)
def test_the_reference_against_a_count_by_hand(name, recipe, weighted):
    x = pixels(1, 1, 12, 15)
    weights = torch.rand(x.shape) if weighted else torch.ones(x.shape)
    found = plain(features.maxsrm, x, weights) if weighted else plain(features.srm, x)
    expected = oracle(x[0, 0].numpy(), weights[0, 0].double().numpy(), *recipe)
    np.testing.assert_allclose(found[0, features.submodels("srm")[name]], expected, rtol=1e-6)


def test_a_ramp_fills_the_bins_that_it_should():
    """Eastward differences are 1 and northward ones 0. Spam's bins go by their smallest run, after 0000."""
    found = features.srm(torch.arange(20).expand(1, 1, 20, 20))[
        0, features.submodels("srm")["s1_spam14hv_q1"]
    ]
    runs = product(range(-2, 3), repeat=4)
    firsts = [r for r in runs if all(r <= o and r <= tuple(-v for v in o) for o in (r, r[::-1]))]
    ones = 1 + firsts.index((-1,) * 4)
    assert found.nonzero()[:, 0].tolist() == [0, ones, 169, 169 + ones] and found.max() == 1


def test_minmax_submodels_have_the_symmetries_of_their_design():
    x = pixels(1, 1, 23, 18)
    turned = torch.cat([features.srm(each) for each in (x.mT, x.flip(2), x.flip(3), 255 - x)])
    differences = (turned - features.srm(x)).abs()
    assert all(
        differences[:, s].max() < 1e-7 for name, s in features.submodels("srm").items() if "minmax" in name
    )


def test_the_sets_agree_with_each_other(instruction_set):
    x, whole, part = mixed(17, 21).repeat(3, 1, 1, 1), features.submodels("srm"), features.submodels("srmq1")
    found, finest = features.srm(x), features.srmq1(x)
    assert (len(whole), len(part), found.shape, finest.shape) == (106, 39, (12, 34671), (12, 12753))
    assert all(torch.equal(finest[:, span], found[:, whole[name]]) for name, span in part.items())
    assert all(torch.allclose(found[:, span].sum(1), torch.tensor(4.0)) for span in whole.values())
    halves = (torch.full(x.shape, 0.25),) * 2
    assert torch.equal(features.maxsrm(x, halves), found) and torch.equal(
        found[:4], plain(features.srm, x[:4])
    )
    assert torch.equal(features.srm(x.numpy()[::-1].astype(float)), found.flip(0))
    assert torch.equal(features.maxsrm(x[:2], torch.zeros(x[:2].shape)), found[:2])
    assert features.srm(x[:0]).shape == (0, 34671)


def test_the_functions_run_on_the_kernels(monkeypatch):
    monkeypatch.setattr(cpu, "_native", None)
    for extract in (features.srm, features.dctr):
        with pytest.raises(AttributeError, match="NoneType"):
            extract(pixels(1, 1, 16, 16))


def decompressed(rows, columns):
    """Of sparse coefficients in steps of 2, so that at quality 75 many responses are exact halves."""
    coefficients = 2.0 * torch.randint(-4, 5, (rows, columns, 8, 8)) * (torch.rand(rows, columns, 8, 8) < 0.3)
    blocks = scipy.fft.idctn(coefficients.double().numpy(), axes=(2, 3), norm="ortho")
    return torch.from_numpy(blocks.swapaxes(1, 2).reshape(1, 1, 8 * rows, 8 * columns))


@pytest.mark.parametrize("size", [(12, 12), (13, 31), (77, 20), (16, 521)])
def test_the_dctr_kernel(instruction_set, size):
    x = torch.cat([decompressed(10, 66)[..., : size[0], : size[1]], mixed(*size) - 128.0])
    with threads(3):
        assert torch.equal(features.dctr(x), plain(features.dctr, x))


@pytest.mark.parametrize(("quality", "step"), [(75, 4), (100, 0.2), (25, 16)])
def test_the_dctr_reference_against_a_transform_of_each_window(quality, step):
    x, expected = decompressed(3, 4)[..., :21, :], np.zeros((64, 5, 5, 5))
    for i, j in np.ndindex(14, 25):
        responses = scipy.fft.dctn(x[0, 0, i : i + 8, j : j + 8].numpy(), norm="ortho").ravel()
        values = np.minimum(4, np.floor(np.abs(responses) / step + 0.5 + 5e-6)).astype(int)
        expected[np.arange(64), min(i % 8, 8 - i % 8), min(j % 8, 8 - j % 8), values] += 1
    expected /= expected.sum(3, keepdims=True)
    np.testing.assert_allclose(plain(features.dctr, x, quality)[0], expected.ravel(), atol=1e-7)


def test_dctr_of_files(tmp_path):
    paths = [tmp_path / "gray.jpg", tmp_path / "colour.jpg"]
    photo = Image.fromarray(photographs(1, 45, 59)[0, 0].numpy())
    photo.save(paths[0], quality=88)
    Image.merge("RGB", [photo, photo.rotate(180), photo]).save(paths[1], quality=40, progressive=True)
    for path, quality, found in zip(paths, (88, 40), features.dctr(paths), strict=True):
        jpeg = jpeg_domain.read_jpeg(path)
        decoded = stegfast.data.images.read_picture(path).pixels
        assert jpeg.quality == quality and ((jpeg.pixels + 128).clamp(0, 255) - decoded).abs().max() < 1
        assert torch.equal(found, features.dctr(jpeg.pixels[None, None], quality)[0])
    assert not torch.equal(features.dctr(paths[0], quality=75), features.dctr(paths[0]))


def test_files_that_dctr_refuses(tmp_path, monkeypatch):
    photo = Image.fromarray(photographs(1, 64, 64)[0, 0].numpy())
    (
        photo.save(tmp_path / "a.png"),
        photo.save(tmp_path / "a.jpg"),
        photo.convert("CMYK").save(tmp_path / "k.jpg"),
    )
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-200])
    for name, cause in {"a.png": "not a JPEG", "k.jpg": "no luminance", "cut.jpg": "cut off"}.items():
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            features.dctr([tmp_path / name])
    monkeypatch.setitem(sys.modules, "jpeglib", None)
    with pytest.raises(ImportError, match=r"stegfast\[jpeg\]"):
        features.dctr([tmp_path / "a.jpg"])


ONES = torch.ones(1, 1, 16, 16)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: features.srm(ONES[..., :7]), "at least 8x8; got 16x7"),
        (lambda: features.srm(ONES.expand(1, 3, 16, 16)), "gray images"),
        (lambda: features.srmq1(ONES / 2), "whole numbers from 0 to 255; got 0.5"),
        (lambda: features.srm(ONES.int() * 256), "got 256"),
        (lambda: features.maxsrm(ONES, ONES[0]), r"are \(1, 16, 16\)"),
        (lambda: features.maxsrm(ONES, -ONES), "not negative"),
        (lambda: features.maxsrm(ONES, ONES * torch.nan), "finite"),
        (lambda: features.dctr(ONES[..., :11]), "at least 12x12"),
        (lambda: features.dctr(ONES * torch.inf), "finite"),
        (lambda: features.dctr(ONES, quality=0), "from 1 to 100"),
        (lambda: features.submodels("spam"), "must be one of"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_the_command(command, covers):
    command("features covers all.mat --model srmq1")
    saved = scipy.io.loadmat("all.mat", simplify_cells=True)
    order = [int(name.removesuffix(".png")) for name in saved["names"]]
    assert np.array_equal(saved["features"], features.srmq1(photographs(20, 48, 48)[order]))
    assert "exists" in command("features covers all.mat", 2)
    assert "inside the input" in command("features covers covers/all.mat", 2)
    assert "end in .mat or .npz" in command("features covers all.csv", 2)
    assert "give an algorithm" in command("features covers all.npz --model maxsrm", 2)

    (covers / "0.png").write_bytes(b"")
    assert "1 of 20 images failed" in command("features covers all.npz --model dctr --quality 90", 2)
    saved = np.load("all.npz")
    assert saved["names"][0] == "1.png" and len(saved["names"]) == len(saved["features"]) == 19
    assert np.array_equal(saved["features"][:1], features.dctr(photographs(2, 48, 48)[1:] - 128.0, 90))
