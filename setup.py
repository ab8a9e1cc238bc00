"""Compiles the engine once, and the kernels once per instruction set and precision."""

import os
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

KERNELS = Path("rnnstream/kernels")
GENERATED = Path("build/generated")
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * bool(os.environ.get("RNNSTREAM_SANITIZE"))
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": bool(SANITIZE),
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "auto_pickle": False,
}

INSTRUCTION_SETS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
    INSTRUCTION_SETS["avx512vnni"] = [*INSTRUCTION_SETS["avx512"], "-mavx512vnni"]
if os.environ.get("RNNSTREAM_BUILD_PORTABLE16"):
    INSTRUCTION_SETS["portable16"] = ["-DRS_PORTABLE_BYTES=64", "-Wno-psabi", "-O1"]

KERNEL_FLAGS = [
    "-O3",
    # Only explicit multiply-adds fuse, so every inlined copy of a kernel gives the same bits.
    "-ffp-contract=off",
    "-fno-math-errno",
    # A tile is fast only if it is inlined and unrolled until its sums are registers.
    "-DCYTHON_INLINE=inline __attribute__((always_inline))",
    "--param=max-completely-peeled-insns=4000",
    "--param=max-completely-peel-times=32",
    "--param=max-peel-branches=256",
]


def extension(name: str, source: Path, flags: list[str]) -> Extension:
    return Extension(
        name,
        [str(source)],
        include_dirs=[str(KERNELS), "rnnstream/include", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[
            "-g0",
            "-Wno-unused-function",
            *flags,
            *(["-O1", "-g1", "-UCYTHON_INLINE", *SANITIZE] if SANITIZE else []),
        ],
        extra_link_args=SANITIZE,
        depends=[str(header) for header in Path("rnnstream").rglob("*.h")],
    )


def kernel_build(name: str, flags: list[str]) -> Extension:
    source = GENERATED / f"{name}.pyx"
    if not source.exists():
        GENERATED.mkdir(parents=True, exist_ok=True)
        source.write_text('include "rnnstream/kernels/build.pxi"\n')
    return extension(f"rnnstream.kernels.{name}", source, [*KERNEL_FLAGS, *flags])


extensions = [
    kernel_build(f"{name}_{precision}", [*flags, *defines])
    for precision, defines in (("float32", []), ("float64", ["-DRS_DOUBLE"]))
    for name, flags in INSTRUCTION_SETS.items()
    if (name, precision) != ("avx512vnni", "float64")  # VNNI serves int16 only
]
extensions += [
    extension(".".join(source.with_suffix("").parts), source, ["-O2"])
    for source in sorted(Path("rnnstream").rglob("*.pyx"))
]
setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/c",
        include_path=[".", str(KERNELS)],
        compiler_directives=DIRECTIVES,
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
