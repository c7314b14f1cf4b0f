"""Putting counts and the user's text into messages and tables."""

import csv
import io
from typing import Any


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """A name or an error must not move the cursor or start a row of its own."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def csv_rows(content: bytes) -> list[list[str]]:
    """With cells of any length: a callback may log a long text."""
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    return list(csv.reader(io.StringIO(content.decode(errors="replace"), newline="")))


def format_return(value: float, like: float | None = None) -> str:
    """More decimals on a small scale. `like` gives an interval's ends those of its mean."""
    return f"{value:,.{1 if abs(value if like is None else like) >= 10 else 3}f}"


def format_setting(value: Any, digits: int = 6) -> str:
    """As in an override."""
    if isinstance(value, list):
        return f"[{','.join(format_setting(item, digits) for item in value)}]"
    if isinstance(value, bool | None):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)
