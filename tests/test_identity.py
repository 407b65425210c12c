"""A photograph is recognised in any form, and stays on its side of a split."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import stegfast
from stegfast import demo
from stegfast.data import audit
from stegfast.data.folders import embed_folder, prepare
from stegfast.data.identity import identify, photographs, recognised
from stegfast.data.images import write_gray
from stegfast.data.mixture import through_jpeg
from stegfast.detection import calibrate
from stegfast.training import evaluate, train

WOW = {"algorithm": "wow", "payload": 0.4}
TILES = [tile[0] for name in ("astronaut", "brick", "gravel") for tile in demo.tiles(name, 160)]


def identity(image):
    return identify(torch.from_numpy(np.array(image)))


def centre(image, side):
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side))


def square(image, side, kernel=Image.Resampling.BICUBIC):
    return centre(image, min(image.size)).resize((side, side), kernel)


def embedded(image):
    return stegfast.embed(torch.from_numpy(np.array(image))[None], "lsb-matching", 1.0, 0)[0].numpy()


FORMS = {
    **{kernel.name: partial(square, side=173, kernel=kernel) for kernel in Image.Resampling},
    **{f"crop {side}": partial(centre, side=side) for side in (300, 255, 100, 64, 47)},
    "thumbnail": partial(square, side=48),
    "enlarged": lambda image: image.resize((2 * image.width, 2 * image.height)),
    "squashed": lambda image: image.resize((200, 200)),
    "crop, then resized": lambda image: square(centre(image, 233), 90),
    "jpeg": partial(through_jpeg, quality=50),
    "embedded": embedded,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [(400, 400), (451, 333)])
def test_each_form_is_its_own_photograph_and_no_other(form, size):
    paths = [
        demo.PHOTOGRAPHS / f"{name}.png" for name in ("astronaut", "brick", "camera", "coffee", "gravel")
    ]
    images = [Image.open(path).crop((0, 0, *size)) for path in paths]
    originals, copies = (
        [identity(image) for image in images],
        [identity(FORMS[form](image)) for image in images],
    )
    labels = photographs(originals + copies)
    assert labels[:5] == labels[5:] and len(set(labels)) == 5
    for stored, at_hand in (originals, copies), (copies, originals):
        assert recognised(at_hand, (), stored[2].stored()).tolist() == [False, False, True, False, False]


def test_colour_is_its_gray_form():
    planes = torch.stack([TILES[0], TILES[0] // 2, TILES[0] // 4 + TILES[1] // 8])
    gray = Image.fromarray(planes.permute(1, 2, 0).numpy()).convert("L")
    assert len(set(photographs([identify(planes), identity(gray)]))) == 1


def test_flat_and_tiny_images_are_known_by_their_pixels_alone():
    images = [torch.full((side, 64), level, dtype=torch.uint8) for side in (64, 1) for level in (9, 9, 200)]
    labels = photographs([identify(image) for image in images])
    assert [labels.index(label) for label in labels] == [0, 0, 2, 3, 3, 5]


@pytest.fixture
def originals(tmp_path):
    for i, tile in enumerate(TILES):
        write_gray(tile, tmp_path / "all" / "originals" / f"{i}.png")
    return tmp_path / "all" / "originals"


def test_copies_stay_together_in_splits_cards_and_checks(originals, tmp_path):
    everything = originals.parent
    prepare(originals, everything / "crops", 96, crop=True)
    prepare(originals, tmp_path / "small", 72)
    embed_folder(tmp_path / "small", everything / "stegos", "lsb-matching", 0.4, seed=0)
    options = {**WOW, "steps": 1, "split": (5, 2, 3), "sizes": [48, 40], "extra": [tmp_path / "small"]}
    model = train(everything, tmp_path / "run", **options)
    parts = json.loads((tmp_path / "run" / "split.json").read_text())
    numbers = {part: {name.split("/")[1] for name in names} for part, names in parts.items()}
    assert all(len(parts[part]) == 3 * len(numbers[part]) for part in parts)

    prepare(originals, tmp_path / "new", 120, crop=True)
    assert set(evaluate(model, tmp_path / "new", **WOW).names) == numbers["test"]
    later = train(
        tmp_path / "new", tmp_path / "later", **WOW, steps=1, init=tmp_path / "run" / "model.safetensors"
    )
    assert set(evaluate(later, originals, **WOW).names) <= numbers["test"]
    assert len(audit.check(everything, everything).faults["duplicate covers"]) == 2 * len(TILES)


def test_a_tagged_jpeg_is_the_upright_cover_that_prepare_makes(originals, tmp_path):
    (tags := Image.Exif())[0x0112] = 6
    (phone := tmp_path / "both" / "phone").mkdir(parents=True)
    Image.fromarray(TILES[0].numpy()).save(phone / "a.jpg", exif=tags)
    prepare(phone, phone.with_name("covers"), 64)
    assert audit.check(phone.parent, phone.parent).faults["duplicate covers"] == ["phone/a = covers/a"]


def test_a_card_with_hashes_alone_gives_away_the_copies_beside_its_covers(originals):
    model = stegfast.load("default")
    model.card = {"trained_on": [identify(tile).hashes[0] for tile in TILES[:5]]}
    prepare(originals, originals.with_name("small"), 64)
    assert evaluate(model, originals.parent, **WOW).left_out == 10


def test_calibration_takes_a_cover_and_not_its_stego(tmp_path):
    for i, tile in enumerate(demo.tiles("clock_motion", 60)[:24]):
        write_gray(tile[0] + TILES[i][:60, :60] // 16, tmp_path / "in" / "z" / f"{i}.png")
    embed_folder(tmp_path / "in" / "z", tmp_path / "in" / "a", "lsb-matching", 0.4, seed=0)
    clean, loaded, mixed = (
        calibrate("wang", tmp_path / "in" / part, tmp_path / f"model-{part}", same_source=True).card[
            "calibration"
        ]["gray"]
        for part in ("z", "a", "")
    )
    gap = loaded["stego_above"] - clean["stego_above"]
    assert mixed["covers"] == 24 and abs(mixed["stego_above"] - clean["stego_above"]) < gap / 10


def test_calibration_leaves_out_copies_of_training_covers(originals, tmp_path):
    train(originals, tmp_path / "run", **WOW, steps=1)
    prepare(originals, tmp_path / "crops", 100, crop=True)
    with pytest.raises(ValueError, match="left out 21, as the model was trained on it"):
        calibrate(tmp_path / "run" / "model.safetensors", tmp_path / "crops", tmp_path / "mine")


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_shipped_cards_know_each_of_their_photographs(name):
    card = stegfast.load(name).card
    for use, signatures in card["signatures"].items():
        assert 2 * len(signatures) == len(card[use]) > 0  # a hash at 512x512, and one at 256x256


def test_a_stored_signature_still_means_its_photograph():
    """Cards hold these, so their meaning may not drift."""
    stored = (
        "ADccH4IAfD2YAP4byGHEzqQI4mwQGkl7YCOG5GRns6QODHODncjgQDj/gcIi/gCEE54wAAvmEALkYaaEmpxhGYOYSANhc4BY"
    )
    assert recognised([identify(tile) for tile in TILES[:2]], (), [stored]).tolist() == [True, False]
