"""Reading `report --references`: a CSV file with the scores that count as 0 and as 1 on each env."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlframe.errors import UsageError, about

References = Mapping[str, tuple[float, float]]
"""By env id, the scores that count as 0 and as 1."""

_COLUMNS = ("env", "low", "high")
_SEPARATORS = ",;\t|"
_MOST_BYTES = 1 << 20
_SPELLINGS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", ",": "."})
_MAYBE_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2}([,.])\d{3}")


def read_references(path: Path) -> References:
    with about(f"--references {path}"):
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise UsageError("it is over 1 MB, and should have one line for each env.")
            lines = path.read_text("utf-8-sig").splitlines(keepends=True)
            return _references(lines, *_find_header(lines))
        except OSError as error:
            raise UsageError(f"it cannot be read: {error.strerror}.") from None
        except (UnicodeDecodeError, csv.Error) as error:
            raise UsageError(f"it is not a CSV file in UTF-8 ({error}).") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The header's index and separator. A title, or a spreadsheet's `sep=` line, may come before it."""
    for (index, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        if set(_COLUMNS) <= {name.lower() for name in next(_rows([line], separator))}:
            return index, separator
    raise UsageError("no line names the columns env, low and high. Start the file with env,low,high.")


def _rows(lines: list[str], separator: str) -> Iterator[list[str]]:
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def _references(lines: list[str], header_index: int, separator: str) -> References:
    header, *rows = _rows(lines[header_index:], separator)
    names = [name.lower() for name in header]
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise UsageError(f"two columns are named {repeated[0]}. Keep one.")
    references: dict[str, tuple[float, float]] = {}
    for number, row in enumerate(rows, header_index + 2):
        cells = dict(zip(names, row, strict=False))
        env, low, high = (cells.get(name, "") for name in _COLUMNS)
        if row == header or not (env and (low or high)):  # also an empty line, units or a footnote
            continue
        with about(f"line {number}"):
            if any(row[max(names.index(name) for name in names if name) + 1 :]):
                raise UsageError(f"{env} has more cells than the header. Write its numbers as in -1200.5.")
            scale = _number(low, separator), _number(high, separator)
            if not all(map(math.isfinite, scale)) or scale[0] == scale[1]:
                raise UsageError(
                    f"{env} needs two different numbers, written as in -1200.5, and has {low!r} and {high!r}."
                )
            if references.setdefault(env, scale) != scale:
                raise UsageError(f"{env} is in it twice. Keep one line.")
    if not references:
        raise UsageError("no line below the header has an env id and scores. Add one for each env.")
    return references


def _number(text: str, separator: str) -> float:
    """NaN for text that is no number. Files with semicolons come from locales in which 1.200 is 1200."""
    if (match := _MAYBE_THOUSANDS.fullmatch(text)) and (match[1] == "," or separator == ";"):
        whole, decimal = text.replace(match[1], ""), text.replace(",", ".")
        raise UsageError(f"{text} can be read in two ways. Write {whole} or {decimal}0.")
    try:
        return float(text.translate(_SPELLINGS))
    except ValueError:
        return math.nan
