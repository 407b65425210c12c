"""`detect` and `calibrate`, with the shipped weights."""

import hashlib
import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

import stegfast
from stegfast import demo
from stegfast.data.images import read_gray, write_gray
from stegfast.data.mixture import grainier
from stegfast.detection import calibrate, detect, exhibits, heatmaps, verdicts
from stegfast.detection.evidence import Evidence
from stegfast.embedding import fingerprint
from stegfast.models.storage import SHIPPED

from .test_data import cut_off, deep_colour_png

COVER, STEGO = demo.example()


def image(pixels):
    return Image.fromarray(pixels.numpy())


def examine(folder, pixels, model=None, **options):
    image(pixels).save(folder / "image.png")
    (finding,) = detect(folder / "image.png", model, **options)
    return finding


def test_the_default_tells_a_cover_from_its_stego(tmp_path):
    cover, stego = examine(tmp_path, COVER), examine(tmp_path, STEGO)
    assert (cover.verdict, stego.verdict) == (
        "cover",
        "stego",
    ) and cover.score < stego.threshold < stego.score
    assert stego.score == pytest.approx(stegfast.load("default")(STEGO[None]).softmax(0)[1].item(), abs=1e-6)
    assert stego.sha256 == hashlib.sha256((tmp_path / "image.png").read_bytes()).hexdigest()
    assert stego.model_sha256 == hashlib.sha256(SHIPPED["default"].read_bytes()).hexdigest()


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_weights_work_and_describe_themselves(name):
    model = stegfast.load(name)
    assert {"data", "credit", "stegos", "mixture", "minutes", "measured", "calibration"} <= model.card.keys()
    cover, stego = model(torch.stack([COVER, STEGO])[:, None]).diff().flatten()
    assert cover < 0 < stego and sum(path.stat().st_size for path in set(SHIPPED.values())) < 10e6


def test_the_same_pixels_give_the_same_finding_in_any_form(tmp_path):
    gray = image(STEGO)
    palette = image(255 - STEGO).convert("P")
    palette.putpalette([255 - i for i in range(256) for _ in range(3)])
    for i, form in enumerate([palette, *map(gray.convert, ("RGB", "RGBA", "LA"))]):
        form.save(tmp_path / f"{i}.png")
    for name in ("a.PGM", "a.bmp", "a.Tif", "a.webp", "a.gif"):
        gray.save(tmp_path / name, lossless=True)
    gray.save(tmp_path / "extended.webp", lossless=True, exif=b"odd")
    for name in ("misnamed.jpg", "no extension", ".hidden"):
        gray.save(tmp_path / name, "PNG")
    (tmp_path / "ascii.pgm").write_text(
        f"P2\n# note\n{gray.width} {gray.height}\n255\n" + " ".join(map(str, STEGO.flatten().tolist()))
    )
    (tmp_path / ".DS_Store").write_text("clutter")
    findings = list(detect(tmp_path))
    assert len(findings) == 14 and len({(f.verdict, f.score) for f in findings}) == 1


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("JPEG", {}, "JPEG"),
        ("WEBP", {}, "lossy WebP"),
        ("WEBP", {"icc_profile": b"VP8L odd!"}, "lossy WebP"),
        ("TIFF", {"compression": "jpeg"}, "lossy compression"),
    ],
)
def test_lossy_files_are_known_by_their_header(tmp_path, kind, options, reason):
    image(STEGO).save(tmp_path / "a.png", kind, **options)
    (finding,) = detect(tmp_path)
    assert (finding.verdict, finding.score) == ("inconclusive", None) and reason in finding.reason


@pytest.mark.parametrize(
    ("pixels", "reason"),
    [
        (torch.full((300, 300), 255), "flat"),
        (torch.arange(256).expand(256, 256), "flat"),
        (STEGO[:9, :200], "at least 32x32"),
        (STEGO[:70, :90], "too small"),
        (torch.from_numpy(np.random.default_rng(0).integers(256, size=(256, 256))), "unlike"),
    ],
)
def test_what_the_model_cannot_judge(tmp_path, pixels, reason):
    finding = examine(tmp_path, pixels.to(torch.uint8).contiguous())
    assert finding.verdict == "inconclusive" and reason in finding.reason


def test_a_score_that_grain_could_explain_is_stego_only_for_a_known_source(covers, tmp_path):
    grainy = grainier(COVER, 0.4, np.random.default_rng(1))
    finding = examine(tmp_path, grainy)
    assert finding.score > finding.threshold and "noisy source" in finding.reason

    model = stegfast.load("default")
    trusting = replace(verdicts.limits_of(model)["gray"], same_source=True)
    assert trusting.judge(Evidence(model, grainy[None])) == ("stego", None)
    assert verdicts.limits_of(calibrate("default", covers, tmp_path / "model", same_source=True))[
        "gray"
    ].same_source


MESSAGES = {
    "random": lambda: np.random.default_rng(0).integers(256, size=COVER.shape, dtype=np.uint8),
    "text": lambda: np.resize(np.frombuffer(b"attack at dawn.", np.uint8), COVER.shape),
    "picture": lambda: demo.tiles("astronaut", 256)[0, 0].numpy() >> 4,
}


@pytest.mark.parametrize(
    ("message", "mask"),
    [*product(MESSAGES, (1, 3, 7, 15)), *product(["random"], (31, 63, 127, 255, 2, 4, 48, 128))],
)
def test_no_replaced_plane_is_cover_whatever_the_network_says(message, mask):
    model = stegfast.load("default")
    credulous = replace(
        verdicts.limits_of(model)["gray"], cover_below=np.inf, farthest=np.inf, least_pixels=0
    )

    def verdict(*planes):
        return credulous.judge(Evidence(model, torch.stack(planes)))[0]

    stego = COVER & (255 - mask) | torch.from_numpy(MESSAGES[message]()) & mask
    assert verdict(COVER) == verdict(COVER[:96, :96]) == "cover"
    assert verdict(stego) == verdict(stego[:96, :96]) == verdict(stego, COVER, COVER) == "inconclusive"


@pytest.mark.parametrize("planes", range(1, 9))
def test_replaced_planes_are_not_cover_in_a_file(tmp_path, planes):
    for name in ("brick", "camera", "coffee", "clock_motion"):
        cover = read_gray(demo.PHOTOGRAPHS / f"{name}.png")
        write_gray(cover ^ torch.randint(2**planes, cover.shape, dtype=torch.uint8), tmp_path / f"{name}.png")
    assert {finding.verdict for finding in detect(tmp_path)} <= {"stego", "inconclusive"}


def test_another_source_is_inconclusive_until_calibrated_on(tmp_path):
    for i, tile in enumerate(demo.tiles("gravel", 256).flatten(0, 1)):
        for j in range(6):
            write_gray(tile[8 * j :, 8 * j :][:192, :192] // 32 * 32, tmp_path / "poster" / f"{i}{j}.png")
    assert all("unlike" in finding.reason for finding in detect(tmp_path / "poster"))
    calibrate("default", tmp_path / "poster", tmp_path / "model")
    assert (
        sum(finding.verdict == "cover" for finding in detect(tmp_path / "poster", tmp_path / "model")) >= 20
    )


def test_a_pgm_that_reading_would_stretch_is_not_scored(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 256 256 250\n" + STEGO.clamp_max(250).numpy().tobytes())
    assert "end at 250" in next(detect(tmp_path)).reason


@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_bad_file_gets_its_cause_and_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(exhibits, "MAX_BYTES", 10**6)
    makers = {
        "empty": lambda path: path.touch(),
        "not an image": lambda path: path.write_text("words"),
        "cut off": cut_off,
        "TIFF file that is damaged": lambda path: path.write_bytes(b"II*\0\x99\0\0\0"),
        "16-bit": deep_colour_png,
        "several pages": lambda path: image(COVER).save(
            path, "TIFF", save_all=True, append_images=[image(STEGO)]
        ),
        "64,000,000 pixels": lambda path: path.write_text("P5 9000 9000 255 "),
        "over the limit": lambda path: path.write_text("P5 90000 90000 255 "),
        "1,000,000 bytes": lambda path: path.write_bytes(bytes(10**6 + 1)),
        "not a regular file": os.mkfifo,
        "not followed": lambda path: path.symlink_to(tmp_path),
        "No such file": lambda path: path.symlink_to("nowhere"),
    }
    for i, make in enumerate(makers.values()):
        make(tmp_path / f"{i:02}.png")
    write_gray(COVER, tmp_path / "inner" / "good.png")
    (tmp_path / "nothing").mkdir()
    *bad, good, nothing = detect([tmp_path, tmp_path / "nothing"])
    assert good.verdict == "cover" and "no files" in nothing.reason
    for finding, cause in zip(bad, makers, strict=True):
        assert (finding.verdict, finding.score) == ("error", None) and cause in finding.reason


def test_a_name_cannot_forge_a_row(tmp_path):
    (tmp_path / os.fsdecode(b"a\ncover \x1b[2K\xff")).touch()
    (finding,) = detect(tmp_path)
    assert r"a\ncover \x1b[2K\udcff" in str(finding) and str(finding).isprintable()


def test_colour_is_scored_by_plane_and_judged_only_once_calibrated(tmp_path):
    planes = [COVER, STEGO, COVER.flip(0)]
    scores = [examine(tmp_path, plane).score for plane in planes]
    finding = examine(tmp_path, torch.stack(planes, -1))
    assert finding.plane_scores == scores and finding.score == pytest.approx(np.mean(scores))
    assert finding.verdict == "inconclusive" and "colour" in finding.reason

    (clean := tmp_path / "clean").mkdir()
    for i in range(20):
        image(torch.stack([COVER[i + k :, i:][:128, :128] for k in range(3)], -1)).save(clean / f"{i}.png")
    model = calibrate("default", clean, out := tmp_path / "model")
    assert model.card["calibration"]["gray"] == stegfast.load("default").card["calibration"]["gray"]
    assert sum(f.verdict == "cover" for f in detect(clean, out)) >= 16


def test_calibration_uses_only_fit_images_and_overwrites_nothing(tmp_path, capsys):
    tiles, clean, out = demo.tiles("gravel")[:, 0], tmp_path / "clean", tmp_path / "new"
    for i, tile in enumerate([*tiles, tiles[1], torch.zeros_like(tiles[0])]):
        write_gray(tile, clean / f"{i:02}.png")
    image(COVER).save(clean / "lossy.jpg")
    model = stegfast.load("default")
    model.card = {"trained_on": [fingerprint(tiles[0])]}
    stegfast.save(model, raw := tmp_path / "raw")
    assert "not calibrated" in examine(tmp_path, STEGO, raw).reason

    assert calibrate(raw, clean, out).card["calibration"]["gray"]["covers"] == len(tiles) - 1
    notes = capsys.readouterr().err
    assert all(cause in notes for cause in ("trained on it", "a copy", "flat", "JPEG"))
    assert not any(f.verdict == "stego" for f in detect(sorted(clean.iterdir())[1:], out))
    with pytest.raises(FileExistsError):
        calibrate(raw, clean, out)
    with pytest.raises(FileExistsError, match="not a weights file"):
        calibrate(raw, clean, clean / "01.png", overwrite=True)
    with pytest.raises(ValueError, match=r"(?s)needs 20.*JPEG"):
        calibrate(raw, sorted(clean.iterdir())[-9:], tmp_path / "other")


@pytest.mark.parametrize("covers", [20, 60, 99, 500])
@pytest.mark.parametrize("tail", ["normal", "logistic"])
def test_the_threshold_gives_at_most_about_one_percent_false_alarms(covers, tail):
    draw = getattr(np.random.default_rng(0), tail)
    thresholds = [verdicts.alarm_threshold(draw(size=covers)) for _ in range(2000)]
    assert 0.004 < (draw(size=(200, 2000)) > thresholds).mean() < 0.013


def test_the_heatmap_points_at_the_stego_half(tmp_path):
    planes = torch.cat([COVER, STEGO], 1)[None]
    evidence = Evidence(stegfast.load("default"), planes, mapped=True)
    left, right = np.hsplit(evidence.map, 2)
    assert left.mean() < 0 < right.mean() and evidence.map.mean() == pytest.approx(evidence.odds, abs=1e-4)

    for folder, pixels in (("a", COVER), ("b", STEGO)):
        write_gray(pixels, tmp_path / "in" / folder / "same-0123456789ab.png")  # named like a heatmap
    for model in ("wang", "croix"):
        findings = list(detect(tmp_path / "in", model, heatmaps=tmp_path / "maps"))
        assert [Image.open(f.heatmap).format for f in findings] == ["PNG", "PNG"]
    assert len(list((tmp_path / "maps").iterdir())) == 4


@pytest.mark.parametrize("stage", ["decoding", "planes", "network", "heatmap"])
@pytest.mark.parametrize("exhaust", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_too_little_memory_is_named_and_stops_no_other_file(tmp_path, monkeypatch, stage, exhaust):
    owner, name, is_large = {
        "decoding": (ImageFile.ImageFile, "load", lambda image: image.height > 256),
        "planes": (exhibits, "colour_planes", lambda image: image.height > 256),
        "network": (stegfast.models.Detector, "scan", lambda model, pixels, mapped: pixels.shape[1] > 256),
        "heatmap": (heatmaps, "draw", lambda evidence, path: len(evidence.plane) > 256),
    }[stage]
    work = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: exhaust() if is_large(*given) else work(*given))
    write_gray(COVER.repeat(2, 1), tmp_path / "in" / "a.png")
    write_gray(STEGO, tmp_path / "in" / "b.png")
    large, small = detect(tmp_path / "in", heatmaps=tmp_path / "maps" if stage == "heatmap" else None)
    assert large.reason.endswith("there is too little memory") and small.verdict == "stego"
    assert (large.verdict == "error") == (stage != "heatmap")


def test_a_verdict_outlives_its_heatmap(tmp_path):
    blocked = Path(examine(tmp_path, STEGO, heatmaps=tmp_path / "maps").heatmap)
    blocked.unlink()
    blocked.mkdir()
    finding = examine(tmp_path, STEGO, heatmaps=tmp_path / "maps")
    assert (finding.verdict, finding.heatmap) == ("stego", None) and "no heatmap" in finding.reason


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_24_megapixels_fit_in_a_gigabyte(tmp_path):
    write_gray(read_gray(demo.PHOTOGRAPHS / "camera.png").repeat(8, 12)[:4000, :6000], tmp_path / "big.pgm")
    code = (
        "import sys, stegfast.detection as d; (f,) = d.detect(sys.argv[1], device='cpu'); assert f.score;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code, tmp_path])) < 1e6
