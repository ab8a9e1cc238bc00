"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
from importlib import import_module
from importlib.metadata import version

import rnnstream as rs
from benchmarks.timing import peak, race

# Each section's module, and the arguments of its main().
SECTIONS = {
    "layers": ("layers", ()),
    "odd": ("layers", (True,)),
    "small": ("small", ()),
    "models": ("models", ()),
    "modules": ("modules", ()),
    "tables": ("tables", ()),
    "audio": ("audio", ()),
    "bandwidth": ("bandwidth", ()),
    "realtime": ("realtime", ()),
    "training": ("training", ()),
    "ops": ("ops", ()),
    "overheads": ("overheads", ()),
    "loading": ("loading", ()),
    "scaling": ("scaling", ()),
    "sweep": ("sweep", ()),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
parser.add_argument("--seed", type=int, default=0, help="of the sweep")
parser.add_argument("--cases", type=int, default=200, help="in the sweep")
arguments = parser.parse_args()
SECTIONS["sweep"] = ("sweep", (arguments.seed, arguments.cases))
if unknown := set(arguments.sections) - SECTIONS.keys():
    parser.error(f"no such section: {', '.join(unknown)}")
rs.show_config()
print("peers:    ", ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino", "torch")))
print(f"peak:      {2e-3 * peak() / race({'peak': peak})['peak']:.0f} GFLOP/s in float32 on one core")
for section in arguments.sections or SECTIONS:
    module, section_arguments = SECTIONS[section]
    import_module(f"benchmarks.{module}").main(*section_arguments)
