"""What the GPU compilers make of the Triton kernels."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_generated_code(target):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    lines = subprocess.check_output([sys.executable, "-m", "tests.compile_triton", target], env=environment)
    kernels = [json.loads(line) for line in lines.splitlines()]
    assert len(kernels) > 20
    assert not [k for k in kernels if k["spills"] or k["tf32"]]
    assert not [k for k in kernels if k["call"].endswith("*") and not k["wide"]]
    assert not [k for k in kernels if not k["reused"]], "another batch or image size would compile again"
