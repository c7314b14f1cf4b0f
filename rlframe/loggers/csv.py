"""progress.csv and the monitor file. Each reopens at a saved position, and drops what came after it."""

import csv
import io
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

from rlframe.runs.store import fsync, write_atomically
from rlframe.text import spreadsheet_cell


class ProgressCsv(KVWriter):
    """SB3's own writer empties the file on opening, and rewrites it in place for a new column."""

    def __init__(self, path: Path, position: dict[str, Any] | None) -> None:
        self._path = path
        self._columns: list[str] = list(position["columns"]) if position else []
        self._rewrite(position["rows"] if position else 0)

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        values = filter_excluded_keys(key_values, key_excluded, "csv")
        row = {key: value for key, value in values.items() if np.isscalar(value) or _is_0d(value)}
        if new_columns := sorted(row.keys() - self._columns):
            self._file.close()
            self._columns += new_columns
            self._rewrite(self._rows)
        csv.writer(self._file).writerow([_as_cell(row.get(column)) for column in self._columns])
        self._file.flush()
        self._rows += 1

    def position(self) -> dict[str, Any]:
        fsync(self._path)
        return {"columns": list(self._columns), "rows": self._rows}

    def close(self) -> None:
        self._file.close()

    def _rewrite(self, rows_to_keep: int) -> None:
        """Columns are only ever appended, so old rows are padded or cut on the right."""
        width, text = len(self._columns), io.StringIO()
        rows = list(csv.reader(io.StringIO(_whole_lines(self._path).decode(errors="replace"), newline="")))
        kept = [(row + [""] * width)[:width] for row in rows[1 : rows_to_keep + 1]]
        csv.writer(text).writerows([self._columns, *kept] if width else [])
        write_atomically(self._path, text.getvalue().encode())
        self._rows = len(kept)
        self._file = self._path.open("a", newline="", encoding="utf-8")


class MonitorCsv:
    """Episodes in the format of SB3's Monitor, which `load_results` reads."""

    def __init__(self, path: Path, size: int | None, env_id: str) -> None:
        self._path = path
        kept = _whole_lines(path, size) if size else b""
        header = f"#{json.dumps({'t_start': time.time(), 'env_id': env_id})}\nr,l,t\n".encode()
        write_atomically(path, kept if kept.count(b"\n") >= 2 else header)
        self._file = path.open("a")

    def write(self, episode: dict[str, Any]) -> None:
        self._file.write(f"{episode['r']},{episode['l']},{episode['t']}\n")

    def flush(self) -> None:
        self._file.flush()

    def position(self) -> int:
        self.flush()
        fsync(self._path)
        return self._path.stat().st_size

    def close(self) -> None:
        self._file.close()


def _whole_lines(path: Path, size: int | None = None) -> bytes:
    content = path.read_bytes()[:size] if path.exists() else b""
    return content[: content.rfind(b"\n") + 1]


def _is_0d(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0


def _as_cell(value: Any) -> Any:
    return spreadsheet_cell(value if value is None or np.isscalar(value) else value.item())
