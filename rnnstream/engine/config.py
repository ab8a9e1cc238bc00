"""Tells how this installation computes."""

import platform
import sys
from pathlib import Path

from rnnstream.kernels import table


def get_include() -> str:
    """The folder that holds `rnnstream.h`."""
    return str(Path(__file__).parents[1] / "include")


def get_library() -> str:
    """The shared C library. The static one is beside it, and so is the folder `pkgconfig`."""
    suffix = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
    return str(Path(__file__).parents[1] / "lib" / f"librnnstream.{suffix}")


def get_config() -> dict[str, str]:
    from importlib.metadata import version  # slow to import, and rarely needed

    baseline = "NEON" if platform.machine() in ("aarch64", "arm64") else "SSE2"
    return {
        "version": version("rnnstream"),
        "kernels": table.INSTRUCTION_SET + (f" ({baseline})" if table.INSTRUCTION_SET == "baseline" else ""),
        "available": ", ".join(table.available()),
        "products": "BLAS" if table.BLAS_ONLY else "packed tiles; BLAS for float64, weight gradients and short ops",
        "numpy": version("numpy"),
        "scipy": version("scipy"),
    }


def show_config() -> None:
    """Print the instruction set in use, the others that RNNSTREAM_KERNELS may name, and versions."""
    for name, value in get_config().items():
        print(f"{name + ':':11}{value}")
