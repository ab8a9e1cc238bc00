"""Limits on what a file may ask for. They are far above real recurrent models, and stop damaged files early."""

LARGEST_FILE = 2**31  # bytes
LARGEST_TEXT = 2**28  # bytes of JSON
LARGEST_WEIGHT = 2**28  # elements of one constant
LARGEST_TENSOR = 2**26  # elements of one computed tensor, or of a stream's state
MOST_ELEMENTS = 2**29  # of all tensors together
LONGEST_HOP = 2**16  # steps
MOST_NODES = 50_000
DEEPEST_NESTING = 16
# Token numbers travel as floats, which are exact up to here.
LARGEST_VOCABULARY = 2**24


def check_limit(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise ValueError(f"{what} is {amount:,}; the limit is {limit:,}.")
