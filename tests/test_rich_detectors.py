"""Rich models through the workflow: train, load, evaluate and detect."""

import json

import jpeglib
import numpy as np
import pytest
import torch
from PIL import Image

import stegfast
from stegfast import detection, features, training
from stegfast.data.images import read_gray
from stegfast.features import ensemble
from stegfast.training import experiments

from .common import photographs

EMBEDDING = {"algorithm": "lsb-matching", "payload": 1.0}


@pytest.fixture(autouse=True)
def _no_search(monkeypatch):
    monkeypatch.setattr(ensemble, "search", lambda error_at, width: {5: error_at(5)})
    monkeypatch.setattr(ensemble, "MAX_LEARNERS", 40)


def test_from_covers_to_a_module(command, covers):
    line = "train covers --out run --model srmq1 --algorithm lsb-matching --payload 1"
    assert "out-of-bag error" in (printed := command(line))
    written = (path := covers.parent / "run" / "model.safetensors").stat().st_mtime_ns
    assert command(f"{line} --minutes 5") == printed and path.stat().st_mtime_ns == written
    assert "with model srmq1, not srm" in command(line.replace("srmq1", "srm"), 2)
    assert "cannot be trained further" in command(f"{line}.0 --init run/model.safetensors", 2)

    model, x = stegfast.load(path), photographs(3, 33, 41)
    logits = model(x)
    assert logits.shape == (3, 2) and torch.equal(model(x[1].float()), logits[1])
    assert model.scan(x[2]).odds == pytest.approx(logits[2].diff().item(), abs=1e-5)
    result = training.evaluate(path, covers, **EMBEDDING)
    assert result.names == sorted(json.loads((path.parent / "split.json").read_text())["test"])
    everything = training.evaluate(path, covers, **EMBEDDING, include_seen=True)
    assert everything.metrics["auc"].value > 0.75
    (finding,) = detection.detect([covers / "0.png"], path)
    assert finding.score == pytest.approx(torch.tensor(everything.scores[0, 0]).sigmoid().item(), abs=1e-4)


def test_a_saved_model_scores_as_its_estimator_did(tmp_path):
    covers = photographs(12, 24, 24)
    x = torch.cat([covers, stegfast.embed(covers, "hill", 0.8, seed=0)])
    matrix = features.maxsrm(x, stegfast.change_probabilities(x, "hill", 0.8))
    fitted = features.FLDEnsemble(7, 9, random_state=0).fit(matrix, [0] * 12 + [1] * 12)
    extractor = features.extractor.Extractor("maxsrm", "hill", 0.8)
    stegfast.save(stegfast.models.ensemble.Ensemble.of(extractor, fitted), tmp_path / "weights")
    model = stegfast.load(tmp_path / "weights")
    np.testing.assert_allclose(model(x).softmax(1), fitted.predict_proba(matrix), atol=1e-6)
    assert model(torch.zeros(1, 1, 16, 16)).isfinite().all()  # too flat to hold the payload


@pytest.fixture
def jpeg_pairs(covers):
    """Each stego has a tenth of its coefficients changed by one."""
    random = np.random.default_rng(0)
    for folder in ("clean", "loaded"):
        (covers.parent / folder).mkdir()
    for path in covers.iterdir():
        name = f"{path.stem}.jpg"
        Image.fromarray(read_gray(path).numpy()).save(covers.parent / "clean" / name, quality=90)
        jpeg = jpeglib.read_dct(covers.parent / "clean" / name)
        jpeg.Y = jpeg.Y + random.choice(np.int16([-1, 0, 1]), jpeg.Y.shape, p=[0.05, 0.9, 0.05])
        jpeg.write_dct(str(covers.parent / "loaded" / name))
    return covers.parent / "clean", covers.parent / "loaded"


def test_jpeg_pairs(jpeg_pairs, tmp_path):
    clean, loaded = jpeg_pairs
    model = training.train(clean, tmp_path / "run", "dctr", stegos=loaded)
    assert model.judges_jpeg and model.extractor.quality == 90
    result = training.evaluate(model, clean, stegos=loaded, include_seen=True)
    expected = model.odds(features.dctr([clean / "0.jpg", loaded / "0.jpg"]))
    np.testing.assert_allclose(result.scores[0], expected, atol=1e-5)
    assert result.metrics["auc"].value > 0.75
    with pytest.raises(ValueError, match="give an algorithm and a payload"):
        training.train(clean, tmp_path / "other", "maxsrm", stegos=loaded)


def test_the_wang_grid_has_the_row(covers, tmp_path):
    table = experiments.reproduce("wang", covers, tmp_path / "grid", rows=["srm_wow_0.4"], steps=5)
    assert "| srm | wow 0.4 |" in table
