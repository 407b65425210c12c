"""What the GPU compilers make of the kernels that users launch; and a Triton that cannot start."""

import os
import subprocess
import sys

import pytest

from benchmarks.networks import NETWORKS

pytest.importorskip("triton")

from .compile_triton import LAYERS, WORKLOADS

pytestmark = pytest.mark.slow

# In groups, for the workers to share. Those of a group have many kernels in common.
GROUPS = {
    "layers": list(LAYERS),
    "networks": [name for name in WORKLOADS if name not in LAYERS and name not in NETWORKS],
    "accelerate": list(NETWORKS),
}


def python(*arguments, **variables):
    """Without the interpreter."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("group", GROUPS)
def test_code_for_sm_90(group):
    python("-m", "tests.compile_triton", "sm_90", *GROUPS[group])


def test_code_for_gfx942():
    python("-m", "tests.compile_triton", "gfx942", *LAYERS, "wang", "croix", "xu", "zhu")


def test_the_check_finds_a_spill():
    code = """
import torch, stegfast
from stegfast.kernels.triton.launch import TILES, Tile
from tests.compile_triton import WORKLOADS, StubGPU, faults
TILES["dense backward"] = Tile(128, 4)
with stegfast.backend("triton"):
    print(*faults(StubGPU("sm_90"), WORKLOADS["from-conv"](torch.float32), {}))
"""
    assert "backward spills registers" in python("-c", code).stdout


def test_a_triton_that_cannot_start_gives_the_reference_and_one_warning(tmp_path):
    """With a GPU it lacks its C compiler. Without one it has no driver, and CPU tensors stand in."""
    code = """
import torch, stegfast, pytest
from stegfast import backends
device = "cuda" if torch.cuda.is_available() else "cpu"
backends.INTERPRETING, backends.following = True, lambda name, x: "triton"
model, x = stegfast.load("wang").to(device), torch.randint(256, (2, 1, 32, 32), device=device).float()
found = [torch.compile(model, backend="eager", fullgraph=True)(x), model(x), model(x)]
with stegfast.backend("reference"):
    assert all(torch.equal(each, model(x)) for each in found)
with stegfast.backend("triton"), pytest.raises(RuntimeError, match="Triton cannot start"):
    model(x)
"""
    lacking = {"CC": str(tmp_path / "cc"), "TRITON_CACHE_DIR": str(tmp_path)}
    assert python("-W", "always", "-c", code, **lacking).stderr.count("Triton cannot start") == 1
