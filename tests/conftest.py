import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

import stegfast
from stegfast import backends, cli
from stegfast.data.images import write_gray
from stegfast.kernels import cpu

from .common import Backend, photographs

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.backends.cudnn.allow_tf32 = False

KERNELS = [*cpu.instruction_sets, *["triton"] * backends.HAS_TRITON]


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    """Seeds torch, and fills fresh tensors with NaN so that an unwritten output shows."""
    torch.manual_seed(0)
    empty = torch.empty

    def poisoned(like, shape, dtype, channels_last=True):
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return empty(shape, dtype=dtype, device=like.device, memory_format=layout).fill_(torch.nan)

    monkeypatch.setattr(cpu, "allocate", poisoned)
    if backends.HAS_TRITON:
        monkeypatch.setattr("stegfast.kernels.triton.front_end.allocate", poisoned)
        monkeypatch.setattr("stegfast.kernels.triton.normalization.allocate", poisoned)


def _forced(name):
    best = cpu.instruction_set
    if name != "triton":
        cpu.use(name)
    with stegfast.backend("triton" if name == "triton" else "cpu"):
        yield Backend(name, "cuda" if name == "triton" and torch.cuda.is_available() else "cpu")
    if name != "triton":
        cpu.use(best)


@pytest.fixture(params=KERNELS)
def backend(request):
    """Each instruction set of this machine, then Triton: on a GPU if there is one, else interpreted."""
    yield from _forced(request.param)


@pytest.fixture(params=cpu.instruction_sets)
def instruction_set(request):
    yield from _forced(request.param)


@pytest.fixture
def covers(tmp_path):
    """A folder of twenty 48x48 covers."""
    for i, cover in enumerate(photographs(20, 48, 48)):
        write_gray(cover[0], tmp_path / "covers" / f"{i}.png")
    return tmp_path / "covers"


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["stegfast", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.out or printed.err

    return run
