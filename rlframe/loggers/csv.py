"""progress.csv and the monitor file. Each reopens at a saved position, and drops what came after it."""

import csv
import io
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

from rlframe.runs import store
from rlframe.text import csv_rows, printable, spreadsheet_cell

_MONITOR_COLUMNS = b"r,l,t\n"


class ProgressCsv(KVWriter):
    """Writes progress.csv. SB3's writer would empty the file on a resume, and is not safe against a kill."""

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
        """Where to reopen the file on a resume from the checkpoint that is being saved."""
        store.fsync_before_commit(self._path)
        return {"columns": list(self._columns), "rows": self._rows}

    def close(self) -> None:
        """No file is kept open."""

    def _rewrite(self, rows_to_keep: int) -> None:
        """Columns are only ever appended, so old rows are padded or cut on the right."""
        width = len(self._columns)
        rows = csv_rows(_whole_lines(self._path))
        kept = [(row + [""] * width)[:width] for row in rows[1 : rows_to_keep + 1]]
        content = _as_lines([list(map(spreadsheet_cell, self._columns)), *kept] if width else [])
        store.write_atomically(self._path, content)
        self._rows, self._size = len(kept), len(content)


class MonitorCsv:
    """Writes episodes in the format of SB3's Monitor, which SB3's `load_results` reads.

    New columns are appended to the header, and old rows stay short. A position is a byte offset that does not
    count the names of those columns, so it stays valid when more are added.
    """

    def __init__(self, path: Path, position: int | None, env_id: str) -> None:
        title, names, rows = [*_whole_lines(path).split(b"\n", 2), b"", b""][:3]
        self._path, self._pending, self._extras = path, bytearray(), []
        if position and names:
            self._title, self._extras = title + b"\n", csv_rows(names)[0][3:]
            rows = rows[: max(0, position - len(self._title) - len(_MONITOR_COLUMNS))]
            self._rewrite(rows[: rows.rfind(b"\n") + 1])
        else:
            self._title = f"#{json.dumps({'t_start': time.time(), 'env_id': env_id})}\n".encode()
            self._rewrite(b"")

    def write(self, episode: dict[str, Any]) -> None:
        line = f"{episode['r']},{episode['l']},{episode['t']}"
        if len(episode) > 3:
            cells = {
                _monitor_cell(key): value for key, value in episode.items() if key not in ("r", "l", "t")
            }
            if new := [name for name in cells if name not in self._extras]:
                self._extras += new
                self._rewrite(self._rows())
            csv.writer(text := io.StringIO()).writerow(
                ["", *(_monitor_cell(cells.get(name)) for name in self._extras)]
            )
            line += text.getvalue().removesuffix("\r\n")
        self._pending += f"{line}\n".encode(errors="replace")

    def flush(self) -> None:
        if self._pending:
            store.write_at(self._path, self._header_size + self._size, bytes(self._pending))
            self._size += len(self._pending)
            self._pending.clear()

    def position(self) -> int:
        self.flush()
        store.fsync_before_commit(self._path)
        return len(self._title) + len(_MONITOR_COLUMNS) + self._size

    def read(self) -> list[dict[str, Any]]:
        """The return, length and time of each episode that has been flushed."""
        episodes = []
        for row in self._rows().splitlines():
            with suppress(ValueError):
                score, length, seconds, *_ = row.split(b",", 3)
                episodes.append({"r": float(score), "l": int(length), "t": float(seconds)})
        return episodes

    def _rows(self) -> bytes:
        return _whole_lines(self._path)[self._header_size :][: self._size]

    def _rewrite(self, rows: bytes) -> None:
        header = self._title + _as_lines([["r", "l", "t", *self._extras]]).replace(b"\r\n", b"\n")
        store.write_atomically(self._path, header + rows)
        self._header_size, self._size = len(header), len(rows)


def _monitor_cell(value: Any) -> Any:
    """A value as one line of text or a number. None and NaN become an empty cell."""
    if value is None or np.isscalar(value) or _is_0d(value):
        value = value.item() if hasattr(value, "item") else value
        if not isinstance(value, str):
            return None if value != value else value
    return spreadsheet_cell(printable(str(value)))


def _as_lines(rows: list[list[Any]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def _whole_lines(path: Path) -> bytes:
    content = store.read_if_there(path) or b""
    return content[: content.rfind(b"\n") + 1]


def _is_0d(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0


def _as_cell(value: Any) -> Any:
    return spreadsheet_cell(value if value is None or np.isscalar(value) else value.item())
