"""Keeping the text of environment variables, which is often a password or a token, out of a run's files.

Settings never hold such text. They hold a placeholder, `${secret:NAME@DIGEST}`, which is safe to write
anywhere and tells one value from another. `reveal` puts the text back just before an env, a model or a
callback is built. `conceal` does the reverse, for messages and tracebacks that quote the text.
"""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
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
_OWN_WORDS = ("train", "eval", "best", "final")  # messages need these, even after SPLIT=train
_CREDENTIAL_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_WORKER_VARIABLE = "RLFRAME_PLACEHOLDERS"

_known: dict[str, str] = {}
"""The text behind each placeholder that this process has made or revealed."""
_run_placeholders: set[str] = set()
_public_paths: set[str] = set()


def is_secret(value: str) -> bool:
    """Whether a variable's value is treated as a secret. Only numbers, booleans and null are not."""
    with suppress(ValueError):
        float(value)
        return False
    return value.strip().lower() not in ("", "true", "false", "null", "none")


def placeholder(name: str, text: str) -> str:
    """Makes the placeholder for a variable's text, and remembers the text for `conceal` and `reveal`."""
    marker = f"${{secret:{name}@{digest(text)}}}"
    _known[marker] = text
    return marker


def remember(variables: Mapping[str, Any]) -> None:
    """Lets `conceal` find these variables' values, which an env may read itself and quote in an error."""
    for name, value in variables.items():
        if is_secret(str(value)):
            placeholder(name, str(value))


def credentials() -> dict[str, str]:
    """The environment variables whose names suggest a password or a token, as {value: name}."""
    return {
        value: name
        for name, value in os.environ.items()
        if _CREDENTIAL_NAME.search(name) and len(value) >= DISTINCTIVE_LENGTH and is_secret(value)
    }


def forget(placeholders: Iterable[str]) -> None:
    for marker in placeholders:
        _known.pop(marker, None)


def mark_public(path: str) -> None:
    """Lets messages show this path whole, even if a part of it came from a variable such as $SCRATCH."""
    _public_paths.add(path)


def reveal(values: Any) -> Any:
    """A copy of a text, or of nested dicts and lists, with each placeholder replaced by its text."""
    if "${secret:" not in repr(values):
        return values
    return map_text(values, lambda text: PLACEHOLDER.sub(_text_of, text))


def conceal(message: str) -> str:
    """Replaces each secret that this process knows with its placeholder."""
    spellings = {spelling: marker for marker, text in _to_conceal() for spelling in (text, repr(text)[1:-1])}
    return replace_texts(message, spellings)


def conceal_path(name: str, project: Path) -> str:
    """Like `conceal`, for a path that may have been normalised or made relative to `project`."""
    full = Path(os.path.normpath(project / name))
    for marker, text in _to_conceal():
        folder = Path(os.path.normpath(project / text))
        if "/" in text and full.is_relative_to(folder) and not project.is_relative_to(folder):
            return conceal(str(marker / full.relative_to(folder)))
    return conceal(name)


def _to_conceal() -> Iterator[tuple[str, str]]:
    for marker, text in _known.items():
        is_public = text in _OWN_WORDS or any(text in path for path in _public_paths)
        if len(text) >= _SHORTEST_IN_MESSAGES and not is_public:
            yield marker, text


def conceal_override(override: str) -> str:
    """Like `conceal`, for a command-line word. The value of a hydra.job.env_set override is hidden whole."""
    key, equals, value = override.partition("=")
    if "hydra.job.env_set" not in key or not any(is_secret(part.strip("'\"")) for part in value.split(",")):
        return conceal(override)
    name, text = key.rpartition(".")[2], value.strip("'\"")
    return f"{key}{equals}${{secret:{name}@{digest(text)}}}"


def as_references(text: str, variables: Mapping[str, str]) -> str:
    """Replaces the value of each of these variables with ${oc.env:NAME}."""
    references = {value: f"${{oc.env:{name}}}" for name, value in variables.items() if is_secret(value)}
    return replace_texts(text, references)


def begin_run(settings: Any) -> None:
    """Notes the placeholders in `settings` as those of the run that this process is about to work on."""
    _run_placeholders.clear()
    _run_placeholders.update(match[0] for match in PLACEHOLDER.finditer(repr(settings)))


def variables_for_a_worker() -> dict[str, str]:
    """The environment variables with which `begin_worker` learns the run's placeholders."""
    return {_WORKER_VARIABLE: " ".join(sorted(_run_placeholders))}


def begin_worker() -> None:
    """Lets an env worker conceal the run's secrets in its snapshots, as the trainer does."""
    begin_run(os.environ.pop(_WORKER_VARIABLE, ""))
    for marker in _run_placeholders:
        with suppress(UsageError):  # building the env reports a variable that it needs
            reveal(marker)


def conceal_for_resume(text: str) -> str:
    """Like `conceal`, for checkpoints. Hides only the run's own secrets, which a resume is sure to have."""
    if not _run_placeholders:
        return text
    known = _run_placeholders & _known.keys()
    return replace_texts(text, {_known[marker]: marker for marker in known if _known[marker] in text})


def replace_texts(message: str, placeholders: Mapping[str, str], whole_words: bool = True) -> str:
    """Replaces each key of `placeholders` with its value, in one pass and longest first.

    Existing placeholders are left alone. With `whole_words`, a short text is not replaced inside a longer
    word.
    """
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
    """The secrets in a variable: its whole value, and any strings that ${oc.decode:...} would find in it."""
    texts = [value]
    if value.lstrip().startswith(("[", "{", "'", '"')):
        with suppress(yaml.YAMLError):
            map_text(yaml.safe_load(re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", value)), texts.append)
    return list(filter(is_secret, texts))


def has_secrets(values: Collection[Any]) -> bool:
    return any(is_secret(str(value)) for value in values)


@contextmanager
def recording_variables() -> Iterator[dict[str, str]]:
    """Yields a dict that collects every variable that ${oc.env:...} reads inside the block."""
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


def _text_of(match: re.Match[str]) -> str:
    """The text behind a placeholder. It is looked up in the environment if this process has not seen it."""
    marker, name = match[0], match[1]
    if marker not in _known:
        for text in texts_in(os.environ.get(name, "")):
            if digest(text) == match[2]:
                _known[marker] = text
    if marker not in _known:
        problem = "has another value now" if name in os.environ else "is not set"
        raise UsageError(
            f"This run's settings read the environment variable {name}, which {problem}. "
            f"A run does not store such text: set {name} to the value that it was started with."
        )
    return _known[marker]


@cache
def digest(text: str) -> str:
    """A short scrypt hash. scrypt is slow on purpose, which makes it costly to guess a password from it."""
    return hashlib.scrypt(os.fsencode(text), salt=b"rlframe", n=2**14, r=8, p=1, dklen=6).hex()


# A stored config.yaml can serve as a Hydra config, and its placeholders then stay as they are.
OmegaConf.register_new_resolver("secret", lambda argument: f"${{secret:{argument}}}", replace=True)
