"""Overrides as users type them, rewritten into Hydra's grammar."""

import os

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rlframe.config.nested import is_under
from rlframe.errors import UsageError

# These take any key, since the code that receives them checks the names.
_OPEN_SECTIONS = (
    "env.kwargs",
    "env.eval_kwargs",
    "algo.policy_kwargs",
    "algo.replay_buffer_kwargs",
    "algo.rollout_buffer_kwargs",
    "buffer.kwargs",
)
_TEXT_KEYS = ("name", "output_dir", "env.id")
_SOURCE_KEYS = ("buffer.prefill", "continue_from", "init_from")


def quote(text: str) -> str:
    """`text` as an override's value that Hydra takes literally."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def normalize_override(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals:
        return override
    if is_under(key.lstrip("+"), "hydra.run.dir", "hydra.job.chdir"):
        raise UsageError(f"{key}: rlframe names run folders after their settings. Set output_dir instead.")
    if is_under(key.lstrip("+"), *_OPEN_SECTIONS):
        return f"++{key.lstrip('+')}={value}"
    if key in _TEXT_KEYS and not _hydra_reads_as_typed(override, value):
        return f"{key}={quote(value)}"
    if key.lstrip("+") in _SOURCE_KEYS:
        return f"{key}={_source_paths(override, value)}"
    return override


def _source_paths(override: str, value: str) -> str:
    """One path, a [list] of them, or a sweep's a,b."""
    if value != "null" and os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111  (never raise)
        return quote(value)
    if _hydra_reads_as_typed(override, value):
        return value
    is_list = value.startswith("[") and value.endswith("]")
    paths = [path.strip().strip("'\"") for path in (value[1:-1] if is_list else value).split(",")]
    quoted = ",".join(path if path == "null" else quote(path) for path in paths)
    return f"[{quoted}]" if is_list else quoted


def _hydra_reads_as_typed(override: str, value: str) -> bool:
    """Hydra rejects accents, brackets and `=` in bare text, and reads 1.10 as 1.1."""
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return parsed.is_sweep_override() or value == "null" or isinstance(parsed.value(), str | list)
