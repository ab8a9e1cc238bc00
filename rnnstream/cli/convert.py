"""`rnnstream convert`."""

import argparse
from pathlib import Path

from rnnstream.cli.main import load_model
from rnnstream.models.per_length import PerLengthModel


def main(options: argparse.Namespace) -> None:
    out = Path(options.out)
    if out.resolve() == Path(options.model).resolve():
        raise ValueError(f"{out} is the source. Choose a new name ending in .safetensors.")
    model = load_model(options)
    if isinstance(model, PerLengthModel):
        if options.steps is None:
            raise ValueError("This model is traced anew for each length, so it is saved for one. Use --steps.")
        model = model.at_length(options.steps)
    elif options.steps is not None:
        raise ValueError("--steps cannot apply to this model, which is saved for every length.")
    model.save(out)
    print(f"Wrote {out}, {out.stat().st_size:,} bytes.")
