"""Reading the stored settings of many runs for display, without validating them.

Runs share most of their lines, so each distinct entry is parsed once rather than once in each file.
"""

import re
from functools import lru_cache
from typing import Any

import yaml

from rlframe.config.nested import flatten
from rlframe.runs.folder import RunFolder

_ENTRY_START = re.compile(r"^(?=[^\s#-])", re.MULTILINE)
_SECTION_START = re.compile(r"(\w+):\n(?=  \w+:\s)")


def skim_settings(folder: RunFolder) -> dict[str, Any] | None:
    """By dotted key, or None if config.yaml cannot be read."""
    try:
        text = folder.config_file.read_text(encoding="utf-8")
        try:
            return _mapping(text, "") or None
        except (yaml.YAMLError, AttributeError):  # entries that refer to each other
            return flatten(yaml.load(text, yaml.CSafeLoader))
    except (OSError, ValueError, yaml.YAMLError, AttributeError):
        return None


def _mapping(text: str, prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for entry in _ENTRY_START.split(text):
        values |= _entry(entry, prefix)
    return values


@lru_cache(maxsize=10_000)
def _entry(text: str, prefix: str) -> dict[str, Any]:
    if section := _SECTION_START.match(text):
        return _mapping(text[section.end() - 1 :].replace("\n  ", "\n")[1:], f"{prefix}{section[1]}.")
    return flatten(yaml.load(text, yaml.CSafeLoader) or {}, prefix)
