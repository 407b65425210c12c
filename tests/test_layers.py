"""The filter layers' options, errors and state, and the choice of back end."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import stegfast
from stegfast import FilterBank, JointResiduals, SRMResiduals, backends, filters
from stegfast.kernels import cpu

from .common import BLOCK, assert_within, pixels, relative


@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv2d(1, 30, 5, padding=2),
        nn.Conv2d(3, 3, 5, bias=False),
        nn.Conv2d(2, 4, (4, 2), padding="same"),
        nn.Conv2d(1, 4, 3, padding=(1, 3), padding_mode="reflect"),
        nn.Conv2d(1, 4, 1).requires_grad_(False),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_from_conv_keeps_results_and_state(conv):
    layer, x = FilterBank.from_conv(conv, "tlu", 20.0), pixels(2, conv.in_channels, 9, 12).float()
    assert_within(layer(x), conv(x).clamp(-20, 20))
    assert list(layer.state_dict()) == list(conv.state_dict()) and layer.weight is conv.weight


@pytest.mark.parametrize(
    ("conv", "reason"),
    [
        (nn.Conv2d(1, 4, 7), r"\(7, 7\)"),
        (nn.Conv2d(1, 4, 3, stride=2), "stride"),
        (nn.Conv2d(1, 4, 3, dilation=2), "dilation"),
        (nn.Conv2d(2, 4, 3, groups=2), "groups"),
        (nn.Conv2d(1, 4, 3, padding=1, padding_mode="circular"), "circular"),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 4, 3)), "state besides"),
        (nn.ConvTranspose2d(1, 4, 3), "ConvTranspose2d"),
    ],
)
def test_from_conv_refuses_with_the_reason(conv, reason):
    with pytest.raises(ValueError, match=reason):
        FilterBank.from_conv(conv)


@pytest.mark.parametrize("normalize", [True, False])
def test_trainable_filters_start_as_the_fixed_ones(normalize):
    x, layer = pixels(1, 1, 8, 8), JointResiduals(normalize=normalize, trainable=True)
    assert_within(layer(x), JointResiduals(normalize=normalize)(x))
    assert torch.equal(layer.weight[:30], filters.srm(normalize)) and not JointResiduals().state_dict()


@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.bfloat16])
@pytest.mark.parametrize("make", [JointResiduals, lambda: FilterBank(filters.dct())])
def test_16_bit_modules_keep_their_fixed_taps(cast, make):
    x = pixels(1, 1, 8, 8)
    assert torch.equal(cast(make())(x), make()(x))


def test_output_types_and_unbatched_images():
    x = pixels(2, 6, 7)
    assert SRMResiduals()(x).shape == (60, 6, 7)
    assert [SRMResiduals()(x.to(t)).dtype for t in (torch.uint8, torch.half, torch.double)] == [
        torch.float,
        torch.half,
        torch.double,
    ]
    with torch.autocast("cpu"):
        assert torch.equal(JointResiduals()(x), JointResiduals(out_dtype=torch.float32)(x).bfloat16())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: JointResiduals()(torch.zeros(8, 8)), ValueError, r"\(8, 8\)"),
        (lambda: JointResiduals()(torch.zeros(1, 8, 8, dtype=torch.int64)), TypeError, "int64"),
        (lambda: JointResiduals(padding="valid")(torch.zeros(1, 4, 8)), ValueError, "5x5.*4x8"),
        (lambda: JointResiduals(padding="reflect")(torch.zeros(1, 8, 2)), ValueError, "3x3.*8x2"),
        (lambda: JointResiduals(padding="same"), ValueError, "'same'"),
        (lambda: JointResiduals(activation="relu"), ValueError, "'relu'"),
        (lambda: JointResiduals(threshold=-1), ValueError, "-1"),
        (lambda: JointResiduals(False, False, False), ValueError, "no channel"),
        (lambda: JointResiduals(out_dtype=torch.int8), ValueError, "int8"),
        (lambda: FilterBank(torch.zeros(2, 1, 7, 7)), ValueError, r"\(2, 1, 7, 7\)"),
        (lambda: FilterBank(filters.srm(), torch.zeros(3)), ValueError, r"\(3,\)"),
        (lambda: FilterBank(filters.srm())(torch.zeros(3, 8, 8)), ValueError, r"\(3, 8, 8\)"),
        (lambda: stegfast.backend("cuda").__enter__(), ValueError, "'cuda'"),
    ],
)
def test_errors_quote_the_value(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_nothing_is_saved_when_nothing_needs_a_gradient():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        assert not JointResiduals()(pixels(1, 1, 8, 8).float()).requires_grad
    assert not saved


def test_a_forced_back_end_raises_and_is_per_thread():
    x = torch.zeros(1, 1, 8, 8, dtype=torch.float64)
    with stegfast.backend("cpu"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(SRMResiduals(), x).result().dtype == torch.float64
        with pytest.raises(RuntimeError, match="float64"):
            SRMResiduals()(x)


@pytest.mark.skipif(not backends.INTERPRETING, reason="needs two back ends for one tensor")
def test_the_backward_pass_keeps_the_forward_pass_back_end(monkeypatch):
    x = pixels(1, 1, 5, 5).float().requires_grad_()
    (expected,) = torch.autograd.grad(SRMResiduals()(x).square().sum(), x)
    with stegfast.backend("triton"):
        out = SRMResiduals()(x)
    monkeypatch.delattr("stegfast.kernels.cpu.residuals_backward")
    assert relative(torch.autograd.grad(out.square().sum(), x)[0], expected) < BLOCK


def run_python(code, cwd=None, **variables):
    options = {"capture_output": True, "text": True, "check": True, "cwd": cwd, "env": os.environ | variables}
    return subprocess.run([sys.executable, "-c", code], **options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "warned"), [(" Baseline", False), ("sse9", True)])
def test_a_misspelt_instruction_set_stops_nothing(name, warned):
    done = run_python("from stegfast.kernels import cpu; print(cpu.instruction_set)", STEGFAST_ISA=name)
    assert (
        done.stdout.strip() == cpu.instruction_sets[0 if warned else -1]
        and ("'sse9'" in done.stderr) == warned
    )


@pytest.mark.slow
def test_the_package_builds_without_a_compiler(tmp_path):
    for name in ("setup.py", "pyproject.toml", "README.md", "csrc", "stegfast"):
        source = Path(__file__).parent.parent / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / name)
    for built in tmp_path.rglob("*.so"):
        built.unlink()
    build = "from setuptools import build_meta; print(build_meta.build_wheel('out'))"
    done = run_python(build, tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    assert "neither GCC nor Clang" in done.stderr + done.stdout
    assert (tmp_path / "out" / done.stdout.split()[-1]).exists() and not list(tmp_path.rglob("*.so"))


@pytest.mark.slow
def test_import_and_first_call_load_nothing_heavy():
    call = "stegfast.models.create('wang')(torch.ones(2, 1, 32, 32)).sum().backward()"
    loaded = run_python(f"import sys, torch, stegfast; {call}; print(*sys.modules)").stdout.split()
    assert not {"triton", "matplotlib", "typer", "sklearn", "scipy", "torch._dynamo"} & set(loaded)


@pytest.mark.slow
def test_without_the_extension_the_reference_serves_and_says_so_once():
    done = run_python(
        "import sys, torch; sys.modules['stegfast.kernels._baseline'] = None; import stegfast\n"
        "for name in ('wang', 'croix'):\n"
        "    print(*stegfast.models.create(name)(torch.ones(3, 1, 32, 32)).shape)"
    )
    assert done.stdout == "3 2\n3 2\n" and done.stderr.count("extension is missing") == 1
