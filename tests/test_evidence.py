"""The tests that need no network, and the function that decides."""

import io
import struct
import zlib
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps, PngImagePlugin

import stegfast
from benchmarks import errors
from stegfast import demo
from stegfast.data.images import colour_planes
from stegfast.detection import bitplanes, excuses, inputs, jpeg_grid, jpeg_history, planes, replacement, votes
from stegfast.detection import container as containers
from stegfast.detection.results import Result
from stegfast.detection.verdicts import decide
from stegfast.kernels import cpu


def photograph(name):
    return Image.open(demo.PHOTOGRAPHS / f"{name}.png").resize((259, 253), Image.Resampling.BICUBIC)


def coloured():
    """One photograph's brightness, under blurred others as its colour."""
    tints = (
        photograph(n).filter(ImageFilter.BoxBlur(3)).point(lambda v: 112 + v // 8) for n in ("coffee", "cell")
    )
    brightness = np.float32(photograph("astronaut")) * 0.6 + 50
    cb, cr = (np.float32(tint) - 128 for tint in tints)
    rgb = [brightness + 1.4 * cr, brightness - 0.3 * cb - 0.7 * cr, brightness + 1.8 * cb]
    return Image.fromarray(np.dstack(rgb).round().astype(np.uint8))


GRAY, COLOUR = photograph("coffee"), coloured()
BOTH = pytest.mark.parametrize("cover", [GRAY, COLOUR], ids=["gray", "colour"])


def made(image, *edits):
    return colour_planes(errors.then(*edits)(image, np.random.default_rng(0))).numpy()


def outcome(result):
    return result and result.outcome


@pytest.mark.parametrize("shape", [(1, 3, 3), (1, 70, 19), (3, 131, 67), (3, 300, 515)])
def test_the_votes_kernel_equals_its_reference(instruction_set, shape, monkeypatch):
    calls, launch = [], cpu.tally_votes
    monkeypatch.setattr(cpu, "tally_votes", lambda *given: calls.append(1) or launch(*given))
    pixels = np.random.default_rng(0).integers(256, size=(*shape[:2], shape[2] + 5), dtype=np.uint8)[
        ..., 2:-3
    ]
    pixels[:, : shape[1] // 2] >>= 6
    for plane in range(shape[0]):
        for found, expected in zip(votes.tally(pixels, plane), votes.reference(pixels, plane), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-5)
    assert len(calls) == shape[0]


def test_the_reference_votes_follow_their_definition():
    pixels = np.random.default_rng(0).integers(20, size=(3, 70, 9), dtype=np.uint8)
    signal = pixels[1] - pixels[[0, 2]].mean(0)
    taps = np.array([-1, 2, -1, 2, 2, -1, 2, -1]) / 4
    rows, columns, levels = np.zeros((6, 70)), np.zeros((6, 9)), np.zeros((4, 256))
    for y, x in product(range(1, 69), range(1, 8)):
        around, level = np.delete(signal[y - 1 : y + 2, x - 1 : x + 2], 4), int(pixels[1, y, x])
        weight = 1 / (around.var() + 5)
        vote = weight * (signal[y, x] - taps @ around)
        terms = [weight, vote**2, *(vote if level & 2**bit else -vote for bit in range(4))]
        rows[:, y] += terms
        columns[:, x] += terms
        levels[:, level] += 1, weight, vote**2, vote
    with stegfast.backend("reference"):
        for found, expected in zip(votes.tally(pixels, 1), (rows, columns, levels), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


@BOTH
@pytest.mark.parametrize("name", errors.CLEAN)
def test_no_clean_kind_fails_a_test(cover, name):
    pixels = made(cover, errors.CLEAN[name])
    tests = replacement.examine, planes.examine_colours, jpeg_history.examine
    assert "failed" not in [outcome(test(pixels)) for test in tests]


@BOTH
@pytest.mark.parametrize(
    ("bits", "share", "rows", "text"),
    [
        (1, 0.25, 1, False),
        (1, 1, 1, True),
        (3, 1, 1, False),
        (6, 1, 1, False),
        (1, 1, 0.2, False),
        (2, 1, 0.2, True),
    ],
)
def test_replaced_bits_are_found_with_their_length_and_place(cover, bits, share, rows, text):
    pixels = made(cover, errors.replaced(bits, share, rows, text))
    result = replacement.examine(pixels)
    assert result.outcome == "failed" and result.estimates["bits"] == list(range(bits))
    assert result.estimates["bytes"] == pytest.approx(
        pixels.size * bits * share * rows / 8, rel=0.4 if text else 0.2
    )
    assert result.estimates.get("rows") == (None if rows == 1 else pytest.approx([0, 50], abs=3))


def test_a_run_of_columns_in_one_plane_is_found_and_drawn():
    pixels = made(COLOUR)
    pixels[2, :, 100:160] ^= np.random.default_rng(0).integers(2, size=(253, 60), dtype=np.uint8)
    result = replacement.examine(pixels)
    assert result.estimates["planes"] == ["blue"] and result.estimates["columns"] == pytest.approx(
        [100, 159], abs=2
    )
    across = result.map().values.mean(0)
    assert across[7:9].min() > 0.5 and abs(across[:6]).max() < 0.2


@pytest.mark.parametrize("level", [0, 128, 254])
def test_a_message_in_flat_alpha_or_white_is_found_but_noise_there_is_not(level):
    random = np.random.default_rng(0)
    loaded = level + random.integers(2, size=(253, 259), dtype=np.uint8)
    assert replacement.examine(made(GRAY), loaded).estimates["planes"] == ["alpha"]
    assert replacement.examine(loaded[None]).outcome == "failed"
    for deviation in (0.3, 0.6, 1):
        noisy = (level // 254 + level + random.normal(0, deviation, (1, 253, 259))).round().clip(0, 255)
        assert replacement.examine(noisy.astype(np.uint8)).outcome != "failed"


def test_a_mask_passes_and_noisy_alpha_does_not():
    mask = np.array(Image.radial_gradient("L").point(lambda v: 255 * (v < 99)).filter(ImageFilter.BoxBlur(2)))
    noisy = np.random.default_rng(0).integers(256, size=(99, 99), dtype=np.uint8)
    assert [planes.examine_alpha(alpha).outcome for alpha in (mask, noisy)] == ["passed", "unsure"]


def test_nearly_equal_planes_are_evidence_but_a_faint_tint_is_not():
    gray = np.array(GRAY)
    stego = stegfast.embed(torch.from_numpy(np.stack([gray] * 3))[None], "s-uniward", 0.02, seed=0)[0].numpy()
    assert planes.examine_colours(stego).outcome == "failed"
    by_level = np.stack([gray, gray, gray | (gray % 5 == 0)])
    by_place = (gray * 0.9 + np.multiply.outer([0.3, 0, -0.4], np.ones(gray.shape))).round().astype(np.uint8)
    assert {planes.examine_colours(tinted).outcome for tinted in (by_level, by_place)} == {"passed"}


@pytest.mark.parametrize("mask", [3, 15, 2, 48, 128])
def test_bit_planes_that_are_not_the_pictures_own_do_not_pass(mask):
    cover, other = (
        made(GRAY),
        made(photograph("camera")) >> 4 if mask == 15 else made(GRAY, errors.replaced(8)),
    )
    assert bitplanes.examine(cover).outcome == "passed"
    assert bitplanes.examine(cover & (255 - mask) | other & mask).outcome == "unsure"


def test_embedding_fills_unused_levels():
    stretched = GRAY.point(lambda v: v // 2 * 2)
    found = [
        excuses.examine_levels(made(stretched, *edits)) for edits in ([], [errors.embedded("hill", 0.2)])
    ]
    assert list(map(outcome, found)) == ["unsure", "passed"]


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_page_of_text_shows_its_jpeg_by_its_specks(mode):
    page = Image.new(mode, (403, 1101), "white")
    ImageDraw.Draw(page).text((9, 9), errors.TEXT, "black", ImageFont.load_default(19))
    for quality in (60, 85, 100):
        result = jpeg_history.examine(made(page, errors.jpeg(quality), errors.cropped))
        assert (result.outcome, result.reason) == ("unsure", jpeg_history.CLIPPED)
    for edits in ([], [errors.embedded("s-uniward", 0.1)], [errors.noise(0.3)]):
        assert jpeg_history.examine(made(page, *edits)) is None


@BOTH
@pytest.mark.parametrize("quality", [40, 75, 92, 96, 100])
def test_jpeg_history(cover, quality):
    def after(*edits):
        return jpeg_history.examine(made(cover, errors.jpeg(quality), *edits))

    shifted = after(lambda image, random: image.crop((3, 6, 259, 253)))
    assert (after().outcome, shifted.outcome, shifted.estimates["grid"]) == ("passed", "passed", [2, 5])
    assert after(errors.embedded("s-uniward", 0.2)).outcome == "failed"
    for edit in (errors.curved, errors.sharpened, lambda image, random: ImageOps.autocontrast(image, 1)):
        assert outcome(after(edit)) in ("unsure", None)
    assert after(errors.captioned).outcome != "failed"


@BOTH
@pytest.mark.parametrize("between", [errors.then(), errors.cropped])
@pytest.mark.parametrize("quality", [95, 100])
def test_a_jpeg_that_was_saved_again_is_clean(cover, between, quality):
    assert (
        jpeg_history.examine(made(cover, errors.jpeg(75), between, errors.jpeg(quality))).outcome == "passed"
    )


@BOTH
def test_an_image_that_was_never_a_jpeg_has_no_history(cover):
    doubled, blurred = (
        ImageOps.scale(cover, 2, Image.Resampling.NEAREST),
        cover.filter(ImageFilter.BoxBlur(4)),
    )
    assert [jpeg_history.examine(made(image)) for image in (cover, doubled, blurred)] == [None] * 3


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_the_steps_are_the_files_own_and_twenty_changes_show(subsampling):
    COLOUR.save(file := io.BytesIO(), "JPEG", quality=85, subsampling=subsampling)
    pixels = made(decoded := Image.open(file))
    grid = jpeg_grid.find(pixels)
    known = np.isinf(grid.reach)
    assert known.sum() > 30 and (grid.steps == decoded.quantization[0])[known].all()
    assert jpeg_history.examine(pixels).outcome == "passed"
    pixels[2, 50, 30:230:10] += 1
    assert jpeg_history.examine(pixels).outcome == "failed"


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def read(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    (file,) = inputs.read_all([(tmp_path / "file", False)], "", False)
    return file


PNG, SECRET = encoded(GRAY), np.random.default_rng(0).bytes(20_000)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "PPM", "TIFF", "GIF", "WEBP", "TGA", "JPEG"])
def test_appended_data_is_counted(tmp_path, kind):
    plain = encoded(GRAY, kind, lossless=True)
    assert containers.examine(read(tmp_path, plain).outside).outcome == "passed"
    result = containers.examine(read(tmp_path, plain + SECRET).outside)
    assert (
        result.outcome == "unsure" and 19_500 < result.value < 21_500 and f"{result.value:,}" in result.reason
    )


@pytest.mark.parametrize(
    "content",
    [
        PNG[:33] + chunk(b"prVt", SECRET) + PNG[33:],
        PNG[:-12] + chunk(b"IDAT", SECRET) + PNG[-12:],
        PNG[:8] + chunk(b"IHDR", struct.pack(">II", 259, 230) + PNG[24:29]) + PNG[33:],
    ],
    ids=["private chunk", "further IDAT", "rows past the height"],
)
def test_data_inside_a_png_is_counted(tmp_path, content):
    assert containers.examine(read(tmp_path, content).outside).outcome == "unsure"


def test_valid_files_are_read(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("history", "x" * 1_100_000, zip=True)
    thumbnail = GRAY.resize((64, 64))
    for content in (
        encoded(GRAY, pnginfo=text),
        encoded(GRAY, icc_profile=bytes(2_000_000)),
        PNG[:33] + chunk(b"tEXt", b"a\0b")[:-4] + bytes(4) + PNG[33:],
        encoded(GRAY, "TIFF", save_all=True, append_images=[thumbnail]),
        encoded(thumbnail, "TIFF", save_all=True, append_images=[GRAY]),
    ):
        assert np.array_equal(read(tmp_path, content).planes[0], GRAY)


def test_valid_files_that_cannot_be_judged_get_their_true_cause(tmp_path):
    masks = struct.pack("<IIIIiiHHI20x4I68x", 154, 0, 138, 124, 2, 2, 1, 32, 3, 0xFF000000, 0xFF0, 0xFF000, 0)
    for cause, content in {
        "bitfields": b"BM" + masks + bytes(16),
        "HEIC": b"\0\0\0\x18ftypheic" + bytes(99),
        "JPEG XL": b"\xff\x0a" + bytes(99),
        "CMYK": encoded(COLOUR.convert("CMYK"), "TIFF"),
        "variant of TIFF": encoded(GRAY, "TIFF").replace(b"\6\1\3\0\1\0\0\0\1", b"\6\1\3\0\1\0\0\0\x09"),
    }.items():
        file = read(tmp_path, content)
        assert cause in (file.error or file.lossy) and "damaged" not in (file.error or file.lossy)


@pytest.mark.parametrize(
    ("outcomes", "verdict", "decider"),
    [
        ("replaced-bits=passed network=passed outside-data=passed", "cover", "network"),
        ("replaced-bits=passed jpeg-history=passed", "cover", "jpeg-history"),
        ("replaced-bits=failed jpeg-history=passed", "stego", "replaced-bits"),
        ("replaced-bits=unsure network=passed", "inconclusive", "replaced-bits"),
        ("jpeg-history=passed outside-data=unsure", "inconclusive", "outside-data"),
        ("jpeg-history=unsure network=passed", "inconclusive", "jpeg-history"),
        ("jpeg-history=unsure network=failed", "inconclusive", "jpeg-history"),
        ("jpeg-history=failed network=failed uniform-noise=unsure", "stego", "jpeg-history"),
        ("network=failed bit-planes=unsure uniform-noise=unsure", "inconclusive", "uniform-noise"),
        ("network=failed bit-planes=unsure uniform-noise=passed", "stego", "network"),
    ],
)
def test_the_decision(outcomes, verdict, decider):
    found, result = decide([Result(*each.split("=")) for each in outcomes.split()])
    assert (found, result.test) == (verdict, decider)
