"""Finding the settings whose text came from an environment variable, and putting placeholders there."""

from collections.abc import Iterator, Mapping
from typing import Any

from rlframe.config import secrets
from rlframe.config.nested import map_text, select
from rlframe.config.schema import Settings
from rlframe.errors import UsageError

Key = tuple[str, ...]

# These say where the run's folder is, which is no secret from someone who can read the folder.
_PUBLIC = ("output_dir", "hydra_paths")


def find_secrets(
    written: dict[str, Any], resolved: dict[str, Any], read: Mapping[str, str], env_set: Mapping[str, str]
) -> dict[Key, dict[str, str]]:
    """For each setting that holds a variable's text, the name of the variable behind each such text.

    `written` is the config before its interpolations were `resolved`, and `read` has the variables that
    they read. A setting that repeats the text of an `env_set` variable gives it away just the same.
    """
    if not (read or env_set):
        return {}
    from_env_set = {text: name for name, value in env_set.items() for text in secrets.texts_in(str(value))}
    copied = select(written, "hydra.job.env_copy", [])  # Hydra puts these in env_set too
    from_read = {text: name for name, value in read.items() for text in secrets.texts_in(value)}
    found = {}
    for key, as_written, value in _leaves(written, resolved):
        candidates = {
            text: name
            for text, name in from_env_set.items()
            if "env_set" in as_written or (len(text) >= secrets.DISTINCTIVE_LENGTH and name not in copied)
        }
        if "${" in as_written.replace("${tuned:", ""):
            candidates |= from_read
        texts: list[str] = []
        map_text(value, texts.append)
        held = {text: name for text, name in candidates.items() if any(text in each for each in texts)}
        if held and key[0] not in _PUBLIC:
            found[key] = held
    return found


def concealed(settings: Settings, found: Mapping[Key, Mapping[str, str]]) -> Settings:
    """A setting that takes only a few fixed words, such as `device`, holds no secret and stays as it is."""
    for key, names in found.items():
        placeholders = {text: secrets.placeholder(name, text) for text, name in names.items()}
        try:
            settings = Settings.from_dict(_replaced_under(settings.to_dict(), key, placeholders))
        except UsageError:
            secrets.forget(placeholders.values())
    return settings


def revealed(settings: Settings) -> Settings:
    """For building an env or a model. Nothing that is written to disk may come from the result."""
    values = settings.to_dict()
    plain = secrets.reveal(values)
    return settings if plain is values else Settings.from_dict(plain)


def _leaves(written: Any, resolved: Any, key: Key = ()) -> Iterator[tuple[Key, str, Any]]:
    if isinstance(written, dict) and isinstance(resolved, dict):
        for name, value in resolved.items():
            yield from _leaves(written.get(name), value, (*key, name))
    else:
        yield key, str(written), resolved


def _replaced_under(values: Any, key: Key, placeholders: Mapping[str, str]) -> Any:
    if key and isinstance(values, dict):
        if key[0] not in values:
            return values
        return values | {key[0]: _replaced_under(values[key[0]], key[1:], placeholders)}
    return map_text(values, lambda text: secrets.replace_texts(text, placeholders, whole_words=False))
