"""progress.csv and the monitor file. Each reopens at a saved position, and drops what came after it."""

import csv
import io
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

from rlframe.runs import store
from rlframe.text import spreadsheet_cell


class ProgressCsv(KVWriter):
    """SB3's own writer empties the file on opening, and rewrites it in place for a new column."""

    def __init__(self, path: Path, position: dict[str, Any] | None) -> None:
        self._path, self._rows, self._size = path, 0, 0
        self._columns: list[str] = list(position["columns"]) if position else []
        self._rewrite(position["rows"] if position else 0)

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        values = filter_excluded_keys(key_values, key_excluded, "csv")
        row = {key: value for key, value in values.items() if np.isscalar(value) or _is_0d(value)}
        if new_columns := sorted(row.keys() - self._columns):
            self._columns += new_columns
            self._rewrite(self._rows)
        line = _as_lines([[_as_cell(row.get(column)) for column in self._columns]])
        store.write_at(self._path, self._size, line)
        self._rows, self._size = self._rows + 1, self._size + len(line)

    def position(self) -> dict[str, Any]:
        store.fsync(self._path)
        return {"columns": list(self._columns), "rows": self._rows}

    def close(self) -> None:
        """No file is kept open."""

    def _rewrite(self, rows_to_keep: int) -> None:
        """Columns are only ever appended, so old rows are padded or cut on the right."""
        width = len(self._columns)
        rows = list(csv.reader(io.StringIO(_whole_lines(self._path).decode(errors="replace"), newline="")))
        kept = [(row + [""] * width)[:width] for row in rows[1 : rows_to_keep + 1]]
        content = _as_lines([self._columns, *kept] if width else [])
        store.write_atomically(self._path, content)
        self._rows, self._size = len(kept), len(content)


class MonitorCsv:
    """Episodes in the format of SB3's Monitor, which `load_results` reads."""

    def __init__(self, path: Path, size: int | None, env_id: str) -> None:
        kept = _whole_lines(path, size) if size else b""
        header = f"#{json.dumps({'t_start': time.time(), 'env_id': env_id})}\nr,l,t\n".encode()
        content = kept if kept.count(b"\n") >= 2 else header
        store.write_atomically(path, content)
        self._path, self._size, self._pending = path, len(content), bytearray()

    def write(self, episode: dict[str, Any]) -> None:
        self._pending += f"{episode['r']},{episode['l']},{episode['t']}\n".encode()

    def flush(self) -> None:
        if self._pending:
            store.write_at(self._path, self._size, bytes(self._pending))
            self._size += len(self._pending)
            self._pending.clear()

    def position(self) -> int:
        self.flush()
        store.fsync(self._path)
        return self._size


def _as_lines(rows: list[list[Any]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def _whole_lines(path: Path, size: int | None = None) -> bytes:
    content = (store.read_if_there(path) or b"")[:size]
    return content[: content.rfind(b"\n") + 1]


def _is_0d(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0


def _as_cell(value: Any) -> Any:
    return spreadsheet_cell(value if value is None or np.isscalar(value) else value.item())
