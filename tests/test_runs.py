"""A run is known by all that it reads, belongs to one command, and outlives a release."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

import stegfast
from stegfast.data import images
from stegfast.data.folders import embed_folder, prepare
from stegfast.data.images import read_gray, write_gray
from stegfast.data.sources import Source
from stegfast.training import loop, reproduce, train

from .test_training import quick, same_weights

RELEASED = Path(__file__).parent / "released"  # folders of format version 1, trained on the `covers` fixture


@pytest.fixture
def stegos(covers):
    for algorithm in ("wow", "hill"):
        embed_folder(covers, covers.with_name(algorithm), algorithm, 0.4, seed=1)
    return covers.with_name("wow"), covers.with_name("hill")


@pytest.fixture
def interrupt(monkeypatch):
    """Calls a run, and kills it after its first step."""

    def call(run):
        step = loop.Trainer.step
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
            patch.setattr(loop.Trainer, "step", lambda self, x: 1 / 0 if self.state.step else step(self, x))
            run()

    return call


@pytest.mark.parametrize("finished", [True, False])
def test_other_stegos_are_another_run(covers, stegos, tmp_path, interrupt, finished):
    prepare(covers, small := tmp_path / "small", 40)
    embed_folder(small, small_stegos := tmp_path / "small-stegos", "wow", 0.4)
    run = partial(
        train, covers, tmp_path / "run", "xu", stegos=stegos[0], extra=[Source(small, small_stegos)], steps=2
    )
    run() if finished else interrupt(run)
    with pytest.raises(FileExistsError, match="other given stegos"):
        run(stegos=stegos[1])
    with pytest.raises(FileExistsError, match=r"extra .*given stegos.*hill"):
        run(extra=[Source(small, None, "hill", 0.4)])
    assert run(stegos=stegos[0].rename(tmp_path / "moved")).card["steps"] == 2
    embed_folder(small, small_stegos, "wow", 0.4, overwrite=True)
    with pytest.raises(FileExistsError, match="other given stegos"):
        run(stegos=tmp_path / "moved")


def test_each_file_is_read_once(covers, stegos, tmp_path, monkeypatch):
    opened, open_image = Counter(), images.Image.open
    monkeypatch.setattr(
        images.Image, "open", lambda path, **k: opened.update([path]) or open_image(path, **k)
    )
    train(covers, tmp_path / "given", "xu", stegos=stegos[0], steps=1)
    assert list(opened.values()) == [1] * 40
    opened.clear()
    quick(covers, tmp_path / "mixed", "xu", sizes=[40, 40, 36])
    assert list(opened.values()) == [1] * 20


@pytest.mark.parametrize("later_rows", [["croix+arbitrary-sizes"], ["xu_wow_0.2"], ["ye"]])
def test_a_grid_belongs_to_its_covers(covers, tmp_path, later_rows):
    run = partial(reproduce, "croix", out=tmp_path / "grid", steps=1, recipe="fast")
    table = run(covers, rows=["croix+arbitrary-sizes"])
    for path in covers.iterdir():
        write_gray(read_gray(path).flip(0), tmp_path / "namesakes" / path.name)
    with pytest.raises(FileExistsError, match="other covers"):
        run(tmp_path / "namesakes", rows=later_rows)
    assert run(covers, rows=["croix+arbitrary-sizes"]) == table


@pytest.mark.slow
def test_a_second_command_is_refused_and_a_killed_one_leaves_no_lock(covers, tmp_path):
    code = """
import sys, stegfast.training as training
training.loop.Trainer.fit = lambda *given: (print(flush=True), input())
training.train(*sys.argv[1:], algorithm="lsb-matching", payload=1.0, steps=2)
"""
    command = [sys.executable, "-c", code, covers, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline()
        for _ in range(2):  # a refusal leaves the lock in place
            with pytest.raises(FileExistsError, match="another command is training"):
                quick(covers, tmp_path / "run")
        first.kill()
    assert quick(covers, tmp_path / "run").card["steps"] == 2


def test_damage_is_named_and_never_resumed_from(covers, tmp_path, interrupt):
    run = partial(quick, covers, folder := tmp_path / "run", "xu")
    interrupt(run)
    checkpoint = (folder / "checkpoint.pt").read_bytes()
    places = [*range(0, len(checkpoint), len(checkpoint) // 5)[:5], len(checkpoint) - 4096]
    damages = [("checkpoint.pt", checkpoint[:i] + bytes(4096) + checkpoint[i + 4096 :]) for i in places]
    damages += [(name, b"") for name in ("checkpoint.pt", "run.json", "split.json")]
    for name, damaged in [*damages, ("split.json", b'{"train": [], "validation": [], "test": []}')]:
        whole = (folder / name).read_bytes()
        (folder / name).write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{name} (is damaged|does not list)"):
            run()
        (folder / name).write_bytes(whole)
    assert same_weights(run(), quick(covers, tmp_path / "whole", "xu"))


@pytest.mark.parametrize(("name", "steps_left"), [("finished", 0), ("interrupted", 1)])
def test_a_released_run_opens_and_resumes(covers, stegos, tmp_path, monkeypatch, name, steps_left):
    folder, steps, step = shutil.copytree(RELEASED / name, tmp_path / "run"), [], loop.Trainer.step
    monkeypatch.setattr(loop.Trainer, "step", lambda *given: steps.append(step(*given)))
    (covers / "link").symlink_to(stegos[1])  # that release did not see it
    run = partial(train, covers, folder, "xu", recipe="croix", steps=3, device="cpu")
    found, expected = run(stegos=stegos[0]), stegfast.load(RELEASED / "finished" / "model.safetensors")
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-4)
    assert len(steps) == steps_left and found.card["trained_on"] == expected.card["trained_on"]
    with pytest.raises(FileExistsError, match="other given stegos"):
        run(stegos=stegos[1])


def test_a_released_run_from_shipped_weights_keeps_its_split(covers, tmp_path):
    folder = shutil.copytree(RELEASED / "transfer", tmp_path / "run")
    prepare(covers, tmp_path / "small", 40)
    options = {"algorithm": "wow", "payload": 0.4, "steps": 3, "sizes": [44, 36], "vary": 0.5}
    run = partial(train, covers, folder, **options, extra=[tmp_path / "small"])
    assert same_weights(run(init="default"), run(init="wang"))
    split, released = (
        json.loads((each / "split.json").read_text()) for each in (folder, RELEASED / "transfer")
    )
    assert split == released
    with pytest.raises(FileExistsError, match="with init"):
        run(init=folder / "model.safetensors")
