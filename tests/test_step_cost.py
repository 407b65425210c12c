"""What a training step asks of Python on a GPU. The meta device stands in for one, and no kernel runs."""

import contextlib
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # optimisers import it late, when it would meet the stand-ins
from torch.utils._python_dispatch import TorchDispatchMode

from stegfast import backends, devices, models
from stegfast.data.pairs import Pairs
from stegfast.data.sources import Source
from stegfast.kernels import allocate
from stegfast.ops import registry
from stegfast.training import recipes
from stegfast.training.loop import Trainer
from stegfast.training.team import Team

pytest.importorskip("triton")

GPU, aten = torch.device("meta"), torch.ops.aten
# These read a value on the host: a result, a size or an error code.
READING = {aten._local_scalar_dense, aten.nonzero, aten._linalg_eigh, aten._linalg_check_errors, aten.equal}


class Meter(TorchDispatchMode):
    """Counts torch's calls but for views, Triton's launches, and whatever would wait for the GPU's queue."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits, self.pinned, self.step = Counter(), [], [], 0

    def record_event(self):
        """Waiting for an earlier step's event leaves this step's work in the queue."""
        recorded = self.step
        return SimpleNamespace(synchronize=lambda: self.waits.extend(["event"] * (recorded == self.step)))

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords, packet = keywords or {}, op.overloadpacket
        self.calls[packet.__name__] += not op.is_view
        if packet in READING and arguments[0].is_meta:
            self.waits.append(op)
        if op is aten.copy_.default and arguments[0].device != arguments[1].device:
            self.waits.append(op)
        if op is aten._to_copy.default and (x := arguments[0]).device != keywords.get("device", x.device):
            if not (keywords.get("non_blocking") and (x.is_meta or any(x is t for t in self.pinned))):
                self.waits.append(op)
            if x.is_meta:
                return torch.zeros(x.shape, dtype=x.dtype)
        return op(*arguments, **keywords)


@pytest.fixture
def meter(monkeypatch):
    meter, generator = Meter(), torch.Generator
    stand_ins = [
        (devices, "is_cuda", lambda device: device == GPU),
        (backends, "following", lambda name, x: "triton"),
        (backends, "_obstacle", lambda *call: None),
        (registry, "is_plain_call", lambda tensors: True),  # as if the meter were not there
        (torch, "autocast", lambda *arguments, **keywords: contextlib.nullcontext()),
        (sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *arguments: None),
        (torch, "Generator", lambda device: generator()),
        (torch.Tensor, "pin_memory", lambda x: meter.pinned.append(x) or x),
        (torch.cuda, "current_stream", lambda device: meter),
        (torch.cuda, "mem_get_info", lambda device: (80e9, 85 * 10**9)),
    ]
    for owner, name, stand_in in stand_ins:
        monkeypatch.setattr(owner, name, stand_in)
    for module in ("front_end", "normalization"):
        monkeypatch.setattr(
            f"stegfast.kernels.triton.{module}.launch",
            lambda function, grid, *arguments, **constants: meter.calls.update(launch=all(grid)),
        )
    monkeypatch.setattr("stegfast.kernels.triton.normalization.allocate", allocate)
    monkeypatch.setattr("stegfast.kernels.triton.front_end.allocate", allocate)
    return meter


def trainer_on_the_gpu(name, covers):
    source = Source(covers, None, "wow", 0.4)
    pairs = Pairs([(source, cover) for cover in source.paths], covers.parent)
    return Trainer(models.create(name), recipes.FAST.on(GPU), pairs, None, Team(GPU), seed=0)


@pytest.mark.parametrize(("name", "most"), [("wang", 265), ("croix", 400)])
@pytest.mark.parametrize("room", [True, False], ids=["pairs on the GPU", "pairs on the host"])
def test_a_step_makes_few_calls_and_never_waits(meter, covers, monkeypatch, name, most, room):
    monkeypatch.setattr("stegfast.data.pairs.DEVICE_SHARE", float(room))
    trainer, counts = trainer_on_the_gpu(name, covers), []
    with meter:  # the first step, which also compiles, waits for the optimiser's first bases
        trainer.step(trainer.draw())
    meter.calls.clear()
    meter.waits.clear()
    for meter.step in range(2, 11):  # most of which refresh the bases
        with meter:
            trainer.step(trainer.draw())
        counts.append(meter.calls.total())
        assert meter.calls["launch"] > 30 and not meter.waits
        meter.calls.clear()
    assert counts[1] == counts[3] == counts[5] <= most and max(counts) < most + 50


def test_the_meter_sees_waits(meter):
    with meter:
        torch.ones(3).to(GPU, non_blocking=True).cpu()
    assert len(meter.waits) == 2


def test_a_gpus_batches_grow_with_its_memory(meter, covers, monkeypatch):
    for gigabytes, factor in ((4, 1), (16, 2), (42, 7), (85, 14), (200, 16)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, size=gigabytes * 10**9: (size, size))
        stages = recipes.FAST.on(GPU).stages
        for (_, side, pairs), (_, small_side, few) in zip(stages, recipes.FAST.stages, strict=True):
            assert pairs * side**2 == pytest.approx(factor * few * small_side**2, rel=0.05)
    assert recipes.WANG.grown(16) == recipes.WANG and recipes.growth(torch.device("cpu")) == 1
