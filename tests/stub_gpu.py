"""A GPU that only compiles. Triton's own launcher specialises and builds each kernel, and nothing runs."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from stegfast import backends

# Each with the most shared memory that it gives a program.
TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 64 * 1024),
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


class StubGPU:
    """Takes the driver's place for the rest of the process. Outputs are left as they were allocated."""

    def __init__(self, name):
        self.target, shared = TARGETS[name]
        self.launches = []  # (the compiled kernel, its arguments by name)
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared},
            load_binary=lambda *arguments: (object(), None, 0, 0, 1024),
            unload_module=lambda module: None,
        )
        triton.runtime.driver.set_active(self)
        backends.INTERPRETING = True  # CPU tensors may reach the Triton back end
        run = triton.JITFunction.run

        def recorded(function, *arguments, **keywords):
            compiled = run(function, *arguments, **keywords)
            self.launches.append((compiled, dict(zip(function.arg_names, arguments, strict=False))))
            return compiled

        triton.JITFunction.run = recorded

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return self.target

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, *rest):
            assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16, "no GPU takes this grid"

        return launch


def inspect(compiled):
    """Its registers, its spills, whether it rounds to TF32, and whether all its stores are of 16 bytes."""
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
