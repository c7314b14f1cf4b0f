"""Finding the files that source code names, for the reads that no audit event shows.

A path is often put together from parts, as in `ROOT / "assets" / "arm.xml"`. So each string is tried below
every folder that the other strings lead to. That may find a file too many, which at worst starts a new run.
"""

import glob
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

MODELS = (".xml", ".mjcf", ".urdf", ".sdf", ".sumocfg")
"""Simulators' models, which may name further files."""
READ_NATIVELY = (*MODELS, ".h5", ".hdf5", ".nc", ".parquet", ".onnx", ".fmu")
"""Formats that native libraries read."""

_FILE_NAME = re.compile(r"[^\s]*[^\s./]\.[A-Za-z]\w*")
_XML_VALUE = re.compile(r"""=\s*["']([^"'<>]+)["']""")
_MAX_PARTS = 4


def is_file_name(text: str) -> bool:
    return len(text) < 256 and "\0" not in text and bool(_FILE_NAME.fullmatch(text))


def files_named(names: Iterable[str], texts: Iterable[str], bases: Iterable[Path]) -> list[str]:
    """The files that `names` lead to from `bases`, or from the folders below those that `texts` lead to."""
    names = [name for name in names if is_file_name(name)]
    if not names:
        return []
    folders = _folders_named(texts, bases)
    # A name with a leading slash may be absolute, or the end of an f-string.
    paths = {*filter(os.path.isabs, names), *(f"{folder}/{name}" for folder in folders for name in names)}
    matches = (match for path in paths for match in (glob.glob(path) if "*" in path else [path]))  # noqa: PTH207
    return sorted({os.path.normpath(path) for path in matches if os.path.isfile(path)})  # noqa: PTH113


def files_of_model(file: Path) -> list[str]:
    """The files that a simulator's model names, such as its includes and meshes."""
    with suppress(OSError):
        values = _XML_VALUE.findall(file.read_text(errors="replace"))
        texts = {part for value in values for part in value.split(",")}
        return files_named(texts, texts, [file.parent])
    return []


def _folders_named(texts: Iterable[str], bases: Iterable[Path]) -> Collection[str]:
    parts = {text for text in texts if len(text) < 256 and text.strip("/") and len(text.split()) == 1}
    found = {*map(str, bases), *(part for part in parts if part[0] == "/" and os.path.isdir(part))}  # noqa: PTH112
    newest = set(found)
    for _ in range(_MAX_PARTS):
        paths = (os.path.normpath(f"{folder}/{part}") for folder in newest for part in parts - {".."})
        newest = set(filter(os.path.isdir, paths)) - found
        found |= newest
    return found
