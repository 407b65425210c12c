"""`make gpu`: the parity suite and every network's gradients on the device, then one table of timings.

With `--toy` it runs a small version on the CPU, in Triton's interpreter, to prove the plumbing.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from functools import partial

if "--toy" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"

import torch

import stegfast

from .cases import GRAPHS, OURS, Case, layer_case, network_case
from .measure import measure, table


def start(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument(
        "--seconds", type=float, default=400, help="no case starts after this long, tests aside"
    )
    parser.add_argument("--only", default="", help="cases whose name holds this text")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --toy tries the command on the CPU")
    arguments.device = "cpu" if arguments.toy else "cuda"
    torch.backends.cudnn.benchmark = True
    return arguments


def cases(device):
    """The most telling first, in case time runs out."""
    toy = device == "cpu"
    large, odd, batch = (
        ((1, 8, 8), (1, 7, 9), (2, 32, 32)) if toy else ((64, 256, 256), (61, 251, 263), (32, 256, 256))
    )
    layer, network = partial(layer_case, graphs=True), partial(network_case, runtimes=False, graphs=True)
    for dtype in (torch.float32, torch.bfloat16):
        yield from (layer("104 channels", large, backward, device, dtype) for backward in (False, True))
    for dtype in (torch.bfloat16, torch.float32):
        for name in ("wang", "croix"):
            yield from (network(name, batch, training, device, dtype) for training in (False, True))
    for name, shape in (("104 channels", odd), ("30 channels, tanh", large)):
        yield from (layer(name, shape, backward, device) for backward in (False, True))


def on_triton(case):
    def build():
        forced = stegfast.backend("triton")
        return forced(forced(case.contenders[OURS])())

    return Case(case.name, case.contenders | {OURS: build})


def marking_steps(case):
    """CUDA graphs replay only once they know that the last call's outputs are finished with."""

    def build():
        call = case.contenders[GRAPHS]()
        return lambda: (torch.compiler.cudagraph_mark_step_begin(), call())

    return Case(case.name, case.contenders | {GRAPHS: build})


def parity(toy):
    names = "front_end", "blocks", "epilogue", "random_graphs", "models", "every_network", "gpu"
    files = [f"tests/test_{name}.py" for name in names]
    workers = ["-n", str(min(8, os.cpu_count()))] if importlib.util.find_spec("xdist") and not toy else []
    chosen = "triton and impulse" if toy else "triton or test_gpu"
    return subprocess.run([sys.executable, "-m", "pytest", "-q", *workers, *files, "-k", chosen]).returncode


if __name__ == "__main__":
    arguments = start(__doc__)
    status = 0 if arguments.no_tests else parity(arguments.toy)
    began, rows = time.monotonic(), []
    for case in cases(arguments.device):
        if arguments.only not in case.name:
            continue
        if time.monotonic() - began > arguments.seconds:
            print(f"out of time; run it with --no-tests --only '{case.name}'", file=sys.stderr)
            continue
        rows.append(measure(marking_steps(on_triton(case)), *((1, 0.0) if arguments.toy else ())))
        print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    print(f"\n{'toy sizes on the CPU' if arguments.toy else torch.cuda.get_device_name()}\n\n{table(rows)}")
    sys.exit(status)
