"""Groups of runs that differ only in their seed, and what each run scored."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from rlframe.config.algo import Linear
from rlframe.config.nested import flatten, is_under
from rlframe.config.roles import Role
from rlframe.config.schema import BestModelSettings, EvalSettings, Mode, Settings, keys_with
from rlframe.errors import UsageError, did_you_mean
from rlframe.results.lineage import (
    Lineage,
    code_label,
    differences,
    of_the_task,
    outdated_by,
    settings_from_inputs,
    versions_of,
    why_left_out,
)
from rlframe.results.scores import RETURN, UNREADABLE, Curve, changed_arguments, read_scores
from rlframe.runs.folder import RunFolder
from rlframe.runs.inputs.record import Input, Record
from rlframe.runs.survey import RunInfo
from rlframe.text import format_setting

_MOST_VALUES_SHOWN = 12
_HELD_OUT_NAMES = {RETURN: "mean_return", "mean_reward": "mean_return", "mean_ep_length": "mean_length"}
_HELD_OUT_NAMES["mean_wrapped_reward"] = "mean_wrapped_return"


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


@dataclass(frozen=True)
class Scoring:
    """What a run's score is, and which runs count."""

    metric: str = RETURN
    score: Literal["last", "held-out"] = "last"
    mode: Mode = "max"
    exact_only: bool = False
    any_code: bool = False
    trials: bool = False
    """Whether the trials of tuning studies count."""
    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """By dotted key, the values that a run's setting must be among."""

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1

    @property
    def name(self) -> str:
        return f"{'held-out ' * (self.score == 'held-out')}{self.metric}"

    @property
    def why_no_score(self) -> str:
        if self.score == "held-out":
            return "no score for its model; run `eval --save`"
        return "no episode has ended" if self.metric == RETURN else f"it has not logged {self.metric}"


@dataclass
class ScoredRun:
    folder: RunFolder
    id: str
    seed: int
    state: str
    exact: bool
    curve: Curve | None
    score: float | None
    left_out_because: str | None = None
    is_trial: bool = False
    step: int = 0
    origin: str | None = None
    """The run that it is a fork of."""
    copy_of: str = ""
    """The same for all runs that had the same training."""
    inputs: Record = field(default_factory=Record)
    outdated_by: list[Input] = field(default_factory=list)
    """The code and data in which it differs from the newest run of its group."""
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class Group:
    settings: dict[str, Any]
    preset: str
    label: Label = field(init=False)
    runs: list[ScoredRun] = field(default_factory=list)

    @property
    def env_id(self) -> str:
        return str(self.settings["env.id"])

    @property
    def counted(self) -> list[ScoredRun]:
        return [run for run in self.runs if not run.left_out_because]

    @property
    def inputs(self) -> list[Record]:
        return [run.inputs for run in self.counted]

    @property
    def seeds(self) -> list[list[ScoredRun]]:
        """The counted runs, with the forks of one run together. Only these lists are independent."""
        by_origin = defaultdict(list)
        for run in self.counted:
            by_origin[run.origin or id(run)].append(run)
        return list(by_origin.values())

    @property
    def scores(self) -> np.ndarray:
        """One for each independent seed."""
        return np.array([sum(run.score or 0 for run in forks) / len(forks) for forks in self.seeds])

    @property
    def steps(self) -> tuple[int, int]:
        """The fewest and the most that a counted run trained for. A last rollout may overshoot the budget."""
        steps = [run.step for run in self.counted] or [self.settings["total_timesteps"]]
        return min(steps), max(steps)

    @property
    def source(self) -> str | None:
        return next((run.curve.source for run in self.counted if run.curve), None)


def gather(
    infos: Sequence[RunInfo], scoring: Scoring, trials: Collection[Path] = ()
) -> tuple[list[Group], list[str]]:
    """The groups, and a line for each folder that could not be read. `trials` are those of tuning trials."""
    found, unreadable, lineage = [], [], Lineage(infos)
    for info in sorted(infos, key=lambda info: info.state != "finished"):
        try:
            step = info.status.step if info.status else 0
            saved = read_scores(info.folder, step) if scoring.score == "held-out" else []
            found += [_read(info, lineage, scoring, each) for each in saved] or [
                _read(info, lineage, scoring, None)
            ]
        except UNREADABLE as error:
            unreadable.append(f"{info.folder}: {error}")
    for run, _, _ in found:
        run.is_trial = run.folder.path in trials
    for key, values in scoring.only.items():
        found = _selected(found, key, values)
    found = found if scoring.trials else _without_trials(found)
    kinds = [json.dumps(settings, sort_keys=True) for _, settings, _ in found]
    swept = settings_from_inputs([run.inputs for run, _, _ in found], kinds)
    groups: dict[str, Group] = {}
    for (run, settings, preset), from_inputs in zip(found, swept, strict=True):
        settings |= from_inputs
        groups.setdefault(json.dumps(settings, sort_keys=True), Group(settings, preset)).runs.append(run)
    for group in groups.values():
        _leave_out_misfits(group, scoring)
    if not scoring.any_code:
        _label_other_code(list(groups.values()))
    ordered = sorted(groups.values(), key=_order)
    labels = label_all([group.settings | {"preset": group.preset} for group in ordered])
    for group, label in zip(ordered, labels, strict=True):
        group.label = label
    return ordered, unreadable


def _read(
    info: RunInfo, lineage: Lineage, scoring: Scoring, held_out: dict[str, Any] | None
) -> tuple[ScoredRun, dict[str, Any], str]:
    """Also what it must share with the other runs of its group, and its preset."""
    folder, status = info.folder, info.status
    stored, identity, settings = lineage.read(info)
    curve = lineage.curve(folder, stored, scoring.metric)
    if scoring.score == "held-out":
        score = _held_out_score(held_out, scoring.metric.removeprefix("eval/")) if held_out else None
    else:
        score = curve.values[-1] if curve else None
    settings |= _scoring_choices(stored, scoring.metric, held_out)
    if status and status.extended_from:
        settings["extended_from"] = "+".join(map(str, status.extended_from))
    score = float(score) if isinstance(score, int | float) else None
    run = ScoredRun(folder, identity, stored.seed, info.state, status is None or status.exact, curve, score)
    run.step = status.step if status else 0
    run.origin, run.inputs, run.versions = lineage.origin(stored), folder.read_inputs(), versions_of(info)
    run.copy_of = lineage.id_without_extend(stored, identity)
    return run, settings, stored.preset


def _without_trials(found: list[tuple[ScoredRun, dict[str, Any], str]]) -> list[Any]:
    """Drops the tuning trials, except those whose settings have other seeds: a report names those."""
    trained_afresh = {json.dumps(settings, sort_keys=True) for run, settings, _ in found if not run.is_trial}
    kept = [each for each in found if json.dumps(each[1], sort_keys=True) in trained_afresh]
    if found and not kept:
        raise UsageError(
            "These runs are all trials of a tuning study, whose best score is biased upward. Train the "
            "best settings on other seeds, or report the trials with --trials (in Python, trials=True)."
        )
    return kept


def _selected(
    found: list[tuple[ScoredRun, dict[str, Any], str]], key: str, values: Sequence[Any]
) -> list[Any]:
    key = {"algo": "algo.name", "env": "env.id"}.get(key, key)
    wanted = [
        format_setting(int(each) if isinstance(each, float) and each.is_integer() else each, 15)
        for each in values
    ]
    known = [
        settings | {"seed": run.seed, "extend": "extended_from" in settings} for run, settings, _ in found
    ]
    own = [format_setting(settings.get(key), 15) for settings in known]
    if found and set(own).isdisjoint(wanted):
        keys, have = set().union(*known), ", ".join(sorted(set(own))[:_MOST_VALUES_SHOWN])
        hint = f" They have {have}." if key in keys else did_you_mean(key, keys)
        raise UsageError(f"--only: no run has {key}={','.join(wanted)}.{hint}")
    return [each for each, text in zip(found, own, strict=True) if text in wanted]


def _label_other_code(groups: list[Group]) -> None:
    """Groups on one env that differ in their code or data did not face the same task."""
    by_env = defaultdict(list)
    for group in groups:
        by_env[group.env_id].append(group)
    for on_env in by_env.values():
        records = of_the_task(record for group in on_env for record in group.inputs)
        differing = {each.key for each in differences(records, records)}
        for group in on_env if differing else ():
            own = {
                key: record.inputs[key] for record in group.inputs for key in differing & record.inputs.keys()
            }
            own = {key: each for key, each in own.items() if f"env_set.{each.name}" not in group.settings}
            group.settings |= {"code": code_label(own.values())} if own else {}


def _leave_out_misfits(group: Group, scoring: Scoring) -> None:
    ids, source = set(), None
    newest_first = sorted(group.runs, key=lambda run: -run.inputs.created)
    results = [run for run in newest_first if run.state == "finished" and not run.folder.is_set_aside]
    if not scoring.any_code:
        for run, changes in zip(results, outdated_by([run.inputs] for run in results), strict=True):
            run.outdated_by = changes
    for run in newest_first if scoring.any_code else group.runs:  # of two runs of one seed, the newer counts
        reasons = {
            str(run.folder.why_set_aside): run.folder.is_set_aside,
            "a tuning trial": run.is_trial and not scoring.trials,
            run.state: run.state != "finished",
            why_left_out(run.outdated_by): run.outdated_by,
            "a second copy of this run": run.copy_of in ids,
            "inexact": scoring.exact_only and not run.exact,
            scoring.why_no_score: run.score is None,
            "scored differently from the others": run.curve and source not in (None, run.curve.source),
        }
        run.left_out_because = next((reason for reason, applies in reasons.items() if applies), None)
        if not run.left_out_because:
            ids.add(run.copy_of)
            source = run.curve.source if run.curve else source


def _held_out_score(result: dict[str, Any], name: str) -> Any:
    metrics = result.get("metrics", {})
    return metrics[name] if name in metrics else result.get(_HELD_OUT_NAMES.get(name, name))


def _scoring_choices(settings: Settings, metric: str, held_out: dict[str, Any] | None) -> dict[str, Any]:
    """The unusual ones. They leave a run the same run, and still make its score another measure."""
    choices = flatten(settings.env.eval_kwargs, "env.eval_kwargs.")
    evaluation = settings.callbacks.eval or EvalSettings()
    deterministic = evaluation.deterministic
    if evaluation.max_steps != EvalSettings.model_fields["max_steps"].default:
        choices["callbacks.eval.max_steps"] = evaluation.max_steps
    for name, reduction in settings.env.metrics.items():
        if metric in (name, f"eval/{name}", f"rollout/{name}"):
            choices[f"env.metrics.{name}"] = reduction
    if not deterministic:
        choices["callbacks.eval.deterministic"] = False
    if held_out is None:
        return choices
    model = "all" if "candidates" in held_out else held_out["model"].rpartition("/")[2]
    if model != "best":
        choices["held_out.model"] = model
    if model in ("best", "all"):
        usual = flatten(BestModelSettings().model_dump(), "callbacks.best_model.")
        chosen_by = settings.values_under(*keys_with(Role.CHOOSES_BEST))
        choices |= {key: value for key, value in chosen_by.items() if value != usual[key]}
    if held_out["deterministic"] != deterministic:
        choices["held_out.deterministic"] = held_out["deterministic"]
    return choices | flatten(changed_arguments(settings, held_out), "held_out.")


def _order(group: Group) -> tuple[Any, ...]:
    """With n=4 before n=20."""
    values = [
        (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))
        for value in group.settings.values()
    ]
    return group.env_id, group.settings["algo.name"], values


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
