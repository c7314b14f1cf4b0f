"""What to call each group of runs: its algorithm, and the settings that tell it from the others."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rlframe.config.algo import Linear
from rlframe.config.nested import is_under
from rlframe.config.roles import Role
from rlframe.config.schema import keys_with
from rlframe.text import format_setting

# Where these differ, two algorithms did not face the same task. The last two stand for a run's inputs.
_TASK_KEYS = (*keys_with(Role.DEFINES_TASK), "code", "env_set")
_EXTENDED = "extended_from"
_MOST_IN_A_LEGEND = 3

Texts = dict[str, str]


class Label(NamedTuple):
    full: str
    short: str
    """For a legend: with many settings, only as many as make it unique."""
    method: str = ""
    """The part that names the same thing on another env."""
    task: str = ""
    """The env, and the rest."""


def label_all(settings: Sequence[dict[str, Any]]) -> list[Label]:
    """Names each group by the settings that tell it apart. Each has dotted keys, `preset` among them."""
    everyone = list(map(as_texts, settings))
    labels: dict[int, Label] = {}
    for on_env in _split(everyone, "env.id"):
        of_the_task = [key for key in _differing(on_env) if is_under(key, *_TASK_KEYS)]
        always = of_the_task + sorted({key for each in on_env for key in each if key.startswith("held_out.")})
        for rivals in _split(on_env, "algo.name"):
            apart = [key for key in _differing(rivals) if key not in (*always, "preset", _EXTENDED)]
            others = telling = [*apart, _EXTENDED]
            if len(apart) > _MOST_IN_A_LEGEND:
                telling = [*_enough_to_tell(rivals, always, ["name", "preset", *apart]), _EXTENDED]
            more = " …" if set(others) - set(telling) else ""
            budgets = {own[_EXTENDED] for own in rivals if _EXTENDED in own}
            for own in rivals:
                full, short = (_text(own, "algo.name", keys + always) for keys in (others, telling))
                # Another env may have had another budget, and that alone makes no other method.
                method = _text(own, "algo.name", others if len(budgets) > 1 else apart)
                method += " extended" * (_EXTENDED in own and len(budgets) == 1)
                labels[id(own)] = Label(full, short + more, method, _text(own, "env.id", always))
    return [labels[id(own)] for own in everyone]


def _split(groups: Sequence[Texts], key: str) -> list[list[Texts]]:
    values = dict.fromkeys(group[key] for group in groups)
    return [[group for group in groups if group[key] == value] for value in values]


def as_texts(settings: dict[str, Any]) -> Texts:
    """With a linear schedule as one setting."""
    values = dict(settings)
    for key in [key.removesuffix(".schedule") for key in settings if key.endswith(".schedule")]:
        if key.startswith("algo.") and settings[f"{key}.schedule"] == "linear":
            _, start, end, until = (values.pop(f"{key}.{part}", None) for part in Linear.model_fields)
            values[key] = f"lin_{start}" + bool(end) * f"_to_{end}" + (until != 1) * f"_by_{until}"
    return {key: format_setting(value, digits=15) for key, value in values.items()}


def _differing(groups: Sequence[Texts]) -> list[str]:
    keys = sorted({key for group in groups for key in group})
    return [key for key in keys if _count_kinds(groups, [key]) > 1]


def _enough_to_tell(groups: Sequence[Texts], shown: list[str], candidates: list[str]) -> list[str]:
    chosen: list[str] = []
    for key in candidates:
        if _count_kinds(groups, [*shown, *chosen, key]) > _count_kinds(groups, [*shown, *chosen]):
            chosen.append(key)
    return chosen


def _count_kinds(groups: Sequence[Texts], keys: list[str]) -> int:
    return len({tuple(map(group.get, keys)) for group in groups})


def _text(own: Texts, first: str, keys: Iterable[str]) -> str:
    return " ".join([own[first], *(f"{k.removeprefix('algo.')}={own[k]}" for k in keys if k in own)])
