"""Overrides as users type them, rewritten into Hydra's grammar."""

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


def quote(text: str) -> str:
    """`text` as an override's value that Hydra takes literally."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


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
    return override


def _hydra_reads_as_typed(override: str, value: str) -> bool:
    """Hydra rejects accents, brackets and `=` in bare text, and reads 1.10 as 1.1."""
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return parsed.is_sweep_override() or value == "null" or isinstance(parsed.value(), str | list)
