"""`detect` and `calibrate`, with the shipped weights."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch import nn

import stegfast
from stegfast import demo
from stegfast.data.images import read_gray, write_gray
from stegfast.data.mixture import grainier
from stegfast.detection import calibrate, detect, excuses, heatmaps, inputs, limits
from stegfast.detection.network import Scores
from stegfast.embedding import fingerprint
from stegfast.models import Detector
from stegfast.models.storage import SHIPPED

from .common import cover_and_stego
from .test_data import cut_off, deep_colour_png
from .test_evidence import COLOUR

COVER, STEGO = cover_and_stego()
RELEASED = Path(__file__).parent / "released" / "calibrated.safetensors"  # a gray network, by version 0.1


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
        (torch.from_numpy(np.random.default_rng(0).integers(256, size=(256, 256))), "too high to rule"),
        (read_gray(demo.PHOTOGRAPHS / "cell.png"), "unlike"),
    ],
)
def test_what_the_model_cannot_judge(tmp_path, pixels, reason):
    finding = examine(tmp_path, pixels.to(torch.uint8).contiguous())
    assert finding.verdict == "inconclusive" and reason in finding.reason


@pytest.mark.parametrize("model", ["default", RELEASED])
def test_uniform_noise_is_told_from_adaptive_embedding(tmp_path, model):
    assert [examine(tmp_path, pixels, model).verdict for pixels in (COVER, STEGO)] == ["cover", "stego"]
    matched = stegfast.embed(COVER[None], "lsb-matching", 0.2, seed=0)[0]
    for pixels in (grainier(COVER, 0.3, np.random.default_rng(1)), matched):
        finding = examine(tmp_path, pixels, model)
        assert (finding.verdict, finding.decided_by) == ("inconclusive", "uniform-noise")


def test_for_a_known_source_any_high_score_is_stego(tmp_path):
    for i in range(20):
        write_gray(COVER[6 * i :, 5 * i :][:128, :128].contiguous(), tmp_path / "clean" / f"{i}.png")
    calibrate(RELEASED, tmp_path / "clean", tmp_path / "model", same_source=True)
    finding = examine(tmp_path, grainier(COVER, 0.3, np.random.default_rng(1)), tmp_path / "model")
    assert (finding.verdict, finding.decided_by) == ("stego", "network")


def test_a_finding_names_its_tests(tmp_path):
    finding = examine(tmp_path, COVER)
    names = ["network", "replaced-bits", "bit-planes", "outside-data"]
    assert [(test["test"], test["outcome"]) for test in finding.tests] == [(n, "passed") for n in names]
    assert finding.decided_by == "network" and f"{finding.threshold:.4f}" in str(finding)

    with (tmp_path / "image.png").open("ab") as file:
        file.write(bytes(5000))
    (finding,) = detect(tmp_path)
    assert (finding.verdict, finding.decided_by) == ("inconclusive", "outside-data")


def test_the_demo_judges_all_of_its_photographs(tmp_path):
    for form, found in demo.findings(tmp_path).items():
        verdicts = [finding.verdict for finding in found]
        assert len(found) == 7 and ("stego" if form.startswith("clean") else "error") not in verdicts
        if "JPEG" in form or "replaced" in form:
            assert verdicts.count("cover" if form.startswith("clean") else "stego") >= 6


class Roughness(nn.Module):
    """A detector with no profile and no map."""

    def forward(self, x):
        odds = x.diff(dim=2).diff(dim=3).abs().clamp_max(2).mean((1, 2, 3)) * 10 - 12
        return torch.stack([0 * odds, odds], 1)


@pytest.mark.parametrize("jpeg", [False, True])
def test_a_users_own_module_is_calibrated_and_judges(tmp_path, jpeg):
    (clean := tmp_path / "clean").mkdir()
    extension, random = ".jpg" if jpeg else ".png", np.random.default_rng(0)

    def photograph(deviation):
        scene = Image.fromarray(random.integers(60, 200, (5, 5), np.uint8)).resize((96, 96), Image.BICUBIC)
        return image(grainier(torch.from_numpy(np.array(scene)), deviation, random))

    for i in range(24):
        photograph(0.5).save(clean / f"{i}{extension}", quality=100)
    (module := Roughness()).card = {"jpeg": jpeg}
    calibrate(module, clean, tmp_path / "model", same_source=True)
    assert list(module.card["calibration"]) == ["jpeg" if jpeg else "gray"]
    assert sum(finding.verdict == "cover" for finding in detect(clean, module)) >= 18

    photograph(0.9).save(tmp_path / f"rough{extension}", quality=100)
    photograph(0.5).save(tmp_path / "other.jpg", quality=70)
    rough, other = detect(
        [tmp_path / f"rough{extension}", tmp_path / "other.jpg"], module, heatmaps=tmp_path / "maps"
    )
    assert (rough.verdict, other.verdict) == ("stego", "inconclusive")
    assert ("unlike" if jpeg else "only lossless") in other.reason


@pytest.mark.parametrize("planes", range(1, 7))
def test_replaced_planes_are_stego(tmp_path, planes):
    for name in ("brick", "camera", "coffee", "clock_motion"):
        cover = read_gray(demo.PHOTOGRAPHS / f"{name}.png")
        write_gray(cover ^ torch.randint(2**planes, cover.shape, dtype=torch.uint8), tmp_path / f"{name}.png")
    assert {finding.verdict for finding in detect(tmp_path)} == {"stego"}


def test_another_source_is_inconclusive_until_calibrated_on(tmp_path):
    for i, tile in enumerate(demo.tiles("gravel", 256).flatten(0, 1)):
        for j in range(6):
            write_gray(tile[8 * j :, 8 * j :][:192, :192] // 32 * 32, tmp_path / "poster" / f"{i}{j}.png")
    assert all("unlike" in finding.reason for finding in detect(tmp_path / "poster", RELEASED))
    calibrate(RELEASED, tmp_path / "poster", tmp_path / "model")
    found = detect(tmp_path / "poster", tmp_path / "model")
    assert sum(finding.verdict == "cover" for finding in found) >= 20


def test_a_pgm_that_reading_would_stretch_is_not_scored(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 256 256 250\n" + STEGO.clamp_max(250).numpy().tobytes())
    assert "end at 250" in next(detect(tmp_path)).reason


@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_bad_file_gets_its_cause_and_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BYTES", 10**6)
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


def test_a_gray_network_scores_colour_by_plane_and_judges_it_once_calibrated(tmp_path):
    planes = [COVER, STEGO, COVER.flip(0)]
    scores = [examine(tmp_path, plane, RELEASED).score for plane in planes]
    finding = examine(tmp_path, torch.stack(planes, -1), RELEASED)
    assert finding.plane_scores == scores and finding.score == pytest.approx(np.mean(scores))
    assert finding.verdict == "inconclusive" and "colour" in finding.reason

    (clean := tmp_path / "clean").mkdir()
    for i in range(20):
        image(torch.stack([COVER[i + k :, i:][:128, :128] for k in range(3)], -1)).save(clean / f"{i}.png")
    model = calibrate(RELEASED, clean, out := tmp_path / "model", edits=1)
    assert limits.limits_of(model)["gray"].threshold == examine(tmp_path, COVER, RELEASED).threshold
    assert sum(f.verdict == "cover" for f in detect(clean, out)) >= 16


def test_calibration_uses_only_fit_images_and_overwrites_nothing(tmp_path, capsys):
    tiles, clean, out = demo.tiles("gravel")[:, 0], tmp_path / "clean", tmp_path / "new"
    for i, tile in enumerate([*tiles, tiles[1], torch.zeros_like(tiles[0])]):
        write_gray(tile, clean / f"{i:02}.png")
    image(COVER).save(clean / "lossy.jpg")
    model = stegfast.load(RELEASED)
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
    thresholds = [limits.alarm_threshold(draw(size=covers), limits.FALSE_ALARMS) for _ in range(2000)]
    assert 0.004 < (draw(size=(200, 2000)) > thresholds).mean() < 0.013


@pytest.mark.parametrize(
    ("odds", "distance", "outcome"),
    [(-2, 2.5, "passed"), (-2, 3.5, "unsure"), (-0.5, 0, "unsure"), (2, 1.5, "failed"), (2, 2.5, "unsure")],
)
def test_an_alarm_needs_a_more_familiar_image_than_a_pass(odds, distance, outcome):
    fitted = limits.Limits(20, False, 1, -1.0, 1.0, 3.0, [0.0], [[1.0]], farthest_stego=2.0)
    scores = SimpleNamespace(odds=odds, score=0.5, pixels=COVER[None], profile=np.array([distance]))
    assert fitted.examine(scores).outcome == outcome


@pytest.mark.parametrize(("gap", "passing"), [(10, 0.95), (0, 0.85)])
def test_fewer_clean_images_pass_where_stegos_score_like_them(gap, passing):
    random = np.random.default_rng(0)
    odds = random.normal(size=200)

    def study(clean):
        trial = tuple(excuses.Probe((clean + gap, 0, 0), 0, spared) for spared in (True, False))
        return limits.Study([limits.Sample(clean, 99, False, None)], [], [trial], [random.normal(size=2)])

    assert (odds <= limits.Limits.fit(list(map(study, odds))).cover_below).mean() == pytest.approx(passing)


def test_the_heatmap_points_at_the_stego_half(tmp_path):
    planes = torch.cat([COVER, STEGO], 1)[None]
    scores = Scores(stegfast.load(RELEASED), planes, mapped=True)
    left, right = np.hsplit(local := scores.map().values, 2)
    assert left.mean() < 0 < right.mean() and local.mean() == pytest.approx(scores.odds, abs=1e-4)

    for folder, pixels in (("a", COVER), ("b", STEGO)):
        write_gray(pixels, tmp_path / "in" / folder / "$_^$\u4e00-0123456789ab.png")  # not a formula
    for model in ("default", "croix"):
        findings = list(detect(tmp_path / "in", model, heatmaps=tmp_path / "maps"))
        for finding in findings:
            title = Image.open(finding.heatmap).text["Title"]
            assert all(part in title for part in (Path(finding.path).name, finding.verdict, finding.sha256))
    assert len(list((tmp_path / "maps").iterdir())) == 4


@pytest.mark.parametrize("stage", ["decoding", "planes", "network", "heatmap"])
@pytest.mark.parametrize("exhaust", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_too_little_memory_is_named_and_stops_no_other_file(tmp_path, monkeypatch, stage, exhaust):
    owner, name, is_large = {
        "decoding": (ImageFile.ImageFile, "load", lambda image: image.height > 256),
        "planes": (inputs, "colour_planes", lambda image: image.height > 256),
        "network": (Detector, "scan", lambda model, pixels, *rest: pixels.shape[1] > 256),
        "heatmap": (heatmaps, "draw", lambda planes, *rest: planes.shape[1] > 256),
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
def test_24_megapixels_of_colour_fit_in_a_gigabyte_and_a_half(tmp_path):
    Image.fromarray(np.tile(COLOUR, (16, 24, 1))[:4000, :6000]).save(tmp_path / "big.ppm")
    code = (
        "import sys, stegfast.detection as d; (f,) = d.detect(sys.argv[1], device='cpu'); assert f.score;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code, tmp_path])) < 1.5e6
