"""Carries the files of the user's own Monitors and VecMonitors through a resume.

A Monitor empties its file when it is built, as it is again on a resume. So each snapshot holds the file.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from rlframe.envs.wrappers import with_held_envs


def read_monitor_files(layers: Iterable[Any]) -> dict[str, bytes]:
    """The contents of the files that these envs and wrappers write, by path."""
    contents = {}
    for file in _open_files(layers):
        with suppress(OSError):  # the user may have removed it
            contents[file.name] = Path(file.name).read_bytes()
    return contents


def restore_monitor_files(layers: Iterable[Any], contents: Mapping[str, bytes]) -> None:
    for file in _open_files(layers):
        if file.name in contents:
            file.seek(0)
            file.truncate()
            file.buffer.write(contents[file.name])
            file.flush()


def _open_files(layers: Iterable[Any]) -> Iterator[TextIO]:
    """Leaves out the null device, and files that are only appended to, since other runs may share those."""
    for layer in with_held_envs(layers):
        file: Any = getattr(getattr(layer, "__dict__", {}).get("results_writer"), "file_handler", None)
        if getattr(file, "mode", "").startswith("w") and not file.closed and Path(file.name).is_file():
            yield file
