"""Runs that differ only in their seed, and what each one scored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rlframe.config.nested import flatten
from rlframe.config.schema import EvalSettings, Settings
from rlframe.results.labels import Label, label_all
from rlframe.results.records import UNREADABLE, Curve, Lineage, read_held_out
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import run_id
from rlframe.runs.standing import Standing

Score = Literal["last", "held-out"]
_NO_SCORE = {"last": "no episode has ended", "held-out": "no score for its model; run `eval --save`"}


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


def gather(standings: Sequence[Standing], score: Score, exact_only: bool) -> tuple[list[Group], list[str]]:
    """The groups, and a line for each folder that could not be read."""
    groups: dict[str, Group] = {}
    unreadable, lineage = [], Lineage(standings)
    for standing in sorted(standings, key=lambda standing: standing.state != "finished"):
        folder = standing.folder
        try:
            stored = folder.read_settings()
            curve = lineage.curve(folder, stored)
            held_out = read_held_out(folder) if score == "held-out" else None
            settings = lineage.settings(stored) | _scoring_choices(stored, held_out)
        except UNREADABLE as error:
            unreadable.append(f"{folder}: {error}")
            continue
        group = groups.setdefault(json.dumps(settings, sort_keys=True), Group(settings, stored.preset))
        if score == "held-out":
            value = held_out["mean_return"] if held_out else None
        else:
            value = float(curve.returns[-1]) if curve else None
        identity, exact = run_id(stored), standing.status is None or standing.status.exact
        reasons = {
            "set aside by restart=true": folder.is_set_aside,
            standing.state: standing.state != "finished",
            "a second copy of this run": any(run.id == identity for run in group.counted),
            "inexact": exact_only and not exact,
            _NO_SCORE[score]: value is None,
            "scored differently from the others": curve
            and any(c.source != curve.source for c in group.curves),
        }
        reason = next((reason for reason, applies in reasons.items() if applies), None)
        group.runs.append(Run(folder, identity, stored.seed, standing.state, exact, curve, value, reason))
    ordered = sorted(groups.values(), key=_order)
    labels = label_all([group.settings | {"preset": group.preset} for group in ordered])
    for group, label in zip(ordered, labels, strict=True):
        group.label = label
    return ordered, unreadable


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
