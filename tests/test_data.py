"""Image files, folders of them, the audit, splits and batches."""

import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import stegfast
from stegfast import demo
from stegfast.data import audit, images, keys
from stegfast.data.folders import embed_folder, prepare
from stegfast.data.images import list_images, read_gray, write_gray
from stegfast.data.pairs import Pairs
from stegfast.data.sources import Source
from stegfast.data.splits import split
from stegfast.embedding import chance_map, change

from .common import photographs

PIXELS = photographs(1, 33, 47)[0, 0]
IMAGE = Image.fromarray(PIXELS.numpy())


def reversed_palette():
    image = Image.fromarray(255 - PIXELS.numpy()).convert("P")
    image.putpalette([255 - i for i in range(256) for _ in range(3)])
    return image


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"a.{extension}", IMAGE) for extension in ("png", "PGM", "bmp", "tif", "webp")),
        *(("a.png", IMAGE.convert(mode)) for mode in ("RGB", "RGBA", "LA")),
        ("a.png", reversed_palette()),
    ],
)
def test_the_same_pixels_in_any_lossless_form(tmp_path, name, image):
    image.save(tmp_path / name, lossless=True)
    assert torch.equal(read_gray(list_images(tmp_path)["a"]), PIXELS)


def deep_colour_png(path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(7))) + chunk(b"IEND", b"")
    )


def cut_off(path):
    IMAGE.save(path)
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("words"), "not an image"),
        (cut_off, "truncated"),
        (lambda path: Image.fromarray(PIXELS.numpy().astype(np.uint16) * 257).save(path), "16-bit"),
        (deep_colour_png, "16-bit"),
        (lambda path: IMAGE.convert("F").save(path, "TIFF"), "floating-point"),
        (lambda path: IMAGE.save(path, "TIFF", save_all=True, append_images=[IMAGE]), "several pages"),
        (lambda path: Image.new("RGB", (8, 8), "red").save(path), "colour"),
        (lambda path: Image.new("L", (100, 100)).save(path), "over the limit"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, monkeypatch, write, cause):
    monkeypatch.setattr(images, "MAX_PIXELS", 5000)
    write(tmp_path / "bad.png")
    with pytest.raises(ValueError, match=f"bad.png: .*{cause}"):
        read_gray(tmp_path / "bad.png")


def test_listing_skips_other_files_and_refuses_ambiguous_names(covers):
    for name in ("notes.txt", "._0.png", "Thumbs.db", "paper.pdf", "data.h5"):
        (covers / name).write_text("x")
    assert len(list_images(covers)) == 20
    IMAGE.save(covers / "0.bmp")
    with pytest.raises(ValueError, match="share a name"):
        list_images(covers)


def test_prepare(tmp_path):
    (tmp_path / "in").mkdir()
    photo = Image.fromarray(photographs(1, 80, 120)[0, 0].numpy())
    photo.convert("RGB").save(tmp_path / "in" / "a.tif")
    expected = photo.crop((20, 0, 100, 80)).resize((40, 40), Image.Resampling.BICUBIC)
    assert np.array_equal(read_gray(*prepare(tmp_path / "in", tmp_path / "resized", 40)), expected)
    cropped = prepare(tmp_path / "in", tmp_path / "cropped", 40, crop=True, format="pgm")
    assert np.array_equal(read_gray(*cropped), photo.crop((40, 20, 80, 60)))
    with pytest.raises(ValueError, match=r"a\.tif: 120x80 is smaller"):
        prepare(tmp_path / "in", tmp_path / "large", 100)


def test_embed_folder_is_embed_and_overwrites_nothing_unasked(covers):
    out = covers.with_name("stegos")
    embed_folder(covers, out, "hill", 0.4, seed=3)
    assert torch.equal(
        read_gray(out / "7.png"), stegfast.embed(read_gray(covers / "7.png")[None], "hill", 0.4, 3)[0]
    )
    with pytest.raises(FileExistsError, match="--overwrite"):
        embed_folder(covers, out, "hill", 0.4)
    assert len(embed_folder(covers, out, "hill", 0.4, overwrite=True)) == 20
    with pytest.raises(ValueError, match="holds the input"):
        embed_folder(covers, covers, "hill", 0.4, overwrite=True)


def test_a_bad_cover_is_named_and_stops_no_other(covers, tmp_path):
    Image.new("L", (48, 48), 255).save(covers / "1.png")
    with pytest.raises(ValueError, match=r"(?s)1 of 20.*1\.png: it is too flat"):
        embed_folder(covers, tmp_path / "out", "wow", 0.4)
    assert len(list_images(tmp_path / "out")) == 19


def test_check_finds_each_fault(covers, tmp_path):
    stegos = tmp_path / "stegos"
    embed_folder(covers, stegos, "wow", 0.4, seed=0, format="pgm")
    clean = audit.check(covers, stegos)
    assert (clean.pairs, clean.faults) == (20, {}) and 0.05 < clean.change_rate < 0.13

    (stegos / "0.pgm").rename(stegos / "stray.pgm")
    write_gray(read_gray(covers / "1.png"), stegos / "1.pgm")
    write_gray(read_gray(covers / "2.png").flip(0), stegos / "2.pgm")
    write_gray(PIXELS, stegos / "3.pgm")
    (stegos / "4.pgm").write_bytes(b"")
    shutil.copy(covers / "5.png", covers / "6.png")
    shutil.copy(stegos / "5.pgm", stegos / "6.pgm")
    found = [
        (kind.split(":")[0], names[0][-17:])
        for kind, names in audit.check(covers, stegos).faults.items()
        if len(names) == 1
    ]
    assert [kind for kind, _ in found] == [
        *("strays", "strays", "identical pairs", "changes beyond ±1"),
        *("pairs of different sizes", "unreadable files", "duplicate covers"),
    ]


@pytest.mark.parametrize("algorithm", ["wow", "suniward"])
def test_check_finds_another_tools_fixed_key(tmp_path, algorithm):
    simulate = getattr(pytest.importorskip("conseal"), algorithm).simulate_single_channel
    for i, cover in enumerate(photographs(4, 128, 128)[:, 0]):
        write_gray(cover, tmp_path / "covers" / f"{i}.png")
        stego = simulate(cover.numpy(), alpha=0.2, seed=max(i, 2))
        write_gray(torch.from_numpy(stego), tmp_path / "stegos" / f"{i}.png")
    assert audit.check(tmp_path / "covers", tmp_path / "stegos").faults == {audit.KEY_REUSE: ["0", "1", "2"]}


@pytest.mark.parametrize("algorithm", ["wow", "s-uniward", "hill"])
@pytest.mark.parametrize("shared", [True, False])
def test_check_pools_the_evidence_of_small_pairs(tmp_path, algorithm, shared):
    for i, cover in enumerate(demo.tiles("gravel", 64)[:60, 0]):
        draws = np.random.default_rng(0 if shared else i).random(cover.shape)
        stego = change(cover, *[chance_map(cover, algorithm, 0.1)] * 2, torch.from_numpy(draws)).numpy()
        write_gray(cover, tmp_path / "covers" / f"{i}.png")
        write_gray(torch.from_numpy(stego), tmp_path / "stegos" / f"{i}.png")
    named = audit.check(tmp_path / "covers", tmp_path / "stegos").faults.get(audit.KEY_REUSE, [])
    assert len(named) >= 55 if shared else not named


def test_a_pattern_that_the_covers_share_is_not_a_key():
    random, chance = np.random.default_rng(0), np.tile([0.12, 0.08], 2**17)  # as on a JPEG grid, but stronger
    assert not keys.sharing_a_key({f"{i}": keys.sketch(random.random(2**18) < chance) for i in range(100)})


def test_splits_are_seeded_and_keep_copies_and_seen_covers_in_place():
    prints = {f"{i}{copy}": f"p{i}" for i in range(50) for copy in "ab"}
    parts = split(prints, (4, 1, 5))
    assert parts == split(prints, (4, 1, 5)) != split(prints, (4, 1, 5), seed=1)
    assert [(len(part), len({prints[n] for n in part})) for part in parts.values()] == [
        (40, 20),
        (10, 5),
        (50, 25),
    ]
    seen = {
        "trained_on": {prints[n] for n in parts["train"]},
        "validated_on": {prints[n] for n in parts["validation"]},
    }
    later = split(prints, (8, 1, 1), seed=5, **seen)
    assert set(later["test"]) < set(parts["test"]) and later["validation"] == parts["validation"]


def test_batches_are_paired_turned_alike_and_fresh(covers, tmp_path):
    source, random = Source(covers, None, "s-uniward", 0.4), np.random.default_rng(0)
    batch = Pairs([(source, "3")], tmp_path).batch([0] * 200, None, random)
    changes, cover = batch[200:].int() - batch[:200], source.cover("3")
    views = {c.numpy().tobytes() for turns in range(4) for c in (cover.rot90(turns), cover.T.rot90(turns))}
    assert {image.numpy().tobytes() for image in batch[:200]} == views
    assert changes.unique().tolist() == [-1, 0, 1] and len(changes.unique(dim=0)) == 200
    assert changes.abs().float().mean() == pytest.approx(
        2 * source.probabilities("3", cover).mean().item(), rel=0.03
    )


def test_batches_of_mixed_sizes(covers, tmp_path):
    write_gray(photographs(1, 70, 40)[0, 0], covers / "tall.png")
    source = Source(covers, None, "wow", 0.4)
    pairs = Pairs([(source, "tall"), (source, "0")], tmp_path, fresh=False)
    batch = pairs.batch([0, 1], 64, np.random.default_rng(0))
    assert sorted(batch.shape[2:]) == [40, 48] and (batch[2:].int() - batch[:2]).abs().max() == 1
    assert pairs.whole(0).shape == (2, 1, 70, 40)


def test_a_batch_mixes_given_and_fresh_stegos_and_crops_within_each_image(covers, tmp_path):
    ramp = (torch.arange(50)[:, None] * 4 + torch.arange(37)).byte()  # a crop of it rises by 4 and by 1
    write_gray(ramp, tmp_path / "c" / "a.png")
    write_gray(255 - ramp, tmp_path / "s" / "a.png")
    write_gray(ramp.T, covers / "ramp.png")
    sources = Source(tmp_path / "c", tmp_path / "s"), Source(covers, None, "lsb-matching", 0.2)
    pairs = Pairs([(sources[1], "0"), (sources[0], "a"), (sources[1], "ramp")], tmp_path)
    crops, stegos = pairs.batch([1, 2] * 150, 32, np.random.default_rng(0), boost=2).int()[:, 0].chunk(2)
    assert all({crop.diff(dim=axis).unique().abs().item() for axis in (0, 1)} == {1, 4} for crop in crops)
    assert crops.amin((1, 2)).unique()[[0, -1]].tolist() == [0, 4 * 18 + 5]
    assert torch.equal(stegos[::2], 255 - crops[::2])
    assert (stegos - crops)[1::2].abs().float().mean() == pytest.approx(0.2, rel=0.03)
