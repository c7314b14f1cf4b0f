"""Kinds of argument that several verbs take."""

import argparse
from contextlib import suppress
from pathlib import Path


def count(text: str, most: int = 10**15) -> int:
    """1e5 and 100_000 too, as in overrides."""
    with suppress(ValueError):
        if (number := float(text)).is_integer() and 1 <= number <= most:
            return int(number)
    raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {most:,}, not {text}")


def user_path(text: str) -> Path:
    """A shell leaves the ~ of --out=~/results as it is."""
    return Path(text).expanduser()
