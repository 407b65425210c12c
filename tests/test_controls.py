"""What a researcher may set: budgets, recipes, splits, names and colour."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from stegfast.data import PairDataset
from stegfast.data.audit import check
from stegfast.data.folders import embed_folder, prepare
from stegfast.data.images import read_picture, write_gray
from stegfast.data.pairs import Pairs
from stegfast.data.sources import Source
from stegfast.training import Recipe, evaluate, loop, train

from .common import kernels_run

EASY = {"algorithm": "lsb-matching", "payload": 1.0}
quick = partial(train, **EASY, model="xu", device="cpu")


@pytest.fixture
def steps(monkeypatch):
    """Each step's images and first learning rate."""
    made, step = [], loop.Trainer.step

    def watched(trainer, images):
        step(trainer, images)
        made.append((images, trainer.optimizers[0].param_groups[0]["lr"]))

    monkeypatch.setattr(loop.Trainer, "step", watched)
    return made


def test_own_recipe_rate_batch_epochs_and_callback(covers, tmp_path, steps):
    losses, rows = [], []

    def loss(outputs, labels):
        losses.append(labels.tolist())
        return outputs.square().mean()

    def recipe(decay):
        return Recipe(
            "mine", lambda m: torch.optim.SGD(m.parameters(), 1), rate=lambda p, s: decay**s, loss=loss
        )

    run = partial(quick, covers, tmp_path / "run", epochs=2, lr=0.01, batch=8, callback=rows.append)
    run(recipe=recipe(0.5))
    assert [rate for _, rate in steps] == [0.01 * 0.5**i for i in range(4)]  # 16 covers train
    assert losses == [[0] * 8 + [1] * 8] * 4 and [row["step"] for row in rows] == [2, 4]
    run(recipe=recipe(0.5))
    with pytest.raises(FileExistsError, match="recipe mine"):
        run(recipe=recipe(0.9))


def test_a_larger_budget_extends_a_run(covers, tmp_path, steps, monkeypatch):
    run = partial(quick, covers, tmp_path / "run")
    run(steps=2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.Trainer, "step", lambda *given: 1 / 0)
        run(steps=5)
    assert run(steps=5).card["steps"] == len(steps) == 5 == run(steps=5).card["steps"]
    assert [line.split(",")[0] for line in (tmp_path / "run" / "log.csv").open()] == ["step", "2", "5"]
    for other in ({"steps": 4}, {"minutes": 9}):
        with pytest.raises(FileExistsError, match="holds a run with"):
            run(**other)


def test_a_split_by_lists(covers, tmp_path):
    lists = {"train": [0, "1", "2.png", "copy"], "validation": ["3", "4"], "test": ["5"]}
    Image.open(covers / "5.png").resize((40, 40)).save(covers / "copy.png")
    (path := tmp_path / "lists.json").write_text(json.dumps(lists))
    model = quick(covers, tmp_path / "run", split=str(path), steps=1)
    assert json.loads((tmp_path / "run" / "split.json").read_text())["train"] == ["0", "1", "2", "copy"]
    assert len(model.card["trained_on"]) == 3  # a copy of a test cover is withheld
    assert quick(covers, tmp_path / "run", split=tmp_path / "run" / "split.json", steps=1).card == model.card

    assert evaluate(model, covers, **EASY, split=path).names == ["5"]

    shutil.copy(covers / "0.png", covers / "twin.png")
    for change, message in (
        ({"test": ["1"]}, "lists 1 in more than one part"),
        ({"test": ["twin"]}, "one image into train as 0, and into test as twin"),
        ({"test": ["absent"]}, "no cover named absent"),
        ({"validation": []}, "no cover under 'validation'"),
        ({"val": ["6"]}, "called train, validation, test"),
    ):
        with pytest.raises(ValueError, match=message):
            quick(covers, tmp_path / "other", split=lists | change, steps=1)
    with pytest.raises(FileNotFoundError, match=r"no file absent\.json"):
        quick(covers, tmp_path / "other", split="absent.json", steps=1)


@pytest.mark.parametrize("pattern", ["{}_stego.png", "stego-{}.png", "../covers/{}_Stego.png"])
def test_stegos_may_say_so_in_their_names(covers, tmp_path, pattern):
    for path in embed_folder(covers, tmp_path / "stegos", "wow", 0.4):
        path.rename(path.parent / pattern.format(path.stem))
    stegos = (tmp_path / "stegos" / pattern).parent
    found = check(covers, stegos)
    assert (found.pairs, found.faults) == (20, {})
    assert len(evaluate("wang", covers, stegos=stegos).names) == 20


def test_a_name_in_the_scores_stays_text(covers, tmp_path):
    (covers / "0.png").rename(covers / "=1+1.png")
    evaluate("wang", covers, **EASY).write_scores(tmp_path / "scores.csv")
    assert "\n'=1+1,cover,0," in (tmp_path / "scores.csv").read_text()


def test_the_dataset_keeps_pairs_together_and_draws_afresh(covers):
    data = PairDataset(covers, algorithm="wow", payload=0.4, names=["1", "2.png"], crop=32)
    (images, labels), (again, _) = (next(iter(DataLoader(data, 2, collate_fn=data.collate))) for _ in "12")
    assert images.shape == (4, 1, 32, 32) and labels.tolist() == [0, 1, 0, 1] and not images.equal(again)
    assert (images[1::2].int() - images[::2]).unique().tolist() == [-1, 0, 1]
    fixed = PairDataset(covers, algorithm="wow", payload=0.4, augment=False)
    assert fixed[0][0].equal(fixed[0][0]) and fixed[0][0][0, 0].equal(read_picture(covers / "0.png").pixels)


def test_jpeg_pairs_are_cropped_on_their_grid(tmp_path):
    blocks = np.random.default_rng(0).integers(50, 200, (6, 8), np.uint8).repeat(8, 0).repeat(8, 1)[:45, :61]
    for folder, pixels in (("c", blocks), ("s", blocks + 2)):
        (tmp_path / folder).mkdir()
        Image.fromarray(pixels).save(tmp_path / folder / "a.jpg", quality=100)
    pairs = Pairs([(Source(tmp_path / "c", tmp_path / "s"), "a")], tmp_path)
    batches = [pairs.batch([0] * 20, side, np.random.default_rng(0)) for side in (28, None)]
    for batch in (*batches, PairDataset(tmp_path / "c", tmp_path / "s", crop=24)[0][0]):
        assert batch.equal(batch[..., ::8, ::8].repeat_interleave(8, 2).repeat_interleave(8, 3))


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_colour_from_photographs_to_a_score(covers, tmp_path, steps, name):
    for i in range(12):
        write_gray(
            torch.stack([read_picture(covers / f"{i + k}.png").pixels for k in (0, 4, 8)]),
            tmp_path / "photos" / f"{i}.png",
        )
    shutil.copy(covers / "19.png", tmp_path / "photos")
    colour, stegos = tmp_path / "colour", tmp_path / "stegos"
    prepare(tmp_path / "photos", colour, 40, colour=True)
    embed_folder(colour, stegos, "hill", 0.4)
    assert not check(colour, stegos).faults
    with kernels_run() as kernels:
        model = train(colour, tmp_path / "run", name, stegos=stegos, steps=1)
    images, embedded = steps[0][0].int().chunk(2)
    assert kernels and model.planes == 3 and (embedded - images).abs().amax((0, 2, 3)).eq(1).all()
    assert len(evaluate(tmp_path / "run" / "model.safetensors", colour, **EASY).names) == 1
    with pytest.raises(ValueError, match="takes colour images"):
        evaluate(model, covers, **EASY)
    with pytest.raises(ValueError, match="xu takes only gray images"):
        quick(colour, tmp_path / "xu", steps=1)
    for path in list(colour.iterdir()):
        Image.open(path).save(tmp_path / "photos" / path.name, "JPEG")
    with pytest.raises(ValueError, match="its cover is a JPEG"):
        train(tmp_path / "photos", tmp_path / "jpeg", name, stegos=stegos, steps=1)
    shutil.copy(colour / "0.png", covers / "stray.png")
    with pytest.raises(ValueError, match=r"these are in colour: .*stray\.png"):
        quick(covers, tmp_path / "gray", steps=1)
