"""Keeping the text of environment variables, which is often a password or a token, out of a run's files.

Settings never hold such text. They hold a placeholder, `${secret:NAME@DIGEST}`, which is safe to write
anywhere and tells one value from another. `reveal` puts the text back just before an env, a model or a
callback is built. `conceal` goes the other way, for messages and tracebacks that quote the text.
"""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from rlframe.config.nested import map_text
from rlframe.errors import UsageError

PLACEHOLDER = re.compile(r"\$\{secret:([^@}]+)@([0-9a-f]{12})\}")

# Shorter text turns up in other words by chance, so it is replaced only where it is a word of its own.
DISTINCTIVE_LENGTH = 8
_SHORTEST_IN_MESSAGES = 4

_known: dict[str, str] = {}
"""The text behind each placeholder that this process has made or revealed."""
_of_this_run: set[str] = set()
_public_paths: set[str] = set()


def is_secret(value: str) -> bool:
    """Anything but a number or a switch."""
    with suppress(ValueError):
        float(value)
        return False
    return value.strip().lower() not in ("", "true", "false", "null", "none")


def placeholder(name: str, text: str) -> str:
    """Also remembers the text, so that `conceal` finds it in messages from now on."""
    made = f"${{secret:{name}@{digest(text)}}}"
    _known[made] = text
    return made


def remember(variables: Mapping[str, Any]) -> None:
    """For variables that a run's env may read directly, and then quote in an error."""
    for name, value in variables.items():
        if is_secret(str(value)):
            placeholder(name, str(value))


def forget(placeholders: Iterable[str]) -> None:
    for made in placeholders:
        _known.pop(made, None)


def mark_public(path: str) -> None:
    """Messages may show this path whole, even if a part of it came from a variable such as $SCRATCH."""
    _public_paths.add(path)


def reveal(values: Any) -> Any:
    """A copy of a text, or of nested dicts and lists, with each placeholder replaced by its text."""
    if "${secret:" not in repr(values):
        return values
    return map_text(values, lambda text: PLACEHOLDER.sub(_text_behind, text))


def conceal(message: str) -> str:
    """`message` with a placeholder for each secret that this process knows."""
    spellings = {
        spelling: made
        for made, text in _known.items()
        if len(text) >= _SHORTEST_IN_MESSAGES and not any(text in path for path in _public_paths)
        for spelling in (text, repr(text)[1:-1])
    }
    return replace_texts(message, spellings)


def conceal_override(override: str) -> str:
    """As `conceal`, for a word of the command line, where hydra.job.env_set gives text of any length."""
    key, equals, value = override.partition("=")
    if "hydra.job.env_set" not in key or not any(is_secret(part.strip("'\"")) for part in value.split(",")):
        return conceal(override)
    name, text = key.rpartition(".")[2], value.strip("'\"")
    return f"{key}{equals}${{secret:{name}@{digest(text)}}}"


def as_references(text: str, variables: Mapping[str, str]) -> str:
    """`text` with ${oc.env:NAME} in place of the value of each of these variables."""
    references = {value: f"${{oc.env:{name}}}" for name, value in variables.items() if is_secret(value)}
    return replace_texts(text, references)


def begin_run(settings: Any) -> None:
    """Notes the placeholders in these values as those of the run that this process is about to train."""
    _of_this_run.clear()
    _of_this_run.update(match[0] for match in PLACEHOLDER.finditer(repr(settings)))


def conceal_for_resume(text: str) -> str:
    """As `conceal`, with only the secrets in this run's settings, which a resume is sure to have again."""
    if not _of_this_run:
        return text
    held = {_known[made]: made for made in _of_this_run if made in _known and _known[made] in text}
    return replace_texts(text, held)


def replace_texts(message: str, placeholders: Mapping[str, str], whole_words: bool = True) -> str:
    """In one pass and longest first, so that no placeholder is replaced in its turn."""
    if not placeholders:
        return message
    patterns = [
        rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
        if whole_words and len(text) < DISTINCTIVE_LENGTH
        else re.escape(text)
        for text in sorted(placeholders, key=len, reverse=True)
    ]
    pattern = "|".join([PLACEHOLDER.pattern, *patterns])
    return re.sub(pattern, lambda match: placeholders.get(match[0], match[0]), message)


def texts_in(value: str) -> list[str]:
    """A variable's value, and the texts in the list or dict that ${oc.decode:...} would make of it."""
    texts = [value]
    if value.lstrip().startswith(("[", "{", "'", '"')):
        with suppress(yaml.YAMLError):
            map_text(yaml.safe_load(re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", value)), texts.append)
    return list(filter(is_secret, texts))


def has_secrets(values: Collection[Any]) -> bool:
    return any(is_secret(str(value)) for value in values)


@contextmanager
def recording_variables() -> Iterator[dict[str, str]]:
    """Yields a dict that collects every variable that ${oc.env:...} reads meanwhile."""
    read: dict[str, str] = {}

    def env(name: str, *default: Any) -> str | None:
        if name in os.environ:
            read[name] = os.environ[name]
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        yield read
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


class ConcealingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return conceal(super().format(record))


def _text_behind(match: re.Match[str]) -> str:
    made, name = match[0], match[1]
    if made not in _known:
        for text in texts_in(os.environ.get(name, "")):
            if digest(text) == match[2]:
                _known[made] = text
    if made not in _known:
        problem = "has another value now" if name in os.environ else "is not set"
        raise UsageError(
            f"This run's settings read the environment variable {name}, which {problem}. "
            f"A run does not store such text: set {name} to the value that it was started with."
        )
    return _known[made]


@cache
def digest(text: str) -> str:
    """scrypt is slow on purpose, which makes it costly to guess a password from its digest."""
    return hashlib.scrypt(os.fsencode(text), salt=b"rlframe", n=2**14, r=8, p=1, dklen=6).hex()


# A stored config.yaml can serve as a Hydra config, and its placeholders then stay as they are.
OmegaConf.register_new_resolver("secret", lambda argument: f"${{secret:{argument}}}", replace=True)
