"""Compiles csrc/ once per instruction set. Each build is a module of its own, so the linker
cannot hand one set's code to another, and none links libtorch. Where GCC or Clang cannot be run, the
package installs without them, and says so when it is imported."""

import copy
import platform
import subprocess
from glob import glob

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import setup

QUIET = ["-Wno-psabi", "-Wno-uninitialized"]  # the second is for GCC 12's own AVX-512 headers
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {"baseline": (4, [])}  # floats in a vector, compiler flags
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": (8, AVX2), "avx512": (16, AVX512)}


class BuildEachApart(build_ext):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extensions(self):
        if self.has_compiler():
            super().build_extensions()
        else:
            self.warn("found neither GCC nor Clang, so stegfast will run on its slower plain-torch reference")
            self.extensions = []

    def has_compiler(self):
        """A compiler that is there but fails on our source is an error, and is not hidden."""
        try:
            for command in (self.compiler.compiler_so, self.compiler.compiler_cxx):  # MSVC has neither
                subprocess.run(
                    [*command, "-xc++", "-fsyntax-only", "-"], input=b"#include <array>", check=True
                )
        except (AttributeError, OSError, subprocess.CalledProcessError):
            return False
        return True

    def build_extension(self, extension):
        apart = copy.copy(self)  # the modules share a source file, and must not share its object
        apart.build_temp = f"{self.build_temp}/{extension.name}"
        build_ext.build_extension(apart, extension)


setup(
    ext_modules=[
        Pybind11Extension(
            f"stegfast.kernels._{name}",
            ["csrc/module.cpp"],
            depends=sorted(glob("csrc/*/*.h")),
            cxx_std=17,
            define_macros=[("STEGFAST_MODULE", f"_{name}"), ("STEGFAST_LANES", str(lanes))],
            extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-wrapv", *QUIET, *flags],
        )
        for name, (lanes, flags) in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildEachApart},
)
