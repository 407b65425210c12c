"""Compiles the kernels that representative calls would launch, with no GPU. Prints a JSON line for each.

`python -m tests.compile_triton sm_90`, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from stegfast import spec
from stegfast.kernels import Parameters
from stegfast.kernels import triton as kernels

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
HALF = torch.bfloat16


def calls(images=2, side=64):
    """Each call by name. Those whose names end in * must store 16 bytes at a time."""
    x = torch.empty(images, 1, side, side, dtype=torch.uint8)
    joint = spec.joint_bank(True, True, True, "tlu", 3.0, "reflect", True)
    folded = joint._replace(distinct=True, channels=72)
    srm = spec.joint_bank(True, False, False, "tanh", 3.0, "zeros", True)
    weight, rgb = torch.empty(94, 1, 5, 5), torch.empty(3, 3, 5, 5)
    forgery = spec.dense_bank(rgb, None, None, 3.0, "zeros", None)

    def features(channels, dtype=torch.float32, layout=torch.channels_last, side=side):
        return torch.empty(images, channels, side, side, dtype=dtype, memory_format=layout)

    def norm(channels, **others):
        mean, variance, norm_weight, norm_bias = torch.ones(4, channels)
        return Parameters(None, mean, variance, norm_weight, norm_bias)._replace(**others)

    wang = norm(32), spec.Pointwise(slope=0.0, threshold=3.0, pool=True)
    croix = (
        norm(60, bias=torch.ones(60), keep=torch.ones(images, 60)),
        spec.Pointwise(-0.1, activation_first=True),
    )
    planar = features(104, layout=torch.contiguous_format)
    forward, backward = kernels.residuals, kernels.residuals_backward
    return {
        "104 float32*": lambda: forward(x, joint, None, None, torch.float32, False),
        "104 bfloat16*": lambda: forward(x.float(), joint, None, None, HALF, False),
        "104 odd": lambda: forward(x[..., 1:, 1:], joint, None, None, torch.float32, False),
        "72 channels last*": lambda: forward(x, folded, None, None, HALF, True),
        "30 channels last": lambda: forward(x, srm, None, None, torch.float16, True),
        "104 backward": lambda: backward(planar, x.float(), joint, None, None, True, False),
        "30 backward": lambda: backward(features(30, HALF), x.float(), srm, None, None, True, False),
        "trainable*": lambda: forward(x, joint, weight, None, torch.float32, False),
        "trainable backward": lambda: backward(features(104), x.float(), joint, weight, None, True, True),
        "rgb*": lambda: forward(features(3), forgery, rgb, None, torch.float32, False),
        "moments": lambda: kernels.moments(features(32, HALF), None, wang[1]),
        "wang*": lambda: kernels.pointwise(features(32, HALF), *wang),
        "wang backward": lambda: kernels.pointwise_backward(
            features(32, HALF, side=side // 2), features(32, HALF), *wang, True
        ),
        "croix*": lambda: kernels.pointwise(features(60), *croix),
        "croix backward": lambda: kernels.pointwise_backward(features(60), features(60), *croix, True),
    }


def launches(call, target):
    """The sources that Triton's own launcher would compile for this call, with their options."""
    backend, found = make_backend(target), []

    def run(function, *arguments, grid, warmup, **keywords):
        binder = create_function_from_signature(function.signature, function.params, backend)
        options, *source = function._pack_args(backend, keywords, *binder(*arguments, **keywords))
        found.append((ASTSource(function, *source), vars(options)))

    original, triton.JITFunction.run = triton.JITFunction.run, run
    call()
    triton.JITFunction.run = original
    return found


def facts(compiled):
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers, spills = (
            re.search(rf"\.{key}:\s*(\d+)", code)[1] for key in ("vgpr_count", "vgpr_spill_count")
        )
        stores = re.findall(r"(?:global|buffer)_store_(\w+)", code)
        wide = all(store == "dwordx4" for store in stores)
    else:
        code = compiled.asm["ptx"]
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
            )
        registers, spills = (re.search(rf"{key}:(\d+)", usage)[1] for key in ("REG", "STACK"))
        wide = all(store.endswith(("v4.b32", "v2.b64")) for store in re.findall(r"st\.global\S*", code))
    tf32 = re.search(r"\.tf32|_xf32", code) is not None
    return {"registers": int(registers), "spills": int(spills), "tf32": tf32, "wide": wide}


if __name__ == "__main__":
    target, resized = TARGETS[sys.argv[1]], calls(images=1, side=36)
    for name, call in calls().items():
        for (source, options), (other, _) in zip(
            launches(call, target), launches(resized[name], target), strict=True
        ):
            row = {"call": name, "kernel": source.name, "reused": source.hash() == other.hash()}
            print(json.dumps(row | facts(triton.compile(source, target, options))), flush=True)
