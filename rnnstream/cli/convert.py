"""`rnnstream convert`."""

import argparse
from pathlib import Path

from rnnstream.importers.load import FOREIGN_SUFFIXES, load


def main(options: argparse.Namespace) -> None:
    out = Path(options.out)
    if out.suffix.lower() in FOREIGN_SUFFIXES or out.resolve() == Path(options.model).resolve():
        raise ValueError(
            f"{out} is the source, or is named like another format. Choose a new name ending in .safetensors."
        )
    load(options.model, **options.loading).save(out)
    print(f"Wrote {out}, {out.stat().st_size:,} bytes.")
