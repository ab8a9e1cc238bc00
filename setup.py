"""Compiles the engine once, and the kernels once per instruction set and precision."""

import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

KERNELS = Path("rnnstream/kernels")
LIBRARY = Path("rnnstream/engine/library.pyx")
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

PLATFORM = sysconfig.get_platform()
DEFINES = [("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")]
INSTRUCTION_SETS = {"baseline": []}
if PLATFORM.endswith(("x86_64", "amd64", "universal2")):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
    INSTRUCTION_SETS["avx512vnni"] = [*INSTRUCTION_SETS["avx512"], "-mavx512vnni"]
if PLATFORM == "linux-aarch64":
    INSTRUCTION_SETS["dotprod"] = ["-march=armv8.2-a+dotprod"]
if PLATFORM.endswith("universal2"):
    # One command compiles for both processors, so each flag must say which it is for.
    INSTRUCTION_SETS = {
        name: [a for f in flags for a in ("-Xarch_x86_64", f)] for name, flags in INSTRUCTION_SETS.items()
    }
if os.environ.get("RNNSTREAM_BUILD_PORTABLE16"):
    DEFINES.append(("RS_PORTABLE16", "1"))
    INSTRUCTION_SETS["portable16"] = ["-DRS_PORTABLE_BYTES=64", "-Wno-psabi", "-O1"]

# Nothing then refers to a module's Python parts, so the compiler drops them.
WITHOUT_PYTHON = ["-DPyMODINIT_FUNC=static PyObject*", *["-DPy_NO_ENABLE_SHARED"] * PLATFORM.startswith("win")]
SHARED_LIBRARY = {
    "lin": ("so", ["-Wl,--no-undefined", "-Wl,-soname,librnnstream.so"]),
    "mac": ("dylib", ["-Wl,-install_name,@rpath/librnnstream.dylib"]),
    "win": ("dll", ["-static-libgcc"]),
}
# GCC cannot align the stack for wide vectors on Windows.
WINDOWS_FLAGS = ["-DMS_WIN64=", "-Wa,-muse-unaligned-vector-move"] * PLATFORM.startswith("win")
KERNEL_FLAGS = [
    *WITHOUT_PYTHON,
    "-fvisibility=hidden",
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
        define_macros=DEFINES,
        extra_compile_args=[
            "-g0",
            *WINDOWS_FLAGS,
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
    return extension(name, source, [*KERNEL_FLAGS, f"-Dfill_table=rnnstream_{name}", *flags])


def translated(extensions: list[Extension]) -> list[Extension]:
    return cythonize(extensions, build_dir="build/c", include_path=[".", str(KERNELS)], compiler_directives=DIRECTIVES)


class Build(build_ext):
    """The kernels are plain objects, which are linked into one Python module and into the C library."""

    def compiled(self, part: Extension) -> str:
        (target,) = self.compiler.object_filenames(part.sources, output_dir=self.build_temp)
        if self.force or newer_group(part.sources + part.depends, target, "newer"):
            options = {"macros": part.define_macros, "include_dirs": part.include_dirs}
            self.compiler.compile(part.sources, self.build_temp, extra_postargs=part.extra_compile_args, **options)
        return target

    def build_extensions(self) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            *objects, front = pool.map(self.compiled, [*kernel_builds, library])
        (table,) = (part for part in self.extensions if part.name == "rnnstream.kernels.table")
        table.extra_objects, table.depends = objects, table.depends + objects
        self.library_objects = [front, *(name for name in objects if "float32" in name)]
        super().build_extensions()

    def run(self) -> None:
        super().run()
        folder = Path(self.get_ext_fullpath("rnnstream.lib.any")).parent
        folder.mkdir(exist_ok=True)
        suffix, flags = SHARED_LIBRARY[PLATFORM[:3] if PLATFORM[:3] in SHARED_LIBRARY else "lin"]
        command = [*self.compiler.compiler_so, "-shared", *self.library_objects, *flags, *SANITIZE, "-lm"]
        subprocess.run([*command, "-o", folder / f"librnnstream.{suffix}"], check=True)
        (folder / "librnnstream.a").unlink(missing_ok=True)
        self.compiler.create_static_lib(self.library_objects, "rnnstream", str(folder))


kernel_builds = translated(
    [
        kernel_build(f"{name}_{precision}", [*flags, *defines])
        for precision, defines in (("float32", []), ("float64", ["-DRS_DOUBLE"]))
        for name, flags in INSTRUCTION_SETS.items()
        if precision == "float32" or name not in ("avx512vnni", "dotprod")  # those two serve integers only
    ]
)
(library,) = translated([extension("rnnstream.engine.library", LIBRARY, ["-O2", *WITHOUT_PYTHON])])
modules = [
    extension(".".join(source.with_suffix("").parts), source, ["-O2"])
    for source in sorted(Path("rnnstream").rglob("*.pyx"))
    if source != LIBRARY
]
setup(
    ext_modules=translated(modules),
    cmdclass={"build_ext": Build},
    options={"build_ext": {"parallel": os.cpu_count()} | ({"compiler": "mingw32"} if os.name == "nt" else {})},
)
