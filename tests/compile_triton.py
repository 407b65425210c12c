"""Compiles what users launch, for a GPU that is not there, and finds the faults in the generated code.

`python -m tests.compile_triton sm_90 [WORKLOAD...]`, without TRITON_INTERPRET. It exits with 1 on a fault.
"""

import argparse
import itertools
import sys
import time
from functools import partial

import torch
import triton
from torch import nn

import stegfast
from benchmarks import networks
from stegfast import FilterBank, JointResiduals, SRMResiduals, models

from .stub_gpu import TARGETS, StubGPU, inspect

# The second has the sizes that Triton would specialise on, were it allowed to: 1, and multiples of 16.
SHAPES = (2, 36, 44), (1, 64, 96)


def passes(module, x, dtype):
    """A training step's forward and backward passes, and an inference."""
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        out = module.train()(x)
        with torch.no_grad():
            module.eval()(x)
    if out.requires_grad:
        out.backward(torch.zeros_like(out))


def network(name, dtype, **options):
    model = models.create(name, **options)
    for count, *size in SHAPES:
        x = torch.zeros(count, 1, *([model.fixed_size] * 2 if model.fixed_size else size), dtype=torch.uint8)
        yield partial(passes, model, x, dtype)


def frozen(name, dtype):
    """The end of a training run, with the statistics fixed."""
    model = models.create(name).eval()
    model.train = lambda mode=True: model
    for count, *size in SHAPES:
        yield partial(passes, model, torch.zeros(count, 1, *size, dtype=torch.uint8), dtype)


def accelerated(name, dtype):
    """At one size, as capturing the graph takes seconds. The other workloads vary it for the same kernels."""
    torch.compiler.reset()
    yield partial(passes, stegfast.accelerate(networks.create(name, 48)), torch.zeros(2, 1, 48, 56), dtype)


def layer(build, dtype, planes=1, odd=False):
    """With the image's gradient. Planar output has a variant for planes that are no multiple of 8 pixels."""
    module = build(out_dtype=dtype)
    for count, height, width in SHAPES:
        x = torch.zeros(count, planes, height + odd, width + odd, requires_grad=True)
        yield partial(passes, module, x, torch.float32)


def annealed(dtype):
    """A slope and a bound that change from step to step."""
    stack = stegfast.ConvStack(nn.Conv2d(8, 8, 1), leaky := nn.LeakyReLU(), bounded := nn.Hardtanh())
    for number in (0.5, 0.25):
        leaky.negative_slope = bounded.max_val = number
        yield partial(passes, stack, torch.zeros(2, 8, 9, 9), dtype)


def from_conv(out_dtype):
    """The README's example."""
    bank = FilterBank.from_conv(nn.Conv2d(1, 30, 5, padding=2), activation="tlu")
    bank.out_dtype = out_dtype
    return bank


LAYERS = {
    "joint": partial(layer, JointResiduals),
    "joint-odd": partial(layer, partial(JointResiduals, padding="reflect"), odd=True),
    "joint-trainable": partial(layer, partial(JointResiduals, trainable=True)),
    "srm-last": partial(layer, partial(SRMResiduals, "tanh", memory_format=torch.channels_last)),
    "from-conv": partial(layer, from_conv),
    "rgb": partial(layer, partial(FilterBank, torch.ones(3, 3, 5, 5), trainable=True), planes=3),
}
WORKLOADS = {
    **LAYERS,
    "annealed": annealed,
    **{name: partial(network, name) for name in models.NAMES},
    "wang-trainable": partial(network, "wang", trainable=True),
    **{f"{name}-frozen": partial(frozen, name) for name in ("wang", "croix")},
    **{name: partial(accelerated, name) for name in networks.NETWORKS},
}


def must_be_wide(compiled, arguments):
    """Whether this is a forward kernel whose output lies in whole groups of 16 bytes."""
    if not compiled.name.endswith("forward"):
        return False
    out = arguments["out"]
    last = out.stride(1) == 1
    if "weights" in arguments:
        if last and len(arguments["weights"]) % 8:
            return False  # the extremes follow 94 trained filters, in a store of their own
        if "amdgcn" in compiled.asm and (last or out.dtype != torch.float32):
            return False  # AMD's compiler stores a product as its matrix cores hold it: by four pixels
    return (out.shape[1] if last else out.shape[2] * out.shape[3]) % 8 == 0


def faults(gpu, calls, seen):
    """Makes the calls, of which only the first may compile anything. `seen` keeps each kernel's facts."""
    for number, call in enumerate(calls):
        gpu.launches.clear()
        call()
        if not gpu.launches:
            yield "nothing was launched"
        for compiled, arguments in gpu.launches:
            if compiled.hash in seen:
                continue
            facts = seen[compiled.hash] = inspect(compiled)
            checks = {
                "spills registers": facts["spills"],
                "rounds to TF32": facts["tf32"],
                "stores under 16 bytes at a time": must_be_wide(compiled, arguments) and not facts["wide"],
                "compiles again for another size or number": number,
            }
            settings = arguments.get("S") or arguments.get("BANK")
            yield from (
                f"{compiled.name} {fault}: {facts}, {settings}" for fault, found in checks.items() if found
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    options = parser.parse_args()
    gpu, seen, failed = StubGPU(options.target), {}, False
    for name, dtype in itertools.product(options.workloads, (torch.float32, torch.bfloat16)):
        start = time.monotonic()
        with stegfast.backend("triton"):
            found = list(faults(gpu, WORKLOADS[name](dtype), seen))
        print(f"{name}, {dtype}: {time.monotonic() - start:.0f} s", *found, sep="\n  FAULT ", flush=True)
        failed |= bool(found)
    most = max(facts["registers"] for facts in seen.values())
    print(f"Triton {triton.__version__}, {options.target}: {len(seen)} kernels, up to {most} registers")
    sys.exit(failed)


if __name__ == "__main__":
    main()
