"""Groups of runs that differ only in their seed: what each run scored, and what to call each group."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rlframe.config.algo import Linear
from rlframe.config.nested import flatten, is_under
from rlframe.config.schema import EvalSettings, Settings
from rlframe.results.curves import UNREADABLE, Curve, Lineage
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import run_id
from rlframe.runs.store import read_manifest
from rlframe.runs.survey import RunInfo
from rlframe.text import format_setting

HELD_OUT = "held_out.json"

Score = Literal["last", "held-out"]
_NO_SCORE = {"last": "no episode has ended", "held-out": "no score for its model; run `eval --save`"}

# Where these differ, two algorithms did not face the same task.
_OF_THE_TASK = (
    *("env.kwargs", "env.eval_kwargs", "env.wrappers", "env.vec_wrappers", "env.atari"),
    "callbacks.eval.deterministic",
)
_MOST_IN_A_LEGEND = 3

Texts = dict[str, str]


class Label(NamedTuple):
    full: str
    short: str
    """For a legend: with many settings, only as many as make it unique."""


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    id: str
    seed: int
    state: str
    exact: bool
    curve: Curve | None
    score: float | None
    left_out_because: str | None


@dataclass(eq=False)
class Group:
    settings: dict[str, Any]
    preset: str
    label: Label = field(init=False)
    runs: list[Run] = field(default_factory=list)

    @property
    def env_id(self) -> str:
        return str(self.settings["env.id"])

    @property
    def counted(self) -> list[Run]:
        return [run for run in self.runs if not run.left_out_because]

    @property
    def curves(self) -> list[Curve]:
        return [run.curve for run in self.counted if run.curve]


def gather(infos: Sequence[RunInfo], score: Score, exact_only: bool) -> tuple[list[Group], list[str]]:
    """The groups, and a line for each folder that could not be read."""
    groups: dict[str, Group] = {}
    unreadable, lineage = [], Lineage(infos)
    for info in sorted(infos, key=lambda info: info.state != "finished"):
        folder = info.folder
        try:
            stored = folder.read_settings()
            curve = lineage.curve(folder, stored)
            held_out = _read_held_out(folder) if score == "held-out" else None
            settings = lineage.settings(stored) | _scoring_choices(stored, held_out)
        except UNREADABLE as error:
            unreadable.append(f"{folder}: {error}")
            continue
        group = groups.setdefault(json.dumps(settings, sort_keys=True), Group(settings, stored.preset))
        if score == "held-out":
            value = held_out["mean_return"] if held_out else None
        else:
            value = float(curve.returns[-1]) if curve else None
        identity, exact = run_id(stored), info.status is None or info.status.exact
        reasons = {
            "set aside by restart=true": folder.is_set_aside,
            info.state: info.state != "finished",
            "a second copy of this run": any(run.id == identity for run in group.counted),
            "inexact": exact_only and not exact,
            _NO_SCORE[score]: value is None,
            "scored differently from the others": curve
            and any(c.source != curve.source for c in group.curves),
        }
        reason = next((reason for reason, applies in reasons.items() if applies), None)
        group.runs.append(Run(folder, identity, stored.seed, info.state, exact, curve, value, reason))
    ordered = sorted(groups.values(), key=_order)
    labels = label_all([group.settings | {"preset": group.preset} for group in ordered])
    for group, label in zip(ordered, labels, strict=True):
        group.label = label
    return ordered, unreadable


def _read_held_out(folder: RunFolder) -> dict[str, Any] | None:
    """None too if training or `--promote` has since replaced the model that was scored."""
    file = folder.path / HELD_OUT
    if not file.exists():
        return None
    result = json.loads(file.read_bytes())
    is_stale = result["model"] == "best" and read_manifest(folder.best)["step"] != result["step"]
    return None if is_stale else result | {"mean_return": float(result["mean_return"])}


def _scoring_choices(settings: Settings, held_out: dict[str, Any] | None) -> dict[str, Any]:
    """The unusual ones. They leave a run the same run, and still make its score another measure."""
    choices = flatten(settings.env.eval_kwargs, "env.eval_kwargs.")
    deterministic = (settings.callbacks.eval or EvalSettings()).deterministic
    if not deterministic:
        choices["callbacks.eval.deterministic"] = False
    if held_out is None:
        return choices
    if held_out["model"] != "best" and "candidates" not in held_out:
        choices["held_out.model"] = held_out["model"].rpartition("/")[2]
    if held_out["deterministic"] != deterministic:
        choices["held_out.deterministic"] = held_out["deterministic"]
    changed = {k: v for k, v in held_out["env_kwargs"].items() if v != settings.env.eval_kwargs.get(k)}
    changed.pop("render_mode", None)
    return choices | flatten(changed, "held_out.")


def _order(group: Group) -> tuple[Any, ...]:
    """With n=4 before n=20."""
    values = [
        (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))
        for value in group.settings.values()
    ]
    return group.env_id, group.settings["algo.name"], values


def label_all(settings: Sequence[dict[str, Any]]) -> list[Label]:
    """Names each group by the settings that tell it apart. Each has dotted keys, `preset` among them."""
    everyone = list(map(_as_texts, settings))
    labels: dict[int, Label] = {}
    for on_env in _split(everyone, "env.id"):
        of_the_task = [key for key in _differing(on_env) if is_under(key, *_OF_THE_TASK)]
        always = of_the_task + sorted({key for each in on_env for key in each if key.startswith("held_out.")})
        for rivals in _split(on_env, "algo.name"):
            others = telling = [key for key in _differing(rivals) if key not in (*always, "preset")]
            if len(others) > _MOST_IN_A_LEGEND:
                telling = _enough_to_tell(rivals, always, ["name", "preset", *others])
            more = " …" if set(others) - set(telling) else ""
            for own in rivals:
                labels[id(own)] = Label(_text(own, others + always), _text(own, telling + always) + more)
    return [labels[id(own)] for own in everyone]


def _split(groups: Sequence[Texts], key: str) -> list[list[Texts]]:
    values = dict.fromkeys(group[key] for group in groups)
    return [[group for group in groups if group[key] == value] for value in values]


def _as_texts(settings: dict[str, Any]) -> Texts:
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


def _text(own: Texts, keys: Iterable[str]) -> str:
    return " ".join([own["algo.name"], *(f"{k.removeprefix('algo.')}={own[k]}" for k in keys if k in own)])
